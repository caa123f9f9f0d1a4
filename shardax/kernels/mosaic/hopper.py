"""The Hopper kernel: tensor cores, with the weights decoded in registers.

It computes y.T = w.T @ x.T, because `wgmma` takes only its left operand from registers.

    warpgroup 0 (, 1)   each has 64 or 128 outputs: decodes, multiplies, and sums in float32
    last warpgroup      only copies, by TMA, up to `stages` steps ahead
    shared, a stage     x [rows, 128], words [128 * bits / 32, outputs], their scales and offsets
    registers           sums [outputs, rows], and two decoded operands [outputs, 64], so that
                        the second is decoded while the first is multiplied

Fences: `filled[slot]` completes when a stage's copies have landed. `emptied[slot]` completes when every
computing warpgroup has waited for its last `wgmma` on that stage and committed its own reads of it. The
result is committed to shared memory before its copy starts, and the copy is awaited before the block ends.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.mosaic.fragments import DEPTH, decoded, in_fragment_order
from shardax.kernels.mosaic.limits import hopper_group_size
from shardax.kernels.mosaic.thread_blocks import AXIS, Grid, ThreadBlock
from shardax.kernels.problems import Tiles
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight


class _Shared(NamedTuple):
    x: Any
    words: Any
    grouped: list[Any]  # the scales, and the offsets if there are any
    y: Any
    filled: Any
    emptied: Any


def hopper_product(
    x: jax.Array, weight: LocalWeight, experts: jax.Array | None, tiles: Tiles, dtype: Any, interpret: Any
) -> jax.Array:
    """Partial sums `[splits, rows, out]` of whole tiles of rows, each times its expert of `weight`."""
    weight = weight.regrouped(hopper_group_size(weight.inputs, weight.group_size))
    if tiles.outputs == 64 and weight.group_size >= tiles.inputs:  # a copy must be of 128 bytes or more
        weight = weight.map(lambda part: part.astype(jnp.uint16) if part.dtype == jnp.uint8 else part)
    grid = Grid(len(x), -(-weight.inputs // tiles.inputs), weight.outputs, tiles)
    dtype = dtype if grid.splits == 1 else jnp.float32
    kernel = _Kernel(grid, weight.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype)))

    def packed_hopper(x_ref: Any, w: LocalWeight, experts_ref: Any, out_ref: Any, *shared: Any) -> None:
        grid.run(experts_ref, functools.partial(kernel.divide_labour, x_ref, w, out_ref, _Shared(*shared)))

    return plgpu.kernel(
        packed_hopper,
        out_type=jax.ShapeDtypeStruct(grid.result_shape, dtype),
        scratch_types=list(kernel.shared(x.dtype, dtype)),
        grid=(grid.size,),
        grid_names=(AXIS,),
        num_threads=kernel.workers + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(in_fragment_order(x, tiles.inputs, kernel.per_word), weight, experts)


@dataclasses.dataclass
class _Kernel:
    grid: Grid
    like: LocalWeight

    def __post_init__(self) -> None:
        self.tiles = self.grid.tiles
        self.workers = 1 if self.tiles.outputs == 64 else 2
        self.width = self.tiles.outputs // self.workers
        self.per_word = WORD_BITS // self.like.format.bits
        self.groups = max(1, self.tiles.inputs // self.like.group_size)

    def shared(self, x_dtype: Any, y_dtype: Any) -> _Shared:
        tiles, grouped = self.tiles, _grouped(self.like)
        grouped_shape = (tiles.stages, self.groups, tiles.outputs)
        return _Shared(
            x=_swizzled((tiles.stages, tiles.rows, tiles.inputs), x_dtype),
            words=_swizzled(
                (tiles.stages, self.workers, tiles.inputs // self.per_word, self.width), jnp.uint32
            ),
            grouped=[plgpu.SMEM(grouped_shape, part.dtype) for part in grouped],
            y=_swizzled((self.workers, tiles.rows, self.width), y_dtype),
            filled=plgpu.Barrier(num_arrivals=1 + self.workers + len(grouped), num_barriers=tiles.stages),
            emptied=plgpu.Barrier(num_arrivals=self.workers, num_barriers=tiles.stages),
        )

    def divide_labour(
        self, x_ref: Any, w: LocalWeight, out_ref: Any, shared: _Shared, block: ThreadBlock
    ) -> None:
        worker = lax.axis_index("warpgroup")
        # Small tiles need few registers, and leave them for other blocks on the same core.
        rebalance = self.workers == 2 and self.width * self.tiles.rows > 64 * 64

        @pl.when(worker == self.workers)
        def _() -> None:
            if rebalance:
                plgpu.set_max_registers(40, action="decrease")
            self.copy_in(x_ref, w, shared, block)

        @pl.when(worker < self.workers)
        def _() -> None:
            if rebalance:
                plgpu.set_max_registers(232, action="increase")
            compute = functools.partial(self.compute, out_ref, shared, block, worker)
            pl.run_scoped(compute, plgpu.ACC((self.width, self.tiles.rows), jnp.float32))

    def copy_in(self, x_ref: Any, w: LocalWeight, shared: _Shared, block: ThreadBlock) -> None:
        tiles, steps = self.tiles, block.stop - block.first

        @pl.loop(0, steps)
        def _(count: Any) -> None:
            slot, at = lax.rem(count, jnp.int32(tiles.stages)), (block.first + count) * tiles.inputs
            pl.when(count >= tiles.stages)(lambda: plgpu.barrier_wait(shared.emptied.at[slot]))
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=shared.filled.at[slot])
            copy(x_ref.at[pl.ds(block.top, tiles.rows), pl.ds(at, tiles.inputs)], shared.x.at[slot])
            start = jnp.minimum(at, self.like.inputs - tiles.inputs)  # a short last step starts early
            words = pl.ds(lax.div(start, jnp.int32(self.per_word)), tiles.inputs // self.per_word)
            for worker in range(self.workers):
                columns = pl.ds(block.column + worker * self.width, self.width)
                copy(w.words.at[block.expert, words, columns], shared.words.at[slot, worker])
            groups = pl.ds(lax.div(start, jnp.int32(self.like.group_size)), self.groups)
            for source, target in zip(_grouped(w), shared.grouped, strict=True):
                columns = pl.ds(block.column, tiles.outputs)
                copy(source.at[block.expert, groups, columns], target.at[slot])

        @pl.loop(jnp.maximum(steps - tiles.stages, 0), steps)
        def _(count: Any) -> None:  # a barrier must not be left with a phase that nobody awaited
            plgpu.barrier_wait(shared.emptied.at[lax.rem(count, jnp.int32(tiles.stages))])

    def compute(self, out_ref: Any, shared: _Shared, block: ThreadBlock, worker: Any, sums: Any) -> None:
        @pl.loop(0, block.stop - block.first)
        def _(count: Any) -> None:
            slot = lax.rem(count, jnp.int32(self.tiles.stages))
            plgpu.barrier_wait(shared.filled.at[slot])
            grouped = [ref.at[slot, :, pl.ds(worker * self.width, self.width)] for ref in shared.grouped]
            operands = decoded(shared.words.at[slot, worker], grouped, self.like, shared.x.dtype)
            for index, operand in enumerate(operands):
                plgpu.wgmma(
                    sums, operand, shared.x.at[slot, :, pl.ds(index * DEPTH, DEPTH)].transpose((1, 0))
                )
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()
            plgpu.barrier_arrive(shared.emptied.at[slot])

        staged, result = shared.y.at[worker], sums[...].astype(out_ref.dtype)
        staged.transpose((1, 0))[...] = plgpu.layout_cast(result, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        columns = pl.ds(block.target + worker * self.width, self.width)
        plgpu.copy_smem_to_gmem(staged, out_ref.at[block.split, pl.ds(block.top, self.tiles.rows), columns])
        plgpu.wait_smem_to_gmem(0)


def _grouped(weight: LocalWeight) -> list[Any]:
    return [weight.scales] if weight.offsets is None else [weight.scales, weight.offsets]


def _swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))  # type: ignore[abstract]
