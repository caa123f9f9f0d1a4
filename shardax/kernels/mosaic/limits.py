"""What each GPU kernel can run, and how its tiles are cut down to fit a problem.

An obstacle is a reason, in words, why something cannot run. Each `*_obstacle` function returns None if it can.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from shardax.kernels.mosaic.hopper import hopper_shared_bytes
from shardax.kernels.mosaic.mma import mma_shared_bytes
from shardax.kernels.mosaic.stages import reads_scale_bytes
from shardax.kernels.problems import Device, Problem, Tiles
from shardax.kernels.rounding import ceil_div
from shardax.quant.codebooks import E2M1Codes, E4M3Codes, IntegerCodes, codebook_of
from shardax.quant.formats import WORD_BITS, Format
from shardax.quant.local_weight import LocalWeight

KERNELS = ("decode", "prefill", "hopper")
CODES = ("int4", "int8", "mxfp4", "nvfp4", "fp8", "table")

_HEIGHTS: dict[str, Sequence[int]] = {
    "decode": (8, 16),
    "prefill": (32, 48, 64),
    "hopper": range(16, 129, 16),
}
_WIDTHS = {"decode": (32, 64, 128, 256), "prefill": (32, 64, 128, 256), "hopper": (128, 256)}
# The inputs of a warp's step.
_DEPTHS = {"decode": (32, 64, 128), "prefill": (32, 64, 128, 256), "hopper": (64, 128)}
# The hopper kernel scales its weights in the dtype of the inputs, and float16 lacks the range for that.
_DTYPES = {
    "decode": (jnp.bfloat16, jnp.float16, jnp.float32),
    "prefill": (jnp.bfloat16, jnp.float16),
    "hopper": (jnp.bfloat16,),
}
_DEEPEST_IN_FLOAT16 = 128
_THREADS = (128, 256)
_STAGES = range(2, 13)
_LEAST_STEPS_PER_SPLIT = 4
# The shared memory of a core, of which the driver takes a kilobyte for each block.
_SHARED_KILOBYTES = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_LEAST_SHARED_KILOBYTES = 100


def codes_of(format: Format | None) -> str | None:
    """Returns the kind of code that the kernels see in `format`, or None if they have no decoder for it."""
    if format is None or format.bits not in (4, 8):
        return None
    codebook = codebook_of(format.levels)
    is_unsigned = isinstance(codebook, IntegerCodes) and format.levels[0] == 0
    if format.has_offsets and format.offsets_are_zeros and not is_unsigned:
        return None
    if isinstance(codebook, IntegerCodes):
        return f"int{format.bits}"
    if isinstance(codebook, E2M1Codes):
        return "nvfp4" if format.group_size == 16 else "mxfp4"
    if isinstance(codebook, E4M3Codes):
        return "fp8"
    return "table" if format.bits == 4 else None


def device_obstacle(device: Device) -> str | None:
    """Returns why no kernel runs on `device`, or None if they do."""
    if device.architecture < 80:
        return f"the GPU kernels need an NVIDIA sm80 or newer GPU, not {device}"
    if jax.__version_info__ < (0, 11, 2):
        return (
            f"the GPU kernels need jax 0.11.2 or newer, and so Python 3.12, but this is jax {jax.__version__}"
        )
    return None


def kernel_obstacle(kernel: str, problem: Problem, *, interpret: bool = False) -> str | None:
    """Returns why `kernel` cannot run `problem`, or None if it can. The decode kernel runs whatever another does."""
    hopper = kernel == "hopper"
    if not interpret and hopper and problem.device.architecture != 90:
        return f"the hopper kernel needs an NVIDIA sm90 GPU, not {problem.device}"
    if not interpret and (reason := device_obstacle(problem.device)):
        return reason
    if codes_of(problem.format) is None:
        found = problem.format or "dense weights"
        return f"the GPU kernels take 4-bit codes, 8-bit integers and FP8, not {found}"
    if problem.transposed:
        return "the GPU kernels take weights that are grouped along their inputs, and this one is transposed"
    if problem.dtype not in _DTYPES[kernel]:
        return f"the {kernel} kernel takes no {problem.dtype} inputs"
    if hopper and problem.outputs % 16:
        return f"the hopper kernel copies 16 outputs at a time, and there are {problem.outputs}"
    return None


def tiles_obstacle(kernel: str, tiles: Tiles) -> str | None:
    """Returns why `kernel` cannot have `tiles`, or None if it can."""
    if any(type(count) is not int or count < 1 for count in dataclasses.astuple(tiles)):
        return f"tile sizes are positive integers, not {tiles}"
    allowed = {"rows": _HEIGHTS[kernel], "outputs": _WIDTHS[kernel], "stages": _STAGES}
    if kernel != "hopper":
        allowed["splits"] = [threads // tiles.outputs for threads in _THREADS if threads >= tiles.outputs]
    allowed["inputs"] = [depth * _splits_in_block(kernel, tiles) for depth in _DEPTHS[kernel]]
    for name, sizes in allowed.items():
        if getattr(tiles, name) not in sizes:
            return f"this {kernel} tile needs {name} in {tuple(sizes)}, not {getattr(tiles, name)}"
    return None


def memory_obstacle(kernel: str, tiles: Tiles, problem: Problem, blocks_a_core: int = 1) -> str | None:
    """Returns why that many blocks with `tiles` do not fit in a core's shared memory, or None if they do."""
    weight = _widest_column(problem)
    if kernel == "hopper":
        needed = hopper_shared_bytes(weight, tiles)
    else:
        x = jax.ShapeDtypeStruct((problem.rows, problem.inputs), problem.dtype)
        needed = mma_shared_bytes(x, weight, tiles)
    core_kilobytes = _SHARED_KILOBYTES.get(problem.device.architecture, _LEAST_SHARED_KILOBYTES)
    available = 1024 * (core_kilobytes // blocks_a_core - 1)
    if needed > available:
        return f"{tiles} need {needed} bytes of shared memory, and a block has {available}"
    return None


def _widest_column(problem: Problem) -> LocalWeight:
    """Returns the shapes of one column of the weight, with its scales and offsets in the widest dtypes possible."""
    format = problem.format
    assert format is not None
    dtypes = format.part_dtypes(jnp.float32)
    if not reads_scale_bytes(format):
        dtypes["scales"] = jnp.float32
    words = jax.ShapeDtypeStruct((1, problem.inputs * format.bits // WORD_BITS, 1), jnp.uint32)
    per_group = (1, problem.inputs // problem.group_size, 1)
    parts = {name: jax.ShapeDtypeStruct(per_group, dtype) for name, dtype in dtypes.items()}
    return LocalWeight(words, parts["scales"], parts.get("offsets"), format)


def rows_per_matrix(problem: Problem) -> int:
    """Returns the rows that one matrix multiplies. For experts that is 1.5 times the mean, as routing is uneven."""
    if problem.rows <= problem.experts:
        return 1
    if not problem.experts:
        return problem.rows
    return min(problem.rows, ceil_div(3 * problem.rows, 2 * problem.experts))


def fit_tiles(kernel: str, tiles: Tiles, blocks_a_core: int, problem: Problem) -> Tiles:
    """Returns `tiles` cut down to `problem`, and narrowed until each core has about `blocks_a_core` blocks."""
    rows = max(1, rows_per_matrix(problem))
    even_height = rows / ceil_div(rows, tiles.rows)
    height = min(height for height in _HEIGHTS[kernel] if height >= even_height)
    row_tiles = max(ceil_div(problem.rows, height), min(problem.rows, problem.experts), 1)

    outputs = problem.outputs
    if kernel != "hopper":
        outputs += problem.other_outputs
    wanted_blocks = blocks_a_core * problem.device.cores
    widths = [width for width in _WIDTHS[kernel] if width <= tiles.outputs]
    width = widths[0]
    for wider in widths:
        fills_the_gpu = 4 * row_tiles * ceil_div(outputs, wider) >= 3 * wanted_blocks
        if fills_the_gpu and wider < 2 * outputs:
            width = wider
    blocks = row_tiles * max(1, ceil_div(outputs, width))

    if kernel == "hopper":
        most_splits = problem.inputs // tiles.inputs // _LEAST_STEPS_PER_SPLIT
        splits = max(1, min(wanted_blocks // blocks, most_splits))
        tiles = Tiles(height, tiles.inputs, width, tiles.stages, splits)
    else:  # the warps that a narrower tile sets free split its inputs
        narrowing = tiles.outputs // width
        tiles = Tiles(height, tiles.inputs * narrowing, width, tiles.stages, tiles.splits * narrowing)
    resident_blocks = min(blocks_a_core, ceil_div(blocks, problem.device.cores))
    return _within_shared_memory(kernel, tiles, problem, resident_blocks)


def _within_shared_memory(kernel: str, tiles: Tiles, problem: Problem, blocks_a_core: int) -> Tiles:
    """Returns `tiles` with the deepest step that leaves enough stages in shared memory.

    If none does, it gives up first the further blocks of a core, then the third stage, and then some rows.
    """
    # Two stages are enough where multiplying takes longer than copying.
    enough_stages = min(tiles.stages, 2 if kernel == "prefill" else 3)
    splits = _splits_in_block(kernel, tiles)
    steps = [depth * splits for depth in reversed(_DEPTHS[kernel]) if depth * splits <= tiles.inputs]
    if problem.dtype == jnp.float16:  # its sums are scaled, for which a deeper step lacks registers
        steps = [step for step in steps if step <= _DEEPEST_IN_FLOAT16 * splits]
    steps = [step for step in steps if step < 2 * problem.inputs] or steps[-1:]
    for blocks, least in ((blocks_a_core, enough_stages), (1, enough_stages), (1, 2)):
        for step in steps:
            most = max(2, min(tiles.stages, ceil_div(problem.inputs, step) + 1))
            for stages in range(most, min(least, most) - 1, -1):
                smaller = dataclasses.replace(tiles, inputs=step, stages=stages)
                if not memory_obstacle(kernel, smaller, problem, blocks):
                    return smaller
    shorter = max(height for height in _HEIGHTS[kernel] if height < tiles.rows)
    return _within_shared_memory(kernel, dataclasses.replace(tiles, rows=shorter), problem, 1)


def _splits_in_block(kernel: str, tiles: Tiles) -> int:
    """Returns how many warps of a block share a step. The hopper kernel's splits are separate blocks."""
    return 1 if kernel == "hopper" else tiles.splits
