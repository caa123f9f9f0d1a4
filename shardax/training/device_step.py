"""What one device does in a step: gather, run the loss, gather again, pull back and reduce.

The gradient is taken inside the `shard_map`. A gather transposes to a reduce-scatter and a `psum` in
the loss to a `psum`, so the result is the gradient of the sum of all devices' totals. When the loss sees
the whole batch the same step runs outside any `shard_map`, and each gather brings its own.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shardax.errors import ShardaxWarning, TrainingError
from shardax.jaxpr.dependencies import DATA, MICROBATCH, WEIGHTS, Draw, Labels, dependencies
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.targets import WHOLE, parts_of
from shardax.parallel.gathers import Gather, with_gathered_parts
from shardax.parallel.origins import remembered, remembering
from shardax.parallel.own_scans import is_stack, through_scans
from shardax.parallel.regather import residuals_to_keep, with_residuals
from shardax.training.arguments import Arguments, in_module, name_of
from shardax.training.auxiliary import merge_auxiliary, summed, widened
from shardax.training.loss_results import (
    check_constraints,
    pointing_to_whole_batch,
    split_result,
    updated_variables,
)
from shardax.training.reductions import Mean, divisor
from shardax.training.step_options import Options

ByLeaf = dict[int, Any]

_NEXT_STEP = 2**31 - 1  # a stream that no device or microbatch has


class Inputs(NamedTuple):
    """The arrays of a step by the index of their leaf. Those of a weight or of state are by part."""

    trained: Any
    frozen: Any
    state: Any
    keys: Any
    shared: Any
    rows: Any
    position: Any  # int32 [1]: the device's index among those that share the batch


class Outputs(NamedTuple):
    """A step's results. `state` holds logical values, and only those that the loss replaced."""

    loss: Any
    grads: Any
    state: Any
    even_aux: Any
    row_aux: Any


