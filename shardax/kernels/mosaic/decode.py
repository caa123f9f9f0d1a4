"""The decode kernel: few rows, no tensor cores, for every NVIDIA GPU from Ampere on.

    block        128 threads, each with 1, 2 or 4 neighbouring columns of a [rows, outputs] tile
    global       words [step, outputs], in loads of up to 16 bytes that coalesce along `out`
    registers    one step's words, and two float32 sums for each row and column
    shared       nothing: no weight is used by a second thread, and x is read through the cache

Its time is that of reading the words once. A narrow layer has too few columns to fill the card, so
the inputs are split between blocks too, and XLA adds up the partial sums.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.mosaic.bit_tricks import coefficients, levels
from shardax.kernels.mosaic.thread_blocks import AXIS, Grid, ThreadBlock
from shardax.kernels.problems import Tiles
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight

THREADS = 128


def decode_product(
    x: jax.Array, weight: LocalWeight, experts: jax.Array | None, tiles: Tiles, dtype: Any, interpret: Any
) -> jax.Array:
    """Partial sums `[splits, rows, out]` of whole tiles of rows, each times its expert of `weight`."""
    format, per_word = weight.format, WORD_BITS // weight.format.bits
    step = math.gcd(weight.inputs, tiles.inputs)
    span = math.gcd(step, weight.group_size)  # the inputs of a step that share a scale
    grid = Grid(len(x), weight.inputs // step, weight.outputs, tiles)
    dtype = dtype if grid.splits == 1 else jnp.float32
    layout = plgpu.Layout.WG_STRIDED((tiles.outputs,), vec_size=min(4, tiles.outputs // THREADS))
    rows, group_size = range(tiles.rows), weight.group_size

    def multiply(x_ref: Any, totals_ref: Any, w: LocalWeight, out_ref: Any, block: ThreadBlock) -> None:
        def load(ref: Any, row: Any) -> jax.Array:
            return plgpu.layout_cast(ref[block.expert, row, pl.ds(block.column, tiles.outputs)], layout)

        def zeros() -> list[jax.Array]:
            return [plgpu.layout_cast(jnp.zeros(tiles.outputs, jnp.float32), layout) for _ in rows]

        def add_word(first: Any, offset: Any, sums: list[jax.Array]) -> list[jax.Array]:
            words = load(w.words, first + offset)
            for index in range(per_word):
                level, at = levels(words, index, format, jnp.float32), (first + offset) * per_word + index
                sums = [sums[row] + level * x_ref[at, block.top + row] for row in rows]
            return sums

        def add_span(first: Any, offset: Any, y: list[jax.Array]) -> list[jax.Array]:
            index, words = first + offset, span // per_word
            group = lax.div(index, jnp.int32(group_size // span))
            offsets = None if w.offsets is None else load(w.offsets, group)
            factor, zero, shift = coefficients(load(w.scales, group), offsets, format, jnp.float32)
            sums = _unrolled(words, functools.partial(add_word, index * words), zeros())
            y = [y[row] + sums[row] * factor for row in rows]
            if zero is None:
                return y
            constant = factor * -zero if shift is None else shift - factor * zero
            return [y[row] + constant * totals_ref[index, block.top + row] for row in rows]

        def add_step(index: Any, y: list[jax.Array]) -> list[jax.Array]:
            return _unrolled(step // span, functools.partial(add_span, index * (step // span)), y)

        for row, y in enumerate(lax.fori_loop(block.first, block.stop, add_step, zeros())):
            out_ref[block.split, block.top + row, pl.ds(block.target, tiles.outputs)] = y.astype(dtype)

    def packed_decode(x_ref: Any, totals_ref: Any, w: LocalWeight, experts_ref: Any, out_ref: Any) -> None:
        grid.run(experts_ref, functools.partial(multiply, x_ref, totals_ref, w, out_ref))

    inputs = x.astype(jnp.float32).T
    return plgpu.kernel(
        packed_decode,
        out_type=jax.ShapeDtypeStruct(grid.result_shape, dtype),
        grid=(grid.size,),
        grid_names=(AXIS,),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(inputs, inputs.reshape(-1, span, len(x)).sum(1), weight, experts)


def _unrolled(count: int, body: Any, carry: Any) -> Any:
    """Unrolled, so that a step's loads are all in flight before its arithmetic starts."""
    return lax.fori_loop(0, count, body, carry, unroll=True)
