"""Axis-aligned boxes over a logical array."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardax.errors import GeometryError

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Box:
    """The elements from `offsets` up to `offsets + sizes` on each axis."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        """Returns the box that covers an array of `shape`."""
        return Box((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.sizes)

    @property
    def ends(self) -> Shape:
        """The first index past the box on each axis."""
        return tuple(map(operator.add, self.offsets, self.sizes))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects the box from the logical array."""
        return tuple(map(slice, self.offsets, self.ends))

    def intersect(self, other: "Box") -> "Box | None":
        """Returns the elements in both boxes, or None if there are none."""
        offsets = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(map(operator.sub, map(min, self.ends, other.ends), offsets))
        return Box(offsets, sizes) if all(size > 0 for size in sizes) else None

    def along(self, axis: int, start: int, stop: int) -> "Box":
        """Returns this box with the indices `start:stop` on one axis."""
        offsets = list(self.offsets)
        sizes = list(self.sizes)
        offsets[axis] = start
        sizes[axis] = stop - start
        return Box(tuple(offsets), tuple(sizes))

    def relative_to(self, outer: "Box") -> "Box":
        """Returns this box as an index into an array that holds only `outer`."""
        return Box(tuple(map(operator.sub, self.offsets, outer.offsets)), self.sizes)


def checked_shape(shape: Iterable[int]) -> Shape:
    """Returns `shape` as Python integers, which do not wrap around as NumPy's do."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise GeometryError(f"A shape is a sequence of integers, but got {shape!r}.") from None
    if any(size < 0 for size in sizes):
        raise GeometryError(f"A shape has no negative sizes, but got {sizes}.")
    if math.prod(sizes) > MAX_ELEMENTS:
        raise GeometryError(f"The shape {sizes} overflows: an array holds at most 2**63 - 1 elements.")
    return sizes


def row_major_strides(shape: Sequence[int]) -> Shape:
    """Returns how many elements apart the neighbours on each axis are."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def unravel(position: int, strides: Shape) -> Shape:
    """Returns the index of the element at a row-major `position`."""
    index = []
    for stride in strides:
        digit, position = divmod(position, stride)
        index.append(digit)
    return tuple(index)


def union(boxes: Iterable[Box]) -> list[Box]:
    """Returns disjoint boxes that cover exactly what `boxes` cover, with neighbours merged.

    It cuts the first axis into slabs at every edge of a box, and takes the union of each slab's cross-section.
    """
    distinct = {(box.offsets, box.sizes) for box in boxes if box.size}
    if len(distinct) < 2:
        return [Box(*box) for box in distinct]
    edges = sorted({edge for offsets, sizes in distinct for edge in (offsets[0], offsets[0] + sizes[0])})
    slabs: list[tuple[int, int, list[Box]]] = []
    for start, stop in itertools.pairwise(edges):
        section = union(
            Box(offsets[1:], sizes[1:])
            for offsets, sizes in distinct
            if offsets[0] <= start < offsets[0] + sizes[0]
        )
        if slabs and slabs[-1][2] == section:
            start, _, _ = slabs.pop()
        slabs.append((start, stop, section))
    merged = []
    for start, stop, section in slabs:
        merged += [Box((start, *box.offsets), (stop - start, *box.sizes)) for box in section]
    return merged


def cells_touched(box: Box, cell: Shape) -> Box:
    """Returns which cells of a regular grid a box touches."""
    first = tuple(offset // step for offset, step in zip(box.offsets, cell, strict=True))
    last = tuple(-(-end // step) for end, step in zip(box.ends, cell, strict=True))
    return Box(first, tuple(map(operator.sub, last, first)))


def box_of_cells(cells: Box, cell: Shape, shape: Shape) -> Box:
    """Returns the elements of an array in some cells of a regular grid. The last cell on an axis may be short."""
    first = tuple(map(operator.mul, cells.offsets, cell))
    ends = map(min, map(operator.mul, cells.ends, cell), shape)
    return Box(first, tuple(map(operator.sub, ends, first)))


def grid_cells(box: Box, cell: Shape, shape: Shape) -> Iterator[Box]:
    """Yields the elements of each cell that a box touches, in row-major order."""
    touched = cells_touched(box, cell)
    for index in itertools.product(*map(range, touched.offsets, touched.ends)):
        yield box_of_cells(Box(index, (1,) * len(index)), cell, shape)


def chunks(box: Box, limit: int, axes: Sequence[int] | None = None) -> Iterator[Box]:
    """Yields `box` in parts of at most `limit` elements, cut along `axes` in that order of preference."""
    axes = range(len(box.sizes)) if axes is None else axes
    if box.size <= limit or not axes:
        yield box
        return
    axis = axes[0]
    step = max(1, limit // (box.size // box.sizes[axis]))
    for start in range(box.offsets[axis], box.ends[axis], step):
        yield from chunks(box.along(axis, start, min(start + step, box.ends[axis])), limit, axes[1:])
