"""The rows of one call: checking them, and setting padding aside so that no layer has to know of it."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from shardax.errors import ConfigError, ShapeMismatchError
from shardax.models.architecture import Architecture
from shardax.models.layers.context import Context, uncached_context

Array = jax.Array | np.ndarray

_IGNORED_TARGET = -100


class TokenInputs(NamedTuple):
    """The arguments that go with the tokens. Each is None or broadcasts to `[batch, time]`."""

    # Each is whatever the caller passed until `checked_rows` has made it an array.
    positions: Any = None
    segment_ids: Any = None
    mask: Any = None  # the tokens that count for the balance loss
    attention_mask: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arranged:
    """Tokens as the layers take them: in the vocabulary, and with any padding at the end of its row."""

    tokens: jax.Array
    context: Context
    after_bad_id: jax.Array  # whether an id outside the vocabulary comes earlier in the token's sequence
    attended: jax.Array | None  # in the caller's order: False for padding
    places: jax.Array | None  # where each of the caller's tokens now stands
    order: jax.Array | None  # where each token stood in the caller's row


def rectangular(values: object, name: str) -> Array:
    """Returns `values` as an array, on the host unless it is JAX's already."""
    try:
        return values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError as error:
        raise ShapeMismatchError(
            f"The rows of {name} differ in length. Pad them, and pass `attention_mask=`."
        ) from error


def checked_rows(tokens: ArrayLike | None, inputs: TokenInputs, vocab: int) -> tuple[Array, TokenInputs]:
    """Returns the arguments of a call as arrays. What is not traced has its values checked too."""
    tokens = rectangular(tokens, "tokens")
    if tokens.ndim != 2 or 0 in tokens.shape:
        raise ShapeMismatchError(
            f"Tokens must be [batch, time] with at least one of each, but have shape {tokens.shape}."
        )
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ConfigError(f"Tokens must be integer ids, but are {tokens.dtype}. Use the model's tokenizer.")
    arrays = [_checked_input(tokens, name, array) for name, array in inputs._asdict().items()]
    inputs = TokenInputs(*arrays)
    if not is_readable(tokens) or not is_readable(inputs.attention_mask):
        return tokens, inputs

    ids = np.asarray(tokens)
    attended = True if inputs.attention_mask is None else np.asarray(inputs.attention_mask) != 0
    is_outside = (ids < 0) | (ids >= vocab)
    outside = ids[is_outside & attended]
    if outside.size:
        raise ConfigError(
            f"Token {outside[0]} is outside the vocabulary, 0 to {vocab - 1}. Use the model's tokenizer. "
            "Padding may have any id where `attention_mask=` is 0."
        )
    if isinstance(tokens, jax.Array):
        return tokens, inputs
    return np.where(attended, ids, 0).astype(np.int32), inputs


def checked_embeddings(
    tokens: ArrayLike | None, embedded: ArrayLike, architecture: Architecture, dtype: np.dtype
) -> tuple[ArrayLike, Array]:
    """Returns the tokens of a call that has `inputs_embeds`, and those in `dtype`. Ids that nothing reads become 0."""
    values = rectangular(embedded, "inputs_embeds")
    rows = values.shape[:2] if tokens is None else rectangular(tokens, "tokens").shape
    if values.ndim != 3 or values.shape != (*rows, architecture.hidden):
        raise ShapeMismatchError(
            f"inputs_embeds must be [batch, time, hidden], here {(*rows, architecture.hidden)}, but is {values.shape}."
        )
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise ConfigError(f"inputs_embeds must be floats, but are {values.dtype}.")
    if architecture.stem is None:
        xp = jnp if isinstance(values, jax.Array) else np
        return xp.zeros_like(values[..., 0], np.int32), values.astype(dtype)
    if tokens is None:
        raise ConfigError(
            "This model's layers have inputs of their own, by token. Pass tokens beside inputs_embeds."
        )
    return tokens, values.astype(dtype)


def checked_temperature(temperature: ArrayLike | None) -> jax.Array | None:
    """Returns a temperature as a float32 scalar."""
    if temperature is None:
        return None
    value = rectangular(temperature, "temperature")
    is_number = value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.number)
    if not is_number or (is_readable(value) and not 0 < np.asarray(value) < np.inf):
        raise ConfigError(f"temperature must be a positive number, but is {temperature!r}.")
    return jnp.asarray(value, jnp.float32)


