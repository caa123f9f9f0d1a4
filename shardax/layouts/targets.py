"""What each leaf of a tree becomes under the layouts that the user gave, before any value exists."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from shardax.errors import GeometryError, LayoutError, ShardaxError, raise_all
from shardax.geometry.box import Shape, checked_shape
from shardax.layouts.ambient_mesh import ambient_mesh
from shardax.layouts.composite import Composite
from shardax.layouts.features import Features
from shardax.layouts.flat_array import buffer_of, placed, placement_of
from shardax.layouts.globs import match_layouts
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.kinds import Axes, Flat, InMemory, Layout, Layouts, Ragged, Split, split_of
from shardax.layouts.placement import Placement, Splits, spec_of, splits_of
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
    dtypes: dict[str, Any]
    uncut: tuple[str, ...] = ()
    composite: Composite | None = None

    def assemble(self, buffers: Mapping[str, Any]) -> Any:
        """Returns the leaf's value, from the global buffer of each part."""
        parts = {name: placed(buffers[name], placement) for name, placement in self.placements.items()}
        if self.composite is None:
            return parts[WHOLE]
        sharding = self.logical.in_memory(host=False).sharding
        return self.composite.with_parts(parts, sharding if isinstance(sharding, NamedSharding) else None)

    def abstract(self) -> Any:
        """Returns the leaf's value with a `ShapeDtypeStruct` for each buffer."""
        return self.assemble(
            {
                name: jax.ShapeDtypeStruct(
                    part.buffer_shape, self.dtypes[name], sharding=part.buffer_sharding
                )
                for name, part in self.placements.items()
            }
        )


def parts_of(value: Any) -> dict[str, Any]:
    """Returns the plain or flat arrays that make up a leaf's value."""
    return value.parts() if isinstance(value, Composite) else {WHOLE: value}


def is_abstract(value: Any) -> bool:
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
    found: list[ShardaxError] = [] if problems is None else problems
    if mesh is not None and not isinstance(mesh, (Mesh, AbstractMesh)):
        raise LayoutError(f"`mesh` must be a jax.sharding.Mesh or AbstractMesh, but got {mesh!r}.")
    ambient = ambient_mesh()
    chosen = None if layouts is None else match_layouts(leaves, layouts, found)
    if chosen is not None and mesh is None:
        mesh = _mesh_in(chosen) or ambient or _mesh_in([current_layout(leaf.value)[1] for leaf in leaves])
    shared: dict[Any, Target] = {}
    targets = []
    for index, leaf in enumerate(leaves):
        value = leaf.value
        given = None if chosen is None else chosen[index]
        layout = split_of(given)
        on = mesh
        if keeps := layout is None:
            layout, on = _kept_layout(value, mesh, ambient)
        memory: Any = getattr(given, "memory", None)
        if memory is None and (keeps or not isinstance(layout, Sharding)) and lies_on_host(value):
            memory = "host"
        kind = _composite_kind(value) if isinstance(value, Composite) else leaf.dtype
        # A table's layouts outlive the loop, and hashing them for each leaf is slow.
        key = (leaf.shape, kind, leaf.axes, leaf.role, memory, (layout, on) if keeps else id(layout))
        if key not in shared:
            if on is None and leaf.role == "state" and isinstance(layout, PartitionSpec):
                layout = None
            try:
                shared[key] = target_of(leaf, InMemory(memory, layout) if memory else layout, on)
            except (LayoutError, GeometryError) as error:
                problem = type(error)(f"{leaf.path or 'The array'}: {error}")
                if on is None and isinstance(layout, (PartitionSpec, Axes, Flat, Ragged)):
                    raise problem from None  # a missing mesh is one mistake, not one for each leaf
                found.append(problem)
                targets.append(Target(None, Placement(()), {}, {}))
                continue
        targets.append(shared[key])
    if problems is None:
        raise_all(found)
    return targets


