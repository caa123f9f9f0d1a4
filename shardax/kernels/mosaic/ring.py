"""Filling a stage of shared memory with `cp.async`, for any shape and alignment.

Beyond the last input it writes zeros. Beyond the last column, or the last row of `x`, it writes nothing,
as those results are never stored.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from shardax.kernels.mosaic.stages import StagedPart
from shardax.kernels.mosaic.thread_blocks import ThreadBlock
from shardax.kernels.problems import Tiles
from shardax.kernels.ptx.builder import At, Register
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight

Store = Callable[[], None]
_Copy = Callable[[Register, Register, Register], list[Store]]
_LEAST_RUN = 64  # bytes of a row that neighbouring threads copy: two sectors, which memory reads together


class StageCopier:
    """One thread's share of the copies of a step. A stage holds `x` and then the `parts` of the weight."""

    def __init__(
        self, block: ThreadBlock, x: Any, weight: LocalWeight, parts: list[StagedPart], tiles: Tiles
    ) -> None:
        self.p = block.top.program
        self.block = block
        self.weight = weight
        self.tiles = tiles
        self._copies = [*map(self._part_copy, parts, block.parts, weight.parts), self._x_copy(x)]

    def start(self, step: Register, stage: Register) -> list[Store]:
        """Starts to copy the next step, if there is one. Call what it returns to finish.

        Rows that are not aligned to 4 bytes go through registers, and their stores are left for later,
        so that the loads have a step's time to arrive.
        """
        wanted = step < -(-self.weight.inputs // self.tiles.inputs)
        stores = [store for copy in self._copies for store in copy(step, stage, wanted)]
        self.p.emit("cp.async.commit_group")
        return stores

    def _part_copy(self, part: StagedPart, address: Register, stored: Any) -> _Copy:
        size = part.dtype.itemsize
        inputs_a_row = self.weight.inputs // stored.shape[1]
        pitch = self.weight.outputs * size
        chunk, row, byte, downs, alongs = self._share(part.rows, self.tiles.outputs * size, pitch)
        columns = address.advanced(self.block.column * size + byte, 1)
        source = columns.advanced(row, pitch)
        target = row * part.pitch + byte
        input = row * part.span
        left = self.p.select(row < part.rows, self.p.copy(pitch) - self.block.column * size - byte, 0)
        ragged = self.weight.outputs % self.tiles.outputs
        everybody = not ragged and downs.step <= part.rows

        def copy(step: Register, stage: Register, wanted: Register) -> list[Store]:
            stores = []
            for down in downs:
                line = source.advanced(down, pitch)
                if inputs_a_row != part.span:  # a row is staged more than once
                    line = columns.advanced(
                        (step * self.tiles.inputs + input + down * part.span) // inputs_a_row, pitch
                    )
                beyond = self._beyond(step, input, down * part.span)
                for along in alongs:
                    to = At(stage + target, part.offset + down * part.pitch + along)
                    when = wanted if everybody else wanted & (left > (along if ragged else 0))
                    stores += _copy(to, At(line, along), chunk, when, beyond)
            source.assign(source.advanced(part.rows, pitch))
            return stores

        return copy

    def _x_copy(self, x: Any) -> _Copy:
        size = x.dtype.itemsize
        (rows, inputs) = x.shape
        pitch = x_pitch(self.weight, self.tiles, size)
        height = min(rows, self.tiles.rows)
        chunk, row, byte, downs, alongs = self._share(height, self.tiles.inputs * size, inputs * size)
        source = self.block.x.advanced(self.block.top + row, inputs * size).advanced(byte, 1)
        target = row * pitch + byte
        input = byte // size
        left = (self.block.stop - self.block.top).at_most(height) - row

        def copy(step: Register, stage: Register, wanted: Register) -> list[Store]:
            for down in downs:
                line = source.advanced(down, inputs * size)
                when = wanted & (left > down)
                for along in alongs:
                    to = At(stage + target, down * pitch + along)
                    _copy(to, At(line, along), chunk, when, self._beyond(step, input, along // size))
            source.assign(source.advanced(self.tiles.inputs, size))
            return []

        return copy

    def _share(self, rows: int, width: int, pitch: int) -> tuple[int, Register, Register, range, range]:
        """Of `rows` of `width` bytes, the size of a chunk, the thread's first, and how far away its others are.

        They lie in as few rows as possible, as each row costs an address.
        """
        thread = self.p.copy("%tid.x")
        threads = self.tiles.outputs * self.tiles.splits
        chunk = math.gcd(16, pitch)
        across = min(width // chunk, max(_LEAST_RUN // chunk, threads >> (rows - 1).bit_length()))
        downs = range(0, rows, threads // across)
        alongs = range(0, width, across * chunk)
        return chunk, thread // across, thread % across * chunk, downs, alongs

    def _beyond(self, step: Register, input: Register, more: int) -> list[Register]:
        """Returns whether `input + more` of the step is past the last, unless that cannot happen."""
        inputs = self.weight.inputs
        depth = self.tiles.inputs
        return [step * depth + input >= inputs - more] if inputs % depth else []


def x_pitch(weight: LocalWeight, tiles: Tiles, itemsize: int) -> int:
    """The bytes of a row of `x` in a stage, padded so that rows that are read together lie in different banks."""
    slab = 4 * WORD_BITS // weight.format.bits * itemsize
    row = tiles.inputs * itemsize
    return row + ((slab if slab < 128 else 16) - row) % 128


def _copy(target: At, source: At, chunk: int, when: Register, beyond: list[Register]) -> list[Store]:
    p = when.program
    if chunk >= 4:  # only 16 bytes can bypass the first cache
        p.emit(
            f"cp.async.{'cg' if chunk == 16 else 'ca'}.shared.global",
            target,
            source,
            chunk,
            *beyond,
            when=when,
        )
        return []
    value = p.copy(0)
    p.emit(f"ld.global.nc.b{8 * chunk}", value, source, when=when & ~beyond[0] if beyond else when)
    return [functools.partial(p.emit, f"st.shared.b{8 * chunk}", target, value, when=when)]
