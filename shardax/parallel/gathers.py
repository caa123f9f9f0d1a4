"""One device's shard of a weight, and its way to the whole weight."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray, buffer_of, cut, join
from shardax.layouts.host_memory import on_device
from shardax.layouts.placement import Placement, Splits, spec_of, splits_of
from shardax.layouts.tree_moves import constrain


@dataclass(frozen=True)
class Gather:
    """How a shard becomes a logical array. By default it is one already.

    Attributes:
        splits: For each axis of the buffer, the mesh axes that it is gathered over.
        tiles: For each axis of the buffer, the other mesh axes that cut it. Those cuts stay.
        placement: The flat placement, if the buffer is flat.
        dtype: What the shard is cast to before it is sent, if anything.
        frozen: Whether the step that gathers it takes no gradient for it.
        local: Whether it is one device's shard in a `shard_map` over `splits`, or else the whole buffer.
    """

    splits: Splits = ()
    tiles: Splits = ()
    placement: Placement | None = None
    dtype: Any = None
    frozen: bool = False
    local: bool = True

    @staticmethod
    def of(array: Any, manual: Sequence[str], dtype: Any = None, **options: bool) -> "Gather":
        """The gather of a plain or flat array over the `manual` axes."""
        cuts = buffer_splits(array)
        splits = tuple(tuple(axis for axis in axes if axis in manual) for axes in cuts)
        tiles = tuple(() if own else axes for axes, own in zip(cuts, splits, strict=True))
        casts = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating) and array.dtype != dtype
        placement = array.placement if isinstance(array, FlatArray) else None
        return Gather(splits, tiles, placement, dtype if casts else None, **options)

    @property
    def spec(self) -> PartitionSpec:
        return spec_of(self.splits)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for axes in self.splits for axis in axes)

    def __call__(self, shard: jax.Array) -> jax.Array:
        return gather_together([shard], [self])[0]

    def of_one_layer(self) -> "Gather":
        """The gather of one slice along the leading axis."""
        stacked = self.placement
        placement = stacked and stacked.with_leading(stacked.shape[1 : stacked.keep])
        return dataclasses.replace(self, splits=self.splits[1:], tiles=self.tiles[1:], placement=placement)

    def narrowed(self, array: jax.Array) -> jax.Array:
        return array if self.dtype is None else array.astype(self.dtype)


def gather_groups(shards: Sequence[Any], gathers: Sequence[Gather]) -> list[list[int]]:
    """The positions of the shards that can travel in one collective: those of one dtype and mesh axes."""
    groups: dict[Any, list[int]] = {}
    for position, (shard, how) in enumerate(zip(shards, gathers, strict=True)):
        mesh = None if how.local or how.placement is None else how.placement.mesh
        dtype = shard.dtype if how.dtype is None else jnp.dtype(how.dtype)
        key = (dtype, how.axes, frozenset().union(*how.tiles), mesh) if how.axes else None
        groups.setdefault(key, []).append(position)
    return list(groups.values())


def gather_together(shards: Sequence[Any], gathers: Sequence[Gather]) -> list[Any]:
    """The logical arrays, with one all-gather for each group, whose transpose is one reduce-scatter."""
    wholes = list(shards)
    for group in gather_groups(shards, gathers):
        hows = tuple(gathers[position] for position in group)
        gather = _compiled_gather_group if hows[0].axes else _gather_group
        for position, whole in zip(group, gather([shards[p] for p in group], hows), strict=True):
            wholes[position] = whole
    return wholes


def _gather_group(shards: list[jax.Array], hows: tuple[Gather, ...]) -> list[jax.Array]:
    shards, first = list(map(on_device, shards)), hows[0]
    if not first.axes:
        return [_logical(how.narrowed(shard), how) for shard, how in zip(shards, hows, strict=True)]

    def of_tiles(tiles: list[jax.Array]) -> list[jax.Array]:
        return list(map(_logical, _sent(hows, tiles), hows))

    if not first.local:
        placements: list[Any] = [how.placement for how in hows]
        return jax.shard_map(
            of_tiles,
            mesh=placements[0].mesh,
            in_specs=([placement.buffer_sharding.spec for placement in placements],),
            out_specs=[placement.sharding.spec for placement in placements],
        )([constrain(shard, p.buffer_sharding) for shard, p in zip(shards, placements, strict=True)])
    if not (tiling := frozenset().union(*first.tiles)):
        return of_tiles(shards)
    # Tile by tile, as JAX cannot carry several cuts through the reshape to the logical shape.
    cuts = [how.tiles if how.placement is None else how.placement.splits for how in hows]
    return jax.shard_map(
        of_tiles,
        in_specs=([spec_of(how.tiles) for how in hows],),
        out_specs=[spec_of(tuple(axes if tiling.issuperset(axes) else () for axes in its)) for its in cuts],
        axis_names=tiling,
        check_vma=False,
    )(shards)


_compiled_gather_group = jax.jit(_gather_group, static_argnums=1, inline=True)


def _logical(buffer: jax.Array, how: Gather) -> jax.Array:
    return buffer if how.placement is None else join(buffer, how.placement)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sent(hows: tuple[Gather, ...], shards: list[jax.Array]) -> list[jax.Array]:
    return _all_gather(hows, [how.narrowed(shard) for how, shard in zip(hows, shards, strict=True)])


@functools.partial(_sent.defjvp, symbolic_zeros=True)
def _sent_jvp(hows: tuple[Gather, ...], primals: Any, tangents: Any) -> tuple[Any, Any]:
    wholes = _sent(hows, *primals)
    results: list[Any] = [SymbolicZero(jax.typeof(whole).to_tangent_aval()) for whole in wholes]
    live = {p: tangent for p, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)}
    # Tangents are cast after their gather, so the transpose widens before it reduces.
    for dtype in dict.fromkeys(tangent.dtype for tangent in live.values()):
        group = [position for position, tangent in live.items() if tangent.dtype == dtype]
        gathered = _all_gather([hows[p] for p in group], [live[p] for p in group])
        for position, whole in zip(group, gathered, strict=True):
            results[position] = hows[position].narrowed(whole)
    return wholes, results


def _all_gather(hows: Sequence[Gather], shards: list[jax.Array]) -> list[jax.Array]:
    axes, local = hows[0].axes, hows[0].local
    world = jax.lax.axis_size(axes)
    if world == 1 and local:
        return shards
    joined = jnp.concatenate([shard.reshape(-1) for shard in shards])
    if joined.size:
        rows = jax.lax.all_gather(joined, axes, tiled=True, to="varying" if local else "invarying")
    else:
        rows = jnp.zeros(0, joined.dtype)
    pieces = jax.lax.split(rows.reshape(world, len(joined)), [shard.size for shard in shards], axis=1)
    return [_tiled(*each) for each in zip(pieces, shards, hows, strict=True)]


def _tiled(rows: jax.Array, shard: jax.Array, how: Gather) -> jax.Array:
    """All devices' shards, a row for each, as one buffer."""
    counts = [math.prod(map(jax.lax.axis_size, axes)) for axes in how.splits]
    order = [axis + offset for axis in range(shard.ndim) for offset in (0, shard.ndim)]
    shape = [count * size for count, size in zip(counts, shard.shape, strict=True)]
    if any(size > 1 for size in shard.shape[: max(axis for axis, axes in enumerate(how.splits) if axes)]):
        rows = rows.reshape(*counts, *shard.shape).transpose(order)
    return rows.reshape(shape)


