"""Qwen3-Next and Qwen3.5: Gated DeltaNet between gated attention; dense, or experts beside a shared one."""

import dataclasses
from collections.abc import Sequence

from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer, Part
from shardax.models.families.family import Family
from shardax.models.families.form import BESIDE_A_VISION_TOWER, Form
from shardax.models.families.qwen import read_feed_forwards, require_renormalizing
from shardax.models.families.shared_rules import Fused, fused_rules, layer_key, linear_rules, standard_rules
from shardax.models.families.shared_settings import read_architecture, read_attention, read_biases
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.layers.feed_forward import Dense
from shardax.models.settings import Settings
from shardax.planning.rules import Rule


def _read_routed(settings: Settings) -> Architecture:
    return _architecture(settings, read_feed_forwards(settings, renormalize=True, shared=True))


def _read_qwen3_5_moe(settings: Settings) -> Architecture:
    require_renormalizing(settings)
    return _read_routed(settings)


def _read_dense(settings: Settings) -> Architecture:
    settings.assume(vocab_size=248320, hidden_size=4096, intermediate_size=12288, num_hidden_layers=32)
    settings.assume(num_attention_heads=16, num_key_value_heads=4, max_position_embeddings=32768)
    settings.assume(linear_num_key_heads=16, linear_num_value_heads=32)
    settings.assume(linear_key_head_dim=128, linear_value_head_dim=128)
    dense = Dense(width=settings.count("intermediate_size"))
    return _architecture(settings, [dense] * settings.count("num_hidden_layers"))


def _architecture(settings: Settings, feed_forwards: Sequence[Part]) -> Architecture:
    if not settings.flag("attn_output_gate", True):
        raise ConfigError(f"{settings.where} turns attn_output_gate off, which is not implemented.")
    settings.skip("use_qk_norm")
    attention = read_attention(
        settings, head_dim=256, fraction=0.25, qk_norm=True, gated=True, **read_biases(settings)
    )
    delta_net = DeltaNet(
        key_heads=settings.count("linear_num_key_heads"),
        value_heads=settings.count("linear_num_value_heads"),
        key_dim=settings.count("linear_key_head_dim"),
        value_dim=settings.count("linear_value_head_dim"),
        conv_width=settings.count("linear_conv_kernel_dim", 4),
    )
    count = settings.count("num_hidden_layers")
    interval = settings.count("full_attention_interval", 4)
    regular = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
    kinds = settings.choices("layer_types", ("linear_attention", "full_attention"), count, regular)
    mixers: list[Part] = [attention if kind == "full_attention" else delta_net for kind in kinds]
    return read_architecture(settings, map(Layer, mixers, feed_forwards), norm_offset=1.0)


def _channels(architecture: Architecture) -> tuple[int, int, int]:
    """Returns the number of key heads, and the channels of the keys and of the values."""
    mixers = (layer.mixer for layer in architecture.layers)
    spec = next((mixer for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    if spec is None:
        return 1, 1, 1
    return spec.key_heads, spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim


def _shared_rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    _, keys, values = _channels(architecture)
    mixer = "layers.{i}.linear_attn"
    conv = layer_key(form, "linear_attn.conv1d.weight")
    order = (1, 2, 0) if form.mlx else (2, 1, 0)
    rules = standard_rules(form)
    for index, name in enumerate("qkv"):
        rules[f"{mixer}.conv_{name}.taps"] = conv.split((keys, keys, values), index).transpose(*order)
    return rules | {
        f"{mixer}.A_log": layer_key(form, "linear_attn.A_log"),
        f"{mixer}.dt_bias": layer_key(form, "linear_attn.dt_bias"),
        f"{mixer}.norm.scale": layer_key(form, "linear_attn.norm.weight"),
        f"{mixer}.out_proj.kernel": layer_key(form, "linear_attn.out_proj.weight").T,
    }


def _fused(letters: str, sizes: tuple[int, ...], groups: int = 1) -> Fused:
    parts = tuple(f"linear_attn.in_proj_{letter}" for letter in letters)
    return Fused(f"linear_attn.in_proj_{letters}", parts, sizes, groups)


def _qwen3_next_fused(architecture: Architecture) -> list[Fused]:
    heads, keys, values = _channels(architecture)
    keys = keys // heads
    values = values // heads
    return [_fused("qkvz", (keys, keys, values, values), heads), _fused("ba", (1, 1), heads)]


def _qwen3_next_rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    return _shared_rules(architecture, form) | fused_rules(form, _qwen3_next_fused(architecture))


def _qwen3_5_fused(architecture: Architecture) -> list[Fused]:
    _, keys, values = _channels(architecture)
    return [_fused("qkv", (keys, keys, values))]


def _qwen3_5_rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    separate = [f"linear_attn.in_proj_{letter}" for letter in "zba"]
    return (
        _shared_rules(architecture, form)
        | fused_rules(form, _qwen3_5_fused(architecture))
        | linear_rules(form, separate)
    )


QWEN3_NEXT = Family(_read_routed, _qwen3_next_rules, fused=_qwen3_next_fused)
QWEN3_5 = Family(_read_dense, _qwen3_5_rules, fused=_qwen3_5_fused)
QWEN3_5_MOE = Family(_read_qwen3_5_moe, _qwen3_5_rules, fused=_qwen3_5_fused)
QWEN3_5_BESIDE_A_TOWER = dataclasses.replace(QWEN3_5, root=BESIDE_A_VISION_TOWER)
QWEN3_5_MOE_BESIDE_A_TOWER = dataclasses.replace(QWEN3_5_MOE, root=BESIDE_A_VISION_TOWER)
