"""The rows of one call: checking them, and setting padding aside so that no layer has to know of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import ConfigError, ShapeMismatchError
from shardax.models.layers.context import Context, uncached_context

Method = TypeVar("Method", bound=Callable[..., Any])

_MASK_ADVICE = "If this is a tokenizer's mask, pass it as `attention_mask=`."


class Given(NamedTuple):
    """What goes with the tokens. Each is None or broadcasts to them."""

    positions: Any = None
    segment_ids: Any = None
    mask: Any = None  # the tokens that count for the balance loss
    attention_mask: Any = None
    second: Any = None  # traced positions that may be an attention mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Tokens as the layers take them: in the vocabulary, and with any padding at the end of its row."""

    tokens: jax.Array
    context: Context
    spoilt: jax.Array  # whether an id outside the vocabulary comes earlier in the token's sequence
    attended: jax.Array | None  # as given: False for padding
    places: jax.Array | None  # where each given token now stands


class _Second(NamedTuple):
    array: Any


def wary_of_masks(method: Method) -> Method:
    """Marks positions that are passed in second place, where transformers takes its attention mask."""

    @functools.wraps(method)
    def marking(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and args[1] is not None:
            args = (args[0], _Second(args[1]), *args[2:])
        return method(self, *args, **kwargs)

    return cast(Method, marking)


def rectangular(values: Any, name: str) -> Any:
    """`values` as an array, on the host unless it is JAX's already."""
    try:
        return values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError as error:
        raise ShapeMismatchError(
            f"The rows of {name} differ in length. Pad them, and pass `attention_mask=`."
        ) from error


def checked_rows(tokens: Any, given: Given, vocab: int) -> tuple[Any, Given]:
    """The arguments of a call as arrays. What is not traced has its values checked too."""
    tokens = rectangular(tokens, "tokens")
    if tokens.ndim != 2 or 0 in tokens.shape:
        raise ShapeMismatchError(
            f"Tokens must be [batch, time] with at least one of each, but have shape {tokens.shape}."
        )
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ConfigError(f"Tokens must be integer ids, but are {tokens.dtype}. Use the model's tokenizer.")
    is_second = isinstance(given.positions, _Second)
    given = given._replace(positions=given.positions.array) if is_second else given
    given = Given(*(_checked_beside(tokens, name, array) for name, array in given._asdict().items()))
    if is_second and not is_readable(given.positions):
        given = given._replace(positions=None, second=given.positions)
    elif is_second and _looks_like_a_mask(np.asarray(given.positions)):
        raise ConfigError(
            "The second argument is positions, but it holds only zeros and runs of ones. "
            f"{_MASK_ADVICE} If not, pass it as `positions=`."
        )
    if not all(map(is_readable, (tokens, given.attention_mask, given.second))):
        return tokens, given
    seen = np.asarray(tokens)
    attended = True if given.attention_mask is None else np.asarray(given.attention_mask) != 0
    if (outside := seen[((seen < 0) | (seen >= vocab)) & attended]).size:
        raise ConfigError(
            f"Token {outside[0]} is outside the vocabulary, 0 to {vocab - 1}. Use the model's tokenizer. "
            "Padding may have any id where `attention_mask=` is 0."
        )
    return tokens if isinstance(tokens, jax.Array) else np.where(attended, seen, 0).astype(np.int32), given


def is_readable(array: Any) -> bool:
    """Whether this process can look at the values of `array` now."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _checked_beside(tokens: Any, name: str, array: Any) -> Any:
    if array is None:
        return None
    array = rectangular(array, name)
    if name != "mask" and array.dtype.kind not in ("iu" if name == "positions" else "iub"):
        advice = {
            "positions": f" {_MASK_ADVICE}",
            "attention_mask": " Give 1 for a token and 0 for padding, not values to add to the scores.",
        }
        raise ConfigError(f"{name} must be integers, but are {array.dtype}.{advice.get(name, '')}")
    if array.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1])):
        raise ShapeMismatchError(f"{name} has shape {array.shape}, but the tokens have {tokens.shape}.")
    if name == "attention_mask" and is_readable(array) and not np.isin(np.asarray(array), (0, 1)).all():
        raise ConfigError(
            "attention_mask must be 1 for a token and 0 for padding, but holds other values. Numbers that tell "
            "packed sequences apart go in `segment_ids=`."
        )
    return array


def _widened(ids: Any) -> Any:
    """In a narrow dtype, what ids are compared with would wrap, as a vocabulary of 256 does in uint8."""
    return ids if ids is None or ids.dtype.itemsize >= 4 else ids.astype(np.int32)


def _looks_like_a_mask(positions: Any) -> Any:
    """No sequence has two tokens at position 1."""
    ones = positions == 1
    return (ones | (positions == 0)).all() & (ones[..., 1:] & ones[..., :-1]).any()


def arranged(tokens: jax.Array, given: Given, vocab: jax.Array) -> tuple[Rows, None]:
    """The rows for the layers. Causal layers never look ahead, so padding is harmless once it comes last."""
    tokens = _widened(tokens)
    given = jax.tree.map(lambda array: jnp.broadcast_to(array, tokens.shape), given)
    given = given._replace(positions=_widened(given.positions), second=_widened(given.second))
    attended = None if given.attention_mask is None else given.attention_mask.astype(bool)
    if given.second is not None:
        is_mask = _looks_like_a_mask(given.second)
        attended = (True if attended is None else attended) & (~is_mask | (given.second == 1))
    places = None
    if attended is not None:
        order = jnp.argsort(~attended, axis=1, stable=True)
        places, given = jnp.argsort(order, axis=1), given._replace(attention_mask=attended)
        tokens, given = jax.tree.map(lambda array: jnp.take_along_axis(array, order, axis=1), (tokens, given))
    context = uncached_context(tokens, given.positions, given.segment_ids, given.mask)
    if (kept := given.attention_mask) is not None:
        positions = context.positions
        if given.second is not None:
            positions = jnp.where(is_mask, positions, given.second)
        real = kept if context.real is None else kept & context.real
        context = uncached_context(tokens, jnp.where(kept, positions, 0), given.segment_ids, real)

    outside = (tokens < 0) | (tokens >= vocab)
    segments = jnp.zeros_like(tokens, jnp.int32) if context.segments is None else context.segments
    spoilt = (jax.lax.cummax(jnp.where(outside, segments, -1), axis=1) == segments) & ~outside
    spoilt = spoilt if kept is None else spoilt & kept
    return Rows(jnp.where(outside, 0, tokens), context, spoilt, attended, places), None


def as_given(hidden: jax.Array, rows: Rows) -> tuple[jax.Array, None]:
    """`hidden` `[batch, time, features]` in the order of the call, and zero for padding."""
    hidden = jnp.where(rows.spoilt[..., None], jnp.nan, hidden)
    if rows.attended is None or rows.places is None:
        return hidden, None
    moved = jnp.take_along_axis(hidden, rows.places[..., None], axis=1)
    return jnp.where(rows.attended[..., None], moved, 0), None


def at_last_token(
    hidden: jax.Array, tokens: jax.Array, attention_mask: jax.Array | None, pad_token: jax.Array | None
) -> tuple[jax.Array, None]:
    """`hidden` `[batch, features]` at each row's last token that is no padding."""
    real = jnp.ones_like(tokens, bool) if pad_token is None else _widened(tokens) != pad_token
    real = real if attention_mask is None else real & jnp.broadcast_to(attention_mask != 0, real.shape)
    last = jnp.where(real, jnp.arange(tokens.shape[1])[None], 0).max(axis=1)
    return jnp.take_along_axis(hidden, last[:, None, None], axis=1)[:, 0], None


def without_padding(targets: Any, attention_mask: Any, vocab: int) -> Any:
    """`targets`, with -100 for padding, and for an id outside the vocabulary where padding may come next."""
    if attention_mask is None or targets.ndim != 2 or not jnp.issubdtype(targets.dtype, jnp.integer):
        return targets
    xp: Any = jnp if isinstance(targets, jax.Array) or isinstance(attention_mask, jax.Array) else np
    attended = xp.atleast_2d(xp.asarray(attention_mask) != 0)
    if attended.shape not in (targets.shape, (1, targets.shape[1])):
        return targets
    goes_on = xp.pad(attended[:, 1:], ((0, 0), (0, 1)))
    return xp.where(attended & (goes_on | (_widened(targets) < vocab)), targets.astype(np.int32), -100)
