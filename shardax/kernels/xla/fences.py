"""Keeping XLA from rearranging a computation together with its neighbours."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from shardax.aliases import Tree

# Older compilers drop barriers before they fuse.
_BARRIERS_STOP_FUSION = jax.__version_info__ >= (0, 11, 2)


def fenced(function: Callable[..., jax.Array], x: jax.Array, *weights: Tree) -> jax.Array:
    """Returns `function(x, *weights)`, with its operands and its result in memory.

    It also cannot start before `x` is there. Decoding depends on the weights alone, so without that
    XLA may decode every layer of a model ahead of time, or move decoding out of a loop.
    """
    if _BARRIERS_STOP_FUSION:
        x, weights = lax.optimization_barrier((x, weights))
        # Inlined late, it is optimized once for all layers of one shape, so a model compiles much sooner.
        # But shardings do not propagate through such a call.
        if not jax.typeof(x).sharding.mesh.auto_axes:
            function = jax.jit(function, inline=jax.Inline.XLA_LATE)
        return lax.optimization_barrier(function(x, *weights))
    # A conditional stops fusion too. Its condition is always false, but XLA cannot tell.
    first = x[(0,) * x.ndim]
    result = jax.eval_shape(function, x, *weights)
    never = jnp.isnan(first) & (first > 0)
    return lax.cond(never, lambda x, *_: jnp.zeros_like(x, result.dtype, result.shape), function, x, *weights)
