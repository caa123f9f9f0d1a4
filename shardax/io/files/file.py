"""Files that give byte ranges, and the count of what was read from them."""

import abc
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardax.errors import CheckpointError

Ranges = Sequence[tuple[int, np.ndarray]]  # an offset, and the uint8 buffer to fill from there


class Meter:
    """Counts the reads of payload and their bytes, from any thread."""

    def __init__(self) -> None:
        self.reads = 0
        self.bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter, ()  # a copy counts its own reads, and a lock cannot be copied

    def add(self, nbytes: int, reads: int = 1) -> None:
        with self._lock:
            self.reads += reads
            self.bytes += nbytes


class File(abc.ABC):
    """A file of `size` bytes. Skipping fewer than `gap` bytes costs more than reading them."""

    name: str
    size: int
    gap: int = 256

    @abc.abstractmethod
    def read(self, ranges: Ranges) -> None:
        """Fills each buffer."""

    def peek(self, offset: int, nbytes: int) -> bytes:
        """A few bytes that describe the rest, such as the header."""
        buffer = np.empty(nbytes, np.uint8)
        self.read([(offset, buffer)])
        return buffer.tobytes()

    def _cut_short(self) -> CheckpointError:
        return CheckpointError(f"{self.name} ended before its {self.size} bytes. Fetch it again.")


class LocalFile(File):
    """A file on this machine. It refuses to be read once it has been changed or replaced."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(path)
        try:
            status = os.stat(path)
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be read: {error.strerror}.") from error
        self.size = status.st_size
        self._identity = (status.st_ino, status.st_size, status.st_mtime_ns)

    def read(self, ranges: Ranges) -> None:
        try:
            with open(self.name, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_ino, status.st_size, status.st_mtime_ns) != self._identity:
                    raise CheckpointError(
                        f"{self.name} has changed since its header was read. Open it again."
                    )
                for offset, buffer in ranges:
                    self._fill(file.fileno(), offset, buffer)
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be read: {error.strerror}.") from error

    def _fill(self, descriptor: int, offset: int, buffer: Any) -> None:
        while (count := os.preadv(descriptor, [buffer], offset)) < len(buffer):
            if count == 0:
                raise self._cut_short()
            offset, buffer = offset + count, buffer[count:]


class RemoteFile(File):
    """A file in an object store, behind an `etils.epath.Path`."""

    gap = 1 << 20

    def __init__(self, path: Any) -> None:
        self.name = str(path)
        self._path = path
        status = path.stat()
        self.size = status.length
        self._identity = (status.length, status.mtime)

    def read(self, ranges: Ranges) -> None:
        try:
            status = self._path.stat()
            if (status.length, status.mtime) != self._identity:
                raise CheckpointError(f"{self.name} has changed since its header was read. Open it again.")
            with self._path.open("rb") as file:
                for offset, buffer in ranges:
                    file.seek(offset)
                    data = file.read(len(buffer))
                    if len(data) < len(buffer):
                        raise self._cut_short()
                    buffer[:] = np.frombuffer(data, np.uint8)
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be read: {error}.") from error
