"""What a plan says about one parameter."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardax.errors import GeometryError, MissingSourceError
from shardax.geometry.box import Box, Shape
from shardax.geometry.index_maps import IndexMap
from shardax.io.transfer.copies import Copy, piece_copies, unbacked
from shardax.io.transfer.loader import LoadRequest, part_views
from shardax.io.transfer.read_path import read_cost
from shardax.io.views.packed_view import PackedView
from shardax.io.views.recode import Recoded
from shardax.io.views.view import View
from shardax.layouts.features import Features
from shardax.layouts.kinds import Layout
from shardax.layouts.targets import Target
from shardax.layouts.trees import Leaf
from shardax.planning.rule_table import Indices, steps_of
from shardax.planning.rules import Rule
from shardax.quant.formats import WORD_BITS, Format
from shardax.quant.packed import PackedArray
from shardax.shown import Shown
from shardax.text import printable


@dataclass(frozen=True)
class Shard:
    """What one device reads and holds of a parameter. For a packed one, boxes and shape are its words'.

    Attributes:
        keys: The stored tensors that it reads from.
        files: Their files.
        boxes: The boxes that it holds.
        local_shape: The shape of its buffer.
        nbytes: The bytes that it holds, padding included.
        padding: The bytes of padding.
        stored_bytes: The bytes of the checkpoint that it needs.
    """

    keys: tuple[str, ...]
    files: tuple[str, ...]
    boxes: tuple[Box, ...]
    local_shape: Shape
    nbytes: int
    padding: int
    stored_bytes: int


@dataclass(frozen=True)
class StoredElement:
    """Where one element is stored. For a packed or quantized one, the first stored value that it depends on.

    Attributes:
        file: The file, or None for arrays in memory.
        key: The stored tensor.
        index: The element's index in it.
        byte_offset: The element's offset in the file, or None.
        steps: What happens to the value on its way.
    """

    file: str | None
    key: str
    index: Shape
    byte_offset: int | None
    steps: tuple[str, ...]


class Entry(Shown):
    """One parameter of a plan: `plan[path]`.

    Attributes:
        keys: The checkpoint entries that it is made from.
        kept: Whether it keeps its initial value instead.
    """

    __slots__ = ("features", "kept", "keys", "leaf", "rules", "target", "views")
    target: Target

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.views: tuple[View, ...] = ()  # the source, then any that must agree with it
        self.rules: tuple[tuple[Rule, Indices], ...] = ()
        self.keys: tuple[str, ...] = ()
        self.kept = False
        self.features: Features | None = None  # of a kernel that is loaded as a packed matrix

    @property
    def path(self) -> str:
        """The canonical path."""
        return self.leaf.path

    @property
    def aliases(self) -> tuple[str, ...]:
        """The other paths of a tied parameter."""
        return self.leaf.aliases

    @property
    def shape(self) -> Shape:
        """The logical shape once loaded."""
        return self.views[0].shape if self.views else self.leaf.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype once loaded."""
        return self.views[0].dtype if self.views else self.leaf.dtype

    @property
    def format(self) -> Format | None:
        """The quantization format once loaded, or None if it is dense."""
        holder = self.views[0] if self.views else self.leaf.value
        return holder.format if isinstance(holder, (View, PackedArray)) else None

    @property
    def layout(self) -> Layout | None:
        """The layout that it was given."""
        return self.target.layout

    @property
    def uncut(self) -> tuple[str, ...]:
        """The named axes that `Axes` replicated because the mesh does not divide them."""
        return self.target.uncut

    @property
    def lossy(self) -> bool:
        """Whether loading rounds, so that an export does not give back the stored bits."""
        return bool(self.views) and self.views[0].lossy

    @property
    def steps(self) -> tuple[str, ...]:
        """What its rule does to the stored tensors, such as `("T", "reshape(768, 12, 64)")`."""
        if not self.keys:
            return ()
        rule, indices = self.rules[0]
        return tuple(steps_of(rule, indices, self.keys) or ())

    @property
    def files(self) -> tuple[str, ...]:
        """The files that it is read from."""
        tensors = [tensor for view in self.views for tensor in view.tensors]
        return tuple(dict.fromkeys(tensor.file for tensor in tensors if tensor.file))

    def shard(self, rank: int) -> Shard:
        """Returns what the device at `mesh.devices.flat[rank]` reads and holds."""
        target = self.target
        if rank not in range(target.logical.ranks):
            raise GeometryError(
                f"{self.path} is on {target.logical.ranks} devices, so it has no rank {rank!r}."
            )
        copies = list(self.copies([rank]))
        tensors = dict.fromkeys(tensor for copy in copies for tensor in copy.holder.tensors)
        first = next(iter(target.placements.values()))
        nbytes = 0
        held = 0
        for part, placement in target.placements.items():
            nbytes += math.prod(placement.local_shape) * target.dtypes[part].itemsize
            held += sum(piece.box.size for piece in placement.pieces(rank)) * target.dtypes[part].itemsize
        return Shard(
            keys=tuple(tensor.key for tensor in tensors),
            files=tuple(dict.fromkeys(tensor.file for tensor in tensors if tensor.file)),
            boxes=tuple(piece.box for piece in first.pieces(rank)),
            local_shape=first.piece_shape,
            nbytes=nbytes,
            padding=nbytes - held,
            stored_bytes=read_cost(copies)[0],
        )

    def explain(self, index: int | Sequence[int]) -> StoredElement:
        """Returns the file, key and byte offset of the element at a logical `index`."""
        if not self.views:
            raise MissingSourceError(f"{self.path} keeps its initial value, so no file holds it.")
        at = self._checked_index(index)
        view = self.views[0]
        steps = []
        if isinstance(view, PackedView):
            if "order" in view.parts:
                steps.append("inputs in activation order")
            at[view.axis] = at[view.axis] * view.format.bits // WORD_BITS
            steps.append(f"packed as {view.format}")
            view = view.parts["words"]
        while True:  # each round follows the element through one recoding, such as a repacking
            element = Box(tuple(at), (1,) * len(at))
            view, found, applied = next(view.resolve(IndexMap.of_box(element, view.shape)))
            steps = [step.name for step in applied] + steps
            (element,) = found.bounds(view.shape)
            if not isinstance(view, Recoded):
                break
            at = list(view.recoding.box_of(view.cells_of(element)).offsets)
            view = view.recoding.base
        tensor = view.tensors[0]
        offset = None
        if tensor is view and tensor.byte_range is not None:
            offset = tensor.byte_range[0] + found.source * tensor.dtype.itemsize
        return StoredElement(tensor.file, tensor.key, element.offsets, offset, tuple(steps))

    def copies(self, ranks: Iterable[int]) -> Iterator[Copy]:
        """Yields the copies that would fill the distinct shards of `ranks`, without buffers behind them."""
        ranks = list(ranks)
        for view in self.views:
            for part, source in part_views(view).items():
                placement = self.target.placements[part]
                size = math.prod(placement.local_shape)
                holders = ranks if placement.mesh else [0]
                rank_by_shard = {placement.shard_id(rank): rank for rank in holders}
                for rank in rank_by_shard.values():
                    for piece in placement.pieces(rank):
                        yield from piece_copies(source, piece, unbacked(source), size)

    def _load_request(self) -> LoadRequest:
        """Returns what the loader needs to read the parameter into its layout."""
        return LoadRequest(self.path, self.views[0], self.target, self.views[1:])

    def _checked_index(self, index: int | Sequence[int]) -> list[int]:
        """Returns the coordinates of an element, with negative ones counted from the end."""
        coordinates = tuple(np.atleast_1d(index).tolist())
        pairs = list(zip(coordinates, self.shape, strict=False))
        if len(coordinates) != len(self.shape) or not all(i in range(-size, size) for i, size in pairs):
            raise GeometryError(
                f"{self.path} has the shape {self.shape}, so it has no element {coordinates}."
            )
        return [int(i) % size for i, size in pairs]

    def __repr__(self) -> str:
        dtype = np.dtype(self.dtype) if self.views else self.dtype
        notes = [f"{self.path}: {dtype}{list(self.shape)}"]
        if self.format:
            notes.append(str(self.format))
        if self.keys:
            more = f" and {len(self.keys) - 1} more" if len(self.keys) > 1 else ""
            notes.append(f"from {self.keys[0]!r}{more}")
        else:
            notes.append("kept")
        if self.layout is not None:
            notes.append(str(self.layout))
        if self.uncut:
            notes.append(f"replicated along {', '.join(self.uncut)}")
        if self.lossy:
            notes.append("lossy")
        return printable(f"Entry({', '.join(notes)})")
