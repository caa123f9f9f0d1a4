"""How long a GPU takes for a kernel or a transfer. Every assumption of the estimate is in this file and in `GPUS`."""

from shardax.sizing.collectives import Collective
from shardax.sizing.gpus import GPUS_PER_NODE, Gpu
from shardax.sizing.kernel_work import MatmulWork, Work

BRANCH_SECONDS = 20e-6
"""The time that the host takes to read a condition from the GPU and to launch what follows."""
CONTENTION = 0.12
"""The share of its speed that a kernel loses while a collective holds some of the cores."""

_LAUNCH_SECONDS = 3e-6
_MEMORY_SHARE = 0.83  # of the peak bandwidth
_LINK_SHARE = 0.8
_NODE_LATENCY = 15e-6
_NETWORK_LATENCY = 50e-6
# The speed of each unit, relative to a large bfloat16 matmul.
_SPEEDS = {"fp8": 1.9, "bf16": 1.0, "tf32": 0.5, "flash forward": 0.88, "flash backward": 0.76}
_FP32_FLOPS_PER_CORE = 0.35e12


def kernel_seconds(work: Work, gpu: Gpu) -> float:
    """Returns the longest of a kernel's arithmetic, its memory traffic and its launch."""
    arithmetic = sum(product.flops / _flops_per_second(product, gpu) for product in work.products)
    memory = work.nbytes / (_MEMORY_SHARE * gpu.gigabytes_per_second * 1e9)
    return max(arithmetic, memory, _LAUNCH_SECONDS)


def host_seconds(nbytes: float, gpu: Gpu) -> float:
    """Returns the time of a copy to or from pinned host memory."""
    return _NODE_LATENCY + nbytes / (_LINK_SHARE * gpu.links.host * 1e9)


def crosses_nodes(collective: Collective) -> bool:
    """Returns whether a collective needs the network."""
    return len({device // GPUS_PER_NODE for device in collective.group}) > 1


def collective_seconds(collective: Collective, gpu: Gpu) -> float:
    """Returns the time of a collective that has its links to itself."""
    within = collective.nbytes / (_LINK_SHARE * gpu.links.node * 1e9)
    if not crosses_nodes(collective):
        return _NODE_LATENCY + within
    size = len(collective.group)
    nodes = [device // GPUS_PER_NODE for device in collective.group]
    on_one_node = nodes.count(nodes[0])
    network_share = 1 / on_one_node  # NCCL runs a ring through the network card of each GPU of the node
    if collective.kind.endswith("all-to-all"):
        network_share = (size - on_one_node) / (size - 1)
    between = network_share * collective.nbytes / (_LINK_SHARE * gpu.links.network * 1e9)
    return _NETWORK_LATENCY + max(within, between)


def _flops_per_second(product: MatmulWork, gpu: Gpu) -> float:
    if product.unit == "fp32":  # without the tensor cores
        return gpu.cores * _FP32_FLOPS_PER_CORE
    speed = _SPEEDS[product.unit]
    if product.unit == "fp8" and not gpu.has_fp8:
        speed = _SPEEDS["bf16"]
    return speed * product.efficiency * gpu.sustained * gpu.teraflops * 1e12
