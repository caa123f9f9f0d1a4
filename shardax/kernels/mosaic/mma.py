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
from typing import Any

import numpy as np

from shardax.kernels.mosaic.halves import BF16, bfloat16_terms, half_for
from shardax.kernels.mosaic.ring import StageCopier, x_pitch
from shardax.kernels.mosaic.stages import StagedPart, StageReader, fragments, staged_parts
from shardax.kernels.mosaic.thread_blocks import Grid, Operands, Sums, ThreadBlock, store_sums
from shardax.kernels.problems import Tiles
from shardax.kernels.ptx.builder import At, Kernel, Register, ThreadCode
from shardax.quant.local_weight import LocalWeight

MOST_DECODE_ROWS = 16


def mma_kernel(name: str, operands: Operands, tiles: Tiles) -> Kernel:
    """One launch that multiplies `x` by each of the weights."""
    p = ThreadCode()
    grid = Grid(operands, tiles)
    for which, (weight, result) in enumerate(zip(operands.weights, operands.results, strict=True)):
        with grid.block(p, which) as block:
            _multiply(block, operands.x, weight, result, tiles)
    shared = max(mma_shared_bytes(operands.x, weight, tiles) for weight in operands.weights)
    return Kernel(f"packed_{name}", p.text(), grid.size, tiles.outputs * tiles.splits, shared)


def mma_shared_bytes(x: Any, weight: LocalWeight, tiles: Tiles) -> int:
    """Returns the shared memory of a block: its ring, which later holds the sums of all splits but the first."""
    sums = (tiles.splits - 1) * tiles.rows * tiles.outputs * 4
    return max(tiles.stages * _parts(x, weight, tiles)[-1].end, sums)


def _parts(x: Any, weight: LocalWeight, tiles: Tiles) -> list[StagedPart]:
    return staged_parts(weight, tiles, min(len(x), tiles.rows) * x_pitch(weight, tiles, x.dtype.itemsize))


