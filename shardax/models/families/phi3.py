"""Phi-3: Llama with fused projections, and perhaps partial or long rotary positions."""

import dataclasses

from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.families.shared_rules import Fused, fused_rules, standard_rules
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_uniform_windows,
    read_window,
)
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.rotary import TRAINED_LENGTH
from shardax.models.settings import Settings, read_in_two_ways
from shardax.planning.rules import Rule


def _read(settings: Settings) -> Architecture:
    rope = settings.section("rope_scaling") | settings.section("rope_parameters")
    if "yarn" in rope.values():
        raise ConfigError(
            f"{settings.where} has the rope type 'yarn', which early Phi-3 configs used for 'longrope'. "
            "Change it to 'longrope'."
        )
    trained = rope.get(TRAINED_LENGTH) or 4096
    if trained != 4096 and TRAINED_LENGTH not in settings.values:
        raise read_in_two_ways(
            settings,
            f"{TRAINED_LENGTH} only among the rope settings",
            written=f"the long factors apply after {trained} tokens",
            transformers="applies them after 4096",
            advice="Give the length that you mean at the top level",
        )
    settings.assume(**{TRAINED_LENGTH: trained})
    attention = read_attention(settings, fraction=1.0)
    dense = Dense(width=settings.count("intermediate_size"))
    windows = read_uniform_windows(settings, read_window(settings))
    layers = [Layer(dataclasses.replace(attention, window=window), dense) for window in windows]
    return read_architecture(settings, layers, epsilon=1e-5)


def _fused(architecture: Architecture) -> list[Fused]:
    attention = architecture.layers[0].mixer
    assert isinstance(attention, Attention)
    heads = (attention.heads, attention.kv_heads, attention.kv_heads)
    return [
        Fused("self_attn.qkv_proj", tuple(f"self_attn.{name}_proj" for name in "qkv"), heads),
        Fused("mlp.gate_up_proj", ("mlp.gate_proj", "mlp.up_proj"), (1, 1)),
    ]


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    return standard_rules(form) | fused_rules(form, _fused(architecture))


PHI3 = Family(_read, _rules, fused=_fused)
