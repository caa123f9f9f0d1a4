"""Granite, dense or with routed experts: a multiplier on the embedding, scores, residuals and logits."""

from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.families.shared_rules import expert_rules, layer_key, standard_rules
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_biases,
    read_expert_count,
    read_windows,
)
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings
from shardax.planning.rules import Rule, first_of


def _architecture(settings: Settings, feed_forward: Dense | Routed) -> Architecture:
    scale = settings.number("attention_multiplier", 1)
    attention = read_attention(settings, scale=scale, **read_biases(settings))
    return read_architecture(
        settings,
        [Layer(attention, feed_forward) for _ in read_windows(settings, None)],
        embedding_scale=settings.number("embedding_multiplier", 1),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_divisor=settings.number("logits_scaling", 1),
    )


def _read_dense(settings: Settings) -> Architecture:
    settings.assume(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=2048,
    )
    dense = Dense(width=settings.count("intermediate_size"), bias=settings.flag("mlp_bias", False))
    return _architecture(settings, dense)


def _read_routed(settings: Settings) -> Architecture:
    routed = Routed(
        experts=read_expert_count(settings),
        active=settings.count("num_experts_per_tok", 2),
        width=settings.count("intermediate_size"),
    )
    return _architecture(settings, routed)


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    block = "block_sparse_moe"
    fused = f"{block}.input_linear.weight", f"{block}.output_linear.weight"
    routers = (layer_key(form, f"{block}.{name}.weight").T for name in ("router.layer", "router"))
    return (
        standard_rules(form)
        | expert_rules(form, block, fused=[fused])
        | {"layers.{i}.mlp.gate.kernel": first_of(*routers)}
    )


GRANITE = Family(_read_dense)
GRANITE_MOE = Family(_read_routed, _rules, form=Form(experts="fused"), router="block_sparse_moe.router")
