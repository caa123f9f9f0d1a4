"""Running a kernel's PTX in NumPy, to check it without a GPU.

It knows the instructions that these kernels use, and raises `EmulationFault` for a stray or misaligned
address, a race in shared memory, a deadlock, or registers that are used while a `wgmma` has them. It
cannot tell how fast a kernel is, nor whether ptxas compiles it correctly.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from shardax.kernels.ptx.builder import Kernel
from shardax.kernels.ptx.memories import IN_FLIGHT, GlobalMemory, SharedMemory
from shardax.kernels.ptx.parser import Instruction, Listing, elements, parse
from shardax.kernels.ptx.registers import LANES, EmulationFault, RegisterFile
from shardax.kernels.ptx.tensor_cores import AsynchronousProducts, mma

_SHARED_START = 16  # the least alignment that a launch promises
_FOR_ALL_LANES = {"bar", "mma", "wgmma", "shfl", "redux", "setmaxnreg"}


class ArraySpec(Protocol):
    """The shape and the dtype of an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def emulate(kernel: Kernel, results: Sequence[ArraySpec], *operands: np.ndarray) -> list[np.ndarray]:
    """Returns what `kernel` writes, in arrays like `results`. What it does not write is NaN."""
    listing = parse(kernel.text)
    arrays = [np.full(like.shape, np.nan, like.dtype) for like in results]
    memory = GlobalMemory(operands, arrays)
    names = listing.parameters or [f"${index + 2}" for index in range(len(memory.addresses))]
    presets = dict(zip(names, memory.addresses, strict=True))
    presets |= {"$1": _SHARED_START, "__dynamic_shmem__0": _SHARED_START}
    presets |= {"%ntid.x": kernel.threads, "%ntid.y": 1, "%ntid.z": 1, "%tid.y": 0, "%tid.z": 0}
    with np.errstate(all="ignore"):
        for index in range(kernel.blocks):
            _Block(kernel, memory).run(listing, presets | {"$0": index, "%ctaid.x": index})
    return arrays


