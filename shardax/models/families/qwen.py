"""Qwen2, Qwen3 and Qwen3 MoE."""

import dataclasses
from collections.abc import Sequence

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_biases,
    read_expert_count,
    read_uniform_windows,
    read_window,
    read_windows,
)
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings, read_in_two_ways


def read_feed_forwards(settings: Settings, *, renormalize: bool, shared: bool) -> list[Dense | Routed]:
    """Returns each layer's feed-forward in a Qwen MoE. `renormalize` is the family's default."""
    routed = Routed(
        experts=read_expert_count(settings),
        active=settings.count("num_experts_per_tok"),
        width=settings.count("moe_intermediate_size"),
        renormalize=settings.flag("norm_topk_prob", renormalize),
        shared_width=settings.count("shared_expert_intermediate_size") if shared else None,
    )
    step = settings.count("decoder_sparse_step", 1)
    dense_layers = settings.indices("mlp_only_layers")
    feed_forwards: list[Dense | Routed] = []
    for index in range(settings.count("num_hidden_layers")):
        if (index + 1) % step or index in dense_layers:
            feed_forwards.append(Dense(width=settings.count("intermediate_size")))
        else:
            feed_forwards.append(routed)
    return feed_forwards


def require_renormalizing(settings: Settings) -> None:
    """Raises at `norm_topk_prob: false`, in a family whose router in transformers always renormalizes."""
    if not settings.flag("norm_topk_prob", True):
        raise read_in_two_ways(
            settings,
            "norm_topk_prob set to false",
            written="the chosen experts keep their probabilities",
            transformers="scales those to a sum of one",
            advice="Remove it to compute as transformers does",
        )


def _architecture(
    settings: Settings,
    attention: Attention,
    feed_forwards: Sequence[Dense | Routed],
    first_windowed: int | None,
) -> Architecture:
    window = read_window(settings, absent=4096)
    if not settings.flag("use_sliding_window", False):
        window = None
    if first_windowed is None:
        windows = read_uniform_windows(settings, window)
    else:
        windows = read_windows(settings, window, first_windowed)
    mixers = [dataclasses.replace(attention, window=window) for window in windows]
    return read_architecture(settings, map(Layer, mixers, feed_forwards))


def _dense(settings: Settings, attention: Attention) -> Architecture:
    feed_forwards = [Dense(width=settings.count("intermediate_size"))] * settings.count("num_hidden_layers")
    first_windowed = settings.count("max_window_layers", 28, least=0)
    return _architecture(settings, attention, feed_forwards, first_windowed)


def _read_qwen2(settings: Settings) -> Architecture:
    settings.skip("attention_bias")  # Qwen2 always has these biases
    return _dense(settings, read_attention(settings, qkv_bias=True))


def _read_qwen3(settings: Settings) -> Architecture:
    settings.skip("use_qk_norm")  # Qwen3 always has these norms
    return _dense(settings, read_attention(settings, head_dim=128, qk_norm=True, **read_biases(settings)))


def _read_qwen3_moe(settings: Settings) -> Architecture:
    settings.skip("use_qk_norm")
    attention = read_attention(settings, qk_norm=True, **read_biases(settings))
    feed_forwards = read_feed_forwards(settings, renormalize=False, shared=False)
    return _architecture(settings, attention, feed_forwards, first_windowed=None)


QWEN2 = Family(_read_qwen2)
QWEN3 = Family(_read_qwen3)
QWEN3_MOE = Family(_read_qwen3_moe)
