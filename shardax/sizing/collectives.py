"""What one collective of a compiled program sends, and between which devices."""

import dataclasses
import json
import math
import re

import numpy as np

from shardax.sizing.hlo import HloInstruction

# The bytes that one of n devices sends, as a multiple of the bytes of its operands.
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
        kind: One of `KINDS`.
        nbytes: The bytes that the device sends if the collective runs as a ring.
        group: The devices that take part. For a permutation, this is the pair that lies farthest apart.
    """

    kind: str
    nbytes: int
    group: tuple[int, ...]


def collective_of(instruction: HloInstruction, devices: int) -> Collective | None:
    """Returns the collective that `instruction` is or starts, or None. `devices` counts the program's devices."""
    kind = instruction.operation
    if kind not in _SHARES:
        return None
    group = _group_of(instruction, devices)
    operands = instruction.operands
    if kind == "ragged-all-to-all":  # the other operands are the output buffer, offsets and sizes
        operands = operands[:1]
    nbytes = _SHARES[kind](len(group)) * sum(operand.nbytes for operand in operands)
    return Collective(kind, round(nbytes), tuple(group))


def _group_of(instruction: HloInstruction, devices: int) -> list[int]:
    """Returns the first group of a collective, from any of the forms in which XLA prints groups.

    These are pairs, lists, `[groups,size]<=[shape]T(order)`, and axes of a mesh.
    """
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
    ids = np.arange(devices)
    found = re.search(prefix + r"\[([\d,]+)\]T\(([\d,]+)\)", instruction.attributes)
    if found is None:
        return ids
    shape = _integers(found[1])
    order = _integers(found[2])
    return ids.reshape(shape).transpose(order).reshape(-1)


def _offsets_along(mesh: str, axes: str) -> np.ndarray:
    """Returns the flat positions in `mesh` of the first group along `axes`.

    XLA prints a mesh as `'a'=8,'b'=2`. An axis is `'a'`, or `'a':(2)4` for the sub-axis of size 4 that follows a
    major one of size 2.
    """
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
    names = list(sizes)
    offsets = np.zeros(1, int)
    for name, major_size, sub_size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", axes):
        size = int(sub_size or sizes[name])
        span = math.prod(sizes[inner] for inner in names[names.index(name) :])
        stride = span // (int(major_size or 1) * size)
        offsets = np.add.outer(offsets, stride * np.arange(size)).reshape(-1)
    return offsets


def _integers(listed: str) -> list[int]:
    return json.loads(f"[{listed}]")
