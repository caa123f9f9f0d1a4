"""`shard` and `unshard`: whole trees into and out of layouts."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from shardax.aliases import Tree
from shardax.errors import LayoutError, RangeError, ShardaxWarning
from shardax.layouts.ambient_mesh import is_tracing, mesh_as_set, on_mesh_as_set
from shardax.layouts.composite import Composite
from shardax.layouts.device_casts import narrowed
from shardax.layouts.flat_array import FlatArray, LeafValue, as_flat, buffer_of, cut, join, placement_of
from shardax.layouts.host_copies import check_same_on_all_hosts
from shardax.layouts.host_memory import is_on_host, on_device, on_host
from shardax.layouts.kinds import Layouts
from shardax.layouts.placement import Placement, Splits, mesh_axes_in, restricted_to, spec_of, splits_of
from shardax.layouts.reshard import move
from shardax.layouts.targets import AnyMesh, Target, current_layout, is_abstract, parts_of, targets_of
from shardax.layouts.trees import Leaf, flatten

SameTree = TypeVar("SameTree")

_WORTH_SHARDING = 1 << 20  # elements


def shard(tree: SameTree, layouts: Layouts | None, *, mesh: AnyMesh | None = None) -> SameTree:
    """Returns a new tree with each leaf in its layout. `shardax.shard` describes the arguments."""
    leaves, rebuild = flatten(tree)
    targets = targets_of(leaves, layouts, mesh)
    check_same_on_all_hosts(leaves, targets)
    return rebuild([placed_leaf(leaf, target) for leaf, target in zip(leaves, targets, strict=True)])


def unshard(tree: SameTree) -> SameTree:
    """Returns a new tree whose flat and ragged leaves are gathered. Splits by spec are kept.

    It works under `jit` and `grad` too. Outside NNX, flat shards of whole rows look the same as a spec that splits
    rows, so there it gathers over every mesh axis that splits nothing but rows.
    """
    leaves, rebuild = flatten(tree)
    return rebuild([gathered(value) for value in with_flat_rows(leaves)])


def with_flat_rows(leaves: Sequence[Leaf]) -> list[LeafValue]:
    """Returns each leaf's value, with a `FlatArray` for a bare array whose rows alone are split, as by FSDP."""
    values = [leaf.value if leaf.variable is not None else as_flat(leaf.value) for leaf in leaves]
    tiling = tiling_axes(values)
    for index, leaf in enumerate(leaves):
        # A mesh axis that also cuts other leaves into tiles does tensor parallelism.
        if values[index] is not leaf.value and not tiling.isdisjoint(values[index].placement.flat_axes):
            values[index] = leaf.value
    return values


def tiling_axes(values: Iterable[LeafValue]) -> set[str]:
    """Returns the mesh axes that cut any of `values` into tiles."""
    return {axis for value in values for axis in mesh_axes_in(logical_splits(value))}


def logical_splits(value: LeafValue) -> Splits:
    """Returns the mesh axes that cut each axis of a leaf's value into tiles, as far as a tracer shows them."""
    sharding = jax.typeof(value).sharding if isinstance(value, jax.core.Tracer) else current_layout(value)[1]
    return splits_of(getattr(sharding, "spec", jax.P()), len(getattr(value, "shape", ())))


def for_computing(tree: SameTree) -> SameTree:
    """Returns a new tree with nothing left in flat shards or in host memory."""
    leaves, rebuild = flatten(tree)
    return jax.tree.map(on_device, rebuild([gathered(leaf.value) for leaf in leaves]))


def fits_gathered(tree: Tree) -> bool:
    """Returns whether `for_computing(tree)` copies nothing, or else takes at most half of a device's memory."""
    parts = [part for leaf in flatten(tree)[0] for part in parts_of(leaf.value).values()]
    moved = [part for part in parts if isinstance(part, FlatArray) or is_on_host(part)]
    if not moved:
        return True
    device = buffer_of(moved[0]).addressable_shards[0].device
    needed = sum(math.prod(placement_of(part).tile_shape) * part.dtype.itemsize for part in moved)
    return 2 * needed <= (device.memory_stats() or {}).get("bytes_limit", math.inf)


def place(value: LeafValue, target: Target) -> LeafValue:
    """Returns one leaf's value, real, abstract or traced, in its target."""
    parts = parts_of(value)
    if is_abstract(value):
        return target.abstract()
    return target.assemble(
        {name: _placed_buffer(part, target.placements[name]) for name, part in parts.items()}
    )


def gathered(value: LeafValue) -> LeafValue:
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
    if mesh is not sharding.mesh:
        sharding = NamedSharding(mesh, sharding.spec)
    array = on_mesh_as_set(array)
    if not mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(array, sharding)
    splits = splits_of(sharding.spec, array.ndim)
    explicit = spec_of(restricted_to(splits, mesh.explicit_axes))
    array = jax.sharding.reshard(array, sharding.update(spec=explicit))
    if mesh.auto_axes:
        auto = spec_of(restricted_to(splits, mesh.auto_axes))
        array = jax.lax.with_sharding_constraint(array, sharding.update(spec=auto))
    return array


def placed_leaf(leaf: Leaf, target: Target) -> LeafValue:
    """Returns a leaf's value in its target, as `place` does, with the leaf's path in any error."""
    if leaf.constant:
        return leaf.value
    try:
        return place(leaf.value, target)
    except RangeError as error:
        raise RangeError(f"{leaf.path or 'The array'}: {error}") from None


def _placed_buffer(array: LeafValue, placement: Placement) -> jax.Array:
    if not is_tracing():
        return move(array, placement)
    buffer = _traced_buffer(narrowed(array), placement.in_memory(host=False))
    return on_host(buffer) if placement.is_on_host else on_device(buffer)


def _traced_buffer(array: LeafValue, placement: Placement) -> jax.Array:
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
