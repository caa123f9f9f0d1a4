"""The GPUs that a step can be compiled for, and meshes of them that are not there."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from shardax.errors import BackendError, ConfigError
from shardax.limits import MAX_DEVICES
from shardax.text import suggestion

USABLE_SHARE = 0.95
"""The share of a GPU's memory that JAX's pool can take. The CUDA context and NCCL's buffers need the rest."""

GPUS_PER_NODE = 8
_NAME = re.compile(r"(?:([0-9]{1,9})[X×*])?(?:NVIDIA)?(?:GEFORCE)?(.*)", re.DOTALL)


class Links(NamedTuple):
    """The gigabytes a second that one GPU can send within its node, to the network and to its host."""

    node: float
    network: float
    host: float


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU.

    Attributes:
        gibibytes: The least memory that CUDA sees on it under any driver. `nvidia-smi` shows more.
        architecture: Its compute capability, such as 90 for 9.0.
        cores: The number of its streaming multiprocessors.
        shared_kilobytes: The shared memory of each of those.
        gigabytes_per_second: Its peak memory bandwidth.
        teraflops: Its dense bfloat16 peak.
        sustained: The share of that peak which large matmuls keep up within its power limit.
        links: Its links in NVIDIA's own nodes. GPUs without NVLink use PCIe, and share one network card.
    """

    name: str
    gibibytes: float
    architecture: int
    cores: int
    shared_kilobytes: int
    gigabytes_per_second: int
    teraflops: int
    sustained: float
    links: Links

    @property
    def has_fp8(self) -> bool:
        return self.architecture >= 89

    @property
    def memory_bytes(self) -> int:
        return int(self.gibibytes * 2**30)

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.memory_bytes)

    def target_config(self) -> str:
        """Returns the GPU's description in the text format that XLA takes."""
        major, minor = divmod(self.architecture, 10)
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        threads_per_core = 1536 if self.architecture == 89 else 2048
        fpus_per_core = 64 if self.architecture == 80 else 128
        shared_bytes = self.shared_kilobytes * 1024
        return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024  threads_per_warp: 32
          threads_per_core_limit: {threads_per_core}
          shared_memory_per_block: 49152  shared_memory_per_core: {shared_bytes}
          shared_memory_per_block_optin: {shared_bytes - 1024}
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          core_count: {self.cores}  fpus_per_core: {fpus_per_core}
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          memory_bandwidth: {self.gigabytes_per_second * 10**9}  l2_cache_size: {50 << 20}  clock_rate_ghz: 1.98
          device_memory_size: {self.memory_bytes}
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
        }}
        platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 10 }}  runtime_version {{ major: 13 }}
        device_description_str: "NVIDIA {self.name}"
        """


GPUS = (
    Gpu("L4", 21.9, 89, 58, 100, 300, 121, 0.55, Links(16, 1.5, 32)),
    Gpu("RTX4090", 23.5, 89, 128, 100, 1008, 165, 0.9, Links(16, 1.5, 32)),
    Gpu("A100-40GB", 39.3, 80, 108, 164, 1555, 312, 0.8, Links(300, 25, 32)),
    Gpu("H100", 79.1, 90, 132, 228, 3352, 989, 0.67, Links(450, 50, 64)),
    Gpu("A100", 79.1, 80, 108, 164, 2039, 312, 0.8, Links(300, 25, 32)),
    Gpu("H200", 139.7, 90, 132, 228, 4800, 989, 0.67, Links(450, 50, 64)),
    Gpu("B200", 178.3, 100, 148, 228, 8000, 2250, 0.62, Links(900, 50, 64)),
)
"""The known GPUs, from the least memory to the most."""

_BY_NAME = {gpu.name.replace("-", ""): gpu for gpu in GPUS}
_BY_NAME |= {"A10080GB": _BY_NAME["A100"], "H10080GB": _BY_NAME["H100"], "4090": _BY_NAME["RTX4090"]}


def parse_gpus(gpus: str) -> tuple[int, Gpu]:
    """Returns the count and the kind in a name such as "8xH100"."""
    compact = re.sub(r"[\s_-]", "", str(gpus)).upper()
    match = _NAME.fullmatch(compact)
    assert match is not None
    count = int(match[1] or 1)
    kind = match[2]
    if kind not in _BY_NAME:
        names = [gpu.name for gpu in GPUS]
        raise ConfigError(
            f"The GPUs must be a count and a kind such as 8xH100, but are {gpus!r}. "
            f"The kinds are {', '.join(names)}.{suggestion(kind, names, 'ones')}"
        )
    if not 1 <= count <= MAX_DEVICES:
        raise ConfigError(f"The number of GPUs must be from 1 to {MAX_DEVICES:,}, but is {count:,}.")
    return count, _BY_NAME[kind]


def kind_of(device_kind: str) -> Gpu | None:
    """Returns the kind of GPU that a real device's name stands for, or None if it is not a known one."""
    words = set(re.split(r"[\s-]", device_kind.upper()))
    if "A100" in words:
        return _BY_NAME["A10040GB" if "40GB" in words else "A100"]
    if words & {"PCIE", "NVL"}:  # these Hopper cards have other peaks
        return None
    return next((gpu for name, gpu in _BY_NAME.items() if name in words), None)


