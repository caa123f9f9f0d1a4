"""Reading the text of a compiled XLA program, whose instructions stand in the order in which they run."""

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
    """One line of a program. `literal` is a constant's value or a parameter's number. `attributes` follows it."""

    name: str
    result_type: str
    opcode: str
    operands: tuple["HloInstruction", ...]
    literal: str
    attributes: str

    @property
    def arrays(self) -> tuple[Array, ...]:
        """Its results."""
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
    def trips(self) -> int | None:
        """The rounds of a loop, if XLA knows them."""
        known = self.attribute(r'known_trip_count":\{"n":"(\d+)"')
        return None if known is None else int(known)

    @functools.cached_property
    def called(self) -> list[str]:
        """The names of its body or branches."""
        if self.operation not in _CALLERS:
            return []
        branches = self.attribute(r"branch_computations=\{(.*?)\}")
        return re.findall(r"[\w.-]+", branches) if branches else _CALLED.findall(self.attributes)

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
        """Returns those of all computations."""
        return [instruction for body in self.computations.values() for instruction in body]


def parse_module(text: str) -> HloModule:
    """Reads what `compiled.as_text()` gives."""
    computations: dict[str, list[HloInstruction]] = {}
    body: list[HloInstruction] = []
    by_name: dict[str, HloInstruction] = {}
    entry = ""
    for line in text.split("\n"):
        if found := _INSTRUCTION.match(line):
            names = re.findall(r"%([\w.-]+)", found[4])
            operands = tuple(by_name[name] for name in names)
            by_name[found[1]] = HloInstruction(
                found[1], found[2], found[3], operands, found[4], line[found.end() :]
            )
            body.append(by_name[found[1]])
        elif heading := _HEADING.match(line):
            body = computations[heading[2]] = []
            if heading[1]:
                entry = heading[2]
    assert computations.get(entry), "XLA prints its programs in a form that shardax does not know"
    return HloModule(computations, entry)


@functools.lru_cache(maxsize=1 << 12)
def _arrays_in(result_type: str) -> tuple[Array, ...]:
    arrays = []
    for dtype, bits, sizes, layout in _ARRAY.findall(result_type):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        arrays.append(Array(dtype, shape, math.prod(shape) * int(bits or 8) / 8, _HOST_SPACE in layout))
    return tuple(arrays)
