"""A parser for the text of a compiled XLA program, which lists instructions in the order in which they run."""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

_HEADING = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z][\w-]*)\(([^)]*)\)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")
_CALLED = re.compile(r"\b(?:calls|body|to_apply|true_computation|false_computation)=%?([\w.-]+)")
_CALLERS = ("fusion", "while", "conditional", "call", "async")
_HOST_SPACE = "S(5)"


class Array(NamedTuple):
    """The type of an array, with XLA's name for its dtype."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: float
    on_host: bool


@dataclasses.dataclass(frozen=True, eq=False)
class HloInstruction:
    """One line of a program: `name = result_type opcode(operands), attributes`.

    `literal` is the text between the parentheses, which is a constant's value or a parameter's number.
    """

    name: str
    result_type: str
    opcode: str
    operands: tuple["HloInstruction", ...]
    literal: str
    attributes: str

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The types of its results."""
        return _arrays_in(self.result_type)

    @property
    def nbytes(self) -> float:
        """The bytes of its results."""
        return sum(array.nbytes for array in self.arrays)

    @property
    def operation(self) -> str:
        """Its opcode, without the suffix of an asynchronous start."""
        return self.opcode.removesuffix("-start")

    @property
    def source(self) -> str:
        """The names of the JAX functions and scopes that it comes from."""
        return self.attribute(r'op_name="([^"]*)"') or ""

    @property
    def trip_count(self) -> int | None:
        """The number of a loop's iterations, if XLA has recorded it."""
        known = self.attribute(r'known_trip_count":\{"n":"(\d+)"')
        return None if known is None else int(known)

    @functools.cached_property
    def called(self) -> list[str]:
        """The names of its body or branches."""
        if self.operation not in _CALLERS:
            return []
        branches = self.attribute(r"branch_computations=\{(.*?)\}")
        if branches:
            return re.findall(r"[\w.-]+", branches)
        return _CALLED.findall(self.attributes)

    def attribute(self, pattern: str) -> str | None:
        """Returns the first group of `pattern` in its attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


@dataclasses.dataclass(frozen=True, eq=False)
class HloModule:
    """A program: the instructions of each computation by its name, and the name of the outermost."""

    computations: dict[str, list[HloInstruction]]
    entry: str

    def instructions(self) -> list[HloInstruction]:
        """Returns the instructions of all computations."""
        return [instruction for body in self.computations.values() for instruction in body]

    def root(self, computation: str) -> HloInstruction:
        """Returns the instruction that gives the result of a computation."""
        return self.computations[computation][-1]


def parse_module(text: str) -> HloModule:
    """Parses the text that `compiled.as_text()` returns."""
    computations: dict[str, list[HloInstruction]] = {}
    body: list[HloInstruction] = []
    by_name: dict[str, HloInstruction] = {}
    entry = ""
    for line in text.split("\n"):
        if found := _INSTRUCTION.match(line):
            name, result_type, opcode, arguments = found.groups()
            operands = tuple(by_name[operand] for operand in re.findall(r"%([\w.-]+)", arguments))
            attributes = line[found.end() :]
            by_name[name] = HloInstruction(name, result_type, opcode, operands, arguments, attributes)
            body.append(by_name[name])
        elif heading := _HEADING.match(line):
            is_entry, name = heading.groups()
            body = []
            computations[name] = body
            if is_entry:
                entry = name
    assert computations.get(entry), "XLA prints its programs in a form that shardax does not know"
    return HloModule(computations, entry)


@functools.lru_cache(maxsize=1 << 12)
def _arrays_in(result_type: str) -> tuple[Array, ...]:
    arrays = []
    for dtype, bits, sizes, layout in _ARRAY.findall(result_type):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        nbytes = math.prod(shape) * int(bits or 8) / 8  # only `pred` has no width in its name
        arrays.append(Array(dtype, shape, nbytes, on_host=_HOST_SPACE in layout))
    return tuple(arrays)
