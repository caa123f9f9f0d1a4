"""What one collective of a compiled program sends, and between which devices."""

import dataclasses
import json
import math
import re

import numpy as np

from shardax.sizing.hlo import HloInstruction

# What a device sends among n, as a multiple of its operands.
_SHARES = {
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}
KINDS = tuple(_SHARES)


@dataclasses.dataclass(frozen=True)
class Collective:
    """One device's part in a collective.

    Attributes:
        nbytes: What it sends, as in a ring.
        group: The devices that take part with it. Of a permutation, the pair that lies farthest apart.
    """

    kind: str
    nbytes: int
    group: tuple[int, ...]


def collective_of(instruction: HloInstruction, devices: int) -> Collective | None:
    """Returns the collective that `instruction` is or starts, in a program for so many devices."""
    kind = instruction.operation
    if kind not in _SHARES:
        return None
    group = _group_of(instruction, devices)
    operands = instruction.operands[:1] if kind == "ragged-all-to-all" else instruction.operands
    nbytes = _SHARES[kind](len(group)) * sum(operand.nbytes for operand in operands)
    return Collective(kind, round(nbytes), tuple(group))


def _group_of(instruction: HloInstruction, devices: int) -> list[int]:
    """XLA writes groups as lists, as `[groups,size]<=[shape]T(order)`, or as axes of a mesh."""
    if pairs := instruction.attribute(r"source_target_pairs=\{(\{[\d,{}]*\})\}"):
        listed = [_integers(pair) for pair in re.findall(r"\{([\d,]+)\}", pairs)]
        return max(listed, key=lambda pair: abs(pair[0] - pair[1]))
    if first := instruction.attribute(r"replica_groups=\{\{([\d,]+)\}"):
        return _integers(first)
    if size := instruction.attribute(r"replica_groups=\[\d+,(\d+)\]"):
        return _device_order(instruction, r"replica_groups=\[[\d,]+\]<=", devices)[: int(size)].tolist()
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", instruction.attributes):
        offsets = _offsets_along(named[1], named[2])
        return _device_order(instruction, r"device_ids=\(", devices)[offsets].tolist()
    return list(range(devices))


def _device_order(instruction: HloInstruction, prefix: str, devices: int) -> np.ndarray:
    """Returns the devices in the order of the `[shape]T(order)` that follows `prefix`, if one does."""
    found = re.search(prefix + r"\[([\d,]+)\]T\(([\d,]+)\)", instruction.attributes)
    if found is None:
        return np.arange(devices)
    return np.arange(devices).reshape(_integers(found[1])).transpose(_integers(found[2])).reshape(-1)


def _offsets_along(mesh: str, axes: str) -> np.ndarray:
    """Returns the places in `mesh` of a group along `axes`. `'a':(2)4` is the 4 after the first 2 of an axis."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
    offsets = np.zeros(1, int)
    for name, before, part in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", axes):
        size = int(part or sizes[name])
        from_here = list(sizes.values())[list(sizes).index(name) :]
        stride = math.prod(from_here) // (int(before or 1) * size)
        offsets = np.add.outer(offsets, stride * np.arange(size)).reshape(-1)
    return offsets


def _integers(listed: str) -> list[int]:
    return json.loads(f"[{listed}]")
