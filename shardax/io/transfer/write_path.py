"""Turning copies into independent write tasks: the mirror of reading."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardax.errors import ExportError
from shardax.geometry.box import Box
from shardax.geometry.index_maps import merged_runs
from shardax.io.transfer.copies import Copy, box_copies, by_holder, unbacked, windows
from shardax.io.transfer.pipeline import WINDOW_BYTES
from shardax.io.transfer.read_path import needed_cells
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.view import Tensor, View

Write = Callable[[Tensor, int, np.ndarray], None]  # a tensor, an offset in its bytes, and the bytes


class Region(NamedTuple):
    """What one task writes: a flat interval of a tensor, or a box of a recoding's cells."""

    holder: Tensor | Recoding
    box: Box

    @property
    def nbytes(self) -> int:
        if isinstance(self.holder, Tensor):
            return self.box.size * self.holder.dtype.itemsize
        return self.holder.box_of(self.box).size * self.holder.base.dtype.itemsize

    def parts(self, copies: Iterable[Copy]) -> list[Copy]:
        """Returns the parts of its holder's copies that lie in it."""
        return [part for copy in copies for part in copy.within(*self._frame(copy.holder))]

    def write(self, parts: Sequence[Copy], write: Write, compare: bool) -> None:
        """Writes what `parts` cover. With `compare`, those that overlap must agree."""
        if isinstance(self.holder, Recoding):
            self._encode(self.holder, parts, write)
            return
        itemsize = self.holder.dtype.itemsize
        raw = _gathered(parts, self.box.size, self.holder.dtype, compare).view(np.uint8)
        starts, stops = merged_runs([part.index_map for part in parts])
        for start, stop in zip((starts * itemsize).tolist(), (stops * itemsize).tolist(), strict=True):
            write(self.holder, self.box.offsets[0] * itemsize + start, raw[start:stop])

    def _frame(self, holder: View) -> tuple[tuple[int, ...], Box]:
        """Returns the shape in which the region is a box of `holder`, and that box."""
        if isinstance(holder, Recoded):
            return holder.shape, holder.box_of(self.box)
        return (holder.size,), self.box

    def _encode(self, recoding: Recoding, parts: Sequence[Copy], write: Write) -> None:
        assert recoding.encode is not None
        outputs = {}
        for output in {part.holder for part in parts}:
            assert isinstance(output, Recoded)
            box = output.box_of(self.box)
            own = [part for part in parts if part.holder is output]
            overlapping = sum(part.index_map.size for part in own) > box.size
            outputs[output.name] = _gathered(own, box.size, output.dtype, overlapping).reshape(box.sizes)
        stored = recoding.box_of(self.box)
        encoded = recoding.encode(outputs, stored)  # its last cell may be whole where the base's is short
        values = np.asarray(encoded[Box.whole(stored.sizes).slices], order="C")
        for region, found in regions(box_copies(recoding.base, stored, values)):
            region.write(found, write, compare=False)


def regions(copies: Iterable[Copy]) -> Iterator[tuple[Region, list[Copy]]]:
    """Yields the regions that the copies touch, about in stored order, each with its parts of them."""
    for holder, found in by_holder(copies).items():
        if isinstance(holder, Recoding):
            for cells in needed_cells(holder, found, WINDOW_BYTES):
                region = Region(holder, cells)
                yield region, region.parts(found)
        else:
            for start, stop, parts in windows(holder, found, WINDOW_BYTES):
                yield Region(holder, Box((start,), (stop - start,))), parts


def whole_copies(views: Iterable[View]) -> list[Copy]:
    """Returns the copies of all elements of the views, without buffers behind them."""
    return [copy for view in views for copy in box_copies(view, Box.whole(view.shape), unbacked(view))]


def coverage(views: Sequence[View]) -> tuple[dict[View, int], bool]:
    """Returns how many elements the views leave uncovered in each tensor behind them, and whether they overlap."""
    uncovered: dict[View, int] = {tensor: tensor.size for view in views for tensor in view.tensors}
    overlaps = False
    copies = whole_copies(views)
    while copies:
        holders: dict[View, list[Copy]] = {}
        for copy in copies:
            holders.setdefault(copy.holder, []).append(copy)
        for holder, found in holders.items():
            mapped = sum(copy.index_map.size for copy in found)
            # A single map repeats elements only by a stride of zero.
            is_distinct = len(found) == 1 and all(stride for _, stride, _ in found[0].index_map.dims)
            covered = mapped if is_distinct else _covered(holder, found)
            overlaps = overlaps or mapped > covered
            uncovered[holder] = holder.size - covered
        copies = whole_copies({holder.recoding.base for holder in holders if isinstance(holder, Recoded)})
    return {holder: count for holder, count in uncovered.items() if count}, overlaps


def _covered(holder: View, copies: Sequence[Copy]) -> int:
    """Returns how many different elements the copies touch."""
    count = 0
    for _, _, parts in windows(holder, copies, 64 << 20):
        starts, stops = merged_runs([part.index_map for part in parts])
        count += int((stops - starts).sum())
    return count


def _gathered(copies: Sequence[Copy], size: int, dtype: np.dtype, compare: bool) -> np.ndarray:
    """Returns `size` stored values, filled from the copies. With `compare`, those that overlap must agree."""
    stored = np.empty(size, dtype)
    for copy in copies:
        copy.push(stored)
    if not compare:
        return stored
    for copy in copies[:-1]:
        if copy.index_map.source_view(stored).tobytes() != copy.stored_values().tobytes():
            raise ExportError(
                f"Several parameters were loaded from {copy.holder.tensors[0].key!r}, and their values now differ. "
                "Tie them, or export through a plan that gives each its own key."
            )
    return stored
