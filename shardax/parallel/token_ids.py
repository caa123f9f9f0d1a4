"""Dropout whose mask goes by a token's place in the batch, however that is cut into blocks or sent to devices."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.aliases import Tree


class DropsByToken(nnx.Module):
    """A module with dropout on its inputs. While it has `token_ids`, each token's mask depends on its id alone."""

    dropout: nnx.Dropout | None = None
    token_ids: jax.Array | None = None

    @property
    def is_dropping(self) -> bool:
        return self.dropout is not None and not self.dropout.deterministic and self.dropout.rate > 0

    def dropped(self, inputs: jax.Array) -> jax.Array:
        """Returns `inputs` `[*tokens, features]` after dropout."""
        if self.dropout is None:
            return inputs
        if self.token_ids is None or not self.is_dropping:
            return self.dropout(inputs)
        stream: Any = self.dropout.rngs
        key = jax.random.fold_in(stream.key[...], stream.count[...])
        keep_rate = 1 - self.dropout.rate

        def mask(token: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(key, token), keep_rate, inputs.shape[-1:])

        kept = jax.vmap(mask)(self.token_ids.reshape(-1)).reshape(inputs.shape)
        return jnp.where(kept, inputs / keep_rate, 0)


def new_token_ids(tree: Tree, shape: tuple[int, ...]) -> jax.Array | None:
    """Advances the dropout in `tree` to new masks, and returns ids for tokens of `shape`, or None without dropout."""
    modules = _dropping(tree)
    for module in modules:
        module.dropout.rngs.count[...] += 1  # type: ignore[union-attr]
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) if modules else None


def is_dropping(tree: Tree) -> bool:
    """Returns whether any module in `tree` would draw masks."""
    return bool(_dropping(tree))


def token_ids_in(tree: Tree) -> jax.Array | None:
    """Returns the ids that `with_token_ids` has given to the modules in `tree`."""
    return next((module.token_ids for module in _dropping(tree)), None)


@contextlib.contextmanager
def with_token_ids(tree: Tree, ids: jax.Array | None) -> Iterator[None]:
    """Tells the modules in `tree` which tokens they are called on."""
    modules = [] if ids is None else _dropping(tree)
    before = [module.token_ids for module in modules]
    for module in modules:
        module.token_ids = nnx.data(ids)
    try:
        yield
    finally:
        for module, old in zip(modules, before, strict=True):
            del module.token_ids
            if old is not None:
                module.token_ids = nnx.data(old)


def without_token_ids(tree: Tree) -> Tree:
    """Returns a copy of `tree` whose modules hold only their weights."""
    copy = jax.tree.map(lambda leaf: leaf, tree)
    for module in _dropping(copy):
        if module.token_ids is not None:
            del module.token_ids
    return copy


def _dropping(tree: Tree) -> list[DropsByToken]:
    modules = []
    for root in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if isinstance(root, nnx.Module):
            for _, node in nnx.iter_graph(root, graph=True):
                if isinstance(node, DropsByToken) and node.is_dropping:
                    modules.append(node)
    return modules
