"""The gated delta rule, one token at a time and in chunks.

Each head keeps a matrix `S` `[key dim, value dim]`. A token decays it, corrects what it recalls for the
token's key towards the token's value, and reads it with the query:

    S = exp(log_decay) * S
    S = S + outer(key, rate * (value - key @ S))
    output = query @ S

Within a chunk each correction depends linearly on the earlier ones, so all of them come from one
triangular solve, and only the state between chunks is sequential. Everything here is float32.
"""

import functools

import jax
import jax.numpy as jnp

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def recurrent_step(
    state: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    rate: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One token. Returns the new state `[batch, heads, key dim, value dim]` and the output.

    `query` and `key` are `[batch, heads, key dim]`, `value` and the output `[batch, heads, value dim]`,
    `log_decay` and `rate` `[batch, heads]`.
    """
    state = state * jnp.exp(log_decay)[..., None, None]
    correction = rate[..., None] * (value - jnp.sum(key[..., None] * state, axis=-2))
    state = state + key[..., None] * correction[..., None, :]
    return state, jnp.sum(query[..., None] * state, axis=-2)


def chunked(
    state: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    rate: jax.Array,
    segments: jax.Array | None = None,
    chunk_size: int = 64,
    *,
    span: int = 1024,
) -> tuple[jax.Array, jax.Array]:
    """Many tokens: as `recurrent_step`, with a time axis after the batch axis of all but `state`.

    `segments` `[batch, time]` counts up from 0, and the state is cleared wherever it rises. The chunks of
    about `span` tokens are solved together, and the backward pass keeps only the state between spans.
    """
    batch, time = query.shape[:2]
    tokens = query, key, value, log_decay, rate
    segments = jnp.zeros((batch, time), jnp.int32) if segments is None else segments
    if time <= span:
        return _of_span(state, tokens, segments, chunk_size)
    length = -(-time // (-(-time // span) * chunk_size)) * chunk_size

    def in_spans(x: jax.Array, mode: str = "constant") -> jax.Array:
        return _in_runs(x, length, mode).swapaxes(0, 1)

    segments = in_spans(segments, "edge")
    segments -= jnp.concatenate([jnp.zeros_like(segments[:1, :, -1:]), segments[:-1, :, -1:]])
    step = jax.checkpoint(
        lambda state, sliced: _of_span(state, sliced[0], sliced[1], chunk_size), prevent_cse=False
    )
    state, outputs = jax.lax.scan(step, state, (tuple(map(in_spans, tokens)), segments))
    return state, outputs.swapaxes(0, 1).reshape(batch, -1, *outputs.shape[3:])[:, :time]


def _in_runs(x: jax.Array, size: int, mode: str) -> jax.Array:
    """`[batch, time, ...]` to `[batch, runs, size, ...]`. Zeros at the end leave the state alone."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2), mode)
    return x.reshape(len(x), -1, size, *x.shape[2:])


def _of_span(
    state: jax.Array, tokens: tuple[jax.Array, ...], segments: jax.Array, chunk_size: int
) -> tuple[jax.Array, jax.Array]:
    batch, time = segments.shape
    size = min(chunk_size, time)

    def in_chunks(x: jax.Array, mode: str = "constant") -> jax.Array:
        """`[batch, time, heads, ...]` to `[chunks, batch, heads, size, ...]`."""
        return jnp.moveaxis(_in_runs(x, size, mode), (1, 2), (0, 3))

    query, key, value, log_decay, rate = map(in_chunks, tokens)
    segments = in_chunks(segments[..., None], "edge")
    segment_before = jnp.concatenate([jnp.zeros_like(segments[:1, ..., -1:]), segments[:-1, ..., -1:]])

    # Of what token j wrote, between[i, j] is left at token i; of the chunk's first state, carried[i].
    # Summing each span afresh, rather than subtracting running totals, keeps slow decays after fast ones.
    spans = jnp.cumsum(
        jnp.tril(jnp.broadcast_to(log_decay[..., None], (*log_decay.shape, size)), -1), axis=-2
    )
    between = jnp.tril(jnp.where(segments[..., :, None] == segments[..., None, :], jnp.exp(spans), 0))
    carried = jnp.where(segments == segment_before, jnp.exp(jnp.cumsum(log_decay, axis=-1)), 0)[..., None]

    overlap = rate[..., None] * between * _einsum("...ik,...jk->...ij", key, key)
    targets = rate[..., None] * jnp.concatenate([value, carried * key], axis=-1)
    solved = jax.lax.linalg.triangular_solve(overlap, targets, left_side=True, lower=True, unit_diagonal=True)
    from_values, from_state = jnp.split(solved, [value.shape[-1]], axis=-1)
    scores = between * _einsum("...ik,...jk->...ij", query, key)

    def advance(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        from_values, from_state, scores, reading, writing, kept = chunk
        corrections = from_values - _einsum("...ik,...kv->...iv", from_state, state)
        output = _einsum("...ik,...kv->...iv", reading, state)
        output += _einsum("...ij,...jv->...iv", scores, corrections)
        return kept * state + _einsum("...jk,...jv->...kv", writing, corrections), output

    writing = between[..., -1, :, None] * key
    chunks = (from_values, from_state, scores, carried * query, writing, carried[..., -1:, :])
    state, outputs = jax.lax.scan(advance, state, chunks)
    outputs = jnp.moveaxis(outputs, (0, 3), (1, 2))
    return state, outputs.reshape(batch, -1, *outputs.shape[3:])[:, :time]
