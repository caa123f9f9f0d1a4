"""Layouts for a weight that is made from another: an adapter, a resized table, a packed or a dense form."""

import dataclasses

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.layouts.flat_array import LeafValue, placement_of
from shardax.layouts.kinds import InMemory
from shardax.layouts.placement import Placement, Splits, device_count, mesh_axes_in, spec_of
from shardax.layouts.reshard import move
from shardax.layouts.targets import AnyMesh, current_layout, is_abstract, lies_on_host, target_of
from shardax.layouts.tree_moves import gathered, place
from shardax.layouts.trees import Leaf, flatten


def current_splits(leaf: Leaf) -> Splits:
    """Returns the mesh axes that split each logical axis of `leaf`."""
    return Placement(leaf.shape, current_layout(leaf.value)[1]).splits


def laid_out(variable: Tree, like: Leaf, splits: Splits, *, same_memory: bool = False) -> Tree:
    """Returns `variable` on the mesh of `like`, split by `splits`. It is flat or abstract if `like` is.

    With `same_memory`, it also follows `like` into host memory.
    """
    (leaf,), rebuild = flatten(variable)
    flat, sharding = current_layout(like.value)
    value = leaf.value
    if is_abstract(like.value):
        value = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if not isinstance(sharding, NamedSharding):
        return rebuild([value])
    split = spec_of(splits) if flat is None else dataclasses.replace(flat, within=spec_of(splits))
    layout = InMemory("host", split) if same_memory and lies_on_host(like.value) else split
    return rebuild([place(value, target_of(leaf, layout, sharding.mesh))])


def kernel_like(dense: Tree, like: Leaf, *, same_memory: bool = False) -> Tree:
    """Returns a dense kernel, laid out as `like` is, which may be its packed matrix."""
    splits = current_splits(like)
    sharding = current_layout(like.value)[1]
    features = getattr(like.value, "features", None)
    if features is not None:
        splits = features.kernel_splits(splits, getattr(sharding, "mesh", None))
    return laid_out(dense, like, splits, same_memory=same_memory)


def reshaped(array: LeafValue, shape: Shape) -> LeafValue:
    """Returns an array in any layout in another shape. Unless that is its own, each device gets all of it."""
    if array.shape == shape:
        return array
    array = gathered(array)
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, array.dtype)
    sharding = placement_of(array).sharding
    if isinstance(sharding, NamedSharding):
        array = move(array, Placement(array.shape, NamedSharding(sharding.mesh, PartitionSpec())))
    return array.reshape(shape)


def finer(splits: Splits, axis: int, steps: int, mesh: AnyMesh) -> Splits:
    """Returns `splits` with `axis` also split by each unused mesh axis, as long as the devices divide `steps`."""
    names = splits[axis]
    for name in mesh.axis_names:
        is_idle = name not in mesh_axes_in(splits)
        if is_idle and steps % device_count(mesh, (*names, name)) == 0:
            names += (name,)
    result = list(splits)
    result[axis] = names
    return tuple(result)
