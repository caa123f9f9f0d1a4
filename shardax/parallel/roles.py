"""What each axis of a mesh does in a step. It is found once, from the layouts and the batch."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax

from shardax.errors import TrainingError
from shardax.layouts.ambient_mesh import mesh_as_set
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.placement import device_count
from shardax.layouts.targets import AnyMesh, parts_of
from shardax.layouts.tree_moves import logical_splits, tiling_axes
from shardax.layouts.trees import Leaf

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Roles:
    """The mesh axes by their jobs. Those with none do tensor parallelism, which is left to the compiler.

    Attributes:
        rows: They split the batch's rows. Every axis of a flat layout is among these or `sequence`.
        sequence: They split each row along its length.
        experts: They split the experts, which stay where they are while tokens travel to them.
        row_count: How many rows the function is given, if that is known.
    """

    mesh: AnyMesh | None = None
    rows: Axes = ()
    sequence: Axes = ()
    experts: Axes = ()
    row_count: int | None = None

    @property
    def tokens(self) -> Axes:
        """The axes whose devices have tokens of their own."""
        return self.rows + self.sequence

    @property
    def mesh_as_set(self) -> AnyMesh:
        assert self.mesh is not None
        return mesh_as_set(self.mesh)

    def devices(self, axes: Iterable[str]) -> int:
        """Returns the number of devices along `axes`."""
        return 1 if self.mesh is None else device_count(self.mesh, axes)


_current: contextvars.ContextVar[Roles | None] = contextvars.ContextVar("roles", default=None)


def current_roles() -> Roles | None:
    """Returns the roles of the step that is being traced, if one is."""
    return _current.get()


@contextlib.contextmanager
def using_roles(roles: Roles) -> Iterator[None]:
    """Sets the roles while a step is traced. They choose how it is split, and change no result."""
    token = _current.set(roles)
    try:
        yield
    finally:
        _current.reset(token)


def is_on_one_device() -> bool:
    """Returns whether this code runs on each device by itself, in a `shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def flat_mesh(values: Iterable[object]) -> AnyMesh | None:
    """Returns the mesh of the flat weights among `values`, if there are any."""
    found = list(dict.fromkeys(array.placement.mesh for array in _flat_arrays(values)))
    # A traced array shows only the abstract form of its mesh.
    stand_ins = [mesh.abstract_mesh for mesh in found if isinstance(mesh, jax.sharding.Mesh)]
    meshes = [mesh for mesh in found if mesh not in stand_ins]
    if len(meshes) > 1:
        raise TrainingError(
            f"The parameters lie on different meshes, {meshes[0]} and {meshes[1]}. Move them to one with "
            "sx.shard(model, layouts, mesh=mesh)."
        )
    return meshes[0] if meshes else None


def find_roles(
    weights: Sequence[Leaf], mesh: AnyMesh, rows: Axes | None = None, sequence: Axes = ()
) -> Roles:
    """Returns the roles under the layouts of `weights`.

    Args:
        rows: The axes that a `batch_spec` names for the rows. By default all that do no tensor parallelism.
        sequence: Those that it names for the length.
    """
    values = [leaf.value for leaf in weights]
    flattening = {axis for array in _flat_arrays(values) for axis in array.placement.flat_axes}
    if rows is None:
        tiling = tiling_axes(values)
        rows = tuple(axis for axis in mesh.axis_names if axis in flattening or axis not in tiling)
    rows += tuple(axis for axis in mesh.axis_names if axis in flattening and axis not in rows + sequence)
    return Roles(mesh, rows, sequence, _expert_axes(weights))


def _flat_arrays(values: Iterable[object]) -> Iterator[FlatArray]:
    for value in values:
        for part in parts_of(value).values():
            if isinstance(part, FlatArray):
                yield part


def _expert_axes(weights: Sequence[Leaf]) -> Axes:
    """Returns the mesh axes that split the experts, if all their weights agree on that."""
    experts = (leaf for leaf in weights if leaf.axes and leaf.axes[0] == "experts" and leaf.shape)
    found = {logical_splits(leaf.value)[0] for leaf in experts}
    return found.pop() if len(found) == 1 else ()
