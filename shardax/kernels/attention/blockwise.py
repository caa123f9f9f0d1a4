"""Attention in XLA alone, one block of queries against one block of keys at a time.

              keys
    queries   x x . . .     The loop runs over the pairs marked x, which causality and the window leave.
              x x x . .     Its length is known when it is compiled. A pair whose keys all lie before
              . x x x .     its queries' documents is passed over when it runs.
              . . x x x

Only the output and each query's log-sum-exp are kept, and the derivative makes each pair's scores again.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.kernels.attention.visibility import AttentionInputs, padded, prefixed, visible
from shardax.kernels.kept import attention_result, never_kept
from shardax.kernels.rounding import ceil_div, rounded_up

ACCELERATOR_BLOCK = 1024

_CPU_BLOCK = 256
_SMALLEST_BLOCK = 256
_BLOCK_MULTIPLE = 8

Index = int | jax.Array
Sums = tuple[jax.Array, jax.Array]
"""An output and its log-sum-exp, or their tangents."""


@dataclasses.dataclass(frozen=True)
class _Band:
    """`count` blocks of `size` queries, whose own keys follow `earlier` blocks of keys.

    A block of queries is `[batch, kv heads, group, size, dim]`, and one of keys or values
    `[batch, kv heads, size, dim]`.
    """

    count: int
    earlier: int
    size: int
    scale: float
    window: int | None

    def pairs(self) -> jax.Array:
        """Returns int32 `[pairs, 2]`. Each row of blocks starts on the diagonal, where every query sees a key."""
        reach = self.earlier + self.count
        if self.window is not None:
            reach = ceil_div(self.window - 1, self.size)
        pairs = []
        for i in range(self.count):
            diagonal = self.earlier + i
            pairs += [(i, diagonal - back) for back in range(min(diagonal, reach) + 1)]
        return jnp.asarray(np.array(pairs, np.int32))

    def scores(self, query: jax.Array, key: jax.Array, dtype: DTypeLike) -> jax.Array:
        products = jnp.einsum("bhgqd,bhkd->bhgqk", query, key, preferred_element_type=dtype)
        return products.astype(_wide(query)) * self.scale

    def masked_scores(
        self, query: jax.Array, key: jax.Array, first: jax.Array | None, i: Index, j: Index
    ) -> jax.Array:
        """Returns the scores of query block `i` and key block `j`, with -inf for the keys that a query cannot see."""
        steps = jnp.arange(self.size, dtype=jnp.int32)
        queries = (self.earlier + i) * self.size + steps
        seen = visible(queries, j * self.size + steps, self.window, None if first is None else first[i])
        return jnp.where(seen[:, None, None], self.scores(query, key, _wide(query)), -jnp.inf)

    def if_documents_overlap(
        self,
        first: jax.Array | None,
        pair: jax.Array,
        work: Callable[..., Sums],
        idle: Callable[..., Sums],
        *operands: jax.Array,
    ) -> Sums:
        """Calls `work` on `operands`, or `idle` if no query of the pair is in a document of its keys."""
        if first is None:
            return work(*operands)
        i, j = pair
        overlaps = (first[i][:, 0] < (j + 1) * self.size).any()
        return lax.cond(overlaps, work, idle, *operands)


def portable_attention(operands: AttentionInputs, *, scale: float, window: int | None, on_cpu: bool) -> Sums:
    """Runs `blockwise_attention` in the dtype and the blocks that suit the device."""
    query, key, value, first = operands
    # XLA's CPU back end has no float16 product with a float32 sum, and is faster in float32 than in bfloat16.
    dtype = _wide(query) if on_cpu else query.dtype
    block = _CPU_BLOCK if on_cpu else ACCELERATOR_BLOCK
    if window is not None:
        block = min(block, max(window, _SMALLEST_BLOCK))
    operands = AttentionInputs(query.astype(dtype), key.astype(dtype), value.astype(dtype), first)
    output, log_sum = blockwise_attention(operands, scale=scale, window=window, block=block)
    return output.astype(query.dtype), log_sum


def blockwise_attention(operands: AttentionInputs, *, scale: float, window: int | None, block: int) -> Sums:
    """Returns the output and the log-sum-exp `[batch, time, heads]`, in blocks of at most about `block` tokens."""
    query, key, value, first = operands
    batch, time = query.shape[:2]
    size = _even_size(key.shape[1], block)
    earlier = operands.earlier
    padding = -earlier % size  # the queries' own keys must begin a block
    if padding:
        key = prefixed(key, padding)
        value = prefixed(value, padding)
        first = jnp.full((batch, 1), padding, jnp.int32) if first is None else first + padding
    band = _Band(ceil_div(time, size), ceil_div(earlier, size), size, scale, window)

    def to_blocks(array: jax.Array, mode: str = "constant") -> jax.Array:
        array = padded(array, size, mode).reshape(batch, -1, size, *array.shape[2:])
        return jnp.moveaxis(array, (1, 2), (0, max(array.ndim - 2, 2)))

    def to_rows(blocks: jax.Array) -> jax.Array:
        rows = lax.collapse(jnp.moveaxis(blocks, (0, 4), (1, 2)), 1, 3)
        return lax.collapse(rows[:, :time], 2, 4)

    query = to_blocks(query.reshape(batch, time, key.shape[2], -1, query.shape[-1]))
    key = to_blocks(key)
    value = to_blocks(value)
    if first is not None:
        first = to_blocks(jnp.broadcast_to(first, (batch, time)), "edge")
    if len(key) == 1:
        scores = band.masked_scores(query[0], key[0], first, 0, 0)
        output = attention_result(_weighted(jax.nn.softmax(scores), value[0], value.dtype))[None]
        log_sum = jax.nn.logsumexp(scores, axis=-1, keepdims=True)[None]
    else:
        output, log_sum = _attention(band, query, key, value, first)
    return to_rows(output), to_rows(log_sum)[..., 0]


def _even_size(tokens: int, block: int) -> int:
    """Returns the size that cuts `tokens` into the fewest equal blocks of at most about `block`."""
    count = ceil_div(tokens, block)
    return tokens if count == 1 else rounded_up(ceil_div(tokens, count), _BLOCK_MULTIPLE)


def _wide(array: jax.Array) -> np.dtype:
    return jnp.promote_types(array.dtype, jnp.float32)


def _weighted(weights: jax.Array, value: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value, preferred_element_type=dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attention(
    band: _Band, query: jax.Array, key: jax.Array, value: jax.Array, first: jax.Array | None
) -> Sums:
    """Scans the pairs of blocks with an online softmax, carrying all results and the current row's in float32."""
    wide = _wide(query)

    def step(carry: tuple[Sums, Sums], pair: jax.Array) -> tuple[tuple[Sums, Sums], None]:
        (outputs, log_sums), (output, log_sum) = carry
        i, j = pair

        def merge(output: jax.Array, log_sum: jax.Array) -> Sums:
            scores = band.masked_scores(query[i], key[j], first, i, j)
            maximum = jnp.maximum(log_sum, scores.max(axis=-1, keepdims=True))
            carried = jnp.exp(log_sum - maximum)
            weights = jnp.exp(scores - maximum)
            total = carried + weights.sum(axis=-1, keepdims=True)
            output = (carried * output + _weighted(weights, value[j], wide)) / total
            return output, maximum + jnp.log(total)

        begins_row = j == band.earlier + i
        output = jnp.where(begins_row, 0, output)
        log_sum = jnp.where(begins_row, -jnp.inf, log_sum)
        output, log_sum = band.if_documents_overlap(first, pair, merge, lambda *same: same, output, log_sum)
        outputs = lax.dynamic_update_index_in_dim(outputs, output.astype(outputs.dtype), i, 0)
        log_sums = lax.dynamic_update_index_in_dim(log_sums, log_sum, i, 0)
        return ((outputs, log_sums), (output, log_sum)), None

    log_sums = jnp.zeros_like(query[..., :1], wide)  # split over a mesh as the queries are
    outputs = jnp.broadcast_to(log_sums.astype(query.dtype), (*query.shape[:-1], value.shape[-1]))
    one_row = outputs[0].astype(wide), log_sums[0]
    (results, _), _ = lax.scan(step, ((outputs, log_sums), one_row), band.pairs())
    return results


