"""Where PyTorch keeps a model's weights, as a table of rules: a plan's, a family's, or the model's own paths."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from flax import nnx

from shardax.aliases import Parsed, Tree
from shardax.errors import ConfigError, ExportError
from shardax.geometry.box import Shape
from shardax.io.views.view import View
from shardax.layouts.features import kernel_shape
from shardax.layouts.trees import Leaf, dotted, flatten
from shardax.models.blank_headers import shapes_under
from shardax.models.builders import abstract_decoder
from shardax.models.decoder import Decoder
from shardax.models.families.form import Form
from shardax.models.families.shared_rules import Fused, fused_experts, layer_key
from shardax.models.layers.parts import RMSNorm
from shardax.nn.saved_modules import ORIGINALS
from shardax.nn.sites import sites_of
from shardax.planning.plans import Plan
from shardax.planning.porting.layer_types import within_collection
from shardax.planning.porting.transformers_names import name_in_class
from shardax.planning.rule_table import Indices, RuleTable, first_key, own_key
from shardax.planning.rules import Rule

_DECODER_ROOTS = ("model.", "model.language_model.", "language_model.model.")


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """The `rule` of one weight, what its wildcards matched, and the `keys` that it reads."""

    rule: Rule
    indices: Indices
    keys: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class TorchNames:
    """A model's weights as PyTorch holds them.

    Attributes:
        sources: Each weight's rule and keys, by its path.
        shapes: Each tensor's shape, by its key.
        bare: The keys that are parameters of no linear module, such as a stack of experts.
        config: A ported model's, which says how transformers renames its modules. None if the keys are final.
        counters: Tensors that no parameter holds.
        has_whole_weights: Whether the rules give each weight as it is, and not only its matrix.
    """

    sources: dict[str, WeightSource]
    shapes: dict[str, Shape]
    bare: frozenset[str] = frozenset()
    config: Mapping[str, Parsed] | None = None
    counters: Mapping[str, View] = dataclasses.field(default_factory=dict)
    has_whole_weights: bool = True

    def loaded(self, module: str) -> str:
        """Returns the name in a loaded model of the module that is stored as `module`."""
        return name_in_class(module, self.config)

    def loaded_key(self, key: str) -> str:
        """Returns the key in a loaded model of the tensor that is stored as `key`."""
        module, dot, suffix = key.rpartition(".")
        return self.loaded(module) + dot + suffix


def root_of(model: Tree, plan: Plan | None, keys: Collection[str] = ()) -> str | None:
    """Returns what comes before `layers.` in an adapter's `keys`, or else in transformers.

    It is None for any model but a built-in decoder.
    """
    if not isinstance(plan, Plan | None):
        raise ConfigError(
            f"`plan` is the result of sx.plan that loaded the model, but is a {type(plan).__name__}."
        )
    if plan is not None or not isinstance(model, Decoder) or model.origin is None:
        return None
    for root in _DECODER_ROOTS:
        if any(key.startswith((f"{root}layers.", f"{root}embed_tokens.")) for key in keys):
            return root
    return model.origin.family.root


def names_of(model: Tree, plan: Plan | None, root: str | None) -> TorchNames:
    """Returns the names that PEFT finds in the loaded model."""
    if plan is not None:
        return _of_plan(plan)
    return _of_own_paths(model) if root is None else _of_decoder(model, root, "fused")


def spellings_of(model: Tree, plan: Plan | None, root: str | None) -> Iterator[TorchNames]:
    """Yields `names_of`, and then the names of experts and routers in transformers before 5 and in mlx-lm."""
    yield names_of(model, plan, root)
    if root is not None and any(".experts." in path for path in sites_of(model)):
        yield _of_decoder(model, root, "separate")
        yield _of_decoder(model, root, "stacked")


def weights_of(model: Tree) -> dict[str, Leaf]:
    """Returns the weights that a model uses, without its low-rank matrices, by their paths in its base."""
    found = {}
    for leaf in flatten(model)[0]:
        if leaf.variable is None and leaf.keys[-1] in ("base", "lora_value"):
            found[leaf.path.rpartition(".")[0]] = leaf  # a replacement comes after its base
        elif not leaf.transient and {"lora", "lora_a", "lora_b", ORIGINALS}.isdisjoint(leaf.keys):
            found[leaf.path] = leaf
    return found


def _of_plan(plan: Plan) -> TorchNames:
    sources = {}
    shapes = {key: view.shape for key, view in plan.checkpoint.items()}
    for entry in plan.values():
        if not entry.rules:
            continue
        rule, indices = entry.rules[0]
        if entry.keys:
            sources[entry.path] = WeightSource(rule, indices, entry.keys)
        elif found := first_key(rule, indices, kernel_shape(entry.leaf.value)):
            rule, key, shape = found  # a new head has a place if its `first_of` names one
            shapes[key] = shape
            sources[entry.path] = WeightSource(rule, indices, (key,))
    return TorchNames(sources, shapes, config=plan.checkpoint.config or {}, counters=plan._counters())


def _of_own_paths(model: Tree) -> TorchNames:
    """Takes each layer for a module of its own path, and a stack of them for a bare weight."""
    sources = {}
    shapes = {}
    for path, site in sites_of(model).items():
        module = path if site.layer is not None else within_collection(path)
        key = f"{module}.weight"
        *leading, inputs, outputs = site.shape
        rule, indices = own_key(key)
        transposed = rule.transpose(*range(len(leading)), -1, -2)
        sources[dotted(site.keys)] = WeightSource(transposed, indices, (key,))
        shapes[key] = (*leading, outputs, inputs)
    bare = frozenset(key for key, shape in shapes.items() if len(shape) > 2)
    return TorchNames(sources, shapes, bare, has_whole_weights=False)


def _of_decoder(model: Decoder, root: str, experts: Literal["fused", "separate", "stacked"]) -> TorchNames:
    family = model.origin.family
    form = Form(prefix=root, embedding=f"{root}embed_tokens", experts=experts)
    rules = dict(family.rules(model.architecture, form))
    joined = []
    if experts == "fused":  # a loaded model holds them so, whatever its checkpoint does
        joined = [
            *fused_experts(f"{family.router.rpartition('.')[0]}.experts"),
            Fused(f"{family.router}.weight", ("mlp.gate",), (1,), parameter=True),
            *family.fused(model.architecture),
        ]
    fused_by_part = {
        part: fused for fused in joined for part in fused.parts
    }  # a family's own come last, and win
    for part, fused in fused_by_part.items():
        rules[f"layers.{{i}}.{part}.kernel"] = _rule_of_part(form, fused, part)
    bare_ends = tuple(f".{fused.name}" for fused in fused_by_part.values() if fused.parameter)

    table = RuleTable(rules)
    offsets = _added_offsets(model)
    sources = {}
    shapes: dict[str, Shape] = {}
    for path, leaf in weights_of(model).items():
        rule, indices = table.find(path) or own_key(path)
        try:
            stored = dict(shapes_under(rule, indices, leaf.shape, path))
        except ExportError:  # it gets no name, which is an error only if it is to be saved
            continue
        shapes |= stored
        if path in offsets:
            rule = rule.add(offsets[path])
        sources[path] = WeightSource(rule, indices, tuple(stored))
    return TorchNames(sources, shapes, frozenset(key for key in shapes if key.endswith(bare_ends)))


def _rule_of_part(form: Form, fused: Fused, part: str) -> Rule:
    whole = layer_key(form, fused.name if fused.parameter else f"{fused.name}.weight")
    axis = -1 if fused.transposed else -2
    piece = whole.split(fused.sizes, fused.parts.index(part), axis, fused.groups)
    if fused.transposed:
        return piece
    return piece.transpose(0, 2, 1) if ".experts." in part else piece.T


def _added_offsets(model: Decoder) -> dict[str, float]:
    """Returns what mlx-lm added to the weights of norms as it converted the base, by path."""
    if not model.origin.form.mlx:
        return {}
    published = abstract_decoder(model.origin.configured_architecture(), model.dtype)
    offsets = {}
    for keys, node in nnx.iter_graph(published):
        if isinstance(node, RMSNorm) and node.offset:
            offsets[dotted((*keys, "scale"))] = node.offset
    return offsets
