"""Laying out an export's files in a staging folder, and making them appear at once.

A new folder is renamed into place. In an existing one, replacing the index is the moment of the
switch: it first points into the staging folder, and at the final names once those are linked.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardax.errors import CheckpointError, ExportError
from shardax.io.files.folder import INDEX, SINGLE, STAGING_PREFIX, PathFolder, is_inside
from shardax.io.formats.safetensors.header import make_header
from shardax.io.views.tensors import Tensor

SHARD_BYTES = 5_000_000_000

_METADATA = {"format": "pt", "shardax.export": "1"}  # transformers expects the first
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


class Staging:
    """The files of one export. Every process works out the same ones; one creates and publishes them."""

    def __init__(self, folder: Path, token: str, tensors: Sequence[Tensor], shard_bytes: int) -> None:
        self.folder = folder
        self._replaces = folder.exists()
        self.path = (folder if self._replaces else folder.parent) / f"{STAGING_PREFIX}{token}"
        shards: list[list[Tensor]] = [[]]
        filled = 0
        for tensor in tensors:
            if shards[-1] and filled + tensor.nbytes > shard_bytes:
                shards.append([])
                filled = 0
            shards[-1].append(tensor)
            filled += tensor.nbytes
        self._files: dict[str, tuple[bytes, int]] = {}
        self.places: dict[Tensor, tuple[str, int]] = {}
        for number, shard in enumerate(shards, 1):
            name = SINGLE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            header, offsets = make_header(shard, _METADATA)
            self._files[name] = (header, len(header) + sum(tensor.nbytes for tensor in shard))
            self.places |= {tensor: (str(self.path / name), offset) for tensor, offset in offsets.items()}

    def create(self, side_files: Mapping[str, bytes | os.PathLike[str]]) -> None:
        """Writes the headers and the side files, and sizes the shards for the processes to fill."""
        for name in side_files:
            if not is_inside(name) or name in (INDEX, *self._files):
                raise ExportError(
                    f"{name!r} cannot be written beside the weights. Give it a name of its own."
                )
        self.path.mkdir(parents=True)
        for name, (header, size) in self._files.items():
            with open(self.path / name, "wb") as file:
                file.write(header)
                file.truncate(size)
        for name, content in side_files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(
                content if isinstance(content, bytes) else Path(content).read_bytes()
            )
            _sync(self.path / name)

    def flush(self) -> None:
        """Makes this process's writes durable."""
        for name in self._files:
            _sync(self.path / name)

    def publish(self) -> None:
        """Makes the export the folder's checkpoint, and removes the weights that it replaces."""
        if not self._replaces:
            self._write_index(self.path, "")
            self.path.rename(self.folder)
            _sync(self.folder.parent)
            return
        stale = weights_in(self.folder) - self._files.keys()
        staged = [path for path in self.path.rglob("*") if path.is_file()]
        self._write_index(self.folder, f"{self.path.name}/")
        for path in staged:
            final, link = self.folder / path.relative_to(self.path), self.path / ".link"
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, link)
            except OSError:  # some file systems have no hard links
                shutil.copyfile(path, link)
            link.replace(final)
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        self._write_index(self.folder, "")
        for leftover in self.folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def discard(self) -> None:
        """Removes what was staged, unless the folder's index has come to depend on it."""
        if not any(name.startswith(self.path.name) for name in _indexed(self.folder)):
            shutil.rmtree(self.path, ignore_errors=True)

    def _write_index(self, folder: Path, prefix: str) -> None:
        weight_map = {tensor.key: prefix + Path(path).name for tensor, (path, _) in self.places.items()}
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in self.places)},
            "weight_map": weight_map,
        }
        draft = self.path / ".index"
        draft.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        _sync(draft)
        draft.replace(folder / INDEX)
        _sync(folder)


def weights_in(folder: Path) -> set[str]:
    """The names of the files that an export into `folder` replaces."""
    usual = {path.name for path in folder.iterdir() if path.name == SINGLE or _SHARD.fullmatch(path.name)}
    return usual | {name for name in _indexed(folder) if name.endswith(".safetensors") and "/" not in name}


def _indexed(folder: Path) -> set[str]:
    try:
        names = PathFolder(folder).json(INDEX)["weight_map"].values()
    except (CheckpointError, KeyError, AttributeError):
        return set()
    return {name for name in names if isinstance(name, str) and is_inside(name)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
