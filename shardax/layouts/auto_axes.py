"""Running code on Explicit meshes that reshapes, sorts or gathers, with sizes that need not divide.

Explicit axes would want each such step spelled out, so they are handed to the compiler for a call.
"""

import functools
import itertools
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardax.aliases import Tree
from shardax.layouts.tree_moves import for_computing


def with_auto_axes(function: Callable[..., Tree], rows: Tree, *arguments: Tree) -> Tree:
    """Returns `function(rows, *arguments)`, with the arguments gathered.

    Its arrays are split along their first axis as `rows` is.
    """
    return _call(function, explicit_mesh_of((rows, arguments)), rows, *arguments)


def explicit_mesh_of(tree: Tree) -> AbstractMesh | None:
    """Returns the mesh that is set, or else that of the arrays in `tree`, if it has Explicit axes."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    array_meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    meshes = itertools.chain([jax.sharding.get_abstract_mesh()], array_meshes)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return mesh if mesh is not None and mesh.explicit_axes else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(function: Callable[..., Tree], mesh: AbstractMesh | None, rows: Tree, *arguments: Tree) -> Tree:
    arguments = for_computing(arguments)  # a flat layout names the Explicit mesh, so this comes first
    if mesh is None:
        return function(rows, *arguments)
    split = PartitionSpec(*tuple(jax.typeof(rows).sharding.spec)[:1])
    results = NamedSharding(mesh, split)
    with jax.sharding.use_abstract_mesh(mesh):
        on_auto_axes = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=results)
        return on_auto_axes(rows, *arguments)
