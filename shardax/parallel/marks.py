"""Marks in a traced program. Each computes what it wraps, and tells a replay or an analysis what that is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax

from shardax.jaxpr.reader import Operation
from shardax.parallel.recompute import Policy

Result = TypeVar("Result")

# An FP8 product's scale depends on all rows, but changes none.
_ROW_WISE_FUNCTIONS = ("shardax_row_wise", "fp8_product", "_attend_rows")


@dataclass(frozen=True, eq=False)
class LayerMark:
    """The `jax.checkpoint` policy of a region that is one layer.

    Its last operands are `carry_in` arrays from the layer before, and then as many as it has `weights`. Its first
    `carry_out` results go to the layer after.
    """

    policy: Policy
    carry_in: int
    weights: int
    carry_out: int

    def __call__(self, *operation: object, **settings: object) -> bool:
        return self.policy(*operation, **settings)


@dataclass(frozen=True)
class ShareMark:
    """The `jax.checkpoint` policy of a region that takes this device's share of a leading axis that `axes` split."""

    axes: tuple[str, ...]

    def __call__(self, *operation: object, **settings: object) -> bool:
        return False


def own_share(array: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Returns this device's share of the leading axis. A weight that `axes` already split there is not gathered."""

    def share(array: jax.Array) -> jax.Array:
        size = len(array) // jax.lax.axis_size(axes)
        return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(axes) * size, size)

    return jax.checkpoint(share, policy=ShareMark(axes))(array)


def marked_row_wise(function: Callable[[], Result]) -> Result:
    """Returns `function()`, whose arrays lead with the rows and each depend on that row of its inputs alone."""

    def shardax_row_wise() -> Result:
        return function()

    return jax.jit(shardax_row_wise)()


def is_marked_row_wise(operation: Operation) -> bool:
    """Returns whether `marked_row_wise` made the operation, or it is one of shardax's that treat each row alone."""
    return operation.name == "jit" and operation.settings["name"] in _ROW_WISE_FUNCTIONS
