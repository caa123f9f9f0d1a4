"""`stats`: what the values of each tensor look like."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from shardax.aliases import Tree
from shardax.api import sources
from shardax.errors import ConfigError, MissingSourceError
from shardax.geometry.box import Shape
from shardax.inspection.live import Live, arrays_of, live_tallies
from shardax.inspection.shown_mapping import ShownMapping
from shardax.inspection.stored import is_stored, stored_tallies
from shardax.inspection.tallies import EXPONENT_BIAS, Channels, Tally
from shardax.io.files.locations import PathLike
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.planning.key_globs import matching_keys
from shardax.quant.packed import PackedArray
from shardax.text import suggestion


@dataclasses.dataclass(frozen=True)
class TensorStats:
    """The statistics of one tensor. Those from `mean` on are of its finite values, and NaN if it has none.

    Attributes:
        dtype: The dtype's name, or that of a packed weight's format.
        count: How many values were looked at, which is all of them unless they were sampled.
        norm: The Euclidean norm. Of a sample, it is an estimate for the whole tensor.
        histogram: For each `e` that occurs, how many magnitudes are from `2**e` to below `2**(e + 1)`.
        channels: For each axis, the eight indices with the largest magnitudes, as `(index, magnitude)`.
            Those that hold a NaN or an infinity come first.
    """

    name: str
    shape: Shape
    dtype: str
    count: int
    nans: int
    infinities: int
    zeros: int
    mean: float
    rms: float
    norm: float
    min: float
    max: float
    max_abs: float
    histogram: dict[int, int] = dataclasses.field(repr=False)
    channels: tuple[Channels, ...] = dataclasses.field(repr=False)

    @property
    def is_finite(self) -> bool:
        """Whether no value that was looked at is NaN or infinite."""
        return not self.nans and not self.infinities


class Stats(ShownMapping[str, TensorStats]):
    """The statistics of each tensor by its name. `pandas.DataFrame(stats.values())` makes a table of them.

    Attributes:
        name: The source that they describe.
    """

    def __init__(self, name: str, tensors: Mapping[str, TensorStats]) -> None:
        self.name = name
        super().__init__(tensors)

    @property
    def not_finite(self) -> list[str]:
        """The names of the tensors in which a NaN or an infinity was found."""
        return [name for name, tensor in self.items() if not tensor.is_finite]

    @property
    def is_sampled(self) -> bool:
        """Whether some values were not looked at."""
        return any(tensor.count < math.prod(tensor.shape) for tensor in self.values())

    def _missing(self, key: str) -> KeyError:
        return MissingSourceError(f"There are no statistics of {key!r}.{suggestion(key, self)}")


def stats(
    source: PathLike | Checkpoint | View | Tree,
    keys: str | Sequence[str] | None = None,
    *,
    sample: int | None = None,
    budget: int | None = None,
    progress: Progress = None,
) -> Stats:
    """Returns each tensor's NaNs, infinities, zeros, RMS, extremes, histogram and largest channels.

        sx.stats("run/1200").not_finite
        sx.stats(grads)["layers.0.mlp.up_proj.kernel"].rms

    A checkpoint is read once, in blocks. A live tree is reduced on its devices, and with several processes all must
    make the call. Padding does not count, and a packed weight counts by its values.

    Args:
        source: A checkpoint or what `sx.open` takes, a view, or any tree of arrays in any layout.
        keys: Globs of the tensors to look at. By default it takes all.
        sample: Reads only about so many values of each stored tensor, for a quick look. That can miss a NaN.
        budget: The bytes of host memory for reading, 256 MB by default.
        progress: True for a bar, or a function of `(bytes_done, name)`.
    """
    if sample is not None and (isinstance(sample, bool) or not isinstance(sample, int) or sample < 1):
        raise ConfigError(
            f"`sample` is a number of values for each tensor, such as 100_000, but got {sample!r}."
        )
    name, tensors = _tensors_of(source)
    if keys is not None:
        tensors = {key: tensors[key] for key in matching_keys(tensors, keys, "keys", name)}
    views = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, View)}
    arrays = {key: tensor for key, tensor in tensors.items() if not isinstance(tensor, View)}
    tallies: dict[str, Tally] = {}
    if views:
        tallies |= stored_tallies(views, sample, budget, progress)
    if arrays:
        tallies |= live_tallies(arrays, progress)
    return Stats(name, {key: _summary(key, tensor, tallies[key]) for key, tensor in tensors.items()})


def _tensors_of(source: PathLike | Checkpoint | View | Tree) -> tuple[str, dict[str, View | Live]]:
    """Returns what to call `source`, and its tensors by name."""
    if is_stored(source):
        checkpoint = sources.open(source)
        name = str(source) if isinstance(source, str | os.PathLike) else checkpoint.name
        return name, dict(checkpoint)
    if isinstance(source, View):
        return "a view", {source.tensors[0].key: source}
    return type(source).__name__, dict(arrays_of(source))


def _summary(name: str, tensor: View | Live, tally: Tally) -> TensorStats:
    finite = tally.count - tally.nans - tally.infinities
    least = tally.least if finite else math.nan
    greatest = tally.greatest if finite else math.nan
    bins = np.flatnonzero(tally.histogram)
    format = tensor.format if isinstance(tensor, View | PackedArray) else None
    return TensorStats(
        name=name,
        shape=tuple(tensor.shape),
        dtype=str(format or tensor.dtype),
        count=tally.count,
        nans=tally.nans,
        infinities=tally.infinities,
        zeros=tally.zeros,
        mean=tally.total / finite if finite else math.nan,
        rms=tally.norm / math.sqrt(finite) if finite else math.nan,
        norm=tally.norm * math.sqrt(math.prod(tensor.shape) / tally.count) if finite else math.nan,
        min=least,
        max=greatest,
        max_abs=max(abs(least), abs(greatest)),
        histogram=dict(zip((bins - EXPONENT_BIAS).tolist(), tally.histogram[bins].tolist(), strict=True)),
        channels=tally.channels,
    )
