"""The kernels on `mma.sync`, for every NVIDIA GPU from Ampere on: decode for few rows, prefill for many.

    block       [rows, outputs] of the result: a warp for every 32 columns, times `splits` along the inputs
    shared      a ring of `stages` steps, each x [rows, inputs] and the words, scales and offsets for it
    registers   float32 sums [32 columns, rows] for each warp, and the weights of one slab

The decode kernel multiplies the bare levels, which are exact in 16 bits, and scales each group's sums in
float32. With more rows or smaller groups it is cheaper to scale the weights, as the prefill kernel does.
Only bfloat16 has the range of every scale, so inputs of any other dtype always have their sums scaled.

A step waits for its own copies, and meets the other warps at one barrier. After that everybody's copies
have landed, and nobody reads the stage before it any more, so that stage is filled again. At the end the
warps that split the inputs add up their sums through shared memory, so one launch is enough.
"""

import functools
import itertools

import numpy as np

from shardax.kernels.mosaic.halves import BF16, bfloat16_terms, half_for
from shardax.kernels.mosaic.ring import StageCopier, x_pitch
from shardax.kernels.mosaic.stages import (
    OFFSETS,
    SCALES,
    Fragments,
    StagedPart,
    StageReader,
    fragments,
    staged_parts,
)
from shardax.kernels.mosaic.thread_blocks import Grid, Operands, Sums, ThreadBlock, store_sums
from shardax.kernels.problems import Shaped, Tiles
from shardax.kernels.ptx.builder import At, Kernel, Register, ThreadCode
from shardax.kernels.rounding import ceil_div
from shardax.quant.local_weight import LocalWeight

MOST_DECODE_ROWS = 16
_FLOAT32_TERMS = 3  # a float32 is the sum of this many bfloat16s


def mma_kernel(name: str, operands: Operands, tiles: Tiles) -> Kernel:
    """Returns the kernel that multiplies `x` by each of the weights in one launch."""
    p = ThreadCode()
    grid = Grid(operands, tiles)
    for which, (weight, result) in enumerate(zip(operands.weights, operands.results, strict=True)):
        with grid.block(p, which) as block:
            _multiply(block, operands.x, weight, result, tiles)
    shared = max(mma_shared_bytes(operands.x, weight, tiles) for weight in operands.weights)
    return Kernel(f"packed_{name}", p.text(), grid.size, tiles.outputs * tiles.splits, shared)


def mma_shared_bytes(x: Shaped, weight: LocalWeight, tiles: Tiles) -> int:
    """Returns the shared memory of a block: its ring, which later holds the sums of all splits but the first."""
    sums = (tiles.splits - 1) * tiles.rows * tiles.outputs * 4
    return max(tiles.stages * _parts(x, weight, tiles)[-1].end, sums)


def _parts(x: Shaped, weight: LocalWeight, tiles: Tiles) -> list[StagedPart]:
    x_bytes = min(x.shape[0], tiles.rows) * x_pitch(weight, tiles, x.dtype.itemsize)
    return staged_parts(weight, tiles, x_bytes)


