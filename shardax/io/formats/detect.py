"""The file formats, and opening a source with the one that it is in."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardax.errors import CheckpointError, ConfigError
from shardax.io.collector import collector_paused
from shardax.io.files.folder import Folder, is_inside
from shardax.io.files.locations import locate, text_of
from shardax.io.formats import orbax, records
from shardax.io.formats.arrays import NamedFormat, open_arrays
from shardax.io.formats.safetensors import reader
from shardax.io.schemes.registry import with_packed_entries
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class FileFormat:
    """A kind of file that `sx.open` reads. Both functions take a `Folder`, and the name of a file in it or None.

    Attributes:
        name: For messages.
        matches: Whether the file, or without one the folder, is of this kind.
        read: The lazy views by key, from headers alone. Quantized weights among them are then found by
            the folder's config. A format that records its own gives a `Checkpoint` instead.
    """

    name: str
    matches: Callable[[Folder, str | None], bool]
    read: Callable[[Folder, str | None], Mapping[str, View]]


_FORMATS = [
    FileFormat("Orbax", orbax.matches, orbax.read),
    FileFormat("rank records", records.matches, records.read),
    FileFormat("safetensors", reader.matches, reader.read),
]


def register_format(format: FileFormat) -> None:
    """Lets `sx.open` read another kind of file. It is asked before the formats that are known already."""
    if not isinstance(format, FileFormat):
        raise ConfigError(f"Expected an sx.io.FileFormat, but got {format!r}.")
    _FORMATS[:] = [format, *(known for known in _FORMATS if known.name != format.name)]


def open_source(
    source: Any,
    revision: str | None = None,
    format: NamedFormat = None,
    config: Mapping[str, Any] | None = None,
    stream: bool = False,
) -> Checkpoint:
    """See `shardax.open`."""
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"`config` is the dict that a config.json holds, but got {config!r}.")
    if isinstance(source, Checkpoint):
        if (revision, format, config, stream) != (None, None, None, False):
            raise CheckpointError(
                f"{source.name} is open already, so it takes no revision, format, config or stream."
            )
        return source
    is_path = isinstance(source, (str, os.PathLike))
    found = locate(source) if is_path else None
    if is_path and found is None:
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or source.endswith(".safetensors"):
            raise CheckpointError(
                f"{text_of(source)} does not exist. Give a file, a folder or a Hub name such as 'org/model'."
            )
        from shardax.io.files.hub import hub_folder  # its client is slow to import

        return open_folder(hub_folder(source, revision, stream), None, format, config)
    if revision is not None:
        subject = text_of(source) if is_path else "a dict of arrays"
        raise CheckpointError(f"Only a Hub name has revisions, but {subject} is none.")
    return open_arrays(source, format, config) if found is None else open_folder(*found, format, config)


@collector_paused()
def open_folder(
    folder: Folder, only: str | None, format: NamedFormat, config: Mapping[str, Any] | None
) -> Checkpoint:
    """The checkpoint in a folder, or in `only` one of its files."""
    name = f"{folder.name}/{only}" if only and only != reader.INDEX else folder.name
    kind = next((kind for kind in _FORMATS if kind.matches(folder, only)), None)
    if kind is None:
        raise CheckpointError(
            f"{name} holds no safetensors file and no Orbax checkpoint, only "
            f"{sorted(name for names in folder.listed() for name in names)[:8]}. Known formats are "
            f"{[kind.name for kind in _FORMATS]}."
        )
    views = kind.read(folder, only)
    if isinstance(views, Checkpoint):
        if format is not None:
            raise CheckpointError(f"{views.name} records its own formats, so it takes no `format`.")
        views.config = views.config if config is None else dict(config)
        return views
    beside = reader.side_folder(folder)
    if config is None and beside.has("config.json"):
        config = beside.json("config.json")
    if (
        format is None
        and not (config or {}).get("quantization_config")
        and beside.has("quantize_config.json")
    ):
        format = {"quant_method": "gptq"} | beside.json("quantize_config.json")
    return Checkpoint(
        with_packed_entries(dict(views), config, format, name),
        name=name,
        meters=[folder.meter],
        config=config,
        side_file=lambda name: beside.path(name) if is_inside(name) and beside.has(name) else None,
        side_names=beside.names,
    )
