"""The text models of Qwen3-VL, dense or with experts. Text has one position on all three rotary axes."""

import dataclasses

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import BESIDE_A_VISION_TOWER, Form
from shardax.models.families.qwen import read_feed_forwards, require_renormalizing
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_biases,
    read_windows,
)
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.settings import Settings

THETA = 5e5
_FORM = Form(prefix=BESIDE_A_VISION_TOWER, embedding=f"{BESIDE_A_VISION_TOWER}embed_tokens")


def _attention(settings: Settings, head_dim: int | None) -> Attention:
    return read_attention(settings, head_dim=head_dim, theta=THETA, qk_norm=True, **read_biases(settings))


def _read_dense(settings: Settings) -> Architecture:
    layer = Layer(_attention(settings, 128), Dense(width=settings.count("intermediate_size")))
    return read_architecture(settings, [layer for _ in read_windows(settings, None)])


def _read_routed(settings: Settings) -> Architecture:
    require_renormalizing(settings)
    attention = _attention(settings, None)
    feed_forwards = read_feed_forwards(settings, renormalize=True, shared=False)
    return read_architecture(settings, [Layer(attention, feed_forward) for feed_forward in feed_forwards])


QWEN3_VL = Family(_read_dense, form=_FORM, root=BESIDE_A_VISION_TOWER)
QWEN3_VL_MOE = dataclasses.replace(QWEN3_VL, read=_read_routed)
