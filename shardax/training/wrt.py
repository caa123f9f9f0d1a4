"""Which parameters get a gradient: those of an NNX filter, or of globs."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx

from shardax.errors import TrainingError
from shardax.layouts.composite import Composite
from shardax.layouts.globs import Globs
from shardax.layouts.trees import Keys, Leaf, dotted


def matching(*globs: str) -> Any:
    """Returns the NNX filter for the parameters whose dotted path matches one of `globs`.

        wrt = sx.matching("layers.*.mlp.*", "lm_head.*")
        optimizer = nnx.Optimizer(model, tx, wrt=wrt)

    `sx.value_and_grad` takes the bare globs too, which Flax would take for tags.
    """
    _table(globs)
    return _Matching(globs)


@dataclass(frozen=True)
class _Matching:
    globs: tuple[str, ...]

    def __call__(self, path: Keys, value: Any) -> bool:
        is_parameter = isinstance(value, nnx.Param) or not isinstance(value, nnx.Variable)
        return is_parameter and _table(self.globs).index([dotted(path)]) is not None


@functools.lru_cache(64)
def _table(globs: tuple[str, ...]) -> Globs[bool]:
    return Globs(dict.fromkeys(globs, True))


def selected_leaves(leaves: Sequence[Leaf], model: Any, wrt: Any) -> set[int]:
    """Returns the indices of the leaves that `wrt` selects. Their keys start with one for the model itself."""
    is_module = isinstance(model, nnx.Pytree)
    candidates = {
        index: _within_model(leaf)
        for index, leaf in enumerate(leaves)
        if hasattr(leaf.value, "dtype")
        and not isinstance(leaf.value, Composite)
        and jnp.issubdtype(leaf.dtype, jnp.inexact)
        and (leaf.variable is not None or (leaf.trainable and not is_module))
    }
    selected: set[int] = set()
    for one in wrt.globs if isinstance(wrt, _Matching) else wrt if isinstance(wrt, (list, tuple)) else [wrt]:
        found = {index for index, leaf in candidates.items() if _selects(one, leaf, wrt)}
        if isinstance(one, str) and not found and candidates:
            example = next(reversed(candidates.values())).path
            raise TrainingError(
                f"wrt's glob {one!r} matches no parameter. It must match a whole path, such as {example!r}. "
                "For a tag, use nnx.WithTag."
            )
        selected |= found
    return selected


def _selects(one: Any, leaf: Leaf, wrt: Any) -> bool:
    """Returns whether `one`, which is `wrt` or an entry of it, selects the leaf."""
    if isinstance(
        wrt, _Matching
    ):  # Flax's optimizer sees only a tied parameter's first path, and this must agree
        return leaf.trainable and _table((one,)).get([leaf.path]) is not None
    if isinstance(one, str):
        return leaf.trainable and _table((one,)).get(leaf.names) is not None
    if leaf.variable is None and one is nnx.Param:
        return True
    return nnx.filterlib.to_predicate(one)(leaf.keys, leaf.value if leaf.variable is None else leaf.variable)


def _within_model(leaf: Leaf) -> Leaf:
    def shorter(path: str) -> str:
        return path.partition(".")[2]

    relative = shorter(leaf.path) if leaf.relative == leaf.path else leaf.relative
    aliases = tuple(map(shorter, leaf.aliases))
    return dataclasses.replace(
        leaf, keys=leaf.keys[1:], path=shorter(leaf.path), relative=relative, aliases=aliases
    )
