"""Resolving a layout into the placement of one shape on one mesh, or into an error that says why it does not fit."""

import dataclasses
from collections.abc import Sequence

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from shardax.errors import LayoutError
from shardax.geometry.box import Shape, checked_shape
from shardax.layouts.features import AxisNames
from shardax.layouts.kinds import Axes, Flat, Ragged, Split
from shardax.layouts.placement import (
    Placement,
    Splits,
    device_count,
    mesh_axes_in,
    spec_of,
    spec_or_none,
    splits_of,
)


def placement_under(
    shape: Shape,
    layout: Split | None,
    mesh: Mesh | AbstractMesh | None,
    names: AxisNames | None,
    grain: Shape | None,
) -> tuple[Placement, tuple[str, ...]]:
    """Returns the placement of `shape` under `layout`, and the named axes that `Axes` had to replicate.

    Args:
        names: The names of the array's last axes.
        grain: For each axis, the number of elements that no cut may separate.
    """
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
        flat = dataclasses.replace(flat, within=spec_or_none(splits))
    spec = split if flat is None and isinstance(split, PartitionSpec) else spec_of(splits)
    placement = Placement(shape, NamedSharding(mesh, spec), flat)
    checked_shape(placement.buffer_shape)
    return placement, uncut


def _checked_device_count(axes: Sequence[str], mesh: Mesh | AbstractMesh) -> int:
    for axis in axes:
        if axis not in mesh.shape:
            raise LayoutError(f"the mesh has no axis {axis!r}. Its axes are {dict(mesh.shape)}.")
    return device_count(mesh, axes)


def _spec_splits(shape: Shape, spec: PartitionSpec, mesh: Mesh | AbstractMesh, grain: Shape) -> Splits:
    splits = splits_of(spec, len(shape))
    if len(splits) > len(shape):
        raise LayoutError(f"{spec} has more axes than the shape {shape}. Give it a layout of its own.")
    used = mesh_axes_in(splits)
    if len(set(used)) < len(used):
        raise LayoutError(f"{spec} uses a mesh axis twice. Each may split one axis of the array.")
    for axis, axes in enumerate(splits):
        count = _checked_device_count(axes, mesh)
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
    shape: Shape, layout: Axes, mesh: Mesh | AbstractMesh, names: AxisNames | None, grain: Shape
) -> tuple[Splits, tuple[str, ...]]:
    mapping = dict(layout.mapping)
    counts = {name: _checked_device_count(axes, mesh) for name, axes in mapping.items()}
    # Names align from the right, as stacking layers adds axes in front.
    names = names or ()
    aligned: AxisNames = ((None,) * len(shape) + names)[len(names) :]
    splits: list[tuple[str, ...]] = []
    uncut = []
    for size, step, name in zip(shape, grain, aligned, strict=True):
        axes = mapping.get(name, ())
        if not set(axes).isdisjoint(mesh_axes_in(splits)):
            axes = ()
        elif axes and counts[name] > 1 and size % (counts[name] * step):
            axes = ()
            uncut.append(name)
        splits.append(axes)
    return tuple(splits), tuple(uncut)


def _check_flat(shape: Shape, layout: Flat | Ragged, mesh: Mesh | AbstractMesh, splits: Splits) -> None:
    world = _checked_device_count(layout.axes, mesh)
    if isinstance(layout, Ragged) and len(layout.units) != world:
        raise LayoutError(f"{layout} has {len(layout.units)} units for {world} devices. Give one for each.")
    if layout.keep > len(shape):
        raise LayoutError(
            f"{layout} keeps more axes than the shape {shape} has. Give it a layout of its own."
        )
    shared = set(layout.axes).intersection(mesh_axes_in(splits))
    if shared:
        raise LayoutError(f"{layout} both splits and flattens over {sorted(shared)}. Use two mesh axes.")


def part_placement(logical: Placement, shape: Shape, follows: tuple[int | None, ...]) -> Placement:
    """Returns the placement of a composite's part, each of whose axes `follows` a logical axis or none."""
    if not isinstance(logical.sharding, NamedSharding):
        return Placement(shape, logical.sharding)
    wanted = (() if axis is None else logical.splits[axis] for axis in follows)
    mesh = logical.sharding.mesh
    splits = tuple(
        () if size % _checked_device_count(axes, mesh) else axes
        for size, axes in zip(shape, wanted, strict=True)
    )
    flat = logical.flat
    if flat is not None:
        flat = dataclasses.replace(flat, within=spec_or_none(splits))
    return Placement(shape, logical.sharding.update(spec=spec_of(splits)), flat)