def target_of(leaf: Leaf, layout: Layout | None, mesh: AnyMesh | None) -> Target:
    """Returns the target of one leaf under one layout."""
    shape = checked_shape(leaf.shape)
    composite = leaf.value if isinstance(leaf.value, Composite) else None
    split = split_of(layout)
    names = leaf.axes
    if composite is not None and composite.features is not None:
        split = _for_matrix(split, composite.features, len(shape))
        names = names and composite.features.matrix_names(names)
    logical, uncut = _resolve(shape, split, mesh, names, composite.grain() if composite else None)
    if isinstance(layout, InMemory):
        logical = logical.in_memory(layout.memory == "host")
        if layout.memory == "host" and not logical.is_on_host:
            raise LayoutError("These devices have no host memory. For absent GPUs, shard on an AbstractMesh.")
    if composite is None:
        return Target(layout, logical, {WHOLE: logical}, {WHOLE: leaf.dtype}, uncut)
    parts = composite.parts()
    follows = composite.part_axes()
    placements = {
        name: _part_placement(logical, tuple(part.shape), follows[name]) for name, part in parts.items()
    }
    dtypes = {name: part.dtype for name, part in parts.items()}
    # Holding only shapes lets the caller free the arrays while the target lives.
    shapes = {name: jax.ShapeDtypeStruct(part.shape, part.dtype) for name, part in parts.items()}
    return Target(layout, logical, placements, dtypes, uncut, composite.with_parts(shapes, None))


def current_layout(value: Any) -> tuple[Flat | Ragged | None, Sharding | None]:
    """Returns how a leaf's value is flattened, if it is, and how its logical axes are split."""
    placement = placement_of(next(iter(parts_of(value).values())))
    if not isinstance(value, Composite) or value.sharding is None:
        return placement.flat, placement.sharding
    spec = value.sharding.spec
    flat = placement.flat and dataclasses.replace(placement.flat, within=spec if any(spec) else None)
    return flat, value.sharding


def lies_on_host(value: Any) -> bool:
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
    value: Any, mesh: AnyMesh | None, ambient: AnyMesh | None
) -> tuple[Split | None, AnyMesh | None]:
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


def _padded_if_uneven(value: Any, spec: PartitionSpec, mesh: AnyMesh | None) -> Split:
    """Returns `spec`, or the flat layout that it may have come from if `mesh` does not divide its rows."""
    splits = splits_of(spec, len(value.shape))
    rows = next((axis for axis, axes in enumerate(splits) if axes), None)
    if rows is None or mesh is None or isinstance(value, Composite):
        return spec
    if value.shape[rows] % math.prod(mesh.shape.get(axis, 1) for axis in splits[rows]) == 0:
        return spec
    return Flat(splits[rows], keep=rows, within=spec_of(((),) * (rows + 1) + splits[rows + 1 :]))


def _mesh_in(layouts: Sequence[Any]) -> AnyMesh | None:
    splits = map(split_of, layouts)
    return next((layout.mesh for layout in splits if isinstance(layout, NamedSharding)), None)


def _composite_kind(value: Composite) -> Any:
    parts = value.parts()
    shapes = {name: jax.ShapeDtypeStruct(part.shape, part.dtype) for name, part in parts.items()}
    return jax.tree.structure(value.with_parts(shapes, None)), tuple(shapes.values())


def _resolve(
    shape: Shape,
    layout: Split | None,
    mesh: AnyMesh | None,
    names: tuple[Any, ...] | None,
    grain: Shape | None,
) -> tuple[Placement, tuple[str, ...]]:
    grain = grain or (1,) * len(shape)
    if isinstance(layout, NamedSharding):
        _spec_splits(shape, layout.spec, layout.mesh, grain)
        return Placement(shape, layout), ()
    if layout is None or isinstance(layout, Sharding):
        if layout is not None and layout.num_devices > 1:
            raise LayoutError(f"a sharding over several devices must be a NamedSharding, but got {layout}.")
        return Placement(shape, layout), ()
    if mesh is None:
        raise LayoutError(f"the layout {layout} needs a mesh. Pass `mesh=`.")
    flat = layout if isinstance(layout, (Flat, Ragged)) else None
    split = layout.within if isinstance(layout, (Flat, Ragged)) else layout
    uncut: tuple[str, ...] = ()
    if isinstance(split, Axes):
        splits, uncut = _named_splits(shape, split, mesh, names, grain)
    else:
        splits = _spec_splits(shape, PartitionSpec() if split is None else split, mesh, grain)
    if flat is not None:
        _check_flat(shape, flat, mesh, splits)
        # Placements that hold the same elements compare equal, however their layouts were written.
        flat = dataclasses.replace(flat, within=spec_of(splits) if any(splits) else None)
    spec = split if flat is None and isinstance(split, PartitionSpec) else spec_of(splits)
    placement = Placement(shape, NamedSharding(mesh, spec), flat)
    checked_shape(placement.buffer_shape)
    return placement, uncut


