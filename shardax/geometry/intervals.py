"""Row-major flat intervals, and the boxes that cover them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from math import ceil, prod
from typing import Any

from shardax.errors import GeometryError
from shardax.geometry.box import Box, checked_shape, row_major_strides, unravel


@dataclass(frozen=True, slots=True)
class IntervalBox(Box):
    """A box whose elements lie at `start:stop` of the buffer that holds its interval."""

    start: int
    stop: int

    def view(self, buffer: Any) -> Any:  # a NumPy or a JAX array, and this package imports no JAX
        """Returns the box's elements in their own shape. Of a NumPy buffer this is a view, not a copy."""
        return buffer[self.start : self.stop].reshape(self.sizes)


def boxes(shape: Iterable[int], start: int, stop: int) -> tuple[IntervalBox, ...]:
    """Returns the fewest ordered boxes that cover elements `start:stop` of a row-major array.

    >>> [(box.offsets, box.sizes) for box in boxes((3, 4), 2, 9)]
    [((0, 2), (1, 2)), ((1, 0), (1, 4)), ((2, 0), (1, 1))]

    Raises:
        GeometryError: if `shape` is a scalar's or the interval is out of range.
    """
    shape = checked_shape(shape)
    if not shape:
        raise GeometryError("A scalar has no boxes. Use the shape (1,) to treat it as one element.")
    try:
        start = operator.index(start)
        stop = operator.index(stop)
    except TypeError:
        raise GeometryError(f"An interval is two integers, but got {start!r}..{stop!r}.") from None
    if not 0 <= start <= stop <= prod(shape):
        raise GeometryError(
            f"The interval {start}..{stop} is out of range: shape {shape} needs "
            f"0 <= start <= stop <= {prod(shape)}."
        )
    strides = row_major_strides(shape)
    covering = []
    position = start
    while position < stop:
        index = unravel(position, strides)
        # The outermost axis on which a whole step starts here and fits gives the largest box.
        axis = next(
            axis for axis, step in enumerate(strides) if position % step == 0 and step <= stop - position
        )
        steps = min(shape[axis] - index[axis], (stop - position) // strides[axis])
        end = position + steps * strides[axis]
        sizes = (1,) * axis + (steps,) + shape[axis + 1 :]
        covering.append(IntervalBox(index, sizes, position - start, end - start))
        position = end
    return tuple(covering)


def even_interval(size: int, world: int, rank: int) -> tuple[int, int]:
    """Returns the elements of `rank` when each of `world` ranks takes `ceil(size / world)` until none are left."""
    length = -(-size // world)
    return min(rank * length, size), min((rank + 1) * length, size)


def proportional_cuts(size: int, units: Sequence[float], block: int) -> tuple[int, ...]:
    """Returns where `size` elements are cut into shares proportional to `units`, on multiples of `block`."""
    blocks = -(-size // block)
    totals = list(accumulate(map(Fraction, units), initial=Fraction(0)))
    return tuple(min(size, block * ceil(blocks * total / totals[-1])) for total in totals)
