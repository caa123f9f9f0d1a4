"""`ocp.ArrayRestoreArgs` that carry boxes, and the Orbax type handler that reads them."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import orbax.checkpoint as ocp

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import ShardaxError, raise_all
from shardax.geometry.box import Box
from shardax.io.formats.leaf_info import Allowed, LeafInfo, disagreements, tie_disagreements
from shardax.io.formats.orbax.contents import Contents, open_contents
from shardax.layouts.flat_array import FlatArray, LeafValue
from shardax.layouts.placement import Placement
from shardax.layouts.update_boxes import PassThisToSxAttach
from shardax.state.requests import Request, read_buffers
from shardax.state.restoration import Restoration

_REGISTERING = threading.Lock()


class Boxes:
    """The `restore_type` by which Orbax finds our reader."""


@dataclasses.dataclass(kw_only=True, repr=False)
class BoxRestoreArgs(ocp.ArrayRestoreArgs):
    """Restores one array into its layout. `global_shape` is logical, `sharding` the buffer's.

    The shape must match whatever `strict` says.
    """

    restore_type: type = Boxes
    placement: Placement
    description: LeafInfo
    allowed: Allowed
    origin: Restoration  # which `attach` builds the tree with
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


def _as_leaf(buffer: LeafValue, placement: Placement) -> Tree:
    return PassThisToSxAttach.around(FlatArray(buffer, placement)) if placement.is_padded else buffer


class BoxReader(ocp.type_handlers.NumpyHandler):
    """Reads leaves whose restore arguments are `BoxRestoreArgs`. Nothing is ever saved through it."""

    def typestr(self) -> str:
        return "shardax.Boxes"

    async def deserialize(
        self, infos: Sequence[ocp.type_handlers.ParamInfo], args: Any = None
    ) -> Sequence[Tree]:
        placements = [arg.placement for arg in args]
        widest = max(placements, key=lambda placement: placement.ranks)
        with distributed.before_load(widest.mesh):
            folder = open_contents(infos[0].parent_dir)
            _check(folder, [info.name for info in infos], args)
        requests = [
            Request(folder.arrays[info.name], arg.placement, arg.dtype, arg.on_host)
            for info, arg in zip(infos, args, strict=True)
        ]
        return list(map(_as_leaf, read_buffers(requests), placements))


def _check(folder: Contents, names: Sequence[str], args: Sequence[BoxRestoreArgs]) -> None:
    """Raises if the stored arrays of these `names` disagree with what their `args` ask for."""
    owners = {}
    for path, parts in folder.names.items():
        for name in parts.values():
            owners[name] = folder.descriptions[path]
    pairs = {}
    for name, arg in zip(names, args, strict=True):
        if name in owners:  # any other repeats a tied parameter, which is checked at its first path
            pairs[_rebased(arg.description, owners[name])] = (owners[name], arg.allowed)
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
    is_nested = saved.path != wanted.path and (not wanted.path or saved.path.endswith(f".{wanted.path}"))
    if not is_nested:
        return wanted
    prefix = saved.path.removesuffix(wanted.path).removesuffix(".")
    return wanted.under(prefix)
