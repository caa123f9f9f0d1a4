"""The rules that most families share: those of a checkpoint named as transformers names Llama."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from shardax.models.families.classifiers import SCORE_KEY
from shardax.models.families.form import Form
from shardax.planning.rules import Rule, first_of, key, stack

Names = Sequence[str] | Mapping[str, str]
"""Our names, or where the stored ones differ, `{ours: stored}`."""

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_LINEARS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"{owner}.{name}" for owner in ("mlp", "mlp.shared_expert") for name in PROJECTIONS),
    "mlp.gate",
    "mlp.shared_expert_gate",
)
_NORMS = (
    *(f"{place}_layernorm" for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")),
    "self_attn.q_norm",
    "self_attn.k_norm",
)


def layer_key(form: Form, name: str) -> Rule:
    """Returns the tensor `name` of layer `{i}`."""
    return key(f"{form.prefix}layers.{{i}}.{name}")


def standard_rules(form: Form) -> dict[str, Rule]:
    """Rules for the boundary, attention, and dense or routed feed-forwards under their usual names."""
    rules = {
        "embed_tokens.embedding": key(f"{form.embedding}.weight"),
        "norm.scale": key(f"{form.prefix}norm.weight"),
        "lm_head.kernel": key(f"{form.head}.weight").T,
        "score.kernel": key(SCORE_KEY).T,
    }
    return rules | norm_rules(form, _NORMS) | linear_rules(form, _LINEARS) | expert_rules(form)


def norm_rules(form: Form, names: Names) -> dict[str, Rule]:
    """Rules for these norms of every layer."""
    return {
        f"layers.{{i}}.{ours}.scale": layer_key(form, f"{stored}.weight") for ours, stored in _pairs(names)
    }


def linear_rules(form: Form, names: Names) -> dict[str, Rule]:
    """Rules for the kernels and biases of these linear layers of every layer."""
    rules = {}
    for ours, stored in _pairs(names):
        rules[f"layers.{{i}}.{ours}.kernel"] = layer_key(form, f"{stored}.weight").T
        rules[f"layers.{{i}}.{ours}.bias"] = layer_key(form, f"{stored}.bias")
    return rules


def _pairs(names: Names) -> Iterable[tuple[str, str]]:
    return names.items() if isinstance(names, Mapping) else zip(names, names, strict=True)


@dataclasses.dataclass(frozen=True)
class Fused:
    """A linear layer of transformers whose outputs are those of our `parts`, in proportion to `sizes`.

    With `groups`, the outputs are that many runs, each with its share of every part. A `parameter` is a
    bare weight, and no module; a `transposed` one has its inputs before its outputs.
    """

    name: str
    parts: tuple[str, ...]
    sizes: tuple[int, ...]
    groups: int = 1
    parameter: bool = False
    transposed: bool = False


def renamed(names: Mapping[str, str]) -> list[Fused]:
    """Layers that transformers only calls otherwise, from `{ours: theirs}`."""
    return [Fused(theirs, (ours,), (1,)) for ours, theirs in names.items()]


def fused_experts(module: str, groups: int = 1, transposed: bool = False) -> list[Fused]:
    """Returns the two weights in which transformers holds all experts of `module`."""
    gate, up, down = (f"mlp.experts.{name}" for name in PROJECTIONS)
    return [
        Fused(f"{module}.gate_up_proj", (gate, up), (1, 1), groups, parameter=True, transposed=transposed),
        Fused(f"{module}.down_proj", (down,), (1,), parameter=True, transposed=transposed),
    ]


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
    separate: Sequence[str] = PROJECTIONS,
    fused: Sequence[tuple[str, str]] = (),
    stacked: str = "switch_mlp",
) -> dict[str, Rule]:
    """Rules for the routed experts under `block`, in the way that `form` stores them.

    `separate` names one expert's gate, up and down projections. `fused` lists the family's own names for
    the pair of fused tensors. `stacked` is the module in which mlx-lm keeps them.
    """
    block += "." * bool(block)
    if form.experts == "separate":
        weights = [layer_key(form, f"{block}experts.{{e}}.{name}.weight") for name in separate]
        rules = [stack(weight.T, over="e") for weight in weights]
    elif form.experts == "stacked":
        weights = [layer_key(form, f"{block}{stacked}.{name}.weight") for name in PROJECTIONS]
        rules = [weight.transpose(0, 2, 1) for weight in weights]
    else:
        usual = f"{block}experts.gate_up_proj", f"{block}experts.down_proj"
        pairs = [*fused, usual, (f"{usual[0]}.weight", f"{usual[1]}.weight")]
        inputs, outputs = ([layer_key(form, name) for name in names] for names in zip(*pairs, strict=True))
        order = (0, 1, 2) if form.inputs_first else (0, 2, 1)
        halves = [[weight.split((1, 1), half, axis=order[2]) for weight in inputs] for half in (0, 1)]
        rules = [first_of(*(w.transpose(*order) for w in weights)) for weights in (*halves, outputs)]
    return {
        f"layers.{{i}}.mlp.experts.{name}.kernel": rule for name, rule in zip(PROJECTIONS, rules, strict=True)
    }
