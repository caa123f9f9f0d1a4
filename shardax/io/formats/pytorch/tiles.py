"""One view from the boxes that ranks saved of a tensor."""

from collections.abc import Sequence

from shardax.geometry.box import Box
from shardax.io.views.joined import Joined
from shardax.io.views.view import View

Tile = tuple[Box, View]


def tiled(key: str, whole: Box, tiles: Sequence[Tile]) -> View:
    """Returns the view of `whole` from tiles that are not empty. Raises `ValueError` unless they fill it exactly."""
    return _joined(key, whole, tiles, 0)


def _joined(key: str, whole: Box, tiles: Sequence[Tile], depth: int) -> View:
    if len(tiles) == 1 and tiles[0][0] == whole:
        return tiles[0][1]
    for axis in range(len(whole.sizes)) if tiles and depth < 32 else ():
        slabs = _slabs(tiles, axis)
        starts = [start for start, _, _ in slabs]
        stops = [stop for _, stop, _ in slabs]
        for reached, start in zip([whole.offsets[axis], *stops], [*starts, whole.ends[axis]], strict=True):
            if reached != start:
                fault = "no rank holds" if reached < start else "there are chunks beyond its shape, at"
                raise ValueError(
                    f"of {key!r}, {fault} {min(reached, start)}:{max(reached, start)} on axis {axis}"
                )
        if len(slabs) > 1:
            parts = [_joined(key, _cut(whole, axis, a, b), inside, depth + 1) for a, b, inside in slabs]
            return Joined(parts, axis)
    raise ValueError(
        f"the {len(tiles)} chunks of {key!r} from {list(whole.offsets)} on do not fill it exactly once"
    )


def _slabs(tiles: Sequence[Tile], axis: int) -> list[tuple[int, int, list[Tile]]]:
    """Returns the tiles, parted wherever a cut across `axis` passes through none."""
    slabs: list[tuple[int, int, list[Tile]]] = []
    for tile in sorted(tiles, key=lambda tile: tile[0].offsets[axis]):
        start = tile[0].offsets[axis]
        stop = start + tile[0].sizes[axis]
        if slabs and start < slabs[-1][1]:
            slabs[-1][2].append(tile)
            slabs[-1] = slabs[-1][0], max(stop, slabs[-1][1]), slabs[-1][2]
        else:
            slabs.append((start, stop, [tile]))
    return slabs


def _cut(box: Box, axis: int, start: int, stop: int) -> Box:
    return Box(
        (*box.offsets[:axis], start, *box.offsets[axis + 1 :]),
        (*box.sizes[:axis], stop - start, *box.sizes[axis + 1 :]),
    )
