"""The file formats, and opening a source with the one that it is in."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardax.aliases import Parsed, Tree
from shardax.errors import CheckpointError, ConfigError, UnreachableError
from shardax.io.collector import collector_paused
from shardax.io.files.folder import Folder
from shardax.io.files.locations import PathLike, locate, text_of
from shardax.io.formats import flax_msgpack, gguf, npz, orbax, records
from shardax.io.formats.arrays import NamedFormat, open_arrays
from shardax.io.formats.indexes import is_index
from shardax.io.formats.pytorch import (
    consolidated,
    dcp,
    dcp_safetensors,
    rank_files,
    torch_file,
    trainer_folders,
    zero,
)
from shardax.io.formats.safetensors import reader
from shardax.io.formats.weight_names import SUFFIXES, entry_file, folders_of_weights
from shardax.io.schemes.registry import settings_beside, settings_in, with_packed_entries
from shardax.io.views.checkpoint import Checkpoint, extras_of, files_of
from shardax.io.views.view import View

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?P<inside>/\w.*)?")


@dataclass(frozen=True)
class FileFormat:
    """A kind of file that `sx.open` reads. Both functions take a `Folder`, and the name of a file in it or None.

    Attributes:
        name: What messages call the format.
        matches: Returns whether the file, or without a name the whole folder, is of this kind.
        read: Returns the lazy views by key, from headers alone. The folder's config then says which of them
            make up quantized weights. A format that records those itself returns a `Checkpoint` instead.
    """

    name: str
    matches: Callable[[Folder, str | None], bool]
    read: Callable[[Folder, str | None], Mapping[str, View]]


_SAFETENSORS = FileFormat("safetensors", reader.matches, reader.read)
_FORMATS = [
    FileFormat("Orbax", orbax.matches, orbax.read),
    FileFormat("DCP", dcp.matches, dcp.read),
    FileFormat("DCP in safetensors", dcp_safetensors.matches, dcp_safetensors.read),
    FileFormat("DeepSpeed ZeRO", zero.matches, zero.read),
    FileFormat("Trainer FSDP", trainer_folders.matches, trainer_folders.read),
    FileFormat("PyTorch by rank", rank_files.matches, rank_files.read),
    FileFormat("Meta Llama", consolidated.matches, consolidated.read),
    FileFormat("GGUF", gguf.matches, gguf.read),
    FileFormat("npz", npz.matches, npz.read),
    FileFormat("PyTorch", torch_file.matches, torch_file.read),
    FileFormat("Flax msgpack", flax_msgpack.matches, flax_msgpack.read),
    FileFormat("rank records", records.matches, records.read),
    _SAFETENSORS,
]


def register_format(format: FileFormat) -> None:
    """Lets `sx.open` read another kind of file. It is tried first, and replaces a format of the same name."""
    if not isinstance(format, FileFormat):
        raise ConfigError(f"Expected an sx.io.FileFormat, but got {format!r}.")
    _FORMATS[:] = [format, *(known for known in _FORMATS if known.name != format.name)]


def open_source(
    source: PathLike | Checkpoint | Tree,
    revision: str | None = None,
    format: NamedFormat = None,
    config: Mapping[str, Parsed] | None = None,
    stream: bool = False,
    variant: str | None = None,
) -> Checkpoint:
    """Opens a path, a Hub name or a tree of arrays. `shardax.open` describes the arguments."""
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"`config` is the dict that a config.json holds, but got {config!r}.")
    if not isinstance(variant, str | None):
        raise ConfigError(f"`variant` is a name such as 'fp16', but got {variant!r}.")
    if isinstance(source, Checkpoint):
        if (revision, format, config, stream, variant) != (None, None, None, False, None):
            raise CheckpointError(
                f"{source.name} is open already, so it takes no revision, format, config, stream or variant."
            )
        return source
    subject = "a dict of arrays"
    found = None
    if isinstance(source, (str, os.PathLike)):
        found = locate(source)
        if found is None:
            return open_folder(*_locate_on_hub(source, revision, stream), format, config, variant)
        subject = text_of(source)
    if revision is not None:
        raise CheckpointError(f"Only a Hub name has revisions, but {subject} is none.")
    if found is not None:
        return open_folder(*found, format, config, variant)
    if variant is not None:
        raise CheckpointError("Only a folder has variants, but this is a dict of arrays.")
    return open_arrays(source, format, config)


def _locate_on_hub(source: PathLike, revision: str | None, stream: bool) -> tuple[Folder, str | None]:
    """Returns the folder on the Hub, and perhaps the file in it, for a source that is no path here."""
    repository, inside = _split_hub_name(source)
    from shardax.io.files.hub import UnknownRepositoryError, hub_location  # its client is slow to import

    try:
        return hub_location(repository, inside, revision, stream)
    except (UnreachableError, UnknownRepositoryError):
        if _looks_local(source):
            raise _absent(source) from None
        raise


def _split_hub_name(source: PathLike) -> tuple[str, str]:
    """Returns the repository and the path inside it. Raises if `source` can only be a path that is missing."""
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if match is None:
        raise _absent(source)
    repository = match["repository"]
    if match["inside"]:
        owner, _, _ = repository.partition("/")
        if os.path.isdir(owner):
            raise _absent(source)
        return repository, match["inside"].strip("/")
    # Repositories are named like other kinds of files too, such as "org/model.gguf".
    if repository.endswith(".safetensors"):
        raise _absent(source)
    return repository, ""


def _looks_local(source: PathLike) -> bool:
    """Returns whether a name that the Hub did not give is more likely a mistyped path."""
    parent, name = os.path.split(source)
    if os.path.isdir(parent) or name.endswith(SUFFIXES):
        return True
    return not parent and bool(_similar_paths(source))


def _similar_paths(source: PathLike) -> list[str]:
    """Returns existing paths that resemble the first component of `source` that does not exist."""
    if "://" in str(source):
        return []
    path = Path(text_of(source))
    missing = [prefix for prefix in (path, *path.parents) if not os.path.exists(prefix)]
    if not missing:
        return []
    parent = missing[-1].parent
    if not os.path.isdir(parent) or not os.access(parent, os.R_OK):
        return []
    names = difflib.get_close_matches(missing[-1].name, os.listdir(parent)[:10_000], cutoff=0.7)
    return [str(parent / name) for name in names]


def _absent(source: PathLike) -> CheckpointError:
    similar = _similar_paths(source)
    if similar:
        advice = f"Did you mean {' or '.join(similar)}?"
    else:
        advice = "Give a file, a folder or a Hub name such as 'org/model'."
    return CheckpointError(f"{text_of(source)} does not exist. {advice}")


@collector_paused()
def open_folder(
    folder: Folder,
    only: str | None,
    format: NamedFormat,
    config: Mapping[str, Parsed] | None,
    variant: str | None = None,
) -> Checkpoint:
    """Returns the checkpoint in a folder, or in `only` one of its files."""
    name = f"{folder.name}/{only}" if only and not is_index(only) else folder.name
    kind, entry = _format_of(folder, only, variant)
    views = kind.read(folder, entry)
    if isinstance(views, Checkpoint):
        if format is not None:
            raise CheckpointError(f"{views.name} records its own formats, so it takes no `format`.")
        if config is not None:
            views.config = dict(config)
        return views
    side_folder = (
        rank_files.side_folder(folder) if kind.read is rank_files.read else reader.side_folder(folder)
    )
    if config is None and side_folder.has("config.json"):
        config = side_folder.json("config.json")
    if format is None and not settings_in(config):
        format = settings_beside(side_folder)
    checkpoint = Checkpoint(
        with_packed_entries(dict(views), config, format, name),
        name=name,
        meters=[folder.meter],
        config=config,
        **files_of(side_folder),
    )
    checkpoint._entry = entry
    checkpoint._extras = extras_of(views)
    return checkpoint


def _format_of(folder: Folder, only: str | None, variant: str | None) -> tuple[FileFormat, str | None]:
    """Returns the format, and the file to start from unless that is the whole folder."""
    if only is not None and variant is not None:
        raise CheckpointError(f"Only a folder has variants, but {folder.name}/{only} is a file.")
    if variant is None:
        for kind in _FORMATS:
            if kind.matches(folder, only):
                return kind, only
    entry = entry_file(folder, variant)
    if entry is None and reader.loose_files(folder):
        return _SAFETENSORS, None
    if entry is not None and ".safetensors" in entry:
        return _SAFETENSORS, entry
    if entry is not None:
        return _format_of(folder, entry, None)
    files, folders = map(sorted, folder.listed())
    if inner := folders_of_weights(folder):
        raise CheckpointError(
            f"{folder.name} holds no weights itself, but its folders {inner[:40]} do. Open one of them, as "
            f"{folder.name}/{inner[0]}."
        )
    raise CheckpointError(
        f"{folder.name} holds no checkpoint, only {(files + folders)[:8]}. Known formats are "
        f"{[kind.name for kind in _FORMATS]}. If a file of one has an unusual name, add that to the path."
    )
