"""`ocp.ArrayRestoreArgs` that carry boxes, and the Orbax type handler that reads them."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import orbax.checkpoint as ocp

from shardax import distributed
from shardax.errors import ShardaxError, raise_all
from shardax.geometry.box import Box
from shardax.io.formats.leaf_info import Allowed, LeafInfo, disagreements, tie_disagreements
from shardax.io.formats.orbax.contents import Contents, open_contents
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.placement import Placement
from shardax.layouts.update_boxes import PassThisToSxAttach
from shardax.state.requests import Request, read_buffers

_REGISTERING = threading.Lock()


class Boxes:
    """The `restore_type` by which Orbax finds our reader."""


@dataclasses.dataclass(kw_only=True, repr=False)
class BoxRestoreArgs(ocp.ArrayRestoreArgs):
    """Restores one array into its layout. `global_shape` is logical, `sharding` the buffer's.

    The shape must match whatever `strict` says.
    """

    restore_type: Any = Boxes
    placement: Placement
    description: LeafInfo
    allowed: Allowed
    origin: Any  # the `Restoration` that `attach` builds the tree with
    on_host: type | None = None  # for a leaf that stays on the host, its type

    @property
    def boxes(self) -> dict[Any, tuple[Box, ...]]:
        """The boxes of the logical array that each device reads, in the order of its buffer."""
        pieces = map(self.placement.pieces, range(self.placement.ranks))
        return {
            device: tuple(piece.box for piece in held)
            for device, held in zip(self.placement.devices, pieces, strict=True)
        }

    def __repr__(self) -> str:
        return f"BoxRestoreArgs({self.dtype}, {self.placement})"


def _as_leaf(buffer: Any, placement: Placement) -> Any:
    return PassThisToSxAttach.around(FlatArray(buffer, placement)) if placement.is_padded else buffer


class BoxReader(ocp.type_handlers.NumpyHandler):
    """Reads leaves whose restore arguments are `BoxRestoreArgs`. Nothing is ever saved through it."""

    def typestr(self) -> str:
        return "shardax.Boxes"

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        placements = [arg.placement for arg in args]
        with distributed.before_load(max(placements, key=lambda placement: placement.ranks).mesh):
            folder = open_contents(infos[0].parent_dir)
            _check(folder, [info.name for info in infos], args)
        requests = [
            Request(folder.arrays[info.name], arg.placement, arg.dtype, arg.on_host)
            for info, arg in zip(infos, args, strict=True)
        ]
        return [_as_leaf(*pair) for pair in zip(read_buffers(requests), placements, strict=True)]


def _check(folder: Contents, names: Sequence[str], args: Sequence[BoxRestoreArgs]) -> None:
    owners = {
        name: folder.descriptions[path] for path, held in folder.names.items() for name in held.values()
    }
    pairs = {
        _rebased(arg.description, owners[name]): (owners[name], arg.allowed)
        for name, arg in zip(names, args, strict=True)
        if name in owners  # else it repeats a tied parameter that is checked at its first path
    }
    canonical = {wanted.path for wanted in pairs}
    problems: list[ShardaxError] = []
    for wanted, (saved, allowed) in pairs.items():
        problems += disagreements(saved, wanted, allowed, folder.path)
        problems += tie_disagreements(folder.descriptions, wanted, canonical, folder.path)
    raise_all(problems)


def register_reader() -> None:
    """Makes `BoxRestoreArgs` known to Orbax. No other leaf is read or saved differently for it."""
    with _REGISTERING:
        if not ocp.type_handlers.has_type_handler(Boxes):
            ocp.type_handlers.register_type_handler(Boxes, BoxReader())


def _rebased(wanted: LeafInfo, saved: LeafInfo) -> LeafInfo:
    """Returns `wanted` at its paths in the checkpoint, where a user has nested our arguments in theirs."""
    nested = saved.path != wanted.path and (not wanted.path or saved.path.endswith(f".{wanted.path}"))
    return wanted.under(saved.path.removesuffix(wanted.path).removesuffix(".")) if nested else wanted