def buffer_splits(array: Any) -> Splits:
    """The mesh axes that cut each axis of an array's buffer, as far as a traced array shows them."""
    sharding = array.placement.buffer_sharding if isinstance(array, FlatArray) else jax.typeof(array).sharding
    return splits_of(sharding.spec, buffer_of(array).ndim)  # type: ignore[union-attr]


def with_gathered_parts(composite: Composite, parts: dict[str, Any], manual: Sequence[str]) -> Composite:
    """`composite` over parts that are whole along the `manual` axes."""
    sharding = composite.sharding
    if sharding is not None:
        splits = splits_of(sharding.spec, len(sharding.spec))
        left = tuple(tuple(axis for axis in axes if axis not in manual) for axes in splits)
        sharding = sharding.update(spec=spec_of(left))
    return composite.with_parts(parts, sharding)


def constrained_like(buffer: jax.Array, value: Any) -> jax.Array:
    """A traced buffer, sharded as that of `value` if that is flat."""
    if not isinstance(value, FlatArray):
        return buffer
    assert isinstance(value.placement.buffer_sharding, NamedSharding)
    return constrain(buffer, value.placement.buffer_sharding)


def stored_like(logical: jax.Array, value: Any) -> jax.Array:
    """The buffer that holds traced `logical` values as `value` holds its own."""
    return constrained_like(cut(logical, value.placement), value) if isinstance(value, FlatArray) else logical
