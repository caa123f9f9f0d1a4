"""`shard` and `init`, which also tell an `sx.optimizer` in the new tree how its model now lies."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shardax.layouts import tree_moves
from shardax.training.optimizers import rebind_optimizers

Arguments = ParamSpec("Arguments")
Tree = TypeVar("Tree")


def _rebinding(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def rebound(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tree:
        tree = function(*args, **kwargs)
        rebind_optimizers(tree)
        return tree

    return rebound


shard = _rebinding(tree_moves.shard)
init = _rebinding(tree_moves.init)
