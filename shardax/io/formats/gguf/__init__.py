"""llama.cpp's GGUF files, whole or split."""

import re
from collections.abc import Mapping

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder
from shardax.io.formats.gguf.gguf_header import MAGIC, read_file
from shardax.io.formats.header_stream import each, starts_with
from shardax.io.views.checkpoint import Checkpoint, files_of
from shardax.io.views.view import View

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


class GgufCheckpoint(Checkpoint):
    """A GGUF model under the file's own keys. In place of a config, `metadata` describes it and its tokenizer."""

    metadata: dict[str, Parsed]


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the file starts as GGUF does."""
    return only is not None and starts_with(folder, only, MAGIC)


def read(folder: Folder, only: str | None) -> Checkpoint:
    """Returns the tensors of the file, and of the other parts if it is one of a split model."""
    names = _part_names(str(only))
    if missing := [name for name in names if not folder.has(name)]:
        raise CheckpointError(
            f"{folder.name} lacks {len(missing)} parts of {only}: {missing[:8]}. Fetch them."
        )
    remote = not isinstance(folder, LocalFolder)
    parts = each(lambda name: read_file(folder.file(name), folder.meter), names, remote)
    views: dict[str, View] = {}
    repeated = 0
    for _, own_views in parts:
        repeated += len(own_views.keys() & views.keys())
        views |= own_views
    for number, (name, (metadata, _)) in enumerate(zip(names, parts, strict=True)):
        expected = {"split.no": number, "split.count": len(names), "split.tensors.count": len(views)}
        _check_part(f"{folder.name}/{name}", metadata, expected, repeated)
    checkpoint = GgufCheckpoint(
        views, name=f"{folder.name}/{names[0]}", meters=[folder.meter], **files_of(folder)
    )
    checkpoint.metadata, _ = parts[0]
    return checkpoint


def _part_names(name: str) -> list[str]:
    """Returns the names of all parts of the split model that `name` belongs to, or just `name`."""
    match = _PART.fullmatch(name)
    if match is None or int(match[2]) == 0:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05d}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def _check_part(
    name: str, metadata: Mapping[str, Parsed], expected: Mapping[str, int], repeated: int
) -> None:
    """Raises unless what a part says about the split is `expected`, and no tensor is `repeated`."""
    for key, value in expected.items():
        found = metadata.get(key, value)
        allowed = (value, 0) if key == "split.count" else (value,)  # merging the parts leaves a count of 0
        if repeated or type(found) is not int or found not in allowed:
            raise CheckpointError(
                f"{name} has {key} = {str(found)[:20]}, but the files found beside it make that "
                f"{value}, with {repeated} tensors twice. The parts of a split model must be of one "
                "model, and keep their names, which end in -00001-of-0000N.gguf."
            )
