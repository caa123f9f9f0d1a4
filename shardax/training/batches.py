"""`global_batch`: one batch from the rows that each process has loaded, and the check that a step got one."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardax import distributed
from shardax.dtypes import checked_cast
from shardax.errors import TrainingError
from shardax.jaxpr.reader import jit_arguments_behind
from shardax.layouts.ambient_mesh import is_tracing
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.host_copies import checksum, is_own_copy
from shardax.layouts.placement import Splits, spec_of, splits_of
from shardax.layouts.targets import AnyMesh
from shardax.training.arguments import Arguments, could_be_key

Tree = TypeVar("Tree")


def global_batch(rows: Tree, mesh: Mesh, axes: str | Sequence[str] | PartitionSpec | None = None) -> Tree:
    """Returns the batch of all processes, from this one's `rows`, split over devices. No row crosses processes.

        batch = sx.global_batch(next(own_loader), mesh)

    Args:
        rows: A pytree of arrays that lead with the rows. Every process must give as many.
        mesh: The model's mesh.
        axes: The mesh axes that split the rows; by default all. Leave out those of tensor parallelism. A spec such
            as `P("fsdp", "seq")` also splits each row along its length. Processes that differ only along axes
            that do not split the rows must give the same whole rows.

    Raises:
        TrainingError: in every process, if their rows differ where they must agree. So all must call it.
    """
    splits = _splits(mesh, axes)
    world = math.prod(mesh.shape[name] for name in splits[0])
    indices = NamedSharding(mesh, spec_of(splits[:1])).addressable_devices_indices_map((world,)).values()
    own = sorted({index[0].start or 0 for index in indices if index})
    arrays = jax.tree.map(np.asarray, rows)
    if distributed.spans_processes(mesh):
        _check_agreement(arrays, own, is_shared=len(own) * jax.process_count() > world)

    def joined(path: jax.tree_util.KeyPath, values: np.ndarray) -> jax.Array:
        name = f"rows{jax.tree_util.keystr(path)}"
        if not values.ndim or len(values) % len(own):
            raise TrainingError(
                f"{name} has shape {values.shape}, but this process needs a multiple of {len(own)} rows for its "
                "devices. Pad them, and mask the extra rows out of the loss."
            )
        values = checked_cast(values, jax.dtypes.canonicalize_dtype(values.dtype), name)
        shape = (len(values) // len(own) * world, *values.shape[1:])
        # A length that the devices do not divide stays whole here, and the step splits it.
        even = tuple(
            names if size % math.prod(mesh.shape[name] for name in names) == 0 else ()
            for size, names in zip(shape, splits, strict=False)
        )
        return jax.make_array_from_process_local_data(NamedSharding(mesh, spec_of(even)), values, shape)

    return jax.tree.map_with_path(joined, arrays)


def _splits(mesh: Mesh, axes: str | Sequence[str] | PartitionSpec | None) -> Splits:
    if isinstance(axes, PartitionSpec):
        splits = splits_of(axes, 1)
    else:
        splits = (mesh.axis_names if axes is None else (axes,) if isinstance(axes, str) else tuple(axes),)
    if unknown := [name for names in splits for name in names if name not in mesh.axis_names]:
        raise TrainingError(f"The mesh has no axis {unknown[0]!r}. Its axes are {dict(mesh.shape)}.")
    return splits


def check_global(arguments: Arguments) -> None:
    """Raises if a step on several processes gets rows or trained weights of which each process has its own."""
    mesh = arguments.roles.mesh
    if jax.process_count() == 1 or mesh is None or not _may_span_processes(mesh):
        return
    arrays = arguments.tree.arrays
    given = [at for at, array in enumerate(arrays) if at not in arguments.weights and not could_be_key(array)]
    suspects = [at for at in (*given, *arguments.trained) if arrays[at].shape and _is_on_no_mesh(arrays[at])]
    if suspects and not is_tracing():  # so that their values can be compared
        different = distributed.first_difference([checksum(arrays[position]) for position in suspects])
        suspects = [] if different is None else [suspects[different]]
    if suspects:
        raise TrainingError(
            f"{arguments.name(suspects[0])} is an array of this process alone, and the others' may differ. If each "
            "process loads its own rows, pass sx.global_batch(rows, mesh). What is the same in all of them goes on "
            "the mesh with sx.shard(array, PartitionSpec(), mesh=mesh), which checks that."
        )


def _may_span_processes(mesh: AnyMesh) -> bool:
    return (
        distributed.spans_processes(mesh) if isinstance(mesh, Mesh) else mesh.size > jax.local_device_count()
    )


def _is_on_no_mesh(array: Any) -> bool:
    """Returns whether an array is, or was computed from, one that each process gave to `jit` for itself."""
    if isinstance(array, FlatArray):
        return False
    if not isinstance(array, jax.core.Tracer):
        return is_own_copy(array)
    sources = jit_arguments_behind(array)
    return any(source.sharding.mesh.empty and source.shape and not could_be_key(source) for source in sources)


def _check_agreement(arrays: Any, own: list[int], is_shared: bool) -> None:
    """Raises unless all processes have equal shapes, and equal values for the devices' shares that they share."""
    leaves = jax.tree.leaves_with_path(arrays)
    shapes = ", ".join(
        f"rows{jax.tree_util.keystr(path)} {values.dtype}{list(values.shape)}" for path, values in leaves
    )
    parts = [np.array_split(np.atleast_1d(values), len(own)) for _, values in leaves] if is_shared else []
    sums = {share: checksum(each) for share, each in zip(own, zip(*parts, strict=True), strict=False)}
    found = [json.loads(text) for text in distributed.exchange(json.dumps([shapes, sums]))]
    first_sums: dict[str, int] = {}
    for process, (their_shapes, their_sums) in enumerate(found):
        if their_shapes != found[0][0]:
            raise TrainingError(
                f"sx.global_batch needs equal shapes in all processes, but process 0 has {found[0][0]} and process "
                f"{process} has {their_shapes}. Pad the shorter batch, and mask the extra rows out of the loss."
            )
        if any(first_sums.setdefault(share, value) != value for share, value in their_sums.items()):
            raise TrainingError(
                f"Process {process} gave sx.global_batch other rows than a process that holds the same share of the "
                "batch. Processes that differ only along axes outside `axes` must load the same rows."
            )
