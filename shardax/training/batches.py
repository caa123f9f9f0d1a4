"""`global_batch`: one batch from the rows that each process has loaded."""

import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardax.dtypes import checked_cast
from shardax.errors import TrainingError

Tree = TypeVar("Tree")


def global_batch(rows: Tree, mesh: Mesh, axes: str | Sequence[str] | None = None) -> Tree:
    """The batch of all processes, from this one's `rows`, split over devices. Nothing crosses processes.

        batch = sx.global_batch(next(own_loader), mesh)

    Args:
        rows: A pytree of arrays that lead with the rows. Every process must give as many.
        mesh: The model's mesh.
        axes: The mesh axes that split the batch; by default all. Leave out those of tensor parallelism.
            Processes that differ only along those must give the same rows.
    """
    names = mesh.axis_names if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    if unknown := [name for name in names if name not in mesh.axis_names]:
        raise TrainingError(f"The mesh has no axis {unknown[0]!r}. Its axes are {dict(mesh.shape)}.")
    sharding = NamedSharding(mesh, PartitionSpec(names))
    world = math.prod(mesh.shape[name] for name in names)
    own = len(
        {index[0].start for index in sharding.addressable_devices_indices_map((world,)).values() if index}
    )

    def joined(path: jax.tree_util.KeyPath, leaf: object) -> jax.Array:
        name, values = f"rows{jax.tree_util.keystr(path)}", np.asarray(leaf)
        if not values.ndim or len(values) % own:
            raise TrainingError(
                f"{name} has shape {values.shape}, but this process needs a multiple of {own} rows for its "
                "devices. Pad them, and mask the extra rows out of an sx.Mean."
            )
        values = checked_cast(values, jax.dtypes.canonicalize_dtype(values.dtype), name)
        shape = (len(values) // own * world, *values.shape[1:])
        return jax.make_array_from_process_local_data(sharding, values, shape)

    return jax.tree.map_with_path(joined, rows)
