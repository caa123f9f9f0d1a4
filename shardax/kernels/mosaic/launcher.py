"""Fitting any shape and any routing to the GPU kernels' whole tiles, in XLA."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed, row_tiles
from shardax.kernels.mosaic.decode import decode_product
from shardax.kernels.mosaic.hopper import hopper_product
from shardax.kernels.problems import Choice
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight

_KERNELS = {"decode": decode_product, "hopper": hopper_product}
# The Hopper kernel copies words in whole blocks of this size. Any other weight is padded on each call.
_BLOCK_WORDS, _BLOCK_COLUMNS = 8, 32


def launch(
    choice: Choice, x: jax.Array, weight: LocalWeight, bounds: jax.Array | None, *, dtype: Any
) -> jax.Array:
    """`x` `[rows, in]` times `weight` by the chosen kernel, or with `bounds` the grouped product."""
    height, rows = choice.tiles.rows, len(x)  # type: ignore[union-attr]
    if bounds is None:
        x = jnp.pad(x, ((0, -rows % height), (0, 0)))
        return _whole_tiles(choice, x, weight.map(lambda part: part[None]), None, dtype)[:rows]

    # Each expert's rows are copied to whole tiles of their own, so a block meets one expert only.
    tiles = row_tiles(bounds, rows, height)
    sources = jnp.minimum(tiles.start[:, None] + jnp.arange(height), rows - 1).reshape(-1)
    experts = jnp.where(jnp.arange(len(tiles.expert)) < tiles.used, tiles.expert, -1)
    y = _whole_tiles(choice, x[sources], weight, experts, dtype)
    row, expert = jnp.arange(rows), expert_of_each_row(bounds, rows)
    places = tiles.first_of_expert[expert] * height + row - bounds[expert]
    return only_routed(jnp.take(y, places, axis=0, mode="clip"), bounds)


def _whole_tiles(
    choice: Choice, x: jax.Array, weight: LocalWeight, experts: jax.Array | None, dtype: Any
) -> jax.Array:
    tiles, outputs = choice.tiles, weight.outputs
    assert tiles is not None
    missing = max(tiles.outputs - outputs, -outputs % _BLOCK_COLUMNS)
    if missing:
        weight = weight.map(lambda part: jnp.pad(part, ((0, 0), (0, 0), (0, missing))))
    if choice.kernel == "hopper" and (weight.inputs < tiles.inputs or weight.words.shape[1] % _BLOCK_WORDS):
        x, weight = _in_whole_steps(x, weight, tiles.inputs)
    interpret = plgpu.InterpretGPUParams(detect_races=True) if choice.implementation == "interpret" else None
    y = _KERNELS[choice.kernel](x, weight, experts, tiles, dtype, interpret)
    varying = jax.typeof(x).manual_axis_type.varying - jax.typeof(y).manual_axis_type.varying
    y = lax.pcast(y, tuple(sorted(varying)), to="varying") if varying else y
    y = y.sum(0, dtype=jnp.float32).astype(dtype) if len(y) > 1 else y[0].astype(dtype)
    overlap = y.shape[1] - weight.outputs
    if overlap:
        last = y.shape[1] - tiles.outputs
        y = jnp.concatenate([y[:, :last], y[:, last + overlap :]], axis=1)
    return y[:, :outputs]


def _in_whole_steps(x: jax.Array, weight: LocalWeight, step: int) -> tuple[jax.Array, LocalWeight]:
    """Lengthens the weight to a multiple of `step` inputs, and `x` with zeros to match."""
    missing = -weight.inputs % step

    def lengthened(part: jax.Array, inputs_a_row: int) -> jax.Array:
        return jnp.pad(part, ((0, 0), (0, missing // inputs_a_row), (0, 0)))

    grouped = weight.scales, weight.offsets
    if weight.groups > 1:
        finer = weight.regrouped(math.gcd(weight.group_size, step))
        grouped = jax.tree.map(lambda part: lengthened(part, finer.group_size), (finer.scales, finer.offsets))
    words = lengthened(weight.words, WORD_BITS // weight.format.bits)
    return jnp.pad(x, ((0, 0), (0, missing))), LocalWeight(words, *grouped, weight.format)
