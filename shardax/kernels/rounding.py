"""Rounding sizes up to whole tiles."""

from typing import TypeVar

import jax

Count = TypeVar("Count", int, jax.Array)


def ceil_div(count: Count, divisor: int) -> Count:
    """Returns `count / divisor`, rounded up."""
    return -(-count // divisor)


def rounded_up(count: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple
