"""Which share of a product a GPU thread block does, and where its results go."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardax.kernels.mosaic.halves import half_for
from shardax.kernels.problems import Shaped, Tiles
from shardax.kernels.ptx.builder import At, Register, ThreadCode
from shardax.kernels.rounding import ceil_div
from shardax.quant.local_weight import LocalWeight

_BAND = 8  # tiles of rows that run side by side, so that both they and the weight are found in the cache

Sums = list[list[list[Register]]]
"""`[8 rows][16 columns][4]`, as tensor cores spread them over a warp."""


class Operands(NamedTuple):
    """The shapes of `x @ weight` for each weight `[experts, in, out]`, in the order of a kernel's arguments."""

    x: Shaped
    weights: Sequence[LocalWeight]
    bounds: Shaped | None
    results: Sequence[Shaped]


class ThreadBlock(NamedTuple):
    """One block's share: rows `top` to `stop`, at most a tile of them, times a tile of columns from `column`.

    `slot` numbers the tile of rows, and `split` the share of the inputs. The addresses are those of `x`, of
    the expert's words, scales and offsets, and of the result.
    """

    slot: Register
    top: Register
    stop: Register
    column: Register
    split: Register
    x: Register
    parts: list[Register]
    y: Register


@dataclasses.dataclass(frozen=True)
class RowSlots:
    """Slots that each hold a tile of `height` rows of one expert, or are unused. `experts` is 0 for one matrix.

    The first slot of expert `e`, whose rows begin at `start`, is `min(start, start // height + e)`. Either
    term leaves each expert as many slots as it needs, and a block finds its own without a running sum.
    """

    rows: int
    experts: int
    height: int

    @property
    def count(self) -> int:
        """The number of slots, which is enough for any routing."""
        if not self.experts:
            return ceil_div(self.rows, self.height)
        return min(self.rows, self.rows // self.height + self.experts)

    @contextlib.contextmanager
    def used(self, slot: Register, bounds_argument: int) -> Iterator[tuple[Register, Register, Register]]:
        """Runs its body if `slot` has any rows, and gives their expert, their first row and the expert's end."""
        p = slot.program
        expert = p.copy(0)
        start = p.copy(0)
        first = p.copy(0)
        stop = p.copy(self.rows)
        if self.experts:
            bounds = p.argument(bounds_argument)

            def first_row_and_slot(expert: Register) -> tuple[Register, Register]:
                (start,) = p.load("global.nc", At(bounds.advanced(expert, 4)), 1)
                return start, start.at_most(start // self.height + expert)

            # The expert is the number of later experts that begin by this slot. Each lane counts every 32nd.
            for base in range(1, self.experts, 32):
                other = (p.copy("%tid.x") % 32 + base).at_most(self.experts)
                exists = other < self.experts
                _, other_slot = first_row_and_slot(other)
                expert += p.select(exists & (other_slot <= slot), 1, 0)
            expert = p.value("redux.sync.add.u32", expert, -1)
            start, first = first_row_and_slot(expert)
            stop, _ = first_row_and_slot(expert + 1)
        top = start + (slot - first) * self.height
        with p.when((top >= start) & (top < stop)):
            yield expert, top, stop


@dataclasses.dataclass(frozen=True)
class Grid:
    """The blocks of a launch. `splits` blocks share the inputs of each tile."""

    operands: Operands
    tiles: Tiles
    splits: int = 1

    @property
    def size(self) -> int:
        """The number of blocks."""
        return sum(map(self._blocks, self.operands.weights))

    @contextlib.contextmanager
    def block(self, p: ThreadCode, which: int) -> Iterator[ThreadBlock]:
        """Runs its body in the thread blocks that have rows to multiply by weight `which`, and gives their share."""
        weights = self.operands.weights
        slots = self._slots
        weight = weights[which]
        # The arguments are x, the parts of each weight, the bounds if there are experts, and the results.
        part_counts = [len(each.parts) for each in weights]
        first_part_argument = 1 + sum(part_counts[:which])
        bounds_argument = 1 + sum(part_counts)
        first_result_argument = bounds_argument + 1 if slots.experts else bounds_argument
        index = p.copy("$0") - sum(map(self._blocks, weights[:which]))
        with p.when((index >= 0) & (index < self._blocks(weight))):
            across = ceil_div(weight.outputs, self.tiles.outputs)
            rest = index // self._band
            slot = rest // (across * self.splits) * self._band + index % self._band
            column = rest % across * self.tiles.outputs
            split = rest // across % self.splits
            with slots.used(slot, bounds_argument) as (expert, top, stop):
                parts = []
                for argument, part in enumerate(weight.parts, first_part_argument):
                    _, rows, columns = part.shape
                    parts.append(p.argument(argument).advanced(expert * rows, columns * part.dtype.itemsize))
                y = p.argument(first_result_argument + which)
                yield ThreadBlock(slot, top, stop, column, split, p.argument(0), parts, y)

    @property
    def _slots(self) -> RowSlots:
        return row_slots(self.operands.results[0].shape[-2], self.operands.bounds, self.tiles)

    @property
    def _band(self) -> int:
        """The slots in each of the fewest equal bands."""
        bands = ceil_div(self._slots.count, _BAND)
        return ceil_div(self._slots.count, bands)

    def _blocks(self, weight: LocalWeight) -> int:
        bands = ceil_div(self._slots.count, self._band)
        across = ceil_div(weight.outputs, self.tiles.outputs)
        return bands * self._band * across * self.splits


def row_slots(rows: int, bounds: Shaped | None, tiles: Tiles) -> RowSlots:
    """Returns the slots of a product, which is a grouped one unless `bounds` is None."""
    return RowSlots(rows, 0 if bounds is None else bounds.shape[0] - 1, tiles.rows)


def store_sums(block: ThreadBlock, result: Shaped, column: Register, sums: Sums, factor: float) -> None:
    """Writes a thread's four columns of `sums` times `factor`, from `column` of the tile."""
    p = column.program
    rows, outputs = result.shape[-2:]
    size = result.dtype.itemsize
    column = block.column + column
    top = block.top + p.copy("%tid.x") % 4 * 2
    address = block.y.advanced(block.split * rows + top, outputs * size).advanced(column, size)
    half = half_for(result.dtype)
    for row_tile, odd in itertools.product(range(len(sums)), (0, 1)):  # a thread has two rows of every eight
        row = 8 * row_tile + odd
        left, right = sums[row_tile]
        values = [left[odd], left[2 + odd], right[odd], right[2 + odd]]
        values = [p.value("mul.rn.f32", value, factor) for value in values]
        at = address.advanced(row, outputs * size)
        inside = top + row < block.stop
        if outputs % 4 == 0:
            if result.dtype != np.float32:
                values = [half.pack(*values[:2]), half.pack(*values[2:])]
            p.emit(f"st.global.v{len(values)}.b32", At(at), values, when=inside & (column < outputs))
            continue
        for index, value in enumerate(values):
            if result.dtype != np.float32:
                value = half.pack(value, value)
            in_result = inside & (column + index < outputs)
            p.emit(f"st.global.b{8 * size}", At(at, index * size), value, when=in_result)
