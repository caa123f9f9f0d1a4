"""A live flat or ragged parameter as boxes, for checkpoint writers other than ours."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from shardax.errors import GeometryError, LayoutError
from shardax.geometry.box import Shape
from shardax.io.formats.records.record import check_rank
from shardax.layouts.buffers import shards_by_rank
from shardax.layouts.flat_array import FlatArray, PlainOrFlat, as_flat
from shardax.layouts.reshard import move
from shardax.layouts.trees import flatten


@dataclass(frozen=True)
class WriteItem:
    """One box of the parameter `name`, whose logical shape is `shape`. It starts at `offsets` and has `sizes`."""

    name: str
    offsets: Shape
    sizes: Shape
    dtype: np.dtype
    shape: Shape


def write_items(name: str, parameter: nnx.Variable | PlainOrFlat, rank: int) -> list[WriteItem]:
    """Returns one item for each box that a rank holds, in the order of its buffer. An empty shard has none.

    Args:
        name: What the items call the parameter.
        parameter: An `nnx.Variable` or an array, in a flat or ragged layout.
        rank: The device's position in `mesh.devices.flat`. Replicas list the same boxes.
    """
    array = _flat(parameter, name, rank)
    boxes = (piece.box for piece in array.placement.pieces(rank))
    return [WriteItem(name, box.offsets, box.sizes, array.dtype, array.shape) for box in boxes]


def box_values(parameter: nnx.Variable | PlainOrFlat, rank: int, offsets: Sequence[int]) -> jax.Array:
    """Returns the values of the write item at `offsets`, in the box's shape, on the rank's device."""
    array = _flat(parameter, "The parameter", rank)
    placement = array.placement
    pieces = {piece.box.offsets: piece for piece in placement.pieces(rank)}
    if tuple(offsets) not in pieces:
        raise GeometryError(
            f"Rank {rank} of {placement} has no box at {tuple(offsets)}, only at {list(pieces)}."
        )
    if rank not in placement.local_ranks() or not isinstance(array.buffer, jax.Array):
        raise LayoutError(
            f"The values of rank {rank} of {placement} are not in this process. Ask for them where they are."
        )
    shard = shards_by_rank(move(array, placement), placement)[rank]
    with jax.set_mesh(None):
        return pieces[tuple(offsets)].view(shard)


def _flat(parameter: nnx.Variable | PlainOrFlat, name: str, rank: int) -> FlatArray:
    leaves = flatten(parameter)[0]
    array = as_flat(leaves[0].value) if len(leaves) == 1 else None
    if not isinstance(array, FlatArray):
        raise LayoutError(
            f"{name} must be one flat or ragged parameter to have write items, but is a "
            f"{type(parameter).__name__} that is not. Shard it with sx.Flat or sx.Ragged."
        )
    check_rank(rank, array.placement.ranks, name)
    return array
