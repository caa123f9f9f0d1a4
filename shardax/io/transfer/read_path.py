"""Turning copies into independent read tasks, so that each stored byte is fetched once."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardax.geometry.box import Box, cells_touched, chunks, grid_cells, union
from shardax.geometry.index_maps import merged_runs
from shardax.io.files.file import File
from shardax.io.transfer.chunk_reads import chunk_cost, chunk_tasks
from shardax.io.transfer.copies import (
    Copy,
    box_copies,
    by_holder,
    storage_order,
    stored_block,
    unbacked,
    windows,
)
from shardax.io.transfer.pipeline import WINDOW_BYTES, Task
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.tensors import ChunkedTensor, FileTensor, Tensor
from shardax.io.views.view import View

_FEW_READS = 32  # on a local disk this many reads cost nothing, so no gap between them is read


def read_box(view: View, box: Box | None = None) -> np.ndarray:
    """Returns the values in a box of a dense view, read in the calling thread."""
    box = Box.whole(view.shape) if box is None else box
    return read_into(view, box, np.empty(box.sizes, view.dtype))


def read_into(view: View, box: Box, values: np.ndarray) -> np.ndarray:
    """As `read_box`, into a contiguous array."""
    for task in read_tasks(box_copies(view, box, values), more_follow=True):
        task.run()
    return values


def read_tasks(
    copies: Iterable[Copy], window: int = WINDOW_BYTES, more_follow: bool = False
) -> Iterator[Task]:
    """Tasks that together fill the buffers. They may run in any order and on any threads.

    With `more_follow`, the rest of a chunk that they need in part is kept for later reads.
    """
    for holder, found in by_holder(copies).items():
        if isinstance(holder, Recoding):
            for cells in needed_cells(holder, found, window):
                yield Task(functools.partial(_decode, holder, cells, found))
        elif isinstance(holder, ChunkedTensor):
            yield from chunk_tasks(holder, found, window, more_follow)
        elif not isinstance(holder, FileTensor):
            for box in needed_boxes(holder, found):
                yield Task(functools.partial(_read_box, holder, box, found))
        elif _is_direct(found):
            yield from _direct_tasks(holder, found)
        else:
            nbytes = max(window, 4 * holder.source.gap)
            for start, stop, parts in windows(holder, found, nbytes):
                staged = (stop - start) * holder.dtype.itemsize * (nbytes > window)
                yield Task(functools.partial(_read_window, holder, start, stop, parts), staged)


def release(views: Iterable[View]) -> None:
    """Drops what was kept for reads that will not follow."""
    for tensor in (tensor for view in views for tensor in view.tensors):
        if isinstance(tensor, ChunkedTensor):
            tensor.held.clear()


def is_remote(views: Iterable[View]) -> bool:
    """Returns whether reading the views waits for a server."""
    return any(
        tensor.source is not None and tensor.source.remote for view in views for tensor in view.tensors
    )


def read_cost(copies: Iterable[Copy]) -> tuple[int, int]:
    """Returns the stored bytes that the copies need, and those that `read_tasks` fetches with the gaps between."""
    needed = fetched = 0
    for holder, found in by_holder(copies).items():
        if isinstance(holder, Recoding):
            boxes = map(holder.box_of, _touched_cells(found))
            cost = read_cost(
                copy for box in boxes for copy in box_copies(holder.base, box, unbacked(holder.base))
            )
            needed = needed + cost[0]
            fetched = fetched + cost[1]
            continue
        before = fetched
        if _is_direct(found):
            nbytes = sum(copy.index_map.size for copy in found) * holder.dtype.itemsize
            needed = needed + nbytes
            fetched = fetched + nbytes
        else:
            gap = holder.source.gap if isinstance(holder, FileTensor) else 0
            for _, _, parts in windows(holder, found, max(WINDOW_BYTES, 4 * gap)):
                exact, joined = _runs(parts, gap, holder.dtype.itemsize)
                needed += int((exact[1] - exact[0]).sum()) * holder.dtype.itemsize
                fetched += int((joined[1] - joined[0]).sum()) * holder.dtype.itemsize
        if isinstance(holder, ChunkedTensor):
            fetched = before + chunk_cost(holder, found)
    return needed, fetched


def needed_boxes(tensor: Tensor, copies: Sequence[Copy]) -> list[Box]:
    """Disjoint boxes that hold the stored side of the copies."""
    return union(box for copy in copies for box in copy.index_map.bounds(tensor.shape))


def needed_cells(recoding: Recoding, copies: Sequence[Copy], window: int) -> Iterator[Box]:
    """Yields the cells that the copies touch, in boxes of a few windows that are cut along the stored rows."""
    limit = max(1, 2 * window // (math.prod(recoding.cell) * recoding.base.dtype.itemsize))
    order = storage_order(recoding.base)
    grid = recoding.grid
    # Chunk by chunk, so that few of them are in memory at a time.
    block = cells_touched(Box.whole(stored_block(recoding.base) or recoding.base.shape), recoding.cell).sizes
    for cells in _touched_cells(copies):
        for part in grid_cells(cells, block, grid):
            yield from chunks(part.intersect(cells) or part, limit, order)


def _touched_cells(copies: Sequence[Copy]) -> list[Box]:
    return union(_output(c).cells_of(box) for c in copies for box in c.index_map.bounds(c.holder.shape))


def _output(copy: Copy) -> Recoded:
    assert isinstance(copy.holder, Recoded)
    return copy.holder


def _decode(recoding: Recoding, cells: Box, copies: Sequence[Copy]) -> None:
    stored = recoding.box_of(cells)
    # Staging in the stored order spares a transposition before the one into the buffers.
    order = storage_order(recoding.base)
    transposed = Box(tuple(stored.offsets[a] for a in order), tuple(stored.sizes[a] for a in order))
    values = read_box(recoding.base.transpose(order), transposed).transpose(np.argsort(order).tolist())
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
    maps = sorted(copy.index_map for copy in copies)
    plain = all(not c.steps and all(dim[1:] == (1, 1) for dim in c.index_map.dims) for c in copies)
    return (
        plain
        and all(len(m.dims) < 2 for m in maps)
        and all(a.end <= b.source for a, b in itertools.pairwise(maps))
    )


def _direct_tasks(tensor: FileTensor, copies: Sequence[Copy]) -> Iterator[Task]:
    size = tensor.dtype.itemsize
    ranges: list[tuple[int, np.ndarray]] = []
    pending = 0
    for _, index_map, _, buffer in sorted(copies, key=lambda copy: copy.index_map.source):
        raw = buffer[index_map.target : index_map.target + index_map.size].view(np.uint8)
        for start in range(0, len(raw), tensor.source.task_bytes):
            ranges.append((index_map.source * size + start, raw[start : start + tensor.source.task_bytes]))
            pending += len(ranges[-1][1])
            if pending >= tensor.source.task_bytes:
                yield Task(functools.partial(_fetch, tensor, ranges))
                ranges = []
                pending = 0
    if ranges:
        yield Task(functools.partial(_fetch, tensor, ranges))


def _fetch(tensor: FileTensor, ranges: list[tuple[int, np.ndarray]]) -> None:
    tensor.read_ranges(ranges)
    tensor.meter.add(sum(len(buffer) for _, buffer in ranges), len(ranges))


def _runs(parts: Sequence[Copy], gap: int, itemsize: int) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Returns the runs that the copies need, and the same with nearby ones joined."""
    maps = [part.index_map for part in parts]
    exact = merged_runs(maps)
    few = len(exact[0]) <= (_FEW_READS if gap <= File.gap else 1)
    return exact, exact if few else merged_runs(maps, gap // itemsize)


def _read_window(tensor: FileTensor, start: int, stop: int, parts: Sequence[Copy]) -> None:
    size = tensor.dtype.itemsize
    raw = np.empty((stop - start) * size, np.uint8)
    runs: Iterable[tuple[int, int]] = [(0, len(raw))]
    if len(parts) > 1 or parts[0].index_map.size != stop - start:
        _, (starts, stops) = _runs(parts, tensor.source.gap, size)
        runs = zip((starts * size).tolist(), (stops * size).tolist(), strict=True)
    _fetch(tensor, [(start * size + a, raw[a:b]) for a, b in runs])
    for part in parts:
        part.pull(raw.view(tensor.dtype))
