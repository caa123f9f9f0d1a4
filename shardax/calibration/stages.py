"""Rounding the matrices of one stage, in blocks of experts and of columns that bound the memory."""

import collections
import dataclasses
import functools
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
Streams: TypeAlias = tuple[jax.Array, jax.Array]
"""A value in the dense model and in the rounded one."""

# The values of the statistics, and of the weights, that are worked on together.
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
    """Returns the parts `[count, rows, out]` of the stage's matrices, given the leaf that holds each."""
    devices = subject.devices
    paths = {matrices: subject.forward.leaves[matrices.leaf].path for matrices in weights}
    joined = {}
    for matrices, weight in weights.items():
        joined[matrices] = devices.run(_joined, weight, matrices.first, matrices=_alike(matrices))
        low, high = devices.read(devices.run(_extremes, joined[matrices]))
        require_finite(low, high, paths[matrices])

    stack = stage.matrices[0].stack
    inputs = stage.matrices[0].inputs
    most = _CPU_BLOCK if devices.are_cpus else _ACCELERATOR_BLOCK
    height = max(
        size for size in range(1, stack + 1) if stack % size == 0 and (size == 1 or size * inputs**2 <= most)
    )
    blocks = collections.defaultdict(list)
    for first in range(0, stack, height):
        statistics = _statistics(stage, activations, first, height, with_drift, devices)
        if not np.isfinite(devices.read(devices.run(_extremes, statistics.moments))).all():
            raise QuantizationError(
                f"The inputs of {paths[stage.matrices[0]]} hold NaN or an infinity on the calibration rows. Check "
                "the rows, or if float16 overflows, load the model in bfloat16."
            )
        factors = {}
        for matrices, weight in joined.items():
            format = formats[matrices.leaf]
            size = format.group_size or inputs
            if size not in factors:
                factors[size] = devices.run(_factored, statistics, group_size=size)
            columns = weight.shape[2]
            count = -(-height * inputs * columns // most)
            width = -(-columns // count)
            options = {"shape": (height, inputs, width), "format": format, "mesh": devices.mesh}
            row = [
                devices.run(
                    _rounded_block, weight, (first, 0, start), statistics.drift, factors[size], **options
                )
                for start in range(0, columns, width)
            ]
            blocks[matrices].append(row)

    parts = {}
    for matrices, own in blocks.items():
        parts[matrices] = devices.run(_assembled, own, matrices=_alike(matrices))
        if not np.isfinite(devices.read(devices.run(_extremes, parts[matrices]["scales"]))).all():
            raise QuantizationError(
                f"{paths[matrices]} overflows its {parts[matrices]['scales'].dtype} scales. Leave it dense."
            )
    return parts


def _statistics(
    stage: Stage,
    activations: Sequence[Mapping[Value, Streams]],
    first: int,
    height: int,
    with_drift: bool,
    devices: Devices,
) -> Statistics:
    """Returns those of `height` matrices of the stack, from `first` on."""
    statistics = devices.run(
        _no_statistics, stack=height, inputs=stage.matrices[0].inputs, with_drift=with_drift
    )
    for known in activations:
        for product in stage.products:
            operands = devices.fetched([known[value] for value in product.others])
            statistics = devices.run(_with_batch, statistics, operands, first, as_rows=product.as_rows)
    return statistics


def _alike(matrices: Matrices) -> Matrices:
    """Returns what the matrices of like layers have in common, as a static argument."""
    return dataclasses.replace(matrices, leaf=0, first=0)


@functools.partial(jax.jit, static_argnames="matrices")
def _joined(weight: jax.Array, first: jax.Array, matrices: Matrices) -> jax.Array:
    own = matrices_in(weight, first, matrices)
    return matrices.side_by_side(own.mT if matrices.transposed else own)


@jax.jit
def _extremes(array: jax.Array) -> jax.Array:
    extremes = jnp.stack([array.min(), array.max()]).astype(jnp.float32)
    return jnp.where(jnp.isnan(array).any(), jnp.nan, extremes)  # a reduction across devices may drop a NaN


_no_statistics = jax.jit(Statistics.zeros, static_argnames=("stack", "inputs", "with_drift"))


@functools.partial(jax.jit, static_argnames="as_rows", donate_argnums=0)
def _with_batch(
    statistics: Statistics, operands: list[Streams], first: jax.Array, as_rows: Rearrangement | None
) -> Statistics:
    if as_rows is None:
        inputs, group_sizes = operands
        return statistics.with_routed_rows(*inputs, group_sizes[0], first)
    dense, rounded = (lax.dynamic_slice_in_dim(as_rows(x), first, len(statistics.rows)) for x in operands[0])
    return statistics.with_rows(dense, rounded)


@functools.partial(jax.jit, static_argnames="group_size")
def _factored(statistics: Statistics, group_size: int) -> rounding.Factor:
    return jax.vmap(functools.partial(rounding.factored, group_size=group_size))(statistics.pooled())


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
    """Rounds the block of `shape` at `corner`. One that would pass the last column ends there."""
    block = lax.dynamic_slice(weight, corner, shape).astype(jnp.float32)
    if mesh is not None:  # columns are rounded independently
        block = lax.with_sharding_constraint(block, sharding_along(2, shape, mesh))
    if drift is not None:
        block = jax.vmap(rounding.corrected)(block, drift, factor)
    rounded = functools.partial(rounding.rounded, format=format, dtype=scale_dtype(format, weight.dtype))
    return jax.vmap(rounded)(block, factor)


@functools.partial(jax.jit, static_argnames="matrices")
def _assembled(blocks: list[list[Parts]], matrices: Matrices) -> Parts:
    columns = matrices.count // matrices.stack * matrices.outputs

    def row(*pieces: jax.Array) -> jax.Array:
        *whole, last = pieces
        overlap = len(pieces) * last.shape[2] - columns
        return jnp.concatenate([*whole, last[..., overlap:]], axis=2)

    rows = [jax.tree.map(row, *pieces) for pieces in blocks]
    return jax.tree.map(lambda *pieces: matrices.one_by_one(jnp.concatenate(pieces)), *rows)
