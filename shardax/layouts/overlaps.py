"""Which elements go from which device to which, when an array changes its placement."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardax.geometry.box import Box
from shardax.layouts.placement import Piece, Placement


@dataclass(frozen=True, slots=True)
class Overlap:
    """A `box` that lies in the `source` piece of each of `holders`, and in the `target` piece of a rank."""

    box: Box
    holders: tuple[int, ...]
    source: Piece
    target: Piece


def overlaps(source: Placement, target: Placement, ranks: Iterable[int]) -> Iterator[list[Overlap]]:
    """Yields for each of the target's `ranks` the overlaps that fill its pieces exactly."""
    held = []
    for replicas in source.replicas.values():
        held += [(tuple(replicas), piece) for piece in source.pieces(replicas[0])]
    bounds = (len(held), len(source.shape))
    starts = np.array([piece.box.offsets for _, piece in held], np.int64).reshape(bounds)
    ends = np.array([piece.box.ends for _, piece in held], np.int64).reshape(bounds)
    for rank in ranks:
        filling = []
        for piece in target.pieces(rank):
            touching = ((starts < piece.box.ends) & (ends > piece.box.offsets)).all(axis=1)
            for index in np.flatnonzero(touching):
                holders, held_piece = held[index]
                box = piece.box.intersect(held_piece.box)
                assert box is not None
                filling.append(Overlap(box, holders, held_piece, piece))
        yield filling
