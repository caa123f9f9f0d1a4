"""Many rows times a packed weight on a CPU, a block at a time.

    words[block] -> a dense block, in a dtype that the CPU multiplies -> its dense product

A block is small enough to be still in the cache when it is multiplied. Each step of the loop takes
two, so that one is decoded while the other is multiplied. A block of whole rows is read in order, and
is decoded fastest, but each adds to the whole result. So it serves as long as the result is small.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.xla.dense import dense_product
from shardax.kernels.xla.fences import fenced
from shardax.kernels.xla.panels import product_by_panels, product_by_summed_panels
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import grouped_values

_BLOCK_VALUES = 1 << 20
_SUMMED_BLOCK_VALUES = 1 << 18  # in float32, where larger ones are slower
_BLOCKS_PER_STEP = 2


def blocked_product(x: jax.Array, weight: LocalWeight, *, transposed: bool = False) -> jax.Array:
    """Returns `x` `[rows, in]` times `weight`, or `x` `[rows, out]` times its transpose, in float32."""
    if not (x.dtype == jnp.bfloat16 and cpu_multiplies_bfloat16()):
        x = x.astype(jnp.float32)
    product = functools.partial(_block_product, transposed=transposed)
    if weight.inputs * weight.outputs < _BLOCKS_PER_STEP * _BLOCK_VALUES:
        return fenced(product, x, weight)

    def copied_block_product(x: jax.Array, block: LocalWeight) -> jax.Array:
        """Makes a contiguous copy of the block, so that each scale is widened once and not once for each weight."""
        wide = block.map(_floats_as_float32)
        return product(*lax.optimization_barrier((x, wide)))

    summed_values = _SUMMED_BLOCK_VALUES
    if x.dtype == jnp.bfloat16:
        summed_values *= 4
    least_block_rows = max(2 * len(x), weight.row_grain)
    if not transposed and least_block_rows * weight.outputs <= summed_values:
        return product_by_summed_panels(
            copied_block_product, x, weight, summed_values, unroll=_BLOCKS_PER_STEP
        )
    return product_by_panels(
        copied_block_product,
        x,
        weight,
        _BLOCK_VALUES,
        transposed=transposed,
        dtype=jnp.float32,
        unroll=_BLOCKS_PER_STEP,
    )


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Returns whether Linux lists bfloat16 instructions. Without them, bfloat16 is a quarter slower than float32."""
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "bf16" in flags.read_text()


def _floats_as_float32(part: jax.Array) -> jax.Array:
    return part.astype(jnp.float32) if jnp.issubdtype(part.dtype, jnp.floating) else part


def _block_product(x: jax.Array, weight: LocalWeight, *, transposed: bool) -> jax.Array:
    dense = grouped_values(weight)
    dense = _rounded_to_bfloat16(dense) if x.dtype == jnp.bfloat16 else dense.astype(x.dtype)
    return dense_product(x, dense.reshape(weight.inputs, -1), transposed=transposed, on_cpu=True)


def _rounded_to_bfloat16(array: jax.Array) -> jax.Array:
    """Returns the nearest bfloat16, in two operations where `astype` takes as many as the decoding.

    Ties are common among quantized values. They go up in odd rows and down in even ones, so add no bias.
    """
    half = 0x7FFF + (lax.broadcasted_iota(jnp.uint32, (1, 1, array.shape[2], 1), 2) & 1)
    upper = (lax.bitcast_convert_type(array, jnp.uint32) + half) >> 16
    return lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)
