"""The time of a compiled step, found by playing its schedule through.

kernels       | matmul | attention |  waits  | matmul |     Kernels run one after another. Transfers queue on
collectives        | all-gather               |             their link, and count only where the kernels
host copies   | copy |                                      wait for them or are slowed by them.
"""

import collections
import dataclasses
from typing import NamedTuple

from shardax.kernels.attention.backends import SCOPE
from shardax.sizing import prices
from shardax.sizing.collectives import collective_of
from shardax.sizing.gpus import Gpu
from shardax.sizing.hlo import HloInstruction, HloModule
from shardax.sizing.kernel_work import work_of
from shardax.sizing.loop_lengths import rounds_of
from shardax.sizing.step_time import PARTS, StepTime

_FREE = frozenset(
    {
        "parameter",
        "constant",
        "tuple",
        "get-tuple-element",
        "bitcast",
        "after-all",
        "add-dependency",
        "opt-barrier",
    }
)


@dataclasses.dataclass
class _Tally:
    """The seconds of each of `PARTS`, and the FLOPs, of a run of instructions."""

    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    flops: float = 0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def add(self, other: "_Tally", times: int = 1) -> None:
        for part, seconds in other.seconds.items():
            self.seconds[part] += times * seconds
        self.flops += times * other.flops


class _Transfer(NamedTuple):
    part: str
    seconds: float

    @property
    def link(self) -> str:
        return "host" if self.part == "host_copies" else "collectives"


def time_of(module: HloModule, devices: int, gpu: Gpu) -> StepTime:
    """Estimates one run of a program that was compiled for so many GPUs of a kind."""
    player = _Player(module, devices, gpu)
    tally = player.play(module.entry, in_attention=False)
    return StepTime(
        **tally.seconds,  # type: ignore[arg-type]
        gpus=devices,
        peak_flops=gpu.teraflops * 1e12,
        flops=tally.flops,
        opaque_calls=len(player.opaque_calls),
        uncounted_loops=len(player.uncounted_loops),
    )


class _Player:
    """Prices the computations of one program."""

    def __init__(self, module: HloModule, devices: int, gpu: Gpu) -> None:
        self.module = module
        self.devices = devices
        self.gpu = gpu
        self.opaque_calls: set[HloInstruction] = set()
        self.uncounted_loops: set[HloInstruction] = set()

    def play(self, computation: str, in_attention: bool) -> _Tally:
        """Returns the tally of a computation, at whose start and end no transfer is under way."""
        tally = _Tally()
        free_at: dict[str, float] = collections.defaultdict(float)
        under_way: dict[HloInstruction, tuple[_Transfer, float]] = {}

        def wait_for(start: HloInstruction) -> None:
            transfer, end = under_way.pop(start)
            waited = max(end - tally.total, 0)
            hidden = max(transfer.seconds - waited, 0) if transfer.link == "collectives" else 0
            tally.seconds[transfer.part] += waited + prices.CONTENTION * hidden

        for instruction in self.module.computations[computation]:
            if instruction.opcode in _FREE or instruction.opcode.endswith("-update"):
                continue
            if instruction.opcode.endswith("-done"):
                if instruction.operands[0] in under_way:
                    wait_for(instruction.operands[0])
            elif transfer := self._transfer(instruction):
                free_at[transfer.link] = max(free_at[transfer.link], tally.total) + transfer.seconds
                under_way[instruction] = transfer, free_at[transfer.link]
                if not instruction.opcode.endswith("-start") or _blocks(instruction):
                    wait_for(instruction)
            else:
                tally.add(self._compute(instruction, in_attention or SCOPE in instruction.source))
        for start in list(under_way):
            wait_for(start)
        return tally

    def _transfer(self, instruction: HloInstruction) -> _Transfer | None:
        """Returns the collective, or the copy to or from the host, that `instruction` is or starts."""
        if instruction.operation == "async":
            return self._transfer(self.module.computations[instruction.called[0]][-1])
        if collective := collective_of(instruction, self.devices):
            part = "traffic_between_nodes" if prices.crosses_nodes(collective) else "traffic_within_nodes"
            return _Transfer(part, prices.collective_seconds(collective, self.gpu))
        if instruction.operation in ("while", "conditional", "call"):
            return None
        if any(array.on_host for each in (instruction, *instruction.operands) for array in each.arrays):
            copied = work_of(instruction, self.module).nbytes / 2  # each byte is read and written
            return _Transfer("host_copies", prices.host_seconds(copied, self.gpu))
        return None

    def _compute(self, instruction: HloInstruction, in_attention: bool) -> _Tally:
        if instruction.operation not in ("while", "conditional", "call", "async"):
            return self._kernel(instruction, in_attention)
        bodies = [self.play(name, in_attention) for name in instruction.called]
        # Attention passes over a block only between documents. Any other dear branch is for a rare case.
        body = (max if in_attention else min)(bodies, key=lambda each: each.total)
        if instruction.opcode == "conditional" or (
            instruction.opcode == "while" and instruction.trips is None
        ):
            body.seconds["attention" if in_attention else "other_kernels"] += prices.BRANCH_SECONDS
        rounds = rounds_of(instruction, self.module)
        if rounds is None:
            self.uncounted_loops.add(instruction)
            return body
        tally = _Tally()
        tally.add(body, rounds)
        return tally

    def _kernel(self, instruction: HloInstruction, in_attention: bool) -> _Tally:
        work = work_of(instruction, self.module)
        if work.is_opaque:
            self.opaque_calls.add(instruction)
        part = "matmuls" if work.products else "other_kernels"
        tally = _Tally(flops=sum(product.flops for product in work.products))
        tally.seconds["attention" if in_attention else part] = prices.kernel_seconds(work, self.gpu)
        return tally


def _blocks(start: HloInstruction) -> bool:
    """Returns whether XLA runs a collective in line with the kernels, though it is written as asynchronous."""
    return '"is_sync":true' in start.attributes
