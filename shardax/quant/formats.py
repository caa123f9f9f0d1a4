"""What the codes of a packed weight mean.

There are few forms in memory, and every scheme on disk maps onto one of them without loss: codes
with a scale and an offset per group, or codes through a small table with a scale per group.
"""

import dataclasses
import math
from typing import ClassVar

from shardax.errors import FormatError

WORD_BITS = 32
_INTEGER_WIDTHS = (2, 3, 4, 5, 6, 8)


def period(bits: int) -> int:
    """The fewest codes of this width that fill whole words."""
    return WORD_BITS // math.gcd(bits, WORD_BITS)


class Format:
    """The base of all formats. `group_size` inputs share a scale; None means all of a column's do."""

    bits: int
    group_size: int | None
    scales_are_bytes: ClassVar[bool] = False

    @property
    def has_offsets(self) -> bool:
        """Whether a group has an offset beside its scale."""
        return False

    def groups(self, inputs: int) -> int:
        """The number of scales in a column of `inputs` values. The last group may be short."""
        return 1 if self.group_size is None else -(-inputs // self.group_size)

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in _INTEGER_WIDTHS:
            raise FormatError(f"{self!r}: bits must be one of {_INTEGER_WIDTHS}, not {self.bits!r}.")
        size, step = self.group_size, period(self.bits)
        if size is not None and (type(size) is not int or size <= 0 or size % step):
            raise FormatError(
                f"{self!r}: a group must fill whole 32-bit words, so group_size must be a positive "
                f"multiple of {step}, not {size!r}."
            )


@dataclasses.dataclass(frozen=True)
class Affine(Format):
    """`w = q * scales + offsets` with unsigned `q`, and float scales and offsets: MLX's default."""

    bits: int = 4
    group_size: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size is None:
            raise FormatError(f"{self!r} needs a group size, such as 64. For one scale a column, use Int8().")

    @property
    def has_offsets(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class Integer(Format):
    """`w = (q - zero) * scales` with unsigned `q`, as in compressed-tensors, GPTQ and AWQ.

    `zero` is `2**(bits - 1)` if `symmetric`, and otherwise stands in `offsets` as uint8.
    """

    bits: int
    group_size: int | None = None
    symmetric: bool = True

    @property
    def has_offsets(self) -> bool:
        return not self.symmetric

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Integer) and dataclasses.astuple(self) == dataclasses.astuple(other)

    def __hash__(self) -> int:
        return hash((self.bits, self.group_size, self.symmetric))


@dataclasses.dataclass(frozen=True, eq=False)
class Int8(Integer):
    """Symmetric 8-bit integers with one scale for each output. It equals `Integer(8)`."""

    bits: int = dataclasses.field(default=8, init=False, repr=False)
    group_size: int | None = dataclasses.field(default=None, init=False, repr=False)
    symmetric: bool = dataclasses.field(default=True, init=False, repr=False)


@dataclasses.dataclass(frozen=True)
class MXFP4(Format):
    """`w = E2M1[q] * 2**(scales - 127)`, in groups of 32."""

    bits = 4
    group_size = 32
    scales_are_bytes = True


@dataclasses.dataclass(frozen=True)
class MXFP8(Format):
    """`w = E4M3[q] * 2**(scales - 127)`, in groups of 32."""

    bits = 8
    group_size = 32
    scales_are_bytes = True


@dataclasses.dataclass(frozen=True)
class NVFP4(Format):
    """`w = E2M1[q] * E4M3[scales]`, in groups of 16. A global scale is the array's `divisor`."""

    bits = 4
    group_size = 16
    scales_are_bytes = True


@dataclasses.dataclass(frozen=True)
class FP8(Format):
    """`w = E4M3[q] * scales`, with float scales."""

    bits = 8
    group_size: int | None = None


@dataclasses.dataclass(frozen=True)
class NF4(Format):
    """`w = table[q] * scales`, where the table holds 16 quantiles of the normal distribution."""

    bits = 4
    group_size: int = 64


NF4_TABLE = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
