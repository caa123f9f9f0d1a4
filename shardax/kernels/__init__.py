"""Products with packed weights: a plain reference, XLA tuned for the CPU, and PTX kernels for GPUs."""

from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import explain
from shardax.kernels.problems import Choice
from shardax.kernels.trust.cases import Checked
from shardax.kernels.tuning.checks import check

__all__ = ["Checked", "Choice", "check", "explain", "grouped_matmul"]
