"""`init`: computing a new tree straight into its layouts, so that no device holds all of it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.layouts.device_casts import narrowed
from shardax.layouts.flat_array import FlatArray, LeafValue, cut
from shardax.layouts.kinds import Flat, Layouts
from shardax.layouts.placement import Placement, spec_of
from shardax.layouts.reshard import move
from shardax.layouts.targets import Target, parts_of, targets_of
from shardax.layouts.tree_moves import auto_form, gathered
from shardax.layouts.trees import Leaf, Rebuild, flatten, is_equinox, is_maker

SameTree = TypeVar("SameTree")

_SMALL = 1 << 16  # elements: it does not matter if a device computes all of these


_BATCHES = 8


_BATCH_BYTES = 64 << 20


def init(make: Callable[[], SameTree], layouts: Layouts, *, mesh: Mesh | None = None) -> SameTree:
    """Returns the tree that `make()` returns, with the same values, computed straight into its layouts.

        model = sx.init(lambda: Model(nnx.Rngs(0)), sx.Flat("fsdp"), mesh=mesh)

    Args:
        make: A function without arguments that builds the tree. It is traced.
        layouts: One layout, or a table from globs to layouts, as for `sx.shard`.
        mesh: The mesh to shard on. By default it is the one that is set.
    """
    if not is_maker(make):
        raise ConfigError(
            f"init takes a function such as `lambda: Model(nnx.Rngs(0))`, but got a {type(make).__name__}. "
            "Use `shard` for a tree that exists."
        )
    ambient = jax.sharding.get_mesh()
    if mesh is None and not ambient.empty:
        mesh = ambient
    # Tracing `build` fills these.
    rebuilds: list[Rebuild] = []
    targets: list[Target] = []

    @jax.jit
    def build() -> list[dict[str, jax.Array]]:
        leaves, rebuild = flatten(make())
        rebuilds.append(rebuild)
        targets[:] = targets_of(leaves, layouts, mesh)
        return list(map(_initial_buffers, leaves, targets))

    values = []
    # Explicit axes would pin every initialiser to the replicated type that it has before its constraint.
    with contextlib.nullcontext() if ambient.empty else jax.set_mesh(auto_form(mesh or ambient)):
        for batch in _batches(jax.eval_shape(build)):
            built = jax.jit(lambda batch=batch: build()[batch])()
            for target in targets[batch]:
                parts = built.pop(0)  # so that a leaf's first buffers are freed once it has moved
                values.append(_assembled(parts, target))
    return rebuilds[-1](values)


def abstract_tree(make: Callable[[], SameTree]) -> SameTree:
    """Returns the tree that `make()` returns, with shapes for arrays."""
    rebuilds = []

    def traceable() -> Tree:
        tree = make()
        if not any(map(is_equinox, jax.tree.leaves(tree, is_leaf=is_equinox))):
            return tree
        leaves, rebuild = flatten(tree)  # its functions cannot leave a trace
        rebuilds.append(rebuild)
        return [leaf.value for leaf in leaves]

    shapes = nnx.eval_shape(traceable)
    return rebuilds[0](shapes) if rebuilds else shapes


def _batches(shapes: Sequence[Mapping[str, jax.ShapeDtypeStruct]]) -> Iterator[slice]:
    """Yields runs of leaves to compute together. In one program XLA holds all initialisers' temporaries at once."""
    sizes = [sum(part.size * part.dtype.itemsize for part in parts.values()) for parts in shapes]
    limit = max(_BATCH_BYTES, sum(sizes) // _BATCHES)
    start = 0
    filled = 0
    for index, size in enumerate(sizes):
        if filled and filled + size > limit:
            yield slice(start, index)
            start = index
            filled = 0
        filled += size
    yield slice(start, None)


def _initial_buffers(leaf: Leaf, target: Target) -> dict[str, jax.Array]:
    """Returns the traced buffer of each of a leaf's parts, in the placement that it is computed in."""
    value = 0 if leaf.constant else leaf.value  # a constant comes back as it is, and may fit no array
    buffers = {}
    for name, part in parts_of(value).items():
        placement = _initial_placement(target.placements[name])
        buffers[name] = _initialised(narrowed(part, leaf.path), placement)
    return buffers


def _initial_placement(placement: Placement) -> Placement:
    """Returns where a leaf is computed before it moves to `placement`.

    The partitioner gathers the whole array to make ragged cuts, or flat ones from too few rows.
    """
    if placement.flat is None or not placement.is_padded or math.prod(placement.shape) < _SMALL:
        return placement
    tile = placement.tile_shape
    world = placement.world
    axes = range(placement.keep, len(tile))
    if not axes:
        return placement
    even = (axis for axis in axes if tile[axis] % world == 0 or tile[axis] >= 8 * world)
    rows = next(even, max(axes, key=tile.__getitem__))
    return dataclasses.replace(
        placement, flat=Flat(placement.flat.axes, keep=rows, within=placement.flat.within)
    )


def _initialised(array: LeafValue, placement: Placement) -> jax.Array:
    """Returns an initialiser's result, constrained so that each device computes only about its own share."""
    values = jax.numpy.asarray(gathered(array))
    if not isinstance(placement.sharding, NamedSharding):
        return values
    sharding = NamedSharding(auto_form(placement.sharding.mesh), placement.sharding.spec)
    placement = dataclasses.replace(placement, sharding=sharding)
    if not placement.is_padded:
        return jax.lax.with_sharding_constraint(values, placement.buffer_sharding)
    assert placement.flat is not None
    # The partitioner cannot carry a flat sharding back through the reshape. Rows are the nearest
    # thing that it can, and inside a computation they need not divide.
    rows = next((a for a in range(placement.keep, values.ndim) if values.shape[a] > 1), None)
    if rows is not None:
        splits = list(placement.splits)
        splits[rows] += placement.flat.axes
        values = jax.lax.with_sharding_constraint(
            values, NamedSharding(sharding.mesh, spec_of(tuple(splits)))
        )
    return jax.lax.with_sharding_constraint(cut(values, placement), placement.buffer_sharding)


def _assembled(parts: dict[str, jax.Array], target: Target) -> LeafValue:
    return target.assemble(
        {name: _in_final_placement(parts[name], target.placements[name]) for name in parts}
    )


def _in_final_placement(buffer: jax.Array, placement: Placement) -> jax.Array:
    initial = _initial_placement(placement)
    buffer = _relabelled(buffer, initial)
    return buffer if initial == placement else move(FlatArray(buffer, initial), placement)


def _relabelled(buffer: jax.Array, placement: Placement) -> jax.Array:
    """Returns a buffer that was computed on the Auto form of a mesh, on the mesh itself."""
    sharding = placement.buffer_sharding
    if sharding is None:
        return buffer
    if isinstance(buffer.dtype, jax.numpy.dtype) and buffer.sharding.is_equivalent_to(sharding, buffer.ndim):
        shards = [shard.data for shard in buffer.addressable_shards]
        return jax.make_array_from_single_device_arrays(buffer.shape, sharding, shards, dtype=buffer.dtype)
    return move(buffer, Placement(buffer.shape, sharding))
