"""Pairs of 16-bit floats in 32-bit registers, which is what tensor cores multiply."""

import dataclasses

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from shardax.kernels.ptx.builder import Register

# Selectors for `permute`, which pair the same half of two registers.
LOWER_HALVES = 0x5410
UPPER_HALVES = 0x7632


@dataclasses.dataclass(frozen=True)
class Half:
    """The instructions for pairs of bfloat16 or of float16. A Python number as an operand fills both halves."""

    name: str
    dtype: DTypeLike
    mantissa_bits: int
    bias: int

    def bits(self, low: float, high: float | None = None) -> int:
        """Returns the 32 bits of a pair of these two numbers, or of `low` twice."""
        return int(np.array([low, low if high is None else high], self.dtype).view(np.uint32)[0])

    def fma(self, pair: Register, factor: Register | float, addend: Register | float = -0.0) -> Register:
        """Returns `pair * factor + addend`, rounded once. Subnormal numbers keep their value."""
        p = pair.program
        if not isinstance(factor, Register):
            factor = p.copy(self.bits(factor))
        if not isinstance(addend, Register):
            addend = p.copy(self.bits(addend))
        return p.value(f"fma.rn.{self.name}x2", pair, factor, addend)

    def mma(self, sums: list[Register], left: list[Register], right: list[Register]) -> None:
        """Adds a warp's `[16, 16]` times `[16, 8]` to its float32 `sums`."""
        opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{self.name}.{self.name}.f32"
        sums[0].program.emit(opcode, sums, left, right, sums)

    def pack(self, low: Register, high: Register) -> Register:
        """Rounds two float32 values into a pair."""
        return low.program.value(f"cvt.rn.{self.name}x2.f32", high, low)

    def each_twice(self, pair: Register) -> list[Register]:
        """Returns a pair of the first value, and one of the second."""
        p = pair.program
        return [p.copy([half, half]) for half in p.values(2, "mov.b32", pair, kind="b16")]

    def unpack(self, pair: Register) -> list[Register]:
        """Returns the two values as float32."""
        if self is BF16:
            return [pair << 16, pair & 0xFFFF0000]
        p = pair.program
        return [p.value("cvt.f32.f16", half) for half in p.values(2, "mov.b32", pair, kind="b16")]


BF16 = Half("bf16", ml_dtypes.bfloat16, 7, 127)
F16 = Half("f16", np.float16, 10, 15)


def half_for(dtype: DTypeLike) -> Half:
    """Returns what values of `dtype` are multiplied in. A float32 is a sum of `bfloat16_terms`."""
    return F16 if dtype == np.float16 else BF16


def bfloat16_terms(low: Register, high: Register) -> list[Register]:
    """Returns three bfloat16 pairs, largest first, whose sum is exactly these two float32 values."""
    p = low.program
    terms = []
    for _ in range(2):
        terms.append(p.permute(low, high, UPPER_HALVES))
        low = p.value("sub.rn.f32", low, low & 0xFFFF0000)
        high = p.value("sub.rn.f32", high, high & 0xFFFF0000)
    return [*terms, p.permute(low, high, UPPER_HALVES)]
