"""One step's weights in shared memory, and the way from there to the operands of a tensor core.

The kernels compute y.T = w.T @ x.T, so that a weight is the operand that comes from registers.

    a warp has 32 columns           lane = 4 * g + t has columns 4g to 4g + 3
    a slab is 4 rows of words       lane t has row t, so one 16-byte load gives it 4 words
    two columns, four codes each    its share of a [16 columns, 16 inputs] operand

No value passes between threads, and the stored layout needs no repacking: a tensor core does not mind
the order of the inputs, as long as `x` has the same.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from shardax.kernels.mosaic.decoders import decoder_of
from shardax.kernels.mosaic.halves import BF16, Half, half_for
from shardax.kernels.problems import Tiles
from shardax.kernels.ptx.builder import At, Register
from shardax.quant.codebooks import E4M3Codes, E8M0Codes, codebook_of
from shardax.quant.formats import WORD_BITS, Format
from shardax.quant.local_weight import LocalWeight

_ROW_PADDING = 32  # bytes, so that the four rows of a slab lie in different banks
_SHRINKING = 2.0**-32  # leaves a boosted scale room up to 2**26, and the sums room down to 2**-94

# The index of each part of a weight.
WORDS = 0
SCALES = 1
OFFSETS = 2

Fragments = list[list[list[Register]]]
"""A thread's share of a slab as operands of a tensor core, `[16 inputs][16 columns][4]`."""


@dataclasses.dataclass(frozen=True)
class StagedPart:
    """`rows` rows of the words, scales or offsets, from byte `offset` of a stage, one for every `span` inputs."""

    offset: int
    rows: int
    span: int
    pitch: int
    dtype: np.dtype

    @property
    def end(self) -> int:
        """The byte after the last row."""
        return self.offset + self.rows * self.pitch


