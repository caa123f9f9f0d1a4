"""The bytes that a device sends in one run of a compiled program."""

import collections
import functools
import itertools
import re
from dataclasses import dataclass

from shardax.sizing.collectives import KINDS, collective_of
from shardax.sizing.hlo import HloInstruction, HloModule
from shardax.sizing.loop_lengths import iterations_of

_MATMUL_CALL = re.compile(r"gemm|__cublas|cudnn|mosaic_gpu")

_SentBytes = collections.Counter[tuple[str, bool]]
"""Bytes by the kind of collective, and by whether a matmul runs while they are sent."""


@dataclass(frozen=True)
class Traffic:
    """The bytes that one device sends in one run. For a conditional, the branch that sends least is counted.

    Attributes:
        sent: The bytes of each kind of collective.
        overlapped: The part of `sent` that is in flight while a matmul runs.
        open_loops: The number of loops whose trip count XLA does not know. One whose length depends on data is
            counted as one iteration.
    """

    sent: dict[str, int]
    overlapped: dict[str, int]
    open_loops: int


def traffic_of(module: HloModule, devices: int) -> Traffic:
    """Adds up the collectives of a program that was compiled for `devices` devices."""

    @functools.cache
    def has_matmul(instruction: HloInstruction) -> bool:
        if instruction.opcode == "dot":
            return True
        if instruction.opcode == "custom-call" and _MATMUL_CALL.search(instruction.attributes):
            return True
        bodies = (module.computations[name] for name in instruction.called)
        return any(map(has_matmul, itertools.chain.from_iterable(bodies)))

    @functools.cache
    def sent_by(computation: str) -> _SentBytes:
        total = _SentBytes()
        body = module.computations[computation]
        ends = {each.operands[0]: index for index, each in enumerate(body) if each.opcode.endswith("-done")}
        for index, instruction in enumerate(body):
            meanwhile = body[index + 1 : ends.get(instruction, index)]  # empty unless it is asynchronous
            is_overlapped = any(map(has_matmul, meanwhile))
            called = [sent_by(name) for name in instruction.called]
            if collective := collective_of(instruction, devices):
                total[collective.kind, is_overlapped] += collective.nbytes
            elif instruction.opcode == "conditional":
                total += min(called, key=_SentBytes.total)
            elif called:
                iterations = iterations_of(instruction, module)
                if iterations is None:
                    iterations = 1
                for (kind, is_overlapped_inside), nbytes in called[0].items():
                    total[kind, is_overlapped or is_overlapped_inside] += iterations * nbytes
        return total

    total = sent_by(module.entry)
    sent = {}
    overlapped = {}
    for kind in KINDS:
        nbytes = total[kind, False] + total[kind, True]
        if nbytes:
            sent[kind] = nbytes
            overlapped[kind] = total[kind, True]
    open_loops = sum(each.opcode == "while" and each.trip_count is None for each in module.instructions())
    return Traffic(sent, overlapped, open_loops)
