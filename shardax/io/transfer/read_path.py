"""Turning copies into independent read tasks, so that each stored byte is fetched once."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardax.geometry.box import Box, cells_touched, chunks, grid_cells, union
from shardax.geometry.index_maps import merged_runs
from shardax.io.files.file import File
from shardax.io.transfer.chunk_reads import chunk_cost, chunk_tasks
from shardax.io.transfer.copies import (
    Copy,
    box_copies,
    by_holder,
    has_unit_strides,
    storage_order,
    stored_block,
    unbacked,
    windows,
)
from shardax.io.transfer.pipeline import WINDOW_BYTES, Task
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.tensors import ChunkedTensor, FileTensor
from shardax.io.views.view import Tensor, View

_FEW_READS = 32  # on a local disk this many reads cost nothing, so no gap between them is read


class _Runs(NamedTuple):
    """Disjoint flat intervals of a tensor, in elements."""

    starts: np.ndarray
    stops: np.ndarray

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())


def read_box(view: View, box: Box | None = None) -> np.ndarray:
    """Returns the values in a box of a dense view, read in the calling thread."""
    box = Box.whole(view.shape) if box is None else box
    return read_into(view, box, np.empty(box.sizes, view.dtype))


def read_into(view: View, box: Box, values: np.ndarray) -> np.ndarray:
    """Reads a box of a dense view into the contiguous array `values`, and returns that."""
    for task in read_tasks(box_copies(view, box, values), more_follow=True):
        task.run()
    return values


def read_tasks(
    copies: Iterable[Copy], window: int = WINDOW_BYTES, more_follow: bool = False
) -> Iterator[Task]:
    """Yields tasks that together fill the buffers. They may run in any order and on any threads.

    With `more_follow`, the rest of a chunk that they need in part is kept for later reads.
    """
    for holder, own in by_holder(copies).items():
        if isinstance(holder, Recoding):
            for cells in needed_cells(holder, own, window):
                yield Task(functools.partial(_decode, holder, cells, own))
        elif isinstance(holder, ChunkedTensor):
            yield from chunk_tasks(holder, own, window, more_follow)
        elif not isinstance(holder, FileTensor):
            for box in needed_boxes(holder, own):
                yield Task(functools.partial(_read_box, holder, box, own))
        elif _is_direct(own):
            yield from _direct_tasks(holder, own)
        else:
            yield from _window_tasks(holder, own, window)


def release(views: Iterable[View]) -> None:
    """Drops what was kept for reads that will not follow."""
    for view in views:
        for tensor in view.tensors:
            if isinstance(tensor, ChunkedTensor):
                tensor.held.clear()


def is_remote(views: Iterable[View]) -> bool:
    """Returns whether reading the views waits for a server."""
    tensors = (tensor for view in views for tensor in view.tensors)
    return any(tensor.source is not None and tensor.source.remote for tensor in tensors)


def read_cost(copies: Iterable[Copy]) -> tuple[int, int]:
    """Returns the stored bytes that the copies need, and those that `read_tasks` fetches with the gaps between."""
    total_needed = 0
    total_fetched = 0
    for holder, own in by_holder(copies).items():
        if isinstance(holder, Recoding):
            needed, fetched = read_cost(_base_copies(holder, own))
        else:
            needed, fetched = _tensor_cost(holder, own)
        if isinstance(holder, ChunkedTensor):
            fetched = chunk_cost(holder, own)
        total_needed += needed
        total_fetched += fetched
    return total_needed, total_fetched


def _base_copies(recoding: Recoding, copies: Sequence[Copy]) -> Iterator[Copy]:
    """Yields the copies, without buffers, of the cells of the recoding's base that `copies` of its outputs touch."""
    for cells in _touched_cells(copies):
        yield from box_copies(recoding.base, recoding.box_of(cells), unbacked(recoding.base))


def _tensor_cost(tensor: Tensor, copies: Sequence[Copy]) -> tuple[int, int]:
    itemsize = tensor.dtype.itemsize
    if _is_direct(copies):
        nbytes = sum(copy.index_map.size for copy in copies) * itemsize
        return nbytes, nbytes
    gap = tensor.source.gap if isinstance(tensor, FileTensor) else 0
    needed = 0
    fetched = 0
    for _, _, parts in windows(tensor, copies, max(WINDOW_BYTES, 4 * gap)):
        exact, joined = _runs(parts, gap, itemsize)
        needed += exact.size * itemsize
        fetched += joined.size * itemsize
    return needed, fetched


def needed_boxes(tensor: Tensor, copies: Sequence[Copy]) -> list[Box]:
    """Returns disjoint boxes that hold the stored side of the copies."""
    return union(box for copy in copies for box in copy.index_map.bounds(tensor.shape))


