"""`diff`: two checkpoints of any kind, compared by their logical tensors a few megabytes at a time."""

import dataclasses
import math
import numbers
from collections.abc import Mapping

import numpy as np

from shardax.aliases import Tree
from shardax.api import sources
from shardax.errors import ConfigError, MissingSourceError
from shardax.inspection.live import arrays_of
from shardax.inspection.pairing import paired
from shardax.inspection.shown_mapping import ShownMapping
from shardax.inspection.stored import blocks_of, dense, is_stored
from shardax.inspection.tallies import Channels, Tally, tally_of
from shardax.io.files.locations import PathLike
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.text import suggestion

_VALUES_AT_ONCE = 1 << 21


@dataclasses.dataclass(frozen=True)
class Difference:
    """How the entries under one key differ. The figures are None if one is absent or their shapes differ.

    Attributes:
        first: The first entry's dtype or format and its shape, or None if it is absent.
        second: The same for the second entry.
        largest: The largest absolute difference. It is infinite where only one is NaN.
        relative: The norm of the difference over that of the first.
        changed: The share of the values that differ.
        channels: For each axis, the eight indices with the largest differences, as `(index, difference)`.
        views: Both entries, from which `sx.display.heat_map` draws the difference.
    """

    key: str
    first: str | None
    second: str | None
    largest: float | None = None
    relative: float | None = None
    changed: float | None = None
    channels: tuple[Channels, ...] = dataclasses.field(default=(), repr=False)
    views: "Pair | None" = dataclasses.field(default=None, repr=False, compare=False)


class Pair:
    """Two views of one shape."""

    def __init__(self, first: View, second: View) -> None:
        self.first = first
        self.second = second

    def __deepcopy__(self, memo: object) -> "Pair":
        return self  # pandas copies each field, and open files cannot be copied


class Differences(ShownMapping[str, Difference]):
    """The entries that differ, by key. It is empty if all agree.

    Attributes:
        compared: The keys of both sources, whether they differ or not.
        is_renamed: Whether the sources share no key, so that their entries were paired under other names.
        left_out: The keys of a training state that are beside its model, where the other source is only a model.
    """

    def __init__(
        self, found: Mapping[str, Difference], compared: list[str], left_out: list[str] | None
    ) -> None:
        super().__init__(found)
        self.compared = compared
        self.is_renamed = left_out is not None
        self.left_out = left_out or []

    def _missing(self, key: str) -> KeyError:
        reason = " The sources agree in it." if key in self.compared else suggestion(key, self)
        return MissingSourceError(f"{key!r} is not among the differences.{reason}")


def diff(
    first: PathLike | Checkpoint | Tree,
    second: PathLike | Checkpoint | Tree,
    *,
    tolerance: float | None = None,
    progress: Progress = None,
) -> Differences:
    """Returns what changed between two checkpoints or trees, by how much and where, whatever their formats and layouts.

        sx.diff("HuggingFaceTB/SmolLM2-135M-Instruct", "run/1200")

    A published model of a built-in family is compared with a saved or live one under the latter's names.

    Args:
        first: Anything that `sx.open` takes, or a tree of arrays in any layout.
        second: What to compare it with, of any of those kinds.
        tolerance: The absolute difference to allow. With one, dtypes and formats may differ too.
        progress: True for a bar, or a function of `(bytes_done, key)`.
    """
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise ConfigError(f"`tolerance` must be a number of at least 0, but is {tolerance!r}.")
    entries, left_out = paired(_opened(first), _opened(second))
    sizes = {
        key: 0 if ours is None else ours.size * ours.dtype.itemsize for key, (ours, _) in entries.items()
    }
    found = {}
    done = 0
    with reporter(progress, sum(sizes.values()), "Comparing") as report:
        for key, (ours, theirs) in entries.items():
            difference = _compared(key, ours, theirs)
            is_close = difference.largest is not None and difference.largest <= (tolerance or 0)
            is_same_type = difference.first == difference.second
            if not is_close or (tolerance is None and not is_same_type):
                found[key] = difference
            done += sizes[key]
            report(done, key)
    return Differences(found, list(entries), left_out)


def gaps_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns `second - first` in float64: zero where both are NaN, and infinite where only one is."""
    first = _widened(first)
    second = _widened(second)
    with np.errstate(all="ignore"):
        gaps = np.asarray(second - first)
        if gaps.dtype.kind == "c":
            gaps = np.abs(gaps)
        gaps = np.asarray(gaps, np.float64)
        if np.isnan(gaps).any():
            agree = (first == second) | (np.isnan(first) & np.isnan(second))
            gaps = np.where(np.isnan(gaps), np.inf, gaps)
            gaps = np.where(agree, 0, gaps)
    return gaps


def _opened(source: PathLike | Checkpoint | Tree) -> Checkpoint:
    return sources.open(source if is_stored(source) else arrays_of(source))


def _compared(key: str, first: View | None, second: View | None) -> Difference:
    described = Difference(key, _described(first), _described(second))
    if first is None or second is None or first.shape != second.shape:
        return described
    ours = dense(first)
    theirs = dense(second)
    gaps = Tally()
    norm = 0.0
    equal = []
    # A packed weight is decoded by whole columns, so it decides the blocks.
    leading = second if second.format and not first.format else first
    for box in blocks_of(leading, _VALUES_AT_ONCE):
        before = read_box(ours, box)
        after = read_box(theirs, box)
        if before.dtype == after.dtype and before.tobytes() == after.tobytes():
            equal.append(box)
        else:
            gaps += tally_of(gaps_between(before, after), box.offsets)
            norm = math.hypot(norm, tally_of(before, box.offsets).norm)
    views = Pair(first, second)
    if gaps.zeros == gaps.count:
        return dataclasses.replace(described, largest=0.0, relative=0.0, changed=0.0, views=views)
    # Most tensors are equal throughout or nowhere, so equal blocks are measured only when that is needed.
    norm = math.hypot(norm, *(tally_of(read_box(ours, box), box.offsets).norm for box in equal))
    return dataclasses.replace(
        described,
        largest=math.inf if gaps.infinities else max(-gaps.least, gaps.greatest),
        relative=math.inf if gaps.infinities or not norm else gaps.norm / norm,
        changed=(gaps.count - gaps.zeros) / first.size,
        channels=tuple(map(_nonzero, gaps.channels)),
        views=views,
    )


def _nonzero(channels: Channels) -> Channels:
    return tuple((index, peak) for index, peak in channels if peak)


def _described(view: View | None) -> str | None:
    return None if view is None else f"{view.format or view.dtype}{list(view.shape)}"


def _widened(values: np.ndarray) -> np.ndarray:
    """Returns the values in a dtype in which a difference neither wraps nor rounds away."""
    wide = {"c": np.complex128, "i": np.longdouble, "u": np.longdouble}
    return values.astype(wide.get(values.dtype.kind, np.float64))
