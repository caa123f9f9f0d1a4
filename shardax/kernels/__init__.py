"""Matrix products with packed weights and experts, and attention, each by the best kernel that the device has.

A product goes through these modules in turn:

    matmul, grouped   check the operands
    mesh_product      works out each device's share of the product
    dispatch          chooses a kernel for that share, with the help of `table` and `trust`
    products          runs the kernel, from `xla` or `mosaic`, and defines its gradient
"""

from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import explain
from shardax.kernels.problems import Choice
from shardax.kernels.trust.cases import Checked
from shardax.kernels.tuning.checks import check

__all__ = ["Checked", "Choice", "check", "explain", "grouped_matmul"]
