"""The mesh that a kernel is traced under, and the types by which a `shard_map` checks where values differ."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax._src import config
from jax.sharding import AbstractMesh

Arrays = TypeVar("Arrays")


def mesh_of(*trees: object) -> AbstractMesh:
    """Returns the mesh that is set, or else the first that an array of `trees` lies on. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(trees)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def varying_axes(tree: object) -> frozenset[str]:
    """Returns the manual mesh axes along which any array of `tree` differs."""
    each = (jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(tree))
    return frozenset().union(*each)


def varying_over(axes: frozenset[str], tree: Arrays) -> Arrays:
    """Returns `tree` with every array typed as differing along `axes`. Its gradient is summed over new ones."""

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def equally_varying(tree: Arrays) -> Arrays:
    """Returns `tree` with all arrays typed alike, as loops and custom gradients need them."""
    return varying_over(varying_axes(tree), tree)


def without_varying_check(kernel: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Wraps a Pallas kernel, which knows nothing of these types. Its results vary wherever an operand does."""

    def run(*operands: object) -> Arrays:
        with config._check_vma(False):
            results = kernel(*operands)
        return varying_over(varying_axes(operands), results)

    return run
