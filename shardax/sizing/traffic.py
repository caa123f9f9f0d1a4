"""The bytes that a device sends in one run of a compiled program, read from its scheduled HLO."""

import collections
import functools
import math
import re
from dataclasses import dataclass

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:calls|body|to_apply|true_computation|false_computation)=%?([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
_TRIPS = re.compile(r'known_trip_count":\{"n":"(\d+)"')
_PRODUCT = re.compile(r"gemm|__cublas|__cudnn|mosaic_gpu")

# What a device sends in a ring of n, as a multiple of its result.
_SHARES = {
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}


@dataclass(frozen=True)
class Traffic:
    """What one device sends in a run. Of a conditional, the branch that sends least is counted.

    Attributes:
        sent: Bytes, by kind of collective.
        overlapped: Those of them that are under way while a matrix product runs.
        open_loops: The loops whose length is not known. Each is counted once.
    """

    sent: dict[str, int]
    overlapped: dict[str, int]
    open_loops: int


@dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    opcode: str
    rest: str

    @functools.cached_property
    def called(self) -> list[str]:
        listed = _BRANCHES.search(self.rest)
        return re.findall(r"[\w.-]+", listed[1]) if listed else _CALLED.findall(self.rest)


def traffic_of(hlo: str, devices: int) -> Traffic:
    """Of the text of a program that was compiled for so many devices."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: [_Instruction(*parts) for parts in _INSTRUCTION.findall(body)] for _, name, body in found}
    entries = [name for is_entry, name, _ in found if is_entry and bodies[name]]
    assert len(entries) == 1, "XLA prints its programs in a form that shardax does not know"

    @functools.cache
    def multiplies(instruction: _Instruction) -> bool:
        inner = (each for name in instruction.called for each in bodies[name])
        is_call = instruction.opcode == "custom-call" and _PRODUCT.search(instruction.rest)
        return instruction.opcode == "dot" or bool(is_call) or any(map(multiplies, inner))

    @functools.cache
    def totals(computation: str) -> collections.Counter[tuple[str, bool]]:
        total = collections.Counter[tuple[str, bool]]()
        body = bodies[computation]
        for index, instruction in enumerate(body):
            inner, opcode = list(map(totals, instruction.called)), instruction.opcode
            hidden, end = False, index
            if opcode.endswith("-start"):
                end = _end_of(body, index)
                hidden = any(map(multiplies, body[index + 1 : end]))
            if (kind := opcode.removesuffix("-start")) in _SHARES:
                share = _SHARES[kind](_group_size(instruction.rest, devices))
                total[kind, hidden] += round(share * _nbytes(body[end].shape))
            elif opcode == "conditional":
                total += inner[min(range(len(inner)), key=lambda branch: inner[branch].total())]
            elif not opcode.endswith(("-done", "-update")):
                trips = int(known[1]) if (known := _TRIPS.search(instruction.rest)) else 1
                for (kind, was_hidden), nbytes in (pair for each in inner for pair in each.items()):
                    total[kind, hidden or was_hidden] += trips * nbytes
        return total

    total = totals(entries[0])
    sent = {kind: nbytes for kind in _SHARES if (nbytes := total[kind, False] + total[kind, True])}
    loops = [each for body in bodies.values() for each in body if each.opcode == "while"]
    return Traffic(
        sent, {kind: total[kind, True] for kind in sent}, sum(not _TRIPS.search(loop.rest) for loop in loops)
    )


def _end_of(body: list[_Instruction], start: int) -> int:
    """The index of the instruction that waits for the asynchronous one at `start`."""
    operand = re.compile(rf"%?{re.escape(body[start].name)}\)")
    ends = (
        i for i in range(start, len(body)) if body[i].opcode.endswith("-done") and operand.match(body[i].rest)
    )
    return next(ends, start)


def _nbytes(shape: str) -> float:
    return sum(
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) / 8
        for _, bits, sizes in _ARRAY.findall(shape)
    )


def _group_size(attributes: str, devices: int) -> int:
    """XLA writes a collective's groups as lists, as `[groups,size]<=[...]`, or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(shaped[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", named[1]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return devices
