"""Reading tensors that are stored in chunks, so that each chunk is fetched and decoded once."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from shardax.geometry.box import Box, box_of_cells, cells_touched, chunks, grid_cells, union
from shardax.io.transfer.copies import Copy, has_unit_strides
from shardax.io.transfer.pipeline import Task
from shardax.io.views.tensors import ChunkedTensor, HeldChunk

_WINDOWS_PER_TASK = 4


def chunk_tasks(
    tensor: ChunkedTensor, copies: Sequence[Copy], window: int, more_follow: bool
) -> Iterator[Task]:
    """Yields tasks that each read a few whole chunks, and fill what the copies take from them."""
    itemsize = tensor.dtype.itemsize
    chunk_bytes = math.prod(tensor.chunk) * itemsize
    chunks_per_task = max(1, _WINDOWS_PER_TASK * window // chunk_bytes)
    touched = [_touched(tensor, copy) for copy in copies]
    for needed in _cut_at_ends(touched):
        for cells in chunks(needed, chunks_per_task):
            users = [
                copy for copy, boxes in zip(copies, touched, strict=True) if any(map(cells.intersect, boxes))
            ]
            box = box_of_cells(cells, tensor.chunk, tensor.shape)
            nbytes = box.size * itemsize * tensor.copies_made
            yield Task(functools.partial(_read, tensor, box, users, more_follow), nbytes)


def chunk_cost(tensor: ChunkedTensor, copies: Sequence[Copy]) -> int:
    """Returns the bytes of the chunks that the copies touch, before any compression."""
    needed = union(cells for copy in copies for cells in _touched(tensor, copy))
    elements = sum(box_of_cells(cells, tensor.chunk, tensor.shape).size for cells in needed)
    return elements * tensor.dtype.itemsize


def _touched(tensor: ChunkedTensor, copy: Copy) -> list[Box]:
    """Returns the chunks that a copy touches, as boxes in the grid of chunks."""
    return [cells_touched(box, tensor.chunk) for box in copy.index_map.bounds(tensor.shape)]


def _cut_at_ends(touched: Sequence[Sequence[Box]]) -> Iterator[Box]:
    """Yields the touched cells, cut where a copy begins or ends, so that most parts lie in one buffer."""
    boxes = [box for own in touched for box in own]
    for needed in union(boxes):
        axis = next((axis for axis, size in enumerate(needed.sizes) if size > 1), None)
        if axis is None:
            yield needed
            continue
        low = needed.offsets[axis]
        high = needed.ends[axis]
        edges = {low, high}
        for box in boxes:
            edges.update(edge for edge in (box.offsets[axis], box.ends[axis]) if low < edge < high)
        for start, stop in itertools.pairwise(sorted(edges)):
            yield needed.along(axis, start, stop)


def _read(tensor: ChunkedTensor, box: Box, copies: Sequence[Copy], more_follow: bool) -> None:
    """Reads a box of whole chunks, and fills what the copies take from it."""
    parts = [part for copy in copies for part in copy.within(tensor.shape, box)]
    taken = sum(part.index_map.size for part in parts)
    if len(parts) == 1 and taken == box.size and not parts[0].steps:
        whole = parts[0].index_map.merged()
        if has_unit_strides(whole):  # straight into the buffer
            _fetch(tensor, box, parts[0].buffer[whole.target : whole.target + taken])
            return
    if taken >= box.size or not more_follow:
        values = _fetch(tensor, box, np.empty(box.size, tensor.dtype))
    elif cells_touched(box, tensor.chunk).size == 1:
        values = _held(tensor, box, taken)
    else:
        for chunk in grid_cells(box, tensor.chunk, tensor.shape):
            _read(tensor, chunk, copies, more_follow)
        return
    for part in parts:
        part.pull(values)


def _held(tensor: ChunkedTensor, chunk: Box, taken: int) -> np.ndarray:
    """Returns a chunk's values, of which `taken` are about to be used. It is kept until all have been."""
    held = tensor.held.setdefault(chunk.offsets, HeldChunk(chunk.size))
    with held.lock:
        if held.values is None:
            held.values = _fetch(tensor, chunk, np.empty(chunk.size, tensor.dtype))
        held.unread -= taken
        if held.unread <= 0:
            tensor.held.pop(chunk.offsets, None)
        return held.values


def _fetch(tensor: ChunkedTensor, box: Box, flat: np.ndarray) -> np.ndarray:
    tensor.read_chunks(box, flat.reshape(box.sizes))
    tensor.meter.add(flat.nbytes)
    return flat