@dataclass(frozen=True)
class DeviceStep:
    """Maps one device's `Inputs` to its `Outputs`."""

    loss_fn: Callable[..., Any]
    arguments: Arguments
    options: Options

    @cached_property
    def gathers(self) -> dict[int, dict[str, Gather]]:
        """The gather of each part of each weight and of the state."""
        arguments = self.arguments
        found: dict[int, dict[str, Gather]] = {}
        trained = set(arguments.trained)
        weights = trained.union(arguments.frozen)
        for index in (*weights, *arguments.state):
            leaf = arguments.leaves[index]
            narrows = index in weights and leaf.role == "parameter" and not isinstance(leaf.value, Composite)
            frozen = index not in trained or not self.options.differentiate
            found[index] = {}
            for name, part in parts_of(leaf.value).items():
                by_itself = self.options.whole_batch and isinstance(part, FlatArray)
                axes = part.placement.flat.axes if by_itself else arguments.manual_axes
                how = Gather.of(part, axes, frozen=frozen, local=not by_itself)
                if narrows and not leaf.keeps_dtype and (how.axes or index in trained):
                    how = Gather.of(part, axes, self.options.gather_dtype, frozen=frozen, local=not by_itself)
                found[index][name] = how
        return found

    def __call__(self, inputs: Inputs) -> Outputs:
        arguments, count = self.arguments, self.options.microbatches
        state = {index: self.gathers[index][WHOLE](parts[WHOLE]) for index, parts in inputs.state.items()}
        rows = {
            index: arguments.rows[index].in_microbatches(array, count) for index, array in inputs.rows.items()
        }
        streams = inputs.position[0] * count + jnp.arange(count)

        linearize = jax.jit(self._linearize, inline=True)
        first = inputs._replace(
            state=state, rows=jax.tree.map(lambda array: array[0], rows), position=streams[0]
        )
        (loss_labels, residual_labels, (_, aux_labels, state_labels)) = dependencies(
            linearize, [first], [self._labels()], DATA
        )
        self._check_updates(state_labels)
        self._check_draws(loss_labels)
        check_constraints(loss_labels.union(*jax.tree.leaves(aux_labels)), arguments.manual_axes)
        if not any(gather.axes for parts in self.gathers.values() for gather in parts.values()):
            residual_labels = None
        differentiated = inputs.trained if self.options.differentiate else {}

        def accumulate(carry: tuple[ByLeaf, ByLeaf], sliced: tuple[ByLeaf, jax.Array]) -> tuple[Any, Any]:
            current = inputs._replace(state=state | carry[1], rows=sliced[0], position=sliced[1])
            grads, updated, results = _pull_back(linearize, current, residual_labels)
            return (jax.tree.map(jnp.add, carry[0], grads), updated), results

        if count == 1:
            grads, updated, results = _pull_back(linearize, first, residual_labels)
            losses, aux = jax.tree.map(lambda result: result[None], results)
        else:
            zeros = jax.tree.map(lambda shard: widened(jnp.zeros_like(shard)), differentiated)
            start = (zeros, {index: state[index] for index in state_labels if index in state})
            (grads, updated), (losses, aux) = jax.lax.scan(accumulate, start, (rows, streams))

        loss = Mean(summed(losses.total, arguments.manual_axes), summed(losses.count, arguments.manual_axes))
        reduced = {}
        for index, parts in grads.items():
            grad = widened(parts[WHOLE])
            replicas = tuple(
                axis for axis in arguments.manual_axes if axis not in self.gathers[index][WHOLE].axes
            )
            grad = jax.lax.psum(grad, replicas) if replicas and grad.size else grad
            reduced[index] = (grad / divisor(loss.count)).astype(inputs.trained[index][WHOLE].dtype)
        return Outputs(
            loss.value, reduced, updated, *merge_auxiliary(aux, aux_labels, self._uneven(), arguments)
        )

    def _linearize(self, inputs: Inputs) -> tuple[jax.Array, Any, tuple[jax.Array, Any, ByLeaf]]:
        if not self.options.differentiate:
            total, rest = self._forward(inputs)
            return total, None, rest
        return jax.vjp(
            lambda trained: self._forward(inputs._replace(trained=trained)), inputs.trained, has_aux=True
        )

    def _forward(self, inputs: Inputs) -> tuple[jax.Array, tuple[jax.Array, Any, ByLeaf]]:
        weights = inputs.trained | inputs.frozen
        stacks = [(i, name) for i in weights for name, how in self.gathers[i].items() if is_stack(how)]
        return through_scans(
            lambda wholes: self._call(inputs, dict(zip(stacks, wholes, strict=True))),
            [weights[index][name] for index, name in stacks],
            [self.gathers[index][name] for index, name in stacks],
        )

    def _call(
        self, inputs: Inputs, stacks: dict[tuple[int, str], Any]
    ) -> tuple[jax.Array, tuple[jax.Array, Any, ByLeaf]]:
        arguments = self.arguments
        values = inputs.state | inputs.shared | inputs.rows
        apart = arguments.batch_devices * self.options.microbatches > 1
        keys = {index: inputs.state.get(index, key) for index, key in inputs.keys.items()}
        values |= {index: _folded(key, inputs.position) if apart else key for index, key in keys.items()}
        with remembering(), pointing_to_whole_batch(arguments.manual_axes):
            for index, shards in (inputs.trained | inputs.frozen).items():
                parts = {}
                for name, how in self.gathers[index].items():
                    whole = stacks[index, name] if (index, name) in stacks else how(shards[name])
                    parts[name] = remembered(whole, shards[name], how)
                value = arguments.leaves[index].value
                is_composite = isinstance(value, Composite)
                values[index] = (
                    with_gathered_parts(value, parts, arguments.manual_axes) if is_composite else parts[WHOLE]
                )
            tree = arguments.rebuild(
                [values.get(index, leaf.value) for index, leaf in enumerate(arguments.leaves)]
            )
            model, args, kwargs = tree
            loss, aux = split_result(self.loss_fn(model, *args, **kwargs), self.options.has_aux)
        watched = {
            index: values[index]
            for index in (*inputs.state, *inputs.trained, *inputs.frozen)
            if in_module(arguments.leaves[index]) and not isinstance(values[index], Composite)
        }
        updated = updated_variables(arguments.leaves, tree, watched)
        if apart:  # each device has advanced a stream of its own, and all must keep the same key
            updated |= {index: _folded(key, _NEXT_STEP) for index, key in keys.items() if index in updated}
        return loss.total, (loss.count, aux, updated)

    def _uneven(self) -> Labels:
        mesh = self.arguments.mesh
        axes = frozenset(
            axis for axis in self.arguments.batch_axes if mesh is not None and mesh.shape[axis] > 1
        )
        return axes | MICROBATCH if self.options.microbatches > 1 else axes

    def _labels(self) -> Inputs:
        stepped = DATA | MICROBATCH
        rows = {index: stepped.union(*found.splits) for index, found in self.arguments.rows.items()}
        return Inputs(WEIGHTS, WEIGHTS, stepped, DATA, DATA, rows, stepped.union(self.arguments.batch_axes))

    def _check_draws(self, labels: Labels) -> None:
        uneven, batch = self._uneven(), self.arguments.rows.values()
        shared = (label for label in labels if isinstance(label, Draw) and label.key.isdisjoint(uneven))
        if uneven and any(rows.fits(draw.shape) for draw in shared for rows in batch):
            warnings.warn(
                "The loss draws random numbers for its rows from a key that it closes over, so every device "
                "and microbatch gets the same ones, such as one dropout mask. Pass the key as an argument, "
                "or use whole_batch=True and one microbatch.",
                ShardaxWarning,
                stacklevel=2,
            )

    def _check_updates(self, labels: dict[int, Labels]) -> None:
        for index, found in labels.items():
            name, axes = name_of(self.arguments.leaves[index]), self.arguments.batch_axes
            if index not in self.arguments.state and found & DATA:
                raise TrainingError(
                    f"The loss assigns to the weight {name}, but only a gathered copy would change. Hold "
                    "what the loss updates in a Variable that is no Param, such as an nnx.BatchStat."
                )
            if found & (self._uneven() - MICROBATCH):
                raise TrainingError(
                    f"The loss updates {name} from its own device's rows, so the devices would disagree "
                    f"on it. Pass whole_batch=True, give a BatchNorm axis_name={axes}, or reduce the new value "
                    f"with jax.lax.pmean(value, {axes})."
                )


def _pull_back(
    linearize: Callable[..., Any], inputs: Inputs, labels: Any
) -> tuple[ByLeaf, ByLeaf, tuple[Mean, Any]]:
    """One microbatch's gradients, new state, loss and auxiliary output."""
    total, pullback, (count, aux, updated) = linearize(inputs)
    if pullback is not None and labels is not None:
        # The barrier keeps the compiler from reusing the first gathers.
        after_loss = lambda shard: jax.lax.optimization_barrier((total, shard))[1]  # noqa: E731
        trained, frozen = jax.tree.map(after_loss, (inputs.trained, inputs.frozen))
        again = linearize(inputs._replace(trained=trained, frozen=frozen))[1]
        pullback = with_residuals(again, residuals_to_keep(pullback, labels))
    grads = {} if pullback is None else pullback(jnp.ones_like(total))[0]
    updated = {index: value for index, value in updated.items() if index in inputs.state}
    return grads, updated, (Mean(total, count), aux)


def _folded(key: jax.Array, stream: jax.Array | int) -> jax.Array:
    if key.ndim and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.vmap(_folded, (0, None))(key, stream)
    return jax.random.fold_in(key, stream)
