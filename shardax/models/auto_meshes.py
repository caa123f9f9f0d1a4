"""Running the decoder on Explicit meshes.

The decoder reshapes heads, sorts tokens and gathers rows, and sizes need not divide the mesh. Explicit
axes would want each of those spelled out, so they are handed to the compiler for the length of a call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardax.layouts.tree_moves import auto_form, unshard

Forward = Callable[..., tuple[jax.Array, ...]]


def with_auto_axes(
    forward: Forward, ranks: tuple[int, ...], model: Any, *inputs: Any
) -> tuple[jax.Array, ...]:
    """`forward(model, *inputs)`, whose results have `ranks` and the rows of the first input."""
    samples = jax.tree.leaves((inputs, model.norm, model.embed_tokens))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in samples)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not mesh.explicit_axes:
        return forward(model, *inputs)
    return _under_auto_axes(forward, ranks, mesh, model, *inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _under_auto_axes(
    forward: Forward, ranks: tuple[int, ...], mesh: AbstractMesh, model: Any, *inputs: Any
) -> tuple[jax.Array, ...]:
    rows = PartitionSpec(*tuple(jax.typeof(inputs[0]).sharding.spec)[:1])
    results = tuple(NamedSharding(mesh, rows if rank else PartitionSpec()) for rank in ranks)
    model = unshard(model)  # a flat layout names the Explicit mesh, so it cannot be undone on the Auto one
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(forward, axes=mesh.explicit_axes, out_sharding=results)(model, *inputs)


def on_auto_mesh(arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], Mesh | None]:
    """The same buffers on the Auto form of their mesh, and that mesh if they have one."""
    shardings = (getattr(array, "sharding", None) for array in arrays)
    mesh: Any = next((sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)), None)
    if mesh is None or not mesh.explicit_axes:
        return list(arrays), mesh
    auto = auto_form(mesh)

    def moved(array: jax.Array) -> jax.Array:
        if not isinstance(getattr(array, "sharding", None), NamedSharding):
            return array
        buffers = [shard.data for shard in array.addressable_shards]
        sharding = NamedSharding(auto, array.sharding.spec)  # type: ignore[attr-defined]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, buffers)

    return [moved(array) for array in arrays], auto
