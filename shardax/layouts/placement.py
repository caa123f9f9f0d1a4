"""A layout applied to one shape on one mesh: which boxes each rank holds, and where in its buffer.

A rank is a device's position in `mesh.devices.flat`. All of this is arithmetic on the mesh's axis
sizes, so it works on an `AbstractMesh` too.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import (
    AbstractMesh,
    Mesh,
    NamedSharding,
    PartitionSpec,
    Sharding,
    make_single_device_sharding,
)

from shardax.errors import LayoutError
from shardax.geometry.box import Box, Shape, row_major_strides, unravel
from shardax.geometry.intervals import boxes, even_interval, proportional_cuts
from shardax.layouts.host_memory import HOST
from shardax.layouts.kinds import Flat, Ragged

LocalBuffer = TypeVar("LocalBuffer", np.ndarray, jax.Array)

Splits = tuple[tuple[str, ...], ...]
"""For each axis of an array, the mesh axes that split it."""


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of the logical array, held at `start:stop` of each of a local buffer's `rows`."""

    box: Box
    start: int
    stop: int
    rows: int = 1  # more than one when a flat layout keeps leading axes

    def view(self, buffer: LocalBuffer) -> LocalBuffer:
        """Returns the box's values in a device's own buffer. Of a contiguous NumPy buffer this is a view."""
        if buffer.shape == self.box.sizes:
            return buffer
        return buffer.reshape(self.rows, -1)[:, self.start : self.stop].reshape(self.box.sizes)

    def window(self, buffer: LocalBuffer, box: Box) -> LocalBuffer:
        """Returns the values of `box`, which is a part of the piece, as `view` does."""
        index: tuple[slice | EllipsisType, ...] = (*box.relative_to(self.box).slices, ...)
        return self.view(buffer)[index]


