"""A weight that stays in its shards until an operation needs its values."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shardax.jaxpr.reader import Operation
from shardax.layouts.ambient_mesh import mesh_as_set, on_mesh_as_set
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.placement import spec_of, splits_of
from shardax.layouts.tree_moves import check_buffer, is_closed_over
from shardax.parallel.gathers import Gather, has_tiles_of_rows


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """The array that `gather` makes of `shard`, after each of `steps`.

    Attributes:
        steps: Casts and rearrangements that have been asked of it.
        gathered: For a weight with many uses, a list that holds its one gather once there has been a use.
        is_recomputed: Whether this is within a `jax.checkpoint`, whose backward pass gathers it again anyway.
    """

    shard: jax.Array
    gather: Gather = dataclasses.field(default_factory=Gather)
    steps: tuple[Operation, ...] = ()
    gathered: list[jax.Array] | None = None
    is_recomputed: bool = False

    @staticmethod
    def of(array: Any, dtype: Any = None, frozen: bool = False) -> "LazyWeight":
        """Returns a plain or flat array as a lazy weight, which is cast to `dtype` if it holds floats."""
        casts = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating) and array.dtype != dtype
        gather = Gather(dtype=dtype if casts else None, frozen=frozen)
        if not isinstance(array, FlatArray):
            tiles = splits_of(jax.typeof(array).sharding.spec, array.ndim)
            return LazyWeight(array, dataclasses.replace(gather, splits=((),) * array.ndim, tiles=tiles))
        check_buffer(array)
        placement = array.placement.in_memory(host=False)
        if is_closed_over(array):
            whole = placement if placement.is_padded else None
            return LazyWeight(array.buffer, dataclasses.replace(gather, placement=whole, local=True))
        assert placement.flat is not None
        buffer = array.buffer
        cuts = placement.buffer_splits
        flat_axes = placement.flat.axes
        if has_tiles_of_rows(placement):
            buffer, cuts = _with_axis_of_tiles(array)
        splits = tuple(axes if axes == flat_axes else () for axes in cuts)
        tiles = tuple(() if axes == flat_axes else axes for axes in cuts)
        return LazyWeight(
            buffer, dataclasses.replace(gather, splits=splits, tiles=tiles, placement=placement)
        )

    @property
    def travels(self) -> bool:
        """Whether it has to come from other devices or from the host."""
        return bool(self.gather.axes) or is_on_host(self.shard)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        """The shape, dtype and typed sharding of a weight that has no steps yet and is outside any `shard_map`."""
        gather = self.gather
        found = jax.typeof(self.shard)
        dtype = found.dtype if gather.dtype is None else gather.dtype
        shape = found.shape
        mesh = found.sharding.mesh
        spec = found.sharding.spec
        if gather.placement is not None:
            assert gather.placement.mesh is not None
            shape = gather.placement.shape
            mesh = mesh_as_set(gather.placement.mesh).abstract_mesh
            typed = (
                tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in gather.placement.splits
            )
            spec = spec_of(tuple(typed))
        sharding = None if mesh.empty else NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=sharding, weak_type=found.weak_type and not gather.dtype
        )

    def whole(self) -> jax.Array:
        """Returns its values."""
        if self.gathered is None:
            return self.finished(self.gather(self.shard))
        if not self.gathered:
            self.gathered.append(self.gather(self.shard))
        return self.finished(self.gathered[0])

    def finished(self, gathered: jax.Array) -> jax.Array:
        """Returns its values, from what `gather` made."""
        for step in self.steps:
            (gathered,) = step([gathered])
        return gathered

    def with_shard(self, shard: jax.Array, gather: Gather | None = None) -> "LazyWeight":
        """Returns the same weight from another shard, such as this one's as a loop or a region sees it."""
        return LazyWeight(shard, gather or self.gather, self.steps, is_recomputed=self.is_recomputed)

    def on_mesh_as_set(self) -> "LazyWeight":
        """Returns it with the type that it needs while the Auto form of its mesh is set."""
        return self.with_shard(on_mesh_as_set(self.shard))


def whole(value: Any) -> Any:
    """Returns the values of a lazy weight, and any other value as it is."""
    return value.whole() if isinstance(value, LazyWeight) else value


def shard_of(value: Any) -> Any:
    """Returns the array that has to be passed for a lazy weight or an array."""
    return value.shard if isinstance(value, LazyWeight) else value


def recomputed(value: Any) -> Any:
    """Returns a lazy weight as a `jax.checkpoint` sees it, and any other value as it is."""
    return dataclasses.replace(value, is_recomputed=True) if isinstance(value, LazyWeight) else value


def with_shards(values: list[Any], shards: list[Any]) -> list[Any]:
    """Returns `values`, with each of `shards` in the place of what `shard_of` gave."""
    pairs = zip(values, shards, strict=True)
    return [value.with_shard(shard) if isinstance(value, LazyWeight) else shard for value, shard in pairs]


def _with_axis_of_tiles(array: FlatArray) -> tuple[jax.Array, tuple[tuple[str, ...], ...]]:
    """Returns the buffer with its rows as `[tiles, rows of a tile]`, and the mesh axes that then cut it."""
    placement = array.placement
    assert placement.flat is not None and placement.mesh is not None
    rows = placement.keep
    shape = placement.shape
    splits = placement.splits
    count = math.prod(placement.mesh_shape[axis] for axis in splits[rows])
    cuts = (*splits[: rows + 1], placement.flat.axes, *splits[rows + 1 :])
    buffer = on_mesh_as_set(array.buffer)
    mesh = jax.typeof(buffer).sharding.mesh
    typed: PartitionSpec = spec_of(
        tuple(tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in cuts)
    )
    return jax.lax.reshape(
        buffer,
        (*shape[:rows], count, shape[rows] // count, *shape[rows + 1 :]),
        out_sharding=NamedSharding(mesh, typed) if mesh.explicit_axes else None,
    ), cuts
