"""The nested dicts and lists that Orbax is given in place of a user's tree."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState
from jax.tree_util import KeyPath

from shardax.aliases import Tree
from shardax.errors import CheckpointError
from shardax.io.formats.leaf_info import VALUE
from shardax.io.formats.orbax import deprecated_calls
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.targets import WHOLE
from shardax.layouts.trees import Leaf, is_equinox


def stored_tree(
    tree: Tree, leaves: Sequence[Leaf], parts: Sequence[Mapping[str, object]], text: Callable[[str], object]
) -> Tree:
    """Returns `tree` as Orbax stores it, with `parts[i]` for `leaves[i]` and `text(string)` for each string.

    A pytree keeps the structure that stock Orbax gives it. An NNX module or optimizer becomes its
    state as a pure dict, and a packed weight a dict of its parts.
    """
    by_path = {}
    for leaf, leaf_parts in zip(leaves, parts, strict=True):
        for path in (leaf.path, *leaf.aliases):
            by_path[path] = leaf_parts
    in_equinox = _names_in_equinox(tree)
    entries: list[tuple[KeyPath, object]] = []
    names: set[str] = set()
    for keys, node in jax.tree.leaves_with_path(_without_modules(tree), is_leaf=_is_stored_whole):
        name = name_of(keys)
        _check_path(name, keys, names)
        names.add(name)
        _check_value(name or "The tree", node)
        variable_path = name.removesuffix(VALUE).removesuffix(".")
        node_parts = by_path.get(name, by_path.get(variable_path))
        keys = keys or (jax.tree_util.DictKey(VALUE),)
        if isinstance(node, str):
            entries.append((keys, text(node)))
        elif not isinstance(node, (FlatArray, Composite)) and deprecated_calls.is_empty_node(node):
            entries.append((keys, node if type(node) in (dict, list, tuple) else None))
        elif node_parts is not None:
            for part, value in node_parts.items():
                entries.append((keys if part == WHOLE else (*keys, jax.tree_util.DictKey(part)), value))
        elif callable(node) and name in in_equinox:
            # An Equinox module holds its activations as leaves. They are code, which the target brings.
            entries.append((keys, None))
        else:
            raise CheckpointError(
                f"{name or 'The tree'} is a {type(node).__name__}, but only arrays, numbers and strings are stored."
            )
    if not names or not (leaves or strings_of(tree)):
        raise CheckpointError("The tree holds no array, number or string.")
    return deprecated_calls.nested([(tuple(map(_stored_key, keys)), value) for keys, value in entries])


def check_storable(tree: Tree, leaves: Sequence[Leaf]) -> None:
    """Raises if `tree`, whose leaves are `leaves`, holds anything that cannot be stored."""
    stored_tree(tree, leaves, [{WHOLE: 0}] * len(leaves), str)


def name_of(keys: Sequence[object]) -> str:
    """Returns the name under which Orbax stores the leaf at a key path."""
    return ".".join(deprecated_calls.key_name(key) for key in keys)


def strings_of(tree: Tree) -> list[str]:
    """Returns the names of the strings among a tree's leaves."""
    return [name_of(keys) for keys, leaf in jax.tree.leaves_with_path(tree) if isinstance(leaf, str)]


def module_paths(tree: Tree) -> list[str]:
    """Returns the paths of the outermost NNX modules and optimizers of a tree, and of each `TrainState`'s `params`."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, (nnx.Pytree, TrainState)))
    paths = []
    for keys, node in nodes:
        if _is_module(node):
            paths.append(name_of(keys))
        elif isinstance(node, TrainState) and node.params is not None:
            paths.append(name_of((*keys, jax.tree_util.GetAttrKey("params"))))
    return paths


def equinox_paths(tree: Tree) -> tuple[list[str], list[str]]:
    """Returns the paths of a tree's outermost Equinox modules, and of the Nones in them, which `eqx.filter` leaves."""
    modules = []
    nones = []
    for outer, module in _equinox_modules(tree):
        modules.append(name_of(outer))
        for inner, node in jax.tree.leaves_with_path(module, is_leaf=lambda node: node is None):
            if node is None:
                nones.append(name_of((*outer, *inner)))
    return modules, nones


def _equinox_modules(tree: Tree) -> list[tuple[KeyPath, Tree]]:
    return [
        (keys, node) for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_equinox) if is_equinox(node)
    ]


def _names_in_equinox(tree: Tree) -> set[str]:
    names: set[str] = set()
    for outer, module in _equinox_modules(tree):
        names.update(name_of((*outer, *inner)) for inner, _ in jax.tree.leaves_with_path(module))
    return names


def _check_path(name: str, keys: KeyPath, taken: set[str]) -> None:
    if name in taken:
        raise CheckpointError(
            f"Two leaves have the path {name!r}, so one would overwrite the other. Rename one."
        )
    if any(name_of([key]) == "" for key in keys):
        raise CheckpointError(f"The path {name!r} has an empty key, which cannot be stored. Rename it.")


def _check_value(name: str, node: object) -> None:
    """Raises now, with the leaf's name, for what would fail in the background or could not be read again."""
    if isinstance(node, int) and not -(2**63) <= node < 2**64:
        raise CheckpointError(f"{name} is {node}, which needs more than 64 bits. Store it as a string.")
    if isinstance(node, (np.ndarray, np.generic)):
        dtype = node.dtype
        if dtype.kind in "OSUMm" or dtype.names or not dtype.isnative:
            raise CheckpointError(
                f"{name} has the dtype {dtype}, but an array is stored only if it holds numbers in the "
                "machine's byte order. Convert it first."
            )


def _is_module(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def _without_modules(tree: Tree) -> Tree:
    def pure(node: Tree) -> Tree:
        if not _is_module(node):
            return node
        flat = nnx.to_flat_state(nnx.state(node, graph=True))
        raw = [
            (path, held.get_raw_value() if isinstance(held, nnx.Variable) else held) for path, held in flat
        ]
        return nnx.traversals.unflatten_mapping(dict(raw))

    return jax.tree.map(pure, tree, is_leaf=_is_module)


def _is_stored_whole(node: object) -> bool:
    return isinstance(node, (FlatArray, Composite)) or deprecated_calls.is_empty_or_leaf(node)


def _stored_key(key: object) -> object:
    is_index = isinstance(key, jax.tree_util.SequenceKey)
    return key if is_index else jax.tree_util.DictKey(deprecated_calls.key_name(key))
