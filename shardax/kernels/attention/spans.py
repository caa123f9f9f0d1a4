"""Attention to a cache in XLA, in a time that follows the slots in use and not the cache's size.

A sequence has a ring of slots in a pool, and its token key_positions position `p` lies in slot `p % size` of the ring.
A loop takes a span of every ring key_positions a time into a running softmax, and ends when it has passed the fullest.

    a span     128 slots on a CPU and 1,024 on an accelerator, the only part of the pool that is copied
    carried    each query's largest score, sum of weights and weighted sum of values, in at least float32
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardax.aliases import Tree
from shardax.kernels.rounding import ceil_div
from shardax.kernels.xla.fused import unrolled_sum

ACCELERATOR_SPAN = 1024

_CPU_SPAN = 128
_LANES = 16


class Cached(NamedTuple):
    """What a layer has kept.

    Attributes:
        entries: `[slots, kv heads, features]`. A key is the first features, and a value the last.
        rings: int32 `[batch, 2]`, each sequence's first slot and its number of slots.
        lengths: int32 `[batch]`, the tokens that have gone into each ring.
    """

    # Arrays, or their partition specs.
    entries: Tree
    rings: Tree
    lengths: Tree


_Softmax = tuple[jax.Array, jax.Array, jax.Array]
"""A running softmax: the largest score so far, the sum of the weights, and the weighted sum of the values."""


def attend_in_spans(
    query: jax.Array,
    cached: Cached,
    own: jax.Array | None,
    *,
    value_dim: int,
    scale: float,
    window: int | None,
    on_cpu: bool,
) -> tuple[jax.Array, jax.Array]:
    """Runs `attend_to_cache` in XLA."""
    batch, time, heads, dim = query.shape
    slots, kv_heads, _ = cached.entries.shape
    wide = jnp.promote_types(query.dtype, jnp.float32)
    # XLA's CPU back end has no float16 product with a float32 sum, and is faster in float32 than in bfloat16.
    dtype = wide if on_cpu else query.dtype
    span = min(slots, _CPU_SPAN if on_cpu else ACCELERATOR_SPAN)
    grouped = query.astype(dtype).reshape(batch, time, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)
    starts = cached.rings[:, :1]
    sizes = cached.rings[:, 1:]
    lengths = cached.lengths[:, None]
    pool = lax.optimization_barrier(cached.entries)  # or XLA repeats the last write into a copy of it
    products = _Loops if on_cpu and time == 1 else _Matmuls
    already_cached = own is None  # in which case `lengths` counts the query's own token
    positions = lengths + jnp.arange(time)[None] - already_cached

    def add_entries(
        softmax: _Softmax, entries: jax.Array, key_positions: jax.Array, filled: jax.Array
    ) -> _Softmax:
        """Adds those of `entries` `[batch, n, kv heads, features]` that are `filled` `[batch, n]` to the softmax."""
        maximum, total, output = softmax
        entries = lax.optimization_barrier(entries)
        scores = products.scores(grouped, entries)
        distance = positions[:, :, None] - key_positions[:, None]
        seen = filled[:, None] & (distance >= 0)
        seen &= True if window is None else distance < window
        scores = jnp.where(seen[:, None, None], scores * scale, -jnp.inf)
        new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
        decay = jnp.exp(maximum - new_maximum)
        weights = jnp.exp(scores - new_maximum)
        added = products.sums(weights.astype(dtype), entries, filled, value_dim)
        return new_maximum, decay * total + weights.sum(-1, keepdims=True), decay * output + added

    def add_span(index: jax.Array, softmax: _Softmax) -> _Softmax:
        first = jnp.minimum(starts + index * span, slots - span)  # the pool's last span starts early
        cut = functools.partial(lax.dynamic_slice_in_dim, pool, slice_size=span, allow_negative_indices=False)
        slot = first - starts + jnp.arange(span)[None]
        filled = (slot >= index * span) & (slot < jnp.minimum(lengths, sizes))
        entries = jax.vmap(cut)(first[:, 0])
        # A slot holds the last token that went into it.
        key_positions = lengths - 1 - (lengths - 1 - slot) % sizes
        return add_entries(softmax, entries, key_positions, filled)

    maximum = jnp.full((*grouped.shape[:-1], 1), jnp.finfo(wide).min, wide)
    softmax = maximum, jnp.zeros_like(maximum), jnp.zeros((*grouped.shape[:-1], value_dim), wide)
    if own is not None:
        softmax = add_entries(softmax, own, positions, jnp.ones(positions.shape, bool))
    spans: int | jax.Array = 1
    if own is not None or span != slots:
        fullest = jnp.minimum(lengths, sizes).max()
        spans = ceil_div(fullest, span)
    maximum, total, output = lax.fori_loop(0, spans, add_span, softmax)
    output = output / total
    log_sum = maximum + jnp.log(total)

    def ungroup(array: jax.Array) -> jax.Array:
        return array.transpose(0, 3, 1, 2, 4).reshape(batch, time, heads, -1)

    output = ungroup(output)
    log_sum = ungroup(log_sum)
    return output.astype(query.dtype), log_sum[..., 0]


class _Matmuls:
    """The two products, of `[batch, kv heads, group, time, ...]` with entries `[batch, n, kv heads, features]`."""

    @staticmethod
    def scores(query: jax.Array, entries: jax.Array) -> jax.Array:
        keys = entries[..., : query.shape[-1]].astype(query.dtype).transpose(0, 2, 1, 3)
        wide = jnp.promote_types(query.dtype, jnp.float32)
        return jnp.einsum("bhgqd,bhkd->bhgqk", query, keys, preferred_element_type=wide)

    @staticmethod
    def sums(weights: jax.Array, entries: jax.Array, filled: jax.Array, value_dim: int) -> jax.Array:
        values = jnp.where(filled[..., None, None], entries[..., -value_dim:], 0).transpose(0, 2, 1, 3)
        wide = jnp.promote_types(weights.dtype, jnp.float32)
        return jnp.einsum(
            "bhgqk,bhkd->bhgqd", weights, values.astype(weights.dtype), preferred_element_type=wide
        )


class _Loops:
    """The same for one token on a CPU, where transposing the entries would take longer than multiplying them."""

    @staticmethod
    def scores(query: jax.Array, entries: jax.Array) -> jax.Array:
        lanes = math.gcd(query.shape[-1], _LANES)
        query = lax.optimization_barrier(query[:, None, :, :, 0])
        cuts = (slice(start, start + lanes) for start in range(0, query.shape[-1], lanes))
        terms = (entries[:, :, :, None, cut].astype(query.dtype) * query[..., cut] for cut in cuts)
        partial = lax.optimization_barrier(unrolled_sum(terms))
        scores = lax.optimization_barrier(unrolled_sum(partial[..., lane] for lane in range(lanes)))
        return scores.transpose(0, 2, 3, 1)[:, :, :, None]

    @staticmethod
    def sums(weights: jax.Array, entries: jax.Array, filled: jax.Array, value_dim: int) -> jax.Array:
        batch, count = filled.shape
        run = math.gcd(filled.shape[1], _LANES)
        weights, filled = lax.optimization_barrier((weights[:, :, :, 0].transpose(0, 3, 1, 2), filled))
        weights, entries, filled = (
            array.reshape(batch, count // run, run, *array.shape[2:]) for array in (weights, entries, filled)
        )

        def term(index: int) -> jax.Array:
            values = entries[:, :, index, :, None, -value_dim:].astype(weights.dtype)
            weight = weights[:, :, index, ..., None]
            is_filled = filled[:, :, index, None, None, None]
            return weight * jnp.where(is_filled, values, 0)

        partial = lax.optimization_barrier(unrolled_sum(map(term, range(run))))
        return unrolled_sum(partial[:, index] for index in range(count // run))[:, :, :, None]
