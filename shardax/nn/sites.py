"""The layers that can take an adapter, in one form for NNX modules and Linen's variables."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from flax import nnx, traverse_util
from flax.core import FrozenDict, freeze

from shardax.geometry.box import Shape
from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.trees import Keys, Leaf, dotted, flatten, leaf_of
from shardax.nn.adapter import adapter_of
from shardax.nn.experts import Experts
from shardax.nn.general_kernels import features_in_linen, features_of_layer
from shardax.nn.linen_boxes import Adapted, Replaced


@dataclasses.dataclass(frozen=True)
class Site:
    """One such layer.

    Attributes:
        keys: The path of its weight.
        kind: "general" is a layer over several axes, as attention's are.
        weight: Its kernel or table.
        features: Those of a general layer.
        adapter: Its `LoRA` or `Adapted`, or None.
        layer: The NNX module, or None.
    """

    keys: Keys
    kind: Literal["linear", "general", "embedding"]
    weight: Leaf
    features: Features | None
    adapter: Any
    layer: Any = None

    @property
    def shape(self) -> Shape:
        """`[in, out]`, after the axes of a stack of layers or experts. An embedding's inputs are its tokens."""
        shape = kernel_shape(self.weight.value)
        return shape if self.features is None else self.features.matrix_shape(shape)

    @property
    def matrices(self) -> tuple[Any, Any]:
        """The adapter's `a` and `b`, in their layouts."""
        if self.layer is None:
            return self.adapter.lora_a, self.adapter.lora_b
        return leaf_of(self.adapter.a).value, leaf_of(self.adapter.b).value


def sites_of(model: Any) -> dict[str, Site]:
    """By the layer's dotted path."""
    if (nodes := linen_nodes(model)) is not None:
        return _in_linen(nodes)
    sites = {}
    for keys, layer in nnx.iter_graph(model):
        features = features_of_layer(layer)
        if features or isinstance(layer, nnx.Linear | Experts | nnx.Embed):
            name = "embedding" if isinstance(layer, nnx.Embed) else "kernel"
            weight = leaf_of(getattr(layer, name))
            sites[dotted(keys)] = Site(
                (*keys, name), _kind(name, features), weight, features, adapter_of(layer), layer
            )
    return sites


def linen_nodes(tree: Any) -> dict[Keys, Any] | None:
    """The arrays and boxes of Linen's variables by their keys, or None if `tree` is something else."""
    if not isinstance(tree, dict | FrozenDict):
        return None
    nodes = traverse_util.flatten_dict(tree)
    return None if any(leaf.variable is not None for leaf in flatten(tree)[0]) else nodes


def with_nodes(tree: Any, changes: Mapping[Keys, Any]) -> Any:
    """Linen's variables with some nodes replaced."""
    changed = traverse_util.unflatten_dict(
        traverse_util.flatten_dict(tree, keep_empty_nodes=True) | dict(changes)
    )
    return freeze(changed) if isinstance(tree, FrozenDict) else changed


def _in_linen(nodes: dict[Keys, Any]) -> dict[str, Site]:
    bases = {
        keys: node.base if isinstance(node, Adapted | Replaced) else node for keys, node in nodes.items()
    }
    leaves = {keys: found[0] for keys, base in bases.items() if len(found := flatten(base)[0]) == 1}
    shapes = {keys: kernel_shape(leaf.value) for keys, leaf in leaves.items()}
    sites = {}
    for keys, leaf in leaves.items():
        if keys[-1] not in ("kernel", "embedding") or isinstance(nodes[keys], Replaced):
            continue
        features = getattr(leaf.value, "features", None)
        features = features or (features_in_linen(keys, shapes) if keys[-1] == "kernel" else None)
        if features or len(leaf.shape) in (2, 3):  # the rest are convolutions
            adapter = nodes[keys] if isinstance(nodes[keys], Adapted) else None
            sites[dotted(keys[:-1])] = Site(keys, _kind(keys[-1], features), leaf, features, adapter)
    return sites


def _kind(name: str, features: Features | None) -> Literal["linear", "general", "embedding"]:
    return "embedding" if name == "embedding" else "general" if features else "linear"
