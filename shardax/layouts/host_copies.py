"""Checking that arrays of which every process has its own copy are the same in all of them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import LayoutError
from shardax.layouts.ambient_mesh import is_tracing
from shardax.layouts.buffers import unshared
from shardax.layouts.flat_array import is_key_dtype
from shardax.layouts.targets import Target
from shardax.layouts.trees import Leaf


def check_same_on_all_hosts(leaves: Sequence[Leaf], targets: Sequence[Target]) -> None:
    """Raises in every process if they would join different copies of a leaf into one array."""
    if jax.process_count() == 1 or is_tracing():
        return
    copies = [
        leaf
        for leaf, target in zip(leaves, targets, strict=True)
        if distributed.spans_processes(target.logical.mesh) and not leaf.constant and is_own_copy(leaf.value)
    ]
    if not copies:
        return
    different = distributed.first_difference([checksum(leaf.value) for leaf in copies])
    if different is not None:
        raise LayoutError(
            f"{copies[different].path or 'The array'} differs between the processes, so its shards would come "
            "from different arrays. Build it from the same seed or file in all of them. For rows that each "
            "process has loaded for itself, use sx.global_batch."
        )


def is_own_copy(value: Tree) -> bool:
    """Returns whether `value` holds real arrays that lie on no mesh, so that each process has its own."""
    arrays = jax.tree.leaves(value)
    if any(isinstance(array, (jax.ShapeDtypeStruct, jax.core.Tracer)) for array in arrays):
        return False
    return not any(isinstance(getattr(array, "sharding", None), jax.NamedSharding) for array in arrays)


def checksum(value: Tree) -> int:
    """Returns 32 bits that depend on the shapes, dtypes and values of a tree's arrays."""
    digest = xxhash.xxh3_64()
    for array in jax.tree.leaves(value):
        if is_key_dtype(jnp.result_type(array)):
            with jax.set_mesh(None):
                array = jax.random.key_data(array)
        values = np.ascontiguousarray(unshared(array))
        digest.update(f"{values.dtype}{values.shape}".encode())
        digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.intdigest() & 0xFFFFFFFF
