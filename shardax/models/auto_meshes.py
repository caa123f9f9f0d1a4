"""Viewing a model's weights on the Auto form of their mesh, where generation runs."""

import dataclasses
from typing import TypeVar, cast

import jax
from jax.sharding import Mesh, NamedSharding

from shardax.aliases import Tree
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.tree_moves import auto_form
from shardax.layouts.trees import flatten

Model = TypeVar("Model")


def mesh_of(tree: Tree) -> Mesh | None:
    """Returns the mesh that `tree` lies on, or None."""
    for array in jax.tree.leaves(tree):
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding):
            return cast(Mesh, sharding.mesh)
    return None


def on_auto_mesh(tree: Model) -> tuple[Model, Mesh | None]:
    """Returns `tree` over the same buffers, and the Auto form of its mesh if it has one."""
    mesh = mesh_of(tree)
    if mesh is None or not mesh.explicit_axes:
        return tree, mesh
    auto = auto_form(mesh)
    leaves, rebuild = flatten(tree)
    return rebuild([_on_mesh(leaf.value, auto) for leaf in leaves]), auto


def _on_mesh(value: Tree, mesh: Mesh) -> Tree:
    """Returns a leaf's value over the same buffers, with `mesh` in its sharding."""
    if isinstance(value, Composite):
        parts = {name: _on_mesh(part, mesh) for name, part in value.parts().items()}
        return value.with_parts(parts, value.sharding)
    if isinstance(value, FlatArray):
        sharding = value.placement.sharding.update(mesh=mesh)  # type: ignore[union-attr]
        placement = dataclasses.replace(value.placement, sharding=sharding)
        return FlatArray(_on_mesh(value.buffer, mesh), placement)
    if not isinstance(getattr(value, "sharding", None), NamedSharding):
        return value
    buffers = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, value.sharding.update(mesh=mesh), buffers)
