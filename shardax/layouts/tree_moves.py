"""`shard`, `unshard` and `init`: whole trees into and out of layouts."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from shardax.errors import ConfigError, LayoutError, RangeError, ShardaxWarning
from shardax.layouts.ambient_mesh import is_tracing, mesh_as_set, on_mesh_as_set
from shardax.layouts.composite import Composite
from shardax.layouts.device_casts import narrowed
from shardax.layouts.flat_array import FlatArray, as_flat, buffer_of, cut, join, placement_of
from shardax.layouts.host_copies import check_same_on_all_hosts
from shardax.layouts.host_memory import is_on_host, on_device, on_host
from shardax.layouts.kinds import Flat, Layouts
from shardax.layouts.placement import Placement, Splits, spec_of, splits_of
from shardax.layouts.reshard import move
from shardax.layouts.targets import AnyMesh, Target, current_layout, is_abstract, parts_of, targets_of
from shardax.layouts.trees import Leaf, flatten, is_equinox, is_maker

Tree = TypeVar("Tree")

_SMALL = 1 << 16  # elements: it does not matter if a device computes all of these
_WORTH_SHARDING = 1 << 20
_BATCHES = 8
_BATCH_BYTES = 64 << 20


def shard(tree: Tree, layouts: Layouts | None, *, mesh: AnyMesh | None = None) -> Tree:
    """See `shardax.shard`."""
    leaves, rebuild = flatten(tree)
    targets = targets_of(leaves, layouts, mesh)
    check_same_on_all_hosts(leaves, targets)
    return rebuild([placed_leaf(leaf, target) for leaf, target in zip(leaves, targets, strict=True)])


def unshard(tree: Tree) -> Tree:
    """Returns a new tree whose flat and ragged leaves are gathered. Splits by spec are kept.

    Outside NNX nothing tells flat shards of whole rows from a spec, so a mesh axis counts as flat if it
    splits nothing but rows. It works under `jit` and `grad` too.
    """
    leaves, rebuild = flatten(tree)
    return rebuild([gathered(value) for value in with_flat_rows(leaves)])


def with_flat_rows(leaves: Sequence[Leaf]) -> list[Any]:
    """Returns each leaf's value, with a `FlatArray` for a bare array whose rows alone are split, as by FSDP."""
    values = [leaf.value if leaf.variable is not None else as_flat(leaf.value) for leaf in leaves]
    tiling = {axis for value in values for axes in logical_splits(value) for axis in axes}
    return [
        value if value is leaf.value or tiling.isdisjoint(value.placement.flat.axes) else leaf.value
        for leaf, value in zip(leaves, values, strict=True)
    ]


def logical_splits(value: Any) -> Splits:
    """Returns the mesh axes that cut each axis of a leaf's value into tiles, as far as a tracer shows them."""
    sharding = jax.typeof(value).sharding if isinstance(value, jax.core.Tracer) else current_layout(value)[1]
    return splits_of(getattr(sharding, "spec", jax.P()), len(getattr(value, "shape", ())))


def for_computing(tree: Tree) -> Tree:
    """Returns a new tree with nothing left in flat shards or in host memory."""
    leaves, rebuild = flatten(tree)
    return jax.tree.map(on_device, rebuild([gathered(leaf.value) for leaf in leaves]))


def fits_gathered(tree: Any) -> bool:
    """Returns whether `for_computing(tree)` copies nothing, or else takes at most half of a device's memory."""
    parts = [part for leaf in flatten(tree)[0] for part in parts_of(leaf.value).values()]
    moved = [part for part in parts if isinstance(part, FlatArray) or is_on_host(part)]
    if not moved:
        return True
    device = buffer_of(moved[0]).addressable_shards[0].device
    needed = sum(math.prod(placement_of(part).tile_shape) * part.dtype.itemsize for part in moved)
    return 2 * needed <= (device.memory_stats() or {}).get("bytes_limit", math.inf)


