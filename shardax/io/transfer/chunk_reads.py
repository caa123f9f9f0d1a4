"""Reading tensors that are stored in chunks, so that each chunk is fetched and decoded once."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from shardax.geometry.box import Box, box_of_cells, cells_touched, chunks, grid_cells, union
from shardax.io.transfer.copies import Copy
from shardax.io.transfer.pipeline import Task
from shardax.io.views.tensors import ChunkedTensor

_WINDOWS_A_TASK = 4


@dataclasses.dataclass
class _HeldChunk:
    unread: int
    values: np.ndarray | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


def chunk_tasks(
    tensor: ChunkedTensor, copies: Sequence[Copy], window: int, more_follow: bool
) -> Iterator[Task]:
    """Tasks that each read a few whole chunks, and fill what the copies take from them."""
    size = tensor.dtype.itemsize
    limit = max(1, _WINDOWS_A_TASK * window // (math.prod(tensor.chunk) * size))
    touched = [_touched(tensor, copy) for copy in copies]
    for needed in _cut_at_ends(touched):
        for cells in chunks(needed, limit):
            users = [c for c, own in zip(copies, touched, strict=True) if any(map(cells.intersect, own))]
            box = box_of_cells(cells, tensor.chunk, tensor.shape)
            yield Task(
                functools.partial(_read, tensor, box, users, more_follow),
                box.size * size * tensor.copies_made,
            )


def chunk_cost(tensor: ChunkedTensor, copies: Sequence[Copy]) -> int:
    """Returns the bytes of the chunks that the copies touch, before any compression."""
    needed = union(cells for copy in copies for cells in _touched(tensor, copy))
    return (
        sum(box_of_cells(cells, tensor.chunk, tensor.shape).size for cells in needed) * tensor.dtype.itemsize
    )


def _touched(tensor: ChunkedTensor, copy: Copy) -> list[Box]:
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
        ends = sorted(
            {low, high, *(e for box in boxes for e in (box.offsets[axis], box.ends[axis]) if low < e < high)}
        )
        for start, stop in itertools.pairwise(ends):
            yield needed.along(axis, start, stop)


def _read(tensor: ChunkedTensor, box: Box, copies: Sequence[Copy], more_follow: bool) -> None:
    parts = [part for copy in copies for part in copy.within(tensor.shape, box)]
    taken = sum(part.index_map.size for part in parts)
    if len(parts) == 1 and taken == box.size and not parts[0].steps:
        whole = parts[0].index_map.merged()
        if all(dim[1:] == (1, 1) for dim in whole.dims):  # straight into the buffer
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
    held = tensor.held.setdefault(chunk.offsets, _HeldChunk(chunk.size))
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
