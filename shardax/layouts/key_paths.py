"""Paths into a pytree, and the paths at which it holds optax state."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from flax import nnx

from shardax.aliases import Tree


def key_of(entry: object) -> Any:
    """Returns the name or index in an entry of a JAX key path."""
    for field in ("key", "name", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return str(entry)


def only_top_level() -> Callable[[object], bool]:
    """Returns an `is_leaf` that opens only the first node that it is shown."""
    answers = iter((False,))
    return lambda _: next(answers, True)


def is_optax_state(node: object) -> bool:
    """Returns whether `node` is one of the named tuples in which optax keeps its state."""
    return isinstance(node, tuple) and type(node).__module__.startswith(("optax.", "shardax."))


def optax_states(node: Tree, keys: tuple[Hashable, ...] = ()) -> Iterator[tuple[Hashable, ...]]:
    """Yields the path of each optax state within `node`. It does not enter modules."""
    if isinstance(node, (nnx.Variable, nnx.State, nnx.Module)):
        return
    if is_optax_state(node):
        yield keys
    for path, child in jax.tree.leaves_with_path(node, is_leaf=only_top_level()):
        if path:
            yield from optax_states(child, (*keys, key_of(path[0])))
