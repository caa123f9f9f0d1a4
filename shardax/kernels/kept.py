"""Telling `jax.checkpoint` which results are worth keeping for the backward pass, and which never are."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

COSTLY = "shardax_costly"

_is_named = jax.checkpoint_policies.save_only_these_names(COSTLY)


def costly(result: jax.Array) -> jax.Array:
    """`result`, named so that selective recomputation keeps it though it is no plain `dot`."""
    return checkpoint_name(result, COSTLY)


def is_costly(primitive: Any, *operands: Any, **params: Any) -> bool:
    """The policy that keeps what `costly` named, and cuDNN's results, which no name can reach."""
    return str(primitive).startswith("dot_product_attention") or _is_named(primitive, *operands, **params)


def never_kept(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one operation. A policy overrides every checkpoint within it, but cannot look in here."""
    opaque = jax.custom_jvp(function)
    opaque.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return opaque
