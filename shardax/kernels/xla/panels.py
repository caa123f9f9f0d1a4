"""A product as a loop over panels of a packed weight, each of about `most` values. The last overlaps its neighbour."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardax.quant.local_weight import LocalWeight

_COLUMN_GRAIN = 256

PanelProduct = Callable[[jax.Array, LocalWeight], jax.Array]


def side_by_side(
    product: PanelProduct,
    x: jax.Array,
    weight: LocalWeight,
    most: int,
    *,
    transposed: bool,
    dtype: Any,
    unroll: int = 1,
) -> jax.Array:
    """Each panel gives finished columns of the result: it has whole columns, or if `transposed` whole rows."""
    length = weight.outputs
    grain = _COLUMN_GRAIN
    cut = weight.columns
    if transposed:
        length = weight.inputs
        grain = weight.row_grain
        cut = weight.rows
    count, size = _equal_panels(length, grain, most // x.shape[1])
    if count == 1:
        return product(x, weight)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, length - size)
        return lax.dynamic_update_slice_in_dim(y, product(x, cut(start, size)), start, 1)

    return lax.fori_loop(0, count, step, jnp.zeros_like(x, dtype, (len(x), length)), unroll=unroll)


def summed(product: PanelProduct, x: jax.Array, weight: LocalWeight, most: int, *, unroll: int) -> jax.Array:
    """Each panel has whole rows, and adds to all of the float32 result."""
    count, size = _equal_panels(weight.inputs, weight.row_grain, most // weight.outputs)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, weight.inputs - size)
        fresh = start + jnp.arange(size)[None] >= index * size
        return y + product(
            jnp.where(fresh, lax.dynamic_slice_in_dim(x, start, size, 1), 0), weight.rows(start, size)
        )

    return lax.fori_loop(
        0, count, step, jnp.zeros_like(x, jnp.float32, (len(x), weight.outputs)), unroll=unroll
    )


def _equal_panels(length: int, grain: int, longest: int) -> tuple[int, int]:
    """Returns how many panels of whole grains cover `length`, and their size."""
    grains = -(-length // grain)
    count = -(-grains // max(1, longest // grain))
    return count, min(length, -(-grains // count) * grain)
