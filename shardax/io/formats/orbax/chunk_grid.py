"""The chunk grid of a stored array, and which process writes each chunk.

Two processes that write into one chunk corrupt it without any error. So each chunk has one writer,
and the others send it their fragments first. Chunks are flat intervals of a tile, and short beside a
shard, so only the ends of shards travel.
"""

import functools
import math
from dataclasses import dataclass

from shardax.geometry.box import Box, Shape, grid_cells
from shardax.layouts.placement import Piece, Placement

_LARGEST_BYTES = 8 << 20
_SMALLEST_BYTES = 64 << 10
_CHUNKS_PER_UNALIGNED_SHARD = 8


@dataclass(frozen=True, slots=True)
class Fragment:
    """The `box` of a chunk that lies in a `piece` of `rank`, whose device belongs to `process`."""

    box: Box
    piece: Piece
    rank: int
    process: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """One cell of the grid, the fragments that fill it, and the process that writes it."""

    box: Box
    fragments: tuple[Fragment, ...]
    writer: int


@functools.lru_cache(maxsize=1024)
def plan_chunks(
    placement: Placement, itemsize: int, processes: tuple[int, ...]
) -> tuple[Shape, tuple[Chunk, ...]]:
    """Returns the chunk shape and all chunks of an array whose ranks belong to `processes`."""
    shape = chunk_shape(placement, itemsize, len(set(processes)))
    cells: dict[Box, list[Fragment]] = {}
    for ordinal, ranks in enumerate(placement.replicas.values()):
        rank = ranks[ordinal % len(ranks)]  # replicas share the work
        for piece in placement.pieces(rank):
            for cell in grid_cells(piece.box, shape, placement.shape):
                box = cell.intersect(piece.box)
                assert box is not None
                cells.setdefault(cell, []).append(Fragment(box, piece, rank, processes[rank]))
    chunks = []
    for cell, fragments in cells.items():
        largest = max(fragments, key=lambda fragment: fragment.box.size)
        chunks.append(Chunk(cell, tuple(fragments), writer=largest.process))
    return shape, tuple(chunks)


def chunk_shape(placement: Placement, itemsize: int, processes: int) -> Shape:
    """Returns a shape `(1, ..., 1, k, whole, ...)` within a tile, whose edges are the shards' where they can."""
    tile = tuple(max(size, 1) for size in placement.tile_shape)
    largest = max(_LARGEST_BYTES // itemsize, 1)
    if placement.world == 1:
        return _interval_shape(tile, largest, math.prod(tile))
    share_of_process = math.prod(tile[placement.keep :]) // processes
    smallest = max(min(_SMALLEST_BYTES // itemsize, share_of_process), 1)
    # If a chunk's size divides every cut between shards, nothing has to travel.
    period = math.gcd(*placement.cuts)
    aligned = _interval_shape(tile, max(min(largest, period), smallest), period)
    short = max(min(largest, placement.shard_length // _CHUNKS_PER_UNALIGNED_SHARD), smallest)
    if period % math.prod(aligned) == 0 and math.prod(aligned) >= short // 2:
        return aligned
    return _interval_shape(tile, short, math.prod(tile))


def _chunk_length(length: int, limit: int, aligned_length: int) -> int:
    """Returns a divisor of `aligned_length` from a quarter of `limit` up to it, or else an even share of `length`."""
    fewest = -(-aligned_length // limit)
    for count in range(fewest, 4 * aligned_length // limit + 1):
        if aligned_length % count == 0:
            return aligned_length // count
    count = -(-length // limit)
    return -(-length // count)


def _interval_shape(tile: Shape, limit: int, period: int) -> Shape:
    """Returns the largest such shape of at most `limit` elements, or one not much smaller that divides `period`."""
    inner = 1
    for axis in reversed(range(len(tile))):
        if inner * tile[axis] > limit:
            aligned_length = math.gcd(period // inner, tile[axis]) if period % inner == 0 else 1
            size = _chunk_length(tile[axis], limit // inner, aligned_length)
            return (1,) * axis + (size,) + tile[axis + 1 :]
        inner *= tile[axis]
    return tile
