"""What devices exchange when each holds a run of every row's tokens. All of it runs within a `shard_map`.

Device `i` along `axes` holds the `i`th run of `[batch, time, ...]` arrays.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from shardax.parallel.roles import Axes

State = TypeVar("State")


def whole_rows(array: jax.Array, axes: Axes) -> jax.Array:
    """Returns all devices' runs, joined."""
    return lax.all_gather(array, axes, axis=1, tiled=True)


def preceding(array: jax.Array, count: int, axes: Axes) -> jax.Array:
    """Returns the `count` tokens before this device's first. Those before the start of the row are zero."""
    tail = array[:, max(array.shape[1] - count, 0) :]
    hops = -(-count // array.shape[1])
    pieces = [tail[:, :0]]  # so that there is a piece when `count` is zero
    for distance in range(hops, 0, -1):
        pieces.append(_from_earlier(tail, distance, axes))
    received = jnp.concatenate(pieces, axis=1)
    return received[:, received.shape[1] - count :]


def of_earlier_runs(own: State, combine: Callable[[State, State], State], axes: Axes) -> State:
    """Returns `combine(earlier, later)` over the states of all devices before this one, and zeros on the first.

    It takes a number of exchanges that is logarithmic in the devices. Combining zeros with `later` must leave the part
    of `later` that the caller reads as it is.
    """
    distance = 1
    while distance < lax.axis_size(axes) - 1:
        own = combine(_from_earlier(own, distance, axes), own)
        distance *= 2
    return _from_earlier(own, 1, axes)


def _from_earlier(value: State, distance: int, axes: Axes) -> State:
    pairs = [(source, source + distance) for source in range(lax.axis_size(axes) - distance)]
    return lax.ppermute(value, axes, pairs) if pairs else jax.tree.map(jnp.zeros_like, value)
