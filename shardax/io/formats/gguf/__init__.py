"""llama.cpp's GGUF files, whole or split."""

import re
from typing import Any

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder
from shardax.io.formats.gguf.gguf_header import MAGIC, read_file
from shardax.io.formats.header_stream import each, starts_with
from shardax.io.views.checkpoint import Checkpoint, files_of

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


class GgufCheckpoint(Checkpoint):
    """Its keys are the file's own. It has no config, as its `metadata` describes the model and the tokenizer."""

    metadata: dict[str, Any]


def matches(folder: Folder, only: str | None) -> bool:
    return only is not None and starts_with(folder, only, MAGIC)


def read(folder: Folder, only: str | None) -> Checkpoint:
    """Returns the tensors of the file, and of the other parts if it is one of a split model."""
    names = [str(only)]
    if part := _PART.fullmatch(names[0]):
        names = [
            f"{part[1]}-{number:05d}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)
        ] or names
    if missing := [name for name in names if not folder.has(name)]:
        raise CheckpointError(
            f"{folder.name} lacks {len(missing)} parts of {only}: {missing[:8]}. Fetch them."
        )
    parts = each(
        lambda name: read_file(folder.file(name), folder.meter), names, not isinstance(folder, LocalFolder)
    )
    metadata = parts[0][0]
    views = {key: view for _, found in parts for key, view in found.items()}
    count = sum(len(found) for _, found in parts)
    for number, (name, (own, _)) in enumerate(zip(names, parts, strict=True)):
        expected = {"split.no": number, "split.count": len(names), "split.tensors.count": len(views)}
        for key, value in expected.items():
            found = own.get(key, value)
            is_whole = key == "split.count" and type(found) is int and found == 0  # as merging leaves it
            if count > len(views) or type(found) is not int or (found != value and not is_whole):
                raise CheckpointError(
                    f"{folder.name}/{name} has {key} = {str(found)[:20]}, but the files found beside it make that "
                    f"{value}, with {count - len(views)} tensors twice. The parts of a split model must be of one "
                    "model, and keep their names, which end in -00001-of-0000N.gguf."
                )
    checkpoint = GgufCheckpoint(
        views, name=f"{folder.name}/{names[0]}", meters=[folder.meter], **files_of(folder)
    )
    checkpoint.metadata = metadata
    return checkpoint