def staged_parts(weight: LocalWeight, tiles: Tiles, start: int) -> list[StagedPart]:
    """Returns where a step's words, scales and offsets lie in a stage, from byte `start`."""
    per_group = tiles.inputs if weight.groups == 1 else math.gcd(weight.group_size, tiles.inputs)
    parts = []
    spans = (WORD_BITS // weight.format.bits, per_group, per_group)
    for part, span in zip(weight.parts, spans, strict=False):
        pitch = tiles.outputs * part.dtype.itemsize + _ROW_PADDING
        parts.append(StagedPart(start, tiles.inputs // span, span, pitch, np.dtype(part.dtype)))
        start = parts[-1].end
    return parts


def reads_scale_bytes(format: Format) -> bool:
    """Returns whether the format's scales are bytes that the kernels decode themselves."""
    if format.scale_levels is None:
        return False
    return isinstance(codebook_of(format.scale_levels), E4M3Codes | E8M0Codes)


class StageReader:
    """One thread's reads of a stage. Its four columns start at `column`, and its warp's inputs at `first`."""

    def __init__(
        self, weight: LocalWeight, parts: list[StagedPart], half: Half, column: Register, first: Register
    ) -> None:
        self.format = weight.format
        self.parts = parts
        self.half = half
        self.p = column.program
        self.decoder = decoder_of(weight.format.levels, half)
        self.slab = 4 * parts[WORDS].span
        self.span = parts[SCALES].span
        self.own_input = self.p.copy("%tid.x") % 4 * parts[WORDS].span

        def places(input: Register) -> list[Register]:
            return [input // part.span * part.pitch + column * part.dtype.itemsize for part in parts]

        self._own = places(first + self.own_input)
        self._first = places(first)
        if self.span >= self.slab:  # all lanes of a slab are in one group
            self._own[1:] = self._first[1:]
        self.has_zeros = self.format.has_offsets and self.format.offsets_are_zeros
        self.adds_offsets = self.format.has_offsets and not self.has_zeros
        self._boosts_scales = self._can_boost_scales()

    def turn_to(self, stage: Register) -> None:
        """Reads the stage at this address from now on."""
        self._stage = stage
        self._zeros = functools.cache(self._read_zeros)
        self._coefficients = functools.cache(self._read_coefficients)

    def levels(self, input: int, terms: int = 1) -> list[list[list[Register]]]:
        """Returns the pairs of `LevelDecoder.levels` in the slab at `input`, as `[term][column][pair]`."""
        words = self._load(WORDS, input, self._own)
        zeros = self._zeros(input - input % self.span)
        levels = []
        for term in range(min(terms, len(self.decoder.terms))):
            levels.append(
                [self.decoder.levels(word, term, zero) for word, zero in zip(words, zeros, strict=True)]
            )
        return levels

    def weights(self, input: int) -> list[list[Register]]:
        """Returns the bfloat16 pairs of weights over `weight_unit` in the slab at `input`, as `[column][pair]`."""
        assert self.half is BF16
        if self._boosts_scales:
            columns = list(map(self.decoder.terms[0], self._load(WORDS, input, self._own)))
        else:
            (columns,) = self.levels(input)
        coefficients = self._coefficients(input - input % self.span)
        weights = []
        for pairs, factor_and_addend in zip(columns, coefficients, strict=True):
            weights.append([BF16.fma(pair, *factor_and_addend) for pair in pairs])
        return weights

    @property
    def weight_unit(self) -> float:
        """The factor that sums of `weights` must still be scaled by. A scale of unlimited range is used as stored."""
        return 1 / _SHRINKING if self._boosts_scales else float(self.decoder.magnification)

    def singles(self, part: int, input: int) -> list[Register]:
        """Returns the four columns' `SCALES` or `OFFSETS` at `input`, as float32."""
        return self._as_singles(*self._floats(part, input, self._first))

    def _can_boost_scales(self) -> bool:
        """Returns whether a scale can take over the decoder's boost, so that a pair needs only one multiplication."""
        if self.has_zeros or self.decoder.has_nan:
            return False
        first = self.decoder.first
        if first and (self.adds_offsets or math.log2(-first) % 1):  # the addend would be rounded
            return False
        # That takes half of bfloat16's range, so the scales and offsets must have a small one.
        are_small = [part.dtype == np.float16 for part in self.parts[1:]]
        if self.parts[SCALES].dtype == np.uint8:
            are_small[0] = isinstance(codebook_of(self.format.scale_levels or ()), E4M3Codes)
        return all(are_small)

    def _read_zeros(self, input: int) -> Sequence[Register | None]:
        if not self.has_zeros:
            return [None] * 4
        (zeros,) = self._load(OFFSETS, input, self._own)
        return self.decoder.negated_zeros(zeros)

    def _read_coefficients(self, input: int) -> list[tuple[Register, ...]]:
        """Returns, for each column, the factor of a pair and its addend if it has one."""
        decoder = self.decoder
        shrinking = 1 / self.weight_unit
        boosts = decoder.boosts if self._boosts_scales else (1, 1)
        factors = [boost * decoder.magnification * shrinking for boost in boosts]
        scales = self._scaled_pairs(SCALES, input, factors)
        if self.adds_offsets:
            addends = self._scaled_pairs(OFFSETS, input, [shrinking] * 2)
        elif self._boosts_scales and decoder.first:
            addends = self._scaled_pairs(SCALES, input, [decoder.first * shrinking] * 2)
        else:
            return [(scale,) for scale in scales]
        return list(zip(scales, addends, strict=True))

    def _scaled_pairs(self, part: int, input: int, factors: list[float]) -> list[Register]:
        """Returns, for each column, a bfloat16 pair of its scale or offset times each of the two `factors`."""
        pairs, half, unit = self._floats(part, input, self._own)
        first, second = (factor * unit for factor in factors)
        if half is not BF16:
            singles = self._as_singles(pairs, half, 1)
            pairs = [BF16.pack(*singles[:2]), BF16.pack(*singles[2:])]
        if first != second:
            both = self.p.copy(BF16.bits(first, second))
            return [BF16.fma(twice, both) for pair in pairs for twice in BF16.each_twice(pair)]
        if first != 1:
            pairs = [BF16.fma(pair, first) for pair in pairs]
        return [twice for pair in pairs for twice in BF16.each_twice(pair)]

    def _floats(
        self, part: int, input: int, places: list[Register]
    ) -> tuple[list[Register], Half | None, float]:
        """Loads the four columns' scales or offsets.

        Returns:
            Two pairs and their `Half`, or four float32 values and None, and then the factor by which they must
            still be scaled.
        """
        values = self._load(part, input, places)
        dtype = self.parts[part].dtype
        if dtype == np.float32:
            return values, None, 1
        if dtype != np.uint8:
            return values, half_for(dtype), 1
        assert self.format.scale_levels is not None
        if isinstance(codebook_of(self.format.scale_levels), E4M3Codes):
            decoder = decoder_of(self.format.scale_levels, self.half)
            return decoder.levels(values[0]), self.half, decoder.magnification
        powers = [self.p.permute(values[0], 0, two) << BF16.mantissa_bits for two in (0x4140, 0x4342)]
        return [BF16.fma(pair, 0.0, pair) for pair in powers], BF16, 1  # the last power, infinity, means NaN

    def _as_singles(self, values: list[Register], half: Half | None, factor: float) -> list[Register]:
        singles = values
        if half is not None:
            singles = [single for pair in values for single in half.unpack(pair)]
        if factor == 1:
            return singles
        return [self.p.value("mul.rn.f32", single, float(factor)) for single in singles]

    def _load(self, index: int, input: int, places: list[Register]) -> list[Register]:
        part = self.parts[index]
        at = At(self._stage + places[index], part.offset + input // part.span * part.pitch)
        return self.p.load("shared", at, part.dtype.itemsize)


def fragments(pairs: list[list[Register]]) -> Fragments:
    """Rearranges `[column][pair]` into operands. Operand `m` of 16 inputs has the columns `2m` and `2m + 1`."""
    slab = []
    for first in range(0, len(pairs[0]), 2):
        operands = []
        for even, odd in (pairs[:2], pairs[2:]):
            operands.append([even[first], odd[first], even[first + 1], odd[first + 1]])
        slab.append(operands)
    return slab