def init(make: Callable[[], Tree], layouts: Layouts, *, mesh: Mesh | None = None) -> Tree:
    """Returns the tree that `make()` returns, computed straight into its layouts, with the same values.

    model = sx.init(lambda: Model(nnx.Rngs(0)), sx.Flat("fsdp"), mesh=mesh)
    """
    if not is_maker(make):
        raise ConfigError(
            f"init takes a function such as `lambda: Model(nnx.Rngs(0))`, but got a {type(make).__name__}. "
            "Use `shard` for a tree that exists."
        )
    ambient = jax.sharding.get_mesh()
    mesh = mesh if mesh is not None or ambient.empty else ambient
    traced: dict[str, Any] = {}

    @jax.jit
    def build() -> list[dict[str, jax.Array]]:
        leaves, traced["rebuild"] = flatten(make())
        traced["targets"] = targets_of(leaves, layouts, mesh)
        return [
            {
                name: _initialised(narrowed(part, leaf.path), _initial_placement(target.placements[name]))
                # A constant comes back as it is, and may fit no array.
                for name, part in parts_of(0 if leaf.constant else leaf.value).items()
            }
            for leaf, target in zip(leaves, traced["targets"], strict=True)
        ]

    values = []
    # Explicit axes would pin every initialiser to the replicated type that it has before its constraint.
    with contextlib.nullcontext() if ambient.empty else jax.set_mesh(auto_form(mesh or ambient)):
        for batch in _batches(jax.eval_shape(build)):
            built = jax.jit(lambda batch=batch: build()[batch])()
            for target in traced["targets"][batch]:
                parts = built.pop(0)
                values.append(
                    target.assemble({name: _settled(parts[name], target.placements[name]) for name in parts})
                )
    return traced["rebuild"](values)


def abstract_tree(make: Callable[[], Tree]) -> Tree:
    """Returns the tree that `make()` returns, with shapes for arrays."""
    rebuilds = []

    def traceable() -> Any:
        tree = make()
        if not any(map(is_equinox, jax.tree.leaves(tree, is_leaf=is_equinox))):
            return tree
        leaves, rebuild = flatten(tree)  # its functions cannot leave a trace
        rebuilds.append(rebuild)
        return [leaf.value for leaf in leaves]

    shapes = nnx.eval_shape(traceable)
    return rebuilds[0](shapes) if rebuilds else shapes


def place(value: Any, target: Target) -> Any:
    """Returns one leaf's value, real, abstract or traced, in its target."""
    parts = parts_of(value)
    if is_abstract(value):
        return target.abstract()
    return target.assemble(
        {name: _placed_buffer(part, target.placements[name]) for name, part in parts.items()}
    )