def is_readable(array: object) -> bool:
    """Returns whether this process can look at the values of `array` now."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _checked_input(tokens: Array, name: str, values: ArrayLike | None) -> Array | None:
    """Returns the field `name` of a `TokenInputs` as an array."""
    if values is None:
        return None
    array = rectangular(values, name)
    kinds = "iu" if name == "positions" else "iub"
    if name != "mask" and array.dtype.kind not in kinds:
        message = f"{name} must be integers, but are {array.dtype}."
        if name == "attention_mask":
            message += " Give 1 for a token and 0 for padding, not values to add to the scores."
        raise ConfigError(message)
    if array.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1])):
        raise ShapeMismatchError(f"{name} has shape {array.shape}, but the tokens have {tokens.shape}.")
    if name != "attention_mask" or not is_readable(array):
        return array
    mask = np.asarray(array)
    if (mask < 0).any():
        raise ConfigError(
            f"attention_mask must be 0 for padding and positive for a token, but holds {mask.min()}."
        )
    if mask.max() <= 1:  # a boolean mask marks no documents, and so needs no kernel for packed rows
        return mask.astype(bool)
    return array


def _widened(ids: Array) -> Array:
    """Returns ids of at least 32 bits. What narrower ones are compared with would wrap, as 256 does in uint8."""
    return ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)


def arranged(tokens: jax.Array, inputs: TokenInputs, vocab: jax.Array) -> Arranged:
    """Returns the rows for the layers. Causal layers never look ahead, so padding is harmless once it comes last."""
    tokens = cast(jax.Array, _widened(tokens))
    inputs = jax.tree.map(lambda array: jnp.broadcast_to(array, tokens.shape), inputs)
    if inputs.positions is not None:
        inputs = inputs._replace(positions=_widened(inputs.positions))
    attended = places = order = kept = None
    if inputs.attention_mask is not None:
        attended = inputs.attention_mask != 0
        order = jnp.argsort(~attended, axis=1, stable=True)
        places = jnp.argsort(order, axis=1)
        tokens, inputs = jax.tree.map(
            lambda array: jnp.take_along_axis(array, order, axis=1), (tokens, inputs)
        )
        kept = inputs.attention_mask != 0

    segment_ids = _segment_ids(inputs, kept)
    context = uncached_context(tokens, inputs.positions, segment_ids, inputs.mask)
    if kept is not None:
        real = kept if context.real is None else kept & context.real
        context = uncached_context(tokens, jnp.where(kept, context.positions, 0), segment_ids, real)

    outside = (tokens < 0) | (tokens >= vocab)
    segments = jnp.zeros_like(tokens, jnp.int32) if context.segments is None else context.segments
    after_bad_id = (jax.lax.cummax(jnp.where(outside, segments, -1), axis=1) == segments) & ~outside
    if kept is not None:
        after_bad_id &= kept
    return Arranged(jnp.where(outside, 0, tokens), context, after_bad_id, attended, places, order)


def _segment_ids(inputs: TokenInputs, kept: jax.Array | None) -> jax.Array | None:
    """Returns ids that change where a document starts, or None if each row is known to be one document.

    Collators mark documents by positions that start again, or by a mask of 1, 1, 2, 2. Segment ids overrule positions.
    """
    starts = []
    if inputs.segment_ids is not None:
        starts.append(inputs.segment_ids[:, 1:] != inputs.segment_ids[:, :-1])
    elif inputs.positions is not None:
        starts.append(inputs.positions[:, 1:] <= inputs.positions[:, :-1])
    if inputs.attention_mask is not None and inputs.attention_mask.dtype != bool:
        starts.append(inputs.attention_mask[:, 1:] != inputs.attention_mask[:, :-1])
    if not starts:
        return None
    any_start = jnp.stack(starts).any(axis=0)
    if kept is not None:  # the padding joins the last document, so that it does not count as many
        any_start &= kept[:, 1:]
    return jnp.cumsum(jnp.pad(any_start, ((0, 0), (1, 0))), axis=1, dtype=jnp.int32)


def marked_after_bad_ids(hidden: jax.Array, rows: Arranged) -> jax.Array:
    """Returns `hidden` `[batch, time, features]`, with NaN for the tokens that saw an id outside the vocabulary."""
    return jnp.where(rows.after_bad_id[..., None], jnp.nan, hidden)


def as_arranged(values: jax.Array, rows: Arranged) -> jax.Array:
    """Returns `values` `[batch, time]` in the order of the layers."""
    return values if rows.order is None else jnp.take_along_axis(values, rows.order, axis=1)


def arranged_embeddings(embedded: jax.Array, rows: Arranged) -> jax.Array:
    """Returns `embedded` `[batch, time, hidden]` in the order of the layers, and zero for padding."""
    if rows.attended is None or rows.order is None:
        return embedded
    zeroed = jnp.where(rows.attended[..., None], embedded, 0)
    return jnp.take_along_axis(zeroed, rows.order[..., None], axis=1)


def as_given(values: jax.Array, rows: Arranged) -> jax.Array:
    """Returns `values` `[batch, time, ...]` in the order of the call, and zero for padding."""
    if rows.attended is None or rows.places is None:
        return values
    features = tuple(range(2, values.ndim))
    moved = jnp.take_along_axis(values, jnp.expand_dims(rows.places, features), axis=1)
    return jnp.where(jnp.expand_dims(rows.attended, features), moved, 0)


def at_last_token(
    hidden: jax.Array, tokens: jax.Array, attention_mask: jax.Array | None, pad_token: jax.Array | None
) -> jax.Array:
    """Returns `hidden` `[batch, features]` at each row's last token that is no padding."""
    real = jnp.ones_like(tokens, bool) if pad_token is None else _widened(tokens) != pad_token
    if attention_mask is not None:
        real = real & jnp.broadcast_to(attention_mask != 0, real.shape)
    last = jnp.where(real, jnp.arange(tokens.shape[1])[None], 0).max(axis=1)
    return jnp.take_along_axis(hidden, last[:, None, None], axis=1)[:, 0]


def without_padding(targets: Array, attention_mask: ArrayLike | None, vocab: int) -> Array:
    """Returns `targets`, with -100 for padding, and for an id outside the vocabulary where padding may come next."""
    if attention_mask is None or targets.ndim != 2 or not jnp.issubdtype(targets.dtype, jnp.integer):
        return targets
    xp = jnp if isinstance(targets, jax.Array) or isinstance(attention_mask, jax.Array) else np
    attended = xp.atleast_2d(xp.asarray(attention_mask) != 0)
    if attended.shape not in (targets.shape, (1, targets.shape[1])):
        return targets
    next_is_attended = xp.pad(attended[:, 1:], ((0, 0), (0, 1)))
    is_scored = attended & (next_is_attended | (_widened(targets) < vocab))
    return xp.where(is_scored, targets.astype(np.int32), _IGNORED_TARGET)