@_attention.defjvp
def _attention_jvp(band: _Band, primals: tuple[Tree, ...], tangents: tuple[Tree, ...]) -> tuple[Sums, Sums]:
    """Computes the tangents linearly, so that JAX transposes this into the backward pass of flash attention."""
    query, key, value, first = primals
    dtype = query.dtype
    wide = _wide(query)
    output, log_sum = map(attention_result, _attention(band, *primals))
    d_query, d_key, d_value = (tangent.astype(wide) for tangent in tangents[:3])  # so gradients sum wide

    @never_kept
    def blocks(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        log_sum: jax.Array,
        first: jax.Array | None,
        pair: jax.Array,
    ) -> tuple[jax.Array, ...]:
        i, j = pair
        weights = jnp.exp(band.masked_scores(query[i], key[j], first, i, j) - log_sum[i])
        return query[i], key[j], value[j], weights, weights.astype(dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(sums: Sums, pair: jax.Array) -> tuple[Sums, None]:
        i, j = pair

        @functools.partial(jax.checkpoint, prevent_cse=False)  # or the scores would leave their conditional
        def change(d_q: jax.Array, d_k: jax.Array, d_v: jax.Array) -> Sums:
            q, k, v, weights, narrow = blocks(query, key, value, log_sum, first, pair)
            d_weights = weights * (band.scores(d_q, k, dtype) + band.scores(q, d_k, dtype))
            d_output = _weighted(d_weights, v, dtype) + _weighted(narrow, d_v, dtype)
            return d_output.astype(wide), d_weights.sum(axis=-1, keepdims=True)

        def no_change(*_: jax.Array) -> Sums:
            return jnp.zeros_like(output[0], wide), jnp.zeros_like(log_sum[0], wide)

        d_q = _row(d_query, i).astype(dtype)
        d_k = _row(d_key, j).astype(dtype)
        d_v = _row(d_value, j).astype(dtype)
        d_output, d_log_sum = band.if_documents_overlap(first, pair, change, no_change, d_q, d_k, d_v)
        d_outputs = sums[0].at[i].add(d_output, mode="promise_in_bounds")
        d_log_sums = sums[1].at[i].add(d_log_sum, mode="promise_in_bounds")
        return (d_outputs, d_log_sums), None

    zeros = jnp.zeros_like(output, wide), jnp.zeros_like(log_sum, wide)
    (d_output, d_log_sum), _ = lax.scan(step, zeros, band.pairs())
    return (output, log_sum), ((d_output - d_log_sum * output).astype(dtype), d_log_sum)


def _row(blocks: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `blocks[index]` by a gather, whose transpose XLA adds to the gradient in place."""
    return blocks.at[index[None]].get(mode="promise_in_bounds", unique_indices=True)[0]
