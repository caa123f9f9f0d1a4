"""A weight that stays in its shards until an operation needs its values."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from shardax.jaxpr.reader import Operation
from shardax.layouts.ambient_mesh import mesh_as_set, on_mesh_as_set
from shardax.layouts.flat_array import FlatArray, PlainOrFlat
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.placement import Splits, device_count, restricted_to, spec_of, splits_of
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
    def of(array: PlainOrFlat, dtype: DTypeLike | None = None, frozen: bool = False) -> "LazyWeight":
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
    def needs_transfer(self) -> bool:
        """Whether it has to come from other devices or from the host."""
        return bool(self.gather.axes) or is_on_host(self.shard)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        """The shape, dtype and typed sharding of a weight that has no steps yet and is outside any `shard_map`."""
        gather = self.gather
        shard_type = jax.typeof(self.shard)
        dtype = shard_type.dtype if gather.dtype is None else gather.dtype
        shape = shard_type.shape
        mesh = shard_type.sharding.mesh
        spec = shard_type.sharding.spec
        if gather.placement is not None:
            assert gather.placement.mesh is not None
            shape = gather.placement.shape
            mesh = mesh_as_set(gather.placement.mesh).abstract_mesh
            spec = spec_of(restricted_to(gather.placement.splits, mesh.explicit_axes))
        sharding = None if mesh.empty else NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=sharding, weak_type=shard_type.weak_type and not gather.dtype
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


Operand: TypeAlias = jax.Array | LazyWeight
"""A value in a program that is being replayed."""


def whole(value: Operand) -> jax.Array:
    """Returns the values of a lazy weight, and any other value as it is."""
    return value.whole() if isinstance(value, LazyWeight) else value


def shard_of(value: Operand) -> jax.Array:
    """Returns the array that has to be passed for a lazy weight or an array."""
    return value.shard if isinstance(value, LazyWeight) else value


def recomputed(value: Operand) -> Operand:
    """Returns a lazy weight as a `jax.checkpoint` sees it, and any other value as it is."""
    return dataclasses.replace(value, is_recomputed=True) if isinstance(value, LazyWeight) else value


def with_shards(values: Sequence[Operand], shards: Sequence[jax.Array]) -> list[Operand]:
    """Returns `values`, with each of `shards` in the place of what `shard_of` gave."""
    pairs = zip(values, shards, strict=True)
    return [value.with_shard(shard) if isinstance(value, LazyWeight) else shard for value, shard in pairs]


def _with_axis_of_tiles(array: FlatArray) -> tuple[jax.Array, Splits]:
    """Returns the buffer with its rows as `[tiles, rows of a tile]`, and the mesh axes that then cut it."""
    placement = array.placement
    assert placement.flat is not None and placement.mesh is not None
    rows = placement.keep
    shape = placement.shape
    splits = placement.splits
    count = device_count(placement.mesh, splits[rows])
    cuts = (*splits[: rows + 1], placement.flat.axes, *splits[rows + 1 :])
    buffer = on_mesh_as_set(array.buffer)
    mesh = jax.typeof(buffer).sharding.mesh
    sharding = None
    if mesh.explicit_axes:
        sharding = NamedSharding(mesh, spec_of(restricted_to(cuts, mesh.explicit_axes)))
    tiled_shape = (*shape[:rows], count, shape[rows] // count, *shape[rows + 1 :])
    return jax.lax.reshape(buffer, tiled_shape, out_sharding=sharding), cuts


def has_only_casts(weight: LazyWeight) -> bool:
    """Returns whether no step has rearranged the weight."""
    return all(step.name == "convert_element_type" for step in weight.steps)


def keeps_leading_axis(weight: LazyWeight, tiled: bool = False) -> bool:
    """Returns whether the buffer leads with the logical array's leading axis, or if `tiled` with the tiles of that."""
    placement = weight.gather.placement
    return placement is None or placement.keep > 0 or (tiled and 0 in placement.tiled_axes)


def can_enter_shard_map(weight: LazyWeight, manual: frozenset[str]) -> bool:
    """Returns whether a weight can stay lazy in a `shard_map` over the `manual` axes."""
    is_typed = bool(jax.typeof(weight.shard).sharding.mesh.explicit_axes) and bool(weight.steps)
    return manual.issuperset(weight.gather.axes) and not is_typed


def as_local(weight: LazyWeight, manual: frozenset[str]) -> LazyWeight:
    """Returns the weight as each device sees it in a `shard_map` over the `manual` axes."""
    return weight.with_shard(weight.shard, weight.gather.on_one_device(manual))
