"""Telling `jax.checkpoint` which results are worth keeping for the backward pass, and which never are."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

Result = TypeVar("Result")

ATTENTION = "shardax_attention"
"""The name of attention's output and log-sum-exp. A policy that keeps it runs no attention twice."""
PROJECTION = "shardax_projection"
"""The name of what a mixer's linear layers give, such as queries and keys."""
COSTLY = "shardax_costly"
"""The name of any other large product."""


def projection(result: jax.Array) -> jax.Array:
    """Returns `result` under the name `PROJECTION`."""
    return checkpoint_name(result, PROJECTION)


def costly(result: jax.Array) -> jax.Array:
    """Returns `result`, named so that selective recomputation keeps it though it is no plain `dot`."""
    return checkpoint_name(result, COSTLY)


def attention_result(result: jax.Array) -> jax.Array:
    """Returns `result` under the name `ATTENTION`."""
    return checkpoint_name(result, ATTENTION)


def never_kept(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps `function` so that no checkpoint policy keeps a value from inside it.

    A policy overrides every `jax.checkpoint` within it, but it sees a `custom_jvp` as a single operation.
    """
    opaque = jax.custom_jvp(function)
    opaque.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return opaque
