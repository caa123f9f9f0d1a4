"""Attention in XLA alone, one block of queries against one block of keys at a time.

              keys
    queries   x . . .     The loop runs over the pairs marked x, which causality and the window leave.
              x x . .     Its length is known when it is compiled. A pair whose tokens all lie in
              . x x .     different segments is passed over when it runs.
              . . x x

Only the output and each query's log-sum-exp are kept, and the derivative makes each pair's scores again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.kernels.attention.visibility import beside_sinks, padded, visible
from shardax.kernels.kept import costly, never_kept

_BLOCK_MULTIPLE = 8


@dataclasses.dataclass(frozen=True)
class _Band:
    """`count` blocks of `size` tokens.

    A block of queries is `[batch, kv heads, group, size, dim]`, and one of keys or values
    `[batch, kv heads, size, dim]`.
    """

    count: int
    size: int
    scale: float
    window: int | None

    def pairs(self) -> np.ndarray:
        """int32 `[pairs, 2]`. Each row of blocks starts on the diagonal, where every query sees a key."""
        reach = self.count if self.window is None else -(-(self.window - 1) // self.size)
        pairs = [(i, i - back) for i in range(self.count) for back in range(min(i, reach) + 1)]
        return np.array(pairs, np.int32)

    def scores(self, query: jax.Array, key: jax.Array, dtype: Any) -> jax.Array:
        products = jnp.einsum("bhgqd,bhkd->bhgqk", query, key, preferred_element_type=dtype)
        return products.astype(_wide(query)) * self.scale

    def masked_scores(self, query: jax.Array, key: jax.Array, segments: Any, i: Any, j: Any) -> jax.Array:
        steps = jnp.arange(self.size, dtype=jnp.int32)
        sides = None if segments is None else (segments[i], segments[j])
        seen = visible(i * self.size + steps, j * self.size + steps, self.window, sides)
        return jnp.where(seen[:, None, None], self.scores(query, key, _wide(query)), -jnp.inf)


def blockwise_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    *,
    scale: float,
    window: int | None,
    block: int,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """As `attend`, in blocks of at most about `block` tokens."""
    batch, time, heads, _ = query.shape
    count = -(-time // block)
    size = time if count == 1 else -(-time // (count * _BLOCK_MULTIPLE)) * _BLOCK_MULTIPLE
    band = _Band(-(-time // size), size, scale, window)

    def in_blocks(array: jax.Array, mode: str = "constant") -> jax.Array:
        array = padded(array, size, mode).reshape(batch, -1, size, *array.shape[2:])
        return jnp.moveaxis(array, (1, 2), (0, max(array.ndim - 2, 2)))

    query = query.reshape(batch, time, key.shape[2], -1, query.shape[-1])
    query, key, value = map(in_blocks, (query, key, value))
    segments = None if segments is None else in_blocks(segments, "edge")
    if band.count == 1:
        scores = band.masked_scores(query[0], key[0], segments, 0, 0)
        output = costly(_weighted(jax.nn.softmax(scores), value[0], value.dtype))[None]
        log_sum = jax.nn.logsumexp(scores, axis=-1, keepdims=True)[None]
    else:
        output, log_sum = _attention(band, query, key, value, segments)
    output, log_sum = (
        jnp.moveaxis(array, (0, 4), (1, 2)).reshape(batch, -1, heads, array.shape[-1])[:, :time]
        for array in (output, log_sum)
    )
    return beside_sinks(output, log_sum[..., 0], sinks)


def _wide(array: jax.Array) -> Any:
    return jnp.promote_types(array.dtype, jnp.float32)


def _weighted(weights: jax.Array, value: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value, preferred_element_type=dtype)


def _unless_apart(segments: Any, i: Any, j: Any, work: Callable[..., Any], idle: Any, *operands: Any) -> Any:
    if segments is None:
        return work(*operands)
    return lax.cond((segments[i][:, 0] <= segments[j][:, -1]).any(), work, idle, *operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attention(
    band: _Band, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp of each query's scores `[..., size, 1]`."""
    wide = _wide(query)

    def step(carry: Any, pair: Any) -> tuple[Any, None]:
        (outputs, log_sums, output, log_sum), (i, j) = carry, pair

        def merged(output: jax.Array, log_sum: jax.Array) -> tuple[jax.Array, jax.Array]:
            scores = band.masked_scores(query[i], key[j], segments, i, j)
            top = jnp.maximum(log_sum, scores.max(axis=-1, keepdims=True))
            earlier, weights = jnp.exp(log_sum - top), jnp.exp(scores - top)
            total = earlier + weights.sum(axis=-1, keepdims=True)
            return (earlier * output + _weighted(weights, value[j], wide)) / total, top + jnp.log(total)

        so_far = jnp.where(i == j, 0, output), jnp.where(i == j, -jnp.inf, log_sum)
        output, log_sum = _unless_apart(segments, i, j, merged, lambda *same: same, *so_far)
        outputs = lax.dynamic_update_index_in_dim(outputs, output.astype(outputs.dtype), i, 0)
        return (outputs, lax.dynamic_update_index_in_dim(log_sums, log_sum, i, 0), output, log_sum), None

    outputs = jnp.zeros_like(query, shape=(*query.shape[:-1], value.shape[-1]))
    log_sums = jnp.zeros_like(query, wide, (*query.shape[:-1], 1))
    return lax.scan(step, (outputs, log_sums, outputs[0].astype(wide), log_sums[0]), band.pairs())[0][:2]


