"""One view from the boxes that ranks saved of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardax.geometry.box import Box
from shardax.io.views.joined import Joined
from shardax.io.views.view import View

Tile = tuple[Box, View]


_MAX_DEPTH = 32


@dataclass(slots=True)
class _Slab:
    """The tiles between two cuts across an axis."""

    start: int
    stop: int
    tiles: list[Tile]


def tiled(key: str, whole: Box, tiles: Sequence[Tile]) -> View:
    """Returns the view of `whole` from tiles that are not empty. Raises `ValueError` unless they fill it exactly."""
    return _joined(key, whole, tiles, 0)


def _joined(key: str, whole: Box, tiles: Sequence[Tile], depth: int) -> View:
    """Cuts `whole` along the first axis on which the tiles allow it, and each slab in turn."""
    if len(tiles) == 1 and tiles[0][0] == whole:
        return tiles[0][1]
    axes = range(len(whole.sizes)) if tiles and depth < _MAX_DEPTH else ()
    for axis in axes:
        slabs = _slabs(tiles, axis)
        _check_no_gap(key, whole, slabs, axis)
        if len(slabs) > 1:
            parts = [
                _joined(key, whole.along(axis, slab.start, slab.stop), slab.tiles, depth + 1)
                for slab in slabs
            ]
            return Joined(parts, axis)
    raise ValueError(
        f"the {len(tiles)} chunks of {key!r} from {list(whole.offsets)} on do not fill it exactly once"
    )


def _slabs(tiles: Sequence[Tile], axis: int) -> list[_Slab]:
    """Returns the tiles, parted wherever a cut across `axis` passes through none."""
    slabs: list[_Slab] = []
    for box, view in sorted(tiles, key=lambda tile: tile[0].offsets[axis]):
        start = box.offsets[axis]
        stop = start + box.sizes[axis]
        if slabs and start < slabs[-1].stop:
            slabs[-1].tiles.append((box, view))
            slabs[-1].stop = max(stop, slabs[-1].stop)
        else:
            slabs.append(_Slab(start, stop, [(box, view)]))
    return slabs


def _check_no_gap(key: str, whole: Box, slabs: Sequence[_Slab], axis: int) -> None:
    """Raises unless the slabs follow each other from one end of `whole` to the other."""
    stops = [whole.offsets[axis], *(slab.stop for slab in slabs)]
    starts = [*(slab.start for slab in slabs), whole.ends[axis]]
    for stop, start in zip(stops, starts, strict=True):
        if stop < start:
            raise ValueError(f"of {key!r}, no rank holds {stop}:{start} on axis {axis}")
        if stop > start:
            raise ValueError(
                f"of {key!r}, there are chunks beyond its shape, at {start}:{stop} on axis {axis}"
            )
