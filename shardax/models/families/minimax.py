"""MiniMax M2: norms over all heads, partly rotary positions, and experts chosen by sigmoids."""

from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.families.mixtral import BLOCKS, MIXTRAL
from shardax.models.families.shared_rules import layer_key
from shardax.models.families.shared_settings import read_architecture, read_attention, read_windows
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings
from shardax.planning.rules import Rule, first_of

# MiniMax's own code has these switches, and transformers and the published models only these values.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
}


def _read(settings: Settings) -> Architecture:
    settings.assume(vocab_size=200064, hidden_size=3072, intermediate_size=1536, num_hidden_layers=62)
    settings.assume(
        num_attention_heads=48, num_key_value_heads=8, head_dim=128, max_position_embeddings=196608
    )
    for name, value in _FIXED.items():
        if settings.values.get(name, value) != value:
            raise ConfigError(
                f"{name} in {settings.where} is {settings.values[name]!r}, and only {value!r} is implemented."
            )
    settings.skip(*_FIXED)
    head_dim = settings.count("head_dim")
    fraction = settings.count("rotary_dim", head_dim) / head_dim
    attention = read_attention(settings, theta=5e6, fraction=fraction, qk_norm=True, norm_all_heads=True)
    routed = Routed(
        experts=settings.count("num_local_experts", settings.count("num_experts", 256)),
        active=settings.count("num_experts_per_tok", 8),
        width=settings.count("intermediate_size"),
        scoring="sigmoid",
    )
    return read_architecture(settings, [Layer(attention, routed) for _ in read_windows(settings, None)])


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    corrections = (layer_key(form, f"{block}.e_score_correction_bias") for block in BLOCKS)
    return {
        **MIXTRAL.rules(architecture, form),
        "layers.{i}.mlp.e_score_correction_bias": first_of(*corrections),
    }


MINIMAX_M2 = Family(_read, _rules)
