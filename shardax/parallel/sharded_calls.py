"""Calling a function of logical weights on a tree that is in shards, where no step has done so already."""

from collections.abc import Callable

import jax

from shardax.aliases import Tree
from shardax.layouts.ambient_mesh import on_mesh_as_set
from shardax.layouts.flat_array import PlainOrFlat
from shardax.layouts.placement import splits_of
from shardax.layouts.targets import AnyMesh
from shardax.parallel.calls import Call, TreeArrays, auto_axes_of, with_type
from shardax.parallel.changes import apply_changes
from shardax.parallel.replay import replay
from shardax.parallel.roles import Roles, current_roles, find_roles, flat_mesh, using_roles


def call_in_shards(
    function: Callable[..., Tree], weights: Tree, *inputs: Tree, auto: AnyMesh | None = None
) -> Tree:
    """Returns `function(weights, *inputs)`, with each weight gathered where it is used. What it changes is kept.

    Args:
        inputs: Pytrees of arrays.
        auto: An Explicit mesh whose axes are left to the compiler for the call. The results then lead with
            the rows, and are split as those of the first input are.
    """
    arrays = TreeArrays.of(weights)
    mesh = flat_mesh(arrays.arrays)
    roles = current_roles() or Roles()
    if roles.mesh is None and mesh is not None:
        roles = find_roles(arrays.leaves, mesh)

    @jax.jit(inline=True)
    def run(values: list[PlainOrFlat], inputs: Tree) -> Tree:
        with auto_axes_of(auto), using_roles(roles):
            lazy = [weight.on_mesh_as_set() for weight in arrays.lazy(values)]
            converted = jax.tree.map(on_mesh_as_set, inputs)
            call = Call.trace(lambda tree, inputs: function(tree, *inputs), arrays, lazy, converted)
            if arrays.needs_transfer:
                results = replay(call.program, [*lazy, *jax.tree.leaves(converted)])
            else:  # so that the step around it still finds the layers
                results = call.program.run([*(weight.shard for weight in lazy), *jax.tree.leaves(converted)])
            result, changes = call.outputs(results)
        if auto is None:
            return result, changes
        first = jax.typeof(jax.tree.leaves(inputs)[0])
        rows = splits_of(first.sharding.spec, first.ndim)[:1]
        result = jax.tree.map(lambda array: with_type(array, auto, rows), result)
        return result, jax.tree.map(lambda array: with_type(array, auto), changes)

    result, changes = run(arrays.arrays, inputs)
    apply_changes(changes, weights)
    return result
