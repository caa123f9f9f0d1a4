"""Steering where a gradient goes, and when a value is computed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from shardax.aliases import Tree


def with_tangent_of(value: jax.Array, source: jax.Array) -> jax.Array:
    """Returns `value`, with the gradient going to `source`: an array of the same numbers, perhaps in a wider dtype.

    Nothing reads `source`, so the compiler does not compute it.
    """
    return _rerouted(value, source) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def jvp_of_nonzero(function: Callable[..., Tree], primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """Returns what `jax.jvp` does, and differentiates for no argument whose tangent is a `SymbolicZero`."""
    leaves, structure = jax.tree.flatten(primals)
    nonzero = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_nonzero(values: dict[int, jax.Array]) -> Tree:
        merged = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, merged))

    return jax.jvp(of_nonzero, ({index: leaves[index] for index in nonzero},), (nonzero,))


def after(awaited: Tree, values: Tree) -> Tree:
    """Returns `values`, without a gradient, and not before `awaited` is ready."""
    return jax.lax.optimization_barrier(jax.lax.stop_gradient((awaited, values)))[1]


@jax.custom_jvp
def _rerouted(value: jax.Array, source: jax.Array) -> jax.Array:
    return value


@_rerouted.defjvp
def _rerouted_jvp(primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    return _rerouted(*primals), tangents[1].astype(primals[0].dtype)
