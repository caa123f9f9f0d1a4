"""Sorting a loss function's arguments into weights, state, keys and batch, and choosing the mesh axes."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from shardax.errors import ShardaxWarning, TrainingError
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.placement import Splits, splits_of
from shardax.layouts.targets import AnyMesh, parts_of
from shardax.layouts.trees import Leaf, Rebuild, dotted, flatten
from shardax.parallel.gathers import buffer_splits
from shardax.parallel.layer_shards import is_mutable
from shardax.training.step_options import BatchSpec, Options
from shardax.training.wrt import selected_leaves

_MODEL, _NAMED = 0, 2  # the first key of a leaf of `(model, args, kwargs)`


@dataclass(frozen=True)
class Rows:
    """How one batch array is split: over devices by `splits`, and into microbatches along `axis`.

    A microbatch is a run of one device's rows. Of the whole batch it is `dealt`: every nth row, so that
    no row leaves its device.
    """

    splits: Splits
    axis: int
    local_shape: tuple[int, ...]
    dealt: bool

    def in_microbatches(self, array: jax.Array, count: int) -> jax.Array:
        """`array` with a leading axis over `count` microbatches."""
        at = self.axis + self.dealt
        return jnp.moveaxis(array.reshape(*self.local_shape[:at], count, *self.local_shape[at:]), at, 0)

    def joined(self, stacked: jax.Array) -> jax.Array:
        """The inverse of `in_microbatches`, for any array that `fits`."""
        shape = list(stacked.shape[1:])
        shape[self.axis] *= len(stacked)
        return jnp.moveaxis(stacked, 0, self.axis + self.dealt).reshape(shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of `shape` has an entry for each of one microbatch's rows."""
        cut = [axis for axis, axes in enumerate(self.splits) if axes or axis == self.axis]
        return all(axis < len(shape) and shape[axis] == self.local_shape[axis] for axis in cut)


@dataclass(frozen=True)
class Arguments:
    """The leaves of `(model, args, kwargs)`. The lists and `rows` hold indices into `leaves`.

    Attributes:
        trained: The weights that get a gradient.
        frozen: The other weights.
        state: The Variables that the loss may update, such as RNG counters and batch statistics.
        keys: The PRNG keys, which get a stream of their own on each device. One may be state too.
        shared: The arguments that every device sees whole.
        batch_axes: The mesh axes that the batch is split over.
        manual_axes: Those and the axes of flat layouts. Any other axis is left to the compiler, and
            all are if the loss sees the whole batch.
        spread: If it does, how the compiler is asked to split each batch array.
    """

    leaves: list[Leaf]
    rebuild: Rebuild
    trained: list[int]
    frozen: list[int]
    state: list[int]
    keys: list[int]
    shared: list[int]
    rows: dict[int, Rows]
    mesh: AnyMesh | None
    batch_axes: tuple[str, ...]
    manual_axes: tuple[str, ...]
    spread: dict[int, Splits]

    @property
    def batch_devices(self) -> int:
        """Among how many devices the batch is split."""
        return _device_count(self.mesh, self.batch_axes)


def sort_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Arguments:
    """Finds out what each leaf is, and checks the batch against the mesh."""
    leaves, rebuild = flatten((model, args, kwargs))
    leaves, spec = list(map(_as_array, leaves)), options.batch_spec
    selected = selected_leaves([leaf for leaf in leaves if leaf.keys[0] == _MODEL], model, options.wrt)
    trained, frozen, state, keys, shared, batch = ([] for _ in range(6))  # type: ignore[var-annotated]
    for index, leaf in enumerate(leaves):
        if not hasattr(leaf.value, "dtype"):
            continue  # a Python number stays one
        if _is_key(leaf):
            keys.append(index)
            state += [index] * is_mutable(leaf)
        elif index in selected:
            trained.append(index)
        elif is_mutable(leaf):
            state.append(index)
        elif _is_weight(leaf):
            frozen.append(index)
        else:
            (batch if leaf.shape else shared).append(index)

    weights = [leaves[index] for index in (*trained, *frozen, *state)]
    flat = [part for leaf in weights for part in parts_of(leaf.value).values() if isinstance(part, FlatArray)]
    mesh = _mesh_of(flat, leaves) if flat or spec is not None else None
    default = _unsplit_axes(mesh, weights) if flat else ()
    splits = {index: _batch_splits(leaves[index], spec, len(args), default) for index in batch}
    if spec is not None:
        shared += [index for index in batch if not any(splits[index])]
        splits = {index: found for index, found in splits.items() if any(found)}
    rows = {index: _rows(leaves[index], found, mesh, options) for index, found in splits.items()}
    if batch and not rows and options.microbatches > 1:
        warnings.warn(
            f"batch_spec splits no argument, so each of the {options.microbatches} microbatches is the whole "
            "batch again. Name a mesh axis for the rows, or use one microbatch.",
            ShardaxWarning,
            stacklevel=4,
        )
    if spec is None:
        _check_one_batch(
            [leaves[index] for index, found in rows.items() if found.local_shape != leaves[index].shape]
        )
    split = {axis for found in rows.values() for axes in found.splits for axis in axes}
    manual = split.union(*(part.placement.flat.axes for part in flat))  # type: ignore[union-attr]
    names = () if mesh is None or options.whole_batch else mesh.axis_names
    batch_axes, manual_axes = (tuple(axis for axis in names if axis in axes) for axes in (split, manual))
    spread = _spread(leaves, splits, mesh, spec) if options.whole_batch and mesh is not None else {}
    return Arguments(
        leaves, rebuild, trained, frozen, state, keys, shared, rows, mesh, batch_axes, manual_axes, spread
    )


