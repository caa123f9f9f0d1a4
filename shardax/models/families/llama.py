"""Llama and Mistral."""

import dataclasses

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_biases,
    read_window,
    read_windows,
)
from shardax.models.layers.feed_forward import Dense
from shardax.models.settings import Settings


def _read_llama(settings: Settings) -> Architecture:
    attention = read_attention(settings, **read_biases(settings))
    dense = Dense(width=settings.count("intermediate_size"), bias=settings.flag("mlp_bias", False))
    return read_architecture(settings, [Layer(attention, dense) for _ in read_windows(settings, None)])


def _read_mistral(settings: Settings) -> Architecture:
    attention = read_attention(settings)
    dense = Dense(width=settings.count("intermediate_size"))
    windows = read_windows(settings, read_window(settings, absent=4096))
    layers = [Layer(dataclasses.replace(attention, window=window), dense) for window in windows]
    return read_architecture(settings, layers)


LLAMA = Family(_read_llama)
MISTRAL = Family(_read_mistral)
