"""Filling a stage of shared memory from global memory with `cp.async`, for any shape and alignment.

    a stage    x [rows, inputs], then the words, the scales and the offsets, all with padded rows
    a thread   chunks of up destination 16 bytes beside its neighbours', so that memory is read in whole sectors

Beyond the last input it writes zeros. Beyond the last column, or the last row of `x`, it writes nothing,
as those results are never stored.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from shardax.kernels.mosaic.stages import StagedPart
from shardax.kernels.mosaic.thread_blocks import ThreadBlock
from shardax.kernels.problems import Shaped, Tiles
from shardax.kernels.ptx.builder import At, Register
from shardax.kernels.rounding import ceil_div
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight

Store = Callable[[], None]
_Copy = Callable[[Register, Register, Register], list[Store]]
_LEAST_RUN = 64  # bytes of a row that neighbouring threads copy: two sectors, which memory reads together


class _Chunks(NamedTuple):
    """A thread's chunks of `size` bytes. The first is at `row` and `byte`, and the offsets count from there."""

    size: int
    row: Register
    byte: Register
    row_offsets: range
    byte_offsets: range


class StageCopier:
    """One thread's share of the copies of a step. A stage holds `x` and then the `parts` of the weight."""

    def __init__(
        self, block: ThreadBlock, x: Shaped, weight: LocalWeight, parts: list[StagedPart], tiles: Tiles
    ) -> None:
        self.p = block.top.program
        self.block = block
        self.weight = weight
        self.tiles = tiles
        self._copies = [*map(self._part_copy, parts, block.parts, weight.parts), self._x_copy(x)]

    def start(self, step: Register, stage: Register) -> list[Store]:
        """Starts to copy `step` into `stage`, if there is such a step. Call the stores that it returns to finish.

        Rows that are not aligned to 4 bytes go through registers, and their stores are left for later,
        so that the loads have a step's time to arrive.
        """
        step_exists = step < ceil_div(self.weight.inputs, self.tiles.inputs)
        stores = []
        for copy in self._copies:
            stores += copy(step, stage, step_exists)
        self.p.emit("cp.async.commit_group")
        return stores

    def _part_copy(self, part: StagedPart, address: Register, stored: Shaped) -> _Copy:
        """Returns the function that copies a step of the words, the scales or the offsets."""
        size = part.dtype.itemsize
        inputs_per_row = self.weight.inputs // stored.shape[1]
        pitch = self.weight.outputs * size
        chunk, row, byte, row_offsets, byte_offsets = self._share(part.rows, self.tiles.outputs * size, pitch)
        columns = address.advanced(self.block.column * size + byte, 1)
        source = columns.advanced(row, pitch)
        target = row * part.pitch + byte
        input = row * part.span
        remaining = self.p.select(row < part.rows, self.p.copy(pitch) - self.block.column * size - byte, 0)
        ragged = self.weight.outputs % self.tiles.outputs
        all_threads_copy = not ragged and row_offsets.step <= part.rows

        def copy(step: Register, stage: Register, step_exists: Register) -> list[Store]:
            stores = []
            for row_offset in row_offsets:
                line = source.advanced(row_offset, pitch)
                if inputs_per_row != part.span:  # a row is staged more than once
                    staged_input = step * self.tiles.inputs + input + row_offset * part.span
                    line = columns.advanced(staged_input // inputs_per_row, pitch)
                beyond = self._beyond(step, input, row_offset * part.span)
                for byte_offset in byte_offsets:
                    destination = At(stage + target, part.offset + row_offset * part.pitch + byte_offset)
                    when = step_exists
                    if not all_threads_copy:
                        needed = byte_offset if ragged else 0
                        when = step_exists & (remaining > needed)
                    stores += _copy(destination, At(line, byte_offset), chunk, when, beyond)
            source.assign(source.advanced(part.rows, pitch))
            return stores

        return copy

    def _x_copy(self, x: Shaped) -> _Copy:
        """Returns the function that copies a step of `x`."""
        size = x.dtype.itemsize
        rows, inputs = x.shape
        pitch = x_pitch(self.weight, self.tiles, size)
        height = min(rows, self.tiles.rows)
        chunk, row, byte, row_offsets, byte_offsets = self._share(
            height, self.tiles.inputs * size, inputs * size
        )
        source = self.block.x.advanced(self.block.top + row, inputs * size).advanced(byte, 1)
        target = row * pitch + byte
        input = byte // size
        remaining = (self.block.stop - self.block.top).at_most(height) - row

        def copy(step: Register, stage: Register, step_exists: Register) -> list[Store]:
            for row_offset in row_offsets:
                line = source.advanced(row_offset, inputs * size)
                when = step_exists & (remaining > row_offset)
                for byte_offset in byte_offsets:
                    destination = At(stage + target, row_offset * pitch + byte_offset)
                    beyond = self._beyond(step, input, byte_offset // size)
                    _copy(destination, At(line, byte_offset), chunk, when, beyond)
            source.assign(source.advanced(self.tiles.inputs, size))
            return []

        return copy

    def _share(self, rows: int, width: int, pitch: int) -> _Chunks:
        """Shares out `rows` of `width` bytes among the threads, in as few rows each as possible, to save addresses."""
        thread = self.p.copy("%tid.x")
        threads = self.tiles.outputs * self.tiles.splits
        chunk = math.gcd(16, pitch)
        threads_per_row = threads >> (rows - 1).bit_length()
        across = min(width // chunk, max(_LEAST_RUN // chunk, threads_per_row))
        row_offsets = range(0, rows, threads // across)
        byte_offsets = range(0, width, across * chunk)
        return _Chunks(chunk, thread // across, thread % across * chunk, row_offsets, byte_offsets)

    def _beyond(self, step: Register, input: Register, more: int) -> Register | None:
        """Returns whether `input + more` of the step is past the last input, or None if that cannot happen."""
        inputs = self.weight.inputs
        depth = self.tiles.inputs
        if inputs % depth == 0:
            return None
        return step * depth + input >= inputs - more


def x_pitch(weight: LocalWeight, tiles: Tiles, itemsize: int) -> int:
    """Returns the bytes of a row of `x` in a stage, padded so that rows that are read together use different banks."""
    slab = 4 * WORD_BITS // weight.format.bits * itemsize
    row = tiles.inputs * itemsize
    stagger = slab if slab < 128 else 16
    return row + (stagger - row) % 128


def _copy(target: At, source: At, chunk: int, when: Register, beyond: Register | None) -> list[Store]:
    """Starts to copy `chunk` bytes, or zeros where `beyond` holds. Returns any store that is left to do."""
    p = when.program
    if chunk >= 4:
        caching = "cg" if chunk == 16 else "ca"  # only 16 bytes can bypass the first cache
        zero_fill = [] if beyond is None else [beyond]
        p.emit(f"cp.async.{caching}.shared.global", target, source, chunk, *zero_fill, when=when)
        return []
    value = p.copy(0)
    loads = when if beyond is None else when & ~beyond
    p.emit(f"ld.global.nc.b{8 * chunk}", value, source, when=loads)
    return [functools.partial(p.emit, f"st.shared.b{8 * chunk}", target, value, when=when)]
