"""The two files of an adapter."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from shardax import distributed
from shardax.errors import CheckpointError, ExportError
from shardax.io.files.json_text import parse_json
from shardax.io.files.locations import locate, text_of
from shardax.io.files.publisher import Draft, published
from shardax.io.formats.detect import open_folder
from shardax.io.formats.safetensors.header import read_header
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.adapters import mlx_adapters
from shardax.models.adapters.peft_config import FILE
from shardax.planning.exporter import _folder_at as export_folder

WEIGHTS = "adapter_model.safetensors"
_OLDER_WEIGHTS = "adapter_model.bin"


def write(folder: str | os.PathLike[str], config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Replaces both files in `folder` at once. Every process must call it."""

    def verify(draft: Draft) -> None:
        read_header(draft.folder.file(WEIGHTS), draft.folder.meter)

    with published(
        export_folder(folder), replaced=lambda _: (), verify=verify, entries=(WEIGHTS,), error=ExportError
    ) as draft:
        if distributed.process_index() == 0:
            draft.folder.write(WEIGHTS, safetensors.numpy.save(tensors, {"format": "pt"}))
            draft.folder.write(FILE, json.dumps(config, indent=2).encode())


def read(source: str | os.PathLike[str] | Checkpoint) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors of the adapter in a folder or an open checkpoint."""
    checkpoint = source if isinstance(source, Checkpoint) else _open(source)
    if (file := checkpoint.side_file(FILE)) is None:
        raise CheckpointError(f"{checkpoint.name} has no {FILE} beside it, so its scale is unknown.")
    try:
        config = parse_json(file.read_bytes(), str(file))
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}.") from error
    if not checkpoint:
        raise CheckpointError(f"{checkpoint.name} holds no tensors.")
    return config, {key: read_box(view) for key, view in checkpoint.items()}


def _open(source: Any) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(
            f"Expected the adapter's folder after the model, not a {type(source).__name__}."
        )
    folder, only = locate(source) or (None, None)
    weights = (
        next(filter(folder.has, (WEIGHTS, _OLDER_WEIGHTS, mlx_adapters.WEIGHTS)), None)
        if folder and not only
        else None
    )
    if folder is None or weights is None:
        raise CheckpointError(
            f"{text_of(source)} is no folder with {FILE} and {WEIGHTS} or {mlx_adapters.WEIGHTS}. "
            "For one on the Hub, pass sx.open(name)."
        )
    return open_folder(folder, weights, None, {})  # a config.json beside it is the base model's
