"""The bytes that a device sends in one run of a compiled program."""

import collections
import functools
import re
from dataclasses import dataclass

from shardax.sizing.collectives import KINDS, collective_of
from shardax.sizing.hlo import HloInstruction, HloModule
from shardax.sizing.loop_lengths import rounds_of

_PRODUCT = re.compile(r"gemm|__cublas|cudnn|mosaic_gpu")

Bytes = collections.Counter[tuple[str, bool]]
"""By the kind of collective, and by whether a matrix product runs meanwhile."""


@dataclass(frozen=True)
class Traffic:
    """What one device sends in a run. Of a conditional, the branch that sends least is counted.

    Attributes:
        sent: Bytes, by kind of collective.
        overlapped: Those of them that are under way while a matrix product runs.
        open_loops: The loops whose length XLA does not know. One whose length depends on data is counted once.
    """

    sent: dict[str, int]
    overlapped: dict[str, int]
    open_loops: int


def traffic_of(module: HloModule, devices: int) -> Traffic:
    """Adds up the collectives of a program that was compiled for so many devices."""

    @functools.cache
    def multiplies(instruction: HloInstruction) -> bool:
        inner = (each for name in instruction.called for each in module.computations[name])
        is_call = instruction.opcode == "custom-call" and _PRODUCT.search(instruction.attributes)
        return instruction.opcode == "dot" or bool(is_call) or any(map(multiplies, inner))

    @functools.cache
    def totals(computation: str) -> Bytes:
        total = Bytes()
        body = module.computations[computation]
        ends = {each.operands[0]: index for index, each in enumerate(body) if each.opcode.endswith("-done")}
        for index, instruction in enumerate(body):
            inner = [totals(name) for name in instruction.called]
            hidden = any(map(multiplies, body[index + 1 : ends.get(instruction, index)]))
            if collective := collective_of(instruction, devices):
                total[collective.kind, hidden] += collective.nbytes
            elif instruction.opcode == "conditional":
                total += min(inner, key=Bytes.total)
            elif inner:
                rounds = rounds_of(instruction, module)
                for (kind, was_hidden), nbytes in inner[0].items():
                    total[kind, hidden or was_hidden] += nbytes if rounds is None else rounds * nbytes
        return total

    total = totals(module.entry)
    sent = {kind: nbytes for kind in KINDS if (nbytes := total[kind, False] + total[kind, True])}
    overlapped = {kind: total[kind, True] for kind in sent}
    open_loops = sum(each.opcode == "while" and each.trips is None for each in module.instructions())
    return Traffic(sent, overlapped, open_loops)
