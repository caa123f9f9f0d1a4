"""The Hopper kernel: many rows on `wgmma`, with the weights decoded in registers.

    warpgroup 0 (, 1)   each has 128 outputs: decodes, multiplies, and sums in float32
    last warpgroup      one thread of it drives the copy engine, up to `stages` steps ahead
    shared, a stage     x [rows, inputs], swizzled, and the words, scales and offsets for it
    registers           sums [128 outputs, rows], and two batches of weights [128 outputs, 32 inputs]

A batch is decoded while the one before it is multiplied, from one step into the next too: the tensor
cores run dry only at the end. A small kernel first lays `x` out in stages, so that each is one plain copy.

`filled[slot]` completes when a stage's copies have landed. `emptied[slot]` completes when every computing
warp has seen its last `wgmma` on that stage finish, which is one batch into the following step.
"""

from jax.typing import DTypeLike

from shardax.kernels.mosaic.halves import half_for
from shardax.kernels.mosaic.stages import StagedPart, StageReader, fragments, staged_parts
from shardax.kernels.mosaic.thread_blocks import Grid, Operands, Sums, ThreadBlock, row_slots, store_sums
from shardax.kernels.problems import Shaped, Tiles
from shardax.kernels.ptx.builder import At, Kernel, Register, ThreadCode
from shardax.kernels.rounding import ceil_div, rounded_up
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight

WARPGROUP = 128
_BATCH = 32
_SWIZZLED_INPUTS = 64  # a row of 128 bytes
_SWIZZLE_BYTES = 1024  # eight such rows, after which the pattern repeats
_DESCRIPTOR_TOP = 1 << 30 | _SWIZZLE_BYTES >> 4  # the 128-byte swizzle, and the stride between eight rows
_BARRIER_BYTES = 8
_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
# With the largest tile, the copying warpgroup gives up registers to the two that compute.
_COPYING_REGISTERS = 40
_COMPUTING_REGISTERS = 232


def staged_shape(x: Shaped, bounds: Shaped | None, tiles: Tiles) -> tuple[int, ...]:
    """Returns the shape in which `staging_kernel` lays out `x`: `[slots, steps, inputs / 64, rows, 64]`."""
    slots = row_slots(x.shape[0], bounds, tiles).count
    steps = ceil_div(x.shape[1], tiles.inputs)
    return slots, steps, tiles.inputs // _SWIZZLED_INPUTS, tiles.rows, _SWIZZLED_INPUTS


