"""From what a user typed to a folder: a path, or a URL of an object store."""

import importlib.util
import os
import posixpath
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardax.errors import CheckpointError, ShardaxWarning
from shardax.io.files.disk import LocalFolder
from shardax.io.files.file import File, RemoteFile
from shardax.io.files.folder import Folder, WritableFolder
from shardax.io.files.switch import replacement_of, switched

PathLike = str | os.PathLike[str]

_STORES = ("s3", "gs")
_EXTRA = 'the `cloud` extra: pip install ".[cloud]"'


def text_of(location: PathLike) -> str:
    """The URL, or the absolute path."""
    if not isinstance(location, (str, os.PathLike)):
        raise CheckpointError(
            f"The first argument is the checkpoint's path, but got a {type(location).__name__}."
        )
    text = str(location) if "://" in str(location) else os.fspath(location)
    if "\0" in text:
        raise CheckpointError(f"{text!r} holds a NUL character, which no path can.")
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().absolute())


def locate(location: PathLike) -> tuple[Folder, str | None] | None:
    """The folder to read and, if `location` is a file, its name there. None if nothing is there.

    What a killed writer left is seen as the old checkpoint or the new one.
    """
    text = text_of(location)
    if "://" not in text:
        if not os.path.exists(text) and os.path.isdir(replacement_of(Path(text))):
            text = str(replacement_of(Path(text)))
        if os.path.isdir(text):
            return switched(_folder(text)), None
    elif any((folder := _folder(text)).listed()):
        return switched(folder), None
    parent, name = posixpath.split(text)
    if parent.endswith(":"):  # an empty bucket
        return None
    beside = switched(_folder(parent))
    return (beside, name) if beside.has(name) else None


def destination(location: PathLike) -> WritableFolder:
    """The folder to write to. A link gives its target, as renaming would move the link alone."""
    text = text_of(location)
    folder = _folder(text if "://" in text else os.path.realpath(text))
    if not isinstance(folder, WritableFolder):
        raise CheckpointError(
            f"{text} cannot be written to. That takes a local folder, or s3:// or gs:// and {_EXTRA}."
        )
    return folder


def _folder(text: str) -> Folder:
    if "://" not in text:
        return LocalFolder(Path(text))
    if text.partition("://")[0] in _STORES and importlib.util.find_spec("obstore"):
        from shardax.io.files.object_store import StoreFolder

        return StoreFolder(text)
    return _FsspecFolder(text)


class _FsspecFolder(Folder):
    """Any other URL that `etils.epath` reads."""

    def __init__(self, url: str) -> None:
        from etils import epath  # slow to import, and seldom needed

        super().__init__(url)
        try:
            self._root = epath.Path(url)
            self._root.exists()
        except KeyError:
            raise CheckpointError(
                f"{url} is no path that can be read. Give a local one, gs://, s3:// or a Hub name such as 'org/model'."
            ) from None
        except ImportError as error:
            raise CheckpointError(f"Reading {url} takes {_EXTRA}.") from error

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        root = self._root / subfolder
        found = {path.name: path.is_dir() for path in root.iterdir()} if root.is_dir() else {}
        return [name for name in found if not found[name]], [name for name in found if found[name]]

    def has(self, name: str) -> bool:
        return self.path(name).exists() and not self.path(name).is_dir()

    def file(self, name: str) -> File:
        if name.endswith(".safetensors") and self.name.partition("://")[0] in _STORES:
            warnings.warn(f"Reading {self.name} is slow without {_EXTRA}.", ShardaxWarning, stacklevel=2)
        return _FsspecFile(self.path(name))

    def path(self, name: str) -> Any:
        return self._root / name


class _FsspecFile(RemoteFile):
    task_bytes = 64 << 20  # each request reads about as much ahead

    def __init__(self, path: Any) -> None:
        self.name, self._path, status = str(path), path, path.stat()
        self.size, self._identity = status.length, (status.length, status.mtime)
        self.fingerprint = str(self._identity)

    def fetch(self, start: int, stop: int) -> Iterable[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                data = file.read(stop - start)
            status = self._path.stat()
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be read: {error}.") from error
        if (status.length, status.mtime) != self._identity:
            raise self._changed()
        return [data]
