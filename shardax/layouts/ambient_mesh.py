"""The mesh of `jax.set_mesh`, which need not be the one that a tree is on."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shardax.aliases import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_tracing() -> bool:
    """Returns whether this runs under a transformation such as `jit`, where arrays cannot be moved eagerly."""
    try:
        jax.sharding.get_mesh()
    except ValueError:
        return True
    return False


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """Returns the mesh that is set, if any. Under `jit`, JAX shows only its abstract form."""
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty:
        return None
    return abstract if is_tracing() or jax.sharding.get_mesh().empty else jax.sharding.get_mesh()


def mesh_as_set(mesh: Mesh | AbstractMesh) -> Mesh | AbstractMesh:
    """Returns `mesh`, or the form of it with other kinds of axes that is set while a function is traced."""
    ambient = jax.sharding.get_abstract_mesh()
    is_other_form = ambient.shape_tuple == mesh.shape_tuple and ambient.axis_types != mesh.axis_types
    return ambient if is_other_form else mesh


def on_mesh_as_set(array: jax.Array) -> jax.Array:
    """Returns an array of an Explicit mesh with the type that it needs while the Auto form of that is set."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes or mesh_as_set(mesh).explicit_axes:
        return array
    return jax.sharding.reshard(array, jax.P())


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """Returns a context with no mesh set, in which a computation runs wherever its arrays are."""
    return contextlib.nullcontext() if is_tracing() else jax.set_mesh(None)


def without_other_mesh(tree: Tree) -> contextlib.AbstractContextManager[object]:
    """Returns a context that unsets the mesh if `tree` is on other devices, where JAX would refuse to compute on it."""
    ambient = ambient_mesh()
    if not isinstance(ambient, Mesh):
        return contextlib.nullcontext()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and leaf.committed:
            sharding = leaf.sharding
            if not isinstance(sharding, NamedSharding) or sharding.mesh != ambient:
                return jax.set_mesh(None)
    return contextlib.nullcontext()


def on_own_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates `function` so that it runs on the mesh of its arguments, even if another mesh is set."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with without_other_mesh((args, kwargs)):
            return function(*args, **kwargs)

    return wrapped
