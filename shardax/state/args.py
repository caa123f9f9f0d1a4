"""Saving and restoring in any layout through a stock `ocp.CheckpointManager`.

    manager.save(step, args=sx.args.Save(tree))
    tree = manager.restore(step, args=sx.args.Restore(like, mesh=mesh, layouts=layouts))

Use these in place of `StandardSave` and `PyTreeSave`, which store a flat buffer with its padding.
"""

import dataclasses
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from shardax.errors import CheckpointError
from shardax.io.formats.leaf_info import describe
from shardax.io.formats.orbax.contents import manifest_of
from shardax.io.formats.orbax.logical_writer import Logical, tree_handler
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh, parts_of
from shardax.layouts.trees import flatten
from shardax.state.restore import restore
from shardax.state.stored_tree import stored_tree

__all__ = ["Handler", "Restore", "Save"]


class Handler(ocp.AsyncCheckpointHandler):
    """The Orbax handler of `Save` and `Restore`. A manager makes one by itself.

    Put one in a manager's `handler_registry`, or in an `ocp.AsyncCheckpointer`, to choose the
    options, which are those of `ocp.PyTreeCheckpointHandler`.
    """

    def __init__(
        self, *, use_ocdbt: bool = True, use_zarr3: bool = False, use_compression: bool = True
    ) -> None:
        self._stock = tree_handler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3, use_compression=use_compression)
        # A step records this name, and by it a manager without shardax finds the stock handler. The
        # class keeps its own, as Orbax allows one class for each.
        self.typestr = self._stock.typestr  # type: ignore[method-assign]

    async def async_save(self, directory: epath.Path, args: "Save") -> Any:
        """Copies the arrays to the host, and returns the futures of the writes."""
        return await self._stock.async_save(directory, args=stock_args(args))

    def save(self, directory: epath.Path, args: "Save") -> None:
        """Writes the tree."""
        self._stock.save(directory, args=stock_args(args))

    def restore(self, directory: epath.Path, args: "Restore") -> Any:
        """Reads the tree."""
        if args.like is None:
            raise CheckpointError(
                f"Restoring {directory} needs a target: pass args=sx.args.Restore(like). To look at a "
                "checkpoint without one, use sx.open."
            )
        return restore(
            directory, **{field.name: getattr(args, field.name) for field in dataclasses.fields(args)}
        )

    def metadata(self, directory: epath.Path) -> Any:
        """The logical shape and dtype of each stored array, as stock Orbax gives them."""
        return self._stock.metadata(directory)

    def finalize(self, directory: epath.Path) -> None:
        """Merges what the processes wrote."""
        self._stock.finalize(directory)

    def close(self) -> None:
        """Frees the stock handler."""
        self._stock.close()


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """What to save, as for `sx.save`. Its buffers may be donated as soon as `manager.save` returns."""

    tree: Any
    trainable: Any = dataclasses.field(default=None, kw_only=True)


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """What to restore into, and in which layouts. The fields are the arguments of `sx.restore`."""

    like: Any = None
    _: dataclasses.KW_ONLY
    mesh: AnyMesh | None = None
    layouts: Layouts | None = None
    cast: bool = False
    trainable: Any = None
    change_trainability: bool = False
    partial: bool = False


def stock_args(args: Save) -> ocp.args.PyTreeSave:
    """The tree in its stored form, with its metadata."""
    leaves, _ = flatten(args.tree)
    parts = [{name: _storable(part) for name, part in parts_of(leaf.value).items()} for leaf in leaves]
    manifest = manifest_of(describe(leaves, args.trainable))
    return ocp.args.PyTreeSave(stored_tree(args.tree, leaves, parts, str), custom_metadata=manifest)


def _storable(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return Logical(value)
    return Logical(np.asarray(value)) if isinstance(value, complex) else value
