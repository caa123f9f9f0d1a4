"""What the parsers of binary headers share: a stream over a file, checks of what it says, and their error."""

import contextlib
import math
import os
import reprlib
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardax.aliases import Parsed
from shardax.errors import CheckpointError, ShardaxError
from shardax.geometry.box import MAX_ELEMENTS, Shape
from shardax.io.files.file import File
from shardax.io.files.folder import Folder
from shardax.limits import MAX_JSON_BYTES

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_AXES = 32
_FIRST_READ = 4 << 10
_LARGEST_READ = 4 << 20
_THREADS = 16
_PARSE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    EOFError,
    NotImplementedError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class HeaderStream:
    """A file-like stream over `size` bytes of a file from `start` on. It reads further ahead while read in order."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        self.size = file.size - start if size is None else size
        self._file = file
        self._start = start
        self._position = 0
        self._buffered_at = 0
        self._buffer = b""

    def take(self, nbytes: int) -> bytes:
        """Returns exactly `nbytes`, or raises `EOFError`."""
        at = self._position - self._buffered_at
        if at < 0 or at + nbytes > len(self._buffer):
            self._fill(nbytes)
            at = 0
        self._position += nbytes
        return self._buffer[at : at + nbytes]

    def skip(self, nbytes: int) -> int:
        """Passes over that many bytes, and returns where they start."""
        self._require(nbytes)
        self._position += nbytes
        return self._position - nbytes

    def unpack(self, layout: str) -> tuple[Parsed, ...]:
        """Returns the next values, as `struct` lays them out."""
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def read(self, nbytes: int = -1) -> bytes:
        left = max(0, self.size - self._position)
        return self.take(left if nbytes < 0 else min(nbytes, left))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("that is before the start")  # as a file would, and as zipfile expects
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def _require(self, nbytes: int) -> None:
        if self._position + nbytes > self.size:
            raise EOFError(f"it ends after {self.size} bytes, where it needs {self._position + nbytes}")

    def _fill(self, nbytes: int) -> None:
        self._require(nbytes)
        if nbytes > MAX_JSON_BYTES:
            raise ValueError(f"a part of its header has {nbytes} bytes, and the limit is {MAX_JSON_BYTES}")
        is_sequential = 0 <= self._position - self._buffered_at <= len(self._buffer) + _FIRST_READ
        ahead = _FIRST_READ
        if is_sequential:
            ahead = max(_FIRST_READ, min(4 * len(self._buffer), _LARGEST_READ))
        count = min(max(nbytes, ahead), self.size - self._position)
        self._buffer = self._file.peek(self._start + self._position, count)
        self._buffered_at = self._position


@contextlib.contextmanager
def damage_named(name: str, kind: str) -> Iterator[None]:
    """Turns what a parser raises into an error that names the file. A `ValueError` gives just the cause."""
    try:
        yield
    except ShardaxError:
        raise
    except _PARSE_ERRORS as error:
        has_own_message = isinstance(error, (ValueError, EOFError, zipfile.BadZipFile))
        cause = (
            str(error)
            if has_own_message
            else f"it has an unexpected structure ({type(error).__name__}: {error})"
        )
        raise CheckpointError(
            f"{name} cannot be read as {kind}: {cause[:500].rstrip('.')}. Fetch or write it again."
        ) from error


def count_of(value: object, subject: str) -> int:
    """Returns `value`, which was read from a file and must be a size or an offset."""
    if type(value) is not int or not 0 <= value <= MAX_ELEMENTS:
        raise ValueError(f"{subject} is {reprlib.repr(value)}, which is no size or offset")
    return value


def shape_of(value: object, subject: str) -> Shape:
    """Returns `value`, which was read from a file and must be a shape or strides."""
    if not isinstance(value, (tuple, list)) or len(value) > _MAX_AXES:
        raise ValueError(f"{subject} is {reprlib.repr(value)}, not a list of at most {_MAX_AXES} sizes")
    return tuple([count_of(size, subject) for size in value])


def size_of(shape: Shape, subject: str) -> int:
    """Returns the number of elements. NumPy refuses even an empty array whose other sizes overflow."""
    count_of(16 * math.prod(filter(None, shape)), f"the size of {subject}")
    return math.prod(shape)


def starts_with(folder: Folder, name: str, *signatures: bytes) -> bool:
    """Returns whether a file begins with one of the `signatures`."""
    file = folder.file(name)
    longest = max(map(len, signatures))
    return file.peek(0, min(file.size, longest)).startswith(signatures)


def each(function: Callable[[Item], Result], items: Sequence[Item], remote: bool) -> list[Result]:
    """Maps `function` over `items`. Parsing holds the GIL, so only `remote` files, which wait, get threads."""
    if not remote or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))
