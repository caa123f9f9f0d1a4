"""A few rows on a CPU, each times its own expert, by the loop of `fused`.

experts         stay where they lie, and a gather inside the loop reads each row's own
partial sums    the only temporary, for at most 16 rows at a time
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.rounding import ceil_div
from shardax.kernels.xla.fences import fenced
from shardax.kernels.xla.fused import fused_product, gather_line, sum_partials, unrolled_sum
from shardax.quant.local_weight import LocalWeight

_DENSE_SPAN = 8
_ROWS_AT_ONCE = 16  # bounds the partial sums


def fused_grouped_product(x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns `x` `[rows, in]` times `w` `[experts, in, out]` in at least float32, with zeros outside `bounds`."""
    product: Callable[..., jax.Array] = fused_product if isinstance(w, LocalWeight) else _dense_product
    rows = len(x)
    experts = expert_of_each_row(bounds, len(x))
    steps = ceil_div(rows, _ROWS_AT_ONCE)
    if steps == 1:
        y = product(x, w, experts)
    else:
        padding = -rows % steps
        batches = jnp.pad(x, ((0, padding), (0, 0))).reshape(steps, -1, x.shape[1])
        chosen = jnp.pad(experts, (0, padding)).reshape(steps, -1)
        y = lax.map(lambda batch: product(batch[0], w, batch[1]), (batches, chosen))
        y = y.reshape(rows + padding, -1)[:rows]
    return only_routed(y, bounds)


def _dense_product(x: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
    wide = jnp.result_type(x.dtype, w.dtype, jnp.float32)
    span = math.gcd(x.shape[1], _DENSE_SPAN)
    return fenced(_dense_sums, x.astype(wide).reshape(len(x), -1, 1, span), w, experts)


def _dense_sums(inputs: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
    spans = w.reshape(len(w), *inputs.shape[1:], w.shape[-1])
    lines = (gather_line(spans, experts, index).astype(inputs.dtype) for index in range(inputs.shape[3]))
    return sum_partials(unrolled_sum(each * inputs[..., index, None] for index, each in enumerate(lines)))
