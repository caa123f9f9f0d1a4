"""Reading a checkpoint's values once, a block at a time."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shardax.geometry.box import Box, chunks, grid_cells
from shardax.inspection.tallies import Tally, tally_of
from shardax.io.transfer.copies import storage_order, stored_block
from shardax.io.transfer.pipeline import Pipeline, Task
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.read_path import is_remote, read_box, release
from shardax.io.transfer.requantize import dequantized
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View

_REMOTE_BLOCK_BYTES = 8 << 20  # a server's time goes by the request
_RUNS_SAMPLED = 4


def is_stored(source: object) -> bool:
    """Returns whether `source` is read as a checkpoint, and not taken as a live tree."""
    if isinstance(source, str | os.PathLike | Checkpoint):
        return True
    return isinstance(source, Mapping) and any(isinstance(value, View) for value in source.values())


def dense(view: View) -> View:
    """Returns `view`, or if it is packed a view of its values in float32."""
    return dequantized(view.astype(np.float32)) if view.format else view


def blocks_of(view: View, limit: int, box: Box | None = None) -> Iterator[Box]:
    """Yields parts of `box` of about `limit` values, in the order in which they are stored."""
    box = Box.whole(view.shape) if box is None else box
    if not box.size:
        return
    if isinstance(view, PackedView):  # it is decoded by whole columns
        yield from chunks(box, limit, _unpacked_axes(view))
        return
    order = storage_order(view)
    chunk = stored_block(view)
    cells: Iterable[Box] = [box]
    if chunk and math.prod(chunk) > limit // 2:  # large chunks are read one at a time
        cells = grid_cells(box, chunk, view.shape)
    for cell in cells:
        yield from chunks(cell.intersect(box) or cell, limit, order)


def stored_tallies(
    views: Mapping[str, View], sample: int | None, budget: int | None, progress: Progress
) -> dict[str, Tally]:
    """Returns the tally of each view, or of about `sample` of its values. Tied entries are read once."""
    names = {view: name for name, view in views.items()}
    tallies = dict.fromkeys(names, Tally())
    remote = is_remote(names)
    total = sum(min(view.size, sample or view.size) * view.dtype.itemsize for view in names)
    done = 0

    def add(view: View, found: list[Tally]) -> None:
        nonlocal done
        tallies[view] += found[0]
        done += found[0].count * view.dtype.itemsize
        report(min(done, total), names[view])

    try:
        with reporter(progress, total, "Reading") as report, Pipeline(budget, remote=remote) as pipeline:
            block_bytes = min(_REMOTE_BLOCK_BYTES, pipeline.ahead // 2) if remote else pipeline.window
            for view in names:
                values = dense(view)
                limit = max(block_bytes // values.dtype.itemsize, 1)
                boxes = blocks_of(view, limit) if sample is None else _sampled(view, limit, sample)
                for box in boxes:
                    found: list[Tally] = []
                    # The floor bounds the number of small blocks in flight.
                    nbytes = max(box.size * values.dtype.itemsize, pipeline.ahead // 256)
                    pipeline.make_room(nbytes)
                    task = Task(functools.partial(_tally_into, found, values, box))
                    pipeline.start([task], nbytes, functools.partial(add, view, found))
                if sample is not None:  # the rest of a chunk will not be asked for
                    pipeline.follow([], 0, functools.partial(release, [view]))
    finally:
        release(names)
    return {name: tallies[view] for name, view in views.items()}


def _unpacked_axes(view: PackedView) -> list[int]:
    return [axis for axis in range(view.ndim) if axis != view.axis]


def _tally_into(found: list[Tally], view: View, box: Box) -> None:
    found.append(tally_of(read_box(view, box), box.offsets))


def _sampled(view: View, limit: int, sample: int) -> Iterator[Box]:
    """Yields the blocks of a few runs that are spread over the view's outermost axis."""
    if view.size <= sample:
        yield from blocks_of(view, limit)
        return
    axes = _unpacked_axes(view) if isinstance(view, PackedView) else storage_order(view)
    axis = next((axis for axis in axes if view.shape[axis] > 1), 0)
    runs = min(_RUNS_SAMPLED, view.shape[axis])
    edges = [view.shape[axis] * run // runs for run in range(runs + 1)]
    for start, stop in itertools.pairwise(edges):
        part = Box.whole(view.shape).along(axis, start, stop)
        run = next(blocks_of(view, max(sample // runs, 1), part))
        yield from blocks_of(view, limit, run)
