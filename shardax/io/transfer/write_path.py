"""Turning copies into independent write tasks: the mirror of reading."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from shardax.errors import ExportError
from shardax.geometry.box import Box
from shardax.geometry.index_maps import merged_runs
from shardax.io.transfer.copies import Copy, box_copies, by_holder, unbacked, windows
from shardax.io.transfer.read_path import WINDOW_BYTES, Task, needed_cells
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View

Places = Mapping[Tensor, tuple[str, int]]  # each tensor's file and its offset there


def write_tasks(copies: Iterable[Copy], places: Places, compare: bool = False) -> Iterator[Task]:
    """Tasks that write the buffers' elements to their places. With `compare`, copies that overlap must agree."""
    for holder, found in by_holder(copies).items():
        if isinstance(holder, Recoding):
            for cells in needed_cells(holder, found, WINDOW_BYTES):
                yield functools.partial(_encode, holder, cells, found, places)
        else:
            for start, stop, parts in windows(holder, found, WINDOW_BYTES):
                yield functools.partial(_write_window, holder, start, stop, parts, places[holder], compare)


def write_array(view: View, box: Box, values: np.ndarray, places: Places) -> None:
    """Writes the values of a box of `view`, in the calling thread."""
    for task in write_tasks(box_copies(view, box, np.asarray(values, order="C")), places):
        task()


def coverage(views: Iterable[View]) -> tuple[dict[View, int], bool]:
    """How many elements of each tensor the views leave uncovered, and whether they cover any twice."""
    uncovered: dict[View, int] = {}
    twice = False
    copies = [copy for view in views for copy in box_copies(view, Box.whole(view.shape), unbacked(view))]
    while copies:
        holders: dict[View, list[Copy]] = {}
        for copy in copies:
            holders.setdefault(copy.holder, []).append(copy)
        for holder, found in holders.items():
            mapped = sum(copy.index_map.size for copy in found)
            covered = mapped if len(found) == 1 else _covered(holder, found)
            twice = twice or mapped > covered
            if covered < holder.size:
                uncovered[holder] = holder.size - covered
        bases = {holder.recoding.base for holder in holders if isinstance(holder, Recoded)}
        copies = [copy for base in bases for copy in box_copies(base, Box.whole(base.shape), unbacked(base))]
    return uncovered, twice


def _covered(holder: View, copies: Sequence[Copy]) -> int:
    runs = (
        merged_runs([part.index_map for part in parts]) for _, _, parts in windows(holder, copies, 64 << 20)
    )
    return sum(int((stops - starts).sum()) for starts, stops in runs)


def _gather(copies: Sequence[Copy], size: int, dtype: np.dtype, compare: bool) -> np.ndarray:
    stored = np.empty(size, dtype)
    for copy in copies:
        copy.push(stored)
    for copy in copies[:-1] if compare else ():
        written = copy.index_map.source_view(stored).tobytes()
        copy.push(stored)
        if copy.index_map.source_view(stored).tobytes() != written:
            raise ExportError(
                f"Several parameters were loaded from {copy.holder.tensors[0].key!r}, and their values now differ. "
                "Tie them, or export through a plan that gives each its own key."
            )
    return stored


def _encode(recoding: Recoding, cells: Box, copies: Sequence[Copy], places: Places) -> None:
    assert recoding.encode is not None
    outputs = {}
    for output in {copy.holder for copy in copies}:
        assert isinstance(output, Recoded)
        box = output.box_of(cells)
        parts = [part for copy in copies if copy.holder is output for part in copy.within(output.shape, box)]
        overlapping = sum(part.index_map.size for part in parts) > box.size
        outputs[output.name] = _gather(parts, box.size, output.dtype, overlapping).reshape(box.sizes)
    stored = recoding.box_of(cells)
    write_array(
        recoding.base, stored, recoding.encode(outputs, stored)[Box.whole(stored.sizes).slices], places
    )


def _write_window(
    tensor: Tensor, start: int, stop: int, parts: Sequence[Copy], place: tuple[str, int], compare: bool
) -> None:
    raw, size = _gather(parts, stop - start, tensor.dtype, compare).view(np.uint8), tensor.dtype.itemsize
    starts, stops = merged_runs([part.index_map for part in parts])
    descriptor = os.open(place[0], os.O_WRONLY)
    try:
        for first, end in zip((starts * size).tolist(), (stops * size).tolist(), strict=True):
            while first < end:
                first += os.pwrite(descriptor, raw[first:end].data, place[1] + start * size + first)
    finally:
        os.close(descriptor)
