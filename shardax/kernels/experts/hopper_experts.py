"""Grouped matmuls on Hopper's tensor cores. A thread block is one warpgroup, with one tile of the result.

    product   x [128 rows, 64] @ w[expert] [64, 128], along the inputs. A block of rows that several
              experts share is visited once for each, and each visit stores its own rows.
    outer     x [64 rows, 128].T @ gradient [64 rows, 128], along one expert's rows. Other experts' rows
              in its first and last step are zeroed in shared memory.

Three steps are in flight by TMA, in 96 KiB, so two blocks share a core and one stores while the other multiplies.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.expert_tiles import only_routed
from shardax.kernels.rounding import ceil_div
from shardax.kernels.varying import varying_axes, varying_over

Ref: TypeAlias = Any
"""A reference to global memory, shared memory or an accumulator. Pallas has no public type for all three."""

_TILE = 128
_STEP = 64
_STAGES = 3


@functools.partial(jax.jit, static_argnames=("transposed", "interpret"))
def hopper_product(
    x: jax.Array, w: jax.Array, bounds: jax.Array, transposed: bool, interpret: object = None
) -> jax.Array:
    """Returns rows `bounds[e]` to `bounds[e + 1]` of `x` times `w[e]`, or times its transpose."""
    rows = len(x)
    inputs = x.shape[1]
    outputs = w.shape[1 if transposed else 2]
    x = _whole_blocks(x)
    width = _width(outputs)
    visits = _visits(bounds, len(x))

    def grouped_product(visits_ref: Ref, x_ref: Ref, w_ref: Ref, y_ref: Ref) -> None:
        # Neighbouring blocks share their rows, so all but one of them find those in the cache.
        visit, column = _divmod(lax.axis_index("block"), outputs // width)
        expert, block, start, stop = (visits_ref[field, visit] for field in range(4))

        def multiply(sums: Ref) -> jax.Array:
            def step(_: object, left: Ref, right: Ref) -> None:
                plgpu.wgmma(sums, left, right.transpose((1, 0)) if transposed else right)
                _wait_for_previous_step()

            if transposed:
                weights = _streamed((width, _STEP), lambda k: (column, k))
            else:
                weights = _streamed((_STEP, width), lambda k: (k, column))
            specs = [_streamed((_TILE, _STEP), lambda k: (block, k)), weights]
            _pipeline(step, inputs // _STEP, specs)(x_ref, w_ref.at[expert])
            return sums[...]

        @pl.when(start < stop)
        def _() -> None:
            result = pl.run_scoped(multiply, plgpu.ACC((_TILE, width)))

            def store(staged: Ref) -> None:
                staged[...] = result.astype(staged.dtype)
                plgpu.commit_smem()
                count = stop - start
                top = start
                for bit in range(_TILE.bit_length()):  # a copy has a fixed size, so one for each power of two

                    @pl.when(count & (1 << bit) != 0)
                    def _(size: int = 1 << bit, top: jax.Array = top) -> None:
                        target = y_ref.at[pl.ds(top, size), pl.ds(column * width, width)]
                        plgpu.copy_smem_to_gmem(staged.at[pl.ds(top - block * _TILE, size)], target)

                    top += count & (1 << bit)
                plgpu.wait_smem_to_gmem(0)

            pl.run_scoped(store, plgpu.SMEM((_TILE, width), y_ref.dtype))

    blocks = visits.shape[1] * (outputs // width)
    y = _launch(grouped_product, blocks, (len(x), outputs), interpret, visits, x, w)
    return only_routed(y[:rows], bounds)


@functools.partial(jax.jit, static_argnums=3)
def hopper_outer_product(
    x: jax.Array, gradient: jax.Array, bounds: jax.Array, interpret: object = None
) -> jax.Array:
    """Returns `x.T @ gradient` over the rows of each expert, as `[experts, in, out]`."""
    shape = (len(bounds) - 1, x.shape[1], gradient.shape[1])
    height = _width(shape[1])
    width = _width(shape[2])

    def grouped_outer_product(bounds_ref: Ref, x_ref: Ref, gradient_ref: Ref, out_ref: Ref) -> None:
        rest, column = _divmod(lax.axis_index("block"), shape[2] // width)
        expert, row = _divmod(rest, shape[1] // height)
        start = bounds_ref[expert]
        stop = bounds_ref[expert + 1]
        first = _divmod(start, _STEP)[0]

        def multiply(sums: Ref) -> jax.Array:
            def step(indices: tuple[jax.Array], left: Ref, right: Ref) -> None:
                top = (first + indices[0]) * _STEP

                @pl.when((top < start) | (top + _STEP > stop))
                def _() -> None:
                    for side in (left, right):
                        _zero_other_rows(side, top, start, stop)
                    plgpu.commit_smem()

                plgpu.wgmma(sums, left.transpose((1, 0)), right)
                _wait_for_previous_step()

            @pl.when(start < stop)
            def _() -> None:
                specs = [
                    _streamed((_STEP, height), lambda k: (first + k, row)),
                    _streamed((_STEP, width), lambda k: (first + k, column)),
                ]
                last, _ = _divmod(stop - 1, _STEP)
                _pipeline(step, last + 1 - first, specs)(x_ref, gradient_ref)

            return sums[...]

        result = pl.run_scoped(multiply, plgpu.ACC((height, width)))

        def store(staged: Ref) -> None:
            staged[...] = result.astype(staged.dtype)
            plgpu.commit_smem()
            target = out_ref.at[expert, pl.ds(row * height, height), pl.ds(column * width, width)]
            plgpu.copy_smem_to_gmem(staged, target)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(store, plgpu.SMEM((height, width), out_ref.dtype))

    blocks = shape[0] * (shape[1] // height) * (shape[2] // width)
    return _launch(
        grouped_outer_product, blocks, shape, interpret, bounds, *map(_whole_blocks, (x, gradient))
    )


def _zero_other_rows(tile: Ref, top: jax.Array, start: jax.Array, stop: jax.Array) -> None:
    """Zeroes the rows of `tile`, which begins at row `top`, that lie outside `start` to `stop`."""
    row = lax.broadcasted_iota(jnp.int32, tile.shape, 0)
    row = plgpu.layout_cast(row, plgpu.Layout.WGMMA)
    values = tile[...]
    is_own = (row >= start - top) & (row < stop - top)
    tile[...] = jnp.where(is_own, values, jnp.zeros_like(values))


def _visits(bounds: jax.Array, rows: int) -> jax.Array:
    """Returns int32 `[4, visits]`: an expert, a block of rows, and where its rows start and stop in that block."""
    first = bounds[:-1] // _TILE
    counts = jnp.where(bounds[1:] > bounds[:-1], ceil_div(bounds[1:], _TILE) - first, 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.arange(rows // _TILE + min(len(counts), rows) - 1, dtype=jnp.int32)
    expert = jnp.minimum((ends <= index[:, None]).sum(1, dtype=jnp.int32), len(counts) - 1)
    block = (first - ends + counts)[expert] + index
    start = jnp.maximum(bounds[expert], block * _TILE)
    return jnp.stack([expert, block, start, jnp.minimum(bounds[expert + 1], (block + 1) * _TILE)])


def _whole_blocks(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, -len(x) % _TILE), (0, 0)))


def _width(size: int) -> int:
    return _STEP if size % _TILE else _TILE


def _divmod(index: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))


def _streamed(
    shape: tuple[int, int], position: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
) -> plgpu.BlockSpec:
    return plgpu.BlockSpec(shape, position, delay_release=1)  # a step's `wgmma` ends during the next


def _wait_for_previous_step() -> None:
    """Waits for the previous step's `wgmma`, whose stage the pipeline fills again as soon as this step returns."""
    plgpu.wgmma_wait(1)


def _pipeline(
    step: Callable[..., None], steps: int | jax.Array, specs: list[plgpu.BlockSpec]
) -> Callable[..., object]:
    return plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)


def _launch(
    body: Callable[..., None], blocks: int, shape: tuple[int, ...], interpret: object, *operands: jax.Array
) -> jax.Array:
    y = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, operands[-1].dtype),
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(*operands)
    return varying_over(varying_axes(operands), y)
