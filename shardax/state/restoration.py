"""The tree that a restore fills."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from shardax.errors import (
    ShardaxError,
)
from shardax.io.formats.leaf_info import (
    VALUE,
    describe,
)
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import WHOLE, AnyMesh, targets_of
from shardax.layouts.trees import flatten
from shardax.nn.stock_layers import bind_packed
from shardax.state.stored_tree import name_of, stored_tree, strings_of
from shardax.training.optimizers import rebind_optimizers


class Restoration:
    """A tree to restore into: each leaf's description and target.

    Attributes:
        slots: For `attach`, the leaf and part that each stored name fills; None for a string.
    """

    def __init__(
        self,
        like: Any,
        mesh: AnyMesh | None,
        layouts: Layouts | None,
        trainable: Any,
        problems: list[ShardaxError] | None = None,
    ) -> None:
        self.leaves, self._rebuild = flatten(like)
        # What could not have been saved would come back unrestored.
        stored_tree(like, self.leaves, [{WHOLE: 0}] * len(self.leaves), str)
        self.descriptions = describe(self.leaves, trainable)
        self.targets = targets_of(self.leaves, layouts, mesh, problems)
        self.slots: dict[str, tuple[int, str] | None] = {}

    def __deepcopy__(self, memo: object) -> "Restoration":
        return self

    def stays_on_host(self, index: int) -> bool:
        """Whether a leaf is a Python number, a NumPy value without a layout, or one that JAX would narrow."""
        value = self.leaves[index].value
        if not hasattr(value, "dtype"):
            return True
        if isinstance(value, (np.ndarray, np.generic)) and self.targets[index].layout is None:
            return True
        return isinstance(value.dtype, np.dtype) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype

    def assemble(self, buffers: Mapping[tuple[int, str], Any], strings: Mapping[str, Any]) -> Any:
        """The tree, from the buffer of each leaf and part, and from its strings by name."""
        values = [
            buffers[index, WHOLE]
            if self.stays_on_host(index)
            else target.assemble({part: buffers[index, part] for part in target.placements})
            for index, target in enumerate(self.targets)
        ]
        tree = self._rebuild(values)
        if strings_of(tree):
            tree = jax.tree.map_with_path(
                lambda keys, node: string_at(strings, name_of(keys)) if isinstance(node, str) else node,
                tree,
                is_leaf=lambda node: not strings_of(node),
            )
        rebind_optimizers(tree)
        return bind_packed(tree) if any(target.composite is not None for target in self.targets) else tree


def string_at(strings: Mapping[str, Any], name: str) -> str | None:
    """The string at `name`. In an NNX module, a Variable's is stored under the Variable's own path."""
    return strings.get(name or VALUE, strings.get(name.removesuffix(f".{VALUE}")))
