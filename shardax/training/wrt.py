"""Which parameters get a gradient: those of an NNX filter, or of globs."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx

from shardax.aliases import Tree
from shardax.errors import TrainingError
from shardax.layouts.composite import Composite
from shardax.layouts.globs import Globs
from shardax.layouts.trees import Keys, Leaf, dotted


def matching(*globs: str) -> nnx.filterlib.Predicate:
    """Returns the NNX filter for the parameters whose dotted path matches one of `globs`.

        wrt = sx.matching("layers.*.mlp.*", "lm_head.*")
        optimizer = nnx.Optimizer(model, tx, wrt=wrt)

    `sx.value_and_grad` takes the bare globs too, which Flax would take for tags.
    """
    _table(globs)  # raises for a glob that is not a string
    return _Matching(globs)


@dataclass(frozen=True)
class _Matching:
    globs: tuple[str, ...]

    def __call__(self, path: Keys, value: object) -> bool:
        is_parameter = isinstance(value, nnx.Param) or not isinstance(value, nnx.Variable)
        return is_parameter and _table(self.globs).index([dotted(path)]) is not None


@functools.lru_cache(64)
def _table(globs: tuple[str, ...]) -> Globs[bool]:
    return Globs(dict.fromkeys(globs, True))


def selected_leaves(leaves: Sequence[Leaf], model: Tree, wrt: nnx.filterlib.Filter) -> set[int]:
    """Returns the indices of the leaves that `wrt` selects. Their keys start with one for the model itself."""
    is_module = isinstance(model, nnx.Pytree)
    candidates = {
        index: _within_model(leaf) for index, leaf in enumerate(leaves) if _may_train(leaf, is_module)
    }
    selected: set[int] = set()
    for entry in _entries(wrt):
        matches = {index for index, leaf in candidates.items() if _selects(entry, leaf, wrt)}
        if isinstance(entry, str) and not matches and candidates:
            example = next(reversed(candidates.values())).path
            raise TrainingError(
                f"wrt's glob {entry!r} matches no parameter. It must match a whole path, such as {example!r}. "
                "For a tag, use nnx.WithTag."
            )
        selected |= matches
    return selected


def _may_train(leaf: Leaf, in_module: bool) -> bool:
    """Returns whether a leaf is a dense float array that a filter may select. In a module it needs a Variable."""
    if not hasattr(leaf.value, "dtype") or isinstance(leaf.value, Composite):
        return False
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return False
    return leaf.variable is not None or (leaf.trainable and not in_module)


def _entries(wrt: nnx.filterlib.Filter) -> Sequence[nnx.filterlib.Filter]:
    if isinstance(wrt, _Matching):
        return wrt.globs
    return wrt if isinstance(wrt, (list, tuple)) else [wrt]


def _selects(entry: nnx.filterlib.Filter, leaf: Leaf, wrt: nnx.filterlib.Filter) -> bool:
    """Returns whether one entry of `wrt` selects the leaf."""
    if isinstance(entry, str):
        # Flax's optimizer sees only a tied parameter's first path, and `matching` must agree with it.
        names = (leaf.path,) if isinstance(wrt, _Matching) else leaf.names
        return leaf.trainable and _table((entry,)).get(names) is not None
    if leaf.variable is None and entry is nnx.Param:
        return True
    node = leaf.value if leaf.variable is None else leaf.variable
    return nnx.filterlib.to_predicate(entry)(leaf.keys, node)


def _within_model(leaf: Leaf) -> Leaf:
    """Returns the leaf with paths that start at the model, and not at `(model, args, kwargs)`."""

    def shorter(path: str) -> str:
        return path.partition(".")[2]

    relative = shorter(leaf.path) if leaf.relative == leaf.path else leaf.relative
    aliases = tuple(map(shorter, leaf.aliases))
    return dataclasses.replace(
        leaf, keys=leaf.keys[1:], path=shorter(leaf.path), relative=relative, aliases=aliases
    )
