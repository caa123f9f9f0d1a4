"""DeepSeek V3, Kimi K2 and GLM-4 MoE: a few dense layers, then experts chosen by sigmoids, beside a shared one."""

import dataclasses
import math

from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer, Part
from shardax.models.families.family import Family
from shardax.models.families.form import BESIDE_A_VISION_TOWER, LIKE_LLAVA, Form
from shardax.models.families.shared_rules import (
    PROJECTIONS,
    Fused,
    layer_key,
    linear_rules,
    norm_rules,
    renamed,
    standard_rules,
)
from shardax.models.families.shared_settings import (
    read_architecture,
    read_attention,
    read_windows,
)
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.latent_attention import LatentAttention
from shardax.models.layers.rotary import read_rotary, rope_settings
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings
from shardax.planning.rules import Rule

_SHARED = {f"mlp.shared_expert.{name}": f"mlp.shared_experts.{name}" for name in PROJECTIONS}
_LATENT_LINEARS = [
    f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
]


def _architecture(settings: Settings, mixer: Part, epsilon: float) -> Architecture:
    settings.choice("scoring_func", ("sigmoid",), None)
    settings.choice("topk_method", ("noaux_tc",), None)
    every = settings.count("moe_layer_freq", 1)
    if every != 1:
        raise ConfigError(f"moe_layer_freq in {settings.where} is {every}, and only 1 is implemented.")
    width = settings.count("moe_intermediate_size")
    groups = settings.count("n_group", 1)
    shared_experts = settings.count("n_shared_experts", 1, least=0)
    routed = Routed(
        experts=settings.count("num_local_experts", None) or settings.count("n_routed_experts"),
        active=settings.count("num_experts_per_tok"),
        width=width,
        renormalize=settings.flag("norm_topk_prob", "norm_topk_prob" not in settings.values),
        shared_width=width * shared_experts if shared_experts else None,
        shared_gate=False,
        scoring="sigmoid",
        groups=groups,
        active_groups=settings.count("topk_group", groups),
        scale=settings.number("routed_scaling_factor", 1),
    )
    dense = Dense(width=settings.count("intermediate_size"))
    first_routed = settings.count("first_k_dense_replace", least=0)
    count = len(read_windows(settings, None))
    layers = [Layer(mixer, dense if index < first_routed else routed) for index in range(count)]
    # The layers that draft further tokens are stored after the others.
    drafts = settings.count("num_mtp_layers", 1, least=0)
    drafts = settings.count("num_nextn_predict_layers", drafts, least=0)
    unused = tuple(f"layers.{count + index}.*" for index in range(drafts))
    return read_architecture(settings, layers, epsilon=epsilon, unused=unused)


def _read_deepseek(settings: Settings) -> Architecture:
    settings.assume(vocab_size=129280, hidden_size=7168, intermediate_size=18432, num_hidden_layers=61)
    settings.assume(
        num_attention_heads=128, q_lora_rank=1536, rope_interleave=True, max_position_embeddings=4096
    )
    settings.assume(
        n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, first_k_dense_replace=3
    )
    settings.assume(n_group=8, topk_group=4, routed_scaling_factor=2.5)
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if kv_heads != heads:
        raise ConfigError(
            f"num_key_value_heads in {settings.where} is {kv_heads}, but must be all {heads} heads."
        )
    plain_dim = settings.count("qk_nope_head_dim", 128)
    rotary_dim = settings.count("qk_rope_head_dim", 64)
    gain = _score_gain(rope_settings(settings))
    rotary = read_rotary(settings, rotary_dim)
    interleaved = settings.flag("rope_interleave", False)
    mixer = LatentAttention(
        heads=heads,
        latent=settings.count("kv_lora_rank", 512),
        query_latent=settings.count("q_lora_rank", None),
        plain_dim=plain_dim,
        rotary_dim=rotary_dim,
        value_dim=settings.count("v_head_dim", 128),
        rotary=dataclasses.replace(rotary, interleaved=interleaved),
        scale=gain**2 * (plain_dim + rotary_dim) ** -0.5,
        bias=settings.flag("attention_bias", False),
    )
    return _architecture(settings, mixer, epsilon=1e-6)


def _score_gain(rope: Settings) -> float:
    """Returns the factor by which scaled positions multiply each of the queries and the keys."""
    if rope.values.get("rope_type", "default") == "default":
        return 1.0
    strength = rope.number("mscale_all_dim", None)
    if strength is None:
        return 1.0
    return 1 + 0.1 * strength * math.log(max(rope.number("factor"), 1))


def _read_glm(settings: Settings) -> Architecture:
    settings.assume(vocab_size=151552, hidden_size=4096, intermediate_size=10944, num_hidden_layers=46)
    settings.assume(num_attention_heads=96, num_key_value_heads=8, max_position_embeddings=131072)
    settings.assume(
        n_routed_experts=128, num_experts_per_tok=8, moe_intermediate_size=1408, first_k_dense_replace=1
    )
    settings.assume(topk_group=1)
    bias = settings.flag("attention_bias", False)
    norm = settings.flag("use_qk_norm", False)
    attention = read_attention(settings, fraction=0.5, qkv_bias=bias, qk_norm=norm)
    return _architecture(settings, attention, epsilon=1e-5)


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    return {
        **standard_rules(form),
        **linear_rules(form, _SHARED),
        **linear_rules(form, _LATENT_LINEARS),
        **norm_rules(form, ["self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"]),
        "layers.{i}.mlp.e_score_correction_bias": layer_key(form, "mlp.gate.e_score_correction_bias"),
    }


def _fused(architecture: Architecture) -> list[Fused]:
    return renamed(_SHARED)


DEEPSEEK_V3 = Family(_read_deepseek, _rules, fused=_fused)
KIMI_K25 = dataclasses.replace(DEEPSEEK_V3, form=LIKE_LLAVA, root=BESIDE_A_VISION_TOWER)
GLM4_MOE = Family(_read_glm, _rules, fused=_fused)
