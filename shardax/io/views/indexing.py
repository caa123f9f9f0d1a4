"""Reading the indices, axes and sizes that users give to a view."""

import operator
from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from shardax.errors import RuleError
from shardax.geometry.box import Shape

AxisIndex = int | np.integer | slice | EllipsisType | None
Index = AxisIndex | tuple[AxisIndex, ...]


def integers(arguments: tuple[object, ...]) -> Shape:
    """Returns the integers that were passed one by one, or as one sequence."""
    values = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments
    try:
        return tuple(map(operator.index, values))  # type: ignore[arg-type]  # this is the check
    except TypeError:
        raise RuleError(f"Expected integers, but got {arguments!r}.") from None


def selection(index: Index, shape: Shape) -> tuple[tuple[range, ...], Shape]:
    """Returns the range that a NumPy-style index takes on each axis of `shape`, and the shape of its result."""
    ranges: list[range] = []
    new_shape = []
    for entry in _without_ellipsis(index, shape):
        if entry is None:
            new_shape.append(1)
            continue
        axis = len(ranges)
        try:
            picked = range(shape[axis])[entry]
        except (IndexError, TypeError, ValueError):
            raise RuleError(f"{entry!r} is no index into axis {axis} of {shape}.") from None
        if isinstance(picked, range):
            ranges.append(picked)
            new_shape.append(len(picked))
        else:
            ranges.append(range(picked, picked + 1))
    return tuple(ranges), tuple(new_shape)


def _without_ellipsis(index: Index, shape: Shape) -> list[int | np.integer | slice | None]:
    """Checks the index, and returns it with a whole slice for each axis that it leaves out."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_basic, entries)):
        raise RuleError(f"A view takes integers, slices, ... and None as indices, but got {index!r}.")
    explicit = [entry for entry in entries if not isinstance(entry, EllipsisType)]
    indexed_axes = sum(entry is not None for entry in explicit)
    ellipses = len(entries) - len(explicit)
    if indexed_axes > len(shape) or ellipses > 1:
        raise RuleError(f"The index {index!r} has more axes than the shape {shape}.")
    position = entries.index(...) if ellipses else len(entries)
    explicit[position:position] = [slice(None)] * (len(shape) - indexed_axes)
    return explicit


def _is_basic(entry: object) -> bool:
    return entry is None or entry is ... or type(entry) in (slice, int) or isinstance(entry, np.integer)
