"""The same weights on the Auto form of their mesh, where generation runs."""

import dataclasses
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding

from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.tree_moves import auto_form
from shardax.layouts.trees import flatten

Tree = TypeVar("Tree")


def mesh_of(tree: Any) -> Any:
    """Returns the mesh that `tree` lies on, or None."""
    shardings = (getattr(array, "sharding", None) for array in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)), None)


def on_auto_mesh(tree: Tree) -> tuple[Tree, Mesh | None]:
    """Returns `tree` over the same buffers, and the Auto form of its mesh if it has one."""
    mesh = mesh_of(tree)
    if mesh is None or not mesh.explicit_axes:
        return tree, mesh
    auto = auto_form(mesh)

    def moved(value: Any) -> Any:
        if isinstance(value, Composite):
            return value.with_parts(
                {name: moved(part) for name, part in value.parts().items()}, value.sharding
            )
        if isinstance(value, FlatArray):
            sharding = value.placement.sharding.update(mesh=auto)  # type: ignore[union-attr]
            return FlatArray(moved(value.buffer), dataclasses.replace(value.placement, sharding=sharding))
        if not isinstance(getattr(value, "sharding", None), NamedSharding):
            return value
        buffers = [shard.data for shard in value.addressable_shards]
        return jax.make_array_from_single_device_arrays(
            value.shape, value.sharding.update(mesh=auto), buffers
        )

    leaves, rebuild = flatten(tree)
    return rebuild([moved(leaf.value) for leaf in leaves]), auto
