"""Cutting rows that are sorted by expert into tiles that each belong to one expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class RowTiles(NamedTuple):
    """Tile `i < used` is rows `start[i]` to `stop[i]` of `expert[i]`. Later tiles are empty."""

    expert: jax.Array
    start: jax.Array
    stop: jax.Array
    used: jax.Array
    first_of_expert: jax.Array


def row_bounds(group_sizes: jax.Array, rows: int) -> jax.Array:
    """int32 `[experts + 1]`, rising and within the rows whatever the sizes, so no kernel leaves its array."""
    sizes = jnp.clip(group_sizes.astype(jnp.int32), 0, rows)
    return jnp.minimum(jnp.cumulative_sum(sizes, include_initial=True, dtype=jnp.int32), rows)


def most_tiles(rows: int, experts: int, height: int) -> int:
    """Returns the number of tiles in the worst routing."""
    chosen = min(rows, experts)
    return chosen + (rows - chosen) // height


def row_tiles(bounds: jax.Array, rows: int, height: int) -> RowTiles:
    """Tiles of at most `height` rows, where expert `e` has rows `bounds[e]` to `bounds[e + 1]`."""
    experts = len(bounds) - 1
    counts = (bounds[1:] - bounds[:-1] + height - 1) // height
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.arange(most_tiles(rows, experts, height), dtype=jnp.int32)
    expert = jnp.minimum((ends <= index[:, None]).sum(1, dtype=jnp.int32), experts - 1)
    stop = bounds[expert + 1]
    start = jnp.minimum(bounds[expert] + (index - (ends - counts)[expert]) * height, stop)
    return RowTiles(expert, start, jnp.minimum(start + height, stop), ends[-1], ends - counts)


def expert_of_each_row(bounds: jax.Array, rows: int) -> jax.Array:
    """int32 `[rows]`. A row outside `bounds` gets the nearest expert."""
    return (bounds[1:-1] <= jnp.arange(rows)[:, None]).sum(1, dtype=jnp.int32)


def only_routed(y: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns `y` `[rows, out]`, with zeros in the rows outside `bounds`."""
    row = jnp.arange(len(y))[:, None]
    return jnp.where((row >= bounds[0]) & (row < bounds[-1]), y, 0)
