"""The keys and the shapes under which PEFT stores each target's low-rank matrices."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from shardax.errors import ConfigError, MissingSourceError, ShapeMismatchError, ShardaxError, raise_all
from shardax.io.formats.weight_names import ADAPTER, WeightNames
from shardax.models.adapters.low_rank import Adapter
from shardax.models.adapters.modules import WITHIN_ATTENTION, Adaptable
from shardax.models.adapters.peft_config import PeftConfig

WEIGHTS = WeightNames(ADAPTER).single
ROOT = "base_model.model."
MAGNITUDE = "lora_magnitude_vector"


def parameters_among(targets: Mapping[str, Adaptable]) -> list[str]:
    """Lists the bare weights in the order in which PEFT wraps them: gate_up_proj before down_proj."""
    return sorted((name for name, target in targets.items() if target.parameter), reverse=True)


def tensors_of(adapters: Mapping[str, Adapter], targets: Mapping[str, Adaptable]) -> dict[str, np.ndarray]:
    """Returns the tensors that store the adapters of these targets."""
    parameters = parameters_among({name: targets[name] for name in adapters})
    tensors = {}
    for name, (a, b, _) in adapters.items():
        key_a, key_b = _keys_of(name, targets[name], parameters)
        # With experts, the rows of A run over (expert, rank) and the columns of B over (rank, expert).
        tensors[key_a] = a.swapaxes(-1, -2).reshape(-1, a.shape[-2])
        tensors[key_b] = b.T.reshape(b.shape[-1], -1)
    return tensors


def take_adapters(
    tensors: dict[str, np.ndarray], targets: Mapping[str, Adaptable], config: PeftConfig
) -> dict[str, Adapter]:
    """Takes the adapter of each target that has one out of `tensors`."""
    ends = tuple(f".{end}" for end in config.parameters)
    parameters = [name for name in parameters_among(targets) if f".{name}".endswith(ends)]
    adapters: dict[str, Adapter] = {}
    problems: list[ShardaxError] = []
    for name, target in targets.items():
        if len(target.shape) > 2 and name not in parameters:
            continue
        # A router is stored alike as a bare weight and as the module that it once was.
        wrapped = [name] if target.parameter and name not in parameters else parameters
        for spelling in dict.fromkeys((name, target.stored or name)):
            keys = _keys_of(spelling, target, wrapped)
            if not any(key in tensors for key in keys):
                continue
            pair = {key: tensors.pop(key, None) for key in keys}
            try:
                adapters[name] = _adapter(spelling, target, pair, config)
            except ShardaxError as error:
                problems.append(error)
    raise_all(problems)
    return adapters


def take_magnitudes(
    tensors: dict[str, np.ndarray], targets: Mapping[str, Adaptable]
) -> dict[str, np.ndarray]:
    """Takes DoRA's magnitude of each of `targets` out of `tensors`."""
    magnitudes = {}
    for name, target in targets.items():
        keys = [
            f"{spelling}.{MAGNITUDE}{end}" for spelling in (name, target.stored) for end in ("", ".weight")
        ]
        key = next((key for key in keys if key in tensors), None)
        if key is None:
            raise MissingSourceError(f"The config sets use_dora, but {WEIGHTS} lacks {ROOT + keys[0]!r}.")
        if tensors[key].shape != target.shape[-1:]:
            raise ShapeMismatchError(
                f"{name} needs {ROOT + key!r} to be {target.shape[-1:]}, but it is {tensors[key].shape}. "
                "Is this the adapter's base model?"
            )
        magnitudes[name] = tensors.pop(key)
    return magnitudes


def _keys_of(name: str, target: Adaptable, parameters: Sequence[str]) -> tuple[str, str]:
    """Returns the keys of A and B. PEFT wraps a module once for each adapted parameter, the first innermost."""
    if target.embedding:
        return f"{name}.lora_embedding_A", f"{name}.lora_embedding_B"
    if name in parameters:
        owner = name.rpartition(".")[0]
        later = parameters[parameters.index(name) + 1 :]
        wrappers = sum(other.rpartition(".")[0] == owner for other in later)
        name = owner + ".base_layer" * wrappers
    return f"{name}.lora_A.weight", f"{name}.lora_B.weight"


def _adapter(
    name: str, target: Adaptable, pair: Mapping[str, np.ndarray | None], config: PeftConfig
) -> Adapter:
    *experts, inputs, outputs = target.shape
    if experts and not (config.lays_out_experts or target.transposed):
        raise ConfigError(f"{name} is adapted in the layout of a PEFT before 0.19, which is not implemented.")
    rank, scale = config.rank_and_scale(name.removesuffix(WITHIN_ATTENTION))
    stacked = rank * math.prod(experts)
    found = []
    shapes = ((stacked, inputs), (outputs, stacked))
    for (key, tensor), shape in zip(pair.items(), shapes, strict=True):
        if tensor is None:
            raise MissingSourceError(
                f"{WEIGHTS} has only half of the adapter of {name}: it lacks {ROOT + key!r}."
            )
        if tensor.shape != shape:
            raise ShapeMismatchError(
                f"{name} at rank {rank} needs {ROOT + key!r} to be {shape}, but it is {tensor.shape}. "
                "Is this the adapter's base model?"
            )
        found.append(tensor)
    a = found[0].reshape(*experts, rank, inputs).swapaxes(-1, -2)
    b = found[1].reshape(outputs, rank, *experts[::-1]).T
    return Adapter(a, b, scale)
