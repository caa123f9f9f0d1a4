"""The way from a weight's shards to its logical array, whose transpose reduce-scatters its gradient."""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.layouts.ambient_mesh import mesh_as_set
from shardax.layouts.flat_array import join
from shardax.layouts.host_memory import on_device
from shardax.layouts.placement import Placement, Splits, mesh_axes_in, restricted_to, spec_of
from shardax.layouts.tree_moves import constrain
from shardax.parallel.tangents import with_tangent_of

_ALONE_BYTES = 1 << 18  # a shard of this size gets a collective of its own


@dataclass(frozen=True)
class Gather:
    """How a buffer becomes a logical array. By default it is one already.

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
    dtype: DTypeLike | None = None
    frozen: bool = False
    local: bool = False

    @property
    def axes(self) -> tuple[str, ...]:
        return mesh_axes_in(self.splits)

    @property
    def cuts(self) -> Splits:
        """For each axis of the buffer, all mesh axes that cut it."""
        return tuple(own + other for own, other in zip(self.splits, self.tiles, strict=True))

    def __call__(self, shard: jax.Array) -> jax.Array:
        return gather_together([shard], [self])[0]

    def on_one_device(self, manual: Collection[str]) -> "Gather":
        """Returns the gather within a `shard_map` over the `manual` axes, which include its own."""
        cuts = self.cuts
        splits = restricted_to(cuts, manual)
        tiles = tuple(() if own else axes for axes, own in zip(cuts, splits, strict=True))
        return dataclasses.replace(self, splits=splits, tiles=tiles, local=True)

    def of_one_layer(self) -> "Gather":
        """Returns the gather of one slice along the leading axis."""
        placement = self.placement
        if placement is not None:
            placement = placement.with_leading(placement.shape[1 : placement.keep])
        return dataclasses.replace(self, splits=self.splits[1:], tiles=self.tiles[1:], placement=placement)

    def narrowed(self, array: jax.Array) -> jax.Array:
        return array if self.dtype is None else array.astype(self.dtype)

    def logical(self, buffer: jax.Array) -> jax.Array:
        """Returns the logical array in a gathered buffer."""
        placement = self.placement
        if placement is None:
            return buffer
        if not has_tiles_of_rows(placement):
            return join(buffer, placement)
        return jax.lax.collapse(buffer, placement.keep, placement.keep + 2)


def has_tiles_of_rows(placement: Placement) -> bool:
    """Returns whether a spec and then the flat axes both split a logical array's rows.

    A `shard_map` over the flat axes would take them for the outer cut, so each cut gets an array axis of its own.
    """
    return not placement.is_padded and placement.keep in placement.tiled_axes


def gather_groups(shards: Sequence[jax.Array], gathers: Sequence[Gather]) -> list[list[int]]:
    """Returns the positions of the shards that travel in one collective: small ones of one dtype and mesh axes.

    A large one travels alone, as concatenating it with others and splitting them again would copy the whole weight.
    """
    groups: dict[object, list[int]] = {}
    for position, (shard, gather) in enumerate(zip(shards, gathers, strict=True)):
        dtype = shard.dtype if gather.dtype is None else jnp.dtype(gather.dtype)
        key: Hashable
        if not gather.axes:
            key = None
        elif shard.size * dtype.itemsize >= _ALONE_BYTES:
            key = position
        else:
            mesh = None
            if gather.placement is not None and not gather.local:
                mesh = tuple(gather.placement.mesh_shape.items())
            key = (dtype, gather.axes, frozenset(mesh_axes_in(gather.tiles)), mesh)
        groups.setdefault(key, []).append(position)
    return list(groups.values())


def gather_together(shards: Sequence[jax.Array], gathers: Sequence[Gather]) -> list[jax.Array]:
    """Returns the logical arrays, with one all-gather for each group, whose transpose is one reduce-scatter."""
    wholes = list(shards)
    for group in gather_groups(shards, gathers):
        own = tuple(gathers[position] for position in group)
        gather_group = _compiled_gather_group if own[0].axes else _gather_group
        gathered = gather_group([shards[position] for position in group], own)
        for position, whole in zip(group, gathered, strict=True):
            wholes[position] = whole
    return wholes


def _gather_group(shards: list[jax.Array], gathers: tuple[Gather, ...]) -> list[jax.Array]:
    shards = list(map(on_device, shards))
    first = gathers[0]
    if not first.axes:
        return [gather.logical(gather.narrowed(shard)) for shard, gather in zip(shards, gathers, strict=True)]
    if not first.local:
        return _from_whole_buffers(shards, gathers)
    tiling = frozenset(mesh_axes_in(first.tiles))
    if not tiling:
        return _of_tiles(gathers, shards)

    def result_spec(gather: Gather) -> PartitionSpec:
        cuts = gather.tiles if gather.placement is None else gather.placement.splits
        return spec_of(tuple(axes if tiling.issuperset(axes) else () for axes in cuts))

    # Tile by tile, as JAX cannot carry several cuts through the reshape to the logical shape.
    return jax.shard_map(
        functools.partial(_of_tiles, gathers),
        in_specs=([spec_of(gather.tiles) for gather in gathers],),
        out_specs=list(map(result_spec, gathers)),
        axis_names=tiling,
        check_vma=False,
    )(shards)


_compiled_gather_group = jax.jit(_gather_group, static_argnums=1, inline=True)


def _from_whole_buffers(buffers: list[jax.Array], gathers: tuple[Gather, ...]) -> list[jax.Array]:
    """Gathers outside any `shard_map`, where the compiler sums the gradients."""
    placements: list[Any] = [gather.placement for gather in gathers]
    mesh = mesh_as_set(placements[0].mesh)
    specs = [spec_of(gather.cuts) for gather in gathers]
    buffers = [
        constrain(buffer, NamedSharding(mesh, spec)) for buffer, spec in zip(buffers, specs, strict=True)
    ]
    wholes = jax.shard_map(
        functools.partial(_of_tiles, gathers),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=[placement.sharding.spec for placement in placements],
    )(buffers)
    if mesh.explicit_axes:
        return wholes
    # A gradient that is asked for in rows is reduce-scattered, where one that is asked for whole is all-reduced.
    for index, gather in enumerate(gathers):
        if not gather.frozen and not placements[index].is_padded:
            value = jax.lax.stop_gradient(wholes[index])
            wholes[index] = with_tangent_of(value, gather.logical(buffers[index]))
    return wholes


def _of_tiles(gathers: tuple[Gather, ...], shards: list[jax.Array]) -> list[jax.Array]:
    return [gather.logical(buffer) for gather, buffer in zip(gathers, _sent(gathers, shards), strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sent(gathers: tuple[Gather, ...], shards: list[jax.Array]) -> list[jax.Array]:
    """Gathers the shards of all devices, each in the dtype that it is sent in."""
    return _all_gather(
        gathers, [gather.narrowed(shard) for gather, shard in zip(gathers, shards, strict=True)]
    )


@functools.partial(_sent.defjvp, symbolic_zeros=True)
def _sent_jvp(gathers: tuple[Gather, ...], primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    wholes = _sent(gathers, *primals)
    results: list[jax.Array | SymbolicZero] = [
        SymbolicZero(jax.typeof(whole).to_tangent_aval()) for whole in wholes
    ]
    nonzero = {
        index: tangent for index, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)
    }
    # Tangents are cast after their gather, so the transpose widens before it reduces.
    for dtype in dict.fromkeys(tangent.dtype for tangent in nonzero.values()):
        group = [position for position, tangent in nonzero.items() if tangent.dtype == dtype]
        gathered = _all_gather([gathers[index] for index in group], [nonzero[index] for index in group])
        for position, whole in zip(group, gathered, strict=True):
            results[position] = gathers[position].narrowed(whole)
    return wholes, results


def _all_gather(gathers: Sequence[Gather], shards: list[jax.Array]) -> list[jax.Array]:
    first = gathers[0]
    world = jax.lax.axis_size(first.axes)
    result = "varying" if first.local else "invarying"
    if world == 1 and first.local:
        return shards
    if len(shards) == 1 and shards[0].size and not any(first.splits[1:]):
        return [jax.lax.all_gather(shards[0], first.axes, tiled=True, to=result)]
    joined = jnp.concatenate([shard.reshape(-1) for shard in shards])
    rows = jnp.zeros(0, joined.dtype)
    if joined.size:
        rows = jax.lax.all_gather(joined, first.axes, tiled=True, to=result)
    pieces = jax.lax.split(rows.reshape(world, len(joined)), [shard.size for shard in shards], axis=1)
    return [_tiled(*each) for each in zip(pieces, shards, gathers, strict=True)]


def _tiled(rows: jax.Array, shard: jax.Array, gather: Gather) -> jax.Array:
    """Returns all devices' shards, of which `rows` has one each, as one buffer."""
    counts = [math.prod(map(jax.lax.axis_size, axes)) for axes in gather.splits]
    last_split = max(axis for axis, axes in enumerate(gather.splits) if axes)
    if any(size > 1 for size in shard.shape[:last_split]):
        order = [axis + offset for axis in range(shard.ndim) for offset in (0, shard.ndim)]
        rows = rows.reshape(*counts, *shard.shape).transpose(order)
    return rows.reshape([count * size for count, size in zip(counts, shard.shape, strict=True)])
