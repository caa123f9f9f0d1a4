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
    read_even_windows,
    read_window,
)
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.settings import Settings, warn_unlike_transformers
from shardax.planning.rules import Rule

_TRAINED_LENGTH = "original_max_position_embeddings"


def _read(settings: Settings) -> Architecture:
    if "yarn" in (settings.section("rope_scaling") | settings.section("rope_parameters")).values():
        raise ConfigError(
            f"{settings.where} has the rope type 'yarn', which early Phi-3 configs used for 'longrope'. "
            "Change it to 'longrope'."
        )
    rope = settings.section("rope_scaling") | settings.section("rope_parameters")
    trained = rope.get(_TRAINED_LENGTH) or 4096
    if trained != 4096 and _TRAINED_LENGTH not in settings.values:
        warn_unlike_transformers(
            settings, f"{_TRAINED_LENGTH} only among the rope settings", "copy it to the top level"
        )
    settings.assume(**{_TRAINED_LENGTH: trained})
    attention, dense = (
        read_attention(settings, fraction=1.0),
        Dense(width=settings.count("intermediate_size")),
    )
    windows = read_even_windows(settings, read_window(settings))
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
