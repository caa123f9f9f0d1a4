"""What one device is asked to multiply, and the choice of a kernel for it."""

import dataclasses

import jax
import numpy as np

from shardax.kernels.rounding import ceil_div
from shardax.quant.formats import Format

Shaped = jax.Array | jax.ShapeDtypeStruct
"""An array, or only its shape and dtype."""


@dataclasses.dataclass(frozen=True)
class Device:
    """The device that a computation is for.

    Attributes:
        architecture: An NVIDIA GPU's compute capability, as 90 for 9.0, else 0.
        name: Such as "NVIDIA H100 80GB HBM3".
        index: CUDA's number for an NVIDIA GPU of this process, or None for an absent GPU or another device.
        processes: How many processes the computation spans.
    """

    platform: str
    architecture: int = 0
    cores: int = 1
    name: str = ""
    index: int | None = None
    processes: int = 1

    @property
    def alone(self) -> "Device":
        """The same device, for a question that the other processes may not be asking."""
        return dataclasses.replace(self, processes=1)

    def __str__(self) -> str:
        return f"an sm{self.architecture} GPU" if self.architecture else f"a {self.platform.upper()}"


@dataclasses.dataclass(frozen=True)
class Problem:
    """One device's share of a product: `[rows, inputs]` in `dtype`, times a weight `[inputs, outputs]`.

    Attributes:
        format: The format of a packed weight, or None for a dense one.
        group_size: The inputs that share a scale on this device.
        experts: The number of experts on this device, or 0 for a single matrix.
        transposed: Whether a packed weight is grouped along its outputs.
        other_outputs: The outputs of other weights that can share the launch.
        part_dtypes: The names of the dtypes of the scales and the offsets, where they are floats.
        wide_result: Whether the result stays in float32.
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
    part_dtypes: tuple[str, str] = ("float32", "float32")
    wide_result: bool = False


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
        reason: Why it was chosen, in words.
    """

    implementation: str
    kernel: str
    tiles: Tiles | None = None
    reason: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.implementation} ({self.kernel}): {self.reason}"


def device_of(*arrays: object) -> Device:
    """Returns the device that a computation on `arrays` runs on. Tracers do not tell, so theirs is the default."""
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
            devices = array.devices()
            own = min(array.sharding.addressable_devices or devices, key=lambda device: device.id)
            return _describe(own, len({device.process_index for device in devices}))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    if any(getattr(mesh.abstract_device, "platform", None) == "cpu" for mesh in meshes):
        return Device("cpu")
    default = jax.config.jax_default_device
    local = jax.local_devices(backend=default if isinstance(default, str) else None)
    device = default
    if default is None or isinstance(default, str):
        device = local[0]
    if not any(isinstance(array, jax.Array) for array in arrays):  # shapes alone compute nothing
        return _describe(device, 1)
    largest_mesh = max(mesh.size for mesh in meshes)
    processes = max(ceil_div(largest_mesh, len(local)), 1)
    return _describe(device, min(processes, jax.process_count()))


def _describe(device: jax.Device, processes: int) -> Device:
    capability = str(getattr(device, "compute_capability", "")).rstrip("af").replace(".", "")
    if device.platform != "gpu" or not capability.isdigit():
        return Device(device.platform)
    is_absent = "compile_only" in device.client.runtime_type
    index = None if is_absent else device.local_hardware_id
    return Device("gpu", int(capability), device.core_count, device.device_kind, index, processes)