def staging_kernel(x: Shaped, bounds: Shaped | None, bits: int, tiles: Tiles) -> Kernel:
    """Returns the kernel that lays out `x` in stages: in the order of `fragments`, swizzled, and padded with zeros."""
    p = ThreadCode()
    per_word = WORD_BITS // bits
    slots, steps, lines, *_ = staged_shape(x, bounds, tiles)
    block = p.copy("$0")
    thread = p.copy("%tid.x")
    inputs = x.shape[1]
    with row_slots(x.shape[0], bounds, tiles).used(block // steps, 1) as (_, top, stop):
        # A thread writes 16 bytes of a row: one pair of inputs for each of the four lanes of a slab.
        chunk = thread % 8
        line = thread // 8 % lines
        row = thread // (8 * lines)
        slab = chunk // (per_word // 2)
        pair = chunk % (per_word // 2)
        input = block % steps * tiles.inputs + line * _SWIZZLED_INPUTS + slab * (4 * per_word) + 2 * pair
        source = p.argument(0).advanced(top + row, 2 * inputs).advanced(input, 2)
        result_argument = 1 if bounds is None else 2
        target = p.argument(result_argument).advanced(block, 2 * tiles.rows * tiles.inputs)
        target = target.advanced((line * tiles.rows + row) * 8 + (chunk ^ row % 8), 16)
        row_offsets = range(0, tiles.rows, WARPGROUP // (8 * lines))
        chunks = [p.zeros(4) for _ in row_offsets]
        for row_offset, pairs in zip(row_offsets, chunks, strict=True):
            for lane, value in enumerate(pairs):
                inside = (top + row + row_offset < stop) & (input + lane * per_word < inputs)
                offset = 2 * (row_offset * inputs + lane * per_word)
                p.emit("ld.global.nc.b32", value, At(source, offset), when=inside)
        for row_offset, pairs in zip(row_offsets, chunks, strict=True):
            p.emit("st.global.v4.b32", At(target, 2 * row_offset * _SWIZZLED_INPUTS), pairs)
    return Kernel("stage_inputs", p.text(), slots * steps, WARPGROUP, 0)


def hopper_kernel(operands: Operands, tiles: Tiles) -> Kernel:
    """Returns the kernel for the partial sums `[splits, rows, out]` of one weight. Its `x` is from `staging_kernel`."""
    p = ThreadCode()
    grid = Grid(operands, tiles, tiles.splits)
    (weight,) = operands.weights
    (result,) = operands.results
    with grid.block(p, 0) as block:
        pipeline = _Pipeline(block, weight, tiles)
        thread = p.copy("%tid.x")
        with p.when(thread.equals(0)):
            pipeline.initialize()
        p.emit("bar.sync", 0)
        # The shuffle shows the compiler that a warp takes one branch, so descriptors stay in uniform registers.
        is_copier = p.value("shfl.sync.idx.b32", thread, 0, 31, -1) >= tiles.outputs
        rebalance = tiles.outputs * tiles.rows == 2 * WARPGROUP * 128
        with p.when(is_copier):
            if rebalance:
                p.emit("setmaxnreg.dec.sync.aligned.u32", _COPYING_REGISTERS)
            with p.when(thread.equals(tiles.outputs)):
                pipeline.copy_in()
            p.emit("exit")
        if rebalance:
            p.emit("setmaxnreg.inc.sync.aligned.u32", _COMPUTING_REGISTERS)
        column = thread // 4 * 4
        sums, factor = pipeline.multiply(operands.x.dtype, column)
        store_sums(block, result, column, sums, factor)
    threads = tiles.outputs + WARPGROUP
    return Kernel("packed_hopper", p.text(), grid.size, threads, hopper_shared_bytes(weight, tiles))


def hopper_shared_bytes(weight: LocalWeight, tiles: Tiles) -> int:
    """Returns the shared memory of a block: its stages, their barriers, and room to align them."""
    return tiles.stages * (_stage_bytes(_parts(weight, tiles)) + 2 * _BARRIER_BYTES) + _SWIZZLE_BYTES


def _parts(weight: LocalWeight, tiles: Tiles) -> list[StagedPart]:
    return staged_parts(weight, tiles, 2 * tiles.rows * tiles.inputs)


def _stage_bytes(parts: list[StagedPart]) -> int:
    return rounded_up(parts[-1].end, _SWIZZLE_BYTES)


class _Pipeline:
    """The ring of stages with its barriers. One thread runs `copy_in`, while the computing warps run `multiply`."""

    def __init__(self, block: ThreadBlock, weight: LocalWeight, tiles: Tiles) -> None:
        self.p = block.top.program
        self.block = block
        self.weight = weight
        self.tiles = tiles
        self.parts = _parts(weight, tiles)
        self.steps = ceil_div(weight.inputs, tiles.inputs)
        self.first = self._first_step(0)
        self.stop = self._first_step(1)
        self.ring = (self.p.copy("$1") + (_SWIZZLE_BYTES - 1)) & -_SWIZZLE_BYTES
        self.filled = self.ring + tiles.stages * _stage_bytes(self.parts)
        self.emptied = self.filled + tiles.stages * _BARRIER_BYTES

    def initialize(self) -> None:
        """Sets each stage to be filled by one thread, and emptied by every computing warp."""
        warps = self.tiles.outputs // 32
        for slot in range(self.tiles.stages):
            offset = slot * _BARRIER_BYTES
            self.p.emit("mbarrier.init.shared::cta.b64", At(self.filled, offset), 1)
            self.p.emit("mbarrier.init.shared::cta.b64", At(self.emptied, offset), warps)

    def copy_in(self) -> None:
        """Fills a stage for each step, as soon as one is free."""
        p = self.p
        block = self.block
        columns = (p.copy(self.weight.outputs) - block.column).at_most(self.tiles.outputs)
        x_bytes = self.parts[0].offset
        column_bytes = sum(part.rows * part.dtype.itemsize for part in self.parts)
        total_bytes = columns * column_bytes + x_bytes
        slot = p.copy(0)
        parity = p.copy(1)  # the phase before the first counts as complete
        with p.loop(self.first, self.stop) as step:
            self._wait(self.emptied, slot, parity)
            # The copy engine must not overtake the reads of the stage, nor the barrier's initialization.
            p.emit("fence.proxy.async")
            stage = self._stage(slot)
            filled = At(self.filled + slot * _BARRIER_BYTES)
            p.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", filled, total_bytes)
            staged_x = block.x.advanced(block.slot * self.steps + step, x_bytes)
            p.emit(_BULK_COPY, At(stage), At(staged_x), x_bytes, filled)
            self._copy_weight(step, stage, columns, filled)
            self._advance(slot, parity)

    def _copy_weight(self, step: Register, stage: Register, columns: Register, filled: At) -> None:
        """Copies a step's words, scales and offsets. Past the end it repeats the last row, where `x` is zero."""
        weight = self.weight
        for part, address, stored in zip(self.parts, self.block.parts, weight.parts, strict=True):
            size = part.dtype.itemsize
            stored_rows = stored.shape[1]
            inputs_per_row = weight.inputs // stored_rows
            for row in range(part.rows):
                input = step * self.tiles.inputs + row * part.span
                stored_row = (input // inputs_per_row).at_most(stored_rows - 1)
                source = address.advanced(self.block.column, size).advanced(stored_row, weight.outputs * size)
                target = At(stage, part.offset + row * part.pitch)
                self.p.emit(_BULK_COPY, target, At(source), columns * size, filled)

    def multiply(self, dtype: DTypeLike, column: Register) -> tuple[Sums, float]:
        """Multiplies every step, and returns the thread's sums and the factor by which they must still be scaled."""
        p = self.p
        tiles = self.tiles
        half = half_for(dtype)
        opcode = f"wgmma.mma_async.sync.aligned.m64n{tiles.rows}k16.f32.{half.name}.{half.name}"
        sums = [p.zeros(tiles.rows // 2) for _ in range(2)]
        accumulate = p.copy(0).equals(0)  # wgmma takes this as a predicate, which is always true
        slot = p.copy(0)
        parity = p.copy(0)
        previous = p.copy(0)
        reader = StageReader(self.weight, self.parts, half, column, p.copy(0))
        leads_warp = (p.copy("%tid.x") % 32).equals(0)
        with p.loop(self.first, self.stop) as step:
            self._wait(self.filled, slot, parity)
            stage = self._stage(slot)
            reader.turn_to(stage)
            for start in range(0, tiles.inputs, _BATCH):
                batch = []
                for slab_start in range(start, start + _BATCH, reader.slab):
                    batch += fragments(reader.weights(slab_start))
                p.emit("wgmma.fence.sync.aligned")
                for index, operands in enumerate(batch):
                    descriptor = self._descriptor(stage, start + 16 * index)
                    for tile, operand in zip(sums, operands, strict=True):
                        p.emit(opcode, tile, operand, descriptor, accumulate, 1, 1, 0)
                p.emit("wgmma.commit_group.sync.aligned")
                p.emit("wgmma.wait_group.sync.aligned", 1)
                if start == 0:
                    releases = (step > self.first) & leads_warp
                    emptied = At(self.emptied + previous * _BARRIER_BYTES)
                    p.emit("mbarrier.arrive.shared::cta.b64", "_", emptied, when=releases)
            previous.assign(slot)
            self._advance(slot, parity)
        p.emit("wgmma.wait_group.sync.aligned", 0)
        by_eight_rows = []
        for first in range(0, tiles.rows // 2, 4):
            by_eight_rows.append([tile[first : first + 4] for tile in sums])
        return by_eight_rows, reader.weight_unit

    def _first_step(self, later: int) -> Register:
        """Returns the first step of the split that comes `later` splits after this block's."""
        return (self.block.split + later) * self.steps // self.tiles.splits

    def _descriptor(self, stage: Register, input: int) -> Register:
        """Returns the descriptor by which `wgmma` finds 16 inputs of `x` in a stage, from `input` on."""
        line, within = divmod(input, _SWIZZLED_INPUTS)
        offset = 2 * (line * self.tiles.rows * _SWIZZLED_INPUTS + within)
        low = ((stage & 0x3FFFF) >> 4) + (offset >> 4)
        return self.p.value("mov.b64", [low, self.p.copy(_DESCRIPTOR_TOP)], kind="b64")

    def _stage(self, slot: Register) -> Register:
        return self.ring + slot * _stage_bytes(self.parts)

    def _wait(self, barriers: Register, slot: Register, parity: Register) -> None:
        self.p.spin("mbarrier.try_wait.parity.shared::cta.b64", At(barriers + slot * _BARRIER_BYTES), parity)

    def _advance(self, slot: Register, parity: Register) -> None:
        """Moves `slot` to the next stage, and flips `parity` when the ring wraps around."""
        wraps = slot.equals(self.tiles.stages - 1)
        parity.assign(self.p.select(wraps, parity ^ 1, parity))
        slot.assign(self.p.select(wraps, 0, slot + 1))
