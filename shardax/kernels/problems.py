"""What one device is asked to multiply, and the choice of a kernel for it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from shardax.quant.formats import Format

Shaped = jax.Array | jax.ShapeDtypeStruct
"""An array, or only its shape and dtype."""


@dataclasses.dataclass(frozen=True)
class Device:
    """A kind of device. `architecture` is an NVIDIA GPU's compute capability, as 90 for 9.0, else 0."""

    platform: str
    architecture: int = 0
    cores: int = 1

    def __str__(self) -> str:
        return f"an sm{self.architecture} GPU" if self.architecture else f"a {self.platform.upper()}"


@dataclasses.dataclass(frozen=True)
class Problem:
    """`[rows, inputs]` in `dtype` times one device's share of a weight, dense if `format` is None.

    `other_outputs` are those of other weights that can share the launch.
    """

    rows: int
    inputs: int
    outputs: int
    dtype: np.dtype
    device: Device
    format: Format | None = None
    group_size: int = 0
    experts: int = 0
    transposed: bool = False
    other_outputs: int = 0


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The work of one GPU thread block: a `[rows, outputs]` tile of the result.

    The block walks its inputs `inputs` at a time, with `stages` such steps in shared memory. `splits` warps
    share each step, or in the hopper kernel `splits` blocks share the steps.
    """

    rows: int
    inputs: int
    outputs: int
    stages: int = 1
    splits: int = 1


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that a product takes, and why.

    Attributes:
        implementation: "reference", "xla", "pallas", or "interpret" for a GPU kernel in the emulator.
        kernel: "dense", "fused" or "blocked" in XLA, and "decode", "prefill" or "hopper" in Pallas.
        tiles: A Pallas kernel's tile sizes.
        reason: Why, in words.
    """

    implementation: str
    kernel: str
    tiles: Tiles | None = None
    reason: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.implementation} ({self.kernel}): {self.reason}"


def device_of(*arrays: Any) -> Device:
    """The device that a computation on `arrays` runs on. Tracers do not tell, so theirs is the default."""
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
            return _described(next(iter(array.devices())))
    default = jax.config.jax_default_device
    device = _described(jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    on_cpu_mesh = any(getattr(mesh.abstract_device, "platform", None) == "cpu" for mesh in meshes)
    return Device("cpu") if on_cpu_mesh else device


def _described(device: Any) -> Device:
    capability = str(getattr(device, "compute_capability", "")).rstrip("af").replace(".", "")
    if device.platform == "gpu" and capability.isdigit():
        return Device("gpu", int(capability), device.core_count)
    return Device(device.platform)
