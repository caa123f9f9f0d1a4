"""A product as a loop over panels of a packed weight.

Each panel has about `panel_values` weights. All have one size, so the last may overlap its neighbour.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from shardax.kernels.rounding import ceil_div
from shardax.quant.local_weight import LocalWeight

_COLUMN_GRAIN = 256

PanelProduct = Callable[[jax.Array, LocalWeight], jax.Array]


def product_by_panels(
    product: PanelProduct,
    x: jax.Array,
    weight: LocalWeight,
    panel_values: int,
    *,
    transposed: bool,
    dtype: DTypeLike,
    unroll: int = 1,
) -> jax.Array:
    """Multiplies by panels that each give finished columns of the result.

    Such a panel has whole columns of the weight, or whole rows if it is `transposed`.
    """
    length = weight.outputs
    grain = _COLUMN_GRAIN
    cut = weight.columns
    if transposed:
        length = weight.inputs
        grain = weight.row_grain
        cut = weight.rows
    count, size = _equal_panels(length, grain, panel_values // x.shape[1])
    if count == 1:
        return product(x, weight)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, length - size)
        return lax.dynamic_update_slice_in_dim(y, product(x, cut(start, size)), start, 1)

    return lax.fori_loop(0, count, step, jnp.zeros_like(x, dtype, (len(x), length)), unroll=unroll)


def product_by_summed_panels(
    product: PanelProduct, x: jax.Array, weight: LocalWeight, panel_values: int, *, unroll: int
) -> jax.Array:
    """Multiplies by panels of whole rows of the weight, each of which adds to all of the float32 result."""
    count, size = _equal_panels(weight.inputs, weight.row_grain, panel_values // weight.outputs)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, weight.inputs - size)
        is_new = start + jnp.arange(size)[None] >= index * size  # false where the last panel overlaps
        inputs = jnp.where(is_new, lax.dynamic_slice_in_dim(x, start, size, 1), 0)
        return y + product(inputs, weight.rows(start, size))

    zeros = jnp.zeros_like(x, jnp.float32, (len(x), weight.outputs))
    return lax.fori_loop(0, count, step, zeros, unroll=unroll)


def _equal_panels(length: int, grain: int, longest: int) -> tuple[int, int]:
    """Returns how many panels of whole grains cover `length`, and their size."""
    grains = ceil_div(length, grain)
    count = ceil_div(grains, max(1, longest // grain))
    return count, min(length, ceil_div(grains, count) * grain)
