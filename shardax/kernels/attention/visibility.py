"""Which keys a query sees: earlier ones, within its window and its document."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class AttentionInputs(NamedTuple):
    """What every form of attention takes. The queries belong to the last tokens of the keys.

    Attributes:
        query: `[batch, time, heads, dim]`.
        key: `[batch, earlier + time, kv heads, dim]`.
        value: `[batch, earlier + time, kv heads, value dim]`.
        first: int32 `[batch, time]`, the index of the first key of each query's document. It is `[batch, 1]`
            if all queries of a row are in one document, and None if all keys are.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    first: jax.Array | None

    @property
    def earlier(self) -> int:
        """The keys before the first query's own."""
        return self.key.shape[1] - self.query.shape[1]


def document_starts(segments: jax.Array) -> jax.Array:
    """Returns, for each token of `segments` `[batch, time]`, the index at which its run of equal ids begins."""
    index = jnp.arange(segments.shape[1], dtype=jnp.int32)[None]
    begins = segments != jnp.roll(segments, 1, axis=1)
    return lax.cummax(jnp.where(begins, index, 0), axis=1)


def keys_up_to_queries(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    *,
    offset: int | jax.Array,
    window: int | None,
) -> AttentionInputs:
    """Returns the queries from `offset`, with the keys and values that they may see.

    A traced offset keeps room for as many earlier keys as any offset would need. Those that it lacks are
    zeros before the first document.
    """
    time = query.shape[1]
    most_earlier = offset if isinstance(offset, int) else key.shape[1] - time
    earlier = most_earlier if window is None else min(most_earlier, window - 1)

    def cut(array: jax.Array) -> jax.Array:
        if isinstance(offset, int):
            return array[:, offset - earlier : offset + time]
        return lax.dynamic_slice_in_dim(prefixed(array, earlier), offset, earlier + time, axis=1)

    if segments is not None:
        starts = lax.dynamic_slice_in_dim(document_starts(segments), offset, time, axis=1)
    elif isinstance(offset, int):
        return AttentionInputs(query, cut(key), cut(value), None)
    else:
        starts = jnp.zeros((len(key), 1), jnp.int32)
    return AttentionInputs(query, cut(key), cut(value), jnp.maximum(starts - (offset - earlier), 0))


def visible(queries: jax.Array, keys: jax.Array, window: int | None, first: jax.Array | None) -> jax.Array:
    """Returns bool `[batch or 1, queries, keys]`, from the index of each token and each query's `first`."""
    distance = queries[None, :, None] - keys[None, None, :]
    seen = distance >= 0
    if window is not None:
        seen &= distance < window
    if first is not None:
        seen &= keys[None, None, :] >= first[:, :, None]
    return seen


def padded(array: jax.Array, multiple: int, mode: str = "constant") -> jax.Array:
    """Pads `array` `[batch, time, ...]` at the end to a `multiple` of tokens. No earlier token sees the padding."""
    widths = [(0, 0)] * array.ndim
    widths[1] = (0, -array.shape[1] % multiple)
    return jnp.pad(array, widths, mode)


def prefixed(array: jax.Array, count: int) -> jax.Array:
    """Returns `array` `[batch, time, ...]` after `count` tokens of zeros."""
    widths = [(0, 0)] * array.ndim
    widths[1] = (count, 0)
    return jnp.pad(array, widths)


def apply_sinks(output: jax.Array, log_sum: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """Rescales `output` `[batch, time, heads, dim]` as if each softmax also held a sink: a score with no value."""
    if sinks is None:
        return output
    share = jax.nn.sigmoid(log_sum - sinks.astype(log_sum.dtype)[None, None])
    return (output * share[..., None]).astype(output.dtype)
