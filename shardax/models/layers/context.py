"""What a layer's parts receive beside their input, and what they return."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.models.layers.expert_routes import Spread
from shardax.parallel.attention import attend_split
from shardax.parallel.split_rows import preceding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What every layer needs to know of the tokens besides their values."""

    positions: jax.Array  # [batch, time]
    lengths: jax.Array  # [batch, time]: of the sequence that each token is in, as far as it is known
    segments: jax.Array | None = None  # [batch, time]: counts up from 0 along each row
    real: jax.Array | None = None  # [batch, time]: False for padding, which in a cached call ends its row
    inputs: Tree = None  # what the model's stem made of the tokens
    shared: Mapping[str, Tree] = dataclasses.field(default_factory=dict)  # what earlier parts have shared
    token_ids: jax.Array | None = None  # [batch, time]: each token's seed for dropout, if there is any
    attention: str | None = dataclasses.field(default=None, metadata={"static": True})  # the kernel asked for
    # The mesh axes that split time.
    sequence: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    # How the step splits experts and tokens.
    spread: Spread = dataclasses.field(default=Spread(), metadata={"static": True})

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        """Returns causal attention within each document. The `options` are those of `sx.attention`."""
        return attend_split(
            query, key, value, self.segments, axes=self.sequence, kernel=self.attention, **options
        )

    def before(self, array: jax.Array, count: int) -> jax.Array:
        """Returns the `count` tokens before those of `array` `[batch, time, ...]`: zeros, or an earlier device's."""
        if self.sequence:
            return preceding(array, count, self.sequence)
        return jnp.zeros_like(array, shape=(len(array), count, *array.shape[2:]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Load:
    """How one router spread its tokens, as sums over the tokens that count in each run of each row."""

    chosen: jax.Array  # [batch, runs, experts]
    probability: jax.Array  # [batch, runs, experts]
    tokens: jax.Array  # [batch, runs]


class Result(NamedTuple):
    """What a part's module returns. A plain tuple of the first two will do."""

    output: jax.Array
    state: Tree
    load: Load | None = None  # of a router
    shared: Mapping[str, Tree] | None = (
        None  # for `context.shared` of later parts; arrays lead with the batch
    )


def uncached_context(
    tokens: jax.Array, positions: jax.Array | None, segment_ids: jax.Array | None, real: jax.Array | None
) -> Context:
    """Returns the context of whole sequences. Each run of equal `segment_ids` is a sequence of its own."""
    steps = jnp.zeros_like(tokens, jnp.int32) + jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    if real is not None:
        real = jnp.broadcast_to(real, tokens.shape).astype(bool)
    if segment_ids is None:
        positions = steps if positions is None else jnp.broadcast_to(positions, tokens.shape)
        lengths = jnp.broadcast_to(positions.max(axis=1, keepdims=True) + 1, tokens.shape)
        return Context(positions, lengths, real=real)

    segment_ids = jnp.broadcast_to(segment_ids, tokens.shape)
    starts = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))
    segments = jnp.cumsum(starts, axis=1, dtype=jnp.int32)
    if positions is None:
        positions = steps - jax.lax.cummax(jnp.where(starts, steps, 0), axis=1)
    positions = jnp.broadcast_to(positions, tokens.shape)
    segment_max = functools.partial(jax.ops.segment_max, num_segments=tokens.shape[1])
    last_positions = jax.vmap(segment_max)(positions, segments)
    lengths = jnp.take_along_axis(last_positions, segments, axis=1) + 1
    return Context(positions, lengths, segments, real)


def cached_context(
    starts: jax.Array, counts: jax.Array, lengths: jax.Array, time: int, attention: str | None = None
) -> Context:
    """Returns the context of `counts` `[batch]` tokens, padded to `time`, after `starts` `[batch]` cached ones."""
    steps = jnp.arange(time, dtype=jnp.int32)[None]
    positions = starts[:, None] + steps
    lengths = jnp.broadcast_to(lengths[:, None], positions.shape)
    return Context(positions, lengths, real=steps < counts[:, None], attention=attention)