def in_module(leaf: Leaf) -> bool:
    """Whether a leaf of the arguments is a Variable, or a bare array of an NNX module."""
    return leaf.variable is not None or leaf.relative != leaf.path


def name_of(leaf: Leaf) -> str:
    """The leaf's path as the caller of the loss function would write it."""
    return dotted((("model", "args", "kwargs")[leaf.keys[0]], *leaf.keys[1:]))


def _as_array(leaf: Leaf) -> Leaf:
    """A Python number that may be trained or updated becomes an array, as it does under `jit`."""
    is_parameter = leaf.keys[0] == _MODEL and isinstance(leaf.value, float) and not leaf.in_equinox
    if hasattr(leaf.value, "dtype") or not (is_parameter or leaf.variable is not None):
        return leaf
    role = "parameter" if is_parameter and leaf.variable is None else leaf.role
    return dataclasses.replace(leaf, value=jnp.asarray(leaf.value), role=role)


def _is_key(leaf: Leaf) -> bool:
    if isinstance(leaf.value, Composite) or isinstance(leaf.variable, nnx.RngCount):
        return False  # the counters of a stack of two layers would pass for a raw key
    raw = leaf.shape == (2,) and leaf.dtype == jnp.uint32
    typed = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    # An array of keys among the arguments has one for each row.
    return raw or (typed and (leaf.shape == () or _is_weight(leaf)))


def _is_weight(leaf: Leaf) -> bool:
    is_held = leaf.keys[0] == _MODEL or in_module(leaf) or leaf.in_equinox
    return is_held or isinstance(leaf.value, (FlatArray, Composite))


def _mesh_of(flat: Sequence[FlatArray], leaves: Sequence[Leaf]) -> AnyMesh:
    meshes = list(dict.fromkeys(part.placement.mesh for part in flat))
    if len(meshes) > 1:
        raise TrainingError(
            f"The parameters lie on different meshes, {meshes[0]} and {meshes[1]}. Move them to one with "
            "sx.shard(model, layouts, mesh=mesh)."
        )
    for leaf in leaves if not meshes else ():
        if isinstance(leaf.value, jax.Array):
            traced = isinstance(leaf.value, jax.core.Tracer)
            sharding = jax.typeof(leaf.value).sharding if traced else leaf.value.sharding
            meshes += [sharding.mesh] if isinstance(sharding, NamedSharding) else []
    meshes.append(jax.sharding.get_abstract_mesh())
    mesh = next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None)
    if mesh is None:
        raise TrainingError(
            "batch_spec needs a mesh, but the model is on none. Shard it with sx.shard first."
        )
    return mesh


def _unsplit_axes(mesh: AnyMesh | None, weights: Sequence[Leaf]) -> tuple[str, ...]:
    """The axes of flat layouts, and those that do no tensor parallelism."""
    flattening: set[str] = set()
    splitting: set[str] = set()
    for leaf in weights:
        if isinstance(leaf.value, Composite) and leaf.value.sharding is not None:
            splitting.update(*splits_of(leaf.value.sharding.spec, len(leaf.shape)))
        for part in parts_of(leaf.value).values():
            splitting.update(*buffer_splits(part))
            if isinstance(part, FlatArray):
                flattening.update(part.placement.flat.axes)  # type: ignore[union-attr]
    assert mesh is not None
    return tuple(axis for axis in mesh.axis_names if axis in flattening or axis not in splitting)


