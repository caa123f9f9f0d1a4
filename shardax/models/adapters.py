"""Saving and loading LoRA adapters in PEFT's format."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx
from jax.experimental import multihost_utils

from shardax.errors import (
    CheckpointError,
    ConfigError,
    ExportError,
    MissingSourceError,
    ShapeMismatchError,
    ShardaxError,
    UnusedSourceError,
    raise_all,
)
from shardax.layouts.sharding import unshard
from shardax.models import peft_config
from shardax.models.decoder import Decoder
from shardax.models.peft_config import PeftConfig, config_values
from shardax.models.peft_modules import Adapter, PeftModule, peft_modules
from shardax.nn.lora import with_adapters

Model = TypeVar("Model")

_WEIGHTS = "adapter_model.safetensors"
_ROOT = "base_model.model."


def save_adapter(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters of `model`, in any layout, as a folder that PEFT loads. All processes call it."""
    modules, adapters = peft_modules(model), {}
    for name, module in modules.items():
        own = {path: _on_host(layer.lora) for path, layer in module.layers.items() if hasattr(layer, "lora")}
        if own:
            adapters[name] = module.joined(own)
    if not adapters:
        raise ExportError("The model has no adapter to save. Add one with sx.nn.add_lora.")
    parameters = [name for name in adapters if modules[name].parameter]
    tensors = {}
    for name, (a, b, _) in adapters.items():
        key_a, key_b = _keys(name, parameters)
        # With experts, the rows of A run over (expert, rank) and the columns of B over (rank, expert).
        tensors[key_a] = np.ascontiguousarray(a.swapaxes(-1, -2).reshape(-1, a.shape[-2]))
        tensors[key_b] = np.ascontiguousarray(b.T.reshape(b.shape[-1], -1))
    sizes = {name: (a.shape[-1], scale) for name, (a, _, scale) in adapters.items()}
    config = config_values(sizes, parameters, causal=isinstance(model, Decoder))
    if jax.process_index() == 0:
        weights = safetensors.numpy.save(tensors, {"format": "pt"})
        _write(Path(folder), {_WEIGHTS: weights, peft_config.FILE: json.dumps(config, indent=2).encode()})
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("shardax.save_adapter")


def load_adapter(model: Model, folder: str | os.PathLike[str]) -> Model:
    """A new model with the adapters of a PEFT folder, laid out as their layers are. It shares the weights."""
    config, tensors = _read(Path(folder))
    modules = peft_modules(model)
    if any(
        key.startswith(f"{_ROOT}model.language_model.") for key in tensors
    ):  # trained beside a vision tower
        modules = {
            name.replace("model.layers.", "model.language_model.layers."): m for name, m in modules.items()
        }
    ends = tuple(f".{end}" for end in config.parameters)
    parameters = [name for name, module in modules.items() if module.parameter and f".{name}".endswith(ends)]

    adapters: dict[str, Adapter] = {}
    problems: list[ShardaxError] = []
    for name, module in modules.items():
        stacked = len(module.shape) == 3
        keys = _keys(name, parameters if stacked else [name] * module.parameter)
        if (stacked and name not in parameters) or not any(key in tensors for key in keys):
            continue
        try:
            adapters |= module.parted(
                _adapter(name, module, {key: tensors.pop(key, None) for key in keys}, config)
            )
        except ShardaxError as error:
            problems.append(error)
    problems += [
        UnusedSourceError(
            f"{key!r} in {_WEIGHTS} adapts no linear or expert layer of this model. Is it the right base?"
        )
        for key in tensors
    ]
    raise_all(problems)
    if not adapters:
        raise CheckpointError(f"{Path(folder) / _WEIGHTS} holds no tensors.")
    return with_adapters(model, adapters)


def _keys(name: str, parameters: Sequence[str]) -> tuple[str, str]:
    """PEFT wraps a module once for each of its adapted `parameters`, the first innermost."""
    if name in parameters:
        owner = name.rpartition(".")[0]
        later = [
            other for other in parameters[parameters.index(name) + 1 :] if other.rpartition(".")[0] == owner
        ]
        name = owner + ".base_layer" * len(later)
    return f"{_ROOT}{name}.lora_A.weight", f"{_ROOT}{name}.lora_B.weight"


def _adapter(name: str, module: PeftModule, pair: Mapping[str, Any], config: PeftConfig) -> Adapter:
    *experts, inputs, outputs = module.shape
    if experts and not config.lays_out_experts:
        raise ConfigError(f"{name} is adapted in the layout of a PEFT before 0.19, which is not implemented.")
    rank, scale = config.rank_and_scale(name)
    stacked = rank * (experts[0] if experts else 1)
    for (key, tensor), shape in zip(pair.items(), ((stacked, inputs), (outputs, stacked)), strict=True):
        if tensor is None:
            raise MissingSourceError(f"{_WEIGHTS} has only half of the adapter of {name}: it lacks {key!r}.")
        if tensor.shape != shape:
            raise ShapeMismatchError(
                f"{name} at rank {rank} needs {key!r} to be {shape}, but it is {tensor.shape}. "
                "Is this the adapter's base model?"
            )
    a, b = pair.values()
    return a.reshape(*experts, rank, inputs).swapaxes(-1, -2), b.reshape(outputs, rank, *experts).T, scale


def _on_host(lora: nnx.Module) -> Adapter:
    whole: Any = unshard(lora)
    a, b = (
        np.asarray(matrix)
        if matrix.is_fully_addressable
        else multihost_utils.process_allgather(matrix, tiled=True)
        for matrix in (whole.a.get_value(), whole.b.get_value())
    )
    return a, b, whole.scale


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces `files` in `folder` only once all of them are whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
            for name, content in files.items():
                (Path(staging) / name).write_bytes(content)
            for name in files:
                (Path(staging) / name).replace(folder / name)
    except OSError as error:
        raise ExportError(f"The adapter could not be written to {folder}: {error}") from error


def _read(folder: Path) -> tuple[PeftConfig, dict[str, np.ndarray]]:
    try:
        values = json.loads((folder / peft_config.FILE).read_text(encoding="utf-8-sig"))
        tensors = safetensors.numpy.load_file(folder / _WEIGHTS)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{folder} must hold a readable {peft_config.FILE} and {_WEIGHTS}: {error}"
        ) from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{folder / peft_config.FILE} must hold an object, but holds {values!r}.")
    return PeftConfig.read(values), tensors
