"""Fitting any shape and any routing to the GPU kernels' whole tiles, in XLA."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.mosaic.decode import decode_product
from shardax.kernels.mosaic.hopper import hopper_product
from shardax.kernels.problems import Choice
from shardax.kernels.tiling import expert_of_each_row, row_tiles
from shardax.quant.formats import WORD_BITS
from shardax.quant.pieces import Piece

_KERNELS = {"decode": decode_product, "hopper": hopper_product}
_ALIGNMENT = 16  # columns, so that rows of byte-wide scales start on the 16 bytes that copies need


def launch(choice: Choice, x: jax.Array, piece: Piece, bounds: jax.Array | None, *, dtype: Any) -> jax.Array:
    """`x` `[rows, in]` times `piece` by the chosen kernel, or with `bounds` the grouped product."""
    height, rows = choice.tiles.rows, len(x)  # type: ignore[union-attr]
    if bounds is None:
        x = jnp.pad(x, ((0, -rows % height), (0, 0)))
        return _whole_tiles(choice, x, piece.map(lambda part: part[None]), None, dtype)[:rows]

    # Each expert's rows are copied to whole tiles of their own, so a block meets one expert only.
    tiles = row_tiles(bounds, rows, height)
    sources = jnp.minimum(tiles.start[:, None] + jnp.arange(height), rows - 1).reshape(-1)
    experts = jnp.where(jnp.arange(len(tiles.expert)) < tiles.used, tiles.expert, -1)
    y = _whole_tiles(choice, x[sources], piece, experts, dtype)
    row, expert = jnp.arange(rows), expert_of_each_row(bounds, rows)
    places = tiles.first_of_expert[expert] * height + row - bounds[expert]
    routed = (row >= bounds[0]) & (row < bounds[-1])
    return jnp.where(routed[:, None], jnp.take(y, places, axis=0, mode="clip"), 0)


def _whole_tiles(
    choice: Choice, x: jax.Array, piece: Piece, experts: jax.Array | None, dtype: Any
) -> jax.Array:
    tiles, outputs = choice.tiles, piece.outputs
    assert tiles is not None
    missing = max(tiles.outputs - outputs, -outputs % _ALIGNMENT)
    if missing:
        piece = piece.map(lambda part: jnp.pad(part, ((0, 0), (0, 0), (0, missing))))
    if choice.kernel == "hopper" and piece.inputs < tiles.inputs:
        x, piece = _one_whole_step(x, piece, tiles.inputs)
    interpret = plgpu.InterpretGPUParams(detect_races=True) if choice.implementation == "interpret" else None
    y = _KERNELS[choice.kernel](x, piece, experts, tiles, dtype, interpret)
    varying = jax.typeof(x).manual_axis_type.varying - jax.typeof(y).manual_axis_type.varying
    y = lax.pcast(y, tuple(sorted(varying)), to="varying") if varying else y
    y = y.sum(0, dtype=jnp.float32).astype(dtype) if len(y) > 1 else y[0].astype(dtype)
    overlap = y.shape[1] - piece.outputs
    if overlap:
        last = y.shape[1] - tiles.outputs
        y = jnp.concatenate([y[:, :last], y[:, last + overlap :]], axis=1)
    return y[:, :outputs]


def _one_whole_step(x: jax.Array, piece: Piece, step: int) -> tuple[jax.Array, Piece]:
    """Lengthens a weight with fewer than `step` inputs, and `x` with zeros to match."""
    size = math.gcd(piece.group_size, step)
    piece = piece.regrouped(size)

    def lengthened(part: jax.Array, rows: int) -> jax.Array:
        return jnp.pad(part, ((0, 0), (0, rows - part.shape[1]), (0, 0)))

    scales, offsets = jax.tree.map(lambda part: lengthened(part, step // size), (piece.scales, piece.offsets))
    words = lengthened(piece.words, step * piece.format.bits // WORD_BITS)
    longer = dataclasses.replace(piece, words=words, scales=scales, offsets=offsets)
    return jnp.pad(x, ((0, 0), (0, step - x.shape[1]))), longer
