"""Files that give byte ranges, and the count of what was read from them."""

import abc
import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from shardax.errors import CheckpointError

Ranges = Sequence[tuple[int, np.ndarray]]
"""What to read: pairs of an offset and the uint8 buffer to fill from there."""

Bytes = bytes | memoryview | np.ndarray
"""Contiguous bytes. An array is flat and uint8."""

_SAMPLES = 32
_SAMPLE_BYTES = 256


class Meter:
    """Counts the reads of payload and their bytes, from any thread."""

    def __init__(self) -> None:
        self.reads = 0
        self.bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Meter"], tuple[()]]:
        return Meter, ()  # a copy counts its own reads, and a lock cannot be copied

    def add(self, nbytes: int, reads: int = 1) -> None:
        with self._lock:
            self.reads += reads
            self.bytes += nbytes


class File(abc.ABC):
    """A file of `size` bytes. It refuses to be read once it has been changed or replaced.

    Attributes:
        gap: Skipping fewer bytes than this costs more than reading them.
        task_bytes: The most that one task reads straight into buffers.
        remote: Whether a read waits for a server.
        downloads: Whether the first read fetches the whole file.
    """

    name: str
    size: int
    gap: int = 256
    task_bytes: int = 32 << 20
    remote: bool = False
    downloads: bool = False

    @abc.abstractmethod
    def read(self, ranges: Ranges) -> None:
        """Fills each buffer with the bytes from its offset on."""

    def peek(self, offset: int, nbytes: int) -> bytes:
        """Reads a few bytes that describe the rest, such as the header, without downloading the file."""
        buffer = np.empty(nbytes, np.uint8)
        self.read([(offset, buffer)] if nbytes else [])
        return buffer.tobytes()

    def check_unchanged(self) -> None:
        """Raises if the file is no longer the one that was opened."""
        self.peek(0, min(1, self.size))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of a few kilobytes. It is equal for copies of the file, and most likely not for another step's."""
        nbytes = min(self.size, _SAMPLE_BYTES)
        last_offset = self.size - nbytes
        offsets = [last_offset * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
        samples = b"".join(self.peek(offset, nbytes) for offset in offsets)
        return f"{self.size}:{checksum(samples)}"

    def _cut_short(self) -> CheckpointError:
        return CheckpointError(f"{self.name} ended before its {self.size} bytes. Fetch it again.")

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.name} has changed since it was opened. Open it again.")


class LocalFile(File):
    """A file on this machine."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(path)
        with self._errors_reported():
            status = os.stat(path)
        self.size = status.st_size
        self._identity = _identity(status)

    def read(self, ranges: Ranges) -> None:
        with self._errors_reported(), open(self.name, "rb", buffering=0) as file:
            if _identity(os.fstat(file.fileno())) != self._identity:
                raise self._changed()
            for offset, buffer in ranges:
                self._fill(file.fileno(), offset, buffer)
            if _identity(os.fstat(file.fileno())) != self._identity:  # rewritten in place meanwhile
                raise self._changed()

    def check_unchanged(self) -> None:
        with self._errors_reported():
            if _identity(os.stat(self.name)) != self._identity:
                raise self._changed()

    def _fill(self, descriptor: int, offset: int, buffer: np.ndarray) -> None:
        while (count := os.preadv(descriptor, [buffer.data], offset)) < len(buffer):
            if count == 0:
                raise self._cut_short()
            offset += count
            buffer = buffer[count:]

    @contextlib.contextmanager
    def _errors_reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be read: {error.strerror}.") from error


class RemoteFile(File):
    """A file on a server. Ranges that follow each other come in one request."""

    gap = 1 << 20
    task_bytes = 8 << 20
    remote = True

    @abc.abstractmethod
    def fetch(self, start: int, stop: int) -> Iterable[Bytes]:
        """Returns the bytes `start:stop`, in parts as they arrive."""

    def _read_run(self, start: int, stop: int, buffers: Sequence[np.ndarray]) -> None:
        """Fetches `start:stop` in one request, and fills the buffers with it one after the other."""
        unfilled = collections.deque(buffers)
        for part in self.fetch(start, stop):
            data = np.frombuffer(part, np.uint8)
            while len(data) and unfilled:
                buffer = unfilled.popleft()
                count = min(len(data), len(buffer))
                buffer[:count] = data[:count]
                data = data[count:]
                if count < len(buffer):
                    unfilled.appendleft(buffer[count:])
        if unfilled:
            raise self._cut_short()

    def read(self, ranges: Ranges) -> None:
        run: list[np.ndarray] = []
        run_start = 0
        run_stop = 0
        for offset, buffer in ranges:
            if run and offset != run_stop:
                self._read_run(run_start, run_stop, run)
                run = []
            if not run:
                run_start = offset
            run.append(buffer)
            run_stop = offset + len(buffer)
        if run:
            self._read_run(run_start, run_stop, run)


def as_memoryview(data: Bytes) -> memoryview:
    """Returns a view of the bytes, without a copy."""
    return data.data if isinstance(data, np.ndarray) else memoryview(data)


def checksum(data: Bytes) -> str:
    """Returns eight hex digits of the XXH3 hash of the bytes."""
    return xxhash.xxh3_64_hexdigest(as_memoryview(data))[:8]


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
