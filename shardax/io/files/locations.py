"""Finding the folder that a path or the URL of an object store names."""

import importlib.util
import os
import posixpath
from pathlib import Path

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder, WritableFolder
from shardax.io.files.switch import replacement_of, switched

PathLike = str | os.PathLike[str]

_STORES = ("s3", "gs")


def text_of(location: PathLike) -> str:
    """Returns the URL, or the absolute path."""
    if not isinstance(location, (str, os.PathLike)):
        raise CheckpointError(
            f"The first argument is the checkpoint's path, but got a {type(location).__name__}."
        )
    text = str(location) if "://" in str(location) else os.fspath(location)
    if "\0" in text:
        raise CheckpointError(f"{text!r} holds a NUL character, which no path can.")
    if "://" in text:
        return text.rstrip("/")
    return str(Path(text).expanduser().absolute())


def locate(location: PathLike) -> tuple[Folder, str | None] | None:
    """Returns the folder to read and, if `location` is a file, its name there. Returns None if nothing is there.

    What a killed writer left is seen as the old checkpoint or the new one.
    """
    text = text_of(location)
    if "://" not in text:
        replacement = replacement_of(Path(text))
        if not os.path.exists(text) and os.path.isdir(replacement):
            text = str(replacement)
        if os.path.isdir(text):
            return switched(_folder(text)), None
    else:
        folder = _folder(text)
        if any(folder.listed()):
            return switched(folder), None
    parent, name = posixpath.split(text)
    if parent.endswith(":"):  # an empty bucket
        return None
    parent_folder = switched(_folder(parent))
    return (parent_folder, name) if parent_folder.has(name) else None


def destination(location: PathLike) -> WritableFolder:
    """Returns the folder to write to. A link gives its target, as renaming would move the link alone."""
    text = text_of(location)
    return _folder(text if "://" in text else os.path.realpath(text))


def _folder(text: str) -> WritableFolder:
    if "://" not in text:
        return LocalFolder(Path(text))
    if text.partition("://")[0] not in _STORES:
        raise CheckpointError(
            f"{text} is no path that can be read or written. Give a local one, gs:// or s3://, or to read, a Hub "
            "name such as 'org/model'."
        )
    if not importlib.util.find_spec("obstore"):
        raise CheckpointError(f'{text} takes the `cloud` extra: pip install ".[cloud]".')
    from shardax.io.files.object_store import StoreFolder

    return StoreFolder(text)
