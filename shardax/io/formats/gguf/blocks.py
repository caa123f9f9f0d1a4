"""GGUF's quantized blocks, each as codes with a scale and perhaps an offset for every 16 or 32 of them.

A K-quant's scale is a float16 for its block times a small integer. That product is exact in float32.
Beside codes of 2 or 3 bits it would be too large, so those two types keep the factors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardax.geometry.box import Box, Shape
from shardax.io.views.packed_view import PackedView
from shardax.io.views.recode import Arrays, Recoded, Recoding
from shardax.io.views.view import Tensor, View
from shardax.quant import streams
from shardax.quant.formats import MXFP4, WORD_BITS, Affine, Format, Integer
from shardax.quant.gguf_formats import IQ4, Q2K, Q3K

Fields = tuple[np.ndarray, ...]  # the codes, the scales and perhaps the offsets, each `[blocks, ...]`


class BlockType(NamedTuple):
    """One of GGUF's quantized types.

    Attributes:
        values: The weights in a block.
        nbytes: The bytes of a block.
        format: The form in memory, with scales of `scale_dtype`.
        fields: Takes blocks `[blocks, nbytes]` apart.
        block: Packs codes `[blocks, values]` into the bytes that follow a block's scale and offset. It is None
            if the type cannot be written.
    """

    name: str
    values: int
    nbytes: int
    format: Format
    scale_dtype: type[np.generic]
    fields: Callable[[np.ndarray], Fields]
    block: Callable[[np.ndarray], np.ndarray] | None = None

    def blank(self, key: str, shape: Shape) -> PackedView:
        """Returns a weight `[..., out, in]` over bytes that are yet to be written."""
        stored = Tensor(key, (*shape[:-1], shape[-1] // self.values * self.nbytes), np.uint8)
        return self.view(stored if stored.ndim > 1 else stored[None])

    def view(self, stored: View) -> PackedView:
        """Returns the weight `[..., out, in]` in the bytes `[..., out, blocks * nbytes]`."""
        ones = (1,) * (stored.ndim - 1)
        format = self.format
        encode = self._encode if self.block else None
        recoding = Recoding(stored, (*ones, self.nbytes), self._decode, encode, exact=True)

        def part(name: str, per_block: int, dtype: DTypeLike) -> View:
            shape = (*stored.shape[:-1], recoding.grid[-1] * per_block)
            return Recoded(recoding, name, shape, dtype, (*ones, per_block))

        parts = {"words": part("words", self.values * format.bits // WORD_BITS, np.uint32)}
        for name, dtype in format.part_dtypes(self.scale_dtype).items():
            parts[name] = part(name, format.groups(self.values), dtype)
        return PackedView(parts, format, "bfloat16")

    def _decode(self, raw: np.ndarray, _: Box) -> Arrays:
        with np.errstate(invalid="ignore"):  # an infinite scale times zero, as in llama.cpp
            codes, *others = self.fields(np.ascontiguousarray(raw).reshape(-1, self.nbytes))
        parts = (_words(codes, self.format.bits), *others)
        names = ("words", "scales", "offsets")
        return {name: part.reshape(*raw.shape[:-1], -1) for name, part in zip(names, parts, strict=False)}

    def _encode(self, parts: Arrays, _: Box) -> np.ndarray:
        assert self.block is not None
        words = parts["words"]
        codes = streams.unpack(words, self.format.bits, -1).reshape(-1, self.values)
        others = [
            parts[name].reshape(-1, 1).view(np.uint8) for name in ("scales", "offsets") if name in parts
        ]
        return np.hstack([*others, self.block(codes)]).reshape(*words.shape[:-1], -1)


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs codes as `streams.pack` does along the last axis, but in fewer passes where they divide a byte."""
    if 8 % bits:
        return streams.pack(codes, bits, -1)
    while bits < 8:
        pairs = codes.view(np.uint16)
        codes = (pairs | pairs >> (8 - bits)).astype(np.uint8)
        bits = 2 * bits
    return codes.view(np.uint32)


