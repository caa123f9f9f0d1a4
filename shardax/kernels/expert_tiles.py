"""Cutting rows that are sorted by expert into tiles that each belong to one expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class RowTiles(NamedTuple):
    """Tiles of rows that each belong to one expert.

    Tile `i` holds rows `start[i]` to `stop[i]`, which go to `expert[i]`. Only the first `used` tiles have any rows.
    The first tile of expert `e` is `first_of_expert[e]`.
    """

    expert: jax.Array
    start: jax.Array
    stop: jax.Array
    used: jax.Array
    first_of_expert: jax.Array


def row_bounds(group_sizes: jax.Array, rows: int) -> jax.Array:
    """Returns int32 `[experts + 1]`, where expert `e` has rows `bounds[e]` to `bounds[e + 1]`.

    The bounds rise and stay within `rows` whatever the sizes are, so no kernel reads outside its array.
    """
    sizes = jnp.clip(group_sizes.astype(jnp.int32), 0, rows)
    return jnp.minimum(jnp.cumulative_sum(sizes, include_initial=True, dtype=jnp.int32), rows)


def most_tiles(rows: int, experts: int, height: int) -> int:
    """Returns the number of tiles in the worst routing."""
    chosen = min(rows, experts)
    return chosen + (rows - chosen) // height


def row_tiles(bounds: jax.Array, rows: int, height: int) -> RowTiles:
    """Cuts the rows of each expert into tiles of at most `height` rows."""
    experts = len(bounds) - 1
    counts = (bounds[1:] - bounds[:-1] + height - 1) // height
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.arange(most_tiles(rows, experts, height), dtype=jnp.int32)
    expert = jnp.minimum((ends <= index[:, None]).sum(1, dtype=jnp.int32), experts - 1)
    stop = bounds[expert + 1]
    expert_start = bounds[expert]
    tile_in_expert = index - (ends - counts)[expert]
    start = jnp.minimum(expert_start + tile_in_expert * height, stop)
    stop = jnp.minimum(start + height, stop)
    return RowTiles(expert, start, stop, used=ends[-1], first_of_expert=ends - counts)


def expert_of_each_row(bounds: jax.Array, rows: int) -> jax.Array:
    """Returns the expert of each row, as int32 `[rows]`. A row outside `bounds` gets the nearest expert."""
    return (bounds[1:-1] <= jnp.arange(rows)[:, None]).sum(1, dtype=jnp.int32)


def only_routed(y: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns `y` `[rows, out]`, with zeros in the rows outside `bounds`."""
    row = jnp.arange(len(y))[:, None]
    return jnp.where((row >= bounds[0]) & (row < bounds[-1]), y, 0)
