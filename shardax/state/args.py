"""Saving and restoring in any layout through Orbax's own calls: a `CheckpointManager`, or its v1 API.

manager.save(step, args=sx.args.Save(tree))
tree = manager.restore(step, args=sx.args.Restore(like, mesh=mesh, layouts=layouts))

v1.save(path, sx.args.Save(tree))
tree = v1.load(path, sx.args.Restore(like, mesh=mesh, layouts=layouts))
"""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Sequence
from typing import NoReturn

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from orbax.checkpoint.experimental import v1

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import CheckpointError
from shardax.io.files.publisher import failures_reported
from shardax.io.formats.orbax.logical_writer import tree_handler
from shardax.io.transfer.progress import Progress
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh
from shardax.state.restore import restore
from shardax.state.save import check_name, finalize, stock_args

__all__ = ["Handler", "Restore", "Save"]

_UNREGISTERED = "run `from shardax import args` before you make the Checkpointer or the Context"


class Handler(ocp.AsyncCheckpointHandler):
    """The Orbax handler of `Save` and `Restore`. A manager creates one by itself.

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

    async def async_save(self, directory: epath.Path, args: "Save") -> list["_Commit"]:
        """Copies the arrays to the host, and returns the futures of the writes."""
        with distributed.together():
            check_name(str(directory))
            stored = stock_args(args.tree, args.trainable)
        verdict = distributed.Verdict()
        writes = await self._stock.async_save(directory, args=stored)
        return [_Commit(writes or [], verdict, str(directory))]

    def save(self, directory: epath.Path, args: "Save") -> None:
        """Writes the tree."""
        with distributed.together(), failures_reported(str(directory)):
            check_name(str(directory))
            self._stock.save(directory, args=stock_args(args.tree, args.trainable, in_background=False))

    def restore(self, directory: epath.Path, args: "Restore") -> Tree:
        """Reads the tree."""
        if args.like is None:
            raise CheckpointError(
                f"Restoring {directory} needs a target: pass args=sx.args.Restore(like). To look at a "
                "checkpoint without one, use sx.open."
            )
        options = {field.name: getattr(args, field.name) for field in dataclasses.fields(args)}
        return restore(directory, **options)

    def metadata(self, directory: epath.Path) -> Tree:
        """Returns the logical shape and dtype of each stored array, as stock Orbax gives them."""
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

    tree: Tree
    trainable: nnx.filterlib.Filter = dataclasses.field(default=None, kw_only=True)

    async def save(self, directory: v1.path.PathAwaitingCreation) -> Awaitable[None]:
        """Saves the tree for Orbax's v1 API, whether or not shardax's handler is registered there."""
        return await V1Handler().save(directory, self)

    async def load(self, directory: epath.Path) -> Awaitable[None]:
        """Raises, as loading takes a `Restore`."""
        raise CheckpointError(f"To load {directory}, pass sx.args.Restore(like), and not a Save.")


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """What to restore into, and in which layouts. The fields are the arguments of `sx.restore`."""

    like: Tree = None
    _: dataclasses.KW_ONLY
    mesh: AnyMesh | None = None
    layouts: Layouts | None = None
    cast: bool = False
    trainable: nnx.filterlib.Filter = None
    change_trainability: bool = False
    partial: bool = False
    progress: Progress = None
    budget: int | None = None

    async def save(self, directory: v1.path.PathAwaitingCreation) -> Awaitable[None]:
        """Raises, as saving takes a `Save`."""
        raise CheckpointError(f"To save to {directory.path}, pass sx.args.Save(tree), and not a Restore.")

    async def load(self, directory: epath.Path) -> Awaitable[None]:
        """Raises. Orbax's v1 API calls this only if shardax's handler is not registered there."""
        raise CheckpointError(f"{directory} cannot be loaded: {_UNREGISTERED}.")


def _no_plain_tree(save: Save, children: object) -> NoReturn:
    raise CheckpointError("sx.args.Save is no plain tree. Pass it to Orbax as a whole item.")


# v1's `save` and `load` accept only trees whose leaves are arrays or numbers, so both classes are registered as such
# trees. v1 gives a tree to its stock handler unless it has the `save` and `load` methods above. If the stock handler
# gets one anyway, it fails: a `Save` cannot be mapped over, and no checkpoint has the one leaf of a `Restore`.
jax.tree_util.register_pytree_node(Save, lambda save: ((), save), _no_plain_tree)
jax.tree_util.register_pytree_with_keys(
    Restore,
    lambda restore: ([(jax.tree_util.DictKey(_UNREGISTERED), 0)], restore),
    lambda restore, _: restore,
)


class V1Handler:
    """The handler of `Save` and `Restore` in Orbax's v1 API, with which it is registered.

    A `Restore` also loads what the stock handler saved, so this one is asked about those items too. It passes any
    other target on to that handler.
    """

    def __init__(self) -> None:
        self._stock = v1.handlers.PyTreeHandler()

    async def save(self, directory: v1.path.PathAwaitingCreation, checkpointable: Save) -> Awaitable[None]:
        """Copies the arrays to the host, and returns the rest of the work."""
        handler = Handler()
        (commit,) = await handler.async_save(directory.path, checkpointable)
        finalized = distributed.Verdict()

        async def finish() -> None:
            path = await directory.await_creation()
            with contextlib.closing(handler):
                await asyncio.to_thread(commit.result)
                await asyncio.to_thread(_finalize_for_all, handler, path, finalized)

        return finish()

    async def load(self, directory: epath.Path, abstract_checkpointable: Tree = None) -> Awaitable[Tree]:
        """Reads the tree at once: the processes compare their files, which they cannot do beside a training step."""
        if not isinstance(abstract_checkpointable, Restore):
            return await self._stock.load(directory, abstract_checkpointable)
        with contextlib.closing(Handler()) as handler:
            tree = handler.restore(directory, abstract_checkpointable)
        return asyncio.sleep(0, tree)

    async def metadata(self, directory: epath.Path) -> Tree:
        """Returns the logical shape and dtype of each stored array."""
        return await self._stock.metadata(directory)

    def is_handleable(self, checkpointable: object) -> bool:
        return isinstance(checkpointable, Save)

    def is_abstract_handleable(self, abstract_checkpointable: Tree) -> bool:
        if isinstance(abstract_checkpointable, Restore):
            return True
        return self._stock.is_abstract_handleable(abstract_checkpointable)


_STOCK_HANDLERS = (v1.handlers.PyTreeHandler, ocp.PyTreeCheckpointHandler, ocp.StandardCheckpointHandler)
_STATEFUL = (
    handler
    for handler, _ in v1.handlers.global_registry().get_all_entries()
    if "Stateful" in handler.__name__
)
v1.handlers.register_handler(
    V1Handler,
    secondary_typestrs=[
        f"{handler.__module__}.{handler.__qualname__}" for handler in (*_STOCK_HANDLERS, *_STATEFUL)
    ],
)


def _finalize_for_all(handler: Handler, path: epath.Path, verdict: distributed.Verdict) -> None:
    """Merges in the first process what all have written, and raises in every process if that fails."""
    has_failed = True
    try:
        if jax.process_index() == 0:
            handler.finalize(path)
        has_failed = False
    finally:
        has_failed = verdict.failed_anywhere(has_failed)
    if has_failed:
        raise CheckpointError(f"The first process failed to finish {path}; see its error.")


class _Commit:
    """The future of a save in the background, which fails in every process if it does in one."""

    def __init__(
        self, futures: Sequence[ocp.future.Future], verdict: distributed.Verdict, where: str
    ) -> None:
        self._futures = futures
        self._where = where
        self._verdict = verdict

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
