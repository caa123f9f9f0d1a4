"""Saving and restoring in any layout through a stock `ocp.CheckpointManager`.

    manager.save(step, args=sx.args.Save(tree))
    tree = manager.restore(step, args=sx.args.Restore(like, mesh=mesh, layouts=layouts))

Use these in place of `StandardSave` and `PyTreeSave`, which store a flat buffer with its padding.
"""

import dataclasses
import functools
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from shardax import distributed
from shardax.errors import CheckpointError
from shardax.io.files.publisher import failures_reported
from shardax.io.formats.orbax.logical_writer import tree_handler
from shardax.io.transfer.progress import Progress
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh
from shardax.state.restore import restore
from shardax.state.save import check_name, finalize, stock_args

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
        with distributed.together():
            check_name(str(directory))
            stored = stock_args(args.tree, args.trainable)
        verdict = distributed.Verdict()
        return [_Commit(await self._stock.async_save(directory, args=stored), verdict, str(directory))]

    def save(self, directory: epath.Path, args: "Save") -> None:
        """Writes the tree."""
        with distributed.together(), failures_reported(str(directory)):
            check_name(str(directory))
            self._stock.save(directory, args=stock_args(args.tree, args.trainable, in_background=False))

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
        """Merges what the processes wrote, and checks that it is whole."""
        finalize(self._stock, directory)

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
    progress: Progress = None
    budget: int | None = None


class _Commit:
    """The future of a save in the background, which fails in every process if it does in one."""

    def __init__(self, futures: Any, verdict: distributed.Verdict, where: str) -> None:
        self._futures, self._where, self._verdict = futures, where, verdict

    def result(self, timeout: float | None = None) -> None:
        if self._failure is not None:
            raise self._failure

    @functools.cached_property
    def _failure(self) -> Exception | None:
        failure = None
        try:
            with failures_reported(self._where):
                for future in self._futures:
                    future.result()
        except Exception as error:
            failure = error
        if self._verdict.failed_anywhere(failure is not None) and failure is None:
            return CheckpointError(
                f"Another process failed to write its part of {self._where}; see its error."
            )
        return failure
