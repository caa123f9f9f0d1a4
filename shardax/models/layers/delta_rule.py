"""The gated delta rule, one token at a time and in chunks.

Each head keeps a matrix `S` `[key dim, value dim]`. A token decays it, corrects what it recalls for the
token's key towards the token's value, and reads it with the query:

    S = exp(log_decay) * S
    S = S + outer(key, rate * (value - key @ S))
    output = query @ S

Within a chunk each correction depends linearly on the earlier ones, so all of them come from one triangular
inverse, and only the state between chunks is sequential. The state, the decays, that inverse and all sums are
float32. The operands of the other products have the dtype of the values, as in the model's reference kernels.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shardax.kernels.problems import device_of
from shardax.parallel.split_rows import of_earlier_runs, preceding

# The tokens in a chunk and in a span. An accelerator pays for each launch, and a CPU for each multiplication.
CPU_SIZES = (64, 1024)
ACCELERATOR_SIZES = (128, 4096)

_FORGETS = -128.0  # a log-decay that leaves nothing in float32
_GRID = 2.0**-8  # sums of its multiples are exact in float32


def recurrent_step(
    state: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    rate: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Runs one token. Returns the new state `[batch, heads, key dim, value dim]` and the output.

    `query` and `key` are `[batch, key heads, key dim]`, where neighbouring heads share a key head. `value` and the
    output are `[batch, heads, value dim]`, and `log_decay` and `rate` `[batch, heads]`.
    """
    query = jnp.repeat(query, value.shape[1] // query.shape[1], axis=1)
    key = jnp.repeat(key, value.shape[1] // key.shape[1], axis=1)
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
) -> tuple[jax.Array, jax.Array]:
    """Runs many tokens as `recurrent_step` runs one. All but `state` have a time axis after the batch axis.

    `segments` `[batch, time]` counts up from 0, and the state is cleared wherever it rises. The chunks of
    a span are solved together, and the backward pass keeps only the state between spans.
    """
    batch, time = query.shape[:2]
    chunk_size, span = CPU_SIZES if device_of(value).platform == "cpu" else ACCELERATOR_SIZES
    tokens = query, key, value, log_decay, rate
    segments = jnp.zeros((batch, time), jnp.int32) if segments is None else segments
    if time <= span:
        return _of_span(state, tokens, segments, chunk_size)
    spans = math.ceil(time / span)
    length = math.ceil(time / (spans * chunk_size)) * chunk_size  # spans of equal length, in whole chunks

    def in_spans(x: jax.Array, mode: str = "constant") -> jax.Array:
        return _in_runs(x, length, mode).swapaxes(0, 1)

    segments = in_spans(segments, "edge")
    # Each span counts its segments from the last one of the span before it.
    segments -= jnp.concatenate([jnp.zeros_like(segments[:1, :, -1:]), segments[:-1, :, -1:]])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(
        state: jax.Array, sliced: tuple[tuple[jax.Array, ...], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        span_tokens, span_segments = sliced
        return _of_span(state, span_tokens, span_segments, chunk_size)

    state, outputs = jax.lax.scan(step, state, (tuple(map(in_spans, tokens)), segments))
    return state, outputs.swapaxes(0, 1).reshape(batch, -1, *outputs.shape[3:])[:, :time]


def of_split_rows(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    rate: jax.Array,
    segments: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    """Returns the outputs for this device's run of rows that the manual `axes` split along their length.

    The rule is linear in its first state. So each device runs it from zeros and, in further columns, from the identity.
    That gives what its run adds to the state and how it maps the state before, and the devices chain those maps.
    """
    batch, _, heads, value_dim = value.shape
    key_dim = key.shape[-1]
    identity = jnp.eye(key_dim, value_dim + key_dim, value_dim, dtype=jnp.float32)
    if segments is not None:
        segments -= preceding(segments, 1, axes)
    widened = jnp.pad(value, ((0, 0), (0, 0), (0, 0), (0, key_dim)))
    start = jnp.broadcast_to(identity, (batch, heads, *identity.shape))
    state, outputs = chunked(start, query, key, widened, log_decay, rate, segments)

    def chained(earlier: jax.Array, later: jax.Array) -> jax.Array:
        added = later.at[..., value_dim:].set(0)
        return _product("...ik,...kv->...iv", later[..., value_dim:], earlier, jnp.float32) + added

    first_state = of_earlier_runs(state, chained, axes)[..., :value_dim]
    recalled = _product("bthk,bhkv->bthv", outputs[..., value_dim:], first_state, value.dtype)
    return outputs[..., :value_dim] + recalled


def _product(subscripts: str, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the float32 einsum of two operands that are rounded to `dtype`."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=jnp.float32)


def _cancelling_product(left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `left @ right`, whose terms cancel where keys are alike, with more bits than `dtype` has."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.HIGH
    return jnp.matmul(left.astype(jnp.float32), right.astype(jnp.float32), precision=precision)


def _in_runs(x: jax.Array, size: int, mode: str) -> jax.Array:
    """Reshapes `[batch, time, ...]` to `[batch, runs, size, ...]`. Zeros at the end leave the state alone."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, -x.shape[1] % size)
    x = jnp.pad(x, padding, mode)
    return x.reshape(len(x), -1, size, *x.shape[2:])


def _of_span(
    state: jax.Array, tokens: tuple[jax.Array, ...], segments: jax.Array, chunk_size: int
) -> tuple[jax.Array, jax.Array]:
    """Solves all chunks of one span together. `tokens` are the query, key, value, log-decay and rate."""
    batch, time = segments.shape
    size = min(chunk_size, time)
    dtype = tokens[2].dtype
    product = functools.partial(_product, dtype=dtype)

    def in_chunks(x: jax.Array, mode: str = "constant") -> jax.Array:
        """Reshapes `[batch, time, heads, ...]` to `[chunks, batch, heads, size, ...]`."""
        return jnp.moveaxis(_in_runs(x, size, mode), (1, 2), (0, 3))

    query, key, value, log_decay, rate = map(in_chunks, tokens)
    segments = in_chunks(segments[..., None], "edge")
    between, carried = _decays(log_decay, segments)

    def for_each_head(x: jax.Array) -> jax.Array:
        return jnp.repeat(x, value.shape[2] // key.shape[2], axis=2)

    overlap = rate[..., None] * between * for_each_head(product("...ik,...jk->...ij", key, key))
    scores = between * for_each_head(product("...ik,...jk->...ij", query, key))
    query = for_each_head(query)
    key = for_each_head(key)

    # A chunk's corrections are `from_values - from_state @ S`, where `S` is the state before it.
    mixing = _unit_lower_inverse(overlap, dtype) * rate[..., None, :]
    from_values = _cancelling_product(mixing, value, dtype).astype(dtype)
    from_state = _cancelling_product(mixing * carried[..., None, :], key, dtype).astype(dtype)
    writing = (between[..., -1, :, None] * key).astype(dtype)

    erased = product("...jk,...jl->...kl", writing, from_state)
    written = product("...jk,...jv->...kv", writing, from_values)
    state, states = _chained(dtype, carried[..., -1, None, None], erased, written, state)

    corrections = from_values - product("...ik,...kv->...iv", from_state, states)
    outputs = carried[..., None] * product("...ik,...kv->...iv", query, states)
    outputs += product("...ij,...jv->...iv", scores, corrections)
    outputs = jnp.moveaxis(outputs, (0, 3), (1, 2))
    return state, outputs.reshape(batch, -1, *outputs.shape[3:])[:, :time]


def _chain(
    dtype: DTypeLike, kept: jax.Array, erased: jax.Array, written: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the last state and that before each chunk, which turns `S` into `kept * S - erased @ S + written`."""

    def advance(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        kept, erased, written = chunk
        return kept * state - _cancelling_product(erased, state, dtype) + written, state

    # On a GPU, each iteration costs a launch for its counter, so long loops are unrolled.
    return jax.lax.scan(advance, state, (kept, erased, written), unroll=4 if len(kept) >= 32 else 1)


_chained = jax.custom_jvp(_chain, nondiff_argnums=(0,))


@_chained.defjvp
def _chained_jvp(
    dtype: DTypeLike, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """Runs the tangents through the same chain, so that the backward pass too has just one product in its loop."""
    kept, erased, _, _ = primals
    kept_dot, erased_dot, written_dot, state_dot = tangents
    last, states = _chained(dtype, *primals)
    added = kept_dot * states - _cancelling_product(erased_dot, states, dtype) + written_dot
    return (last, states), _chain(dtype, kept, erased, added, state_dot)


def _decays(log_decay: jax.Array, segments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns what is left at token `i` of what token `j` wrote, `[..., i, j]`, and of the chunk's first state."""
    # A slow decay would drown in the running total after a fast one. So the totals have a coarse part, whose sums
    # are exact in float32, and a small rest.
    log_decay = jnp.maximum(log_decay, _FORGETS)
    coarse = jax.lax.stop_gradient(jnp.round(log_decay / _GRID) * _GRID)
    coarse_total = jnp.cumsum(coarse, axis=-1)
    fine_total = jnp.cumsum(log_decay - coarse, axis=-1)

    def differences(total: jax.Array) -> jax.Array:
        return total[..., :, None] - total[..., None, :]

    since = jnp.tril(differences(coarse_total) + differences(fine_total), -1)
    between = jnp.tril(jnp.where(differences(segments) == 0, jnp.exp(since), 0))
    segment_before = jnp.concatenate([jnp.zeros_like(segments[:1, ..., -1:]), segments[:-1, ..., -1:]])
    return between, jnp.where(segments == segment_before, jnp.exp(coarse_total + fine_total), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _unit_lower_inverse(matrix: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the inverse of the identity plus what `matrix` has below its diagonal."""
    identity = jnp.zeros_like(matrix) + jnp.eye(matrix.shape[-1], dtype=matrix.dtype)[None, None, None]
    return jax.lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True, unit_diagonal=True)


@_unit_lower_inverse.defjvp
def _inverse_jvp(
    dtype: jnp.dtype, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_lower_inverse(*primals, dtype)
    left = _cancelling_product(inverse, jnp.tril(tangents[0], -1), dtype)
    return inverse, -_cancelling_product(left, inverse, dtype)
