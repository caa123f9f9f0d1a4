"""Where a checkpoint's files are, and which of them hold its weights."""

import abc
import os
import posixpath
from pathlib import Path
from typing import Any

from shardax.errors import CheckpointError
from shardax.io.files.file import File, LocalFile, RemoteFile
from shardax.io.formats.safetensors.header import MAX_HEADER_BYTES, parse_json

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ORBAX_FILES = ("_METADATA", "_CHECKPOINT_METADATA")
STAGING_PREFIX = ".shardax-export-"
SIDE_FILES = (
    "generation_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
"""The files that belong with a model's weights, beside its config."""


class Folder(abc.ABC):
    """Files under relative names."""

    name: str

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The files at the top level."""

    @abc.abstractmethod
    def has(self, name: str) -> bool:
        """Whether the file exists."""

    @abc.abstractmethod
    def file(self, name: str) -> File:
        """A large file, to be read in ranges."""

    @abc.abstractmethod
    def path(self, name: str) -> Any:
        """A small file, as a path with `read_bytes`."""

    def json(self, name: str) -> dict[str, Any]:
        """The object in a small JSON file."""
        where = f"{self.name}/{name}"
        try:
            with self.path(name).open("rb") as file:
                data = file.read(MAX_HEADER_BYTES + 1)
        except OSError as error:
            raise CheckpointError(f"{where} cannot be read: {error}.") from error
        if len(data) > MAX_HEADER_BYTES:
            raise CheckpointError(f"{where} is larger than the limit of {MAX_HEADER_BYTES} bytes.")
        return parse_json(data, where)


class PathFolder(Folder):
    """A folder on this machine, or in an object store through `etils.epath`."""

    def __init__(self, root: Any) -> None:
        self.name = str(root)
        self._root = root

    def names(self) -> list[str]:
        return sorted(path.name for path in self._root.iterdir())

    def has(self, name: str) -> bool:
        return self.path(name).exists() and not self.path(name).is_dir()

    def file(self, name: str) -> File:
        return LocalFile(self.path(name)) if isinstance(self._root, Path) else RemoteFile(self.path(name))

    def path(self, name: str) -> Any:
        return self._root / name


def as_path(source: str | os.PathLike[str]) -> Any:
    """An absolute `pathlib.Path`, or an `etils.epath.Path` for a URL such as gs://bucket/folder."""
    text = str(source) if "://" in str(source) else os.fspath(source)
    if "://" not in text:
        return Path(text).expanduser().absolute()
    from etils import epath  # slow to import, and seldom needed

    try:
        return epath.Path(text)
    except KeyError:
        raise CheckpointError(
            f"{text} is no path that can be read. Give a local one, gs://, s3:// or a Hub name such as 'org/model'."
        ) from None


def weight_files(folder: Folder) -> tuple[list[str], dict[str, str] | None]:
    """The files that hold the weights, and the index's map from keys to them if there is one.

    The index decides; else model.safetensors; else every safetensors file.
    """
    if folder.has(INDEX):
        weight_map = folder.json(INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise CheckpointError(f"{folder.name}/{INDEX} has no `weight_map` from keys to file names.")
        names = sorted(set(weight_map.values()))
        if outside := [name for name in names if not is_inside(name)]:
            raise CheckpointError(f"{folder.name}/{INDEX} names files outside its folder: {outside}.")
        if missing := [name for name in names if not folder.has(name)]:
            raise CheckpointError(
                f"{folder.name}/{INDEX} names files that are missing: {missing}. Fetch them."
            )
        return names, weight_map
    if folder.has(SINGLE):
        return [SINGLE], None
    present = folder.names()
    names = [name for name in present if name.endswith(".safetensors") and not name.startswith(".")]
    if not names:
        raise CheckpointError(
            f"{folder.name} holds no safetensors file and no Orbax checkpoint, only {present[:8]}. "
            "Convert other formats, such as PyTorch's .bin, to safetensors first."
        )
    return names, None


def is_inside(name: str) -> bool:
    """Whether a relative name stays in its folder. Links are not followed: the Hub's cache is made of them."""
    steps = name.replace("\\", "/").split("/")
    return bool(name) and not posixpath.isabs(name) and ".." not in steps and "\0" not in name
