"""Sorting a loss function's arguments into weights and batch, and finding what each mesh axis does."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.errors import TrainingError
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import AnyArray, FlatArray, PlainOrFlat, is_key_dtype, visible_sharding
from shardax.layouts.kinds import Flat
from shardax.layouts.placement import Placement, Splits, mesh_axes_in, splits_of
from shardax.layouts.targets import AnyMesh
from shardax.layouts.tree_moves import logical_splits, with_flat_rows
from shardax.layouts.trees import Keys, Leaf, dotted, flatten, is_array
from shardax.parallel.calls import TreeArrays
from shardax.parallel.lazy_weights import LazyWeight, Operand
from shardax.parallel.roles import Roles, find_roles, flat_mesh, is_on_one_device
from shardax.training.step_options import BatchSpec, Options
from shardax.training.wrt import selected_leaves

_ROOTS = ("model", "args", "kwargs")  # a leaf's first key is an index into these
_MODEL = _ROOTS.index("model")
_KWARGS = _ROOTS.index("kwargs")


@dataclass(frozen=True)
class Arguments:
    """The arrays of `(model, args, kwargs)`. The other fields hold positions among `tree.arrays`.

    Attributes:
        trained: The weights that get a gradient.
        weights: Those, and all other arrays of models, state included.
        flat: The weights that are known to be in flat shards.
        batch: The arrays that hold rows, each with the mesh axes that are to split its axes.
    """

    tree: TreeArrays
    trained: list[int]
    weights: set[int]
    flat: set[int]
    batch: dict[int, Splits]
    roles: Roles

    def leaf(self, position: int) -> Leaf:
        """Returns the leaf that an array belongs to."""
        return self.tree.leaves[self.tree.owners[position][0]]

    def name(self, position: int) -> str:
        """Returns an array's path as the caller would write it, such as `args.0.tokens`."""
        return name_of(self.leaf(position).keys)

    def row_axis(self, position: int) -> int:
        """Returns the axis of a batch array that holds its rows: the first that is split, or else the first."""
        return next((axis for axis, axes in enumerate(self.batch[position]) if axes), 0)

    def lazy(self, arrays: Sequence[PlainOrFlat], gather_dtype: DTypeLike | None) -> list[Operand]:
        """Returns `arrays`, which stand for `tree.arrays`, with each weight wrapped as a lazy weight."""
        trained = set(self.trained)

        def wrapped(position: int, array: PlainOrFlat) -> Operand:
            if position not in self.weights:
                assert not isinstance(array, FlatArray)
                return array
            leaf = self.leaf(position)
            is_dense = leaf.role == "parameter" and not isinstance(leaf.value, Composite)
            is_cast = is_dense and not leaf.keeps_dtype and (position in trained or position in self.flat)
            return LazyWeight.of(array, gather_dtype if is_cast else None, frozen=position not in trained)

        return [wrapped(position, array) for position, array in enumerate(arrays)]


def sort_arguments(
    model: Tree, args: tuple[Tree, ...], kwargs: dict[str, Tree], options: Options
) -> Arguments:
    """Finds out what each array is, and what each mesh axis does."""
    leaves, rebuild = flatten((model, args, kwargs))
    leaves = list(map(_as_array, leaves))
    model_leaves = [leaf for leaf in leaves if leaf.keys[0] == _MODEL]
    selected = selected_leaves(model_leaves, model, options.wrt)

    weights = {index: leaf for index, leaf in enumerate(leaves) if is_array(leaf.value) and _is_weight(leaf)}
    for index, value in zip(weights, with_flat_rows(list(weights.values())), strict=True):
        leaves[index] = dataclasses.replace(leaves[index], value=value)
    inputs = {
        index: leaf for index, leaf in enumerate(leaves) if index not in weights and _may_hold_rows(leaf)
    }

    splits = {index: _requested_splits(leaf, options.batch_spec, len(args)) for index, leaf in inputs.items()}
    roles = _roles([leaves[index] for index in weights], inputs, splits, options)
    if options.batch_spec is None:
        splits = _default_splits(inputs, roles, options)
    else:
        splits = {index: axes for index, axes in splits.items() if any(axes)}

    flat = {index for index in weights if isinstance(leaves[index].value, FlatArray)}
    if not options.whole_batch and options.batch_spec is None and roles.mesh is not None:
        for index in weights:
            leaves[index] = _flat_if_unknown(leaves[index], roles.mesh)

    tree = TreeArrays.of_leaves(leaves, rebuild)
    owners = [index for index, _ in tree.owners]
    arguments = Arguments(
        tree,
        trained=[position for position, index in enumerate(owners) if index in selected],
        weights={position for position, index in enumerate(owners) if index in weights},
        flat={position for position, index in enumerate(owners) if index in flat},
        batch={position: splits[index] for position, index in enumerate(owners) if index in splits},
        roles=roles,
    )
    _check_division(arguments, options)
    return _with_row_count(arguments, options.microbatches)


def _with_row_count(arguments: Arguments, microbatches: int) -> Arguments:
    """Notes in the roles how many rows one call of the loss sees."""
    rows = 0
    if arguments.batch:
        first = next(iter(arguments.batch))
        rows = arguments.leaf(first).shape[arguments.row_axis(first)] // microbatches
    roles = dataclasses.replace(arguments.roles, row_count=rows or None)
    return dataclasses.replace(arguments, roles=roles)


def name_of(keys: Keys) -> str:
    """Returns a path within `(model, args, kwargs)` as the caller of the loss function would write it."""
    return dotted((_ROOTS[keys[0]], *keys[1:]))


def could_be_key(array: AnyArray | jax.core.ShapedArray) -> bool:
    """Returns whether an array is a typed PRNG key, or has the shape and dtype of a raw one."""
    return is_key_dtype(array.dtype) or _could_be_raw_key(array)


