"""Rows sorted by expert times their experts, as a loop over the tiles that hold any rows.

    a tile    up to 512 rows of one expert, about 1.5 times the mean, since each tile reads its expert again

On a CPU the loop's length is decided when it runs, so an expert that no row chose is never read. An
accelerator would wait for the host at each step of such a loop, so there it has the worst routing's length.
A CPU also pays for every row that pads a tile, so large experts get tiles of several heights, with a loop for each.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import RowTiles, row_tiles
from shardax.kernels.rounding import ceil_div, rounded_up
from shardax.kernels.xla.fences import fenced
from shardax.quant.local_weight import LocalWeight

Experts = TypeVar("Experts", bound=LocalWeight | jax.Array)
_TileStep = Callable[[RowTiles, int, jax.Array, jax.Array], jax.Array]

_TALLEST_TILE = 512
_LARGE_EXPERT_VALUES = 1 << 18  # smaller ones would not repay the compiling of more loops


def tile_height(rows: int, experts: int) -> int:
    """Returns the rows of a tile. Each tile reads its expert again, so most experts should need only one."""
    above_mean = ceil_div(3 * rows, 2 * experts)
    return min(rows, _TALLEST_TILE, rounded_up(above_mean, 8))


def looped_product(
    product: Callable[[jax.Array, Experts], jax.Array],
    x: jax.Array,
    w: Experts,
    bounds: jax.Array,
    *,
    on_cpu: bool,
) -> jax.Array:
    """Returns `product` of each expert in `w` and its rows of `x`. Rows outside `bounds` give zeros."""

    def with_expert(rows: jax.Array, w: Experts, expert: jax.Array) -> jax.Array:
        return product(rows, _expert(w, expert))

    def step(tiles: RowTiles, height: int, index: jax.Array, y: jax.Array) -> jax.Array:
        top, in_tile = _window(tiles, index, len(x), height)
        operands = lax.dynamic_slice_in_dim(x, top, height), w, tiles.expert[index]
        tile = fenced(with_expert, *operands) if on_cpu else with_expert(*operands)
        merged = jnp.where(in_tile, tile, lax.dynamic_slice_in_dim(y, top, height))
        return lax.dynamic_update_slice_in_dim(y, merged, top, 0)

    usual = tile_height(len(x), len(bounds) - 1)
    result = jax.eval_shape(with_expert, x[:usual], w, bounds[0])
    y = jnp.zeros_like(x, result.dtype, (len(x), result.shape[1]))
    if on_cpu and x.shape[1] * y.shape[1] >= _LARGE_EXPERT_VALUES:
        return _loops_by_height(step, y, bounds, usual)
    tiles = row_tiles(bounds, len(x), usual)
    steps = tiles.used if on_cpu else len(tiles.expert)
    return lax.fori_loop(0, steps, functools.partial(step, tiles, usual), y)


def _loops_by_height(step: _TileStep, y: jax.Array, bounds: jax.Array, usual: int) -> jax.Array:
    """Runs `step` on each tile, at the least of a few heights around `usual` that holds its rows."""
    tallest = min(2 * usual, len(y), _TALLEST_TILE)
    heights = sorted({ceil_div(usual, 4), ceil_div(usual, 2), usual, tallest})
    tiles = row_tiles(bounds, len(y), tallest)
    sizes = tiles.stop - tiles.start
    shortest_first = jnp.argsort(sizes)

    def sorted_step(height: int, position: jax.Array, y: jax.Array) -> jax.Array:
        return step(tiles, height, shortest_first[position], y)

    for lower, height in itertools.pairwise([0, *heights]):
        first = (sizes <= lower).sum()
        end = (sizes <= height).sum()
        y = lax.fori_loop(first, end, functools.partial(sorted_step, height), y)
    return y


def looped_outer_product(
    left: jax.Array, right: jax.Array, bounds: jax.Array, *, fixed_length: bool = False
) -> jax.Array:
    """Returns `left.T @ right` over the rows of each expert, which is the gradient of its weight.

    With `fixed_length`, the loop has the worst routing's length, and its spare tiles add zeros.
    """
    experts = len(bounds) - 1
    wide = jnp.promote_types(left.dtype, jnp.float32)
    height = tile_height(len(left), experts)
    tiles = row_tiles(bounds, len(left), height)

    def step(index: jax.Array, total: jax.Array) -> jax.Array:
        top, in_tile = _window(tiles, index, len(left), height)
        left_rows = jnp.where(in_tile, lax.dynamic_slice_in_dim(left, top, height), 0)
        right_rows = jnp.where(in_tile, lax.dynamic_slice_in_dim(right, top, height), 0)
        expert = tiles.expert[index]
        updated = _expert(total, expert) + jnp.dot(left_rows.T, right_rows, preferred_element_type=wide)
        return lax.dynamic_update_index_in_dim(total, updated, expert, 0)

    total = jnp.zeros_like(left, wide, (experts, left.shape[1], right.shape[1]))
    steps = len(tiles.expert) if fixed_length else tiles.used
    return lax.fori_loop(0, steps, step, total)


def _window(tiles: RowTiles, index: jax.Array, rows: int, height: int) -> tuple[jax.Array, jax.Array]:
    """Returns the first of `height` rows that cover a tile, and a `[height, 1]` mask of the tile's own."""
    top = jnp.minimum(tiles.start[index], rows - height)
    row = top + jnp.arange(height)[:, None]
    return top, (row >= tiles.start[index]) & (row < tiles.stop[index])


def _expert(w: Experts, index: jax.Array) -> Experts:
    return jax.tree.map(lambda part: lax.dynamic_index_in_dim(part, index, 0, keepdims=False), w)
