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
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View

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
            return self._encode(self.holder, parts, write)
        size = self.holder.dtype.itemsize
        raw = _gathered(parts, self.box.size, self.holder.dtype, compare).view(np.uint8)
        starts, stops = merged_runs([part.index_map for part in parts])
        for start, stop in zip((starts * size).tolist(), (stops * size).tolist(), strict=True):
            write(self.holder, self.box.offsets[0] * size + start, raw[start:stop])
        return None

    def _frame(self, holder: View) -> tuple[tuple[int, ...], Box]:
        return (
            (holder.shape, holder.box_of(self.box))
            if isinstance(holder, Recoded)
            else ((holder.size,), self.box)
        )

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
        values = np.asarray(recoding.encode(outputs, stored)[Box.whole(stored.sizes).slices], order="C")
        for region, found in regions(box_copies(recoding.base, stored, values)):
            region.write(found, write, compare=False)


def regions(copies: Iterable[Copy]) -> Iterator[tuple[Region, list[Copy]]]:
    """Yields the regions that the copies touch, about in stored order, each with its parts of them."""
    for holder, found in by_holder(copies).items():
        if isinstance(holder, Recoding):
            for cells in needed_cells(holder, found, WINDOW_BYTES):
                yield (region := Region(holder, cells)), region.parts(found)
        else:
            for start, stop, parts in windows(holder, found, WINDOW_BYTES):
                yield Region(holder, Box((start,), (stop - start,))), parts


def whole_copies(views: Iterable[View]) -> list[Copy]:
    """Returns the copies of all elements of the views, without buffers behind them."""
    return [copy for view in views for copy in box_copies(view, Box.whole(view.shape), unbacked(view))]


def coverage(views: Sequence[View]) -> tuple[dict[View, int], bool]:
    """How many elements of each tensor behind the views they leave uncovered, and whether they cover any twice."""
    uncovered: dict[View, int] = {tensor: tensor.size for view in views for tensor in view.tensors}
    twice = False
    copies = whole_copies(views)
    while copies:
        holders: dict[View, list[Copy]] = {}
        for copy in copies:
            holders.setdefault(copy.holder, []).append(copy)
        for holder, found in holders.items():
            mapped = sum(copy.index_map.size for copy in found)
            # A single map repeats elements only by a stride of zero.
            once = len(found) == 1 and all(dim[1] for dim in found[0].index_map.dims)
            covered = mapped if once else _covered(holder, found)
            twice = twice or mapped > covered
            uncovered[holder] = holder.size - covered
        copies = whole_copies({holder.recoding.base for holder in holders if isinstance(holder, Recoded)})
    return {holder: count for holder, count in uncovered.items() if count}, twice


def _covered(holder: View, copies: Sequence[Copy]) -> int:
    runs = (
        merged_runs([part.index_map for part in parts]) for _, _, parts in windows(holder, copies, 64 << 20)
    )
    return sum(int((stops - starts).sum()) for starts, stops in runs)


def _gathered(copies: Sequence[Copy], size: int, dtype: np.dtype, compare: bool) -> np.ndarray:
    stored = np.empty(size, dtype)
    for copy in copies:
        copy.push(stored)
    for copy in copies[:-1] if compare else ():
        if copy.index_map.source_view(stored).tobytes() != copy.stored_values().tobytes():
            raise ExportError(
                f"Several parameters were loaded from {copy.holder.tensors[0].key!r}, and their values now differ. "
                "Tie them, or export through a plan that gives each its own key."
            )
    return stored
