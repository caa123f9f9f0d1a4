"""Grouped matmuls on Hopper's tensor cores. A thread block is one warpgroup, with one tile of the result.

    product   x [128 rows, 64] @ w[expert] [64, 128], along the inputs. A block of rows that several
              experts share is visited once for each, and each visit stores its own rows.
    outer     x [64 rows, 128].T @ gradient [64 rows, 128], along one expert's rows. Other experts' rows
              in its first and last step are zeroed in shared memory.

Three steps are in flight by TMA, in 96 KiB, so two blocks share a core and one stores while the other multiplies.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.expert_tiles import only_routed
from shardax.kernels.varying import varying_axes, varying_over

_TILE = 128
_STEP = 64
_STAGES = 3


@functools.partial(jax.jit, static_argnames=("transposed", "interpret"))
def hopper_product(
    x: jax.Array, w: jax.Array, bounds: jax.Array, transposed: bool, interpret: Any = None
) -> jax.Array:
    """Rows `bounds[e]` to `bounds[e + 1]` of `x` times `w[e]`, or times its transpose."""
    rows = len(x)
    inputs = x.shape[1]
    outputs = w.shape[1 if transposed else 2]
    x = _whole_blocks(x)
    width = _width(outputs)
    visits = _visits(bounds, len(x))

    def grouped_product(visits_ref: Any, x_ref: Any, w_ref: Any, y_ref: Any) -> None:
        # Neighbouring blocks share their rows, so all but one of them find those in the cache.
        visit, column = _divmod(lax.axis_index("block"), outputs // width)
        expert, block, start, stop = (visits_ref[field, visit] for field in range(4))

        def multiply(sums: Any) -> jax.Array:
            def step(_: Any, left: Any, right: Any) -> None:
                plgpu.wgmma(sums, left, right.transpose((1, 0)) if transposed else right)
                _wait_for_previous_step()

            weights = (
                _streamed((width, _STEP), lambda k: (column, k))
                if transposed
                else _streamed((_STEP, width), lambda k: (k, column))
            )
            specs = [_streamed((_TILE, _STEP), lambda k: (block, k)), weights]
            _pipeline(step, inputs // _STEP, specs)(x_ref, w_ref.at[expert])
            return sums[...]

        @pl.when(start < stop)
        def _() -> None:
            result = pl.run_scoped(multiply, plgpu.ACC((_TILE, width)))

            def store(staged: Any) -> None:
                staged[...] = result.astype(staged.dtype)
                plgpu.commit_smem()
                count = stop - start
                top = start
                for bit in range(_TILE.bit_length()):  # a copy has a fixed size, so one for each power of two

                    @pl.when(count & (1 << bit) != 0)
                    def _(size: int = 1 << bit, top: Any = top) -> None:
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
    x: jax.Array, gradient: jax.Array, bounds: jax.Array, interpret: Any = None
) -> jax.Array:
    """For each expert, its rows of `x` transposed times its rows of `gradient`."""
    shape = (len(bounds) - 1, x.shape[1], gradient.shape[1])
    height = _width(shape[1])
    width = _width(shape[2])

    def grouped_outer_product(bounds_ref: Any, x_ref: Any, gradient_ref: Any, out_ref: Any) -> None:
        rest, column = _divmod(lax.axis_index("block"), shape[2] // width)
        expert, row = _divmod(rest, shape[1] // height)
        start = bounds_ref[expert]
        stop = bounds_ref[expert + 1]
        first = _divmod(start, _STEP)[0]

        def multiply(sums: Any) -> jax.Array:
            def step(indices: Any, left: Any, right: Any) -> None:
                top = (first + indices[0]) * _STEP

                @pl.when((top < start) | (top + _STEP > stop))
                def _() -> None:
                    for side in (left, right):
                        index = plgpu.layout_cast(
                            lax.broadcasted_iota(jnp.int32, side.shape, 0), plgpu.Layout.WGMMA
                        )
                        values = side[...]
                        own = (index >= start - top) & (index < stop - top)
                        side[...] = jnp.where(own, values, jnp.zeros_like(values))
                    plgpu.commit_smem()

                plgpu.wgmma(sums, left.transpose((1, 0)), right)
                _wait_for_previous_step()

            @pl.when(start < stop)
            def _() -> None:
                specs = [
                    _streamed((_STEP, height), lambda k: (first + k, row)),
                    _streamed((_STEP, width), lambda k: (first + k, column)),
                ]
                _pipeline(step, _divmod(stop - 1, _STEP)[0] + 1 - first, specs)(x_ref, gradient_ref)

            return sums[...]

        result = pl.run_scoped(multiply, plgpu.ACC((height, width)))

        def store(staged: Any) -> None:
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


def _visits(bounds: jax.Array, rows: int) -> jax.Array:
    """int32 `[4, visits]`: an expert, a block of rows, and the first and the end of its rows in there."""
    first = bounds[:-1] // _TILE
    counts = jnp.where(bounds[1:] > bounds[:-1], -(-bounds[1:] // _TILE) - first, 0)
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


def _divmod(index: Any, count: int) -> tuple[Any, Any]:
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))


def _streamed(shape: tuple[int, int], position: Any) -> Any:
    return plgpu.BlockSpec(shape, position, delay_release=1)  # a step's `wgmma` ends during the next


def _wait_for_previous_step() -> None:
    """The pipeline fills that step's stage again as soon as this one returns, and `wgmma` waits for nothing."""
    plgpu.wgmma_wait(1)


def _pipeline(step: Any, steps: Any, specs: list[Any]) -> Any:
    return plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)


def _launch(
    body: Any, blocks: int, shape: tuple[int, ...], interpret: Any, *operands: jax.Array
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
