"""Rows sorted by expert times their experts, as a loop over the tiles that hold any rows.

On a CPU the loop's length is decided when it runs, so an expert that no row chose is never read. An
accelerator would wait for the host at each step of such a loop, so there it has the worst routing's length.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import RowTiles, row_tiles
from shardax.kernels.xla.fences import fenced

_TALLEST_TILE = 512


def tile_height(rows: int, experts: int) -> int:
    """Rows in a tile: enough that most experts need one, as each tile reads its expert again."""
    return min(rows, _TALLEST_TILE, -(-3 * rows // (16 * experts)) * 8)


def looped_product(
    product: Callable[[jax.Array, Any], jax.Array], x: jax.Array, w: Any, bounds: jax.Array, *, on_cpu: bool
) -> jax.Array:
    """Returns `product` of each expert in `w` and its rows of `x`. Rows outside `bounds` give zeros."""

    def with_expert(rows: jax.Array, w: Any, expert: jax.Array) -> jax.Array:
        return product(rows, _expert(w, expert))

    height = tile_height(len(x), len(bounds) - 1)
    tiles = row_tiles(bounds, len(x), height)
    result = jax.eval_shape(with_expert, x[:height], w, tiles.used)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        top, mine = _window(tiles, index, len(x), height)
        operands = lax.dynamic_slice_in_dim(x, top, height), w, tiles.expert[index]
        tile = fenced(with_expert, *operands) if on_cpu else with_expert(*operands)
        merged = jnp.where(mine, tile, lax.dynamic_slice_in_dim(y, top, height))
        return lax.dynamic_update_slice_in_dim(y, merged, top, 0)

    steps = tiles.used if on_cpu else len(tiles.expert)
    return lax.fori_loop(0, steps, step, jnp.zeros_like(x, result.dtype, (len(x), result.shape[1])))


def looped_outer_product(left: jax.Array, right: jax.Array, bounds: jax.Array) -> jax.Array:
    """For each expert, its rows of `left` transposed times its rows of `right`: a weight's gradient."""
    experts = len(bounds) - 1
    wide = jnp.promote_types(left.dtype, jnp.float32)
    height = tile_height(len(left), experts)
    tiles = row_tiles(bounds, len(left), height)

    def step(index: jax.Array, total: jax.Array) -> jax.Array:
        top, mine = _window(tiles, index, len(left), height)
        a, b = (jnp.where(mine, lax.dynamic_slice_in_dim(side, top, height), 0) for side in (left, right))
        expert = tiles.expert[index]
        updated = _expert(total, expert) + jnp.dot(a.T, b, preferred_element_type=wide)
        return lax.dynamic_update_index_in_dim(total, updated, expert, 0)

    total = jnp.zeros_like(left, wide, (experts, left.shape[1], right.shape[1]))
    return lax.fori_loop(0, tiles.used, step, total)


def _window(tiles: RowTiles, index: jax.Array, rows: int, height: int) -> tuple[jax.Array, jax.Array]:
    """Returns the first of `height` rows that cover a tile, and a `[height, 1]` mask of the tile's own."""
    top = jnp.minimum(tiles.start[index], rows - height)
    row = top + jnp.arange(height)[:, None]
    return top, (row >= tiles.start[index]) & (row < tiles.stop[index])


def _expert(w: Any, index: Any) -> Any:
    return jax.tree.map(lambda part: lax.dynamic_index_in_dim(part, index, 0, keepdims=False), w)
