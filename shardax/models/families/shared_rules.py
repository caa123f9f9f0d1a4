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
    """Returns the rule that reads the tensor `name` of layer `{i}`."""
    return key(f"{form.prefix}layers.{{i}}.{name}")


def standard_rules(form: Form) -> dict[str, Rule]:
    """Returns the rules for a decoder with attention and dense or routed feed-forwards, under the usual names."""
    rules = {
        "embed_tokens.embedding": key(f"{form.embedding}.weight"),
        "norm.scale": key(f"{form.prefix}norm.weight"),
        "lm_head.kernel": key(f"{form.head}.weight").T,
        "score.kernel": key(SCORE_KEY).T,
    }
    return rules | norm_rules(form, _NORMS) | linear_rules(form, _LINEARS) | expert_rules(form)


def norm_rules(form: Form, names: Names) -> dict[str, Rule]:
    """Returns the rules for these norms of every layer."""
    return {
        f"layers.{{i}}.{ours}.scale": layer_key(form, f"{stored}.weight") for ours, stored in _pairs(names)
    }


def linear_rules(form: Form, names: Names) -> dict[str, Rule]:
    """Returns the rules for the kernels and biases of these linear layers of every layer."""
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
    """Returns the layers that only have another name in transformers, from `{ours: theirs}`."""
    return [Fused(theirs, (ours,), (1,)) for ours, theirs in names.items()]


def fused_experts(module: str, groups: int = 1, transposed: bool = False) -> list[Fused]:
    """Returns the two weights in which transformers holds all experts of `module`."""
    gate, up, down = (f"mlp.experts.{name}" for name in PROJECTIONS)
    return [
        Fused(f"{module}.gate_up_proj", (gate, up), (1, 1), groups, parameter=True, transposed=transposed),
        Fused(f"{module}.down_proj", (down,), (1,), parameter=True, transposed=transposed),
    ]


def fused_rules(form: Form, layers: Sequence[Fused]) -> dict[str, Rule]:
    """Returns the rules for the parts of each of the fused `layers`."""
    rules = {}
    for fused in layers:
        weight = layer_key(form, f"{fused.name}.weight")
        for index, part in enumerate(fused.parts):
            rules[f"layers.{{i}}.{part}.kernel"] = weight.split(fused.sizes, index, groups=fused.groups).T
    return rules


def expert_rules(
    form: Form,
    block: str = "mlp",
    separate: Sequence[str] = PROJECTIONS,
    fused: Sequence[tuple[str, str]] = (),
    stacked: str = "switch_mlp",
) -> dict[str, Rule]:
    """Returns the rules for the routed experts under `block`, in the way that `form` stores them.

    `separate` names one expert's gate, up and down projections. `fused` lists the family's own names for
    the pair of fused tensors. `stacked` is the module in which mlx-lm keeps them.
    """
    if block:
        block += "."
    if form.experts == "separate":
        weights = [layer_key(form, f"{block}experts.{{e}}.{name}.weight") for name in separate]
        rules = [stack(weight.T, over="e") for weight in weights]
    elif form.experts == "stacked":
        weights = [layer_key(form, f"{block}{stacked}.{name}.weight") for name in PROJECTIONS]
        rules = [weight.transpose(0, 2, 1) for weight in weights]
    else:
        gate_up = f"{block}experts.gate_up_proj"
        down = f"{block}experts.down_proj"
        rules = _fused_expert_rules(form, [*fused, (gate_up, down), (f"{gate_up}.weight", f"{down}.weight")])
    return {
        f"layers.{{i}}.mlp.experts.{name}.kernel": rule for name, rule in zip(PROJECTIONS, rules, strict=True)
    }


def _fused_expert_rules(form: Form, names: Sequence[tuple[str, str]]) -> list[Rule]:
    """Returns the rules of the gate, up and down kernels, each from the first pair of `names` that is stored."""
    order = (0, 1, 2) if form.inputs_first else (0, 2, 1)
    output_axis = order[2]
    gates = []
    ups = []
    downs = []
    for gate_up_name, down_name in names:
        gate_up = layer_key(form, gate_up_name)
        gates.append(gate_up.split((1, 1), 0, axis=output_axis).transpose(*order))
        ups.append(gate_up.split((1, 1), 1, axis=output_axis).transpose(*order))
        downs.append(layer_key(form, down_name).transpose(*order))
    return [first_of(*gates), first_of(*ups), first_of(*downs)]
