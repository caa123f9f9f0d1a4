"""Codes as little-endian bit streams in 32-bit words, in NumPy.

Code `i` takes bits `i * bits` onwards. Nothing is padded between codes, so those of 3, 5 and 6 bits
straddle words, with their low bits in the earlier one.
"""

import numpy as np

from shardax.errors import FormatError
from shardax.quant.formats import WORD_BITS, period


def pack(codes: np.ndarray, bits: int, axis: int) -> np.ndarray:
    """Packs unsigned `codes` into uint32 words along `axis`. Zeros fill up the last word."""
    is_integer = codes.dtype.kind in "iu"
    if not is_integer or (codes.size and (codes.min() < 0 or codes.max() >= 1 << bits)):
        raise FormatError(f"Codes of {bits} bits are integers from 0 to {(1 << bits) - 1}; these are not.")
    count = codes.shape[axis]
    step = period(bits)
    codes = _padded(np.moveaxis(codes, axis, 0), step)
    width = step * bits // WORD_BITS
    # `zeros_like` keeps the caller's memory order, so no pass has to transpose.
    words = np.zeros_like(codes, np.uint32, shape=(len(codes) // step * width, *codes.shape[1:]))
    for index in range(step):
        word, shift = divmod(index * bits, WORD_BITS)
        code = codes[index::step].astype(np.uint32)
        if shift + bits > WORD_BITS:
            words[word + 1 :: width] |= code >> (WORD_BITS - shift)
        code <<= shift
        words[word::width] |= code
    return np.moveaxis(words[: -(-count * bits // WORD_BITS)], 0, axis)


def unpack(words: np.ndarray, bits: int, axis: int) -> np.ndarray:
    """Returns every whole code in the 32-bit `words` along `axis`, as uint8."""
    if words.dtype not in (np.uint32, np.int32):
        raise FormatError(f"A bit stream is held in uint32 or int32 words, not {words.dtype}.")
    count = words.shape[axis] * WORD_BITS // bits
    step = period(bits)
    width = step * bits // WORD_BITS
    words = _padded(np.moveaxis(words.view(np.uint32), axis, 0), width)
    codes = np.empty_like(words, np.uint8, shape=(len(words) // width * step, *words.shape[1:]))
    for index in range(step):
        word, shift = divmod(index * bits, WORD_BITS)
        code = words[word::width] >> shift
        if shift + bits > WORD_BITS:
            code |= words[word + 1 :: width] << (WORD_BITS - shift)
        code &= (1 << bits) - 1
        codes[index::step] = code
    return np.moveaxis(codes[:count], 0, axis)


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    missing = -len(array) % multiple
    if not missing:
        return array
    return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))
