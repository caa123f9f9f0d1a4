"""`shard` and `init`, which also wrap the optimizers in the new tree that need it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.api import packed_trees
from shardax.dtypes import float_dtype
from shardax.layouts import initialisation, tree_moves
from shardax.layouts.ambient_mesh import is_tracing, without_mesh
from shardax.layouts.device_casts import cast
from shardax.layouts.flat_array import is_key_dtype, placement_of
from shardax.layouts.globs import warn_of_unmatched_layouts
from shardax.layouts.host_copies import check_same_on_all_hosts
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh, is_abstract, targets_of
from shardax.layouts.trees import Leaf, flatten
from shardax.nn.matrices import Matrix
from shardax.nn.selection import Chosen, Formats
from shardax.quant.packed import PackedArray
from shardax.training.optimizers import wrap_optimizers

Model = TypeVar("Model")


def shard(
    tree: Model,
    layouts: Layouts | None,
    *,
    mesh: AnyMesh | None = None,
    dtype: DTypeLike | None = None,
    quantize: Formats | None = None,
) -> Model:
    """Returns a new tree with every array in its layout, from whatever layout and mesh it is in now.

    Only the overlaps between old and new shards are sent. With several processes, all must call it.

        model = sx.shard(model, sx.Flat("fsdp"), mesh=mesh)
        sampler = sx.shard(model, sx.Axes(heads="tp", mlp="tp"), mesh=other, dtype="bfloat16", quantize=sx.Int8())

    Args:
        tree: A pytree, an NNX module, optimizer or state, or Linen variables; real or abstract.
        layouts: One layout, or `{glob: layout}` over dotted paths, where the first match wins.
            Moments follow their parameter; counters, PRNG keys and statistics are replicated.
            None keeps each leaf's layout, on `mesh`. What lies in host memory stays there, unless
            `InMemory` or a `Sharding` says otherwise.
        mesh: By default the one set by `jax.set_mesh`, else the one that the tree is on.
        dtype: Casts the float parameters to this before they are sent. Packed weights compute in it.
        quantize: A format, or `{glob: format}`, as for `sx.quantize`. Each device packs a share of one weight
            at a time. With this or `dtype`, the result shares no buffer with `tree`, so either may be donated.
    """
    if dtype is None and quantize is None:
        moved = tree_moves.shard(tree, layouts, mesh=mesh)
    else:
        moved = _converted(tree, layouts, mesh, float_dtype(dtype), quantize)
    if isinstance(layouts, Mapping):
        warn_of_unmatched_layouts(flatten(tree)[0], layouts)
    return wrap_optimizers(moved)


@functools.wraps(initialisation.init, assigned=("__doc__",))
def init(make: Callable[[], Model], layouts: Layouts, *, mesh: Mesh | None = None) -> Model:
    tree = initialisation.init(make, layouts, mesh=mesh)
    warn_of_unmatched_layouts(flatten(tree)[0], layouts)
    return wrap_optimizers(tree)


def _converted(
    tree: Tree, layouts: Layouts | None, mesh: AnyMesh | None, dtype: np.dtype | None, formats: Formats | None
) -> Tree:
    """Returns `tree` cast, quantized and moved, a leaf at a time. The result's shapes are worked out first."""
    leaves, rebuild = flatten(tree)
    shapes = [jax.tree.map(_shape_of, leaf.value) for leaf in leaves]
    like = rebuild([_in_dtype(leaf, shape, dtype) for leaf, shape in zip(leaves, shapes, strict=True)])
    if formats is not None:
        like = packed_trees.quantize_to_nearest(like, formats)
    results, rebuild = flatten(like)
    targets = targets_of(results, layouts, mesh)
    check_same_on_all_hosts(leaves, targets)
    values = []
    for leaf, result, target in zip(leaves, results, targets, strict=True):
        with without_mesh():
            source = dataclasses.replace(leaf, value=_in_dtype(leaf, leaf.value, dtype))
            if isinstance(result.value, PackedArray) and not isinstance(leaf.value, PackedArray):
                matrix = Matrix(result.value.features, result.value.transposed)
                value = packed_trees.packed_into(source, Chosen(result.value.format, matrix), target)
            else:
                value = tree_moves.placed_leaf(source, target)
            if not is_tracing() and not is_abstract(value):
                value = _unaliased(value, leaf.value)
            values.append(value)
    return rebuild(values)


def _shape_of(array: Tree) -> Tree:
    if not hasattr(array, "dtype"):
        return array
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement_of(array).sharding)


def _in_dtype(leaf: Leaf, value: Tree, dtype: np.dtype | None) -> Tree:
    """Returns `value` in `dtype`, if `leaf` is a packed weight or a float parameter."""
    if dtype is None:
        return value
    if isinstance(value, PackedArray):
        return value.astype(dtype)
    if not leaf.trainable or not hasattr(value, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return value
    return jax.tree.map(lambda array: cast(array, dtype, leaf.path or "The array"), value)


def _unaliased(value: Tree, source: Tree) -> Tree:
    """Returns `value`, with a copy of each array that shares a buffer with `source`."""

    def is_key(array: jax.Array) -> bool:
        return is_key_dtype(array.dtype)

    def buffers(array: object) -> set[int]:
        if not isinstance(array, jax.Array):
            return set()
        plain = jax.random.key_data(array) if is_key(array) else array
        return {shard.data.unsafe_buffer_pointer() for shard in plain.addressable_shards}

    def copied(array: jax.Array) -> jax.Array:
        if is_key(array):
            data = copied(jax.random.key_data(array))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        shards = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)

    taken = set().union(*map(buffers, jax.tree.leaves(source)))
    return jax.tree.map(lambda array: copied(array) if buffers(array) & taken else array, value)
