"""Mixtral: Mistral with routed experts."""

import dataclasses

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.families.shared_rules import expert_rules, layer_key, standard_rules
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_expert_count,
    read_uniform_windows,
    read_window,
)
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings
from shardax.planning.rules import Rule, first_of

BLOCKS = ("block_sparse_moe", "mlp")
"""The module of the router and the experts, in a published checkpoint and in a loaded model."""


def _read(settings: Settings) -> Architecture:
    attention = read_attention(settings, theta=1e6)
    routed = Routed(
        experts=read_expert_count(settings),
        active=settings.count("num_experts_per_tok", 2),
        width=settings.count("intermediate_size"),
    )
    windows = read_uniform_windows(settings, read_window(settings))
    layers = [Layer(dataclasses.replace(attention, window=window), routed) for window in windows]
    return read_architecture(settings, layers, epsilon=1e-5)


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    rules = standard_rules(form)
    if form.experts != "fused":  # transformers renames the block to `mlp` when it fuses the experts
        rules |= expert_rules(form, "block_sparse_moe", separate=("w1", "w3", "w2"))
    routers = (layer_key(form, f"{block}.gate.weight").T for block in BLOCKS)
    return rules | {"layers.{i}.mlp.gate.kernel": first_of(*routers)}


MIXTRAL = Family(_read, _rules)
