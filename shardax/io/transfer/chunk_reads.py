"""Reading tensors that are stored in chunks, so that each chunk is fetched and decoded once."""

import dataclasses
import functools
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
    for needed in _needed_cells(tensor, copies):
        for cells in chunks(needed, limit):
            box = box_of_cells(cells, tensor.chunk, tensor.shape)
            yield Task(
                functools.partial(_read, tensor, box, copies, more_follow),
                box.size * size * tensor.copies_made,
            )


def chunk_cost(tensor: ChunkedTensor, copies: Sequence[Copy]) -> int:
    """The bytes of the chunks that the copies touch, before any compression."""
    boxes = (box_of_cells(cells, tensor.chunk, tensor.shape) for cells in _needed_cells(tensor, copies))
    return sum(box.size for box in boxes) * tensor.dtype.itemsize


def _needed_cells(tensor: ChunkedTensor, copies: Sequence[Copy]) -> list[Box]:
    bounds = (box for copy in copies for box in copy.index_map.bounds(tensor.shape))
    return union(cells_touched(box, tensor.chunk) for box in bounds)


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
