"""The memory of an emulated GPU, which faults on a stray address or a race.

Races are found with vector clocks. Shared memory notes who last wrote and read each byte, and when. Each warp
knows, through the barriers that it has passed, up to what time it has seen each other warp and each barrier's
copies. An access is a race unless its warp has seen everything that conflicts with it, so a race shows
whichever way the warps are scheduled.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from shardax.kernels.ptx.registers import EmulationFault

IN_FLIGHT = np.iinfo(np.int32).max
_ARRAY_BITS = 40
_MOST_BARRIERS = 32


def _bytes_at(addresses: np.ndarray, size: int, alignment: int, limit: int) -> np.ndarray:
    if (addresses % alignment).any() or size % alignment:
        raise EmulationFault(f"an access is not aligned to {alignment} bytes")
    if addresses.min() < 0 or addresses.max() + size > limit:
        raise EmulationFault(f"an access leaves its {limit} bytes")
    return addresses[:, None] + np.arange(size)


class GlobalMemory:
    """A kernel's operands, which it may only read, and its results, each byte of which it may write once."""

    def __init__(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        self._arrays = [
            np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (*operands, *results)
        ]
        self._writable = [
            np.full(array.size, index >= len(operands)) for index, array in enumerate(self._arrays)
        ]
        self.addresses = [(index + 1) << _ARRAY_BITS for index in range(len(self._arrays))]

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """Returns `[addresses, size]` bytes."""
        index, places = self._located(addresses, size)
        return self._arrays[index][places]

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        """Stores `[addresses, size]` bytes."""
        index, places = self._located(addresses, data.shape[1])
        if not self._writable[index][places].all() or len(np.unique(addresses)) < len(addresses):
            raise EmulationFault("a store goes to an operand, or to a result that another store has written")
        self._arrays[index][places] = data
        self._writable[index][places] = False

    def _located(self, addresses: np.ndarray, size: int) -> tuple[int, np.ndarray]:
        index = int(addresses[0] >> _ARRAY_BITS) - 1
        if not 0 <= index < len(self._arrays):
            raise EmulationFault("an address is in no array")
        offsets = addresses - self.addresses[index]
        return index, _bytes_at(offsets, size, alignment=min(size, 16), limit=len(self._arrays[index]))


@dataclasses.dataclass
class MemoryBarrier:
    """An `mbarrier`. Its copies count as the writes of `agent`, at the time of the phase that they complete.

    Attributes:
        count: The arrivals that complete a phase, of which `pending` are still to come.
        gathered: What the warps that have arrived had seen.
        published: What a warp sees once it has waited for the last complete phase.
    """

    agent: int
    count: int
    pending: int
    gathered: np.ndarray
    published: np.ndarray
    phase: int = 0
    missing_bytes: int = 0

    def update(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        """Counts arrivals and bytes, and starts the next phase once none is missing."""
        self.pending -= arrivals
        self.missing_bytes += expected_bytes
        if self.pending < 0:
            raise EmulationFault("more threads arrive at a barrier than it counts")
        if self.pending == self.missing_bytes == 0:
            self.phase += 1
            self.pending = self.count
            self.gathered[self.agent] = self.phase
            self.published = self.gathered.copy()


class SharedMemory:
    """One block's shared memory. `warps` are always those of the lanes that make an access."""

    def __init__(self, size: int, warps: int) -> None:
        self.data = np.full(size, 0xFF, np.uint8)
        self.seen = np.eye(warps, warps + _MOST_BARRIERS, dtype=np.int32)
        self.barriers: dict[int, MemoryBarrier] = {}
        self._seen_by_engine = np.zeros_like(self.seen)
        self._writer = np.zeros(size, np.int32)
        self._written = np.zeros(size, np.int32)
        self._read = np.zeros((size, warps), np.int32)

    def places(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """Returns the `[addresses, size]` bytes of an access."""
        return _bytes_at(addresses, size, min(size, 16), len(self.data))

    def read(self, warps: np.ndarray, places: np.ndarray, time: int | None = None) -> np.ndarray:
        """Returns the bytes at `places`. With the time `IN_FLIGHT` the read lasts until `finish_read`."""
        if (self._written[places] > self.seen[warps[:, None], self._writer[places]]).any():
            raise EmulationFault("shared memory is read before its write is known to be done")
        self._read[places, warps[:, None]] = time or self._now(warps)
        return self.data[places]

    def write(self, warps: np.ndarray, places: np.ndarray, data: np.ndarray, time: int | None = None) -> None:
        """Stores `data`. With the time `IN_FLIGHT` the write lasts until `finish_write`."""
        self._check_write(self.seen[warps], places)
        self.data[places] = data
        self._writer[places] = warps[:, None]
        self._written[places] = time or self._now(warps)

    def finish_read(self, warps: np.ndarray, places: np.ndarray) -> None:
        """Ends a read that was in flight."""
        self._read[places, warps[:, None]] = self._now(warps)

    def finish_write(self, warps: np.ndarray, places: np.ndarray) -> None:
        """Ends a write that was in flight."""
        self._written[places] = self._now(warps)

    def release(self, warps: np.ndarray) -> np.ndarray:
        """Returns all that `warps` have seen. What they do from now on comes after it."""
        seen = self.seen[warps].max(0)
        self.seen[warps, warps] += 1
        return seen

    def acquire(self, warps: np.ndarray, seen: np.ndarray) -> None:
        """Shows `warps` what others released."""
        self.seen[warps] = np.maximum(self.seen[warps], seen)

    def fence_proxy(self, warps: np.ndarray) -> None:
        """Shows the copy engine what `warps` have seen."""
        self._seen_by_engine[warps] = self.seen[warps]

    def add_barrier(self, warps: np.ndarray, address: int, count: int) -> None:
        """Initializes an `mbarrier`."""
        self.write(warps, self.places(np.array([address]), 8), np.zeros((1, 8), np.uint8))
        agent = len(self.seen) + len(self.barriers)
        nothing = np.zeros_like(self.seen[0])
        self.barriers[address] = MemoryBarrier(agent, count, count, nothing, nothing.copy())

    def barrier(self, warps: np.ndarray, address: int) -> MemoryBarrier:
        """Returns the `mbarrier` at `address`, whose initialization `warps` must have seen."""
        if address not in self.barriers:
            raise EmulationFault("a barrier is used before it is initialized")
        self.read(warps, np.full((len(warps), 1), address))
        return self.barriers[address]

    def bulk_write(self, warps: np.ndarray, address: int, data: np.ndarray, barrier_address: int) -> None:
        """Stores `data` as the copy engine does, whose copy completes at a barrier."""
        barrier = self.barrier(warps, barrier_address)
        places = self.places(np.array([address]), data.size)
        self._check_write(self._seen_by_engine[warps], places)
        self.data[places] = data
        self._writer[places] = barrier.agent
        self._written[places] = barrier.phase + 1
        barrier.update(expected_bytes=-data.size)

    def _check_write(self, seen: np.ndarray, places: np.ndarray) -> None:
        if (self._written[places] > np.take_along_axis(seen, self._writer[places], 1)).any():
            raise EmulationFault("shared memory is written before an earlier write is known to be done")
        if (self._read[places] > seen[:, None, : len(self.seen)]).any():
            raise EmulationFault("shared memory is written before an earlier read is known to be done")

    def _now(self, warps: np.ndarray) -> np.ndarray:
        return self.seen[warps, warps][:, None]
