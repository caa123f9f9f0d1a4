"""Strided maps from the elements of an array to the elements of a buffer.

Both sides are flat positions, so reshaping the array leaves a map as it is. Any other step splits
the map into parts that each move along whole axes, and gives those new strides.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardax.geometry.box import Box, Shape, row_major_strides, unravel

Dim = tuple[int, int, int]  # count, source stride, target stride


class IndexMap(NamedTuple):
    """Pairs position `source + Σ i·s` of an array with `target + Σ i·t` of a buffer, for `i < count`.

    `dims` holds `(count, s, t)`, with every count above 1 and no negative `s`. No map is empty.
    """

    source: int
    target: int
    dims: tuple[Dim, ...]

    @staticmethod
    def of_box(box: Box, shape: Shape, target: int = 0, strides: Sequence[int] | None = None) -> "IndexMap":
        """Maps a non-empty `box` of an array to a buffer with `strides`, by default row-major."""
        array_strides = row_major_strides(shape)
        dims = zip(
            box.sizes,
            array_strides,
            row_major_strides(box.sizes) if strides is None else strides,
            strict=True,
        )
        return IndexMap(_dot(box.offsets, array_strides), target, tuple(dim for dim in dims if dim[0] > 1))

    @property
    def size(self) -> int:
        """The number of pairs."""
        return math.prod(count for count, _, _ in self.dims)

    @property
    def end(self) -> int:
        """One past the last source position."""
        return self.source + sum((count - 1) * stride for count, stride, _ in self.dims) + 1

    def merged(self) -> "IndexMap":
        """Returns the same pairs in source order, with as few dims as possible."""
        dims: list[Dim] = []
        for count, source, target in sorted(self.dims, key=operator.itemgetter(1), reverse=True):
            if dims and dims[-1][1:] == (count * source, count * target):
                count *= dims.pop()[0]
            dims.append((count, source, target))
        return IndexMap(self.source, self.target, tuple(dims))

    def restrided(self, shape: Shape, offset: int, strides: Shape) -> Iterator["IndexMap"]:
        """Yields the map into a base array, if element `i` of this one is at `offset + i·strides` there."""
        array_strides = row_major_strides(shape)
        for part in self._along_axes(shape, array_strides):
            yield part._restrided(array_strides, offset, strides)

    def clipped(self, shape: Shape, box: Box) -> Iterator["IndexMap"]:
        """Yields the pairs whose source lies in `box`, as maps into an array that holds only that box."""
        array_strides = row_major_strides(shape)
        inner = row_major_strides(box.sizes)
        parts = list(self._along_axes(shape, array_strides))
        for axis, size in enumerate(shape):
            if box.sizes[axis] != size:
                low = box.offsets[axis]
                high = box.offsets[axis] + box.sizes[axis]
                parts = [
                    kept for part in parts for kept in part._between(array_strides[axis], size, low, high)
                ]
        for part in parts:
            yield part._restrided(array_strides, -_dot(box.offsets, inner), inner)

    def bounds(self, shape: Shape) -> Iterator[Box]:
        """Yields boxes of the array that together hold every source position."""
        array_strides = row_major_strides(shape)
        for part in self._along_axes(shape, array_strides):
            first = unravel(part.source, array_strides)
            last = unravel(part.end - 1, array_strides)
            yield Box(first, tuple(high - low + 1 for low, high in zip(first, last, strict=True)))

    def runs(self) -> tuple[np.ndarray, int]:
        """Returns the start of each run of consecutive source positions, and their common length."""
        dims = sorted((stride, count) for count, stride, _ in self.dims if stride)
        length = 1
        while dims and dims[0][0] == length:
            length *= dims.pop(0)[1]
        starts = np.array([self.source], np.int64)
        for stride, count in reversed(dims):
            starts = (starts[:, None] + np.arange(count) * stride).ravel()
        return starts, length

    def source_view(self, flat: np.ndarray) -> np.ndarray:
        """Returns the mapped elements of the array, which is given flat."""
        return self._view(flat, self.source, 1)

    def target_view(self, flat: np.ndarray) -> np.ndarray:
        """Returns the mapped elements of the buffer, which is given flat, in the order of `source_view`."""
        return self._view(flat, self.target, 2)

    def _view(self, flat: np.ndarray, start: int, side: int) -> np.ndarray:
        size = flat.itemsize
        strides = tuple(dim[side] * size for dim in self.dims)
        # This constructor checks the bounds, which `as_strided` does not.
        return np.ndarray(
            tuple(dim[0] for dim in self.dims), flat.dtype, flat.view(np.uint8), start * size, strides
        )

    def _along_axes(self, shape: Shape, array_strides: Shape) -> Iterator["IndexMap"]:
        """Yields parts in which no step carries over from one axis of `shape` into the next."""
        for axis in range(len(shape) - 1, 0, -1):
            first, steps, reach = self._span_on_axis(array_strides[axis], shape[axis])
            if first + reach < shape[axis]:
                continue
            # Split the dim that reaches furthest along this axis.
            dim_index = max(range(len(steps)), key=lambda index: (self.dims[index][0] - 1) * steps[index])
            count, source, target = self.dims[dim_index]
            period = shape[axis] // math.gcd(shape[axis], steps[dim_index])
            if count >= 2 * period:
                # It returns to the same index every `period` steps, so it becomes two dims.
                laps = ((count // period, source * period, target * period), (period, source, target))
                parts = [
                    IndexMap(
                        self.source, self.target, self.dims[:dim_index] + laps + self.dims[dim_index + 1 :]
                    )
                ]
                if count % period:
                    parts.append(self._part(dim_index, count - count % period, count))
            else:
                fitting = count + (shape[axis] - 1 - first - reach) // steps[dim_index]
                middle = fitting if fitting > 0 else count // 2
                parts = [self._part(dim_index, 0, middle), self._part(dim_index, middle, count)]
            for part in parts:
                yield from part._along_axes(shape, array_strides)
            return
        yield self

    def _between(self, stride: int, size: int, low: int, high: int) -> Iterator["IndexMap"]:
        """Yields the parts whose index on one axis lies in `low:high`."""
        first, steps, reach = self._span_on_axis(stride, size)
        if first + reach < low or first >= high:
            return
        if low <= first and first + reach < high:
            yield self
            return
        dim_index = max(range(len(steps)), key=steps.__getitem__)
        count = self.dims[dim_index][0]
        step = steps[dim_index]
        rest = reach - (count - 1) * step  # how far the other dims reach
        # The indices of this dim at which some of their elements lie in range, and at which all do.
        touching = range(max(0, -((first + rest - low) // step)), min(count, -((first - high) // step)))
        inside = range(max(0, -((first - low) // step)), min(count, -((first + rest - high) // step)))
        edges: Sequence[int] = touching
        if inside:
            yield self._part(dim_index, inside.start, inside.stop)
            edges = [*range(touching.start, inside.start), *range(inside.stop, touching.stop)]
        for index in edges:
            yield from self._part(dim_index, index, index + 1)._between(stride, size, low, high)

    def _span_on_axis(self, stride: int, size: int) -> tuple[int, list[int], int]:
        """Returns, on the axis of this `stride` and `size`, the first index, each dim's step and their total reach."""
        steps = [source // stride % size for _, source, _ in self.dims]
        reach = sum((dim[0] - 1) * step for dim, step in zip(self.dims, steps, strict=True))
        return self.source // stride % size, steps, reach

    def _part(self, dim_index: int, start: int, stop: int) -> "IndexMap":
        """Returns the pairs whose index in one dim lies in `start:stop`."""
        _, source, target = self.dims[dim_index]
        kept = ((stop - start, source, target),) if stop - start > 1 else ()
        dims = self.dims[:dim_index] + kept + self.dims[dim_index + 1 :]
        return IndexMap(self.source + start * source, self.target + start * target, dims)

    def _restrided(self, array_strides: Shape, offset: int, strides: Shape) -> "IndexMap":
        """Returns the map with other source strides. None of its steps may carry from one axis into the next."""
        source = offset + _dot(unravel(self.source, array_strides), strides)
        target = self.target
        dims = []
        for count, old, step in self.dims:
            new = _dot(unravel(old, array_strides), strides)
            if new < 0:  # walk this dim backwards, so that no source stride is negative
                source += (count - 1) * new
                target += (count - 1) * step
                new = -new
                step = -step
            dims.append((count, new, step))
        return IndexMap(source, target, tuple(dims))


def merged_runs(maps: Sequence[IndexMap], gap: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and stops of the source positions of `maps`, joined across gaps of at most `gap`."""
    runs = [index_map.runs() for index_map in maps]
    starts = np.concatenate([starts for starts, _ in runs])
    stops = np.concatenate([starts + length for starts, length in runs])
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    stops = np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] - stops[:-1] > gap)
    return starts[np.append(0, breaks + 1)], stops[np.append(breaks, -1)]


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(map(operator.mul, a, b))
