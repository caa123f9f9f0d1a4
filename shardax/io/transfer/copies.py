"""Copies between stored elements and host buffers. Reading and writing run them in opposite directions."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardax.errors import RuleError
from shardax.geometry.box import Box, Shape, row_major_strides
from shardax.geometry.index_maps import IndexMap
from shardax.io.transfer.transpose import assign
from shardax.io.views.packed_view import stored_at
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.steps import Function, Step
from shardax.io.views.tensors import ChunkedTensor
from shardax.io.views.view import Tensor, View
from shardax.layouts.placement import Piece

Item = TypeVar("Item")


class Copy(NamedTuple):
    """Pairs elements of `holder` with those of a flat `buffer`, with `steps` between them."""

    holder: View
    index_map: IndexMap
    steps: tuple[Step, ...]
    buffer: np.ndarray

    def within(self, shape: Shape, box: Box) -> Iterator["Copy"]:
        """Yields the parts whose stored side lies in `box`, against an array that holds only that box."""
        return (self._replace(index_map=part) for part in self.index_map.clipped(shape, box))

    def pull(self, stored: np.ndarray) -> None:
        """Fills the buffer's side from the flat `stored` values."""
        functions = [step.forward for step in self.steps]
        values = self._apply(functions, self.index_map.source_view(stored))
        assign(self.index_map.target_view(self.buffer), values)

    def push(self, stored: np.ndarray) -> None:
        """Fills the flat `stored` values from the buffer's side."""
        assign(self.index_map.source_view(stored), self.stored_values())

    def stored_values(self) -> np.ndarray:
        """Returns the buffer's side as it is stored, in the order of the map."""
        functions = [step.backward for step in reversed(self.steps)]
        return self._apply(functions, self.index_map.target_view(self.buffer))

    def _apply(self, functions: Sequence[Function], values: np.ndarray) -> np.ndarray:
        try:
            for function in functions:
                values = np.asarray(function(values))
        except RuleError as error:
            raise type(error)(f"{self.holder.tensors[0].key!r}: {error}") from None
        return values


def has_unit_strides(index_map: IndexMap) -> bool:
    """Returns whether both sides of the map advance one element at a time."""
    return all(dim[1:] == (1, 1) for dim in index_map.dims)


def box_copies(view: View, box: Box, buffer: np.ndarray) -> list[Copy]:
    """Returns the copies between a box of `view` and a contiguous buffer of the box's shape."""
    return _copies(view, IndexMap.of_box(box, view.shape), buffer) if box.size else []


def unbacked(view: View) -> np.ndarray:
    """Returns a stand-in buffer for copies that are only counted."""
    return np.empty(0, view.dtype)


def piece_copies(
    view: View, piece: Piece, buffer: np.ndarray, size: int | None = None, order: Shape | None = None
) -> list[Copy]:
    """Returns the copies between a piece of `view` and its place in a device's contiguous buffer of `size`.

    With `order`, the piece's axes lie in that order in its place.
    """
    buffer_row = (size or buffer.size) // piece.rows
    piece_row = piece.stop - piece.start
    axes = range(view.ndim) if order is None else order
    ordered_sizes = [piece.box.sizes[axis] for axis in axes]
    strides = [0] * view.ndim
    for axis, stride in zip(axes, row_major_strides(ordered_sizes), strict=True):
        # The axes that count rows are a whole row of the buffer apart, not just the piece's part of it.
        strides[axis] = stride // piece_row * buffer_row if stride >= piece_row else stride
    return _copies(view, IndexMap.of_box(piece.box, view.shape, piece.start, strides), buffer)


def by_holder(copies: Iterable[Copy]) -> dict[Tensor | Recoding, list[Copy]]:
    """Returns the copies of each tensor, and those of all the outputs of each recoding."""
    found: dict[Tensor | Recoding, list[Copy]] = {}
    for copy in copies:
        holder = copy.holder.recoding if isinstance(copy.holder, Recoded) else copy.holder
        assert isinstance(holder, (Tensor, Recoding))
        found.setdefault(holder, []).append(copy)
    return found


def windows(tensor: View, copies: Sequence[Copy], nbytes: int) -> Iterator[tuple[int, int, list[Copy]]]:
    """Yields flat intervals `start, stop` of `tensor` of about `nbytes`, each with the parts of `copies` in it."""
    length = max(1, nbytes // tensor.dtype.itemsize)
    row = next((stride for stride in row_major_strides(tensor.shape) if stride <= length), 1)
    length -= length % row  # whole rows keep the maps simple
    touching: dict[int, list[Copy]] = {}
    for copy in copies:
        first = copy.index_map.source // length
        last = (copy.index_map.end - 1) // length
        for index in range(first, last + 1):
            touching.setdefault(index, []).append(copy)
    size = tensor.size
    for index in sorted(touching):
        start = index * length
        stop = min(size, (index + 1) * length)
        window = Box((start,), (stop - start,))
        parts = [part for copy in touching[index] for part in copy.within((size,), window)]
        if parts:
            yield start, stop, parts


def storage_order(view: View) -> list[int]:
    """Returns the axes of `view`, from the one whose neighbours are stored farthest apart to the nearest."""
    _, distances = _distances(view)
    return sorted(range(view.ndim), key=distances.__getitem__, reverse=True)


def stored_block(view: View) -> Shape | None:
    """Returns the shape that a stored chunk has in `view`, as far as it keeps one, or None if it has no chunks."""
    holder, distances = _distances(view)
    if not isinstance(holder, ChunkedTensor):
        return None
    axes = zip(row_major_strides(holder.shape), holder.chunk, holder.shape, strict=True)
    extents: dict[float, int] = {stride: extent for stride, extent, size in axes if size > 1}
    return tuple(extents.get(distance, size) for distance, size in zip(distances, view.shape, strict=True))


def _distances(view: View) -> tuple[View, list[float]]:
    """Returns what holds the first element of `view`, and how far from it the next one on each axis is stored."""
    holder, first = stored_at(view, 0)

    def distance(size: int, stride: int) -> float:
        if size == 1:
            return 0
        next_holder, position = stored_at(view, stride)
        return abs(position - first) if next_holder is holder else float("inf")

    return holder, list(map(distance, view.shape, row_major_strides(view.shape)))


def sharing_groups(items: Sequence[Item], shared: Callable[[Item], Iterable[Hashable]]) -> list[list[Item]]:
    """Returns the items in order, with those that share something, directly or not, in one group."""
    leader = list(range(len(items)))  # union-find, in which a group's first item leads it

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_user: dict[Hashable, int] = {}
    for index, item in enumerate(items):
        for thing in shared(item):
            own_group = find(index)
            other_group = find(first_user.setdefault(thing, index))
            leader[max(own_group, other_group)] = min(own_group, other_group)
    ordered = sorted(range(len(items)), key=find)
    return [[items[index] for index in group] for _, group in itertools.groupby(ordered, key=find)]


def _copies(view: View, index_map: IndexMap, buffer: np.ndarray) -> list[Copy]:
    assert buffer.flags.c_contiguous
    flat = buffer.reshape(-1)
    return [Copy(holder, part.merged(), steps, flat) for holder, part, steps in view.resolve(index_map)]
