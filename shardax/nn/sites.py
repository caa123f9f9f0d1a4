"""The layers that can take an adapter, in one form for NNX modules and Linen's variables."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from flax import traverse_util
from flax.core import FrozenDict, freeze

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.trees import Keys, Leaf, dotted, flatten, leaf_of
from shardax.nn.adapter import LoRA
from shardax.nn.decoded import adapter_name
from shardax.nn.linen_boxes import Adapted, Replaced
from shardax.nn.matrices import Matrix, matrix_in_module, matrix_in_tree, module_variables

Kind = Literal["linear", "embedding", "custom"]


@dataclasses.dataclass(frozen=True)
class Site:
    """A layer that can take an adapter, or one weight of a custom module.

    Attributes:
        keys: The path of its weight.
        kind: A "custom" weight is added to its adapter as its module reads it.
        weight: Its kernel or table.
        features: Those of a kernel with more axes than its matrix.
        adapter: Its `LoRA` or `Adapted`, or None.
        layer: The NNX module, or None.
    """

    keys: Keys
    kind: Kind
    weight: Leaf
    features: Features | None
    adapter: Any
    layer: Any = None

    @property
    def path(self) -> str:
        """The layer's path. A custom module may have several weights, so there it is the weight's."""
        return dotted(self.keys if self.kind == "custom" else self.keys[:-1])

    @property
    def attribute(self) -> str:
        """The name under which the NNX module holds the adapter."""
        return adapter_name(str(self.keys[-1])) if self.kind == "custom" else "lora"

    @property
    def shape(self) -> Shape:
        """`[in, out]`, after the axes of a stack of layers or experts. An embedding's inputs are its tokens."""
        shape = kernel_shape(self.weight.value)
        return shape if self.features is None else self.features.matrix_shape(shape)

    @property
    def matrices(self) -> tuple[LeafValue, LeafValue]:
        """The adapter's `a` and `b`, in their layouts."""
        if self.layer is None:
            return self.adapter.lora_a, self.adapter.lora_b
        return leaf_of(self.adapter.a).value, leaf_of(self.adapter.b).value


def sites_of(model: Tree) -> dict[str, Site]:
    """Returns the sites of `model` by their paths."""
    nodes = linen_nodes(model)
    sites = _in_modules(model) if nodes is None else _in_linen(nodes)
    return {site.path: site for site in sites}


def linen_nodes(tree: Tree) -> dict[Keys, Tree] | None:
    """Returns the arrays and boxes of Linen's variables by their keys, or None if `tree` is something else."""
    if not isinstance(tree, dict | FrozenDict):
        return None
    nodes = traverse_util.flatten_dict(tree)
    return None if any(leaf.variable is not None for leaf in flatten(tree)[0]) else nodes


def with_nodes(tree: Tree, changes: Mapping[Keys, Tree]) -> Tree:
    """Returns Linen's variables with some nodes replaced."""
    changed = traverse_util.unflatten_dict(
        traverse_util.flatten_dict(tree, keep_empty_nodes=True) | dict(changes)
    )
    return freeze(changed) if isinstance(tree, FrozenDict) else changed


def _in_modules(model: Tree) -> Iterator[Site]:
    for keys, module, name, variable in module_variables(model):
        leaves, _ = flatten(variable)
        matrix = matrix_in_module(module, name, leaves[0]) if len(leaves) == 1 else None
        if matrix is None or not matrix.of_layer:
            continue
        site = Site((*keys, name), _kind(name, matrix), leaves[0], matrix.features, None, module)
        adapter = vars(module).get(site.attribute)
        yield dataclasses.replace(site, adapter=adapter) if isinstance(adapter, LoRA) else site


def _in_linen(nodes: dict[Keys, Tree]) -> Iterator[Site]:
    leaves = {}
    for keys, node in nodes.items():
        own_leaves = flatten(node.base if isinstance(node, Adapted | Replaced) else node)[0]
        if len(own_leaves) == 1:
            leaves[keys] = own_leaves[0]
    shapes = {keys: kernel_shape(leaf.value) for keys, leaf in leaves.items()}
    for keys, leaf in leaves.items():
        matrix = matrix_in_tree(keys, leaf, shapes)
        if matrix is None or not matrix.of_layer or isinstance(nodes[keys], Replaced):
            continue
        adapter = nodes[keys] if isinstance(nodes[keys], Adapted) else None
        yield Site(keys, _kind(keys[-1], matrix), leaf, matrix.features, adapter)


def _kind(name: str, matrix: Matrix) -> Kind:
    if matrix.is_custom:
        return "custom"
    return "embedding" if name == "embedding" else "linear"