def _multiply(block: ThreadBlock, x: Shaped, weight: LocalWeight, result: Shaped, tiles: Tiles) -> None:
    """Writes the program of one block: fill the ring, loop over the steps, add up the splits, and store."""
    p = block.top.program
    parts = _parts(x, weight, tiles)
    depth = tiles.inputs // tiles.splits
    thread = p.copy("%tid.x")
    ring = p.copy("$1")
    stage_bytes = parts[-1].end
    split = thread // tiles.outputs
    column = thread % tiles.outputs // 4 * 4
    copier = StageCopier(block, x, weight, parts, tiles)
    ahead = tiles.stages - 1
    stores = []
    for step in range(ahead):
        stores += copier.start(p.copy(step), ring + step * stage_bytes)
    for store in stores:
        store()

    sums = _zeros(p, tiles.rows // 8, 2)
    warp = _Warp(x, weight, parts, tiles, column, split * depth)
    stage = p.copy(0)
    free = p.copy(ahead * stage_bytes)
    steps = ceil_div(weight.inputs, tiles.inputs)
    with p.loop(ahead, ahead + steps) as step_to_copy:
        p.emit("cp.async.wait_group", ahead - 1)
        p.emit("bar.sync", 0)
        stores = copier.start(step_to_copy, ring + free)
        factor = warp.add_to(sums, ring + stage, depth)
        for store in stores:
            store()
        free.assign(stage)
        stage.assign(p.select(stage.equals(ahead * stage_bytes), 0, stage + stage_bytes))

    _add_splits(sums, ring + thread * 16, split, tiles)
    with p.when(split.equals(0)):
        store_sums(block, result, column, sums, factor)


def _zeros(p: ThreadCode, row_tiles: int, column_tiles: int) -> Sums:
    """Returns new sums for this many tiles of 8 rows and of 16 columns."""
    sums = []
    for _ in range(row_tiles):
        sums.append([p.zeros(4) for _ in range(column_tiles)])
    return sums


def _add_splits(sums: Sums, own: Register, split: Register, tiles: Tiles) -> None:
    """Adds the sums of all splits into the first's. The order is fixed, so every run gives the same bits."""
    if tiles.splits == 1:
        return
    p = own.program
    vectors = [tile for row_tile in sums for tile in row_tile]
    split_bytes = 16 * tiles.outputs
    vector_bytes = split_bytes * (tiles.splits - 1)
    p.emit("bar.sync", 0)
    for index, vector in enumerate(vectors):
        p.emit("st.shared.v4.b32", At(own - split_bytes, index * vector_bytes), vector, when=split > 0)
    p.emit("bar.sync", 0)
    with p.when(split.equals(0)):
        for index, vector in enumerate(vectors):
            for offset in range(index * vector_bytes, (index + 1) * vector_bytes, split_bytes):
                for total, more in zip(vector, p.load("shared", At(own, offset), 4), strict=True):
                    p.emit("add.rn.f32", total, total, more)


class _Warp:
    """A warp's share of each step: its 32 columns, and the inputs from `first`."""

    def __init__(
        self,
        x: Shaped,
        weight: LocalWeight,
        parts: list[StagedPart],
        tiles: Tiles,
        column: Register,
        first: Register,
    ) -> None:
        self.p = column.program
        self.half = half_for(x.dtype)
        self.is_float32 = x.dtype == np.float32
        self.reader = StageReader(weight, parts, self.half, column, first)
        self.itemsize = x.dtype.itemsize
        row = self.p.copy("%tid.x") % 32 // 4
        pitch = x_pitch(weight, tiles, self.itemsize)
        within = (first + self.reader.own_input) * self.itemsize
        place = row * pitch + within
        rows = x.shape[0]
        self.x_rows = []
        for top in range(0, tiles.rows, 8):
            if top + 8 <= rows:
                self.x_rows.append(At(place, top * pitch))
            else:  # a stage has no more rows than x, so the lanes of further rows read the last
                self.x_rows.append(At((row + top).at_most(rows - 1) * pitch + within))

    def add_to(self, sums: Sums, stage: Register, depth: int) -> float:
        """Adds the products of `depth` inputs of `stage`. Returns the factor that the sums must still be scaled by."""
        reader = self.reader
        self.stage = stage
        reader.turn_to(stage)
        few_rows = len(sums) * 8 <= MOST_DECODE_ROWS and reader.span >= 32 * len(sums)
        if few_rows or self.is_float32 or self.half is not BF16:
            run = max(reader.slab, min(reader.span, depth))
            for start in range(0, depth, run):
                self._add_scaled_sums(sums, start, run)
            return float(reader.decoder.magnification)
        for start in range(0, depth, reader.slab):
            weights = fragments(reader.weights(start))
            inputs = [self._inputs(start, index) for index in range(len(sums))]
            for row_tile, (pairs,) in zip(sums, inputs, strict=True):
                self._accumulate(row_tile, weights, pairs)
        return reader.weight_unit

    def _add_scaled_sums(self, sums: Sums, start: int, run: int) -> None:
        """Sums levels times inputs over each group, and the bare inputs for its offset, then scales both."""
        p = self.p
        reader = self.reader
        one = p.copy(self.half.bits(1 / reader.decoder.magnification))
        ones = [[[one] * 4]] * (reader.slab // 16)  # weights whose product is the sum of the inputs
        # The groups of one slab share its loads and its decoding, which are written once, at their first use.
        inputs = functools.cache(self._inputs)
        levels = functools.cache(self._levels)
        slabs = range(start, start + run, reader.slab)

        for group_start in range(0, run, reader.span):
            products = _zeros(p, len(sums), 2)
            input_sums = _zeros(p, len(sums), 1)
            for slab, row_tile in itertools.product(slabs, range(len(sums))):
                input_terms = inputs(slab, row_tile)
                for term in reversed(range(len(input_terms))):  # the smallest first
                    pairs = self._only_group(input_terms[term], group_start)
                    # The products of two small terms are below float32's precision, and are left out.
                    for weights in levels(slab)[: _FLOAT32_TERMS - term]:
                        self._accumulate(products[row_tile], weights, pairs)
                    if reader.adds_offsets:
                        self._accumulate(input_sums[row_tile], ones, pairs)
            self._add_group(sums, products, input_sums, start + group_start)

    def _levels(self, start: int) -> list[Fragments]:
        """Returns the unscaled weights of the slab at `start`, as terms that add up to them."""
        terms = _FLOAT32_TERMS if self.is_float32 else 1
        return [fragments(term) for term in self.reader.levels(start, terms)]

    def _only_group(self, pairs: list[Register], group_start: int) -> list[Register]:
        """Returns a slab's inputs, with zeros in place of those that belong to its other groups."""
        reader = self.reader
        if reader.span >= reader.slab:
            return pairs
        own_group = reader.own_input // reader.span
        in_group = own_group.equals(group_start // reader.span)
        return [self.p.select(in_group, pair, 0) for pair in pairs]

    def _add_group(self, sums: Sums, products: Sums, input_sums: Sums, start: int) -> None:
        """Adds the group at `start` to `sums`: its products times its scales, and its inputs times its offsets."""
        self._add_times(sums, products, self.reader.singles(SCALES, start))
        if self.reader.adds_offsets:
            for_both_column_tiles = [tiles * 2 for tiles in input_sums]
            self._add_times(sums, for_both_column_tiles, self.reader.singles(OFFSETS, start))

    def _add_times(self, sums: Sums, addends: Sums, factors: list[Register]) -> None:
        """Adds `addends` to `sums`, each of the thread's four columns times its factor."""
        for row_tile, m, place in np.ndindex(len(sums), 2, 4):
            total = sums[row_tile][m][place]
            self.p.emit("fma.rn.f32", total, addends[row_tile][m][place], factors[2 * m + place // 2], total)

    def _inputs(self, start: int, row_tile: int) -> list[list[Register]]:
        """Returns the thread's inputs of the slab at `start` in one tile of eight rows, as `[term][pair]`."""
        words = self.reader.slab // 4 * self.itemsize // 4
        row, top = self.x_rows[row_tile]
        loaded = self.p.load("shared", At(self.stage + row, top + start * self.itemsize), words)
        if not self.is_float32:
            return [loaded]
        terms_of_pairs = map(bfloat16_terms, loaded[::2], loaded[1::2])
        return [list(term) for term in zip(*terms_of_pairs, strict=True)]

    def _accumulate(self, sums: list[list[Register]], weights: Fragments, inputs: list[Register]) -> None:
        """Adds the products of a slab's `weights` and `inputs` to the sums of eight rows."""
        for index, operands in enumerate(weights):
            for tile, operand in zip(sums, operands, strict=True):
                self.half.mma(tile, operand, inputs[2 * index : 2 * index + 2])
