"""Files under relative names, wherever they are."""

import abc
import contextlib
import posixpath
from typing import Any, Protocol

from shardax.errors import CheckpointError
from shardax.io.files.file import File, Meter
from shardax.io.files.json_text import parse_json
from shardax.limits import MAX_JSON_BYTES

WAIT_SECONDS = 60
"""How long a writer waits for another one of the same path."""


class Folder(abc.ABC):
    """A folder on this machine, in an object store or on the Hub.

    Attributes:
        name: Its path, URL or Hub name.
        meter: Counts the payload that is read from its files.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.meter = Meter()

    @abc.abstractmethod
    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        """Returns the names of the files, and of the folders, that are directly in it or in a `subfolder`."""

    @abc.abstractmethod
    def file(self, name: str) -> File:
        """Returns a file, to be read in ranges."""

    def names(self, subfolder: str = "") -> list[str]:
        """Returns the files that are directly in it or in a `subfolder`, in order, without hidden ones."""
        return sorted(posixpath.join(subfolder, n) for n in self.listed(subfolder)[0] if n[0] != ".")

    def has(self, name: str) -> bool:
        """Returns whether the file exists."""
        subfolder, base = posixpath.split(name)
        return base in self.listed(subfolder)[0]

    def path(self, name: str) -> Any:
        """Returns a small file, as a path with `read_bytes`."""
        return _SmallFile(self, name)

    def staged(self) -> dict[str, str]:
        """Returns where each file is that a writer who was cut short has not yet moved to its name."""
        return {}

    def read(self, name: str) -> bytes:
        """Returns the bytes of a small file."""
        file = self.file(name)
        if file.size > MAX_JSON_BYTES:
            raise CheckpointError(f"{file.name} is larger than the limit of {MAX_JSON_BYTES} bytes.")
        return file.peek(0, file.size)

    def json(self, name: str) -> dict[str, Any]:
        """Returns the object in a small JSON file."""
        return parse_json(self.read(name), f"{self.name}/{name}")


class Subfolder(Folder):
    """One of a folder's folders, for reading. Its reads count towards the outer one's."""

    def __init__(self, outer: Folder, name: str) -> None:
        super().__init__(f"{outer.name}/{name}")
        self.meter = outer.meter
        self._outer = outer
        self._step = name

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        return self._outer.listed(posixpath.join(self._step, subfolder).rstrip("/"))

    def file(self, name: str) -> File:
        return self._outer.file(posixpath.join(self._step, name))

    def path(self, name: str) -> Any:
        return self._outer.path(posixpath.join(self._step, name))


class Sink(Protocol):
    """A file that is being written, from any thread and in any order."""

    def write(self, offset: int, data: Any) -> None:
        """Takes contiguous bytes, which the caller must not change afterwards."""

    def close(self) -> None:
        """Makes what was written durable."""

    def abort(self) -> None:
        """Gives the file up."""


class WritableFolder(Folder):
    """A folder that the publisher can write to. Its failures are `OSError`s.

    Attributes:
        streams: Whether a file is written by one process, and best from start to end.
    """

    streams: bool

    @abc.abstractmethod
    def below(self, subfolder: str) -> "WritableFolder":
        """Returns one of its folders, which need not exist yet."""

    @abc.abstractmethod
    def sink(self, name: str, size: int) -> Sink:
        """Returns the file, opened for writing."""

    @abc.abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Puts a file in another's place. Readers of that place see one or the other."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Deletes a file or a folder, if it is there."""

    @abc.abstractmethod
    def version(self, name: str) -> Any:
        """Returns what changes whenever a file is written, or None if there is no such file."""

    @abc.abstractmethod
    def claim(self, name: str, version: Any) -> Any:
        """Writes a file if it has `version`, and gives the new one. Else it gives None."""

    def lock(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Has other writers wait, if the storage has locks that end with their process."""
        return contextlib.nullcontext()

    def refresh(self) -> None:
        """Forgets what it has listed."""
        return

    def write(self, name: str, data: bytes) -> None:
        """Writes a small file."""
        sink = self.sink(name, len(data))
        try:
            sink.write(0, data)
        except BaseException:
            sink.abort()
            raise
        sink.close()

    def walk(self, subfolder: str = "") -> list[str]:
        """Returns the files at any depth."""
        files, folders = ([posixpath.join(subfolder, n) for n in found] for found in self.listed(subfolder))
        return files + [name for folder in folders for name in self.walk(folder)]


class _SmallFile:
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name

    def read_bytes(self) -> bytes:
        return self._folder.read(self._name)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def __fspath__(self) -> str:
        return f"{self._folder.name}/{self._name}"

    __str__ = __fspath__


def busy() -> OSError:
    """Returns the error of a writer that has waited in vain."""
    return OSError(f"another job has been writing there for {WAIT_SECONDS} seconds")


def is_inside(name: str) -> bool:
    """Returns whether a relative name stays in its folder. Links are not followed: the Hub's cache is made of them."""
    steps = name.replace("\\", "/").split("/")
    return bool(name) and not posixpath.isabs(name) and ".." not in steps and "\0" not in name
