"""What each leaf of a tree becomes under the layouts that the user gave, before any value exists."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from shardax.errors import GeometryError, LayoutError, ShardaxError, raise_all
from shardax.geometry.box import checked_shape
from shardax.layouts.ambient_mesh import ambient_mesh
from shardax.layouts.composite import Composite
from shardax.layouts.features import Features
from shardax.layouts.flat_array import AnyArray, LeafValue, buffer_of, placed, placement_of
from shardax.layouts.globs import match_layouts
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.kinds import Axes, Flat, InMemory, Layout, Layouts, Ragged, Split, split_of
from shardax.layouts.placement import Placement, spec_of, splits_of
from shardax.layouts.resolution import part_placement, placement_under
from shardax.layouts.trees import Leaf

AnyMesh = Mesh | AbstractMesh

WHOLE = ""
"""The name of the only part of a leaf that is no composite."""


@dataclass(frozen=True, eq=False)
class Target:
    """Where one leaf goes. Leaves of equal shape, dtype and layout share a target.

    Attributes:
        layout: The layout that was chosen, or None for the default device.
        logical: The placement of the logical array. A composite's parts have their own.
        placements: The placement of each part.
        dtypes: The dtype of each part.
        uncut: The named axes that `Axes` asked to split but had to replicate.
        composite: For a composite, one of the right kind.
    """

    layout: Layout | None
    logical: Placement
    placements: dict[str, Placement]
    dtypes: dict[str, Any]  # NumPy's, or that of a PRNG key
    uncut: tuple[str, ...] = ()
    composite: Composite | None = None

    def assemble(self, buffers: Mapping[str, AnyArray]) -> LeafValue:
        """Returns the leaf's value, from the global buffer of each part."""
        parts = {name: placed(buffers[name], placement) for name, placement in self.placements.items()}
        if self.composite is None:
            return parts[WHOLE]
        sharding = self.logical.in_memory(host=False).sharding
        return self.composite.with_parts(parts, sharding if isinstance(sharding, NamedSharding) else None)

    def abstract(self) -> LeafValue:
        """Returns the leaf's value with a `ShapeDtypeStruct` for each buffer."""
        buffers = {
            name: jax.ShapeDtypeStruct(part.buffer_shape, self.dtypes[name], sharding=part.buffer_sharding)
            for name, part in self.placements.items()
        }
        return self.assemble(buffers)


def parts_of(value: LeafValue) -> dict[str, LeafValue]:
    """Returns the plain or flat arrays that make up a leaf's value."""
    return value.parts() if isinstance(value, Composite) else {WHOLE: value}


def is_abstract(value: LeafValue) -> bool:
    """Returns whether a leaf's value is shapes alone."""
    return any(isinstance(buffer_of(part), jax.ShapeDtypeStruct) for part in parts_of(value).values())


def targets_of(
    leaves: Sequence[Leaf],
    layouts: Layouts | None,
    mesh: AnyMesh | None,
    problems: list[ShardaxError] | None = None,
) -> list[Target]:
    """Returns each leaf's target. With `layouts=None` a leaf keeps its layout, on `mesh` if one is given.

    What does not fit is raised at once, or added to `problems` if the caller collects them.
    """
    errors: list[ShardaxError] = [] if problems is None else problems
    if mesh is not None and not isinstance(mesh, (Mesh, AbstractMesh)):
        raise LayoutError(f"`mesh` must be a jax.sharding.Mesh or AbstractMesh, but got {mesh!r}.")
    ambient = ambient_mesh()
    chosen: Sequence[Layout | None] = [None] * len(leaves)
    if layouts is not None:
        chosen = match_layouts(leaves, layouts, errors)
        if mesh is None:
            mesh = _default_mesh(leaves, chosen, ambient)

    shared: dict[Hashable, Target] = {}
    targets = []
    for leaf, requested in zip(leaves, chosen, strict=True):
        request = _request_for(leaf, requested, mesh, ambient)
        key = _sharing_key(leaf, request)
        target = shared.get(key)
        if target is None:
            target = _checked_target(leaf, request, errors)
        if target is None:
            targets.append(Target(None, Placement(()), {}, {}))  # keeps the list in step with the leaves
        else:
            shared[key] = target
            targets.append(target)
    if problems is None:
        raise_all(errors)
    return targets