def _device_count(axes: Sequence[str], mesh: AnyMesh) -> int:
    for axis in axes:
        if axis not in mesh.shape:
            raise LayoutError(f"the mesh has no axis {axis!r}. Its axes are {dict(mesh.shape)}.")
    return math.prod(mesh.shape[axis] for axis in axes)


def _spec_splits(shape: Shape, spec: PartitionSpec, mesh: AnyMesh, grain: Shape) -> Splits:
    splits = splits_of(spec, len(shape))
    if len(splits) > len(shape):
        raise LayoutError(f"{spec} has more axes than the shape {shape}. Give it a layout of its own.")
    used = [axis for axes in splits for axis in axes]
    if len(set(used)) < len(used):
        raise LayoutError(f"{spec} uses a mesh axis twice. Each may split one axis of the array.")
    for axis, axes in enumerate(splits):
        count = _device_count(axes, mesh)
        if count > 1 and shape[axis] % (count * grain[axis]):
            steps = shape[axis] // grain[axis]
            fitting = [n for n in range(1, min(steps, 4 * count) + 1) if steps % n == 0] or [1]
            unit = f" in steps of {grain[axis]}" if grain[axis] > 1 else ""
            raise LayoutError(
                f"{spec} cannot cut axis {axis} of {shape} into {count} equal pieces{unit}. Device counts "
                f"that work include {fitting}; Flat and Axes work on any."
            )
    return splits


def _named_splits(
    shape: Shape, layout: Axes, mesh: AnyMesh, names: tuple[Any, ...] | None, grain: Shape
) -> tuple[Splits, tuple[str, ...]]:
    mapping = dict(layout.mapping)
    counts = {name: _device_count(axes, mesh) for name, axes in mapping.items()}
    # Names align from the right, as stacking layers adds axes in front.
    aligned: tuple[Any, ...] = ((None,) * len(shape) + (names or ()))[len(names or ()) :]
    splits: list[tuple[str, ...]] = []
    uncut = []
    for size, step, name in zip(shape, grain, aligned, strict=True):
        axes = mapping.get(name, ())
        if any(axis in taken for taken in splits for axis in axes):
            axes = ()
        elif axes and counts[name] > 1 and size % (counts[name] * step):
            axes = ()
            uncut.append(name)
        splits.append(axes)
    return tuple(splits), tuple(uncut)


def _check_flat(shape: Shape, layout: Flat | Ragged, mesh: AnyMesh, splits: Splits) -> None:
    world = _device_count(layout.axes, mesh)
    if isinstance(layout, Ragged) and len(layout.units) != world:
        raise LayoutError(f"{layout} has {len(layout.units)} units for {world} devices. Give one for each.")
    if layout.keep > len(shape):
        raise LayoutError(
            f"{layout} keeps more axes than the shape {shape} has. Give it a layout of its own."
        )
    if shared := set(layout.axes).intersection(axis for axes in splits for axis in axes):
        raise LayoutError(f"{layout} both splits and flattens over {sorted(shared)}. Use two mesh axes.")


def _part_placement(logical: Placement, shape: Shape, follows: tuple[int | None, ...]) -> Placement:
    if not isinstance(logical.sharding, NamedSharding):
        return Placement(shape, logical.sharding)
    wanted = (() if axis is None else logical.splits[axis] for axis in follows)
    mesh = logical.sharding.mesh
    splits = tuple(
        () if size % _device_count(axes, mesh) else axes for size, axes in zip(shape, wanted, strict=True)
    )
    flat = logical.flat and dataclasses.replace(logical.flat, within=spec_of(splits) if any(splits) else None)
    return Placement(shape, logical.sharding.update(spec=spec_of(splits)), flat)