def _multiply(block: ThreadBlock, x: Any, weight: LocalWeight, result: Any, tiles: Tiles) -> None:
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
    stores = [copier.start(p.copy(step), ring + step * stage_bytes) for step in range(ahead)]
    for store in (store for step in stores for store in step):
        store()

    sums: Sums = [[[p.copy(0) for _ in range(4)] for _ in range(2)] for _ in range(tiles.rows // 8)]
    warp = _Warp(x, weight, parts, tiles, column, split * depth)
    stage = p.copy(0)
    free = p.copy(ahead * stage_bytes)
    with p.loop(ahead, ahead + -(-weight.inputs // tiles.inputs)) as coming:
        p.emit("cp.async.wait_group", ahead - 1)
        p.emit("bar.sync", 0)
        later = copier.start(coming, ring + free)
        factor = warp.add_to(sums, ring + stage, depth)
        for store in later:
            store()
        free.assign(stage)
        stage.assign(p.select(stage.equals(ahead * stage_bytes), 0, stage + stage_bytes))

    _add_splits(sums, ring + thread * 16, split, tiles)
    with p.when(split.equals(0)):
        store_sums(block, result, column, sums, factor)


def _add_splits(sums: Sums, own: Register, split: Register, tiles: Tiles) -> None:
    """Leaves the total with the first split. The order is fixed, so the bits are the same on every run."""
    if tiles.splits == 1:
        return
    p = own.program
    vectors = [tile for eight in sums for tile in eight]
    a_split = 16 * tiles.outputs
    a_vector = a_split * (tiles.splits - 1)
    p.emit("bar.sync", 0)
    for index, vector in enumerate(vectors):
        p.emit("st.shared.v4.b32", At(own - a_split, index * a_vector), vector, when=split > 0)
    p.emit("bar.sync", 0)
    with p.when(split.equals(0)):
        for index, vector in enumerate(vectors):
            for offset in range(index * a_vector, (index + 1) * a_vector, a_split):
                for total, more in zip(vector, p.load("shared", At(own, offset), 4), strict=True):
                    p.emit("add.rn.f32", total, total, more)


class _Warp:
    """A warp's share of each step: its 32 columns, and the inputs from `first`."""

    def __init__(
        self,
        x: Any,
        weight: LocalWeight,
        parts: list[StagedPart],
        tiles: Tiles,
        column: Register,
        first: Register,
    ) -> None:
        self.p = column.program
        self.half = half_for(x.dtype)
        self.wide = x.dtype == np.float32
        self.reader = StageReader(weight, parts, self.half, column, first)
        self.size = x.dtype.itemsize
        row = self.p.copy("%tid.x") % 32 // 4
        pitch = x_pitch(weight, tiles, self.size)
        within = (first + self.reader.own_input) * self.size
        place = row * pitch + within
        # A stage has no more rows than x, so the lanes of other rows read the last.
        self.x_rows = [
            At(place, top * pitch)
            if top + 8 <= len(x)
            else At((row + top).at_most(len(x) - 1) * pitch + within)
            for top in range(0, tiles.rows, 8)
        ]

    def add_to(self, sums: Sums, stage: Register, depth: int) -> float:
        """Adds the products of `depth` inputs of `stage`. Returns the factor that the sums then lack."""
        reader = self.reader
        self.stage = stage
        reader.turn_to(stage)
        few_rows = len(sums) * 8 <= MOST_DECODE_ROWS and reader.span >= 32 * len(sums)
        if few_rows or self.wide or self.half is not BF16:
            run = max(reader.slab, min(reader.span, depth))
            for start in range(0, depth, run):
                self._add_scaled_sums(sums, start, run)
            return float(reader.decoder.magnification)
        for start in range(0, depth, reader.slab):
            weights = fragments(reader.weights(start))
            inputs = [self._inputs(start, index) for index in range(len(sums))]
            for eight, (pairs,) in zip(sums, inputs, strict=True):
                self._accumulate(eight, weights, pairs)
        return reader.weight_unit

    def _add_scaled_sums(self, sums: Sums, start: int, run: int) -> None:
        """Sums levels times inputs over each group, and the bare inputs for its offset, then scales both."""
        p = self.p
        reader = self.reader
        ones = [[[p.copy(self.half.bits(1 / reader.decoder.magnification))] * 4]] * (reader.slab // 16)
        inputs = functools.cache(self._inputs)

        @functools.cache
        def levels(at: int) -> list[list[list[list[Register]]]]:
            return list(map(fragments, reader.levels(at, 3 if self.wide else 1)))

        def zeros(tiles: int) -> Sums:
            return [[[p.copy(0) for _ in range(4)] for _ in range(tiles)] for _ in sums]

        for within in range(0, run, reader.span):
            dots = zeros(2)
            totals = zeros(1)
            for at, eight in itertools.product(range(start, start + run, reader.slab), range(len(sums))):
                for term, pairs in reversed(list(enumerate(inputs(at, eight)))):
                    if reader.span < reader.slab:  # the other groups of the slab meet zeros
                        mine = (reader.own_input // reader.span).equals(within // reader.span)
                        pairs = [p.select(mine, pair, 0) for pair in pairs]
                    for weights in levels(at)[: 3 - term]:
                        self._accumulate(dots[eight], weights, pairs)
                    if reader.adds_offsets:
                        self._accumulate(totals[eight], ones, pairs)
            self._add_times(sums, dots, reader.singles(1, start + within))
            if reader.adds_offsets:
                self._add_times(sums, [tiles * 2 for tiles in totals], reader.singles(2, start + within))

    def _add_times(self, sums: Sums, found: Sums, factors: list[Register]) -> None:
        """Adds `found` to `sums`, each of the thread's four columns times its factor."""
        for eight, m, place in np.ndindex(len(sums), 2, 4):
            total = sums[eight][m][place]
            self.p.emit("fma.rn.f32", total, found[eight][m][place], factors[2 * m + place // 2], total)

    def _inputs(self, start: int, eight: int) -> list[list[Register]]:
        """Returns the thread's inputs of the slab at `start` in one set of eight rows, as `[term][pair]`."""
        words = self.reader.slab // 4 * self.size // 4
        row, top = self.x_rows[eight]
        loaded = self.p.load("shared", At(self.stage + row, top + start * self.size), words)
        if not self.wide:
            return [loaded]
        return [list(term) for term in zip(*map(bfloat16_terms, loaded[::2], loaded[1::2]), strict=True)]

    def _accumulate(
        self, sums: list[list[Register]], weights: list[list[Any]], inputs: list[Register]
    ) -> None:
        for index, operands in enumerate(weights):
            for tile, operand in zip(sums, operands, strict=True):
                self.half.mma(tile, operand, inputs[2 * index : 2 * index + 2])