@_attention.defjvp
def _attention_jvp(band: _Band, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Linear in the tangents, so JAX transposes it into the backward pass of flash attention."""
    (query, key, value, segments), dtype, wide = primals, primals[0].dtype, _wide(primals[0])
    output, log_sum = map(costly, _attention(band, *primals))
    d_query, d_key, d_value = (tangent.astype(wide) for tangent in tangents[:3])  # so gradients sum wide

    @never_kept
    def blocks(query: Any, key: Any, value: Any, log_sum: Any, segments: Any, i: Any, j: Any) -> Any:
        weights = jnp.exp(band.masked_scores(query[i], key[j], segments, i, j) - log_sum[i])
        return query[i], key[j], value[j], weights, weights.astype(dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(sums: Any, pair: jax.Array) -> tuple[Any, None]:
        i, j = pair

        @functools.partial(jax.checkpoint, prevent_cse=False)  # or the scores would leave their conditional
        def change(d_q: jax.Array, d_k: jax.Array, d_v: jax.Array) -> tuple[jax.Array, jax.Array]:
            q, k, v, weights, narrow = blocks(query, key, value, log_sum, segments, i, j)
            d_weights = weights * (band.scores(d_q, k, dtype) + band.scores(q, d_k, dtype))
            d_output = _weighted(d_weights, v, dtype) + _weighted(narrow, d_v, dtype)
            return d_output.astype(wide), d_weights.sum(axis=-1, keepdims=True)

        def no_change(*_: jax.Array) -> Any:
            return tuple(jnp.zeros_like(array, wide, array.shape[1:]) for array in (output, log_sum))

        rows = (_row(d, at).astype(dtype) for d, at in ((d_query, i), (d_key, j), (d_value, j)))
        changes = _unless_apart(segments, i, j, change, no_change, *rows)
        return [
            total.at[i].add(part, mode="promise_in_bounds") for total, part in zip(sums, changes, strict=True)
        ], None

    zeros = [jnp.zeros_like(array, wide) for array in (output, log_sum)]
    d_output, d_log_sum = lax.scan(step, zeros, band.pairs())[0]
    return (output, log_sum), ((d_output - d_log_sum * output).astype(dtype), d_log_sum)


def _row(blocks: jax.Array, index: jax.Array) -> jax.Array:
    """`blocks[index]` as a gather, whose transpose XLA adds to the gradient in place."""
    return blocks.at[index[None]].get(mode="promise_in_bounds", unique_indices=True)[0]