def _unpack_bits(raw: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks values of `bits` from bytes `[blocks, n]`, which are cut into runs of `run` bytes.

    A run gives the lowest bits of each of its bytes, then the next bits of each, and so on.
    """
    if run == 1:
        planes = np.unpackbits(raw, axis=-1, bitorder="little")
        values = planes[:, ::bits]
        for bit in range(1, bits):
            values = values + (planes[:, bit::bits] << bit)
        return values
    # Shifts are far faster on long contiguous rows, and the runs are then put in order as single elements.
    raw = np.ascontiguousarray(raw)
    unit = f"V{run}"
    runs = np.empty((len(raw), raw.shape[1] // run, 8 // bits), unit)
    mask = (1 << bits) - 1
    for index in range(8 // bits):
        runs[..., index] = ((raw >> (index * bits)) & mask).view(unit)
    return runs.reshape(len(raw), -1).view(np.uint8)


def _half(raw: np.ndarray, at: int) -> np.ndarray:
    """Returns the float16 at byte `at` of each block, as `[blocks, 1]`."""
    return raw[:, at : at + 2].view(np.float16)


def _half_times(raw: np.ndarray, at: int, factors: np.ndarray) -> np.ndarray:
    """Returns the float16 at byte `at` of each block times the block's integer `factors`, in float32."""
    return _half(raw, at).astype(np.float32) * factors


def _nibbles(raw: np.ndarray) -> np.ndarray:
    return _unpack_bits(raw[:, -16:], 4, 16)


def _five_bits(raw: np.ndarray) -> np.ndarray:
    return _nibbles(raw) | _unpack_bits(raw[:, -20:-16], 1, 1) * 16


def _as_nibbles(codes: np.ndarray) -> np.ndarray:
    return (codes[:, :16] & 15) | (codes[:, 16:] << 4)


def _as_five_bits(codes: np.ndarray) -> np.ndarray:
    return np.hstack([np.packbits(codes >> 4, axis=1, bitorder="little"), _as_nibbles(codes)])


def _as_signed_bytes(codes: np.ndarray) -> np.ndarray:
    return codes ^ 128


def _q4_0(raw: np.ndarray) -> Fields:
    return _nibbles(raw), _half(raw, 0)


def _q4_1(raw: np.ndarray) -> Fields:
    return _nibbles(raw), _half(raw, 0), _half(raw, 2)


def _q5_0(raw: np.ndarray) -> Fields:
    return _five_bits(raw), _half(raw, 0)


def _q5_1(raw: np.ndarray) -> Fields:
    return _five_bits(raw), _half(raw, 0), _half(raw, 2)


def _q8_0(raw: np.ndarray) -> Fields:
    return raw[:, 2:] ^ 128, _half(raw, 0)


def _mxfp4(raw: np.ndarray) -> Fields:
    return _nibbles(raw), raw[:, :1]


def _q2_k(raw: np.ndarray) -> Fields:
    def as_words(factors: np.ndarray, half: np.ndarray) -> np.ndarray:
        """Puts four 4-bit factors in the high half of a word, above the float16 that they multiply."""
        high = _words(factors, 4).view(np.uint16).astype(np.uint32)
        return (high << 16) | half.view(np.uint16)

    factors = raw[:, :16]  # a scale's in the low nibble, and an offset's in the high one
    codes = _unpack_bits(raw[:, 16:80], 2, 32)
    return codes, as_words(factors & 15, _half(raw, 80)), as_words(factors >> 4, -_half(raw, 82))


def _q3_k(raw: np.ndarray) -> Fields:
    codes = _unpack_bits(raw[:, 32:96], 2, 32) | _unpack_bits(raw[:, :32], 1, 32) * 4
    factors = _unpack_bits(raw[:, 96:104], 4, 8) | _unpack_bits(raw[:, 104:108], 2, 4) * 16
    return codes + 4, factors.view(np.uint32), _half(raw, 108).repeat(4, 1)  # the zero of 4-bit codes is 8


def _six_bit_pairs(raw: np.ndarray) -> Fields:
    """Returns the scales and offsets of Q4_K and Q5_K."""
    scales = raw[:, 4:8]
    minima = raw[:, 8:12]
    rest = raw[:, 12:16]
    scales = np.hstack([scales & 63, (rest & 15) | (scales >> 6 << 4)])
    minima = np.hstack([minima & 63, (rest >> 4) | (minima >> 6 << 4)])
    return _half_times(raw, 0, scales), -_half_times(raw, 2, minima)


def _q4_k(raw: np.ndarray) -> Fields:
    return _unpack_bits(raw[:, 16:], 4, 32), *_six_bit_pairs(raw)


def _q5_k(raw: np.ndarray) -> Fields:
    return _unpack_bits(raw[:, 48:], 4, 32) | _unpack_bits(raw[:, 16:48], 1, 32) * 16, *_six_bit_pairs(raw)


def _q6_k(raw: np.ndarray) -> Fields:
    codes = _unpack_bits(raw[:, :128], 4, 64) | _unpack_bits(raw[:, 128:192], 2, 32) * 16
    return codes, _half_times(raw, 208, raw[:, 192:208].view(np.int8))


def _iq4_xs(raw: np.ndarray) -> Fields:
    factors = _unpack_bits(raw[:, 4:8], 4, 1) | _unpack_bits(raw[:, 2:4], 2, 1) * 16
    return _unpack_bits(raw[:, 8:], 4, 16), _half_times(raw, 0, factors.view(np.int8) - 32)


BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18, Integer(4, 32), np.float16, _q4_0, _as_nibbles),
    3: BlockType("Q4_1", 32, 20, Affine(4, 32), np.float16, _q4_1, _as_nibbles),
    6: BlockType("Q5_0", 32, 22, Integer(5, 32), np.float16, _q5_0, _as_five_bits),
    7: BlockType("Q5_1", 32, 24, Affine(5, 32), np.float16, _q5_1, _as_five_bits),
    8: BlockType("Q8_0", 32, 34, Integer(8, 32), np.float16, _q8_0, _as_signed_bytes),
    10: BlockType("Q2_K", 256, 84, Q2K(), np.uint32, _q2_k),
    11: BlockType("Q3_K", 256, 110, Q3K(), np.uint32, _q3_k),
    12: BlockType("Q4_K", 256, 144, Affine(4, 32), np.float32, _q4_k),
    13: BlockType("Q5_K", 256, 176, Affine(5, 32), np.float32, _q5_k),
    14: BlockType("Q6_K", 256, 210, Integer(6, 16), np.float32, _q6_k),
    20: BlockType("IQ4_NL", 32, 18, IQ4(), np.float16, _q4_0, _as_nibbles),
    23: BlockType("IQ4_XS", 256, 136, IQ4(), np.float32, _iq4_xs),
    39: BlockType("MXFP4", 32, 17, MXFP4(), np.uint8, _mxfp4, _as_nibbles),
}
"""The types that are read, by the number that a file gives each."""


def block_type_for(format: Format) -> int | None:
    """Returns the number of the type that is written for `format`, whose groups may be several of its blocks."""
    fills_blocks = (format.group_size or 32) % 32 == 0
    if fills_blocks and isinstance(format, Affine):
        format = Affine(format.bits, 32)
    elif fills_blocks and isinstance(format, Integer):
        format = Integer(format.bits, 32, format.symmetric)
    for number, block_type in BLOCK_TYPES.items():
        if block_type.block and block_type.format == format:
            return number
    return None
