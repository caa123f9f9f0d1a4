"""`global_batch`: one batch from the rows that each process has loaded, and the check that a step got one."""

import json
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardax import distributed
from shardax.aliases import Tree
from shardax.dtypes import checked_cast
from shardax.errors import TrainingError
from shardax.jaxpr.tracers import jit_arguments_behind
from shardax.layouts.ambient_mesh import is_tracing
from shardax.layouts.flat_array import FlatArray, PlainOrFlat
from shardax.layouts.host_copies import checksum, is_own_copy
from shardax.layouts.placement import Splits, device_count, mesh_axes_in, spec_of, splits_of
from shardax.layouts.targets import AnyMesh
from shardax.training.arguments import Arguments, could_be_key

Rows = TypeVar("Rows")


def global_batch(rows: Rows, mesh: Mesh, axes: str | Sequence[str] | PartitionSpec | None = None) -> Rows:
    """Joins the `rows` of all processes into one batch that is split over devices. No row leaves its process.

        batch = sx.global_batch(next(own_loader), mesh)

    Args:
        rows: A pytree of arrays that lead with the rows. Every process must give as many.
        mesh: The model's mesh.
        axes: The mesh axes that split the rows; by default all. Leave out those of tensor parallelism. A spec such
            as `P("fsdp", "seq")` also splits each row along its length. Processes that differ only along axes
            that do not split the rows must give the same whole rows.

    Raises:
        TrainingError: in every process, if their rows differ where they must agree. Every process must call this.
    """
    splits = _splits(mesh, axes)
    world = device_count(mesh, splits[0])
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
            () if size % device_count(mesh, names) else names
            for size, names in zip(shape, splits, strict=False)
        )
        return jax.make_array_from_process_local_data(NamedSharding(mesh, spec_of(even)), values, shape)

    return jax.tree.map_with_path(joined, arrays)


def _splits(mesh: Mesh, axes: str | Sequence[str] | PartitionSpec | None) -> Splits:
    """Returns the mesh axes that split each leading axis of the batch."""
    if isinstance(axes, PartitionSpec):
        splits = splits_of(axes, 1)
    elif axes is None:
        splits = (mesh.axis_names,)
    elif isinstance(axes, str):
        splits = ((axes,),)
    else:
        splits = (tuple(axes),)
    for name in mesh_axes_in(splits):
        if name not in mesh.axis_names:
            raise TrainingError(f"The mesh has no axis {name!r}. Its axes are {dict(mesh.shape)}.")
    return splits


def check_global(arguments: Arguments) -> None:
    """Raises if a step on several processes gets rows or trained weights of which each process has its own."""
    mesh = arguments.roles.mesh
    if jax.process_count() == 1 or mesh is None or not _may_span_processes(mesh):
        return
    arrays = arguments.tree.arrays
    inputs = [
        at for at, array in enumerate(arrays) if at not in arguments.weights and not could_be_key(array)
    ]
    suspects = [at for at in (*inputs, *arguments.trained) if arrays[at].shape and _is_on_no_mesh(arrays[at])]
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
    if isinstance(mesh, Mesh):
        return distributed.spans_processes(mesh)
    return mesh.size > jax.local_device_count()


def _is_on_no_mesh(array: PlainOrFlat) -> bool:
    """Returns whether an array is, or was computed from, one that each process gave to `jit` for itself."""
    if isinstance(array, FlatArray):
        return False
    if not isinstance(array, jax.core.Tracer):
        return is_own_copy(array)
    sources = jit_arguments_behind(array)
    return any(source.sharding.mesh.empty and source.shape and not could_be_key(source) for source in sources)


def _check_agreement(arrays: Tree, own: list[int], is_shared: bool) -> None:
    """Raises unless all processes have equal shapes, and equal values in each share that several of them hold.

    Args:
        own: The numbers of the shares of the batch that this process's devices hold.
        is_shared: Whether any share is held by more than one process.
    """
    leaves = jax.tree.leaves_with_path(arrays)
    shapes = ", ".join(
        f"rows{jax.tree_util.keystr(path)} {values.dtype}{list(values.shape)}" for path, values in leaves
    )
    checksums = {}
    if is_shared:
        by_array = [np.array_split(np.atleast_1d(values), len(own)) for _, values in leaves]
        for index, share in enumerate(own):
            checksums[share] = checksum([shares[index] for shares in by_array])
    reports = [json.loads(text) for text in distributed.exchange(json.dumps([shapes, checksums]))]
    first_shapes, _ = reports[0]
    first_sums: dict[str, int] = {}
    for process, (their_shapes, their_sums) in enumerate(reports):
        if their_shapes != first_shapes:
            raise TrainingError(
                f"sx.global_batch needs equal shapes in all processes, but process 0 has {first_shapes} and process "
                f"{process} has {their_shapes}. Pad the shorter batch, and mask the extra rows out of the loss."
            )
        if any(first_sums.setdefault(share, value) != value for share, value in their_sums.items()):
            raise TrainingError(
                f"Process {process} gave sx.global_batch other rows than a process that holds the same share of the "
                "batch. Processes that differ only along axes outside `axes` must load the same rows."
            )
