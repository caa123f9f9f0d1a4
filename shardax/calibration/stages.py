"""Rounds the matrices of one stage, in blocks of experts and of columns that bound the memory."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from shardax.calibration import rounding
from shardax.calibration.devices import Devices, sharding_along
from shardax.calibration.forward import Stage
from shardax.calibration.graph import Value
from shardax.calibration.products import Matrices, Rearrangement
from shardax.calibration.segments import matrices_in
from shardax.calibration.statistics import Statistics
from shardax.calibration.subject import Subject
from shardax.errors import QuantizationError
from shardax.quant.formats import Format
from shardax.quant.quantizer import require_finite
from shardax.quant.scaling import scale_dtype

Parts: TypeAlias = dict[str, jax.Array]
"""The arrays of a packed weight by name, such as "words" and "scales"."""
Streams: TypeAlias = tuple[jax.Array, jax.Array]
"""A value in the dense model and in the rounded one."""

# The most elements of the statistics, and of the weights, that are worked on together.
_CPU_BLOCK = 1 << 22
_ACCELERATOR_BLOCK = 1 << 28


def round_stage(
    subject: Subject,
    stage: Stage,
    weights: Mapping[Matrices, jax.Array],
    formats: Mapping[int, Format],
    activations: Sequence[Mapping[Value, Streams]],
    with_drift: bool,
) -> dict[Matrices, Parts]:
    """Rounds the matrices of `stage`, and returns the parts `[count, rows, out]` of each.

    Args:
        subject: The model.
        stage: The matrices to round, and their products.
        weights: The leaf that holds each of those matrices.
        formats: The format of each leaf, by its index.
        activations: For each batch, the values that the stage wants.
        with_drift: Whether the matrices also make up for the errors of earlier stages.
    """
    devices = subject.devices
    paths = {matrices: subject.forward.leaves[matrices.leaf].path for matrices in weights}
    joined = {}
    for matrices, weight in weights.items():
        joined[matrices] = devices.run(_joined, weight, matrices.first, matrices=_without_position(matrices))
        low, high = devices.read(devices.run(_extremes, joined[matrices]))
        require_finite(low, high, paths[matrices])

    stack = stage.matrices[0].stack
    inputs = stage.matrices[0].inputs
    count = _matrices_per_block(stack, inputs, devices)
    blocks = collections.defaultdict(list)
    for first in range(0, stack, count):
        statistics = _statistics(stage, activations, first, count, with_drift, devices)
        if not _is_finite(statistics.moments, devices):
            raise QuantizationError(
                f"The inputs of {paths[stage.matrices[0]]} hold NaN or an infinity on the calibration rows. Check "
                "the rows, or if float16 overflows, load the model in bfloat16."
            )
        factors = {}
        for matrices, weight in joined.items():
            format = formats[matrices.leaf]
            group_size = format.group_size or inputs
            if group_size not in factors:
                factors[group_size] = devices.run(_factored, statistics, group_size=group_size)
            rounded = _round_columns(weight, first, statistics, factors[group_size], format, devices)
            blocks[matrices].append(rounded)

    parts = {}
    for matrices, grid in blocks.items():
        parts[matrices] = devices.run(_assembled, grid, matrices=_without_position(matrices))
        scales = parts[matrices]["scales"]
        if not _is_finite(scales, devices):
            raise QuantizationError(f"{paths[matrices]} overflows its {scales.dtype} scales. Leave it dense.")
    return parts


def _block_elements(devices: Devices) -> int:
    return _CPU_BLOCK if devices.are_cpus else _ACCELERATOR_BLOCK


def _matrices_per_block(stack: int, inputs: int, devices: Devices) -> int:
    """Returns the largest divisor of `stack` whose statistics fit a block, or 1 if none does."""
    most = min(stack, _block_elements(devices) // inputs**2)
    return max((count for count in range(1, most + 1) if stack % count == 0), default=1)


def _round_columns(
    weight: jax.Array,
    first: int,
    statistics: Statistics,
    factor: rounding.Factor,
    format: Format,
    devices: Devices,
) -> list[Parts]:
    """Rounds the matrices of `weight` `[stack, in, columns]` that the `statistics` cover, from `first` on.

    Returns the parts of each block of columns. The blocks have one width, so that they share a compiled program.
    """
    _, inputs, columns = weight.shape
    count = statistics.rows.shape[0]
    block_count = math.ceil(count * inputs * columns / _block_elements(devices))
    width = math.ceil(columns / block_count)
    static = {"shape": (count, inputs, width), "format": format, "mesh": devices.mesh}
    blocks = []
    for start in range(0, columns, width):
        corner = (first, 0, start)
        blocks.append(devices.run(_rounded_block, weight, corner, statistics.drift, factor, **static))
    return blocks


def _is_finite(array: jax.Array, devices: Devices) -> bool:
    extremes = devices.read(devices.run(_extremes, array))
    return bool(np.isfinite(extremes).all())


def _statistics(
    stage: Stage,
    activations: Sequence[Mapping[Value, Streams]],
    first: int,
    count: int,
    with_drift: bool,
    devices: Devices,
) -> Statistics:
    """Returns the statistics over all batches of `count` matrices of the stack, from `first` on."""
    statistics = devices.run(
        _no_statistics, stack=count, inputs=stage.matrices[0].inputs, with_drift=with_drift
    )
    for known in activations:
        for product in stage.products:
            operands = devices.to_device([known[value] for value in product.other_inputs])
            statistics = devices.run(_with_batch, statistics, operands, first, as_rows=product.as_rows)
    return statistics


def _without_position(matrices: Matrices) -> Matrices:
    """Returns `matrices` without their place in the model, so that layers of one kind share compiled programs."""
    return dataclasses.replace(matrices, leaf=0, first=0)


@functools.partial(jax.jit, static_argnames="matrices")
def _joined(weight: jax.Array, first: jax.Array, matrices: Matrices) -> jax.Array:
    """Returns the `matrices` in `weight` as `[stack, in, columns]`, with those of the same inputs side by side."""
    stack = matrices_in(weight, first, matrices)
    if matrices.transposed:
        stack = stack.mT
    return matrices.side_by_side(stack)


@jax.jit
def _extremes(array: jax.Array) -> jax.Array:
    """Returns the least and the greatest element, or NaN for both if there is a NaN."""
    extremes = jnp.stack([array.min(), array.max()]).astype(jnp.float32)
    return jnp.where(jnp.isnan(array).any(), jnp.nan, extremes)  # a reduction across devices may drop a NaN


_no_statistics = jax.jit(Statistics.zeros, static_argnames=("stack", "inputs", "with_drift"))


@functools.partial(jax.jit, static_argnames="as_rows", donate_argnums=0)
def _with_batch(
    statistics: Statistics, operands: list[Streams], first: jax.Array, as_rows: Rearrangement | None
) -> Statistics:
    """Adds one batch's `operands` of a product to the statistics of the matrices from `first` on."""
    dense, rounded = operands[0]
    if as_rows is None:
        group_sizes, _ = operands[1]  # both streams route alike
        return statistics.with_routed_rows(dense, rounded, group_sizes, first)
    count = len(statistics.rows)
    dense = lax.dynamic_slice_in_dim(as_rows(dense), first, count)
    rounded = lax.dynamic_slice_in_dim(as_rows(rounded), first, count)
    return statistics.with_rows(dense, rounded)


