"""The tensors that an adapter holds whole, to and from a model's own weights through its rules."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from shardax import distributed
from shardax.errors import ExportError, RuleError, ShapeMismatchError
from shardax.geometry.box import Box, Shape
from shardax.io.files.file import Meter
from shardax.io.transfer.copies import box_copies
from shardax.io.transfer.write_path import coverage, regions
from shardax.io.views.tensors import ArrayTensor, Tensor
from shardax.layouts.features import kernel_shape
from shardax.layouts.host_memory import on_device
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import Leaf, dotted, flatten
from shardax.models.blank_headers import stored_shapes
from shardax.models.builders import abstract_decoder
from shardax.models.decoder import Decoder
from shardax.models.layers.parts import RMSNorm
from shardax.nn.saved_modules import ORIGINALS
from shardax.planning.plans import Plan
from shardax.planning.porting.transformers_names import loaded_name
from shardax.planning.rule_table import Indices, RuleTable, evaluate, first_key
from shardax.planning.rules import Key, Rule
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where PyTorch keeps a model's weights.

    Attributes:
        rules: For each path, its rule, what the wildcards matched, and its keys.
        shapes: Those of the stored tensors.
        config: The base model's.
        counters: Stored values that no parameter holds.
        renamed: Modules that a loaded model calls otherwise, beyond what its config implies.
    """

    rules: dict[str, tuple[Rule, Indices, tuple[str, ...]]]
    shapes: dict[str, Shape]
    config: Mapping[str, Any] | None = None
    counters: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def loaded(self, module: str) -> str:
        """The name in a loaded model of the module that is stored as `module`."""
        return self.renamed.get(module) or loaded_name(module, self.config)


def sources_of_plan(plan: Plan) -> Sources:
    """A new head has a place if its rule is a `first_of` that names one."""
    rules, shapes = {}, {key: view.shape for key, view in plan.checkpoint.items()}
    for entry in plan.values():
        if entry.keys:
            rules[entry.path] = (*entry.rules[0], entry.keys)
        elif entry.rules and (found := first_key(*entry.rules[0], kernel_shape(entry.leaf.value))):
            rules[entry.path], shapes[found[1]] = (found[0], entry.rules[0][1], (found[1],)), found[2]
    return Sources(
        rules, shapes, plan.checkpoint.config, {k: np.asarray(v) for k, v in plan._counters().items()}
    )


def sources_of_decoder(model: Decoder, root: str) -> Sources:
    """Under the names that its modules have in transformers, where `root` comes before `layers.`."""
    form = dataclasses.replace(
        model.origin.family.form, prefix=root, embedding=f"{root}embed_tokens", head="lm_head"
    )
    named = copy.copy(model)
    named.origin = dataclasses.replace(model.origin, form=form)
    table = RuleTable(model.origin.family.rules(model.architecture, form))
    rules, shapes, renamed, offsets = {}, dict[str, Shape](), {}, _added_offsets(model)
    names_router = any("mlp.gate" in fused.parts for fused in model.origin.family.fused(model.architecture))
    for path, leaf in weights_of(model).items():
        if ".experts." not in path:  # which are no modules there
            own = stored_shapes(named, [dataclasses.replace(leaf, path=path)])
            shapes |= {key: stored.shape for key, stored in own.items()}
            rule, indices = table.find(path) or (Key(path), {})
            rules[path] = (rule.add(offsets[path]) if path in offsets else rule, indices, tuple(own))
            if path.endswith(".mlp.gate.kernel") and not names_router:
                router = root + path.removesuffix("mlp.gate.kernel") + model.origin.family.router
                renamed[next(iter(own)).removesuffix(".weight")] = router
    return Sources(rules, shapes, renamed=renamed)


def _added_offsets(model: Decoder) -> dict[str, float]:
    """What mlx-lm added to the weights of norms as it converted the base, by path."""
    if not model.origin.form.mlx:
        return {}
    published = abstract_decoder(model.origin._configured(), model.dtype)
    norms = ((keys, node) for keys, node in nnx.iter_graph(published) if isinstance(node, RMSNorm))
    return {dotted((*keys, "scale")): norm.offset for keys, norm in norms if norm.offset}


