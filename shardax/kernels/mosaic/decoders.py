"""Decoding a word into the levels of its codes, as pairs of 16-bit floats in the order of the inputs.

Every GPU kernel decodes with these functions, entirely in registers. They convert no integer and shift no
single code, as both are slow. Instead a byte permutation puts each code where the bits of a subnormal float
already mean it, and one multiplication, the boost, brings that float into the normal range.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from shardax.kernels.mosaic.halves import Half
from shardax.kernels.ptx.builder import Register
from shardax.quant.codebooks import E2M1Codes, E4M3Codes, IntegerCodes, codebook_of

_SIGN = 8  # added to a byte's index, it makes a permutation repeat that byte's sign


@dataclasses.dataclass(frozen=True)
class LevelDecoder:
    """Decodes one kind of code, by `level = (pair * boosts) * magnification + first`.

    Attributes:
        terms: Functions from a word to its pairs. The first is exact, except for a table, whose later terms add
            what rounding to 16 bits left out.
        boosts: The factors that bring the two values of a pair into the normal range, and below 4.
        has_nan: Whether the code that comes out largest stands for NaN.
    """

    half: Half
    terms: Sequence[Callable[[Register], list[Register]]]
    magnification: float
    boosts: tuple[float, float] = (1, 1)
    first: float = 0
    has_nan: bool = False

    def levels(self, word: Register, term: int = 0, zero: Register | None = None) -> list[Register]:
        """Returns the pairs of levels over `magnification`. `zero` comes from `negated_zeros`, and replaces `first`."""
        p = word.program
        half = self.half
        pairs = self.terms[term](word)
        if self.boosts != (1, 1):
            if zero is None and self.first:
                zero = p.held(half.bits(self.first / self.magnification))
            boosts = p.copy(half.bits(*self.boosts))
            addend = -0.0 if zero is None else zero
            pairs = [half.fma(pair, boosts, addend) for pair in pairs]
        if self.has_nan:  # only 1.875 overflows by this factor, and infinity times zero is NaN
            factor = 1.125 * 2.0**half.bias
            pairs = [half.fma(half.fma(pair, factor), 0.0, pair) for pair in pairs]
        return pairs

    def negated_zeros(self, zeros: Register) -> list[Register]:
        """Returns, for each of the four zero points in `zeros`, the addend that subtracts it from integer codes."""
        addends = []
        for byte in range(4):
            twice = zeros.program.permute(zeros, 0, _selector(byte, 4, byte, 4))
            addends.append(self.half.fma(twice, -self.boosts[0]))
        return addends


def decoder_of(levels: Sequence[float], half: Half) -> LevelDecoder:
    """Returns the decoder of 4-bit codes, 8-bit integers or E4M3."""
    codebook = codebook_of(levels)
    boost = 2.0**half.bias
    if isinstance(codebook, IntegerCodes):
        magnification = 2.0 ** (half.mantissa_bits - 1)
        if len(levels) == 16:
            return LevelDecoder(half, [_nibbles], magnification, (boost, boost / 16), first=levels[0])
        return LevelDecoder(half, [_bytes], magnification, (boost, boost), first=levels[0])
    if isinstance(codebook, E2M1Codes):
        return LevelDecoder(half, [functools.partial(_e2m1, half)], 4, (boost / 8, boost / 8))
    if isinstance(codebook, E4M3Codes):
        boosts = (boost / 2**15, boost / 2**15)
        return LevelDecoder(half, [functools.partial(_e4m3, half)], 256, boosts, has_nan=True)
    return _table_decoder(levels, half)


def _table_decoder(levels: Sequence[float], half: Half) -> LevelDecoder:
    """Returns the decoder of any 16 levels, which are split into at most three terms of 16 bits."""
    _, exponent = math.frexp(max(map(abs, levels)))
    magnification = 2.0**exponent / 2
    rest = np.array(levels, np.float32) / np.float32(magnification)
    terms: list[Callable[[Register], list[Register]]] = []
    while not terms or (rest.any() and len(terms) < 3):
        rounded = rest.astype(half.dtype)
        terms.append(functools.partial(_table, rounded.view(np.uint8).reshape(16, 2)))
        rest = rest - rounded.astype(np.float32)
    return LevelDecoder(half, terms, magnification)


def _bytes(word: Register) -> list[Register]:
    """Decodes four bytes. A float whose bits are an integer below 256 is that many times the smallest subnormal."""
    return [word.program.permute(word, 0, _selector(i, 4, i + 1, 4)) for i in (0, 2)]


def _nibbles(word: Register) -> list[Register]:
    """Decodes as `_bytes` does. An odd code stays in its upper nibble, and an even one's sign gives the zero byte."""
    even = word & 0x0F0F0F0F
    odd = word & 0xF0F0F0F0
    return [word.program.permute(even, odd, _selector(i, _SIGN, 4 + i, _SIGN)) for i in range(4)]


def _e2m1(half: Half, word: Register) -> list[Register]:
    even = word << 4
    return [_small_floats(half, even, word, (i, 4 + i), exponent_bits=2, mantissa_bits=1) for i in range(4)]


def _e4m3(half: Half, word: Register) -> list[Register]:
    return [_small_floats(half, word, word, (i, i + 1), exponent_bits=4, mantissa_bits=3) for i in (0, 2)]


def _small_floats(
    half: Half,
    low: Register,
    high: Register,
    places: tuple[int, int],
    *,
    exponent_bits: int,
    mantissa_bits: int,
) -> Register:
    """Returns a pair of the small floats at the top of two bytes, with their exponents at the bottom of `half`'s."""
    first, second = places
    extended = low.program.permute(low, high, _selector(first, _SIGN + first, second, _SIGN + second))
    magnitude_mask = (1 << (exponent_bits + mantissa_bits)) - 1
    mask = 0x8000 | magnitude_mask << (half.mantissa_bits - mantissa_bits)
    aligned = extended << (exponent_bits + half.mantissa_bits - 7)
    return aligned & (mask * 0x10001)


def _table(entries: np.ndarray, word: Register) -> list[Register]:
    """Looks up eight codes in `entries`, which are bytes `[16, 2]`.

    One permutation finds one byte for four codes among eight entries. So both halves of the table are searched
    by a code's low three bits, and its top bit then chooses between them.
    """
    p = word.program
    low_bytes, high_bytes = np.ascontiguousarray(entries.T).view(np.uint32).tolist()

    def shift_right(value: Register, places: int) -> Register:
        # It multiplies, because the pipe that shifts is the busy one.
        return p.value("mul.hi.u32", value, p.held(1 << (32 - places)))

    def look_up(table: list[int], index: Register, side: Register) -> Register:
        first_half = p.permute(p.held(table[0]), table[1], index)
        second_half = p.permute(p.held(table[2]), table[3], index)
        return p.permute(first_half, second_half, side)

    indices = word & 0x77777777
    sides = p.value("lop3.b32", shift_right(word, 1), 0x44444444, p.held(0x32103210), 0xEA)  # a & b | c
    pairs = []
    for index, side in ((indices, sides), (shift_right(indices, 16), shift_right(sides, 16))):
        low = look_up(low_bytes, index, side)
        high = look_up(high_bytes, index, side)
        pairs += [p.permute(low, high, _selector(i, 4 + i, i + 1, 5 + i)) for i in (0, 2)]
    return pairs


def _selector(*places: int) -> int:
    """Returns the operand of `permute` that takes the bytes at `places`, lowest first."""
    return sum(place << (4 * index) for index, place in enumerate(places))
