"""Mistral 3: a Mistral or a Ministral 3 beside a vision tower. Ministral 3 scales up the queries of late positions."""

import dataclasses

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import BESIDE_A_VISION_TOWER, LIKE_LLAVA
from shardax.models.families.llama import MISTRAL
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_uniform_windows,
    read_window,
)
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.rotary import TRAINED_LENGTH, QueryGain, rope_settings
from shardax.models.settings import Settings

_BETA = "llama_4_scaling_beta"
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    TRAINED_LENGTH: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


def _read_ministral3(settings: Settings) -> Architecture:
    settings.assume(vocab_size=131072, hidden_size=4096, intermediate_size=14336, num_hidden_layers=34)
    settings.assume(
        num_attention_heads=32, num_key_value_heads=8, head_dim=128, max_position_embeddings=262144
    )
    if not settings.section("rope_scaling") and not settings.section("rope_parameters"):
        settings.values = {**settings.values, "rope_parameters": _YARN}
    rope = rope_settings(settings)
    gain = None
    if rope.values.get(_BETA):
        gain = QueryGain(rope.number(_BETA), rope.count(TRAINED_LENGTH))
    others = {name: value for name, value in rope.values.items() if name != _BETA}
    rope_without_gain = Settings({"rope_parameters": others}, settings.where)
    attention = read_attention(settings, rope=rope_without_gain, query_gain=gain)
    dense = Dense(width=settings.count("intermediate_size"))
    windows = read_uniform_windows(settings, read_window(settings))
    layers = [Layer(dataclasses.replace(attention, window=window), dense) for window in windows]
    return read_architecture(settings, layers, epsilon=1e-5)


def _read(settings: Settings) -> Architecture:
    is_ministral = settings.choice("model_type", ("mistral", "ministral3"), "mistral") == "ministral3"
    return _read_ministral3(settings) if is_ministral else MISTRAL.read(settings)


MINISTRAL3 = Family(_read_ministral3)
MISTRAL3 = Family(_read, form=LIKE_LLAVA, root=BESIDE_A_VISION_TOWER)
