"""Tensors that each rank saved its own part of with `torch.save`: DTensors, and FSDP1's ShardedTensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardax.aliases import Parsed
from shardax.geometry.box import Box, Shape
from shardax.io.formats.header_stream import count_of, shape_of
from shardax.io.formats.pytorch.inert_pickle import Inert
from shardax.io.formats.pytorch.saved_objects import dense_tensor_of, entries_of, size_in
from shardax.io.formats.pytorch.tiles import tiled
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.views.joined import concatenate
from shardax.io.views.view import View

Part = tuple[TorchFile, Parsed]
"""A rank's file, and the object in it that stands for one tensor."""


class _Piece(NamedTuple):
    coordinate: Shape  # of its rank in the mesh
    view: View


def is_split(node: Parsed) -> bool:
    """Returns whether a pickled object is one rank's part of a tensor."""
    return _class_of(node) in ("DTensor", "ShardedTensor")


def joined(key: str, parts: Sequence[Part]) -> View:
    """Returns the whole tensor. Raises `ValueError` unless the ranks' parts fill it exactly."""
    if _class_of(parts[0][1]) == "DTensor":
        return _of_dtensors(key, parts)
    return _of_sharded_tensors(key, parts)


def _class_of(node: Parsed) -> str | None:
    """Returns the name of a pickled tensor subclass. Its arguments are `(function, class, arguments, state)`."""
    if type(node) is not Inert or not node.arguments or "_rebuild_from_type" not in node.name:
        return None
    return node.arguments[1].name.rpartition(".")[2]


def _of_sharded_tensors(key: str, parts: Sequence[Part]) -> View:
    tiles: dict[Box, View] = {}
    for file, node in parts:
        shards, metadata, *_ = node.arguments[3]
        for shard in map(entries_of, shards):
            place = entries_of(shard["metadata"])
            view = file.view(key, dense_tensor_of(shard["tensor"]))
            if view.size:
                tiles.setdefault(Box(shape_of(place["shard_offsets"], "an offset"), view.shape), view)
    whole = Box.whole(size_in(entries_of(metadata)["size"], f"the shape of {key!r}"))
    return tiled(key, whole, list(tiles.items()))


def _of_dtensors(key: str, parts: Sequence[Part]) -> View:
    pieces = []
    for file, node in parts:
        fields = _fields_of(node)
        spec = entries_of(fields["_spec"])
        coordinate = entries_of(spec["mesh"])["_coordinate_on_dim"]
        if coordinate is not None:  # else the rank is outside this tensor's mesh
            view = file.view(key, dense_tensor_of(fields["_local_tensor"]))
            pieces.append(_Piece(shape_of(coordinate, "a rank's place in the mesh"), view))
    whole = _concatenated(pieces, _cuts(key, spec, pieces))
    shape = size_in(node.arguments[2][2], f"the shape of {key!r}")
    if whole.shape != shape:
        raise ValueError(f"{key!r} is {list(shape)}, but the parts of its ranks make {list(whole.shape)}")
    return whole


def _fields_of(node: Parsed) -> dict[str, Parsed]:
    """Returns a DTensor's attributes, which are pickled as a dict and its slots."""
    state = node.arguments[3]
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state


def _cuts(key: str, spec: dict[str, Parsed], pieces: Sequence[_Piece]) -> list[tuple[int, int]]:
    """Returns each axis of the mesh that cuts the tensor, with the tensor's axis, in the order of cutting.

    That is the mesh's order. Only a strided shard, as FSDP2 makes of a tensor-parallel weight, waits for later axes.
    """
    axes = {}
    split_factors = {}
    for mesh_axis, placement in enumerate(spec["placements"]):
        kind = placement.name.rpartition(".")[2]
        if kind not in ("Replicate", "Shard", "_StridedShard"):
            raise ValueError(f"{key!r} has the placement {kind[:40]}, whose parts are no pieces of it")
        if kind != "Replicate":
            fields = entries_of(placement)
            axes[mesh_axis] = count_of(fields["dim"], "a placement's axis")
            split_factors[mesh_axis] = count_of(fields.get("split_factor", 1), "a placement's split factor")
    sizes = {axis: 1 + max(piece.coordinate[axis] for piece in pieces) for axis in axes}
    order = sorted(axes, key=split_factors.__getitem__)
    for step, axis in enumerate(order):
        # A split factor is the number of shards that later mesh axes have made of the same tensor axis first.
        cut_before = [other for other in order[:step] if other > axis and axes[other] == axes[axis]]
        if split_factors[axis] != math.prod(sizes[other] for other in cut_before):
            raise ValueError(f"the shards of {key!r} are interleaved in a way that shardax does not read")
    for entry in spec.get("shard_order") or ():
        axis, stated = entry.arguments
        in_mesh_order = [mesh_axis for mesh_axis in order if axes[mesh_axis] == axis]
        if max(split_factors.values()) == 1 and list(stated) != in_mesh_order:
            raise ValueError(f"{key!r} is cut in another order than its mesh's, which shardax does not read")
    return [(axis, axes[axis]) for axis in order]


def _concatenated(pieces: Sequence[_Piece], cuts: Sequence[tuple[int, int]]) -> View:
    """Joins the pieces by undoing the `cuts`, the last one first."""
    if not cuts:
        return pieces[0].view  # the others are its replicas
    mesh_axis, axis = cuts[0]
    groups: dict[int, list[_Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.coordinate[mesh_axis], []).append(piece)
    views = [_concatenated(groups[index], cuts[1:]) for index in sorted(groups)]
    # A rank without rows may hold an empty tensor of any shape.
    filled = [view for view in views if view.size] or views[:1]
    return concatenate(filled, axis)