class _Request(NamedTuple):
    """The layout, the mesh and the memory that one leaf is to have."""

    layout: Split | None
    mesh: AnyMesh | None
    memory: Literal["host", "device"] | None
    keeps_layout: bool


def _default_mesh(
    leaves: Sequence[Leaf], chosen: Sequence[Layout | None], ambient: AnyMesh | None
) -> AnyMesh | None:
    """Returns the mesh that a layout names, or else the one that is set, or else the one that a leaf is on."""
    mesh = _mesh_in(chosen) or ambient
    if mesh:
        return mesh
    return _mesh_in([current_layout(leaf.value)[1] for leaf in leaves])


def _request_for(
    leaf: Leaf, requested: Layout | None, mesh: AnyMesh | None, ambient: AnyMesh | None
) -> _Request:
    """Fills in, from where the leaf is now, whatever the `requested` layout leaves open."""
    layout = split_of(requested)
    keeps_layout = layout is None
    if keeps_layout:
        layout, mesh = _kept_layout(leaf.value, mesh, ambient)
    return _Request(layout, mesh, _memory_for(leaf.value, requested), keeps_layout)


def _sharing_key(leaf: Leaf, request: _Request) -> Hashable:
    """Returns a key that is equal for leaves that can share one target."""
    value = leaf.value
    # A table's layouts outlive the keys, and hashing them for each leaf is slow.
    layout_key = (request.layout, request.mesh) if request.keeps_layout else id(request.layout)
    value_key = _composite_signature(value) if isinstance(value, Composite) else leaf.dtype
    return leaf.shape, value_key, leaf.axes, leaf.role, request.memory, layout_key


def _checked_target(leaf: Leaf, request: _Request, errors: list[ShardaxError]) -> Target | None:
    """Returns the leaf's target. If its layout does not fit, adds that to `errors` and returns None."""
    split = request.layout
    if request.mesh is None and leaf.role == "state" and isinstance(split, PartitionSpec):
        split = None
    try:
        layout = InMemory(request.memory, split) if request.memory else split
        return target_of(leaf, layout, request.mesh)
    except (LayoutError, GeometryError) as error:
        problem = type(error)(f"{leaf.path or 'The array'}: {error}")
        if request.mesh is None and isinstance(split, (PartitionSpec, Axes, Flat, Ragged)):
            raise problem from None  # a missing mesh is one mistake, not one for each leaf
        errors.append(problem)
        return None


def _memory_for(value: LeafValue, requested: Layout | None) -> Literal["host", "device"] | None:
    """Returns the memory that a leaf goes to, or None if that is left to its layout."""
    if isinstance(requested, InMemory):
        return requested.memory
    if not isinstance(requested, Sharding) and lies_on_host(value):
        return "host"
    return None


def target_of(leaf: Leaf, layout: Layout | None, mesh: AnyMesh | None) -> Target:
    """Returns the target of one leaf under one layout."""
    shape = checked_shape(leaf.shape)
    composite = leaf.value if isinstance(leaf.value, Composite) else None
    split = split_of(layout)
    names = leaf.axes
    if composite is not None and composite.features is not None:
        split = _for_matrix(split, composite.features, len(shape))
        if names:
            names = composite.features.matrix_names(names)
    logical, uncut = placement_under(shape, split, mesh, names, composite.grain() if composite else None)
    if isinstance(layout, InMemory):
        logical = logical.in_memory(layout.memory == "host")
        if layout.memory == "host" and not logical.is_on_host:
            raise LayoutError("These devices have no host memory. For absent GPUs, shard on an AbstractMesh.")
    if composite is None:
        return Target(layout, logical, {WHOLE: logical}, {WHOLE: leaf.dtype}, uncut)
    parts = composite.parts()
    follows = composite.part_axes()
    placements = {
        name: part_placement(logical, tuple(part.shape), follows[name]) for name, part in parts.items()
    }
    dtypes = {name: part.dtype for name, part in parts.items()}
    # Holding only shapes lets the caller free the arrays while the target lives.
    shapes = {name: jax.ShapeDtypeStruct(part.shape, part.dtype) for name, part in parts.items()}
    return Target(layout, logical, placements, dtypes, uncut, composite.with_parts(shapes, None))


