"""The CRC-32 of bytes that are read in any order and on any threads, checked once all have been."""

import bisect
import itertools
import threading
from collections.abc import Iterator

import numpy as np
from zlib_ng import zlib_ng

from shardax.io.files.file import Ranges

_MAX_GAPS = 64  # a read with more gaps than this takes some columns of each row, and so not all of the bytes
_LOCK = threading.Lock()  # one for all, as a checkpoint can be copied and a lock cannot


class RunningCrc:
    """Hashes each of `size` bytes once, as it is first read."""

    __slots__ = ("_claimed", "_hashed", "_missing", "_size", "_value")

    def __init__(self, size: int) -> None:
        self._size = size
        self._missing = size
        self._claimed: list[tuple[int, int]] = []  # the disjoint runs that some thread hashes, in order
        self._hashed: dict[int, tuple[int, int]] = {}  # the CRC and the length of the run from each offset
        self._value: int | None = None

    def add(self, ranges: Ranges) -> int | None:
        """Notes what has been read. Returns the CRC of all bytes if they have been, and else None."""
        gaps = sum(at + len(data) != following for (at, data), (following, _) in itertools.pairwise(ranges))
        if self._value is not None or gaps >= _MAX_GAPS:
            return self._value
        for offset, data in ranges:
            with _LOCK:
                runs = list(self._unclaimed(offset, offset + len(data)))
                for run in runs:
                    bisect.insort(self._claimed, run)
            for start, stop in runs:
                self._hash(start, data[start - offset : stop - offset])
        return self._value

    def _unclaimed(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yields the parts of `start:stop` that no thread has taken yet."""
        first = max(bisect.bisect(self._claimed, (start, self._size)) - 1, 0)
        last = bisect.bisect(self._claimed, (stop, 0))
        for low, high in self._claimed[first:last]:
            if start < low:
                yield start, low
            start = max(start, high)
        if start < stop:
            yield start, stop

    def _hash(self, start: int, data: np.ndarray) -> None:
        crc = zlib_ng.crc32(data.data)
        with _LOCK:
            self._hashed[start] = (crc, len(data))
            self._missing -= len(data)
            if self._missing == 0:
                whole = 0
                for _, (part, length) in sorted(self._hashed.items()):
                    whole = zlib_ng.crc32_combine(whole, part, length)
                self._value = whole
