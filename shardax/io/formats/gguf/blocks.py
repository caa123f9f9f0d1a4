"""GGUF's quantized blocks, each as codes with a scale and perhaps an offset for every 16 or 32 of them.

A K-quant's scale is a float16 for its block times a small integer. That product is exact in float32.
Beside codes of 2 or 3 bits it would be too large, so those two types keep the factors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardax.geometry.box import Box, Shape
from shardax.io.views.packed_view import PackedView
from shardax.io.views.recode import Arrays, Recoded, Recoding
from shardax.io.views.view import Tensor, View
from shardax.quant import streams
from shardax.quant.formats import MXFP4, WORD_BITS, Affine, Format, Integer
from shardax.quant.gguf_formats import IQ4, Q2K, Q3K

Fields = tuple[np.ndarray, ...]  # the codes, the scales and perhaps the offsets, each `[blocks, ...]`


class BlockType(NamedTuple):
    """`values` weights in `nbytes`, which `fields` takes apart for `format` with scales of `scale_dtype`.

    If the type can be written, `block` gives the bytes of a block's codes, which follow its scale and its offset.
    """

    name: str
    values: int
    nbytes: int
    format: Format
    scale_dtype: Any
    fields: Callable[[np.ndarray], Fields]
    block: Callable[..., np.ndarray] | None = None

    def blank(self, key: str, shape: Shape) -> PackedView:
        """Returns a weight `[..., out, in]` over bytes that are yet to be written."""
        stored = Tensor(key, (*shape[:-1], shape[-1] // self.values * self.nbytes), np.uint8)
        return self.view(stored if stored.ndim > 1 else stored[None])

    def view(self, stored: View) -> PackedView:
        """Returns the weight `[..., out, in]` in the bytes `[..., out, blocks * nbytes]`."""
        ones = (1,) * (stored.ndim - 1)
        format = self.format
        recoding = Recoding(
            stored, (*ones, self.nbytes), self._parts, self._bytes if self.block else None, exact=True
        )
        widths = {"words": (self.values * format.bits // WORD_BITS, np.uint32)} | {
            name: (format.groups(self.values), dtype)
            for name, dtype in format.part_dtypes(self.scale_dtype).items()
        }
        parts = {
            name: Recoded(
                recoding, name, (*stored.shape[:-1], recoding.grid[-1] * width), dtype, (*ones, width)
            )
            for name, (width, dtype) in widths.items()
        }
        return PackedView(parts, format, "bfloat16")

    def _parts(self, raw: np.ndarray, _: Box) -> Arrays:
        with np.errstate(invalid="ignore"):  # an infinite scale times zero, as in llama.cpp
            codes, *others = self.fields(np.ascontiguousarray(raw).reshape(-1, self.nbytes))
        parts = (_words(codes, self.format.bits), *others)
        names = ("words", "scales", "offsets")
        return {name: part.reshape(*raw.shape[:-1], -1) for name, part in zip(names, parts, strict=False)}

    def _bytes(self, parts: Arrays, _: Box) -> np.ndarray:
        assert self.block is not None
        words = parts["words"]
        codes = streams.unpack(words, self.format.bits, -1).reshape(-1, self.values)
        others = [
            parts[name].reshape(-1, 1).view(np.uint8) for name in ("scales", "offsets") if name in parts
        ]
        return np.hstack([*others, self.block(codes)]).reshape(*words.shape[:-1], -1)


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """As `streams.pack` along the last axis, which takes a pass for each code of a word."""
    if 8 % bits:
        return streams.pack(codes, bits, -1)
    while bits < 8:
        pairs = codes.view(np.uint16)
        codes = (pairs | pairs >> (8 - bits)).astype(np.uint8)
        bits = 2 * bits
    return codes.view(np.uint32)


def _spread(raw: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Returns the values in runs of bytes.

    A run gives the lowest bits of each of its bytes, then the next, and so on.
    """
    if run == 1:
        planes = np.unpackbits(raw, axis=-1, bitorder="little")
        return sum((planes[:, bit::bits] << bit for bit in range(1, bits)), planes[:, ::bits])
    # Shifts are far faster on long contiguous rows, and the runs are then put in order as single elements.
    raw = np.ascontiguousarray(raw)
    unit = f"V{run}"
    values = np.empty((len(raw), raw.shape[1] // run, 8 // bits), unit)
    for index in range(8 // bits):
        values[..., index] = (raw >> (index * bits) & (1 << bits) - 1).view(unit)
    return values.reshape(len(raw), -1).view(np.uint8)


def _half(raw: np.ndarray, at: int) -> np.ndarray:
    return raw[:, at : at + 2].view(np.float16)


def _times(raw: np.ndarray, at: int, factors: np.ndarray) -> np.ndarray:
    return _half(raw, at).astype(np.float32) * factors


def _nibbles(raw: np.ndarray) -> np.ndarray:
    return _spread(raw[:, -16:], 4, 16)


def _five_bits(raw: np.ndarray) -> np.ndarray:
    return _nibbles(raw) | _spread(raw[:, -20:-16], 1, 1) * 16


def _as_nibbles(codes: np.ndarray) -> np.ndarray:
    return codes[:, :16] & 15 | codes[:, 16:] << 4


def _as_five_bits(codes: np.ndarray) -> np.ndarray:
    return np.hstack([np.packbits(codes >> 4, axis=1, bitorder="little"), _as_nibbles(codes)])


def _as_signed_bytes(codes: np.ndarray) -> np.ndarray:
    return codes ^ 128


def _q2_k(raw: np.ndarray) -> Fields:
    def words(factors: np.ndarray, half: np.ndarray) -> np.ndarray:
        return _words(factors, 4).view(np.uint16).astype(np.uint32) << 16 | half.view(np.uint16)

    pairs = raw[:, :16]
    return (
        _spread(raw[:, 16:80], 2, 32),
        words(pairs & 15, _half(raw, 80)),
        words(pairs >> 4, -_half(raw, 82)),
    )


def _q3_k(raw: np.ndarray) -> Fields:
    codes = _spread(raw[:, 32:96], 2, 32) | _spread(raw[:, :32], 1, 32) * 4
    factors = _spread(raw[:, 96:104], 4, 8) | _spread(raw[:, 104:108], 2, 4) * 16
    return codes + 4, factors.view(np.uint32), _half(raw, 108).repeat(4, 1)  # the zero of 4-bit codes is 8


def _six_bit_pairs(raw: np.ndarray) -> Fields:
    """Returns the scales and offsets of Q4_K and Q5_K."""
    scales = raw[:, 4:8]
    minima = raw[:, 8:12]
    rest = raw[:, 12:16]
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    minima = np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4])
    return _times(raw, 0, scales), -_times(raw, 2, minima)


def _q4_k(raw: np.ndarray) -> Fields:
    return _spread(raw[:, 16:], 4, 32), *_six_bit_pairs(raw)


def _q5_k(raw: np.ndarray) -> Fields:
    return _spread(raw[:, 48:], 4, 32) | _spread(raw[:, 16:48], 1, 32) * 16, *_six_bit_pairs(raw)


def _q6_k(raw: np.ndarray) -> Fields:
    codes = _spread(raw[:, :128], 4, 64) | _spread(raw[:, 128:192], 2, 32) * 16
    return codes, _times(raw, 208, raw[:, 192:208].view(np.int8))


def _iq4_xs(raw: np.ndarray) -> Fields:
    factors = _spread(raw[:, 4:8], 4, 1) | _spread(raw[:, 2:4], 2, 1) * 16
    return _spread(raw[:, 8:], 4, 16), _times(raw, 0, factors.view(np.int8) - 32)


BLOCK_TYPES = {
    2: BlockType(
        "Q4_0", 32, 18, Integer(4, 32), np.float16, lambda b: (_nibbles(b), _half(b, 0)), _as_nibbles
    ),
    3: BlockType(
        "Q4_1",
        32,
        20,
        Affine(4, 32),
        np.float16,
        lambda b: (_nibbles(b), _half(b, 0), _half(b, 2)),
        _as_nibbles,
    ),
    6: BlockType(
        "Q5_0", 32, 22, Integer(5, 32), np.float16, lambda b: (_five_bits(b), _half(b, 0)), _as_five_bits
    ),
    7: BlockType(
        "Q5_1",
        32,
        24,
        Affine(5, 32),
        np.float16,
        lambda b: (_five_bits(b), _half(b, 0), _half(b, 2)),
        _as_five_bits,
    ),
    8: BlockType(
        "Q8_0", 32, 34, Integer(8, 32), np.float16, lambda b: (b[:, 2:] ^ 128, _half(b, 0)), _as_signed_bytes
    ),
    10: BlockType("Q2_K", 256, 84, Q2K(), np.uint32, _q2_k),
    11: BlockType("Q3_K", 256, 110, Q3K(), np.uint32, _q3_k),
    12: BlockType("Q4_K", 256, 144, Affine(4, 32), np.float32, _q4_k),
    13: BlockType("Q5_K", 256, 176, Affine(5, 32), np.float32, _q5_k),
    14: BlockType("Q6_K", 256, 210, Integer(6, 16), np.float32, _q6_k),
    20: BlockType("IQ4_NL", 32, 18, IQ4(), np.float16, lambda b: (_nibbles(b), _half(b, 0)), _as_nibbles),
    23: BlockType("IQ4_XS", 256, 136, IQ4(), np.float32, _iq4_xs),
    39: BlockType("MXFP4", 32, 17, MXFP4(), np.uint8, lambda b: (_nibbles(b), b[:, :1]), _as_nibbles),
}
"""By the number that a file gives the type."""


def block_type_for(format: Format) -> int | None:
    """Returns the number of the type that is written for `format`, whose groups may be several of its blocks."""
    if isinstance(format, Affine | Integer) and (format.group_size or 32) % 32 == 0:
        format = (
            Affine(format.bits, 32)
            if isinstance(format, Affine)
            else Integer(format.bits, 32, format.symmetric)
        )
    return next((number for number, own in BLOCK_TYPES.items() if own.block and own.format == format), None)
