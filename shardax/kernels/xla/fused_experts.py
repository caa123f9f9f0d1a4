"""A few rows on a CPU, each times its own expert, by the loop of `fused`, which reads experts where they lie."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.xla.fences import fenced
from shardax.kernels.xla.fused import fused_product, line, total, unrolled_sum
from shardax.quant.local_weight import LocalWeight

_DENSE_SPAN = 8
_ROWS_AT_ONCE = 16  # bounds the partial sums


def fused_grouped_product(x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array) -> jax.Array:
    """`x` `[rows, in]` times `w` `[experts, in, out]`, in at least float32. Rows outside `bounds` give zeros."""
    product: Callable[..., jax.Array] = fused_product if isinstance(w, LocalWeight) else _dense
    rows = len(x)
    experts = expert_of_each_row(bounds, len(x))
    steps = -(-rows // _ROWS_AT_ONCE)
    if steps == 1:
        y = product(x, w, experts)
    else:
        spare = -rows % steps
        batches = jnp.pad(x, ((0, spare), (0, 0))).reshape(steps, -1, x.shape[1])
        chosen = jnp.pad(experts, (0, spare)).reshape(steps, -1)
        y = lax.map(lambda batch: product(batch[0], w, batch[1]), (batches, chosen))
        y = y.reshape(rows + spare, -1)[:rows]
    return only_routed(y, bounds)


def _dense(x: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
    wide = jnp.result_type(x.dtype, w.dtype, jnp.float32)
    span = math.gcd(x.shape[1], _DENSE_SPAN)
    return fenced(_dense_sums, x.astype(wide).reshape(len(x), -1, 1, span), w, experts)


def _dense_sums(inputs: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
    spans = w.reshape(len(w), *inputs.shape[1:], w.shape[-1])
    lines = (line(spans, experts, index).astype(inputs.dtype) for index in range(inputs.shape[3]))
    return total(unrolled_sum(each * inputs[..., index, None] for index, each in enumerate(lines)))
