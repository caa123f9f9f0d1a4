"""Recording what the modules of an NNX or Linen model return while it runs."""

import contextvars
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from flax import linen
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.layouts.tree_moves import for_computing
from shardax.layouts.trees import dotted
from shardax.planning.porting.layer_types import nnx_modules

_RECORD: contextvars.ContextVar[Callable[[str, Tree], Tree]] = contextvars.ContextVar("record")


def recorded_outputs(
    tree: Tree, run: Callable[[Tree], object], wanted: set[str]
) -> dict[str, list[np.ndarray]]:
    """Returns the first array of each call of the `wanted` modules, by path, in the order in which they finish."""
    outputs: dict[str, list[np.ndarray]] = {}

    def record(path: str, result: Tree) -> Tree:
        arrays = [leaf for leaf in jax.tree.leaves(result) if hasattr(leaf, "shape")]
        if path not in wanted or not arrays:
            return result
        output = arrays[0]
        calls = outputs.setdefault(path, [])

        def keep(value: ArrayLike) -> ArrayLike:
            calls.append(np.array(value))
            return value

        if not isinstance(output, jax.core.Tracer):
            keep(output)
            return result
        # Linen's scan refuses a callback with effects, so the value passes through a pure one.
        like = jax.ShapeDtypeStruct(output.shape, output.dtype)
        kept = jax.pure_callback(keep, like, output, vmap_method="expand_dims")
        return jax.tree.map(lambda leaf: kept if leaf is output else leaf, result)

    def intercept(
        call: Callable[..., Tree], args: Tree, kwargs: Tree, context: linen.module.InterceptorContext
    ) -> Tree:
        result = call(*args, **kwargs)
        is_call = context.method_name == "__call__" and context.module.scope is not None
        return record(dotted(context.module.path), result) if is_call else result

    tree = for_computing(tree)  # a copy, whose classes may be changed
    for keys, module in list(nnx_modules(tree)):
        if dotted(keys) in wanted and callable(module) and not hasattr(module, "recorded_as"):
            module.recorded_as = dotted(keys)
            object.__setattr__(module, "__class__", _recording(type(module)))  # type: ignore[arg-type]
    token = _RECORD.set(record)
    try:
        with linen.intercept_methods(intercept), _jit_key()(object()):
            jax.block_until_ready(run(tree))
    finally:
        _RECORD.reset(token)
    return outputs


@functools.cache
def _jit_key() -> Callable[[object], AbstractContextManager[object]]:
    """Returns a context whose value is part of `jit`'s cache key.

    A function traced before would record nothing, or into an earlier run.
    """
    return jax.make_user_context()


@functools.cache
def _recording(kind: Any) -> type:
    """Returns a subclass of an NNX module's class that records each call."""

    def call(self: Tree, *args: Tree, **kwargs: Tree) -> Tree:
        return _RECORD.get()(self.recorded_as, kind.__call__(self, *args, **kwargs))

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
