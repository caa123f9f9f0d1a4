"""The adapters that mlx-lm trains: `<module>.lora_a` and `lora_b`, with one scale for all."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import MissingSourceError, ShapeMismatchError, ShardaxError, raise_all
from shardax.io.formats.weight_names import MLX_ADAPTER
from shardax.models.adapters.low_rank import Adapter
from shardax.models.adapters.modules import Adaptable
from shardax.models.adapters.peft_config import FILE
from shardax.models.settings import Settings


@dataclasses.dataclass(frozen=True)
class MlxConfig:
    """What loading needs of an adapter's config."""

    scale: float
    dropout: float

    @classmethod
    def read(cls, values: Mapping[str, Parsed]) -> Self:
        """Returns the config in `values`, if it describes plain LoRA."""
        settings = Settings(values, FILE)
        settings.choice("fine_tune_type", ("lora",), "lora")
        parameters = Settings(settings.section("lora_parameters"), f"lora_parameters of {FILE}")
        dropout = parameters.number("dropout") if parameters.values.get("dropout") else 0.0
        return cls(parameters.number("scale"), dropout)


def is_mlx(config: Mapping[str, Parsed]) -> bool:
    """Tells whether mlx-lm wrote this adapter_config.json."""
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def take_adapters(
    tensors: dict[str, np.ndarray], targets: Mapping[str, Adaptable], config: MlxConfig
) -> dict[str, Adapter]:
    """Takes the adapter of each target that has one out of `tensors`."""
    adapters = {}
    problems: list[ShardaxError] = []
    for name, target in targets.items():
        has_loaded_name = f"{name}.lora_a" in tensors or f"{name}.lora_b" in tensors
        module = name if has_loaded_name else target.stored
        a = tensors.pop(f"{module}.lora_a", None)
        b = tensors.pop(f"{module}.lora_b", None)
        if a is None and b is None:
            continue
        if a is None or b is None:
            problems.append(MissingSourceError(f"{MLX_ADAPTER} has only half of the adapter of {module}."))
            continue
        a = _inputs_first(a)
        b = _inputs_first(b)
        shape = target.shape
        if a.shape[:-1] != shape[:-1] or b.shape != (*shape[:-2], *a.shape[-1:], shape[-1]):
            problems.append(
                ShapeMismatchError(
                    f"{module} is {shape}, but its adapter in {MLX_ADAPTER} is {a.shape} by {b.shape}. "
                    "Is this its base?"
                )
            )
        adapters[name] = Adapter(a, b, config.scale)
    raise_all(problems)
    return adapters


def _inputs_first(matrix: np.ndarray) -> np.ndarray:
    """Transposes the matrices of a stack of experts, which mlx-lm alone stores outputs first."""
    return matrix.swapaxes(-1, -2) if matrix.ndim > 2 else matrix
