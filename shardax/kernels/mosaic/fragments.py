"""From words in shared memory to the register operands of `wgmma`.

    words [16, outputs] -> registers [outputs, 16]    each thread gets the words `wgmma` wants from it
    code i of all sixteen words                       a ready [outputs, 16] operand
    four of those                                     one call, 64 inputs deep

No value passes between threads, and all codes of a word share its scale. This visits the inputs out of
order, so `x` is put in the same order beforehand, and the weight needs no repacking.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.mosaic.bit_tricks import coefficients, levels
from shardax.quant.formats import MXFP4, WORD_BITS
from shardax.quant.local_weight import LocalWeight

DEPTH = 64
_WORDS = 16
_WGMMA = plgpu.Layout.WGMMA
# The same elements in the same threads as WGMMA, but one at a time, as a transposed load needs.
_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)


def in_fragment_order(x: jax.Array, step: int, per_word: int) -> jax.Array:
    """`x` in whole steps, in the order of `decoded`, with zeros where a short last step overlaps."""
    whole, missing = x.shape[1] // step * step, -x.shape[1] % step
    if missing:
        x = jnp.concatenate([x[:, :whole], jnp.pad(x[:, whole:], ((0, 0), (missing, 0)))], axis=1)
    return x.reshape(len(x), -1, _WORDS, per_word).swapaxes(2, 3).reshape(x.shape)


def decoded(words_ref: Any, grouped_refs: list[Any], like: LocalWeight, dtype: Any) -> Iterator[jax.Array]:
    """Yields one step's weights as `[outputs, DEPTH]` operands in `dtype`."""
    format = like.format
    # Pairs of 16-bit floats halve the work, where they hold a code and a scale exactly.
    scale_dtype = jnp.bfloat16 if isinstance(format, MXFP4) else like.scales.dtype
    exact = dtype if format.bits == 4 and scale_dtype == dtype else jnp.float32
    for first in range(0, words_ref.shape[0], _WORDS):
        transposed = words_ref.at[pl.ds(first, _WORDS)].transpose((1, 0))
        words = plgpu.layout_cast(plgpu.load(transposed, layout=_UNPAIRED, optimized=False), _WGMMA)
        factor, zero, offset = _word_coefficients(grouped_refs, first, like, exact)
        planes = []
        for index in range(WORD_BITS // format.bits):
            weights = levels(words, index, format, exact)
            weights = (weights if zero is None else weights - zero) * factor
            planes.append((weights if offset is None else weights + offset).astype(dtype))
            if len(planes) == DEPTH // _WORDS:
                yield jnp.concatenate(planes, axis=1)
                planes = []


def _word_coefficients(refs: list[Any], first: int, like: LocalWeight, dtype: Any) -> list[Any]:
    """`coefficients` as `[outputs, 16]`, for the sixteen words from word `first` of the step."""
    shape, words_a_group = (refs[0].shape[1], _WORDS), like.group_size * like.format.bits // WORD_BITS
    word = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_WGMMA)
    found: list[Any] = [None] * 3
    for start in range(0, _WORDS, words_a_group):
        rows = [ref.at[(first + start) // words_a_group] for ref in refs]
        scales, *offsets = (plgpu.load(row, layout=_WGMMA.reduce(1), optimized=False) for row in rows)
        for index, part in enumerate(
            coefficients(scales, offsets[0] if offsets else None, like.format, dtype)
        ):
            if isinstance(part, jax.Array):
                part = plgpu.layout_cast(lax.broadcast_in_dim(part, shape, (0,)), _WGMMA)
                part = jnp.where(word >= start, part, found[index]) if start else part
            found[index] = part
    return found
