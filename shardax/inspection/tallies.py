"""What is counted in a block of values. The tallies of a tensor's blocks add up exactly, in any order."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import ml_dtypes
import numpy as np

from shardax.aliases import Parsed
from shardax.dtypes import is_float
from shardax.geometry.box import Box, Shape, chunks
from shardax.quant.codebooks import AnyArray

CHANNELS_KEPT = 8
EXPONENT_BIAS = 127
"""Bin `e + EXPONENT_BIAS` of a histogram counts the magnitudes from `2**e` to below `2**(e + 1)`."""
BINS = 2 * EXPONENT_BIAS + 1

Channels: TypeAlias = tuple[tuple[int, float], ...]
"""Indices along one axis with the largest magnitude in each, the largest first. A NaN comes before all."""

_VALUES_AT_ONCE = 1 << 20
_HALF_FLOATS = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16))
_BIT_PATTERNS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Tally:
    """The counts of some values, and the sums and extremes of the finite ones."""

    count: int = 0
    nans: int = 0
    infinities: int = 0
    zeros: int = 0
    total: float = 0.0
    norm: float = 0.0
    least: float = math.inf
    greatest: float = -math.inf
    histogram: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(BINS, np.int64))
    channels: tuple[Channels, ...] = ()

    def __add__(self, other: "Tally") -> "Tally":
        if not self.count or not other.count:
            return self if self.count else other
        pairs = zip(self.channels, other.channels, strict=True)
        return Tally(
            self.count + other.count,
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.zeros + other.zeros,
            self.total + other.total,
            math.hypot(self.norm, other.norm),
            min(self.least, other.least),
            max(self.greatest, other.greatest),
            self.histogram + other.histogram,
            tuple(_largest(ours + theirs) for ours, theirs in pairs),
        )

    def to_json(self) -> dict[str, Parsed]:
        return vars(self) | {"histogram": self.histogram.tolist()}

    @staticmethod
    def from_json(stored: dict[str, Parsed]) -> "Tally":
        channels = tuple(tuple(map(tuple, axis)) for axis in stored["channels"])
        return dataclasses.replace(
            Tally(**stored), histogram=np.array(stored["histogram"]), channels=channels
        )


def tally_of(values: np.ndarray, offsets: Shape) -> Tally:
    """Returns the tally of `values`, which start at `offsets` in their tensor."""
    tally = Tally()
    if not values.size:
        return tally
    for box in chunks(Box.whole(values.shape), _VALUES_AT_ONCE):
        starts = tuple(outer + inner for outer, inner in zip(offsets, box.offsets, strict=True))
        with np.errstate(all="ignore"):
            tally += _of_block(np.asarray(values[box.slices]), starts)
    return tally


def channels_of(peaks: Sequence[np.ndarray], offsets: Shape) -> tuple[Channels, ...]:
    """Returns the largest channels of a block, given the largest magnitude at each index of each axis."""
    found = []
    for along_axis, offset in zip(peaks, offsets, strict=True):
        magnitudes = along_axis.astype(np.float64)
        ranks = np.where(np.isnan(magnitudes), np.inf, np.minimum(magnitudes, np.finfo(np.float64).max))
        kept = min(CHANNELS_KEPT, len(ranks))
        least_kept = np.partition(ranks, -kept)[-kept]
        ties = np.flatnonzero(ranks == least_kept)[:CHANNELS_KEPT]
        indices = np.concatenate([np.flatnonzero(ranks > least_kept), ties])
        found.append(_largest(zip((indices + offset).tolist(), magnitudes[indices].tolist(), strict=True)))
    return tuple(found)


def peaks_of(magnitudes: AnyArray) -> list[AnyArray]:
    """Returns the largest of a NumPy or JAX array's entries at each index of each axis."""
    if magnitudes.ndim < 2:
        return [magnitudes] if magnitudes.ndim else []
    last = magnitudes.reshape(-1, magnitudes.shape[-1]).max(axis=0)
    peaks = peaks_of(magnitudes.max(axis=-1))
    peaks.append(last)
    return peaks


def real_values(values: np.ndarray) -> np.ndarray:
    """Returns the values in float32 or float64, and of complex ones the magnitudes."""
    if values.dtype.kind == "c":
        return np.abs(values)
    is_narrow = is_float(values.dtype) and values.dtype.itemsize <= 4
    return values.astype(np.float32 if is_narrow else np.float64, copy=False)


def _largest(channels: Iterable[tuple[int, float]]) -> Channels:
    def rank(channel: tuple[int, float]) -> tuple[bool, float, int]:
        index, peak = channel
        return (False, 0.0, index) if math.isnan(peak) else (True, -peak, index)

    kept: dict[int, float] = {}
    for index, peak in sorted(channels, key=rank):
        kept.setdefault(index, peak)
    return tuple(kept.items())[:CHANNELS_KEPT]


def _of_block(values: np.ndarray, offsets: Shape) -> Tally:
    if values.dtype in _HALF_FLOATS and values.size > _BIT_PATTERNS // 2:
        # Counting each bit pattern is one pass over the values, and leaves a few thousand to compute with.
        bits = values.view(np.uint16)
        counts = np.bincount(bits.ravel())
        patterns = np.flatnonzero(counts > 0)
        distinct = patterns.astype(np.uint16).view(values.dtype)
        tally = _of_values(real_values(distinct), counts[patterns])
        peaks = [peak.view(values.dtype) for peak in peaks_of(bits & 0x7FFF)]
    else:
        values = real_values(values)
        tally = _of_values(values.ravel(), None)
        peaks = peaks_of(np.abs(values))
    return dataclasses.replace(tally, channels=channels_of(peaks, offsets))


def _of_values(values: np.ndarray, repeats: np.ndarray | None) -> Tally:
    """Returns the tally, without channels, of flat `values` that each come `repeats` times or once."""

    def counted(chosen: np.ndarray) -> int:
        return int(np.count_nonzero(chosen) if repeats is None else repeats[chosen].sum())

    count = len(values) if repeats is None else int(repeats.sum())
    nans = 0
    infinities = 0
    is_finite = np.isfinite(values)
    if not is_finite.all():
        nans = counted(np.isnan(values))
        infinities = counted(np.isinf(values))
        values = values[is_finite]
        repeats = None if repeats is None else repeats[is_finite]
    if not len(values):
        return Tally(count, nans, infinities)

    zeros = counted(values == 0)
    exponents = (values.astype(np.float32, copy=False).view(np.uint32) >> 23) & 0xFF
    histogram = np.bincount(np.minimum(exponents, BINS - 1), repeats, BINS).astype(np.int64)
    histogram[0] -= zeros

    least = float(values.min())
    greatest = float(values.max())
    unit = max(-least, greatest) or 1.0  # so that no square overflows
    scaled = np.divide(values, unit, dtype=np.float64)
    weighted = scaled if repeats is None else scaled * repeats
    norm = unit * math.sqrt(np.einsum("i,i", scaled, weighted))
    return Tally(
        count, nans, infinities, zeros, unit * float(weighted.sum()), norm, least, greatest, histogram
    )
