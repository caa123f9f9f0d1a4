"""From a word to the levels of its codes, as pairs of 16-bit floats in the order of the inputs.

Every GPU kernel decodes with these. They convert no integer and shift no single code, as both are slow:
a byte permutation puts each code where the bits of a float already mean it, and one multiplication
brings that float into the normal range.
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
    """`level = (pair * boosts) * magnification + first`, for each pair that a term makes of a word.

    Attributes:
        terms: The first is exact for all but tables, whose later terms add what rounding left out.
        boosts: What brings each value of a pair into the normal range, and below 4.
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
            pairs = [half.fma(pair, boosts, -0.0 if zero is None else zero) for pair in pairs]
        if self.has_nan:  # only 1.875 overflows here, and infinity times zero is NaN
            pairs = [half.fma(half.fma(pair, 1.125 * 2.0**half.bias), 0.0, pair) for pair in pairs]
        return pairs

    def negated_zeros(self, zeros: Register) -> list[Register]:
        """For each of the four bytes of `zeros`, the addend that makes it the zero point of integer codes."""
        twice = (zeros.program.permute(zeros, 0, _selector(i, 4, i, 4)) for i in range(4))
        return [self.half.fma(pair, -self.boosts[0]) for pair in twice]


def decoder_of(levels: Sequence[float], half: Half) -> LevelDecoder:
    """Returns the decoder of 4-bit codes, 8-bit integers or E4M3."""
    codebook = codebook_of(levels)
    most = 2.0**half.bias
    if isinstance(codebook, IntegerCodes):
        spread, boosts = (_nibbles, (most, most / 16)) if len(levels) == 16 else (_bytes, (most, most))
        return LevelDecoder(half, [spread], 2.0 ** (half.mantissa_bits - 1), boosts, levels[0])
    if isinstance(codebook, E2M1Codes):
        return LevelDecoder(half, [functools.partial(_e2m1, half)], 4, (most / 8, most / 8))
    if isinstance(codebook, E4M3Codes):
        return LevelDecoder(half, [functools.partial(_e4m3, half)], 256, (most / 2**15,) * 2, has_nan=True)
    magnification = 2.0 ** math.frexp(max(map(abs, levels)))[1] / 2
    rest = np.array(levels, np.float32) / np.float32(magnification)
    terms: list[Callable[[Register], list[Register]]] = []
    while not terms or (rest.any() and len(terms) < 3):
        rounded = rest.astype(half.dtype)
        terms.append(functools.partial(_table, rounded.view(np.uint8).reshape(16, 2)))
        rest = rest - rounded.astype(np.float32)
    return LevelDecoder(half, terms, magnification)


def _bytes(word: Register) -> list[Register]:
    """A float whose bits are an integer below 256 is that many times the smallest subnormal number."""
    return [word.program.permute(word, 0, _selector(i, 4, i + 1, 4)) for i in (0, 2)]


def _nibbles(word: Register) -> list[Register]:
    """As `_bytes`. An odd code stays in the upper nibble, and the sign of an even one serves as a zero byte."""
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
    """The floats at the top of two bytes of `low` and `high`, with their exponents at the bottom of `half`'s."""
    first, second = places
    extended = low.program.permute(low, high, _selector(first, _SIGN + first, second, _SIGN + second))
    fields = 0x8000 | ((1 << (exponent_bits + mantissa_bits)) - 1) << (half.mantissa_bits - mantissa_bits)
    return (extended << (exponent_bits + half.mantissa_bits - 7)) & (fields * 0x10001)


def _table(entries: np.ndarray, word: Register) -> list[Register]:
    """`entries` are bytes `[16, 2]`. A permutation looks up one byte of four codes among eight entries."""
    p = word.program
    planes = np.ascontiguousarray(entries.T).view(np.uint32).tolist()

    def shifted(value: Register, places: int) -> Register:
        return p.value(
            "mul.hi.u32", value, p.held(1 << (32 - places))
        )  # the pipe that shifts is the busy one

    within = word & 0x77777777
    which = p.value("lop3.b32", shifted(word, 1), 0x44444444, p.held(0x32103210), 0xEA)  # a & b | c
    pairs = []
    for index, side in ((within, which), (shifted(within, 16), shifted(which, 16))):
        low, high = (
            p.permute(p.permute(p.held(a), b, index), p.permute(p.held(c), d, index), side)
            for a, b, c, d in planes
        )
        pairs += [p.permute(low, high, _selector(i, 4 + i, i + 1, 5 + i)) for i in (0, 2)]
    return pairs


def _selector(*places: int) -> int:
    return sum(place << (4 * index) for index, place in enumerate(places))