def _batch_splits(leaf: Leaf, spec: BatchSpec | None, positional: int, default: tuple[str, ...]) -> Splits:
    if spec is None:
        return (default,) + ((),) * (len(leaf.shape) - 1)
    if not isinstance(spec, PartitionSpec):
        if len(spec) != positional or leaf.keys[0] == _NAMED:
            raise TrainingError(
                f"batch_spec has {len(spec)} specs, so the loss takes as many positional arguments after the "
                f"model and no array by keyword, but it got {positional} and {name_of(leaf)}."
            )
        spec = spec[leaf.keys[1]]
    splits = splits_of(spec, len(leaf.shape))
    if any(splits[len(leaf.shape) :]):
        raise TrainingError(
            f"batch_spec {spec} has more axes than {name_of(leaf)}, of shape {leaf.shape}. "
            "Give one spec for each argument."
        )
    return splits[: len(leaf.shape)]


def _check_one_batch(cut: Sequence[Leaf]) -> None:
    """A table beside the batch, such as class weights, would be cut too and then indexed wrongly."""
    if other := next((leaf for leaf in cut if leaf.shape[0] != cut[0].shape[0]), None):
        raise TrainingError(
            f"{name_of(cut[0])} has {cut[0].shape[0]} rows and {name_of(other)} has {other.shape[0]}, but "
            "both would be split as the batch. Give `batch_spec` one spec for each argument, with "
            "PartitionSpec() for what every device needs whole, or use whole_batch=True and one microbatch."
        )


def _spread(leaves: list[Leaf], splits: dict[int, Splits], mesh: AnyMesh, spec: Any) -> dict[int, Splits]:
    """The splits to ask for when the loss sees the whole batch. They change no result."""
    if spec is not None or not splits:
        return splits
    # Tables and statistics come beside the batch, whose rows are taken to be those of the largest array.
    largest = max(splits, key=lambda index: math.prod(leaves[index].shape))
    count, axes = leaves[largest].shape[0], splits[largest][0]
    # An Explicit axis is part of an array's type, and so of what the loss means.
    typed = {axis for index in splits for held in buffer_splits(leaves[index].value) for axis in held}
    if idle := [a for a in axes if a in mesh.explicit_axes and a not in typed and mesh.shape[a] > 1]:
        warnings.warn(
            f"No argument is split over the Explicit mesh axes {idle}, so each of their devices computes the "
            "whole batch. Split it with jax.device_put or `batch_spec`, or pass batch_spec=PartitionSpec().",
            ShardaxWarning,
            stacklevel=5,
        )
    auto = tuple(axis for axis in axes if axis not in mesh.explicit_axes)
    return {index: (auto,) for index in splits if auto and leaves[index].shape[0] == count}


def _rows(leaf: Leaf, splits: Splits, mesh: AnyMesh | None, options: Options) -> Rows:
    first, microbatches = next((axis for axis, axes in enumerate(splits) if axes), 0), options.microbatches
    _device_count(mesh, [axis for axes in splits for axis in axes])
    splits = ((),) * len(splits) if options.whole_batch else splits
    local_shape = []
    for axis, (size, axes) in enumerate(zip(leaf.shape, splits, strict=True)):
        devices = _device_count(mesh, axes)
        pieces = devices * (microbatches if axis == first else 1)
        if size % pieces:
            steps = f" with {microbatches} microbatches each" if pieces > devices else ""
            parts = f"{devices} devices along {axes}{steps}" if axes else f"{microbatches} microbatches"
            raise TrainingError(
                f"{name_of(leaf)} has shape {leaf.shape}, but axis {axis} must be a multiple of {pieces}, "
                f"for {parts}. Pad it to {-(-size // pieces) * pieces} and "
                "mask the extra rows out of an sx.Mean. If it is no batch, give it PartitionSpec() in "
                "`batch_spec`. With whole_batch=True the devices need not divide it."
            )
        local_shape.append(size // pieces)
    return Rows(splits, first, tuple(local_shape), options.whole_batch)


def _device_count(mesh: AnyMesh | None, axes: Sequence[str]) -> int:
    sizes = {} if mesh is None else dict(mesh.shape)
    if unknown := [axis for axis in axes if axis not in sizes]:
        raise TrainingError(f"batch_spec names the mesh axis {unknown[0]!r}, but the mesh has {sizes}.")
    return math.prod(sizes[axis] for axis in axes)
