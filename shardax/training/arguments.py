"""Sorting a loss function's arguments into weights and batch, and finding what each mesh axis does."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shardax.errors import TrainingError
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.kinds import Flat
from shardax.layouts.placement import Placement, Splits, splits_of
from shardax.layouts.targets import AnyMesh
from shardax.layouts.tree_moves import logical_splits, with_flat_rows
from shardax.layouts.trees import Keys, Leaf, dotted, flatten, is_array
from shardax.parallel.calls import TreeArrays
from shardax.parallel.lazy_weights import LazyWeight
from shardax.parallel.roles import Roles, find_roles, flat_mesh, is_on_one_device
from shardax.training.step_options import BatchSpec, Options
from shardax.training.wrt import selected_leaves

_MODEL, _NAMED = 0, 2  # the first key of a leaf of `(model, args, kwargs)`


@dataclass(frozen=True)
class Arguments:
    """The arrays of `(model, args, kwargs)`. The other fields hold positions among `tree.arrays`.

    Attributes:
        trained: The weights that get a gradient.
        weights: Those, and all other arrays of models, state included.
        sent: The weights that are known to be in flat shards.
        batch: The arrays that hold rows, each with the mesh axes that are to split its axes.
    """

    tree: TreeArrays
    trained: list[int]
    weights: set[int]
    sent: set[int]
    batch: dict[int, Splits]
    roles: Roles

    def leaf(self, position: int) -> Leaf:
        """Returns the leaf that an array belongs to."""
        return self.tree.leaves[self.tree.owners[position][0]]

    def name(self, position: int) -> str:
        return name_of(self.leaf(position).keys)

    def row_axis(self, position: int) -> int:
        """Returns the axis of a batch array that holds its rows: the first that is split, or else the first."""
        return next((axis for axis, axes in enumerate(self.batch[position]) if axes), 0)

    def lazy(self, arrays: Sequence[Any], gather_dtype: Any) -> list[Any]:
        """Returns `arrays`, which stand for its own, with a lazy weight for each weight."""
        trained = set(self.trained)

        def lazy(position: int, array: Any) -> LazyWeight:
            leaf = self.leaf(position)
            is_dense = (
                leaf.role == "parameter" and not isinstance(leaf.value, Composite) and not leaf.keeps_dtype
            )
            narrows = is_dense and (position in trained or position in self.sent)
            return LazyWeight.of(array, gather_dtype if narrows else None, frozen=position not in trained)

        return [lazy(at, array) if at in self.weights else array for at, array in enumerate(arrays)]


def sort_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Arguments:
    """Finds out what each array is, and what each mesh axis does."""
    leaves, rebuild = flatten((model, args, kwargs))
    leaves = list(map(_as_array, leaves))
    selected = selected_leaves([leaf for leaf in leaves if leaf.keys[0] == _MODEL], model, options.wrt)
    held = {index: leaf for index, leaf in enumerate(leaves) if is_array(leaf.value) and _is_weight(leaf)}
    for index, value in zip(held, with_flat_rows(list(held.values())), strict=True):
        leaves[index] = dataclasses.replace(leaves[index], value=value)
    given = {index: leaf for index, leaf in enumerate(leaves) if index not in held and _may_hold_rows(leaf)}

    splits = {index: _asked_splits(leaf, options.batch_spec, len(args)) for index, leaf in given.items()}
    roles = _roles([leaves[index] for index in held], given, splits, options)
    if options.batch_spec is None:
        splits = _default_splits(given, roles, options)
    else:
        splits = {index: found for index, found in splits.items() if any(found)}
    flat = {index for index in held if isinstance(leaves[index].value, FlatArray)}
    if not options.whole_batch and options.batch_spec is None and roles.mesh is not None:
        for index in held:
            leaves[index] = _flat_if_unknown(leaves[index], roles.mesh)

    tree = TreeArrays.of_leaves(leaves, rebuild)
    owners = [index for index, _ in tree.owners]
    arguments = Arguments(
        tree,
        trained=[position for position, index in enumerate(owners) if index in selected],
        weights={position for position, index in enumerate(owners) if index in held},
        sent={position for position, index in enumerate(owners) if index in flat},
        batch={position: splits[index] for position, index in enumerate(owners) if index in splits},
        roles=roles,
    )
    _check_division(arguments, options)
    counts = (arguments.leaf(position).shape[arguments.row_axis(position)] for position in arguments.batch)
    rows = next(counts, 0) // options.microbatches
    return dataclasses.replace(arguments, roles=dataclasses.replace(roles, row_count=rows or None))


def name_of(keys: Keys) -> str:
    """Returns a path within `(model, args, kwargs)` as the caller of the loss function would write it."""
    return dotted((("model", "args", "kwargs")[keys[0]], *keys[1:]))


def could_be_key(array: Any) -> bool:
    """Returns whether an array is a typed PRNG key, or has the shape and dtype of a raw one."""
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key) or (
        array.shape == (2,) and array.dtype == jnp.uint32
    )


def _as_array(leaf: Leaf) -> Leaf:
    """Makes an array of a Python number that may be trained or updated, as `jit` does."""
    is_parameter = leaf.keys[0] == _MODEL and isinstance(leaf.value, float) and not leaf.in_equinox
    if hasattr(leaf.value, "dtype") or not (is_parameter or leaf.variable is not None):
        return leaf
    role = "parameter" if is_parameter and leaf.variable is None else leaf.role
    return dataclasses.replace(leaf, value=jnp.asarray(leaf.value), role=role)


def _is_weight(leaf: Leaf) -> bool:
    in_module = leaf.variable is not None or leaf.relative != leaf.path or leaf.in_equinox
    return leaf.keys[0] == _MODEL or in_module or isinstance(leaf.value, (FlatArray, Composite))


def _may_hold_rows(leaf: Leaf) -> bool:
    if not is_array(leaf.value) or not leaf.shape:
        return False
    return leaf.shape != (2,) or leaf.dtype != jnp.uint32  # which may be a raw PRNG key


def _is_split_unseen(leaf: Leaf) -> bool:
    """Returns whether a leaf may be in flat shards though nothing shows it, as a bare array under `jit` on
    Auto axes.
    """
    if leaf.variable is not None or not isinstance(leaf.value, jax.core.Tracer):
        return False
    return bool(jax.typeof(leaf.value).sharding.mesh.auto_axes) and leaf.role == "parameter"


def _roles(weights: list[Leaf], given: dict[int, Leaf], splits: dict[int, Splits], options: Options) -> Roles:
    mesh = flat_mesh(leaf.value for leaf in weights)
    is_flat = mesh is not None
    mesh = mesh or _mesh_of([*weights, *given.values()])
    if is_on_one_device():
        return Roles()
    if options.batch_spec is not None:
        if mesh is None:
            raise TrainingError(
                "batch_spec needs a mesh, but the model is on none. Shard it with sx.shard first."
            )
        return _asked_roles(weights, mesh, list(splits.values()))
    if mesh is None:
        return Roles()
    if is_flat:
        return find_roles(weights, mesh)
    # Without a flat layout in sight, a batch that its owner has split stays as it is.
    typed = next((axes for leaf in given.values() if (axes := logical_splits(leaf.value)[0])), ())
    is_placed = any(not jax.typeof(leaf.value).sharding.mesh.empty for leaf in given.values())
    is_plain = any(leaf.variable is None for leaf in weights)
    if not options.whole_batch or (is_plain and not typed and (len(mesh.axis_names) == 1 or not is_placed)):
        return find_roles(weights, mesh)
    return Roles(mesh, typed)


def _asked_roles(weights: list[Leaf], mesh: AnyMesh, splits: list[Splits]) -> Roles:
    """Returns the roles under a `batch_spec`. Its first axis is taken for the rows, and its second for their length."""
    named = [axis for found in splits for axes in found for axis in axes]
    if unknown := [axis for axis in named if axis not in mesh.shape]:
        raise TrainingError(
            f"batch_spec names the mesh axis {unknown[0]!r}, but the mesh has {dict(mesh.shape)}."
        )
    rows = tuple(dict.fromkeys(axis for found in splits for axis in found[0]))
    sequence = tuple(axis for axis in dict.fromkeys(named) if axis not in rows)
    return find_roles(weights, mesh, rows, sequence)


def _mesh_of(leaves: Sequence[Leaf]) -> AnyMesh | None:
    arrays = (
        array for leaf in leaves for array in jax.tree.leaves(leaf.value) if isinstance(array, jax.Array)
    )
    shardings = (jax.typeof(a).sharding if isinstance(a, jax.core.Tracer) else a.sharding for a in arrays)
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    return next((mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if not mesh.empty), None)


def _asked_splits(leaf: Leaf, spec: BatchSpec | None, positional: int) -> Splits:
    if spec is None:
        return ((),) * len(leaf.shape)
    if not isinstance(spec, PartitionSpec):
        if len(spec) != positional or leaf.keys[0] == _NAMED:
            raise TrainingError(
                f"batch_spec has {len(spec)} specs, so the loss takes as many positional arguments after the "
                f"model and no array by keyword, but it got {positional} and {name_of(leaf.keys)}."
            )
        spec = spec[leaf.keys[1]]
    splits = splits_of(spec, len(leaf.shape))[: len(leaf.shape)]
    if not any(splits) and any(spec):
        raise TrainingError(
            f"batch_spec {spec} has more axes than {name_of(leaf.keys)}, of shape {leaf.shape}. "
            "Give one spec for each argument."
        )
    return splits


def _default_splits(given: dict[int, Leaf], roles: Roles, options: Options) -> dict[int, Splits]:
    """Returns the splits of the arrays that have as many rows as the largest. The others are tables."""
    if not given:
        return {}
    largest = max(given.values(), key=lambda leaf: math.prod(leaf.shape))
    table = next((leaf for leaf in given.values() if leaf.shape[0] != largest.shape[0]), None)
    is_cut = options.microbatches > 1 or (not options.whole_batch and roles.devices(roles.rows) > 1)
    if table is not None and is_cut:
        raise TrainingError(
            f"{name_of(largest.keys)} has {largest.shape[0]} rows and {name_of(table.keys)} has {table.shape[0]}, "
            "but both would be cut as the batch. Give `batch_spec` one spec for each argument, with "
            "PartitionSpec() for what the loss needs whole, or let the loss close over that."
        )
    return {
        index: (roles.rows,) + ((),) * (len(leaf.shape) - 1)
        for index, leaf in given.items()
        if leaf.shape[0] == largest.shape[0]
    }


def _flat_if_unknown(leaf: Leaf, mesh: AnyMesh) -> Leaf:
    """Takes a bare matrix on a mesh of one axis to be split along its rows. If it is not, the compiler moves it."""
    if (
        not _is_split_unseen(leaf)
        or len(mesh.axis_names) > 1
        or len(leaf.shape) < 2
        or leaf.shape[0] % mesh.size
    ):
        return leaf
    placement = Placement(leaf.shape, NamedSharding(mesh, PartitionSpec()), Flat(mesh.axis_names))
    return dataclasses.replace(leaf, value=FlatArray(leaf.value, placement))


def _check_division(arguments: Arguments, options: Options) -> None:
    """Raises unless the microbatches divide the batch, and the devices too if each is to see its own rows."""
    if options.microbatches > 1 and not arguments.batch:
        raise TrainingError(
            f"No argument of the loss has rows to cut into {options.microbatches} microbatches. Pass the batch as "
            "an argument, and name a mesh axis for its rows in any `batch_spec`."
        )
    for position, splits in arguments.batch.items():
        shape = arguments.leaf(position).shape
        for axis, (size, axes) in enumerate(zip(shape, splits, strict=True)):
            devices = 1 if options.whole_batch else arguments.roles.devices(axes)
            microbatches = options.microbatches if axis == arguments.row_axis(position) else 1
            pieces = devices * microbatches
            if size % pieces:
                parts = {
                    f"{devices} devices along {axes}": devices,
                    f"{microbatches} microbatches": microbatches,
                }
                cause = " with ".join(part for part, count in parts.items() if count > 1)
                raise TrainingError(
                    f"{arguments.name(position)} has shape {shape}, but axis {axis} must be a multiple of {pieces}, "
                    f"for {cause}. Pad it to {-(-size // pieces) * pieces} and mask the extra rows out "
                    "of an sx.Mean. If it is no batch, give it PartitionSpec() in `batch_spec`."
                )
