"""Copies between stored elements and host buffers. Reading and writing run them in opposite directions."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardax.errors import RuleError
from shardax.geometry.box import Box, Shape, row_major_strides
from shardax.geometry.index_maps import IndexMap
from shardax.io.transfer.transpose import assign
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.steps import Step
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View
from shardax.layouts.placement import Piece

Item = TypeVar("Item")


class Copy(NamedTuple):
    """Pairs elements of `holder` with those of a flat `buffer`, with `steps` between them."""

    holder: View
    index_map: IndexMap
    steps: tuple[Step, ...]
    buffer: np.ndarray

    def within(self, shape: Shape, box: Box) -> Iterator["Copy"]:
        """The parts whose stored side lies in `box`, against an array that holds only that box."""
        return (self._replace(index_map=part) for part in self.index_map.clipped(shape, box))

    def pull(self, stored: np.ndarray) -> None:
        """Fills the buffer's side from the flat `stored` values."""
        values = self.index_map.source_view(stored)
        try:
            for step in self.steps:
                values = np.asarray(step.forward(values))
        except RuleError as error:
            raise RuleError(f"{self.holder.tensors[0].key!r}: {error}") from None
        assign(self.index_map.target_view(self.buffer), values)

    def push(self, stored: np.ndarray) -> None:
        """Fills the flat `stored` values from the buffer's side."""
        values = self.index_map.target_view(self.buffer)
        try:
            for step in reversed(self.steps):
                values = np.asarray(step.backward(values))
        except RuleError as error:
            raise RuleError(f"{self.holder.tensors[0].key!r}: {error}") from None
        assign(self.index_map.source_view(stored), values)


def box_copies(view: View, box: Box, buffer: np.ndarray) -> list[Copy]:
    """The copies between a box of `view` and a contiguous buffer of the box's shape."""
    return _copies(view, IndexMap.of_box(box, view.shape), buffer) if box.size else []


def unbacked(view: View) -> np.ndarray:
    """A stand-in buffer for copies that are only counted."""
    return np.empty(0, view.dtype)


def piece_copies(view: View, piece: Piece, buffer: np.ndarray, size: int | None = None) -> list[Copy]:
    """The copies between a piece of `view` and its place in a device's contiguous buffer of `size`."""
    row, length = (size or buffer.size) // piece.rows, piece.stop - piece.start
    # The axes that count rows are a whole row of the buffer apart, not just the piece's length.
    strides = [s // length * row if s >= length else s for s in row_major_strides(piece.box.sizes)]
    return _copies(view, IndexMap.of_box(piece.box, view.shape, piece.start, strides), buffer)


def by_holder(copies: Iterable[Copy]) -> dict[Tensor | Recoding, list[Copy]]:
    """The copies of each tensor, and those of all the outputs of each recoding."""
    found: dict[Tensor | Recoding, list[Copy]] = {}
    for copy in copies:
        holder = copy.holder.recoding if isinstance(copy.holder, Recoded) else copy.holder
        assert isinstance(holder, (Tensor, Recoding))
        found.setdefault(holder, []).append(copy)
    return found


def windows(tensor: View, copies: Sequence[Copy], nbytes: int) -> Iterator[tuple[int, int, list[Copy]]]:
    """Flat intervals of `tensor` of about `nbytes`, each with the parts of `copies` that lie in it."""
    length = max(1, nbytes // tensor.dtype.itemsize)
    row = next((stride for stride in row_major_strides(tensor.shape) if stride <= length), 1)
    length -= length % row
    touching: dict[int, list[Copy]] = {}
    for copy in copies:
        for index in range(copy.index_map.source // length, -(-copy.index_map.end // length)):
            touching.setdefault(index, []).append(copy)
    size = tensor.size
    for index in sorted(touching):
        start, stop = index * length, min(size, (index + 1) * length)
        window = Box((start,), (stop - start,))
        if parts := [part for copy in touching[index] for part in copy.within((size,), window)]:
            yield start, stop, parts


def storage_order(view: View) -> list[int]:
    """The axes of `view`, from the one whose neighbours are stored farthest apart to the nearest."""
    holder, first, _ = next(view.resolve(IndexMap(0, 0, ())))

    def distance(axis: int) -> float:
        if view.shape[axis] == 1:
            return 0
        other, found, _ = next(view.resolve(IndexMap(row_major_strides(view.shape)[axis], 0, ())))
        return abs(found.source - first.source) if other is holder else float("inf")

    return sorted(range(view.ndim), key=distance, reverse=True)


def sharing_groups(items: Sequence[Item], shared: Callable[[Item], Iterable[Hashable]]) -> list[list[Item]]:
    """The items in order, with those that share something, directly or not, in one group."""
    leader = list(range(len(items)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_user: dict[Hashable, int] = {}
    for index, item in enumerate(items):
        for thing in shared(item):
            a, b = sorted((find(index), find(first_user.setdefault(thing, index))))
            leader[b] = a
    ordered = sorted(range(len(items)), key=find)
    return [[items[index] for index in group] for _, group in itertools.groupby(ordered, key=find)]


def _copies(view: View, index_map: IndexMap, buffer: np.ndarray) -> list[Copy]:
    assert buffer.flags.c_contiguous
    flat = buffer.reshape(-1)
    return [Copy(holder, part.merged(), steps, flat) for holder, part, steps in view.resolve(index_map)]
