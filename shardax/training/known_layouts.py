"""The layouts in which `value_and_grad` has seen parameters, for an optimizer that gets them bare.

`nnx.Optimizer` strips the Variables and hands optax the very arrays that were in them.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import jax

from shardax.layouts.flat_array import FlatArray
from shardax.layouts.placement import Placement

_seen: dict[int, tuple[weakref.ref[Any], Placement]] = {}


def remember_layouts(values: Iterable[Any]) -> None:
    """Notes the placement of each flat array for as long as its buffer lives."""
    for value in values:
        if isinstance(value, FlatArray) and isinstance(value.buffer, jax.Array):
            key = id(value.buffer)
            reference = weakref.ref(value.buffer, lambda _, key=key: _seen.pop(key, None))  # type: ignore[misc]
            _seen[key] = (reference, value.placement)


def known_layout(buffer: Any) -> Placement | None:
    """The placement that was noted for this very buffer, if any."""
    reference, placement = _seen.get(id(buffer), (None, None))
    return placement if reference is not None and reference() is buffer else None
