"""Which share of a product a GPU thread block does, and where its results go."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardax.kernels.mosaic.halves import half_for
from shardax.kernels.problems import Tiles
from shardax.kernels.ptx.builder import At, Register, ThreadCode
from shardax.quant.local_weight import LocalWeight

_BAND = 8  # tiles of rows that run side by side, so that both they and the weight are found in the cache

Sums = list[list[list[Register]]]
"""`[8 rows][16 columns][4]`, as tensor cores spread them over a warp."""


class Operands(NamedTuple):
    """The shapes of `x @ weight` for each weight `[experts, in, out]`, in the order of a kernel's arguments."""

    x: Any
    weights: Sequence[LocalWeight]
    bounds: Any
    results: Sequence[Any]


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
            return -(-self.rows // self.height)
        return min(self.rows, self.rows // self.height + self.experts)

    @contextlib.contextmanager
    def used(self, slot: Register, bounds_argument: int) -> Iterator[tuple[Register, Register, Register]]:
        """A block of code for a slot that has rows. It gives their expert, the first, and the expert's end."""
        p = slot.program
        expert = p.copy(0)
        start = p.copy(0)
        first = p.copy(0)
        stop = p.copy(self.rows)
        if self.experts:
            bounds = p.argument(bounds_argument)

            def begins(expert: Register) -> tuple[Register, Register]:
                (start,) = p.load("global.nc", At(bounds.advanced(expert, 4)), 1)
                return start, start.at_most(start // self.height + expert)

            for base in range(1, self.experts, 32):  # the lanes of a warp look at different experts
                other = (p.copy("%tid.x") % 32 + base).at_most(self.experts)
                expert += p.select((other < self.experts) & (begins(other)[1] <= slot), 1, 0)
            expert = p.value("redux.sync.add.u32", expert, -1)
            (start, first) = begins(expert)
            (stop, _) = begins(expert + 1)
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
        """A block of code for the thread blocks that have rows to multiply by weight `which`."""
        weights = self.operands.weights
        slots = self._slots
        weight, counts = weights[which], [len(weight.parts) for weight in weights]
        index = p.copy("$0") - sum(map(self._blocks, weights[:which]))
        with p.when((index >= 0) & (index < self._blocks(weight))):
            across = -(-weight.outputs // self.tiles.outputs)
            rest = index // self._band
            slot = rest // (across * self.splits) * self._band + index % self._band
            column = rest % across * self.tiles.outputs
            split = rest // across % self.splits
            with slots.used(slot, 1 + sum(counts)) as (expert, top, stop):
                parts = [
                    p.argument(place).advanced(expert * part.shape[1], part.shape[2] * part.dtype.itemsize)
                    for place, part in enumerate(weight.parts, 1 + sum(counts[:which]))
                ]
                y = p.argument(1 + sum(counts) + bool(slots.experts) + which)
                yield ThreadBlock(slot, top, stop, column, split, p.argument(0), parts, y)

    @property
    def _slots(self) -> RowSlots:
        return row_slots(self.operands.results[0].shape[-2], self.operands.bounds, self.tiles)

    @property
    def _band(self) -> int:
        return -(-self._slots.count // -(-self._slots.count // _BAND))

    def _blocks(self, weight: LocalWeight) -> int:
        bands = -(-self._slots.count // self._band)
        across = -(-weight.outputs // self.tiles.outputs)
        return bands * self._band * across * self.splits


def row_slots(rows: int, bounds: Any, tiles: Tiles) -> RowSlots:
    """Returns the slots of a product, which is a grouped one unless `bounds` is None."""
    return RowSlots(rows, 0 if bounds is None else len(bounds) - 1, tiles.rows)


def store_sums(block: ThreadBlock, result: Any, column: Register, sums: Sums, factor: float) -> None:
    """Writes a thread's four columns of `sums` times `factor`, from `column` of the tile."""
    p = column.program
    (rows, outputs) = result.shape[-2:]
    size = result.dtype.itemsize
    column = block.column + column
    top = block.top + p.copy("%tid.x") % 4 * 2
    address = block.y.advanced(block.split * rows + top, outputs * size).advanced(column, size)
    half = half_for(result.dtype)
    for row in (8 * eight + odd for eight in range(len(sums)) for odd in (0, 1)):
        values = [tile[2 * second + row % 2] for tile in sums[row // 8] for second in (0, 1)]
        values = [p.value("mul.rn.f32", value, factor) for value in values]
        at = address.advanced(row, outputs * size)
        inside = top + row < block.stop
        if outputs % 4 == 0:
            if result.dtype != np.float32:
                values = [half.pack(*values[:2]), half.pack(*values[2:])]
            p.emit(f"st.global.v{len(values)}.b32", At(at), values, when=inside & (column < outputs))
            continue
        for index, value in enumerate(values):
            value = value if result.dtype == np.float32 else half.pack(value, value)
            p.emit(
                f"st.global.b{8 * size}",
                At(at, index * size),
                value,
                when=inside & (column + index < outputs),
            )