@functools.partial(jax.jit, static_argnames="group_size")
def _factored(statistics: Statistics, group_size: int) -> rounding.Factor:
    factor_one = functools.partial(rounding.factored, group_size=group_size)
    return jax.vmap(factor_one)(statistics.pooled())


@functools.partial(jax.jit, static_argnames=("shape", "format", "mesh"))
def _rounded_block(
    weight: jax.Array,
    corner: tuple[int, int, int],
    drift: jax.Array | None,
    factor: rounding.Factor,
    shape: tuple[int, int, int],
    format: Format,
    mesh: Mesh | None,
) -> Parts:
    """Rounds the block of `shape` at `corner`. A block that would pass the last column is moved back to end there."""
    block = lax.dynamic_slice(weight, corner, shape).astype(jnp.float32)
    if mesh is not None:  # columns are rounded independently
        block = lax.with_sharding_constraint(block, sharding_along(2, shape, mesh))
    if drift is not None:
        block = jax.vmap(rounding.corrected)(block, drift, factor)
    rounded = functools.partial(rounding.rounded, format=format, dtype=scale_dtype(format, weight.dtype))
    return jax.vmap(rounded)(block, factor)


@functools.partial(jax.jit, static_argnames="matrices")
def _assembled(blocks: list[list[Parts]], matrices: Matrices) -> Parts:
    """Joins the rounded `blocks`, which are listed by stack and then by column, into `[count, rows, out]`."""
    columns = matrices.count // matrices.stack * matrices.outputs

    def join_columns(*pieces: jax.Array) -> jax.Array:
        *whole, last = pieces
        overlap = len(pieces) * last.shape[2] - columns
        return jnp.concatenate([*whole, last[..., overlap:]], axis=2)

    def join_stack(*pieces: jax.Array) -> jax.Array:
        return matrices.one_by_one(jnp.concatenate(pieces))

    with_all_columns = [jax.tree.map(join_columns, *pieces) for pieces in blocks]
    return jax.tree.map(join_stack, *with_all_columns)
