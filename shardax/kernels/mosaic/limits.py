"""What each GPU kernel can run, and its tiles cut to a problem. This module does not import Pallas."""

import dataclasses
import math
import os

import jax
import jax.numpy as jnp

from shardax.kernels.problems import Problem, Tiles
from shardax.quant.formats import MXFP4, Affine, Format, Integer

KERNELS = ("decode", "hopper")
CODES = ("int4", "int8", "mxfp4")

# Tile sizes by kernel: rows, inputs and outputs.
_SIZES = {
    "decode": ((1, 2, 4), (32, 64, 128), (128, 256, 512)),
    "hopper": ((8, 16, 32, 64, 128, 256), (128,), (64, 128, 256)),
}
_HOPPER_STEP = 128
_MOST_SUMS = 128 * 256  # in a block's registers
_SHARED_BYTES = 226 * 1024
_LEAST_STEPS_A_SPLIT = 2
_THREADS_A_BLOCK = 4  # in the interpreter: one for each warpgroup, and one that starts them


def codes_of(format: Format | None) -> str | None:
    """The kind of code that the kernels see in `format`, or None if they have none for it."""
    if isinstance(format, Affine | Integer) and format.bits in (4, 8):
        return f"int{format.bits}"
    return "mxfp4" if isinstance(format, MXFP4) else None


def hopper_group_size(inputs: int, group_size: int) -> int:
    """Groups that no step of the Hopper kernel starts in the middle of, unless it ends there too."""
    whole_steps = group_size == inputs or group_size % _HOPPER_STEP == 0
    return group_size if whole_steps else math.gcd(group_size, _HOPPER_STEP)


def obstacle(kernel: str, problem: Problem, *, interpret: bool = False) -> str | None:
    """Why `kernel` cannot run `problem`, or None if it can."""
    hopper, architecture = kernel == "hopper", problem.device.architecture
    oldest = (0, 12, 1) if hopper and interpret else (0, 11, 2)
    dtypes = (jnp.bfloat16, jnp.float16) if hopper else (jnp.bfloat16, jnp.float16, jnp.float32)
    if not interpret and (architecture != 90 if hopper else architecture < 80):
        needed = "sm90" if hopper else "sm80 or newer"
        return f"the {kernel} kernel needs an NVIDIA {needed} GPU, not {problem.device}"
    if jax.__version_info__ < oldest:
        release = ".".join(map(str, oldest))
        return f"the {kernel} kernel needs jax {release} or newer here, not {jax.__version__}"
    if hopper and interpret and problem.devices > 1:
        # The first device to finish checks that no device holds a barrier, without waiting for the others.
        return "the interpreter runs the hopper kernel on one device only"
    if hopper and interpret and _interpreter_threads() < _THREADS_A_BLOCK:
        wanted = _THREADS_A_BLOCK
        return f"interpreting the hopper kernel needs {wanted} cores, or JAX_NUM_CPU_DEVICES={wanted}"
    if codes_of(problem.format) is None:
        found = problem.format or "dense weights"
        return f"the GPU kernels take 4-bit and 8-bit integers and MXFP4, not {found}"
    if problem.transposed:
        return "the GPU kernels take weights that are grouped along their inputs, and this one is transposed"
    if problem.dtype not in dtypes:
        return f"the {kernel} kernel takes no {problem.dtype} inputs"
    if hopper and hopper_group_size(problem.inputs, problem.group_size) < 16:
        return f"the hopper kernel takes groups of 16 or more, not {problem.group_size}"
    return None


def _interpreter_threads() -> int:
    """The size of XLA's thread pool. A waiting warpgroup holds a thread, so too few would wait for ever."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores, jax.local_device_count("cpu"))


def tiles_obstacle(kernel: str, tiles: Tiles) -> str | None:
    """Why `kernel` cannot have `tiles`, or None if it can."""
    for name, sizes in zip(("rows", "inputs", "outputs"), _SIZES[kernel], strict=True):
        if type(getattr(tiles, name)) is not int or getattr(tiles, name) not in sizes:
            return f"a {kernel} tile has {name} in {sizes}, not {getattr(tiles, name)!r}"
    if any(type(count) is not int or count < 1 for count in (tiles.stages, tiles.splits)):
        return f"stages and splits are positive integers, not {tiles.stages!r} and {tiles.splits!r}"
    if tiles.rows * tiles.outputs > _MOST_SUMS:
        return f"{tiles.rows} × {tiles.outputs} sums do not fit in a block's registers"
    return None


def rows_a_weight(problem: Problem) -> int:
    """The rows that meet one matrix: for experts, half as many again as the mean, as routing is uneven."""
    if problem.rows <= problem.experts:
        return 1
    return (
        min(problem.rows, -(-3 * problem.rows // (2 * problem.experts))) if problem.experts else problem.rows
    )


def fitted(kernel: str, tiles: Tiles, blocks_a_core: int, problem: Problem) -> Tiles:
    """`tiles`, no larger than `problem` needs, split until each core has `blocks_a_core` blocks."""
    heights, _, widths = _SIZES[kernel]
    rows = min([tiles.rows, *(height for height in heights if height >= rows_a_weight(problem))])
    # The widest that wastes at most an eighth of its columns.
    snug = [
        w
        for w in widths
        if w <= min(tiles.outputs, problem.outputs) and -problem.outputs % w * 8 <= problem.outputs
    ]
    outputs = max(snug, default=widths[0])
    row_tiles = max(-(-problem.rows // rows), min(problem.rows, problem.experts), 1)
    blocks = row_tiles * max(1, -(-problem.outputs // outputs))
    most = problem.inputs // tiles.inputs // _LEAST_STEPS_A_SPLIT
    splits = max(1, min(most, blocks_a_core * problem.device.cores // blocks))
    tiles = dataclasses.replace(tiles, rows=rows, outputs=outputs, splits=splits)
    return _within_shared_memory(tiles, problem) if kernel == "hopper" else tiles


def _within_shared_memory(tiles: Tiles, problem: Problem) -> Tiles:
    assert problem.format is not None
    groups = max(1, tiles.inputs // hopper_group_size(problem.inputs, problem.group_size))
    grouped = groups * tiles.outputs * 4 * (1 + problem.format.has_offsets)  # float32 at the widest
    stage = tiles.inputs * (2 * tiles.rows + tiles.outputs * problem.format.bits // 8) + grouped
    result = tiles.rows * tiles.outputs * (2 if tiles.splits == 1 and not problem.wide_result else 4)
    stages = min(tiles.stages, (_SHARED_BYTES - result) // stage)
    if stages < min(tiles.stages, 2):
        return _within_shared_memory(dataclasses.replace(tiles, rows=tiles.rows // 2), problem)
    return dataclasses.replace(tiles, stages=stages)
