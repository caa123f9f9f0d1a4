"""Gemma 3: norms on both sides of each part, and five sliding layers to each full one."""

from typing import Any

from shardax.models.architecture import Architecture, Layer, Norms
from shardax.models.families.family import Family
from shardax.models.families.form import BESIDE_A_VISION_TOWER, LIKE_LLAVA
from shardax.models.families.shared_settings import (
    SLIDING,
    read_architecture,
    read_attention,
    read_biases,
    read_layer_types,
    window_of,
)
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.parts import ACTIVATIONS
from shardax.models.layers.rotary import rope_of_layer_type
from shardax.models.settings import Settings, read_in_two_ways

NORMS = Norms(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)


def assume_gemma(settings: Settings) -> None:
    """Sets the defaults that Gemma 3 and 4 share."""
    settings.assume(hidden_size=2304, intermediate_size=9216, max_position_embeddings=131072)
    settings.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True)


def read_gemma_attention(settings: Settings, kind: str, sliding_theta: str, **fields: Any) -> Attention:
    """Returns the attention of a layer of this `kind`. `sliding_theta` is as for `rope_of_layer_type`."""
    return read_attention(
        settings,
        theta=1e4 if kind == SLIDING else 1e6,
        rope=rope_of_layer_type(settings, kind, sliding_theta),
        window=window_of(settings, kind),
        qk_norm=True,
        **read_biases(settings),
        **fields,
    )


def read_gemma(settings: Settings, layers: list[Layer], **fields: Any) -> Architecture:
    """Returns the decoder around `layers`."""
    return read_architecture(
        settings,
        layers,
        activation=settings.choice("hidden_activation", tuple(ACTIVATIONS), "gelu_pytorch_tanh"),
        embedding_scale=settings.count("hidden_size") ** 0.5,
        logit_cap=settings.number("final_logit_softcapping", None),
        **fields,
    )


def _read(settings: Settings) -> Architecture:
    assume_gemma(settings)
    settings.assume(vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
    pattern = settings.count("sliding_window_pattern", 6)
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    kinds = read_layer_types(settings, lambda index: (index + 1) % pattern != 0)
    mixers = {
        kind: read_gemma_attention(settings, kind, "rope_local_base_freq", scale=scale)
        for kind in dict.fromkeys(kinds)
    }
    dense = Dense(width=settings.count("intermediate_size"))
    return read_gemma(settings, [Layer(mixers[kind], dense, norms=NORMS) for kind in kinds], norm_offset=1.0)


def _read_beside_vision(settings: Settings) -> Architecture:
    architecture = _read(settings)
    if architecture.logit_cap is not None:
        raise read_in_two_ways(
            settings,
            "final_logit_softcapping beside a vision tower",
            written="the logits are capped",
            transformers="caps none",
            advice="Give text_config as the whole config for the first, or remove the setting for the second",
        )
    return architecture


GEMMA3_TEXT = Family(_read)
GEMMA3 = Family(_read_beside_vision, form=LIKE_LLAVA, root=BESIDE_A_VISION_TOWER)
