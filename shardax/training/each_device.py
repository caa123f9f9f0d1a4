"""`whole_batch=False`: a loss that runs on each device's rows, made into a loss of the whole batch."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import ShardaxError, TrainingError
from shardax.geometry.box import Shape
from shardax.jaxpr.dependencies import Constraint, Labels, dependencies
from shardax.layouts.placement import mesh_axes_in, spec_of
from shardax.parallel.calls import Call, TreeArrays
from shardax.parallel.changes import Change, apply_changes
from shardax.parallel.rows import on_each_device
from shardax.training.arguments import Arguments, name_of
from shardax.training.draws import check_draws, draws_of, folded, key_positions
from shardax.training.passes import LossFunction
from shardax.training.reductions import Mean, Reduction, is_float, is_reduction, map_aux, over_devices

_NEXT_STEP = 2**31 - 1  # a stream that no device has


def of_each_device(function: LossFunction, arguments: Arguments) -> LossFunction:
    """Returns the function of the whole batch that runs `function` on each device and merges the results."""
    if not arguments.roles.tokens:
        return lambda tree: _as_means(*function(tree))
    return _EachDevice(function, arguments)


@dataclasses.dataclass(frozen=True)
class _EachDevice:
    """A loss function of the whole batch, which runs `function` in a `shard_map` over the batch's mesh axes."""

    function: LossFunction
    arguments: Arguments

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes whose devices have rows of their own."""
        split = {axis for splits in self.arguments.batch.values() for axis in mesh_axes_in(splits)}
        return tuple(axis for axis in self.arguments.roles.tokens if axis in split)

    @property
    def varying_axes(self) -> frozenset[str]:
        """Those of `axes` that have more than one device."""
        return frozenset(axis for axis in self.axes if self.arguments.roles.devices([axis]) > 1)

    def __call__(self, tree: Tree) -> tuple[Tree, Tree]:
        batch = self.arguments.batch
        roles = self.arguments.roles
        arrays = TreeArrays.of(tree)
        values = arrays.arrays
        specs = [spec_of(batch.get(position, ())) for position in range(len(values))]
        row_spec = next((specs[position] for position in batch), PartitionSpec())
        # Each device is passed its number, as `axis_index` cannot be compiled beside Auto axes.
        numbers = jnp.arange(roles.devices(self.axes))
        replicated, by_row = on_each_device(
            lambda values, number: self._on_one_device(arrays, values, number[0]),
            roles,
            (values, numbers),
            (specs, spec_of((self.axes,))),
            (PartitionSpec(), row_spec),
        )
        loss, aux, changes = jax.tree.map(_either, replicated, by_row, is_leaf=lambda node: node is None)
        apply_changes(changes, tree)
        return loss, aux

    def _on_one_device(
        self, arrays: TreeArrays, values: list[jax.Array], number: jax.Array
    ) -> tuple[Tree, Tree]:
        """Runs the loss on this device's rows, and returns `(loss, aux, changes)` as two complementary trees.

        The first holds what is equal on all devices, and the second this device's rows. Each has None for the
        other's arrays.
        """
        call = self._traced(arrays, values)
        keys = self._keys_to_fold(call, values)
        is_varying = self._varying_results(call, keys)
        inputs = [
            folded(value, number) if position in keys else value for position, value in enumerate(values)
        ]
        results = call.program.run(inputs)
        # These hold positions among the results in the place of arrays.
        (loss, aux), changes = call.outputs(range(len(results)))

        def merged(name: str, node: Reduction | int) -> Reduction | jax.Array | _Rows:
            if not isinstance(node, int):
                return over_devices(jax.tree.map(results.__getitem__, node), self.axes)
            value = results[node]
            if _is_float_scalar(value):
                return over_devices(Mean(value, 1), self.axes)
            if not is_varying[node]:
                return value
            if not self._has_rows(value.shape, values) or "batch_stats" in name:
                raise TrainingError(
                    f"{name}, {value.dtype}{list(value.shape)}, differs between devices and is neither a float scalar "
                    "nor one entry for each row. Return sx.Sum(value), sx.Max(value) or sx.Mean(total, count), reduce "
                    "it with jax.lax.psum, give a BatchNorm an `axis_name`, or leave out whole_batch=False."
                )
            return _Rows(value)

        def agreed(change: Change) -> Change:
            for key in keys:
                if self.arguments.leaf(key).keys == change.slot.keys:
                    # Each device has advanced a stream of its own, but all must keep the same key.
                    return Change(change.slot, [folded(values[key], _NEXT_STEP)])
            if any(is_varying[position] for position in change.arrays):
                raise TrainingError(
                    f"The loss updates {name_of(change.slot.keys)} from its own device's rows, so the devices would "
                    f"disagree on it. Leave out whole_batch=False, give a BatchNorm axis_name={self.axes}, or reduce "
                    f"the new value with jax.lax.pmean(value, {self.axes})."
                )
            return Change(change.slot, [results[position] for position in change.arrays])

        aux = map_aux(merged, aux)
        outputs = (merged("The loss", loss), aux, list(map(agreed, changes)))
        replicated = jax.tree.map(lambda leaf: None if isinstance(leaf, _Rows) else leaf, outputs)
        by_row = jax.tree.map(lambda leaf: leaf.array if isinstance(leaf, _Rows) else None, outputs)
        return replicated, by_row

    def _traced(self, arrays: TreeArrays, values: list[jax.Array]) -> Call:
        try:
            return Call.trace(lambda tree, _: self.function(tree), arrays, values)
        except (ValueError, TypeError, NotImplementedError) as error:
            text = "" if isinstance(error, ShardaxError) else str(error).lower()
            if "manual" in text or "closing over" in text:
                raise self._batch_axis_error() from error
            raise

    def _keys_to_fold(self, call: Call, values: list[jax.Array]) -> list[int]:
        """Returns the positions of the PRNG keys that need a stream for each device."""
        batch = self.arguments.batch
        draws = draws_of(call.program) if self.varying_axes else set()
        keys = [position for position in key_positions(values, draws) if position not in batch]
        check_draws(draws, [*keys, *batch], lambda shape: self._has_rows(shape, values), "device")
        return keys

    def _varying_results(self, call: Call, keys: Sequence[int]) -> list[bool]:
        """Returns for each result whether it may differ between devices."""
        inputs: list[Labels] = []
        for position in range(len(call.program.inputs)):
            axes = self.axes if position in keys else mesh_axes_in(self.arguments.batch.get(position, ()))
            inputs.append(frozenset(axes))
        results = dependencies(call.program, inputs)
        batch_constraints = set(map(Constraint, self.arguments.roles.tokens))
        if any(labels & batch_constraints for labels in results):
            raise self._batch_axis_error()
        varying_axes = self.varying_axes
        return [bool(labels & varying_axes) for labels in results]

    def _has_rows(self, shape: Shape, values: list[jax.Array]) -> bool:
        """Returns whether an array of `shape` has an entry for each of this device's rows."""
        position = next(iter(self.arguments.batch), None)
        if position is None:
            return False
        split = [axis for axis, axes in enumerate(self.arguments.batch[position]) if axes]
        return all(axis < len(shape) and shape[axis] == values[position].shape[axis] for axis in split)

    def _batch_axis_error(self) -> TrainingError:
        return TrainingError(
            f"With whole_batch=False the loss runs on each device along {self.arguments.roles.tokens} by itself. So no "
            "sharding constraint, logical rule or shard_map in it can name those axes, and it cannot close over an "
            "array that Explicit axes split. Leave out whole_batch=False."
        )


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Marks a result that has an entry for each of this device's rows."""

    array: jax.Array


def _as_means(loss: Tree, aux: Tree) -> tuple[Tree, Tree]:
    """Returns the results of a single device, with each float scalar marked as a mean over microbatches."""

    def as_mean(node: Reduction | ArrayLike) -> Reduction | ArrayLike:
        if not isinstance(node, Reduction) and _is_float_scalar(node):
            return Mean(node, 1)
        return node

    return jax.tree.map(as_mean, (loss, aux), is_leaf=is_reduction)


def _is_float_scalar(value: ArrayLike) -> bool:
    return jnp.ndim(value) == 0 and is_float(value)


def _either(replicated: jax.Array | None, by_row: jax.Array | None) -> jax.Array | None:
    return by_row if replicated is None else replicated
