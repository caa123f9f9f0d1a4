"""Reading an adapter's files."""

import dataclasses
import os
from collections.abc import Mapping

import numpy as np

from shardax.aliases import Parsed
from shardax.dtypes import is_float
from shardax.errors import CheckpointError
from shardax.io.files.json_text import parse_json
from shardax.io.files.locations import locate, text_of
from shardax.io.formats import side_files
from shardax.io.formats.detect import open_folder
from shardax.io.formats.pytorch import zero
from shardax.io.formats.weight_names import MLX_ADAPTER
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint, Scalar
from shardax.models.adapters.peft_config import FILE
from shardax.models.adapters.peft_tensors import ROOT, WEIGHTS
from shardax.models.adapters.trainer_states import as_adapter

DROPOUT = "lora_dropout."
"""The prefix, among an adapter's scalars, of a target's dropout rate where that differs from the config's."""

_BESIDE_A_TOWER = "model.language_model."
_OLDER_WEIGHTS = "adapter_model.bin"


@dataclasses.dataclass(frozen=True)
class AdapterFiles:
    """An adapter's `config`, its `tensors` by their keys without PEFT's prefix, and what lies beside them."""

    config: dict[str, Parsed]
    tensors: dict[str, np.ndarray]
    scalars: dict[str, Scalar]
    side_files: dict[str, bytes]


def read(
    source: str | os.PathLike[str] | Checkpoint, config: Mapping[str, Parsed] | None, name: str | None
) -> AdapterFiles:
    """Reads the adapter in a folder or an open checkpoint. Its low-rank matrices are widened to float32."""
    checkpoint = as_adapter(source if isinstance(source, Checkpoint) else _open(source), config, name)
    files = side_files.of(checkpoint)
    config = parse_json(files.pop(FILE), f"{FILE} beside {checkpoint.name}")
    if not checkpoint:
        raise CheckpointError(f"{checkpoint.name} holds no tensors.")
    if unread := checkpoint.unread:
        raise CheckpointError(
            f"{checkpoint.name} has tensors that cannot be read: {unread}. Save it as safetensors."
        )
    tensors = {}
    for key, view in checkpoint.items():
        is_narrow = ".lora_" in key and is_float(view.dtype) and view.dtype.itemsize < 4
        if is_narrow:
            view = view.astype(np.float32)
        tensors[key.removeprefix(ROOT)] = read_box(view)
    for key in [key for key in tensors if key.startswith(_BESIDE_A_TOWER)]:
        without_tower = key.replace(_BESIDE_A_TOWER, "model.", 1)
        if np.array_equal(tensors[key], tensors.get(without_tower, ())):
            del tensors[key]  # it is there for both of the classes that load its base
    return AdapterFiles(config, tensors, checkpoint.scalars, files)


def _open(source: object) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(
            f"Expected the adapter's folder after the model, not a {type(source).__name__}."
        )
    folder, only = locate(source) or (None, None)
    if folder is None or not any(folder.listed()):
        raise CheckpointError(
            f"{text_of(source)} is no folder with {FILE} and {WEIGHTS} or {MLX_ADAPTER}. "
            "For one on the Hub, pass sx.open(name)."
        )
    if only is None and not zero.matches(
        folder, None
    ):  # beside ZeRO's shards, the adapter's file may be empty
        only = next(filter(folder.has, (WEIGHTS, _OLDER_WEIGHTS, MLX_ADAPTER)), None)
    return open_folder(folder, only, None, {})  # a config.json beside it is the base model's
