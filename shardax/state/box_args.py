"""`ocp.ArrayRestoreArgs` that carry boxes, and the Orbax type handler that reads them."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import orbax.checkpoint as ocp

from shardax.errors import ShardaxError, raise_all
from shardax.geometry.box import Box
from shardax.io.formats.leaf_info import NUMBER, Allowed, LeafInfo, disagreements, tie_disagreements
from shardax.io.formats.orbax.contents import open_folder
from shardax.layouts.placement import Placement
from shardax.state.box_reads import Request, check_number, read_buffers, read_on_host

_REGISTERING = threading.Lock()


class Boxes:
    """The `restore_type` by which Orbax finds our reader."""


@dataclasses.dataclass(kw_only=True, repr=False)
class BoxRestoreArgs(ocp.ArrayRestoreArgs):
    """Restores one array as the buffer of its layout. `global_shape` is logical, `sharding` the buffer's.

    The shape must match whatever `strict` says.
    """

    restore_type: Any = Boxes
    placement: Placement
    description: LeafInfo
    allowed: Allowed
    origin: Any  # the `restoring.Restoration` that `attach` builds the tree with
    on_host: Any = None  # for a leaf that stays on the host, a value of its type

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


class BoxReader(ocp.type_handlers.NumpyHandler):
    """Reads leaves whose restore arguments are `BoxRestoreArgs`. Nothing is ever saved through it."""

    def typestr(self) -> str:
        return "shardax.Boxes"

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        folder = open_folder(infos[0].parent_dir)
        where = str(folder.path)
        owners = {
            name: folder.descriptions[path] for path, names in folder.names.items() for name in names.values()
        }
        pairs: dict[LeafInfo, tuple[LeafInfo, Allowed]] = {}
        for info, arg in zip(infos, args, strict=True):
            if info.name in owners:  # else it repeats a tied parameter that is checked at its first path
                saved = owners[info.name]
                pairs[_rebased(arg.description, saved)] = (saved, arg.allowed)
        canonical = {wanted.path for wanted in pairs}
        problems: list[ShardaxError] = []
        for wanted, (saved, allowed) in pairs.items():
            problems += disagreements(saved, wanted, allowed, where)
            problems += tie_disagreements(folder.descriptions, wanted, canonical, where)
        raise_all(problems)
        requests = [
            Request(folder.stores[info.name], arg.placement, arg.dtype, f"{info.name} in {where}")
            for info, arg in zip(infos, args, strict=True)
        ]
        for info, request in zip(infos, requests, strict=True):
            if request.dtype is not None and info.name in owners and owners[info.name].dtype == NUMBER:
                check_number(request.store, request.dtype, request.subject)
        reads = [(request, arg.on_host) for request, arg in zip(requests, args, strict=True)]
        buffers = iter(read_buffers([request for request, like in reads if like is None]))
        return [
            next(buffers) if like is None else read_on_host(request.store, like, request.subject)
            for request, like in reads
        ]


def register_reader() -> None:
    """Makes `BoxRestoreArgs` known to Orbax. No other leaf is read or saved differently for it."""
    with _REGISTERING:
        if not ocp.type_handlers.has_type_handler(Boxes):
            ocp.type_handlers.register_type_handler(Boxes, BoxReader())


def _rebased(wanted: LeafInfo, saved: LeafInfo) -> LeafInfo:
    """`wanted` at its paths in the checkpoint, where a user has nested our arguments in theirs."""
    nested = saved.path != wanted.path and (not wanted.path or saved.path.endswith(f".{wanted.path}"))
    return wanted.under(saved.path.removesuffix(wanted.path).removesuffix(".")) if nested else wanted
