"""Comparing two checkpoints of any kind by their logical tensors, a few megabytes at a time."""

from dataclasses import dataclass

import numpy as np

from shardax.geometry.box import Box, chunks
from shardax.io.transfer.copies import storage_order
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.read_path import read_box
from shardax.io.transfer.requantize import dequantized
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View

_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Difference:
    """How the entries under one key differ. `first` and `second` describe them, and are None where absent."""

    key: str
    first: str | None
    second: str | None
    largest: float | None = None  # absolute difference; None if they cannot be compared


def differences(
    first: Checkpoint, second: Checkpoint, tolerance: float | None = None, progress: Progress = None
) -> list[Difference]:
    """The keys whose entries differ. With a `tolerance`, dtypes and formats may differ if the values are close."""
    found = []
    done = 0
    with reporter(
        progress, sum(view.size * view.dtype.itemsize for view in first.values()), "Comparing"
    ) as report:
        for key in {**first, **second}:
            a, b = first.get(key), second.get(key)
            largest = None if a is None or b is None or a.shape != b.shape else _largest_difference(a, b)
            if (
                largest is None
                or largest > (tolerance or 0)
                or (tolerance is None and _described(a) != _described(b))
            ):
                found.append(Difference(key, _described(a), _described(b), largest))
            done += 0 if a is None else a.size * a.dtype.itemsize
            report(done, key)
    return found


def _described(view: View | None) -> str | None:
    return None if view is None else f"{view.format or view.dtype}{list(view.shape)}"


def _largest_difference(a: View, b: View) -> float:
    """Infinite where only one is NaN."""
    if a.size == 0:
        return 0.0
    packed = next((view for view in (a, b) if isinstance(view, PackedView)), None)
    # A packed weight is expanded by whole columns, so its inputs are never cut.
    axes = storage_order(a) if packed is None else [axis for axis in range(a.ndim) if axis != packed.axis]
    a, b = (dequantized(view.astype(np.float32)) if view.format else view for view in (a, b))
    largest = 0.0
    for box in chunks(Box.whole(a.shape), _ELEMENTS_AT_ONCE, axes):
        x, y = read_box(a, box), read_box(b, box)
        if x.dtype == y.dtype and x.tobytes() == y.tobytes():
            continue
        x, y = _widened(x), _widened(y)
        with np.errstate(invalid="ignore"):
            gaps = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
        largest = max(largest, float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max()))
    return largest


def _widened(values: np.ndarray) -> np.ndarray:
    """The values in a dtype in which a difference neither wraps nor rounds away."""
    wide = {"c": np.complex128, "i": np.longdouble, "u": np.longdouble}
    return values.astype(wide.get(values.dtype.kind, np.float64))
