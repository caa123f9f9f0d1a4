"""The rules that most families share: those of a checkpoint named as transformers names Llama."""

import dataclasses
from collections.abc import Sequence

from shardax.models.families.classifiers import SCORE_KEY
from shardax.models.families.form import Form
from shardax.planning.rules import Rule, first_of, key, stack

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_LINEARS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"{owner}.{name}" for owner in ("mlp", "mlp.shared_expert") for name in _PROJECTIONS),
    "mlp.gate",
    "mlp.shared_expert_gate",
)
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def layer_key(form: Form, name: str) -> Rule:
    """The tensor `name` of layer `{i}`."""
    return key(f"{form.prefix}layers.{{i}}.{name}")


def standard_rules(form: Form) -> dict[str, Rule]:
    """Rules for the boundary, attention, and dense or routed feed-forwards under their usual names."""
    rules = {
        "embed_tokens.embedding": key(f"{form.embedding}.weight"),
        "norm.scale": key(f"{form.prefix}norm.weight"),
        "lm_head.kernel": key(f"{form.head}.weight").T,
        "score.kernel": key(SCORE_KEY).T,
    }
    for name in _NORMS:
        rules[f"layers.{{i}}.{name}.scale"] = layer_key(form, f"{name}.weight")
    for name in _LINEARS:
        rules[f"layers.{{i}}.{name}.kernel"] = layer_key(form, f"{name}.weight").T
        rules[f"layers.{{i}}.{name}.bias"] = layer_key(form, f"{name}.bias")
    return rules | expert_rules(form)


@dataclasses.dataclass(frozen=True)
class Fused:
    """A linear layer of transformers whose outputs are those of our `parts`, in proportion to `sizes`.

    With `groups`, the outputs are that many runs, each with its share of every part.
    """

    name: str
    parts: tuple[str, ...]
    sizes: tuple[int, ...]
    groups: int = 1


def fused_rules(form: Form, layers: Sequence[Fused]) -> dict[str, Rule]:
    """Rules for the parts of each of the fused `layers`."""
    return {
        f"layers.{{i}}.{part}.kernel": layer_key(form, f"{fused.name}.weight")
        .split(fused.sizes, index, groups=fused.groups)
        .T
        for fused in layers
        for index, part in enumerate(fused.parts)
    }


def expert_rules(
    form: Form,
    block: str = "mlp",
    separate: Sequence[str] = _PROJECTIONS,
    fused: Sequence[tuple[str, str]] = (),
) -> dict[str, Rule]:
    """Rules for the routed experts under `block`, in the way that `form` stores them.

    `separate` names one expert's gate, up and down projections. `fused` lists the family's own names for
    the pair of fused tensors.
    """
    if form.experts == "separate":
        weights = [layer_key(form, f"{block}.experts.{{e}}.{name}.weight") for name in separate]
        rules = [stack(weight.T, over="e") for weight in weights]
    elif form.experts == "stacked":
        weights = [layer_key(form, f"{block}.switch_mlp.{name}.weight") for name in _PROJECTIONS]
        rules = [weight.transpose(0, 2, 1) for weight in weights]
    else:
        usual = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
        pairs = [*fused, usual, (f"{usual[0]}.weight", f"{usual[1]}.weight")]
        inputs, outputs = ([layer_key(form, name) for name in names] for names in zip(*pairs, strict=True))
        halves = [[weight.split((1, 1), half, axis=1) for weight in inputs] for half in (0, 1)]
        rules = [first_of(*(w.transpose(0, 2, 1) for w in weights)) for weights in (*halves, outputs)]
    return {
        f"layers.{{i}}.mlp.experts.{name}.kernel": rule
        for name, rule in zip(_PROJECTIONS, rules, strict=True)
    }