def gathered(value: Any) -> Any:
    """Returns one leaf's value in its logical shape."""
    if isinstance(value, Composite):
        return value.with_parts(
            {name: gathered(part) for name, part in value.parts().items()}, value.sharding
        )
    if not isinstance(value, FlatArray):
        return value
    placement = value.placement
    if isinstance(value.buffer, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(placement.shape, value.dtype, sharding=placement.sharding)
    check_buffer(value)
    if not is_tracing():
        return move(value, Placement(placement.shape, placement.sharding))
    if is_closed_over(value):
        return join(on_device(value.buffer), placement)
    return _all_gather(on_device(value.buffer), placement)


def is_closed_over(array: FlatArray) -> bool:
    """Returns whether this is a `shard_map` over the array's flat axes, so that it holds the whole buffer."""
    flat = array.placement.flat
    assert flat is not None
    if set(jax.sharding.get_abstract_mesh().manual_axes).isdisjoint(flat.axes):
        return False
    if array.buffer.size >= _WORTH_SHARDING:
        warnings.warn(
            "A sharded model that the loss closes over is held whole on every device. Pass it as an "
            "argument, as in sx.value_and_grad(loss_fn)(model, reference, batch).",
            ShardaxWarning,
            stacklevel=2,
        )
    return True


def check_buffer(array: FlatArray) -> None:
    """Raises unless the buffer is all that the placement describes."""
    placement = array.placement
    if array.buffer.shape != placement.buffer_shape:
        raise LayoutError(
            f"{placement} needs a buffer of shape {placement.buffer_shape}, but it is {array.buffer.shape}. "
            "Unshard outside shard_map, and do not reshape a flat parameter."
        )


def constrain(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Returns a traced array under `sharding`, whether its mesh axes are Auto, Explicit or both."""
    mesh = mesh_as_set(sharding.mesh)
    sharding = NamedSharding(mesh, sharding.spec) if mesh is not sharding.mesh else sharding
    array = on_mesh_as_set(array)
    if mesh.explicit_axes:
        splits = splits_of(sharding.spec, array.ndim)
        explicit = tuple(tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in splits)
        array = jax.sharding.reshard(array, sharding.update(spec=spec_of(explicit)))
        if mesh.auto_axes:
            auto = tuple(tuple(axis for axis in axes if axis in mesh.auto_axes) for axes in splits)
            array = jax.lax.with_sharding_constraint(array, sharding.update(spec=spec_of(auto)))
        return array
    return jax.lax.with_sharding_constraint(array, sharding)


def placed_leaf(leaf: Leaf, target: Target) -> Any:
    """As `place`, but an error names the leaf."""
    if leaf.constant:
        return leaf.value
    try:
        return place(leaf.value, target)
    except RangeError as error:
        raise RangeError(f"{leaf.path or 'The array'}: {error}") from None


def _placed_buffer(array: Any, placement: Placement) -> jax.Array:
    if not is_tracing():
        return move(array, placement)
    buffer = _traced_buffer(narrowed(array), placement.in_memory(host=False))
    return on_host(buffer) if placement.is_on_host else on_device(buffer)


def _traced_buffer(array: Any, placement: Placement) -> jax.Array:
    if isinstance(array, FlatArray) and array.placement == placement:
        return array.buffer
    values = on_device(gathered(array))
    if isinstance(placement.sharding, NamedSharding):
        values = constrain(values, placement.sharding)
    if placement.flat is None:
        return values
    assert isinstance(placement.buffer_sharding, NamedSharding)
    return constrain(cut(values, placement), placement.buffer_sharding)


@functools.partial(jax.jit, static_argnums=1)
def _all_gather(buffer: jax.Array, placement: Placement) -> jax.Array:
    sharding = placement.buffer_sharding
    assert placement.flat is not None and isinstance(sharding, NamedSharding)
    assert isinstance(placement.sharding, NamedSharding)
    if buffer.size == 0:
        return constrain(jax.numpy.zeros(placement.shape, buffer.dtype), placement.sharding)
    if not placement.is_padded:
        return constrain(buffer, placement.sharding)
    axes = placement.flat.axes

    def gather(local: jax.Array) -> jax.Array:
        whole = jax.lax.all_gather(local, axes, axis=local.ndim - 1, tiled=True, to="invarying")
        return join(whole, placement)

    mapped = jax.shard_map(
        gather, mesh=mesh_as_set(sharding.mesh), in_specs=sharding.spec, out_specs=placement.sharding.spec
    )
    return mapped(constrain(buffer, sharding))


def auto_form(mesh: AnyMesh) -> Any:
    """Returns the same mesh with Auto axes in the place of Explicit ones."""
    auto = tuple(AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    if isinstance(mesh, AbstractMesh):
        return mesh.update(axis_types=auto)
    return Mesh(mesh.devices, mesh.axis_names, axis_types=auto)


def _batches(shapes: Sequence[Any]) -> Iterator[slice]:
    """Runs of leaves to compute together. In one program XLA holds all initialisers' temporaries at once."""
    sizes = [sum(part.size * part.dtype.itemsize for part in parts.values()) for parts in shapes]
    limit = max(_BATCH_BYTES, sum(sizes) // _BATCHES)
    start = filled = 0
    for index, size in enumerate(sizes):
        if filled and filled + size > limit:
            yield slice(start, index)
            start = index
            filled = 0
        filled += size
    yield slice(start, None)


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


def _settled(buffer: jax.Array, placement: Placement) -> jax.Array:
    initial = _initial_placement(placement)
    buffer = _relabelled(buffer, initial)
    return buffer if initial == placement else move(FlatArray(buffer, initial), placement)


def _initialised(array: Any, placement: Placement) -> jax.Array:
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


def _relabelled(buffer: jax.Array, placement: Placement) -> jax.Array:
    """Returns a buffer that was computed on the Auto form of a mesh, on the mesh itself."""
    sharding = placement.buffer_sharding
    if sharding is None:
        return buffer
    if isinstance(buffer.dtype, jax.numpy.dtype) and buffer.sharding.is_equivalent_to(sharding, buffer.ndim):
        shards = [shard.data for shard in buffer.addressable_shards]
        return jax.make_array_from_single_device_arrays(buffer.shape, sharding, shards, dtype=buffer.dtype)
    return move(buffer, Placement(buffer.shape, sharding))
