"""The tree that a restore fills."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from shardax.aliases import Tree
from shardax.errors import ShardaxError
from shardax.io.formats.leaf_info import VALUE, describe
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.kinds import Layouts
from shardax.layouts.placement import Placement
from shardax.layouts.targets import WHOLE, AnyMesh, Target, targets_of
from shardax.layouts.trees import Leaf, flatten
from shardax.nn.stock_layers import bind_packed
from shardax.state.stored_tree import check_storable, name_of, strings_of
from shardax.training.optimizers import wrap_optimizers


class Restoration:
    """A tree to restore into: each leaf's description and target.

    Attributes:
        slots: For `attach`, the leaf and part that each stored name fills; None for a string.
    """

    def __init__(
        self,
        like: Tree,
        mesh: AnyMesh | None,
        layouts: Layouts | None,
        trainable: nnx.filterlib.Filter,
        problems: list[ShardaxError] | None = None,
    ) -> None:
        self.leaves, self._rebuild = flatten(like)
        # Refuse a leaf that could not have been saved, as it would come back unrestored.
        check_storable(like, self.leaves)
        self.descriptions = describe(self.leaves, trainable)
        self.targets = targets_of(self.leaves, layouts, mesh, problems)
        self._host_types = list(map(_host_type, self.leaves, self.targets))
        # Restore arguments outlive the call, and must not keep the old state's memory.
        self.leaves, self._rebuild = flatten(self._rebuild([_shapes_of(leaf.value) for leaf in self.leaves]))
        self.slots: dict[str, tuple[int, str] | None] = {}

    def __deepcopy__(self, memo: object) -> "Restoration":
        return self

    def destination(self, index: int, part: str) -> tuple[Placement, Any, type | None]:
        """Returns the placement and dtype of a leaf's part, and its type if it stays on the host."""
        host_type = self._host_types[index]
        if host_type is not None:
            leaf = self.leaves[index]
            return Placement(leaf.shape), getattr(leaf.value, "dtype", None), host_type
        return self.targets[index].placements[part], self.targets[index].dtypes[part], None

    def assemble(self, buffers: Mapping[tuple[int, str], LeafValue], strings: Mapping[str, Any]) -> Tree:
        """Returns the tree, from the buffer of each leaf and part, and from its strings by name."""
        values = []
        for index, target in enumerate(self.targets):
            if self._host_types[index] is None:
                values.append(target.assemble({part: buffers[index, part] for part in target.placements}))
            else:
                values.append(buffers[index, WHOLE])
        tree = self._rebuild(values)
        if strings_of(tree):
            tree = jax.tree.map_with_path(
                lambda keys, node: string_at(strings, name_of(keys)) if isinstance(node, str) else node,
                tree,
                is_leaf=lambda node: not strings_of(node),
            )
        tree = wrap_optimizers(tree)
        return bind_packed(tree) if any(target.composite is not None for target in self.targets) else tree


def _host_type(leaf: Leaf, target: Target) -> type | None:
    """Returns the type of a Python number, a NumPy value without a layout, or one that JAX would narrow."""
    value = leaf.value
    if not hasattr(value, "dtype") or (isinstance(value, (np.ndarray, np.generic)) and target.layout is None):
        return type(value)
    narrowed = isinstance(value.dtype, np.dtype) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype
    return type(value) if narrowed else None


def _shapes_of(value: LeafValue) -> LeafValue:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "dtype") else x, value)


def string_at(strings: Mapping[str, Any], name: str) -> str | None:
    """Returns the string at `name`. In an NNX module, a Variable's is stored under the Variable's own path."""
    return strings.get(name or VALUE, strings.get(name.removesuffix(f".{VALUE}")))
