"""The adapters that mlx-lm trains: `<module>.lora_a` and `lora_b`, with one scale for all."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax.errors import MissingSourceError, ShapeMismatchError, ShardaxError, UnusedSourceError, raise_all
from shardax.models.adapters.expert_names import among_experts
from shardax.models.adapters.peft_config import FILE
from shardax.models.adapters.peft_modules import Adapter, Modules
from shardax.models.settings import Settings
from shardax.nn.sites import Site

WEIGHTS = "adapters.safetensors"


def is_mlx(config: Mapping[str, Any]) -> bool:
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def read(
    config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], modules: Modules, sites: Mapping[str, Site]
) -> tuple[dict[str, Adapter], float]:
    """The adapter of each layer, by path, and their dropout."""
    settings = Settings(config, FILE)
    settings.choice("fine_tune_type", ("lora",), "lora")
    parameters = Settings(settings.section("lora_parameters"), f"lora_parameters of {FILE}")
    scale = parameters.number("scale")
    dropout = parameters.number("dropout") if parameters.values.get("dropout") else 0.0
    of_modules: dict[str, Adapter] = {}
    of_experts: dict[str, Adapter] = {}
    problems: list[ShardaxError] = []
    for name in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", key) for key in tensors):
        a, b = (tensors.get(f"{name}.lora_{side}") for side in "ab")
        found, (path, _) = modules.find(name), among_experts(name)
        if name in tensors or (found is None and path not in sites):
            problems.append(
                UnusedSourceError(
                    f"{name!r} in {WEIGHTS} adapts no layer of this model. Is it the right base?"
                )
            )
            continue
        if a is None or b is None:
            problems.append(MissingSourceError(f"{WEIGHTS} has only half of the adapter of {name}."))
            continue
        if path in sites:
            a, b = (x.swapaxes(-1, -2) if x.ndim > 2 else x for x in (a, b))
            shape, of_experts[path] = sites[path].shape, (a, b, scale)
        else:
            shape, of_modules[str(found)] = modules.targets[str(found)].shape, (a, b, scale)
        if a.shape[:-1] != shape[:-1] or b.shape != (*shape[:-2], *a.shape[-1:], shape[-1]):
            problems.append(
                ShapeMismatchError(
                    f"{name} is {shape}, but its adapter in {WEIGHTS} is {a.shape} by {b.shape}. Is this its base?"
                )
            )
    raise_all(problems)
    return modules.incoming(of_modules) | of_experts, dropout
