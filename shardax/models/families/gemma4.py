"""Gemma 4: wider heads in full layers and, depending on its size, shared keys, inputs for each layer or experts."""

import dataclasses

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer, Norms, Part
from shardax.models.families.family import Family
from shardax.models.families.form import BESIDE_A_VISION_TOWER, Form
from shardax.models.families.gemma3 import (
    NORMS,
    assume_gemma,
    read_gemma,
    read_gemma_attention,
)
from shardax.models.families.shared_rules import (
    PROJECTIONS,
    Fused,
    expert_rules,
    fused_experts,
    layer_key,
    linear_rules,
    norm_rules,
    renamed,
    standard_rules,
)
from shardax.models.families.shared_settings import (
    FULL,
    SLIDING,
    read_layer_types,
)
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.per_layer_inputs import InputGate, InputTable
from shardax.models.layers.routed_beside_dense import RoutedBesideDense
from shardax.models.settings import Settings
from shardax.planning.rules import Rule, key

_ROPE = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")
_INPUT_LINEARS = {
    "per_layer_input.gate": "per_layer_input_gate",
    "per_layer_input.projection": "per_layer_projection",
}
_ROUTED_LINEARS = {"mlp.gate": "router.proj"} | {
    f"mlp.shared_expert.{name}": f"mlp.{name}" for name in PROJECTIONS
}
_NORMS = {
    "per_layer_input.norm": "post_per_layer_input_norm",
    "mlp.before_shared": "pre_feedforward_layernorm",
    "mlp.after_shared": "post_feedforward_layernorm_1",
    "mlp.before_experts": "pre_feedforward_layernorm_2",
    "mlp.after_experts": "post_feedforward_layernorm_2",
}


def _layer_settings(
    settings: Settings, kinds: list[str], keys_as_values: bool
) -> dict[int, dict[str, Parsed]]:
    """Returns what differs by layer: as `per_layer_config` says, else as the settings of full layers do."""
    if "per_layer_config" not in settings.values:
        heads = settings.count("num_global_key_value_heads", None)
        full = {"head_dim": settings.count("global_head_dim", 512)}
        if heads and keys_as_values:
            full["num_key_value_heads"] = heads
        return {index: full for index, kind in enumerate(kinds) if kind == FULL}
    table = settings.section("per_layer_config")
    for index, overrides in table.items():
        is_layer_number = str(index).isdecimal() and len(str(index)) < 9
        if not is_layer_number or not isinstance(overrides, dict) or overrides.keys() - _BY_LAYER:
            raise ConfigError(
                f"per_layer_config in {settings.where} has {index!r}: {overrides!r}. It may give a layer's number "
                f"only {' and '.join(_BY_LAYER)}."
            )
    return {int(index): overrides for index, overrides in table.items()}


def _mixers(settings: Settings, kinds: list[str], first_borrower: int) -> list[Attention]:
    """Returns each layer's attention. From `first_borrower` on, they use the keys of the last earlier one of a kind."""
    lenders = {kind: index for index, kind in enumerate(kinds[:first_borrower])}
    borrowed = set(kinds[first_borrower:])
    keys_as_values = settings.flag("attention_k_eq_v", False)
    if first_borrower < 0 or borrowed - lenders.keys():
        raise ConfigError(
            f"num_kv_shared_layers in {settings.where} leaves no layer of some type to make keys."
        )
    settings.skip("sliding_window", "attention_bias")  # each layer reads them
    overrides = _layer_settings(settings, kinds, keys_as_values)
    mixers = []
    for index, kind in enumerate(kinds):
        layer_settings = Settings({**settings.values, **overrides.get(index, {})}, settings.where)
        lends = kind in borrowed and lenders[kind] == index
        mixer = read_gemma_attention(
            layer_settings,
            kind,
            "rope_theta",
            scale=1.0,
            value_norm=True,
            keys_as_values=keys_as_values and kind == FULL,
            lends=kind if lends else None,
            borrows=kind if index >= first_borrower else None,
        )
        mixers.append(mixer)
    return mixers


