"""Many rows times a packed weight on a CPU, a block of columns at a time.

    words[:, block] -> dense [in, block], in a dtype that the device multiplies -> its dense product

A block is small enough to be still in the cache when it is multiplied. Each step of the loop takes
two, so that one is decoded while the other is multiplied.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.xla.dense import dense_product
from shardax.kernels.xla.fences import fenced
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import grouped_values

_BLOCK_VALUES = 1 << 20
_COLUMN_MULTIPLE = 256
_BLOCKS_A_STEP = 2


def blocked_product(x: jax.Array, weight: LocalWeight, *, transposed: bool = False) -> jax.Array:
    """`x` `[rows, in]` times `weight`, or `x` `[rows, out]` times its transpose, in float32."""
    if not (x.dtype == jnp.bfloat16 and cpu_multiplies_bfloat16()):
        x = x.astype(jnp.float32)
    product = functools.partial(_block_product, transposed=transposed)
    width = max(1, _BLOCK_VALUES // weight.inputs // _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
    if weight.outputs < _BLOCKS_A_STEP * width:
        return fenced(product, x, weight)
    return (_sum_of_blocks if transposed else _row_of_blocks)(product, x, weight, width)


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether Linux lists such instructions. Without them the product is a quarter slower than in float32."""
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "bf16" in flags.read_text()


def _row_of_blocks(
    product: Callable[..., jax.Array], x: jax.Array, weight: LocalWeight, width: int
) -> jax.Array:
    def step(block: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(block * width, weight.outputs - width)  # the last block overlaps its neighbour
        return lax.dynamic_update_slice_in_dim(y, product(x, _columns(weight, start, width)), start, 1)

    y = jnp.zeros_like(x, jnp.float32, (len(x), weight.outputs))
    return lax.fori_loop(0, -(-weight.outputs // width), step, y, unroll=_BLOCKS_A_STEP)


def _sum_of_blocks(
    product: Callable[..., jax.Array], x: jax.Array, weight: LocalWeight, width: int
) -> jax.Array:
    def step(block: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(block * width, weight.outputs - width)
        fresh = start + jnp.arange(width) >= block * width
        columns = jnp.where(fresh, lax.dynamic_slice_in_dim(x, start, width, 1), 0)
        return y + product(columns, _columns(weight, start, width))

    y = jnp.zeros_like(x, jnp.float32, (len(x), weight.inputs))
    return lax.fori_loop(0, -(-weight.outputs // width), step, y)


def _columns(weight: LocalWeight, start: jax.Array, width: int) -> LocalWeight:
    """A contiguous copy of some columns. Scales are widened here, once each instead of once a weight."""

    def cut(part: jax.Array) -> jax.Array:
        part = lax.dynamic_slice_in_dim(part, start, width, 1, allow_negative_indices=False)
        return part.astype(jnp.float32) if jnp.issubdtype(part.dtype, jnp.floating) else part

    return lax.optimization_barrier(weight.map(cut))


def _block_product(x: jax.Array, weight: LocalWeight, *, transposed: bool) -> jax.Array:
    dense = grouped_values(weight)
    dense = _rounded_to_bfloat16(dense) if x.dtype == jnp.bfloat16 else dense.astype(x.dtype)
    return dense_product(x, dense.reshape(weight.inputs, -1), transposed=transposed, on_cpu=True)


def _rounded_to_bfloat16(array: jax.Array) -> jax.Array:
    """The nearest bfloat16, in two operations where `astype` takes as many as the decoding.

    Ties are common among quantized values. They go up in odd rows and down in even ones, so add no bias.
    """
    half = 0x7FFF + (lax.broadcasted_iota(jnp.uint32, (1, 1, array.shape[2], 1), 2) & 1)
    upper = (lax.bitcast_convert_type(array, jnp.uint32) + half) >> 16
    return lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)
