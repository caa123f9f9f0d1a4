"""The forms in memory that only llama.cpp's types need."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from shardax.quant.formats import Affine, Dtype, Format, Integer

if TYPE_CHECKING:
    from jax import Array


@dataclasses.dataclass(frozen=True)
class IQ4(Format):
    """The most exact 4-bit format: `w = table[q] * scales` in groups of 32, as in GGUF's IQ4_NL and IQ4_XS."""

    bits = 4
    group_size = 32
    stored_name = "iq4"
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    scale_dtype = np.float16  # as a GGUF file stores them


@dataclasses.dataclass(frozen=True)
class Q2K(Format):
    """GGUF's Q2_K. It is `Affine(2, 16)` with compressed scales, which as float32 would take twice the codes' bytes.

    A word of `scales` or `offsets` serves four such groups. Its low half is a float16, and its high half has
    the 4-bit integer by which each group multiplies that.
    """

    bits = 2
    group_size = 64
    stored_name = "q2_k"
    levels = range(4)
    has_offsets = True
    plain = Affine(2, 16)

    def part_dtypes(self, floats: Dtype) -> dict[str, Dtype | type[np.generic]]:
        return {"scales": np.uint32, "offsets": np.uint32}

    def plain_parts(self, scales: "Array", offsets: "Array | None") -> "tuple[Array, Array | None]":
        def products(words: "Array") -> "Array":
            return _times(_fields(words >> 16, 4), words.astype(np.uint16).view(np.float16))

        assert offsets is not None
        return products(scales), products(offsets)


@dataclasses.dataclass(frozen=True)
class Q3K(Format):
    """GGUF's Q3_K. It is `Integer(4, 16)` with compressed scales: its 3-bit codes take 4, which the GPU kernels read.

    A word of `scales` has a byte for each of four such groups. That less 32 is multiplied by the float16 in `offsets`.
    """

    bits = 4
    group_size = 64
    stored_name = "q3_k"
    levels = range(-8, 8)
    has_offsets = True
    plain = Integer(4, 16)

    def part_dtypes(self, floats: Dtype) -> dict[str, Dtype | type[np.generic]]:
        return {"scales": np.uint32, "offsets": np.float16}

    def plain_parts(self, scales: "Array", offsets: "Array | None") -> "tuple[Array, Array | None]":
        assert offsets is not None
        return _times(_fields(scales, 8) - 32, offsets), None


def _fields(words: "Array", bits: int) -> "Array":
    """Returns the four lowest fields of `[..., groups, out]`, as float32 `[..., groups, 4, out]`."""
    shifts = np.arange(0, 4 * bits, bits, dtype=np.uint32)[:, None]
    mask = (1 << bits) - 1
    return ((words[..., None, :] >> shifts) & mask).astype(np.float32)


def _times(fields: "Array", factors: "Array") -> "Array":
    """Multiplies `[..., groups, 4, out]` by `[..., groups, out]`, and returns `[..., 4 * groups, out]`."""
    *leading, groups, outputs = factors.shape
    return (fields * factors[..., None, :].astype(np.float32)).reshape(*leading, 4 * groups, outputs)
