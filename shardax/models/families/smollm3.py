"""SmolLM3: Llama in which some layers have no rotary positions."""

import dataclasses

from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_biases,
    read_layer_types,
    read_windows,
)
from shardax.models.layers.feed_forward import Dense
from shardax.models.settings import Settings


def _read(settings: Settings) -> Architecture:
    settings.assume(vocab_size=128256, hidden_size=2048, intermediate_size=11008, num_hidden_layers=36)
    settings.assume(num_attention_heads=16, num_key_value_heads=4, max_position_embeddings=32768)
    settings.assume(tie_word_embeddings=True)
    count = settings.count("num_hidden_layers")
    interval = settings.count("no_rope_layer_interval", 4)
    # Despite its name, the list is 1 for a layer that has rotary positions.
    has_rotary = settings.indices("no_rope_layers") or [(index + 1) % interval for index in range(count)]
    if len(has_rotary) < count:
        raise ConfigError(
            f"no_rope_layers in {settings.where} has {len(has_rotary)} entries for {count} layers."
        )
    window = settings.count("sliding_window", None)
    if not settings.flag("use_sliding_window", False):
        window = None
    kinds = read_layer_types(settings, lambda index: window is not None and not has_rotary[index])
    settings.assume(layer_types=kinds)
    attention = read_attention(settings, theta=2e6, **read_biases(settings))
    dense = Dense(width=settings.count("intermediate_size"), bias=settings.flag("mlp_bias", False))
    layers = []
    for index, layer_window in enumerate(read_windows(settings, window)):
        rotary = attention.rotary if has_rotary[index] else None
        layers.append(Layer(dataclasses.replace(attention, window=layer_window, rotary=rotary), dense))
    return read_architecture(settings, layers)


SMOLLM3 = Family(_read)
