"""Files under relative names, wherever they are."""

import abc
import contextlib
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.io.files.file import Bytes, File, Meter
from shardax.io.files.json_text import parse_json
from shardax.limits import MAX_JSON_BYTES

WAIT_SECONDS = 60
"""How long a writer waits for another one of the same path."""


Version = Mapping[str, str]
"""What identifies one write of a file, such as its ETag."""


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
        files, _ = self.listed(subfolder)
        return sorted(posixpath.join(subfolder, name) for name in files if not name.startswith("."))

    def has(self, name: str) -> bool:
        """Returns whether the file exists."""
        subfolder, base = posixpath.split(name)
        return base in self.listed(subfolder)[0]

    def path(self, name: str) -> "Path | RemotePath":
        """Returns the path of a small file. It has `read_bytes` and `read_text` wherever the file is."""
        return RemotePath(self, name)

    def staged(self) -> dict[str, str]:
        """Returns the present place of each file that an interrupted writer has not yet moved to its name."""
        return {}

    def read(self, name: str) -> bytes:
        """Returns the bytes of a small file."""
        file = self.file(name)
        if file.size > MAX_JSON_BYTES:
            raise CheckpointError(f"{file.name} is larger than the limit of {MAX_JSON_BYTES} bytes.")
        return file.peek(0, file.size)

    def json(self, name: str) -> dict[str, Parsed]:
        """Returns the object in a small JSON file."""
        return parse_json(self.read(name), f"{self.name}/{name}")


class Subfolder(Folder):
    """One of a folder's folders, for reading. Its reads count towards the outer one's."""

    def __init__(self, outer: Folder, name: str) -> None:
        super().__init__(f"{outer.name}/{name}")
        self.meter = outer.meter
        self._outer = outer
        self._subfolder = name

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        return self._outer.listed(posixpath.join(self._subfolder, subfolder).rstrip("/"))

    def file(self, name: str) -> File:
        return self._outer.file(posixpath.join(self._subfolder, name))

    def path(self, name: str) -> "Path | RemotePath":
        return self._outer.path(posixpath.join(self._subfolder, name))

    def read(self, name: str) -> bytes:
        return self._outer.read(posixpath.join(self._subfolder, name))


class Sink(Protocol):
    """A file that is being written, from any thread and in any order."""

    def write(self, offset: int, data: Bytes) -> None:
        """Takes contiguous bytes, which the caller must not change afterwards."""

    def close(self) -> None:
        """Makes what was written durable."""

    def abort(self) -> None:
        """Abandons the file. After `close` it does nothing."""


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
        """Opens a file of `size` bytes for writing."""

    @abc.abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Puts a file in another's place. Readers of that place see one or the other."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Deletes a file or a folder, if it is there."""

    @abc.abstractmethod
    def version(self, name: str) -> Version | None:
        """Returns what changes whenever a file is written, or None if there is no such file."""

    @abc.abstractmethod
    def claim(self, name: str, version: Version | None) -> Version | None:
        """Rewrites a lease file atomically if it still has `version`, or with None creates it if it is absent.

        Returns the new version, or None if another writer came first.
        """

    def lock(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Makes other writers wait, if the storage has locks that end with their process."""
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
        files, folders = self.listed(subfolder)
        found = [posixpath.join(subfolder, name) for name in files]
        for folder in folders:
            found += self.walk(posixpath.join(subfolder, folder))
        return found


class RemotePath:
    """A small file of a folder that is not on this machine, with the reading methods of a `Path`."""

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
    """Returns the error for a writer whose wait for another one has timed out."""
    return OSError(f"another job has been writing there for {WAIT_SECONDS} seconds")


def is_inside(name: str) -> bool:
    """Returns whether a relative name stays in its folder. Links are not followed: the Hub's cache is made of them."""
    steps = name.replace("\\", "/").split("/")
    return bool(name) and not posixpath.isabs(name) and ".." not in steps and "\0" not in name