class _Block:
    """One thread block, whose warpgroups take turns. Each runs until it has to wait."""

    def __init__(self, kernel: Kernel, memory: GlobalMemory) -> None:
        self.threads = kernel.threads
        self.memory = memory
        self.shared = SharedMemory(_SHARED_START + kernel.shared_bytes, kernel.threads // 32)
        self.barrier_arrivals: dict[int, list[np.ndarray]] = {}
        self.arrivals = 0

    def run(self, listing: Listing, presets: dict[str, int]) -> None:
        running = [_Warpgroup(self, first, presets).run(listing) for first in range(0, self.threads, LANES)]
        while running:
            before = self.arrivals, len(running)
            running = [warpgroup for warpgroup in running if next(warpgroup, False)]
            if before == (self.arrivals, len(running)):
                raise EmulationFault("every warp waits for another")


class _Warpgroup:
    """128 lanes that run together. Lanes that branch ahead are parked until the others get there."""

    def __init__(self, block: _Block, first: int, presets: dict[str, int]) -> None:
        self.block = block
        self.shared = block.shared
        self.threads = first + np.arange(LANES)
        self.registers = RegisterFile({**presets, "%tid.x": self.threads})
        self.products = AsynchronousProducts(self.registers, self.shared, self.threads[::32] // 32)
        self.copies: list[list[tuple[np.ndarray, np.ndarray]]] = [[]]
        self.on = np.ones(LANES, bool)

    def run(self, listing: Listing) -> Iterator[bool]:
        """Runs the program, and yields whenever it has to wait."""
        end = len(listing.instructions)
        parked = {0: self.on}  # the lanes that stand at each instruction
        while (place := min(parked)) < end:
            active = parked.pop(place)
            instruction = listing.instructions[place]
            self.on = active
            if instruction.guard:
                self.on = active & self.registers.read(instruction.guard, "pred")
            onward = {place + 1: active}
            if instruction.name in ("bra", "exit", "ret"):
                target = listing.labels[instruction.operands[0]] if instruction.operands else end
                if target != place + 1:
                    onward = {place + 1: active & ~self.on, target: self.on}
                    onward = {next_place: lanes for next_place, lanes in onward.items() if lanes.any()}
            elif count := np.count_nonzero(self.on):
                self.registers.on = None if count == LANES else self.on
                try:
                    yield from self._execute(instruction)
                except EmulationFault as fault:
                    raise EmulationFault(f"{fault}, at `{instruction.text[:200]}`") from None
            for next_place, lanes in onward.items():
                if next_place in parked:
                    lanes = lanes | parked[next_place]
                parked[next_place] = lanes

    def _execute(self, instruction: Instruction) -> Iterator[bool]:
        if instruction.name in _FOR_ALL_LANES and self.registers.on is not None:
            raise EmulationFault("some lanes have branched away from an instruction that needs all")
        match instruction.name:
            case "bar":
                yield from self._synchronize(*instruction.operands)
            case "mbarrier":
                yield from self._use_barrier(instruction.modifiers, *instruction.operands)
            case "ld":
                self._load(instruction.modifiers, *instruction.operands)
            case "st":
                self._store(instruction.modifiers, *instruction.operands)
            case "cp":
                self._copy(instruction.modifiers[1], *instruction.operands)
            case "mma":
                mma(self.registers, instruction)
            case "wgmma":
                self.products.run(instruction)
            case "fence" if "proxy" in instruction.modifiers:
                self.shared.fence_proxy(self._warps)
            case "fence" | "setmaxnreg":
                pass
            case _:
                self.registers.compute(instruction)

    @property
    def _warps(self) -> np.ndarray:
        return self.threads[self.on] // 32

    def _addresses(self, operand: str, bits: int) -> np.ndarray:
        return self.registers.address(operand, bits)[self.on]

    def _shared_address(self, operand: str) -> int:
        return int(self._addresses(operand, 32)[0])

    def _shared_places(self, operand: str, size: int) -> np.ndarray:
        return self.shared.places(self._addresses(operand, 32), size)

    def _number(self, operand: str) -> int:
        return int(self.registers.read(operand, "u32")[self.on][0])

    def _synchronize(self, barrier: str, threads: str | None = None) -> Iterator[bool]:
        """Runs `bar.sync`, which waits for `threads` threads, or for the whole block."""
        name = self._number(barrier)
        needed = (self._number(threads) if threads else self.block.threads) // LANES
        arrived = self.block.barrier_arrivals.setdefault(name, [])
        arrived.append(self.shared.release(self._warps[::32]))
        self.block.arrivals += 1
        if len(arrived) == needed:
            del self.block.barrier_arrivals[name]
        while len(arrived) < needed:
            yield True
        self.shared.acquire(self._warps[::32], np.max(arrived, 0))

    def _use_barrier(self, modifiers: tuple[str, ...], *operands: str) -> Iterator[bool]:
        """Runs an `mbarrier` instruction, which initializes, arrives or waits."""
        warps = np.unique(self._warps)
        if modifiers[0] == "init":
            self.shared.add_barrier(warps, self._shared_address(operands[0]), self._number(operands[1]))
            return
        barrier = self.shared.barrier(warps, self._shared_address(operands[1]))
        if modifiers[0] == "arrive":
            barrier.gathered = np.maximum(barrier.gathered, self.shared.release(warps))
            expected_bytes = self._number(operands[2]) if "expect_tx" in modifiers else 0
            barrier.update(len(self._warps), expected_bytes)
            self.block.arrivals += 1
            return
        while barrier.phase % 2 == self._number(operands[2]):
            yield True
        self.shared.acquire(warps, barrier.published)
        self.registers.write(operands[0], np.ones(LANES, bool), "pred")

    def _load(self, modifiers: tuple[str, ...], target: str, source: str) -> None:
        names = elements(target)
        size = int(modifiers[-1][1:]) // 8
        if modifiers[0].startswith("param"):
            self.registers.write(target, self.registers.address(source, 64), "b64")
            return
        if modifiers[0].startswith("shared"):
            data = self.shared.read(self._warps, self._shared_places(source, size * len(names)))
        else:
            data = self.block.memory.read(self._addresses(source, 64), size * len(names))
        values = np.zeros((len(names), LANES), f"u{size}")
        values.T[self.on] = data.view(values.dtype)
        for name, lanes in zip(names, values, strict=True):
            self.registers.write(name, lanes, f"b{8 * size}")

    def _store(self, modifiers: tuple[str, ...], target: str, source: str) -> None:
        values = [self.registers.read(name, f"b{modifiers[-1][1:]}")[self.on] for name in elements(source)]
        data = np.stack(values, 1).view(np.uint8)
        if modifiers[0].startswith("shared"):
            self.shared.write(self._warps, self._shared_places(target, data.shape[1]), data)
        else:
            self.block.memory.write(self._addresses(target, 64), data)

    def _copy(self, kind: str, *operands: str) -> None:
        if kind == "commit_group":
            self.copies.append([])
        elif kind == "wait_group":
            while len(self.copies) - 1 > int(operands[0]):
                for warps, places in self.copies.pop(0):
                    self.shared.finish_write(warps, places)
        elif kind == "bulk":
            self._bulk_copy(*operands)
        else:
            self._start_copy(*operands)

    def _bulk_copy(self, target: str, source: str, size: str, barrier: str) -> None:
        (source_address,) = self._addresses(source, 64)  # only one lane may start it
        data = self.block.memory.read(np.array([source_address]), self._number(size))
        self.shared.bulk_write(self._warps, self._shared_address(target), data, self._shared_address(barrier))

    def _start_copy(self, target: str, source: str, size: str, writes_zeros: str = "0") -> None:
        """Runs `cp.async`, whose write stays in flight until its group is waited for."""
        places = self._shared_places(target, int(size))
        data = np.zeros(places.shape, np.uint8)
        reads = ~self.registers.read(writes_zeros, "pred")[self.on]
        if reads.any():
            data[reads] = self.block.memory.read(self._addresses(source, 64)[reads], int(size))
        self.shared.write(self._warps, places, data, IN_FLIGHT)
        self.copies[-1].append((self._warps, places))