def weights_of(model: Any) -> dict[str, Leaf]:
    """The weights that a model uses, without its low-rank matrices, by the paths that they have in its base."""
    found = {}
    for leaf in flatten(model)[0]:
        if leaf.variable is None and leaf.keys[-1] in ("base", "lora_value"):
            found[leaf.path.rpartition(".")[0]] = leaf  # a replacement comes after its base
        elif not leaf.transient and {"lora", "lora_a", "lora_b", ORIGINALS}.isdisjoint(leaf.keys):
            found[leaf.path] = leaf
    return found


def on_host(value: Any) -> np.ndarray:
    """A leaf's dense values, from any layout. Every process must call it."""
    if is_abstract(value):
        raise ExportError("Saving needs real adapters, but these have only shapes.")
    distributed.barrier()
    whole = dense_kernel_of(value) if isinstance(value, PackedArray) else on_device(gathered(value))
    if getattr(whole, "is_fully_addressable", True):
        return np.asarray(whole)
    return multihost_utils.process_allgather(whole, tiled=True)


def stored_tensors(model: Any, modules: Collection[str], sources: Sources) -> dict[str, np.ndarray]:
    """All that PyTorch keeps under `modules`, from the model's weights."""
    weights, starts = weights_of(model), tuple(f"{module}." for module in modules)
    tensors: dict[str, Tensor] = {}
    views, values = [], []
    for path, (rule, indices, keys) in sources.rules.items():
        if path in weights and any(key.startswith(starts) for key in keys):
            values.append(on_host(weights[path].value))
            for key in keys:
                tensors.setdefault(key, Tensor(key, sources.shapes[key], values[-1].dtype))
            view = evaluate(rule, indices, tensors.get, values[-1].shape).views[0]
            if view.shape != values[-1].shape:
                raise ShapeMismatchError(
                    f"The plan has {path} as {view.shape}, but the model as {values[-1].shape}."
                )
            views.append(view.astype(values[-1].dtype))
    if uncovered := coverage(views)[0]:
        raise ExportError(
            f"Part of {next(iter(uncovered)).tensors[0].key!r} is in no parameter. Add a rule for it."
        )
    stored = {key: np.empty(tensor.shape, tensor.dtype) for key, tensor in tensors.items()}

    def write(tensor: Tensor, offset: int, data: np.ndarray) -> None:
        stored[tensor.key].reshape(-1).view(np.uint8)[offset : offset + len(data)] = data

    for view, own in zip(views, values, strict=True):
        for region, parts in regions(box_copies(view, Box.whole(view.shape), np.array(own, order="C"))):
            region.write(parts, write, compare=False)
    return stored | {key: count for key, count in sources.counters.items() if key.startswith(starts)}


def own_values(
    model: Any, tensors: Mapping[str, np.ndarray], sources: Sources
) -> dict[str, tuple[np.ndarray, tuple[str, ...]]]:
    """The weights that `tensors` give, by path, each with the keys that it took."""
    weights, views = (
        weights_of(model),
        {key: ArrayTensor(key, array, Meter()) for key, array in tensors.items()},
    )
    found = {}
    for path, (rule, indices, keys) in sources.rules.items():
        if path not in weights or not views.keys() >= set(keys):
            continue
        shape = kernel_shape(weights[path].value)
        try:
            view = evaluate(rule, indices, views.get, shape).views[0]
        except RuleError:
            view = None
        if view is None or view.shape != shape:
            raise ShapeMismatchError(
                f"{path} needs {keys[0]!r} to be {sources.shapes[keys[0]]}, but the adapter's is "
                f"{tensors[keys[0]].shape}. Is this the adapter's base model, with a head of the same size?"
            )
        found[path] = np.asarray(view), keys
    return found