def needed_cells(recoding: Recoding, copies: Sequence[Copy], window: int) -> Iterator[Box]:
    """Yields the cells that the copies touch, in boxes of a few windows that are cut along the stored rows."""
    cell_bytes = math.prod(recoding.cell) * recoding.base.dtype.itemsize
    limit = max(1, 2 * window // cell_bytes)
    order = storage_order(recoding.base)
    grid = recoding.grid
    # Chunk by chunk, so that few of them are in memory at a time.
    chunk_shape = stored_block(recoding.base) or recoding.base.shape
    block = cells_touched(Box.whole(chunk_shape), recoding.cell).sizes
    for cells in _touched_cells(copies):
        for part in grid_cells(cells, block, grid):
            yield from chunks(part.intersect(cells) or part, limit, order)


def _touched_cells(copies: Sequence[Copy]) -> list[Box]:
    """Returns disjoint boxes of the cells that copies of a recoding's outputs touch."""
    cells = []
    for copy in copies:
        output = _output(copy)
        cells += [output.cells_of(box) for box in copy.index_map.bounds(output.shape)]
    return union(cells)


def _output(copy: Copy) -> Recoded:
    assert isinstance(copy.holder, Recoded)
    return copy.holder


def _decode(recoding: Recoding, cells: Box, copies: Sequence[Copy]) -> None:
    """Reads and decodes a box of cells, and fills what the copies take from its outputs."""
    stored = recoding.box_of(cells)
    # Staging in the stored order spares a transposition before the one into the buffers.
    order = storage_order(recoding.base)
    offsets = tuple(stored.offsets[axis] for axis in order)
    sizes = tuple(stored.sizes[axis] for axis in order)
    in_stored_order = read_box(recoding.base.transpose(order), Box(offsets, sizes))
    values = in_stored_order.transpose(np.argsort(order).tolist())
    outputs = recoding.decode(values, stored)
    flat: dict[str, np.ndarray] = {}
    for copy in copies:
        output = _output(copy)
        box = output.box_of(cells)
        for part in copy.within(output.shape, box):
            if output.name not in flat:
                flat[output.name] = outputs[output.name][Box.whole(box.sizes).slices].ravel()
            part.pull(flat[output.name])


def _read_box(tensor: Tensor, box: Box, copies: Sequence[Copy]) -> None:
    values = np.ravel(tensor.read_box(box))
    for copy in copies:
        for part in copy.within(tensor.shape, box):
            part.pull(values)


def _is_direct(copies: Sequence[Copy]) -> bool:
    """Returns whether the copies are distinct runs that can be read straight into their buffers."""
    for copy in copies:
        if copy.steps or len(copy.index_map.dims) > 1 or not has_unit_strides(copy.index_map):
            return False
    maps = sorted(copy.index_map for copy in copies)
    return all(earlier.end <= later.source for earlier, later in itertools.pairwise(maps))


def _direct_tasks(tensor: FileTensor, copies: Sequence[Copy]) -> Iterator[Task]:
    """Yields tasks that read runs straight into their buffers."""
    task_bytes = tensor.source.task_bytes
    ranges: list[tuple[int, np.ndarray]] = []
    pending = 0
    for _, index_map, _, buffer in sorted(copies, key=lambda copy: copy.index_map.source):
        offset = index_map.source * tensor.dtype.itemsize
        raw = buffer[index_map.target : index_map.target + index_map.size].view(np.uint8)
        for start in range(0, len(raw), task_bytes):
            part = raw[start : start + task_bytes]
            ranges.append((offset + start, part))
            pending += len(part)
            if pending >= task_bytes:
                yield Task(functools.partial(_fetch, tensor, ranges))
                ranges = []
                pending = 0
    if ranges:
        yield Task(functools.partial(_fetch, tensor, ranges))


def _window_tasks(tensor: FileTensor, copies: Sequence[Copy], window: int) -> Iterator[Task]:
    """Yields tasks that each stage a flat interval of the tensor, and copy from there."""
    nbytes = max(window, 4 * tensor.source.gap)
    for start, stop, parts in windows(tensor, copies, nbytes):
        staged = 0
        if nbytes > window:  # the budget allows for one window a task, so only a larger one is counted
            staged = (stop - start) * tensor.dtype.itemsize
        yield Task(functools.partial(_read_window, tensor, start, stop, parts), staged)


def _fetch(tensor: FileTensor, ranges: list[tuple[int, np.ndarray]]) -> None:
    tensor.read_ranges(ranges)
    tensor.meter.add(sum(len(buffer) for _, buffer in ranges), len(ranges))


def _runs(parts: Sequence[Copy], gap: int, itemsize: int) -> tuple[_Runs, _Runs]:
    """Returns the runs that the copies need, and the same with those joined that are under `gap` bytes apart."""
    maps = [part.index_map for part in parts]
    exact = _Runs(*merged_runs(maps))
    free_reads = _FEW_READS if gap <= File.gap else 1
    if len(exact.starts) <= free_reads:
        return exact, exact
    return exact, _Runs(*merged_runs(maps, gap // itemsize))


def _read_window(tensor: FileTensor, start: int, stop: int, parts: Sequence[Copy]) -> None:
    itemsize = tensor.dtype.itemsize
    raw = np.empty((stop - start) * itemsize, np.uint8)
    runs: Iterable[tuple[int, int]] = [(0, len(raw))]
    if len(parts) > 1 or parts[0].index_map.size != stop - start:
        _, (starts, stops) = _runs(parts, tensor.source.gap, itemsize)
        runs = zip((starts * itemsize).tolist(), (stops * itemsize).tolist(), strict=True)
    _fetch(tensor, [(start * itemsize + low, raw[low:high]) for low, high in runs])
    for part in parts:
        part.pull(raw.view(tensor.dtype))
