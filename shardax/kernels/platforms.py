"""Choosing between a kernel and its portable form when a program is lowered.

A tracer does not show its device, so a kernel is chosen for the default one, and the program may yet run elsewhere.
"""

from collections.abc import Callable
from typing import TypeVar

from jax import lax

from shardax.aliases import Tree
from shardax.kernels.kept import never_kept

Result = TypeVar("Result")


def on_platform(
    platform: str, kernel: Callable[..., Result], elsewhere: Callable[..., Result], *operands: Tree
) -> Result:
    """Returns `kernel(*operands)` on `platform`, and `elsewhere(*operands)` on any other.

    Call it from the rules of a custom gradient, and never differentiate it. JAX would keep the residuals of both
    branches, and fails to join their types on some meshes. For that reason no policy can look inside it either.
    """

    def either(*operands: Tree) -> Result:
        return lax.platform_dependent(*operands, default=elsewhere, **{platform: kernel})

    return never_kept(either)(*operands)
