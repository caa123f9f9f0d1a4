"""The name of a padded buffer in a tree's paths, which says how its elements lie.

A writer that knows nothing of layouts, such as Orbax, stores the buffer under that name. So the logical array can
be read from its checkpoint, and no restore takes the buffer for one of another layout.

    flat1-7x5-0x0-9r3+8    version 1: the axes [7, 5], neither cut into tiles, in intervals of 9, 9, 9 and 8
"""

import functools
import itertools
import re
from typing import NamedTuple

from shardax.geometry.box import Shape
from shardax.layouts.placement import Placement
from shardax.limits import MAX_DEVICES

_NAME = re.compile(r"flat1-([\dx]*)-([\dx]*)-(\d+(?:r\d+)?(?:\+\d+(?:r\d+)?)*)")


class Flattening(NamedTuple):
    """How the last axes of an array lie in the last axes of its buffer.

    Attributes:
        shape: The logical sizes of those axes.
        tiles: Into how many tiles each is cut, which is then an axis of the buffer, or 0.
        lengths: The intervals of a flattened tile. Each is padded to the longest.
    """

    shape: Shape
    tiles: Shape
    lengths: Shape


@functools.lru_cache(4096)
def buffer_name(placement: Placement) -> str:
    """Returns the name of a flat placement's buffer. It leaves out the kept axes, which a scan may slice."""
    axes = range(placement.keep, len(placement.shape))
    counts = dict(zip(placement.tiled_axes, placement.buffer_shape[placement.keep : -1], strict=False))
    shape = "x".join(str(placement.shape[axis]) for axis in axes)
    tiles = "x".join(str(counts.get(axis, 0)) for axis in axes)
    runs = []
    for length, equal in itertools.groupby(placement.interval_lengths):
        count = len(list(equal))
        runs.append(f"{length}r{count}" if count > 1 else str(length))
    return f"flat1-{shape}-{tiles}-{'+'.join(runs)}"


def flattening_in(name: str) -> Flattening | None:
    """Returns what a `buffer_name` says, or None for any other name."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    shape, tiles, runs = match.groups()
    lengths: list[int] = []
    for run in runs.split("+"):
        length, _, repeats = run.partition("r")
        count = int(repeats or 1)
        if len(lengths) + count > MAX_DEVICES:
            raise ValueError(f"{name[:80]!r} names more than {MAX_DEVICES} devices")
        lengths += [int(length)] * count
    return Flattening(_sizes(shape), _sizes(tiles), tuple(lengths))


def _sizes(text: str) -> Shape:
    return tuple(int(size) for size in text.split("x") if size)