@dataclass(frozen=True, repr=False)
class Placement:
    """Where the elements of an array of logical `shape` are.

    `sharding` cuts the array into equal tiles; None leaves it whole on the default device. With
    `flat`, each tile is then flattened after its kept axes and cut into `world` intervals. The global
    buffer is then `[*kept axes, *tiles along each other split axis, world * shard_length]`, unless the
    intervals are equal runs of whole rows: that buffer is the logical array, split along those rows.
    """

    shape: Shape
    sharding: Sharding | None = None
    flat: Flat | Ragged | None = None

    def __repr__(self) -> str:
        layout = self.flat or getattr(self.sharding, "spec", None) or "whole"
        return f"Placement({self.shape}, {layout}, mesh={self.mesh_shape})"

    def __deepcopy__(self, memo: object) -> "Placement":
        return self  # it is immutable, and its devices cannot be copied

    @property
    def mesh(self) -> Mesh | AbstractMesh | None:
        return self.sharding.mesh if isinstance(self.sharding, NamedSharding) else None

    @cached_property
    def mesh_shape(self) -> dict[str, int]:
        return {} if self.mesh is None else dict(self.mesh.shape)

    @property
    def ranks(self) -> int:
        """The number of devices."""
        return math.prod(self.mesh_shape.values())

    @cached_property
    def devices(self) -> tuple[Any, ...]:
        """The device of each rank. The default device appears as None."""
        if isinstance(self.mesh, AbstractMesh):
            raise LayoutError(
                f"The mesh {self.mesh_shape} is abstract: it can be planned for, but it has no devices. "
                "Pass a jax.sharding.Mesh as `mesh=`."
            )
        if self.mesh is not None:
            return tuple(self.mesh.devices.flat)
        return (None,) if self.sharding is None else tuple(self.sharding.device_set)

    @cached_property
    def is_on_host(self) -> bool:
        return self.sharding is not None and self.sharding.memory_kind == HOST

    def in_memory(self, host: bool) -> "Placement":
        """Returns the same boxes in host memory, or else in the devices' own."""
        return self if host == self.is_on_host else self._in_other_memory

    @cached_property
    def _in_other_memory(self) -> "Placement":
        kind = None if self.is_on_host else HOST
        if isinstance(self.sharding, NamedSharding):
            sharding: Sharding = NamedSharding(self.sharding.mesh, self.sharding.spec, memory_kind=kind)
        else:
            sharding = make_single_device_sharding(
                self.devices[0] or jax.local_devices()[0], memory_kind=kind
            )
        return dataclasses.replace(self, sharding=sharding)

    def local_ranks(self) -> list[int]:
        """Returns the ranks whose devices belong to this process."""
        process = jax.process_index()
        return [rank for rank, d in enumerate(self.devices) if d is None or d.process_index == process]

    @cached_property
    def splits(self) -> Splits:
        """The mesh axes that cut each logical axis into tiles."""
        spec = self.sharding.spec if isinstance(self.sharding, NamedSharding) else PartitionSpec()
        return splits_of(spec, len(self.shape))

    @cached_property
    def tile_shape(self) -> Shape:
        return tuple(size // self._count(axes) for size, axes in zip(self.shape, self.splits, strict=True))

    @property
    def flat_axes(self) -> tuple[str, ...]:
        """The mesh axes that a flat layout shards over."""
        return self.flat.axes if self.flat else ()

    @property
    def world(self) -> int:
        """Into how many intervals a flat layout cuts each tile."""
        return self._count(self.flat_axes)

    @property
    def keep(self) -> int:
        """The number of leading axes that a flat layout leaves as they are."""
        return self.flat.keep if self.flat else 0

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The `world + 1` ends of the intervals, in elements of a tile's flattened axes."""
        flattened = self.tile_shape[self.keep :]
        size = math.prod(flattened)
        if isinstance(self.flat, Ragged):
            block = max(math.prod(flattened[1:]), 1) if self.flat.block == "row" else self.flat.block
            return proportional_cuts(size, self.flat.units, block)
        return (0, *(even_interval(size, self.world, rank)[1] for rank in range(self.world)))

    @cached_property
    def interval_lengths(self) -> tuple[int, ...]:
        """The number of elements in each interval."""
        return tuple(stop - start for start, stop in itertools.pairwise(self.cuts))

    @cached_property
    def shard_length(self) -> int:
        """The length of each device's flat buffer, padding included."""
        return max(self.interval_lengths)

    @cached_property
    def is_padded(self) -> bool:
        """Whether the buffer is not the logical array, as its intervals are no equal runs of whole rows."""
        if self.flat is None:
            return False
        rows = self.tile_shape[self.keep] if self.keep < len(self.shape) else 1
        return rows % self.world != 0 or self.shard_length * self.world != self.cuts[-1]

    @cached_property
    def tiled_axes(self) -> tuple[int, ...]:
        """The flattened logical axes that are cut into tiles. Each has an axis in the buffer."""
        return tuple(axis for axis in range(self.keep, len(self.shape)) if self.splits[axis])

    @cached_property
    def buffer_shape(self) -> Shape:
        """The shape of the `jax.Array` that holds the elements."""
        if not self.is_padded:
            return self.shape
        tiles = (self._count(self.splits[axis]) for axis in self.tiled_axes)
        return (*self.shape[: self.keep], *tiles, self.world * self.shard_length)

    @cached_property
    def buffer_splits(self) -> Splits:
        """The mesh axes that cut each axis of the buffer."""
        if self.flat is None:
            return self.splits
        if self.is_padded:
            tiles = (self.splits[axis] for axis in self.tiled_axes)
            return (*self.splits[: self.keep], *tiles, self.flat.axes)
        return tuple(
            axes + self.flat.axes if axis == self.keep else axes for axis, axes in enumerate(self.splits)
        )

    @cached_property
    def buffer_sharding(self) -> Sharding | None:
        """The sharding of the `jax.Array` that holds the elements."""
        if self.flat is None:
            return self.sharding
        assert isinstance(self.sharding, NamedSharding)
        return self.sharding.update(spec=spec_of(self.buffer_splits))

    @cached_property
    def local_shape(self) -> Shape:
        """The shape of each device's part of the buffer."""
        cuts = zip(self.buffer_shape, self.buffer_splits, strict=True)
        return tuple(size // self._count(axes) for size, axes in cuts)

    @property
    def piece_shape(self) -> Shape:
        """The shape of each device's part with a flat interval as one axis, whether or not it is whole rows."""
        if self.flat is None:
            return self.tile_shape
        return (*self.tile_shape[: self.keep], *(1 for _ in self.tiled_axes), self.shard_length)

    def shard_id(self, rank: int) -> tuple[int, ...]:
        """Returns the tile's index on each axis, then the interval's. It is equal for replicas."""
        if rank not in self._shard_ids:
            self._shard_ids[rank] = self._find_shard_id(rank)
        return self._shard_ids[rank]

    @cached_property
    def _shard_ids(self) -> dict[int, tuple[int, ...]]:
        return {}

    def _find_shard_id(self, rank: int) -> tuple[int, ...]:
        sizes = self.mesh_shape
        position = dict(zip(sizes, unravel(rank, row_major_strides(tuple(sizes.values()))), strict=True))

        def along(axes: tuple[str, ...]) -> int:
            index = 0
            for axis in axes:
                index = index * sizes[axis] + position[axis]
            return index

        return (*map(along, self.splits), along(self.flat_axes))

    @cached_property
    def replicas(self) -> dict[tuple[int, ...], list[int]]:
        """The ranks that hold each distinct shard."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.ranks):
            groups.setdefault(self.shard_id(rank), []).append(rank)
        return groups

    def pieces(self, rank: int) -> tuple[Piece, ...]:
        """Returns the boxes that `rank` holds, in the order of its buffer. An empty shard has none."""
        *tile_index, interval = self.shard_id(rank)
        origin = tuple(index * size for index, size in zip(tile_index, self.tile_shape, strict=True))
        tile = Box(origin, self.tile_shape)
        if tile.size == 0:
            return ()
        if self.flat is None:
            return (Piece(tile, 0, tile.size),)
        kept = tile.sizes[: self.keep]
        flattened = tile.sizes[self.keep :]
        pieces = []
        for box in boxes(flattened or (1,), self.cuts[interval], self.cuts[interval + 1]):
            inner = (0,) * self.keep + box.offsets[: len(flattened)]
            offsets = tuple(a + b for a, b in zip(origin, inner, strict=True))
            sizes = kept + box.sizes[: len(flattened)]
            pieces.append(Piece(Box(offsets, sizes), box.start, box.stop, math.prod(kept)))
        return tuple(pieces)

    def held(self) -> np.ndarray:
        """Returns how many logical elements each rank holds; the rest of its buffer is padding."""
        lengths = np.array(self.interval_lengths, np.int64) * math.prod(self.tile_shape[: self.keep])
        intervals = [self.shard_id(rank)[-1] for rank in range(self.ranks)] if self.flat else [0] * self.ranks
        return lengths[intervals]

    def with_leading(self, leading: Shape) -> "Placement":
        """Returns the flat placement once a scan or vmap has removed or added kept axes."""
        if leading == self.shape[: self.keep]:
            return self
        assert self.flat is not None and isinstance(self.sharding, NamedSharding)
        added = len(leading) - self.keep
        splits = ((),) * added + self.splits if added >= 0 else self.splits[-added:]
        flat = dataclasses.replace(self.flat, keep=len(leading), within=spec_or_none(splits))
        return Placement(leading + self.shape[self.keep :], self.sharding.update(spec=spec_of(splits)), flat)

    def _count(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)


def splits_of(spec: PartitionSpec, ndim: int) -> Splits:
    """Returns a spec as one tuple of mesh axes for each of `ndim` array axes."""
    splits: list[tuple[str, ...]] = []
    for entry in getattr(spec, "partitions", spec):
        if entry is None:
            splits.append(())
        elif isinstance(entry, tuple):
            splits.append(entry)
        else:
            splits.append((entry,))
    return tuple(splits) + ((),) * (ndim - len(splits))


def spec_of(splits: Splits) -> PartitionSpec:
    """Returns the spec of `splits`. It has no trailing Nones, as `jit` writes none in the specs of its results."""
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in splits]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def spec_or_none(splits: Splits) -> PartitionSpec | None:
    """Returns the spec of `splits`, or None if they split nothing."""
    return spec_of(splits) if any(splits) else None


def mesh_axes_in(splits: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Returns all mesh axes that `splits` name, in order."""
    return tuple(itertools.chain.from_iterable(splits))


def restricted_to(splits: Splits, mesh_axes: Collection[Hashable]) -> Splits:
    """Returns `splits` without the mesh axes that are not among `mesh_axes`."""
    return tuple(tuple(axis for axis in axes if axis in mesh_axes) for axes in splits)


def device_count(mesh: Mesh | AbstractMesh, axes: Iterable[str]) -> int:
    """Returns the number of devices along `axes`."""
    return math.prod(mesh.shape[axis] for axis in axes)
