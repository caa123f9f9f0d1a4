"""Gathering weights again for the backward pass, instead of keeping them.

`jax.checkpoint` could do that, but would override the model's own policies. So a pullback is made twice,
and takes from the second what depends on the weights alone. The rest of the second is unused.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from shardax.jaxpr.dependencies import COMPUTED, DATA, WEIGHTS, dependencies


def residuals_to_keep(pullback: Any, labels: Any) -> list[Any]:
    """What the backward pass needs, with None for what was computed from the weights alone."""
    pairs = zip(jax.tree.leaves(pullback), jax.tree.leaves(labels), strict=True)
    return [None if found == WEIGHTS | COMPUTED else residual for residual, found in pairs]


def with_residuals(pullback: Any, kept: list[Any]) -> Any:
    """The second `pullback`, with what was kept of the first."""
    residuals, structure = jax.tree.flatten(pullback)
    return jax.tree.unflatten(structure, _merged(kept, residuals))


def regathering(function: Callable[[list[Any], list[Any]], list[Any]]) -> Callable[..., list[Any]]:
    """`function(shards, others)` for the body of a loop, which would stack up every round's whole weights."""

    @jax.jit(inline=True)
    def linearize(live: Any, fixed: Any) -> tuple[list[Any], Any, list[Any]]:
        def floats_and_rest(live: Any) -> tuple[list[Any], list[Any]]:
            results = function(*map(_merged, live, fixed))
            return _parted(results, [jnp.issubdtype(result.dtype, jnp.inexact) for result in results])

        return jax.vjp(floats_and_rest, live, has_aux=True)

    def forward(*groups: list[Any]) -> tuple[list[Any], Any]:
        parted = (_parted([x.value for x in group], [x.perturbed for x in group]) for group in groups)
        live, fixed = zip(*parted, strict=True)
        labels = dependencies(linearize, [live, fixed], [(WEIGHTS, DATA)] * 2, DATA)[1]
        floats, pullback, rest = linearize(live, fixed)
        return _merged(floats, rest), (residuals_to_keep(pullback, labels), live, fixed)

    def backward(saved: Any, cotangents: list[Any]) -> Any:
        floats, pullback, _ = linearize(*saved[1:])
        given = [
            None if result is None else jnp.zeros_like(result) if isinstance(found, SymbolicZero) else found
            for result, found in zip(floats, cotangents, strict=True)
        ]
        return with_residuals(pullback, saved[0])(given)[0]

    call = jax.custom_vjp(function)
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _parted(values: list[Any], chosen: list[bool]) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(values, chosen, strict=True))
    return [value if taken else None for value, taken in pairs], [None if t else value for value, t in pairs]


def _merged(first: list[Any], second: list[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]