def current_layout(value: LeafValue) -> tuple[Flat | Ragged | None, Sharding | None]:
    """Returns how a leaf's value is flattened, if it is, and how its logical axes are split."""
    placement = placement_of(next(iter(parts_of(value).values())))
    if not isinstance(value, Composite) or value.sharding is None:
        return placement.flat, placement.sharding
    spec = value.sharding.spec
    flat = placement.flat
    if flat is not None:
        flat = dataclasses.replace(flat, within=spec if any(spec) else None)
    return flat, value.sharding


def lies_on_host(value: LeafValue) -> bool:
    """Returns whether a leaf's value is in host memory."""
    return any(is_on_host(buffer_of(part)) for part in parts_of(value).values())


def _for_matrix(layout: Any, features: Features, ndim: int) -> Any:
    """Returns a layout that was written for a kernel of more axes, for its matrix."""
    if isinstance(layout, (Flat, Ragged)):
        return dataclasses.replace(layout, within=_for_matrix(layout.within, features, ndim))
    if isinstance(layout, NamedSharding):
        return layout.update(spec=_for_matrix(layout.spec, features, ndim))
    if not isinstance(layout, PartitionSpec) or not ndim < len(layout) <= ndim + features.ndim - 2:
        return layout
    return spec_of(features.matrix_splits(splits_of(layout, ndim + features.ndim - 2)))


def _kept_layout(
    value: LeafValue, mesh: AnyMesh | None, ambient: AnyMesh | None
) -> tuple[Split | None, AnyMesh | None]:
    """Returns the layout and the mesh of a leaf that keeps its layout, on `mesh` if one is given."""
    flat, sharding = current_layout(value)
    if not isinstance(sharding, NamedSharding):
        if mesh is not None:
            return PartitionSpec(), mesh
        # What was made without a device, such as a step count, must stay free to join any mesh.
        is_free = isinstance(value, jax.Array) and sharding is not None and not value.committed
        return None if is_free else sharding, None
    if mesh is None:
        # Under `jax.set_mesh`, eval_shape gives shardings on the abstract form of the mesh.
        stands_in = isinstance(sharding.mesh, AbstractMesh) and ambient is not None
        mesh = ambient if stands_in else sharding.mesh
    if flat is not None or mesh is sharding.mesh:
        return flat or sharding, mesh
    return _padded_if_uneven(value, sharding.spec, mesh), mesh


def _padded_if_uneven(value: LeafValue, spec: PartitionSpec, mesh: AnyMesh | None) -> Split:
    """Returns `spec`, or the flat layout that it may have come from if `mesh` does not divide its rows."""
    splits = splits_of(spec, len(value.shape))
    rows = next((axis for axis, axes in enumerate(splits) if axes), None)
    if rows is None or mesh is None or isinstance(value, Composite):
        return spec
    if value.shape[rows] % math.prod(mesh.shape.get(axis, 1) for axis in splits[rows]) == 0:
        return spec
    return Flat(splits[rows], keep=rows, within=spec_of(((),) * (rows + 1) + splits[rows + 1 :]))


def _mesh_in(layouts: Sequence[Layout | None]) -> AnyMesh | None:
    splits = map(split_of, layouts)
    return next((layout.mesh for layout in splits if isinstance(layout, NamedSharding)), None)


def _composite_signature(value: Composite) -> Hashable:
    parts = value.parts()
    shapes = {name: jax.ShapeDtypeStruct(part.shape, part.dtype) for name, part in parts.items()}
    return jax.tree.structure(value.with_parts(shapes, None)), tuple(shapes.values())
