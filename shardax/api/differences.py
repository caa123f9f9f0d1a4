"""Comparing two checkpoints of any kind by their logical tensors, a few megabytes at a time."""

import math
from dataclasses import dataclass

import numpy as np

from shardax.geometry.box import Box, chunks
from shardax.io.formats.leaf_info import DescribedCheckpoint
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
    relative: float | None = None  # the norm of the difference over that of the first


def differences(
    first: Checkpoint, second: Checkpoint, tolerance: float | None = None, progress: Progress = None
) -> list[Difference]:
    """The keys whose entries differ. With a `tolerance`, dtypes and formats may differ if the values are close."""
    found = []
    done = 0
    ours, theirs = _under_every_name(first), _under_every_name(second)
    with reporter(
        progress, sum(view.size * view.dtype.itemsize for view in first.values()), "Comparing"
    ) as report:
        for key in {**first, **second}:
            a, b = ours.get(key), theirs.get(key)
            largest, relative = (
                (None, None) if a is None or b is None or a.shape != b.shape else _errors(a, b)
            )
            if (
                largest is None
                or largest > (tolerance or 0)
                or (tolerance is None and _described(a) != _described(b))
            ):
                found.append(Difference(key, _described(a), _described(b), largest, relative))
            done += first[key].size * first[key].dtype.itemsize if key in first else 0
            report(done, key)
    return found


def _under_every_name(checkpoint: Checkpoint) -> dict[str, View]:
    """Orbax and records list a tied tensor once, where other formats list each of its names."""
    known = checkpoint.descriptions if isinstance(checkpoint, DescribedCheckpoint) else {}
    tied = {alias: view for key, view in checkpoint.items() if key in known for alias in known[key].aliases}
    return tied | dict(checkpoint)


def _described(view: View | None) -> str | None:
    return None if view is None else f"{view.format or view.dtype}{list(view.shape)}"


def _errors(a: View, b: View) -> tuple[float, float]:
    """The largest and the relative difference. Infinite where only one is NaN."""
    if a.size == 0:
        return 0.0, 0.0
    packed = next((view for view in (a, b) if isinstance(view, PackedView)), None)
    # A packed weight is expanded by whole columns, so its inputs are never cut.
    axes = storage_order(a) if packed is None else [axis for axis in range(a.ndim) if axis != packed.axis]
    a, b = (dequantized(view.astype(np.float32)) if view.format else view for view in (a, b))
    largest = error = size = 0.0
    equal = []
    for box in chunks(Box.whole(a.shape), _ELEMENTS_AT_ONCE, axes):
        x, y = read_box(a, box), read_box(b, box)
        if x.dtype == y.dtype and x.tobytes() == y.tobytes():
            equal.append(box)
            continue
        x, y = _widened(x), _widened(y)
        with np.errstate(invalid="ignore"):
            gaps = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
        gaps = np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)
        largest, error, size = (
            max(largest, float(gaps.max())),
            math.hypot(error, _norm(gaps)),
            math.hypot(size, _size(x)),
        )
    if largest == 0:
        return 0.0, 0.0
    size = math.hypot(size, *(_size(_widened(read_box(a, box))) for box in equal))
    return largest, error / size if size else math.inf


def _size(values: np.ndarray) -> float:
    return _norm(values[np.isfinite(values)])


def _norm(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(values.ravel()))


def _widened(values: np.ndarray) -> np.ndarray:
    """The values in a dtype in which a difference neither wraps nor rounds away."""
    wide = {"c": np.complex128, "i": np.longdouble, "u": np.longdouble}
    return values.astype(wide.get(values.dtype.kind, np.float64))
