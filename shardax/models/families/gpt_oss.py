"""gpt-oss: attention sinks, every other layer sliding, and clamped experts with biases."""

import dataclasses

import jax
import jax.numpy as jnp

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.families.shared_rules import (
    PROJECTIONS,
    Fused,
    fused_experts,
    layer_key,
    linear_rules,
    standard_rules,
)
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_biases,
    read_expert_count,
    read_layer_types,
    window_of,
)
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings
from shardax.planning.rules import Rule

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclasses.dataclass(frozen=True)
class ClampedGating:
    """`gate * sigmoid(steepness * gate) * (up + 1)`, with `up` within `limit` and `gate` below it."""

    limit: float
    steepness: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate.astype(jnp.float32), self.limit)
        clamped = jnp.clip(up.astype(jnp.float32), -self.limit, self.limit)
        return (gate * jax.nn.sigmoid(self.steepness * gate) * (clamped + 1)).astype(up.dtype)


def _read(settings: Settings) -> Architecture:
    settings.assume(vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=36)
    settings.assume(num_attention_heads=64, num_key_value_heads=8, head_dim=64, attention_bias=True)
    settings.assume(sliding_window=128, max_position_embeddings=131072)
    settings.assume(num_local_experts=settings.count("num_experts", 128))
    if not settings.section("rope_scaling") and not settings.section("rope_parameters"):
        settings.values = {**settings.values, "rope_parameters": _YARN}
    attention = read_attention(settings, theta=150000.0, sinks=True, **read_biases(settings))
    routed = Routed(
        experts=read_expert_count(settings),
        active=settings.count("num_experts_per_tok", 4),
        width=settings.count("intermediate_size"),
        bias=True,
        gating=ClampedGating(settings.number("swiglu_limit", 7), settings.number("swiglu_alpha", 1.702)),
    )
    kinds = read_layer_types(settings, lambda index: index % 2 == 0)
    mixers = (dataclasses.replace(attention, window=window_of(settings, kind)) for kind in kinds)
    return read_architecture(settings, [Layer(mixer, routed) for mixer in mixers], epsilon=1e-5)


def _width(architecture: Architecture) -> int:
    routed = architecture.layers[0].feed_forward
    assert isinstance(routed, Routed)
    return routed.width


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    rules = standard_rules(form) | linear_rules(form, {"mlp.gate": "mlp.router"})
    rules["layers.{i}.self_attn.sinks"] = layer_key(form, "self_attn.sinks")
    for index, name in enumerate(PROJECTIONS):
        if form.experts != "fused":  # as mlx-lm stores them
            kernel = layer_key(form, f"mlp.experts.{name}.weight").transpose(0, 2, 1)
            bias = layer_key(form, f"mlp.experts.{name}.bias")
        elif name == "down_proj":
            kernel = layer_key(form, "mlp.experts.down_proj")
            bias = layer_key(form, "mlp.experts.down_proj_bias")
        else:  # the outputs of the gate and of up alternate
            width = _width(architecture)
            kernel = layer_key(form, "mlp.experts.gate_up_proj").split(2, index, axis=-1, groups=width)
            bias = layer_key(form, "mlp.experts.gate_up_proj_bias").split(2, index, axis=-1, groups=width)
        rules |= {
            f"layers.{{i}}.mlp.experts.{name}.kernel": kernel,
            f"layers.{{i}}.mlp.experts.{name}.bias": bias,
        }
    return rules


def _fused(architecture: Architecture) -> list[Fused]:
    return fused_experts("mlp.experts", groups=_width(architecture), transposed=True)


GPT_OSS = Family(_read, _rules, form=Form(experts="fused"), fused=_fused, router="mlp.router")
