"""The time of a compiled step, found by simulating its schedule.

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
from shardax.sizing.loop_lengths import iterations_of
from shardax.sizing.step_time import PARTS, StepTime

_CONTROL_FLOW = ("while", "conditional", "call")
# These launch no kernel.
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
    """A collective or a host copy. `part` is the one of `PARTS` that its time counts towards."""

    part: str
    seconds: float

    @property
    def link(self) -> str:
        return "host" if self.part == "host_copies" else "collectives"


def time_of(module: HloModule, devices: int, gpu: Gpu) -> StepTime:
    """Estimates the time of one run of a program that was compiled for `devices` GPUs."""
    simulator = _Simulator(module, devices, gpu)
    tally = simulator.run(module.entry, in_attention=False)
    return StepTime(
        **tally.seconds,  # type: ignore[arg-type]
        gpus=devices,
        peak_flops=gpu.teraflops * 1e12,
        flops=tally.flops,
        opaque_calls=len(simulator.opaque_calls),
        uncounted_loops=len(simulator.uncounted_loops),
    )


class _Simulator:
    """Estimates the time of a program's computations, and notes the instructions that it cannot estimate."""

    def __init__(self, module: HloModule, devices: int, gpu: Gpu) -> None:
        self.module = module
        self.devices = devices
        self.gpu = gpu
        self.opaque_calls: set[HloInstruction] = set()
        self.uncounted_loops: set[HloInstruction] = set()

    def run(self, computation: str, in_attention: bool) -> _Tally:
        """Returns the tally of a computation. No transfer is in flight when it starts or ends."""
        tally = _Tally()  # its total is the clock
        link_free_at: dict[str, float] = collections.defaultdict(float)
        in_flight: dict[HloInstruction, tuple[_Transfer, float]] = {}  # with the time at which each ends

        def wait_for(start: HloInstruction) -> None:
            transfer, end = in_flight.pop(start)
            waited = max(end - tally.total, 0)
            slowdown = 0.0
            if transfer.link == "collectives":
                overlapped = max(transfer.seconds - waited, 0)
                slowdown = prices.CONTENTION * overlapped
            tally.seconds[transfer.part] += waited + slowdown

        for instruction in self.module.computations[computation]:
            if instruction.opcode in _FREE or instruction.opcode.endswith("-update"):
                continue
            if instruction.opcode.endswith("-done"):
                if instruction.operands[0] in in_flight:
                    wait_for(instruction.operands[0])
            elif transfer := self._transfer(instruction):
                end = max(link_free_at[transfer.link], tally.total) + transfer.seconds
                link_free_at[transfer.link] = end
                in_flight[instruction] = (transfer, end)
                if _is_synchronous(instruction):
                    wait_for(instruction)
            else:
                tally.add(self._compute(instruction, in_attention or SCOPE in instruction.source))
        for start in list(in_flight):
            wait_for(start)
        return tally

    def _transfer(self, instruction: HloInstruction) -> _Transfer | None:
        """Returns the collective, or the copy to or from the host, that `instruction` is or starts."""
        if instruction.operation == "async":
            return self._transfer(self.module.root(instruction.called[0]))
        if collective := collective_of(instruction, self.devices):
            part = "traffic_between_nodes" if prices.crosses_nodes(collective) else "traffic_within_nodes"
            return _Transfer(part, prices.collective_seconds(collective, self.gpu))
        if instruction.operation not in _CONTROL_FLOW and _touches_host(instruction):
            copied = work_of(instruction, self.module).nbytes / 2  # each byte is read and written
            return _Transfer("host_copies", prices.host_seconds(copied, self.gpu))
        return None

    def _compute(self, instruction: HloInstruction, in_attention: bool) -> _Tally:
        """Returns the tally of a kernel, or of all that a loop, a conditional or a call runs."""
        if instruction.operation not in (*_CONTROL_FLOW, "async"):
            return self._kernel(instruction, in_attention)
        bodies = [self.run(name, in_attention) for name in instruction.called]
        # Attention skips a block only between documents. Elsewhere, the slower branch is for a rare case.
        choose_branch = max if in_attention else min
        body = choose_branch(bodies, key=lambda each: each.total)

        is_open_loop = instruction.opcode == "while" and instruction.trip_count is None
        if is_open_loop or instruction.opcode == "conditional":
            part = "attention" if in_attention else "other_kernels"
            body.seconds[part] += prices.BRANCH_SECONDS
        iterations = iterations_of(instruction, self.module)
        if iterations is None:
            self.uncounted_loops.add(instruction)
            return body
        tally = _Tally()
        tally.add(body, iterations)
        return tally

    def _kernel(self, instruction: HloInstruction, in_attention: bool) -> _Tally:
        work = work_of(instruction, self.module)
        if work.is_opaque:
            self.opaque_calls.add(instruction)
        if in_attention:
            part = "attention"
        elif work.products:
            part = "matmuls"
        else:
            part = "other_kernels"
        tally = _Tally(flops=sum(product.flops for product in work.products))
        tally.seconds[part] = prices.kernel_seconds(work, self.gpu)
        return tally


def _is_synchronous(transfer: HloInstruction) -> bool:
    """Returns whether the kernels wait for a transfer at once. XLA prints some of those as asynchronous."""
    return not transfer.opcode.endswith("-start") or '"is_sync":true' in transfer.attributes


def _touches_host(instruction: HloInstruction) -> bool:
    """Returns whether a result or an operand is in host memory."""
    values = (instruction, *instruction.operands)
    return any(array.on_host for value in values for array in value.arrays)
