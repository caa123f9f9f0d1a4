"""The two files of a PEFT adapter."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from shardax.errors import CheckpointError, ExportError
from shardax.io.files.folder import PathFolder, as_path
from shardax.io.formats.safetensors.header import parse_json
from shardax.io.formats.safetensors.reader import open_safetensors
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.adapters.peft_config import FILE, PeftConfig

WEIGHTS = "adapter_model.safetensors"


def write(folder: str | os.PathLike[str], config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Replaces the files in `folder` only once both are whole. Every process must call it."""
    path = as_path(folder) if isinstance(folder, str | os.PathLike) else None
    if not isinstance(path, Path):
        raise ExportError(
            f"An adapter needs a local folder, but {folder} is none. Save to one, then copy it."
        )
    try:
        if jax.process_index() == 0:
            path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path, prefix=".partial-") as staging:
                Path(staging, WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
                Path(staging, FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
                for name in (WEIGHTS, FILE):
                    Path(staging, name).replace(path / name)
    except OSError as error:
        raise ExportError(f"The adapter could not be written to {folder}: {error}") from error
    finally:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("shardax.save_adapter")


def read(source: str | os.PathLike[str] | Checkpoint) -> tuple[PeftConfig, dict[str, np.ndarray]]:
    """The config and the tensors of the adapter in a folder or an open checkpoint."""
    checkpoint = source if isinstance(source, Checkpoint) else _open(source)
    if (file := checkpoint.side_file(FILE)) is None:
        raise CheckpointError(f"{checkpoint.name} has no {FILE} beside it, so its scale is unknown.")
    try:
        config = PeftConfig.read(parse_json(file.read_bytes(), str(file)))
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
    folder = PathFolder(as_path(source))
    if not folder.has(WEIGHTS):
        raise CheckpointError(
            f"{folder.name} is no folder with {FILE} and {WEIGHTS}. For one on the Hub, pass sx.open(name)."
        )
    return open_safetensors(folder, WEIGHTS, None, {})  # a config.json beside it is the base model's
