"""Which share of a product a GPU thread block does."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from shardax.kernels.problems import Tiles

AXIS = "block"


class ThreadBlock(NamedTuple):
    """One block's share, as kernel scalars.

    It multiplies the tile of rows from `top` by the columns of `expert` from `column`, in steps `first`
    to `stop` along the inputs, and writes to columns from `target` of partial sum `split`.
    """

    top: Any
    expert: Any
    column: Any
    target: Any
    split: Any
    first: Any
    stop: Any


@dataclasses.dataclass(frozen=True)
class Grid:
    """The blocks of a product of whole tiles of `rows`, in `steps` along the inputs.

    The last tile of columns is read so as to end with the weight, and written after the others, so no
    block leaves an array and no two write the same place.
    """

    rows: int
    steps: int
    outputs: int
    tiles: Tiles

    @property
    def splits(self) -> int:
        """The number of partial sums. Each has a step to do."""
        return min(self.tiles.splits, self.steps)

    @property
    def result_shape(self) -> tuple[int, int, int]:
        """`[splits, rows, outputs]`, in whole tiles."""
        return self.splits, self.rows, -(-self.outputs // self.tiles.outputs) * self.tiles.outputs

    @property
    def size(self) -> int:
        """The number of blocks."""
        splits, rows, outputs = self.result_shape
        return splits * (rows // self.tiles.rows) * (outputs // self.tiles.outputs)

    def run(self, experts_ref: Any, body: Callable[[ThreadBlock], None]) -> None:
        """Calls `body` with this block's share, unless its tile of rows has the expert -1."""
        # Neighbours share a weight tile, so all but one of them find it in the cache.
        rest, row_tile = _divmod(lax.axis_index(AXIS), self.rows // self.tiles.rows)
        split, column_tile = _divmod(rest, self.result_shape[2] // self.tiles.outputs)
        target = column_tile * self.tiles.outputs
        column = jnp.minimum(target, self.outputs - self.tiles.outputs)
        first, stop = (_divmod(index * self.steps, self.splits)[0] for index in (split, split + 1))
        expert = 0 if experts_ref is None else experts_ref[row_tile]
        block = ThreadBlock(row_tile * self.tiles.rows, expert, column, target, split, first, stop)
        pl.when(expert >= 0)(lambda: body(block))


def _divmod(index: Any, count: int) -> tuple[Any, Any]:
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))
