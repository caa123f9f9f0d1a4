"""Saving and loading LoRA adapters in PEFT's format."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.experimental import multihost_utils

from shardax import distributed
from shardax.errors import (
    ConfigError,
    ExportError,
    MissingSourceError,
    ShapeMismatchError,
    ShardaxError,
    ShardaxWarning,
    UnusedSourceError,
    raise_all,
)
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import unshard
from shardax.models.adapters import peft_files
from shardax.models.adapters.peft_config import PeftConfig, config_values
from shardax.models.adapters.peft_files import WEIGHTS
from shardax.models.adapters.peft_modules import Adapter, PeftModule, peft_modules
from shardax.models.decoder import Decoder
from shardax.nn.adapter import LoRA, adapter_of
from shardax.nn.lora import with_adapters

Model = TypeVar("Model")

_ROOT = "base_model.model."
_DECODER_ROOTS = ("model.", "model.language_model.", "language_model.model.")


def save_adapter(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters of `model`, in any layout, as a folder that PEFT loads. All processes call it."""
    with distributed.together():
        peft_files.write(folder, *_as_peft(model))


def _as_peft(model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors."""
    modules, adapters = peft_modules(model), {}
    for name, module in modules.items():
        held = {path: adapter_of(layer) for path, layer in module.layers.items()}
        own = {path: _on_host(lora) for path, lora in held.items() if lora is not None}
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
    causal = isinstance(model, Decoder)
    if causal and model.architecture.labels:
        warnings.warn(
            "The adapters are saved without the head `score`. To keep it, call sx.nn.merge_lora and "
            "sx.save_pretrained, or sx.save.",
            ShardaxWarning,
            stacklevel=3,
        )
    source = model.origin.checkpoint if causal and model.origin is not None else None
    config = config_values(sizes, parameters, causal, None if source is None else source.name)
    return config, tensors


def load_adapter(model: Model, source: str | os.PathLike[str] | Checkpoint) -> Model:
    """A new model with PEFT adapters, laid out as their layers are. It shares the weights.

    `source` is the adapter's folder, or `sx.open(name)` for one on the Hub.
    """
    config, tensors = peft_files.read(source)
    roots = (
        root for root in _DECODER_ROOTS if any(key.startswith(f"{_ROOT}{root}layers.") for key in tensors)
    )
    modules = peft_modules(model, next(roots, None))
    ends = tuple(f".{end}" for end in config.parameters)
    parameters = [name for name, module in modules.items() if module.parameter and f".{name}".endswith(ends)]

    adapters: dict[str, Adapter] = {}
    problems: list[ShardaxError] = []
    for name, module in modules.items():
        stacked = len(module.shape) > 2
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
            f"{key!r} in {WEIGHTS} adapts no linear or expert layer of this model. Is it the right base?"
        )
        for key in tensors
    ]
    raise_all(problems)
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
    stacked = rank * math.prod(experts)
    for (key, tensor), shape in zip(pair.items(), ((stacked, inputs), (outputs, stacked)), strict=True):
        if tensor is None:
            raise MissingSourceError(f"{WEIGHTS} has only half of the adapter of {name}: it lacks {key!r}.")
        if tensor.shape != shape:
            raise ShapeMismatchError(
                f"{name} at rank {rank} needs {key!r} to be {shape}, but it is {tensor.shape}. "
                "Is this the adapter's base model?"
            )
    a, b = pair.values()
    a, b = a.reshape(*experts, rank, inputs).swapaxes(-1, -2), b.reshape(outputs, rank, *experts[::-1]).T
    return a, b, scale


def _on_host(lora: LoRA) -> Adapter:
    if is_abstract(lora.a.get_raw_value()):
        raise ExportError("Saving needs real adapters, but these have only shapes.")
    distributed.barrier()
    whole = unshard(lora)
    a, b = (
        np.asarray(matrix)
        if matrix.is_fully_addressable
        else multihost_utils.process_allgather(matrix, tiled=True)
        for matrix in (whole.a.get_value(), whole.b.get_value())
    )
    return a, b, whole.scale
