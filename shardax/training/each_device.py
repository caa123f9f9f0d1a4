"""`whole_batch=False`: a loss that runs on each device's rows, made into a loss of the whole batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from shardax.errors import ShardaxError, TrainingError
from shardax.geometry.box import Shape
from shardax.jaxpr.dependencies import NO_LABELS, Constraint, Labels, dependencies
from shardax.layouts.placement import spec_of
from shardax.parallel.calls import Call, TreeArrays
from shardax.parallel.changes import Change, apply_changes
from shardax.parallel.rows import on_each_device
from shardax.training.arguments import Arguments, name_of
from shardax.training.draws import check_draws, draws_of, folded, key_positions
from shardax.training.reductions import Mean, is_float, is_reduction, over_devices

Function = Callable[[Any], tuple[Any, Any]]

_NEXT_STEP = 2**31 - 1  # a stream that no device has


def of_each_device(function: Function, arguments: Arguments) -> Function:
    """Returns the function of the whole batch that runs `function` on each device and merges the results."""
    if not arguments.roles.tokens:
        return lambda tree: _as_means(*function(tree))
    return _EachDevice(function, arguments)


@dataclasses.dataclass(frozen=True)
class _EachDevice:
    function: Function
    arguments: Arguments

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes whose devices have rows of their own."""
        split = {axis for splits in self.arguments.batch.values() for axes in splits for axis in axes}
        return tuple(axis for axis in self.arguments.roles.tokens if axis in split)

    def __call__(self, tree: Any) -> tuple[Any, Any]:
        batch = self.arguments.batch
        roles = self.arguments.roles
        arrays = TreeArrays.of(tree)
        values = arrays.arrays
        specs = [spec_of(batch.get(position, ())) for position in range(len(values))]
        rows = next((specs[position] for position in batch), PartitionSpec())
        # A device's number, as `axis_index` cannot be compiled beside axes that are left to the compiler.
        numbers = jnp.arange(roles.devices(self.axes))
        even, by_row = on_each_device(
            lambda values, number: self._on_one_device(arrays, values, number[0]),
            roles,
            (values, numbers),
            (specs, spec_of((self.axes,))),
            (PartitionSpec(), rows),
        )
        loss, aux, changes = jax.tree.map(_either, even, by_row, is_leaf=lambda node: node is None)
        apply_changes(changes, tree)
        return loss, aux

    def _on_one_device(
        self, arrays: TreeArrays, values: list[jax.Array], number: jax.Array
    ) -> tuple[Any, Any]:
        """Returns two trees of the loss, the auxiliary output and the changes. Each has None for the other's arrays.

        The first holds what is equal on all devices, and the second this device's rows.
        """
        call = self._traced(arrays, values)
        uneven = frozenset(axis for axis in self.axes if self.arguments.roles.devices([axis]) > 1)
        draws = draws_of(call.program) if uneven else set()
        keys = [position for position in key_positions(values, draws) if position not in self.arguments.batch]
        check_draws(
            draws, [*keys, *self.arguments.batch], lambda shape: self._has_rows(shape, values), "device"
        )
        labels = dependencies(call.program, [self._labels(at, keys) for at in range(len(values))])
        if not NO_LABELS.union(*labels).isdisjoint(map(Constraint, self.arguments.roles.tokens)):
            raise self._names_the_batch_axes()

        own = [folded(value, number) if position in keys else value for position, value in enumerate(values)]
        results = call.program.run(own)
        (loss, aux), changes = call.outputs(range(len(results)))

        def merged(name: str, node: Any) -> Any:
            if is_reduction(node):
                return over_devices(jax.tree.map(results.__getitem__, node), self.axes)
            value = results[node]
            if jnp.ndim(value) == 0 and is_float(value):
                return over_devices(Mean(value, 1), self.axes)
            if labels[node].isdisjoint(uneven):
                return value
            if not self._has_rows(value.shape, values) or "batch_stats" in name:
                raise TrainingError(
                    f"{name}, {value.dtype}{list(value.shape)}, differs between devices and is neither a float scalar "
                    "nor one entry for each row. Return sx.Sum(value), sx.Max(value) or sx.Mean(total, count), reduce "
                    "it with jax.lax.psum, give a BatchNorm an `axis_name`, or leave out whole_batch=False."
                )
            return _Rows(value)

        def agreed(change: Change) -> Change:
            key = next((at for at in keys if self.arguments.leaf(at).keys == change.slot.keys), None)
            if (
                key is not None
            ):  # each device has advanced a stream of its own, and all must keep the same key
                return Change(change.slot, [folded(values[key], _NEXT_STEP)])
            if any(not labels[position].isdisjoint(uneven) for position in change.arrays):
                raise TrainingError(
                    f"The loss updates {name_of(change.slot.keys)} from its own device's rows, so the devices would "
                    f"disagree on it. Leave out whole_batch=False, give a BatchNorm axis_name={self.axes}, or reduce "
                    f"the new value with jax.lax.pmean(value, {self.axes})."
                )
            return Change(change.slot, [results[position] for position in change.arrays])

        aux = jax.tree.map_with_path(
            lambda path, node: merged(f"aux{jax.tree_util.keystr(path)}", node), aux, is_leaf=is_reduction
        )
        outputs = (merged("The loss", loss), aux, list(map(agreed, changes)))
        even = jax.tree.map(lambda leaf: None if isinstance(leaf, _Rows) else leaf, outputs)
        return even, jax.tree.map(lambda leaf: leaf.array if isinstance(leaf, _Rows) else None, outputs)

    def _traced(self, arrays: TreeArrays, values: list[jax.Array]) -> Call:
        try:
            return Call.trace(lambda tree, _: self.function(tree), arrays, values)
        except (ValueError, TypeError, NotImplementedError) as error:
            text = "" if isinstance(error, ShardaxError) else str(error).lower()
            if "manual" in text or "closing over" in text:
                raise self._names_the_batch_axes() from error
            raise

    def _labels(self, position: int, keys: Sequence[int]) -> Labels:
        if position in keys:
            return frozenset(self.axes)
        return NO_LABELS.union(*self.arguments.batch.get(position, ()))

    def _has_rows(self, shape: Shape, values: list[jax.Array]) -> bool:
        """Returns whether an array of `shape` has an entry for each of this device's rows."""
        position = next(iter(self.arguments.batch), None)
        if position is None:
            return False
        split = [axis for axis, axes in enumerate(self.arguments.batch[position]) if axes]
        return all(axis < len(shape) and shape[axis] == values[position].shape[axis] for axis in split)

    def _names_the_batch_axes(self) -> TrainingError:
        return TrainingError(
            f"With whole_batch=False the loss runs on each device along {self.arguments.roles.tokens} by itself. So no "
            "sharding constraint, logical rule or shard_map in it can name those axes, and it cannot close over an "
            "array that Explicit axes split. Leave out whole_batch=False."
        )


@dataclasses.dataclass(frozen=True)
class _Rows:
    array: jax.Array


def _as_means(loss: Any, aux: Any) -> tuple[Any, Any]:
    """Returns the results of a single device, with a mean over microbatches for each float scalar."""

    def mean(node: Any) -> Any:
        return Mean(node, 1) if not is_reduction(node) and jnp.ndim(node) == 0 and is_float(node) else node

    return jax.tree.map(mean, (loss, aux), is_leaf=is_reduction)


def _either(even: Any, rows: Any) -> Any:
    return rows if even is None else even