def _could_be_raw_key(array: AnyArray | jax.core.ShapedArray) -> bool:
    return array.shape == (2,) and array.dtype == jnp.uint32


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
    return is_array(leaf.value) and bool(leaf.shape) and not _could_be_raw_key(leaf.value)


def _has_hidden_split(leaf: Leaf) -> bool:
    """Returns whether a leaf is a bare parameter under `jit` on Auto axes, whose type does not show its split."""
    if leaf.variable is not None or not isinstance(leaf.value, jax.core.Tracer):
        return False
    return bool(jax.typeof(leaf.value).sharding.mesh.auto_axes) and leaf.role == "parameter"


def _roles(
    weights: list[Leaf], inputs: dict[int, Leaf], splits: dict[int, Splits], options: Options
) -> Roles:
    """Returns what each mesh axis does, from `batch_spec` or else from the layouts of the weights and inputs."""
    mesh = flat_mesh(leaf.value for leaf in weights)
    has_flat_weights = mesh is not None
    mesh = mesh or _mesh_of([*weights, *inputs.values()])
    if is_on_one_device():
        return Roles()
    if options.batch_spec is not None:
        if mesh is None:
            raise TrainingError(
                "batch_spec needs a mesh, but the model is on none. Shard it with sx.shard first."
            )
        return _requested_roles(weights, mesh, list(splits.values()))
    if mesh is None:
        return Roles()
    if has_flat_weights:
        return find_roles(weights, mesh)

    # No weight shows a flat layout, so a batch that the caller has split stays as it is.
    row_splits = (logical_splits(leaf.value)[0] for leaf in inputs.values())
    row_axes = next(filter(None, row_splits), ())
    is_on_mesh = any(not jax.typeof(leaf.value).sharding.mesh.empty for leaf in inputs.values())
    has_bare_weights = any(leaf.variable is None for leaf in weights)
    may_choose_rows = not row_axes and (len(mesh.axis_names) == 1 or not is_on_mesh)
    if not options.whole_batch or (has_bare_weights and may_choose_rows):
        return find_roles(weights, mesh)
    return Roles(mesh, row_axes)


def _requested_roles(weights: list[Leaf], mesh: AnyMesh, splits: list[Splits]) -> Roles:
    """Returns the roles under a `batch_spec`, whose first entry splits the rows and whose others split their length."""
    named = [axis for of_array in splits for axis in mesh_axes_in(of_array)]
    for axis in named:
        if axis not in mesh.shape:
            raise TrainingError(
                f"batch_spec names the mesh axis {axis!r}, but the mesh has {dict(mesh.shape)}."
            )
    rows = tuple(dict.fromkeys(axis for of_array in splits for axis in of_array[0]))
    sequence = tuple(axis for axis in dict.fromkeys(named) if axis not in rows)
    return find_roles(weights, mesh, rows, sequence)


def _mesh_of(leaves: Sequence[Leaf]) -> AnyMesh | None:
    """Returns the mesh of the first array that is on one, or else the mesh that is set."""
    for array in jax.tree.leaves([leaf.value for leaf in leaves]):
        if isinstance(array, jax.Array):
            sharding = visible_sharding(array)
            if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
                return sharding.mesh
    ambient = jax.sharding.get_abstract_mesh()
    return None if ambient.empty else ambient


def _requested_splits(leaf: Leaf, spec: BatchSpec | None, positional: int) -> Splits:
    """Returns how `spec` splits a leaf. `positional` is the number of positional arguments after the model."""
    if spec is None:
        return ((),) * len(leaf.shape)
    if not isinstance(spec, PartitionSpec):
        if len(spec) != positional or leaf.keys[0] == _KWARGS:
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


def _default_splits(inputs: dict[int, Leaf], roles: Roles, options: Options) -> dict[int, Splits]:
    """Returns the splits of the arrays that have as many rows as the largest. The others are tables."""
    if not inputs:
        return {}
    largest = max(inputs.values(), key=lambda leaf: math.prod(leaf.shape))
    table = next((leaf for leaf in inputs.values() if leaf.shape[0] != largest.shape[0]), None)
    is_cut = options.microbatches > 1 or (not options.whole_batch and roles.devices(roles.rows) > 1)
    if table is not None and is_cut:
        raise TrainingError(
            f"{name_of(largest.keys)} has {largest.shape[0]} rows and {name_of(table.keys)} has {table.shape[0]}, "
            "but both would be cut as the batch. Give `batch_spec` one spec for each argument, with "
            "PartitionSpec() for what the loss needs whole, or let the loss close over that."
        )
    return {
        index: (roles.rows,) + ((),) * (len(leaf.shape) - 1)
        for index, leaf in inputs.items()
        if leaf.shape[0] == largest.shape[0]
    }


def _flat_if_unknown(leaf: Leaf, mesh: AnyMesh) -> Leaf:
    """Assumes that a bare matrix on a mesh of one axis is split along its rows. If it is not, the compiler moves it."""
    if not _has_hidden_split(leaf) or len(mesh.axis_names) > 1:
        return leaf
    if len(leaf.shape) < 2 or leaf.shape[0] % mesh.size:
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
            if size % pieces == 0:
                continue
            causes = []
            if devices > 1:
                causes.append(f"{devices} devices along {axes}")
            if microbatches > 1:
                causes.append(f"{microbatches} microbatches")
            padded = size + -size % pieces
            raise TrainingError(
                f"{arguments.name(position)} has shape {shape}, but axis {axis} must be a multiple of {pieces}, "
                f"for {' with '.join(causes)}. Pad it to {padded} and mask the extra rows out "
                "of an sx.Mean. If it is no batch, give it PartitionSpec() in `batch_spec`."
            )
