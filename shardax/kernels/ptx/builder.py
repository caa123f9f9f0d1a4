"""Writing PTX from Python. Python's loops unroll, and ptxas allocates the registers and folds the constants."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

_PREFIXES = {"pred": "%is", "b16": "%half", "b32": "%word", "b64": "%long"}


def _operator(opcode: str, kind: str = "b32") -> Callable[["Register", "Register | int"], "Register"]:
    return lambda self, other: self.program.value(opcode, self, other, kind=kind)


@dataclasses.dataclass(frozen=True, eq=False)
class Register:
    """A value in each thread. Its operators treat it as a 32-bit integer, which is signed only in comparisons."""

    program: "ThreadCode"
    name: str
    kind: str

    __add__ = __radd__ = _operator("add.s32")
    __sub__ = _operator("sub.s32")
    __mul__ = __rmul__ = _operator("mul.lo.s32")
    __lshift__ = _operator("shl.b32")
    __rshift__ = _operator("shr.u32")
    __xor__ = _operator("xor.b32")
    __or__ = _operator("or.b32")
    __lt__ = _operator("setp.lt.s32", "pred")
    __le__ = _operator("setp.le.s32", "pred")
    __gt__ = _operator("setp.gt.s32", "pred")
    __ge__ = _operator("setp.ge.s32", "pred")
    equals = _operator("setp.eq.s32", "pred")
    at_most = _operator("min.s32")

    def __and__(self, other: "Register | int") -> "Register":
        return self.program.value(f"and.{self.kind}", self, other, kind=self.kind)

    def __invert__(self) -> "Register":
        return self.program.value(f"not.{self.kind}", self, kind=self.kind)

    def __floordiv__(self, divisor: int) -> "Register":
        """Divides a value that is not negative by a shift or a multiplication, where ptxas would really divide."""
        shift = (divisor - 1).bit_length()
        if divisor == 1 << shift:
            return self >> shift
        reciprocal = -(-(1 << (31 + shift)) // divisor)  # rounded up
        return self.program.value("mul.hi.u32", self, reciprocal) >> (shift - 1)

    def __mod__(self, divisor: int) -> "Register":
        is_power_of_two = divisor & (divisor - 1) == 0
        if is_power_of_two:
            return self & (divisor - 1)
        return self - self // divisor * divisor

    def __bool__(self) -> bool:
        raise TypeError("A register has no value while the program is written. Use `ThreadCode.when`.")

    def advanced(self, count: "Register | int", size: int) -> "Register":
        """Returns this 64-bit address plus `count` times `size` bytes."""
        if isinstance(count, int):
            return self.program.value("add.s64", self, count * size, kind="b64")
        return self.program.value("mad.wide.u32", count, size, self, kind="b64")

    def assign(self, value: "Operand") -> None:
        """Overwrites the register, which is how a value passes from one turn of a loop to the next."""
        self.program.emit(f"mov.{self.kind}", self, value)


class At(NamedTuple):
    """An operand in memory."""

    address: Register
    offset: int = 0


Operand: TypeAlias = Register | At | Sequence[Register] | int | float | str
"""An operand of an instruction. A sequence is a vector, a float is a float32, and a string is written as it is."""


class ThreadCode:
    """The instructions of one thread, to which each method appends. The kernels call it `p`, for program."""

    def __init__(self) -> None:
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._held: dict[int, Register] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def text(self) -> str:
        """Returns the program as one scope, ready to be inlined."""
        declarations = [
            f".reg .{kind} {prefix}<{self._counts[kind] + 1}>;" for kind, prefix in _PREFIXES.items()
        ]
        return "\n".join(["{", *declarations, *self._prologue, *self._lines, "}"])

    def emit(self, opcode: str, *operands: Operand, when: Register | None = None) -> None:
        """Appends an instruction, for the threads in which `when` holds."""
        guard = "" if when is None else f"@{when.name} "
        self._lines.append(f"{guard}{opcode} {', '.join(map(_operand_text, operands))};")

    def value(
        self, opcode: str, *operands: Operand, kind: str = "b32", when: Register | None = None
    ) -> Register:
        """Appends an instruction, and returns the new register that holds its result."""
        result = self._register(kind)
        self.emit(opcode, result, *operands, when=when)
        return result

    def values(self, count: int, opcode: str, *operands: Operand, kind: str = "b32") -> list[Register]:
        """Appends an instruction, and returns the `count` new registers that hold its result."""
        results = [self._register(kind) for _ in range(count)]
        self.emit(opcode, results, *operands)
        return results

    def copy(self, source: Operand, kind: str = "b32") -> Register:
        """Returns a new register that holds a number, another register, or a special one such as `%tid.x`."""
        return self.value(f"mov.{kind}", source, kind=kind)

    def zeros(self, count: int) -> list[Register]:
        """Returns `count` new registers that hold zero."""
        return [self.copy(0) for _ in range(count)]

    def argument(self, index: int) -> Register:
        """Returns the address of the kernel's operand or result with this index."""
        return self.value("cvta.to.global.u64", f"${index + 2}", kind="b64")

    def held(self, constant: int) -> Register:
        """Returns a constant that stays in a register. ptxas would load one that it can see again for every use."""
        if constant not in self._held:
            register = self._register("b32")
            body = self._lines
            self._lines = self._prologue
            zero = self.copy("%tid.y")  # blocks have one axis, but ptxas does not know that
            self.emit("xor.b32", register, zero, constant)
            self._lines = body
            self._held[constant] = register
        return self._held[constant]

    def select(self, condition: Register, chosen: Operand, otherwise: Operand) -> Register:
        """Returns one of two 32-bit values."""
        return self.value("selp.b32", chosen, otherwise, condition)

    def permute(self, low: Operand, high: Operand, selector: Operand) -> Register:
        """Returns four of the eight bytes, one for each nibble of `selector`. Adding 8 gives a byte's sign instead."""
        return self.value("prmt.b32", low, high, selector)

    def load(self, space: str, at: At, words: int) -> list[Register]:
        """Loads neighbouring 32-bit words, in as few accesses as their alignment to that size allows."""
        if words > 4:
            return self.load(space, at, 4) + self.load(space, At(at.address, at.offset + 16), words - 4)
        if words == 1:
            return [self.value(f"ld.{space}.b32", at)]
        return self.values(words, f"ld.{space}.v{words}.b32", at)

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """Runs its body only in the threads in which `condition` holds."""
        end = self._label()
        self._lines.append(f"@!{condition.name} bra {end};")
        yield
        self._lines.append(f"{end}:")

    @contextlib.contextmanager
    def loop(self, first: Register | int, stop: Register | int) -> Iterator[Register]:
        """Runs its body for each index from `first` up to `stop`, and at least once."""
        index = self.copy(first)
        top = self._label()
        self._lines += [f"{top}:", '.pragma "nounroll";']
        yield index
        index.assign(index + 1)
        self.emit("bra", top, when=index < stop)

    def spin(self, opcode: str, *operands: Operand) -> None:
        """Repeats an instruction until its result is true."""
        top = self._label()
        self._lines.append(f"{top}:")
        succeeded = self.value(opcode, *operands, kind="pred")
        self._lines.append(f"@!{succeeded.name} bra {top};")

    def _register(self, kind: str) -> Register:
        self._counts[kind] += 1
        return Register(self, f"{_PREFIXES[kind]}{self._counts[kind]}", kind)

    def _label(self) -> str:
        self._counts["label"] += 1
        return f"PLACE{self._counts['label']}"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A program and its launch.

    `$0` in its text is the block's index, `$1` the address of its shared memory, and the others are the
    addresses of the operands and then the results.
    """

    name: str
    text: str
    blocks: int
    threads: int
    shared_bytes: int


def _operand_text(operand: object) -> str:
    if isinstance(operand, Register):
        return operand.name
    if isinstance(operand, At):
        return f"[{operand.address.name}+{operand.offset}]"
    if isinstance(operand, float):
        return f"0f{np.float32(operand).view(np.uint32):08X}"
    if isinstance(operand, Sequence) and not isinstance(operand, str):
        return f"{{{', '.join(map(_operand_text, operand))}}}"
    return str(operand)
