"""What PEFT calls a model's modules and an adapter's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardax.errors import (
    ConfigError,
)
from shardax.models.adapters.peft_modules import Modules, OwnModules, Target
from shardax.models.adapters.plan_modules import PlanModules
from shardax.models.adapters.whole_weights import (
    Sources,
    sources_of_decoder,
    sources_of_plan,
)
from shardax.models.decoder import Decoder
from shardax.nn.sites import Site
from shardax.planning.plans import Plan

ROOT = "base_model.model."
_DECODER_ROOTS = ("model.", "model.language_model.", "language_model.model.")


def checked_plan(plan: Any) -> Plan | None:
    if not isinstance(plan, Plan | None):
        raise ConfigError(
            f"`plan` is the result of sx.plan that loaded the model, but is a {type(plan).__name__}."
        )
    return plan


def root_of(model: Any, plan: Plan | None, keys: Any = ()) -> str | None:
    """For a built-in decoder, what comes before `layers.` in the adapter's keys."""
    if plan is not None or not isinstance(model, Decoder) or model.origin is None:
        return None
    starts = ((root, (f"{root}layers.", f"{root}embed_tokens.")) for root in _DECODER_ROOTS)
    return next(
        (root for root, own in starts if any(key.startswith(own) for key in keys)), model.origin.family.root
    )


def modules_of(model: Any, sites: Mapping[str, Site], plan: Plan | None, root: str | None) -> Modules:
    return OwnModules(model, sites, root) if plan is None else PlanModules(sites, sources_of_plan(plan))


def sources_of(model: Any, plan: Plan | None, root: str | None) -> Sources:
    if plan is not None:
        return sources_of_plan(plan)
    return Sources({}, {}) if root is None else sources_of_decoder(model, root)


def keys_of(name: str, target: Target, parameters: Sequence[str]) -> tuple[str, str]:
    """PEFT wraps a module once for each of its adapted `parameters`, the first innermost."""
    if target.embedding:
        return f"{name}.lora_embedding_A", f"{name}.lora_embedding_B"
    if name in parameters:
        owner = name.rpartition(".")[0]
        later = [
            other for other in parameters[parameters.index(name) + 1 :] if other.rpartition(".")[0] == owner
        ]
        name = owner + ".base_layer" * len(later)
    return f"{name}.lora_A.weight", f"{name}.lora_B.weight"


def as_loaded(key: str, sources: Sources) -> str:
    module, dot, suffix = key.rpartition(".")
    return sources.loaded(module) + dot + suffix