def _feed_forward(settings: Settings, borrows: bool) -> tuple[Part, Norms]:
    width = settings.count("intermediate_size")
    if settings.flag("use_double_wide_mlp", False) and borrows:
        width *= 2
    if not settings.flag("enable_moe_block", False):
        return Dense(width=width), NORMS
    routed = RoutedBesideDense(
        experts=settings.count("num_experts"),
        active=settings.count("top_k_experts"),
        width=settings.count("moe_intermediate_size"),
        shared_width=width,
    )
    return routed, NORMS._replace(before_feed_forward=None)


def _read(settings: Settings) -> Architecture:
    assume_gemma(settings)
    settings.assume(
        vocab_size=262144, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256
    )
    settings.values = {**settings.values, "rope_parameters": settings.section("rope_parameters") or _ROPE}
    settings.choice("use_bidirectional_attention", ("vision",), None)  # which leaves text causal
    kinds = read_layer_types(settings, lambda index: (index + 1) % 6 != 0)
    kinds[-1] = FULL  # whatever the config says, as in transformers
    first_borrower = len(kinds) - settings.count("num_kv_shared_layers", 0, least=0)
    stem = _input_table(settings, len(kinds))
    extra = () if stem is None else (InputGate(stem.width),)
    layers = []
    for mixer in _mixers(settings, kinds, first_borrower):
        feed_forward, norms = _feed_forward(settings, bool(mixer.borrows))
        layers.append(Layer(mixer, feed_forward, norms=norms, extra=extra, scaled=True))
    # Published files keep the unused key and value weights of the layers that borrow.
    unused = []
    for index in range(first_borrower, len(kinds)):
        unused += [f"layers.{index}.self_attn.k_*", f"layers.{index}.self_attn.v_*"]
    return read_gemma(settings, layers, stem=stem, unused=tuple(unused))


def _input_table(settings: Settings, layers: int) -> InputTable | None:
    width = settings.count("hidden_size_per_layer_input", 0, least=0)
    if not width:
        return None
    rows = settings.count("vocab_size_per_layer_input", 262144)
    if rows != settings.count("vocab_size"):
        raise ConfigError(
            f"vocab_size_per_layer_input in {settings.where} must equal vocab_size, but is {rows}."
        )
    return InputTable(layers, width)


def _rules(architecture: Architecture, form: Form) -> dict[str, Rule]:
    return {
        **standard_rules(form),
        **expert_rules(form, "", stacked="experts.switch_glu"),
        **linear_rules(form, _INPUT_LINEARS | _ROUTED_LINEARS),
        **norm_rules(form, _NORMS),
        "layers.{i}.layer_scalar": layer_key(form, "layer_scalar"),
        "layers.{i}.mlp.router_scale": layer_key(form, "router.scale"),
        "layers.{i}.mlp.per_expert_scale": layer_key(form, "router.per_expert_scale"),
        "per_layer_inputs.table.embedding": key(f"{form.prefix}embed_tokens_per_layer.weight"),
        "per_layer_inputs.projection.kernel": key(f"{form.prefix}per_layer_model_projection.weight").T,
        "per_layer_inputs.norm.scale": key(f"{form.prefix}per_layer_projection_norm.weight"),
    }


def _fused(architecture: Architecture) -> list[Fused]:
    stem = {
        "per_layer_inputs.projection": "per_layer_model_projection",
        "per_layer_inputs.table": "embed_tokens_per_layer",
    }
    return renamed(_INPUT_LINEARS | _ROUTED_LINEARS | stem) + fused_experts("experts")


GEMMA4_TEXT = Family(_read, _rules, form=Form(experts="fused"), fused=_fused)
GEMMA4 = dataclasses.replace(
    GEMMA4_TEXT,
    form=Form(
        prefix=BESIDE_A_VISION_TOWER, embedding=f"{BESIDE_A_VISION_TOWER}embed_tokens", experts="fused"
    ),
    root=BESIDE_A_VISION_TOWER,
)
