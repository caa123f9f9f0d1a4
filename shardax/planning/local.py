"""Loading one rank's own pieces."""

import dataclasses
from collections.abc import Sequence

import jax

from shardax.aliases import Tree
from shardax.errors import (
    DtypeMismatchError,
    FormatError,
    GeometryError,
    LayoutError,
    MissingSourceError,
    ShapeMismatchError,
    ShardaxError,
    UnusedSourceError,
    raise_all,
)
from shardax.io.transfer import loader
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.flat_array import buffer_of
from shardax.layouts.targets import WHOLE, Target, target_of
from shardax.layouts.trees import Leaf, Rebuild, flatten
from shardax.nn.stock_layers import bind_packed
from shardax.planning.entries import Entry
from shardax.text import suggestion


class LocalPlan:
    """One rank's part of a plan: `plan.local(rank)`. It needs no mesh of real devices."""

    def __init__(
        self, entries: Sequence[Entry], rebuild: Rebuild, rank: int, like: Tree, overlay: Checkpoint | None
    ) -> None:
        ranks = max((entry.target.logical.ranks for entry in entries), default=1)
        if rank not in range(ranks):
            raise GeometryError(f"The plan is for {ranks} devices, so it has no rank {rank!r}.")
        self.rank = rank
        problems: list[ShardaxError] = []
        by_path = {entry.path: entry for entry in entries}
        if like is None:
            slots = [entry.leaf for entry in entries]
            self._rebuild = rebuild
        else:
            slots, self._rebuild = flatten(like)
        for path in by_path.keys() - {slot.path for slot in slots}:
            problems.append(UnusedSourceError(f"The plan loads {path}, but `like` has no slot for it."))
        for key in set(overlay or ()) - by_path.keys():
            nearest = suggestion(key, by_path, "paths")
            problems.append(UnusedSourceError(f"The overlay's {key!r} is no parameter's path.{nearest}"))
        self._jobs: list[loader.LoadRequest] = []
        for slot in slots:
            try:
                if slot.path not in by_path:
                    nearest = suggestion(slot.path, by_path, "paths")
                    raise MissingSourceError(f"The plan has no parameter for the slot {slot.path}.{nearest}")
                job = self._job(by_path[slot.path], None if like is None else slot, overlay)
                self._jobs.append(job)
            except ShardaxError as error:
                problems.append(error)
        raise_all(problems)

    def load(
        self, progress: Progress = None, *, budget: int | None = None, threads: int | None = None
    ) -> Tree:
        """Returns the tree of the rank's buffers, on the default device. The arguments are those of `Plan.load`."""
        loaded = loader.load(self._jobs, rank=self.rank, progress=progress, budget=budget, threads=threads)
        values = [
            _piece(job.target, jax.device_put(parts)) for job, parts in zip(self._jobs, loaded, strict=True)
        ]
        return bind_packed(self._rebuild(values))

    def _job(self, entry: Entry, slot: Leaf | None, overlay: Checkpoint | None) -> loader.LoadRequest:
        """Returns the request that loads the rank's piece of `entry`, once that is known to fit its `slot`."""
        target = entry.target
        if target.composite is not None and target.logical.flat is not None:
            raise LayoutError(
                f"A flat piece of the packed {entry.path} is no weight. Split it by a spec or Axes."
            )
        shapes = {
            part: jax.ShapeDtypeStruct(placement.piece_shape, target.dtypes[part])
            for part, placement in target.placements.items()
        }
        piece = _piece(target, shapes)
        if target.composite is not None:
            try:
                piece.check()
            except FormatError:
                raise LayoutError(
                    f"{entry.layout} cuts {entry.path} inside a group. Cut it elsewhere."
                ) from None
        if slot is not None:
            self._check(entry, piece, buffer_of(slot.value), "its slot in `like`")
        if overlay is not None and entry.path in overlay:
            view = overlay[entry.path]
            if view.format:
                view = view.astype(piece.dtype)
            self._check(entry, piece, view, "the overlay's piece")
            if view.format != entry.format:
                raise FormatError(
                    f"{entry.path} is {entry.format}, but the overlay's piece is {view.format}."
                )
            whole = dataclasses.replace(entry.leaf, value=loader.abstract_of(view))
            return loader.LoadRequest(entry.path, view, target_of(whole, None, None))
        if not entry.views:
            raise MissingSourceError(
                f"{entry.path} has no stored source. Give the rank's piece in `overlay`."
            )
        return entry._load_request()

    def _check(self, entry: Entry, piece: Tree, found: Tree, what: str) -> None:
        if tuple(found.shape) != piece.shape:
            layout = "with no layout" if entry.layout is None else f"under {entry.layout}"
            raise ShapeMismatchError(
                f"Rank {self.rank} holds {piece.shape} of {entry.path} {entry.shape} {layout}, but {what} is "
                f"{tuple(found.shape)}. Give it the local shape, or change the layout."
            )
        if found.dtype != piece.dtype:
            raise DtypeMismatchError(f"{entry.path} loads as {piece.dtype}, but {what} is {found.dtype}.")


def _piece(target: Target, parts: dict[str, Tree]) -> Tree:
    """Returns one rank's piece from its real or abstract `parts`."""
    if target.logical.flat is not None and not isinstance(parts[WHOLE], jax.ShapeDtypeStruct):
        return parts[WHOLE].reshape(target.logical.piece_shape)
    return parts[WHOLE] if target.composite is None else target.composite.with_parts(parts, None)
