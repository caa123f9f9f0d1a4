"""The codes of a unit as float32, in the forms that vectorize best on a CPU.

A unit is the fewest words that hold whole codes. No look-up vectorizes, so every form is arithmetic. A level
may come out too large by a constant factor, by which its input is then divided.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from shardax.quant.codebooks import Codebook, E2M1Codes, E4M3Codes, IntegerCodes, codebook_of, small_float
from shardax.quant.formats import WORD_BITS, Format, period

# Units in a span, by code width: longer spans leave fewer partial sums, until LLVM stops vectorizing.
_MOST_UNITS = {2: 4, 3: 1, 4: 8, 5: 1, 6: 2, 8: 8}
# Older compilers write the choices of a short table to memory, as large as the dense weight.
_CHOICES_FUSE = jax.__version_info__ >= (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class UnitLevels:
    """Decodes the codes of any table by a look-up. The subclasses are faster ways for particular tables.

    Attributes:
        narrow: Whether the product is rounded to 16 bits.
        reuses_values: Whether `level` uses a value more than once, so that each unit must be written out by itself.
    """

    codebook: Codebook
    bits: int
    narrow: bool
    reuses_values = False

    def most_units(self, rows: int) -> int:
        """Returns the most units that one turn of the loop should take."""
        return _MOST_UNITS[self.bits]

    @property
    def first(self) -> float:
        """The constant that must still be added to every level."""
        return 0

    def magnifications(self) -> np.ndarray:
        """Returns, for each code of a unit, the factor by which `level` makes it too large."""
        return np.ones(period(self.bits))

    def level(self, words: Sequence[jax.Array], index: int) -> jax.Array:
        """Returns the float32 level of code `index` of a unit, whose `words` are given one by one."""
        return self.codebook.decode(self._code(words, index))

    def checked(self, products: jax.Array, words: Sequence[jax.Array]) -> jax.Array:
        """Returns a unit's `products`, or NaN if one of its codes stands for that."""
        return products

    def _code(self, words: Sequence[jax.Array], index: int) -> jax.Array:
        word, shift = divmod(index * self.bits, WORD_BITS)
        mask = (1 << self.bits) - 1
        if shift + self.bits == WORD_BITS:
            return words[word] >> shift
        if shift + self.bits < WORD_BITS:
            return (words[word] >> shift) & mask
        return (words[word] >> shift) | ((words[word + 1] << (WORD_BITS - shift)) & mask)


class _Integers(UnitLevels):
    """A code is masked where it lies, unless it has the sign bit: x86 converts only signed integers in one step."""

    @property
    def first(self) -> float:
        return self.codebook.levels[0]

    def magnifications(self) -> np.ndarray:
        shifts = np.arange(period(self.bits)) * self.bits % WORD_BITS
        return np.where(shifts + self.bits < WORD_BITS, 2.0**shifts, 1)

    def level(self, words: Sequence[jax.Array], index: int) -> jax.Array:
        word, shift = divmod(index * self.bits, WORD_BITS)
        if shift + self.bits < WORD_BITS:
            mask = (1 << self.bits) - 1
            return _float(words[word] & (mask << shift))
        return _float(self._code(words, index))


class _E2M1(UnitLevels):
    """Twice the level, from a table that fits in one word."""

    def magnifications(self) -> np.ndarray:
        return np.full(8, 2)

    def level(self, words: Sequence[jax.Array], index: int) -> jax.Array:
        # Both fields are cut from the word itself: by way of a shared code, it takes twice as long.
        (word,) = words
        shift = 4 * index
        place = ((word >> (shift - 2)) if shift else (word << 2)) & 0b11100
        magnitude = lax.bitcast_convert_type(_float((np.uint32(0xC8643210) >> place) & 15), jnp.uint32)
        sign = (word << (WORD_BITS - 4 - shift)) & np.uint32(1 << 31)
        return lax.bitcast_convert_type(magnitude | sign, jnp.float32)


class _E4M3(UnitLevels):
    def level(self, words: Sequence[jax.Array], index: int) -> jax.Array:
        return small_float(words[0] >> (8 * index), 4, 3)

    def checked(self, products: jax.Array, words: Sequence[jax.Array]) -> jax.Array:
        # A code whose low seven bits are all set is NaN, and only it carries into its top bit.
        carries = ((words[0] & 0x7F7F7F7F) + 0x01010101) & np.uint32(0x80808080)
        return products + jnp.where(carries, jnp.nan, 0)


class _ShortTable(UnitLevels):
    """Each bit of a code chooses half of the entries that are left.

    For a 16-bit result two entries share a word, to within 2**-15 of the largest, which halves the choices.
    """

    reuses_values = True

    def most_units(self, rows: int) -> int:
        return 1 if self.bits == 3 or rows == 1 else 2  # one is fastest, but leaves the most partial sums

    def magnifications(self) -> np.ndarray:
        return np.full(period(self.bits), self._fixed_point * 2**16 if self.narrow else 1)

    def level(self, words: Sequence[jax.Array], index: int) -> jax.Array:
        places = [divmod(index * self.bits + bit, WORD_BITS) for bit in range(self.bits)]
        if not self.narrow:
            return _choose(np.array(self.codebook.levels, np.float32), words, places)
        even, odd = np.array(self.codebook.levels).reshape(-1, 2).T * self._fixed_point
        low = np.rint(odd).astype(np.int32) & 0xFFFF
        high = np.rint(even - low / 2**16).astype(np.int32)
        pair = _choose(high << 16 | low, words, places[1:])
        # The code's lowest bit becomes a shift by 16, which moves the odd entry to the top.
        word, bit = places[0]
        moved = words[word] >> (bit - 4) if bit >= 4 else words[word] << (4 - bit)
        shift = moved & 16
        return (pair << shift.astype(jnp.int32)).astype(jnp.float32)

    @property
    def _fixed_point(self) -> float:
        return (2**15 - 1) / max(map(abs, self.codebook.levels))


def unit_levels(format: Format, dtype: DTypeLike) -> UnitLevels:
    """Returns the decoding of `format` for inputs of `dtype`."""
    codebook = codebook_of(format.levels)
    narrow = np.dtype(dtype).itemsize == 2
    if isinstance(codebook, IntegerCodes):
        return _Integers(codebook, format.bits, narrow)
    if isinstance(codebook, E2M1Codes):
        return _E2M1(codebook, format.bits, narrow)
    if isinstance(codebook, E4M3Codes):
        return _E4M3(codebook, format.bits, narrow)
    if format.bits <= 4 and np.isfinite(codebook.levels).all() and _CHOICES_FUSE:
        return _ShortTable(codebook, format.bits, narrow)
    return UnitLevels(codebook, format.bits, narrow)


def _choose(table: np.ndarray, words: Sequence[jax.Array], places: list[tuple[int, int]]) -> jax.Array:
    """Returns the entry of `table` whose index has its bits at `places`, each a word and a bit, lowest first."""
    entries = list(table)
    for word, bit in places:
        is_set = words[word] & np.uint32(1 << bit) != 0
        pairs = zip(entries[::2], entries[1::2], strict=True)
        entries = [jnp.where(is_set, one, zero) for zero, one in pairs]
    return entries[0]


def _float(code: jax.Array) -> jax.Array:
    return code.astype(jnp.int32).astype(jnp.float32)
