"""Finding the shard that a whole weight was gathered from.

So a loss sees ordinary arrays, while `scan` and `apply_layers` go back to the shards. They leave the
gather of all layers unused, which drops it from the program.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

from shardax.parallel.gathers import Gather

Origins = dict[int, tuple[jax.Array, jax.Array, Gather]]

_origins: contextvars.ContextVar[Origins | None] = contextvars.ContextVar("origins", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """What is remembered in here is forgotten after it."""
    token = _origins.set(dict(_origins.get() or {}))
    try:
        yield
    finally:
        _origins.reset(token)


def remembered(whole: jax.Array, shard: jax.Array, how: Gather) -> jax.Array:
    """`whole`, such that `origin_of` finds its shard."""
    origins = _origins.get()
    assert origins is not None
    origins[id(whole)] = (whole, shard, how)  # holding `whole` keeps its id from being used again
    return whole


def origin_of(array: Any) -> tuple[jax.Array, Gather] | None:
    """The shard that `array` was gathered from, and how."""
    found = (_origins.get() or {}).get(id(array))
    return None if found is None else found[1:]


def gathered_shapes() -> set[tuple[int, ...]]:
    """The shapes of the remembered weights that came from several devices."""
    found = (_origins.get() or {}).values()
    return {whole.shape for whole, shard, how in found if how.axes and whole.size > shard.size}