def mesh_shape(gpus: str, axes: Mapping[str, int] | None) -> dict[str, int]:
    """Checks that `axes` hold exactly the GPUs, and returns them. None stands for one axis, "fsdp"."""
    count, _ = parse_gpus(gpus)
    if axes is None:
        return {"fsdp": count}
    are_sizes = isinstance(axes, Mapping) and all(type(size) is int and size > 0 for size in axes.values())
    if not are_sizes or not axes or math.prod(axes.values()) != count:
        raise ConfigError(f"The mesh needs axis sizes whose product is the {count} GPUs, but has {axes!r}.")
    return dict(axes)


def absent_mesh(
    gpus: str, axes: Mapping[str, int] | None = None, axis_types: Sequence[AxisType] | None = None
) -> Mesh:
    """Returns a mesh of GPUs that are not here. Steps can be compiled for it, but not run.

        mesh = sx.sizing.absent_mesh("16xH100", {"fsdp": 8, "tp": 2})

    Args:
        gpus: A count and a kind: L4, RTX4090, A100, A100-40GB, H100, H200 or B200.
        axes: The size of each axis. By default there is one, "fsdp".
        axis_types: As for `jax.sharding.Mesh`. By default all are Auto.
    """
    count, gpu = parse_gpus(gpus)
    shape = mesh_shape(gpus, axes)
    nodes = math.ceil(count / GPUS_PER_NODE)
    topology = f"1x{nodes}x{min(count, GPUS_PER_NODE)}"
    with cuda_compiler():
        try:
            found = topologies.get_topology_desc(
                platform="cuda", target_config=gpu.target_config(), topology=topology
            )
        except NotImplementedError as error:
            raise BackendError(
                "JAX has dropped its CUDA plugin, as it found no GPU or no CUDA libraries when it started. "
                "Start Python with JAX_PLATFORMS=cpu, which keeps the compiler."
            ) from error
    types = tuple(axis_types or (AxisType.Auto,) * len(shape))
    devices: np.ndarray = np.reshape(found.devices[:count], tuple(shape.values()))
    return Mesh(devices, tuple(shape), axis_types=types)


def compiler_folder() -> Path | None:
    """Returns the folder of `ptxas`, or None unless NVIDIA's wheels and JAX's CUDA plugin are installed."""
    wheels = importlib.util.find_spec("nvidia")
    if wheels is None:
        return None
    for plugin, package in (("jax_cuda13_plugin", "cu13"), ("jax_cuda12_plugin", "cuda_nvcc")):
        if importlib.util.find_spec(plugin) is None:
            continue
        for root in wheels.submodule_search_locations or ():
            folder = Path(root, package, "bin")
            if (folder / "ptxas").exists():
                return folder
    return None


@contextlib.contextmanager
def cuda_compiler() -> Iterator[None]:
    """Lets XLA find the CUDA compiler, which it looks for on the PATH."""
    folder = compiler_folder()
    if folder is None:
        raise BackendError(
            'Compiling for absent GPUs takes the `fit` extra, which needs Linux and no GPU: pip install ".[fit]"'
        )
    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{folder}{os.pathsep}{before}"
    try:
        yield
    finally:
        os.environ["PATH"] = before
