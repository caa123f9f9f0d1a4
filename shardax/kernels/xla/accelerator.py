"""Packed products in plain XLA for a GPU or a TPU: the gradient, and whatever has no kernel.

    few rows     decode * x, summed over the inputs    a fusion for each row, which reads only packed words
    many rows    words[:, panel] -> dense panel        the only temporary, of a bounded size
                 -> the vendor's matmul                which gives a finished panel of the result

Every loop has a length that is known when it is compiled, so the host never waits for the device.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.xla.dense import dense_product
from shardax.kernels.xla.panels import product_by_panels
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import grouped_values, multipliers

PANEL_VALUES = 1 << 25


def row_by_row_product(x: jax.Array, weight: LocalWeight, bounds: jax.Array | None) -> jax.Array:
    """Returns a few rows `x` times `weight`, or with `bounds` each times its expert, in float32."""

    def row_product(row: jax.Array, expert: jax.Array | None) -> jax.Array:
        row, own = lax.optimization_barrier((row, weight))
        if expert is not None:
            own = own.map(lambda part: lax.dynamic_index_in_dim(part, expert, keepdims=False))
        dense = grouped_values(own)
        return (dense * row.astype(jnp.float32).reshape(*dense.shape[:-1], 1)).sum((0, 1, 2))

    # A row at a time: if several shared the decoded weight, XLA would write it out.
    experts = None if bounds is None else expert_of_each_row(bounds, len(x))
    y = lax.map(lambda row_and_expert: row_product(*row_and_expert), (x, experts))
    return y if bounds is None else only_routed(y, bounds)


def panel_product(x: jax.Array, weight: LocalWeight, *, transposed: bool, dtype: DTypeLike) -> jax.Array:
    """Returns `x` `[rows, in]` times `weight`, or `x` `[rows, out]` times its transpose, in `dtype`."""
    # Decoding depends on the weight alone, so XLA might otherwise do it for every layer ahead of time.
    x, weight = lax.optimization_barrier((x, weight))

    def multiply(x: jax.Array, dense: jax.Array, dtype: DTypeLike) -> jax.Array:
        dense = lax.optimization_barrier(dense.astype(x.dtype))
        return dense_product(x, dense, transposed=transposed, on_cpu=False, dtype=dtype)

    def product(x: jax.Array, panel: LocalWeight) -> jax.Array:
        dense = grouped_values(panel).reshape(panel.inputs, panel.outputs)
        if x.dtype != jnp.float16:
            return multiply(x, dense, dtype)
        unit = _float16_unit(panel)
        return (multiply(x, dense / unit, jnp.float32) * unit).astype(dtype)

    # Beside larger activations a larger panel costs little memory, and spares the loop's copies of the result.
    panel_values = max(PANEL_VALUES, x.size)
    return product_by_panels(product, x, weight, panel_values, transposed=transposed, dtype=dtype)


def _float16_unit(weight: LocalWeight) -> jax.Array:
    """Returns a power of two that brings all weights below 2**15, as a scale may lie far outside float16's range."""
    format = weight.format
    level = np.nanmax(np.abs(np.array(format.levels, np.float32)))
    scales = jnp.abs(multipliers(weight.scales, format))
    offsets = 0 if weight.offsets is None else jnp.abs(weight.offsets.astype(jnp.float32))
    largest = (level + offsets) * scales if format.offsets_are_zeros else level * scales + offsets
    _, exponent = jnp.frexp(jnp.nan_to_num(largest).max())
    return jnp.ldexp(jnp.float32(1), jnp.maximum(exponent - 15, -126))
