"""What a function has changed in a copy of an NNX tree, and making the same changes in the tree itself."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.layouts.flat_array import FlatArray, public_form
from shardax.layouts.key_paths import key_of
from shardax.layouts.targets import parts_of, targets_of
from shardax.layouts.tree_moves import for_computing, place
from shardax.layouts.trees import Keys, dotted, leaf_of

Node: TypeAlias = nnx.Pytree | nnx.Variable

_REMOVED = object()


@dataclass(frozen=True, eq=False)
class Slot:
    """A Variable's value, or with a `name` a module's attribute, with everything but the arrays that it holds."""

    path: Keys
    name: str | None
    structure: PyTreeDef
    constants: list[object]  # None for each array

    def __str__(self) -> str:
        return dotted(self.keys)

    @property
    def keys(self) -> Keys:
        return self.path if self.name is None else (*self.path, self.name)

    def holds_the_same_as(self, other: "Slot") -> bool:
        """Returns whether the two differ in nothing but their arrays."""
        if self.structure != other.structure:
            return False
        return all(map(_is_same_constant, self.constants, other.constants))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Change:
    """The new contents of a slot."""

    slot: Slot = dataclasses.field(metadata={"static": True})
    arrays: list[Any]  # or their shapes, or their positions among a program's results

    @staticmethod
    def of(
        path: Keys, name: str | None, value: Tree, is_leaf: Callable[[object], bool] | None = None
    ) -> "Change":
        leaves, structure = jax.tree.flatten(value, is_leaf)
        constants = [None if _is_array(leaf) else leaf for leaf in leaves]
        return Change(Slot(path, name, structure, constants), list(filter(_is_array, leaves)))

    @property
    def value(self) -> Tree:
        arrays = iter(self.arrays)
        return self.slot.structure.unflatten(
            next(arrays) if leaf is None else leaf for leaf in self.slot.constants
        )


class ChangeTracker:
    """Notes what the modules and Variables of a tree hold, to find out later what has changed."""

    def __init__(self, tree: Tree) -> None:
        self._nodes = [(path, node, _contents(path, node)) for path, node in _nodes(tree)]

    def changes(self) -> list[tuple[Change, list[jax.Array] | None]]:
        """Returns each change, with the arrays that it replaced if nothing else about the slot differs."""
        changes: list[tuple[Change, list[jax.Array] | None]] = []
        for path, node, before in self._nodes:
            after = _contents(path, node)
            changes += [(Change.of(path, name, _REMOVED), None) for name in before if name not in after]
            for name, new in after.items():
                old = before.get(name)
                if old is None or not new.slot.holds_the_same_as(old.slot):
                    value = node.get_raw_value() if isinstance(node, nnx.Variable) else vars(node)[str(name)]
                    changes.append((Change.of(path, name, value), None))
                elif any(a is not b for a, b in zip(new.arrays, old.arrays, strict=True)):
                    changes.append((new, old.arrays))
        return changes


def apply_changes(changes: Sequence[Change], tree: Tree) -> None:
    """Makes `changes` in `tree`. A weight keeps its layout."""
    for change in changes:
        node = node_at(tree, change.slot.path)
        name = change.slot.name
        value = change.value
        if name is None:
            node.set_raw_value(_stored_like(value, node))
        elif value is _REMOVED:
            delattr(node, name)
        else:
            is_bare = change.arrays and not isinstance(value, (nnx.Variable, nnx.Pytree))
            setattr(node, name, nnx.data(value) if is_bare else value)


def node_at(tree: Tree, path: Keys) -> Tree:
    """Returns the module or Variable at `path`."""
    for key in path:
        is_field = isinstance(key, str) and not isinstance(tree, (dict, nnx.State)) and hasattr(tree, key)
        tree = getattr(tree, key) if is_field else tree[key]
    return tree


def _nodes(tree: Tree) -> Iterator[tuple[Keys, Node]]:
    """Yields each module and Variable of `tree` once, with its path."""
    seen = set()
    for start, root in jax.tree.leaves_with_path(tree, is_leaf=_is_node):
        inner = nnx.iter_graph(root, graph=True) if isinstance(root, nnx.Pytree) else [((), root)]
        for path, node in inner:
            if _is_node(node) and id(node) not in seen:
                seen.add(id(node))
                yield (*map(key_of, start), *path), node


def _contents(path: Keys, node: Node) -> dict[str | None, Change]:
    """Returns what each slot holds. A node within counts as a constant, as it is watched by itself."""
    if isinstance(node, nnx.Variable):
        return {None: Change.of(path, None, node.get_raw_value())}
    attributes = {name: held for name, held in vars(node).items() if not name.startswith("_pytree__")}
    return {name: Change.of(path, name, held, is_leaf=_is_node) for name, held in attributes.items()}


def _is_same_constant(first: object, second: object) -> bool:
    """Compares modules and Variables by identity, and anything else by value if `==` gives a plain answer."""
    if first is second:
        return True
    return not _is_node(first) and (first == second) is True


def _is_node(node: object) -> bool:
    return isinstance(node, Node)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray))


def _stored_like(value: Tree, variable: nnx.Variable) -> Tree:
    """Returns `value` in the layout of the Variable's old one, if it has that shape."""
    if not hasattr(variable.get_raw_value(), "dtype") or not hasattr(value, "dtype"):
        return value
    old = leaf_of(variable)
    if old.shape != value.shape:
        return value
    if any(isinstance(part, FlatArray) for part in parts_of(old.value).values()):
        (target,) = targets_of([old], None, None)
        return public_form(place(value, target))
    typed = jax.typeof(old.value).sharding if _is_array(old.value) else None
    return jax.sharding.reshard(value, typed) if typed is not None and any(typed.spec) else value


def with_master_weights(changes: Sequence[Change], tree: Tree, narrow: DTypeLike) -> list[Change]:
    """Widens the `changes` to weights that the loss saw in the dtype `narrow`. Unchanged elements stay exact."""

    def widened(change: Change) -> Change:
        node = node_at(tree, change.slot.path)
        new = change.value
        if change.slot.name is not None or not _is_array(new) or new.dtype != narrow:
            return change
        old = leaf_of(node)
        if old.role != "parameter" or old.shape != new.shape or not jnp.issubdtype(old.dtype, jnp.floating):
            return change
        master = for_computing(old.value)
        return Change(change.slot, [jnp.where(new == master.astype(narrow), master, new.astype(old.dtype))])

    return list(map(widened, changes))
