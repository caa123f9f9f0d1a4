"""The nested dicts and lists that Orbax is given in place of a user's tree."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState

from shardax.errors import CheckpointError
from shardax.io.formats.leaf_info import VALUE
from shardax.io.formats.orbax import deprecated_calls
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.targets import WHOLE
from shardax.layouts.trees import Leaf, is_equinox


def stored_tree(
    tree: Any, leaves: Sequence[Leaf], parts: Sequence[dict[str, Any]], text: Callable[[str], Any]
) -> Any:
    """Returns `tree` as Orbax stores it, with `parts[i]` for `leaves[i]` and `text(string)` for each string.

    A pytree keeps the structure that stock Orbax gives it. An NNX module or optimizer becomes its
    state as a pure dict, and a packed weight a dict of its parts.
    """
    by_path = {
        path: held for leaf, held in zip(leaves, parts, strict=True) for path in (leaf.path, *leaf.aliases)
    }
    # An Equinox module holds its activations as leaves. They are code, which the target brings.
    in_equinox = {
        name_of((*outer, *inner))
        for outer, node in jax.tree.leaves_with_path(tree, is_leaf=is_equinox)
        if is_equinox(node)
        for inner, _ in jax.tree.leaves_with_path(node)
    }
    entries: list[tuple[Any, Any]] = []
    names: set[str] = set()
    for keys, node in jax.tree.leaves_with_path(_without_modules(tree), is_leaf=_is_stored_whole):
        name = name_of(keys)
        if name in names:
            raise CheckpointError(
                f"Two leaves have the path {name!r}, so one would overwrite the other. Rename one."
            )
        if keys and "" in (name_of([key]) for key in keys):
            raise CheckpointError(f"The path {name!r} has an empty key, which cannot be stored. Rename it.")
        names.add(name)
        _check_value(name or "The tree", node)
        held = by_path.get(name, by_path.get(name.removesuffix(VALUE).removesuffix(".")))
        keys = keys or (jax.tree_util.DictKey(VALUE),)
        if isinstance(node, str):
            entries.append((keys, text(node)))
        elif not isinstance(node, (FlatArray, Composite)) and deprecated_calls.is_empty_node(node):
            entries.append((keys, node if type(node) in (dict, list, tuple) else None))
        elif held is None and callable(node) and name in in_equinox:
            entries.append((keys, None))
        elif held is None:
            raise CheckpointError(
                f"{name or 'The tree'} is a {type(node).__name__}, but only arrays, numbers and strings are stored."
            )
        else:
            entries += [
                (keys if part == WHOLE else (*keys, jax.tree_util.DictKey(part)), value)
                for part, value in held.items()
            ]
    if not names or not (leaves or strings_of(tree)):
        raise CheckpointError("The tree holds no array, number or string.")
    return deprecated_calls.nested([(tuple(map(_stored_key, keys)), value) for keys, value in entries])


def name_of(keys: Sequence[Any]) -> str:
    """Returns the name under which Orbax stores the leaf at a key path."""
    return ".".join(deprecated_calls.key_name(key) for key in keys)


def strings_of(tree: Any) -> list[str]:
    """Returns the names of the strings among a tree's leaves."""
    return [name_of(keys) for keys, leaf in jax.tree.leaves_with_path(tree) if isinstance(leaf, str)]


def module_paths(tree: Any) -> list[str]:
    """Returns where the outermost NNX modules and optimizers of a tree stand, and each `TrainState`'s parameters."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, (nnx.Pytree, TrainState)))
    return [
        name_of(keys if _is_module(node) else (*keys, jax.tree_util.GetAttrKey("params")))
        for keys, node in nodes
        if _is_module(node) or (isinstance(node, TrainState) and node.params is not None)
    ]


def equinox_paths(tree: Any) -> tuple[list[str], list[str]]:
    """Returns where the outermost Equinox modules of a tree stand, and the Nones in them, as `eqx.filter` leaves."""
    modules = [pair for pair in jax.tree.leaves_with_path(tree, is_leaf=is_equinox) if is_equinox(pair[1])]
    holes = [
        name_of((*outer, *inner))
        for outer, module in modules
        for inner, node in jax.tree.leaves_with_path(module, is_leaf=lambda node: node is None)
        if node is None
    ]
    return [name_of(keys) for keys, _ in modules], holes


def _check_value(name: str, node: Any) -> None:
    """Refuses now, and by name, what would fail in the background or could not be read again."""
    if isinstance(node, int) and not -(2**63) <= node < 2**64:
        raise CheckpointError(f"{name} is {node}, which needs more than 64 bits. Store it as a string.")
    if isinstance(node, (np.ndarray, np.generic)):
        dtype = node.dtype
        if dtype.kind in "OSUMm" or dtype.names or not dtype.isnative:
            raise CheckpointError(
                f"{name} has the dtype {dtype}, but an array is stored only if it holds numbers in the "
                "machine's byte order. Convert it first."
            )


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Pytree)


def _without_modules(tree: Any) -> Any:
    def pure(node: Any) -> Any:
        if not _is_module(node):
            return node
        flat = nnx.to_flat_state(nnx.state(node, graph=True))
        raw = [
            (path, held.get_raw_value() if isinstance(held, nnx.Variable) else held) for path, held in flat
        ]
        return nnx.traversals.unflatten_mapping(dict(raw))

    return jax.tree.map(pure, tree, is_leaf=_is_module)


def _is_stored_whole(node: Any) -> bool:
    return isinstance(node, (FlatArray, Composite)) or deprecated_calls.is_empty_or_leaf(node)


def _stored_key(key: Any) -> Any:
    is_index = isinstance(key, jax.tree_util.SequenceKey)
    return key if is_index else jax.tree_util.DictKey(deprecated_calls.key_name(key))
