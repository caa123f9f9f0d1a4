"""What one device does in a step: gather, run the loss, gather again, pull back and reduce.

The gradient is taken inside the `shard_map`. A gather transposes to a reduce-scatter and a `psum` in
the loss to a `psum`, so the result is the gradient of the sum of all devices' totals.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shardax.errors import ShardaxWarning, TrainingError
from shardax.layouts.composite import Composite
from shardax.layouts.targets import WHOLE, parts_of
from shardax.layouts.trees import flatten
from shardax.training.arguments import Arguments, Rows, in_module, name_of
from shardax.training.auxiliary import merge_auxiliary, summed, widened
from shardax.training.dependencies import COMPUTED, Draw, Labels, dependencies
from shardax.training.mean import Mean, divisor
from shardax.training.origins import remembered, remembering
from shardax.training.weight_shards import Gather, with_gathered_parts

ByLeaf = dict[int, Any]

# Labels beside the mesh axes' names, which are strings.
_WEIGHTS, _DATA, _MICROBATCH = (frozenset([label]) for label in range(3))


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
    has_aux: bool
    gather_dtype: Any
    microbatches: int

    @cached_property
    def gathers(self) -> dict[int, dict[str, Gather]]:
        """The gather of each part of each weight and of the state."""
        arguments, found = self.arguments, {}
        trained = set(arguments.trained)
        weights = trained.union(arguments.frozen)
        for index in (*weights, *arguments.state):
            leaf = arguments.leaves[index]
            narrows = index in weights and leaf.role == "parameter" and not isinstance(leaf.value, Composite)
            dtype = self.gather_dtype if narrows else None
            parts = parts_of(leaf.value)
            found[index] = {
                name: Gather.of(part, arguments.manual_axes, dtype, frozen=index not in trained)
                for name, part in parts.items()
            }
        return found

    def __call__(self, inputs: Inputs) -> Outputs:
        arguments, count = self.arguments, self.microbatches
        state = {index: self.gathers[index][WHOLE](parts[WHOLE]) for index, parts in inputs.state.items()}
        rows = {
            index: _microbatched(array, arguments.rows[index], count) for index, array in inputs.rows.items()
        }
        streams = inputs.position[0] * count + jnp.arange(count)

        linearize = jax.jit(self._linearize, inline=True)
        first = inputs._replace(
            state=state, rows=jax.tree.map(lambda array: array[0], rows), position=streams[0]
        )
        (loss_labels, residual_labels, (_, aux_labels, state_labels)) = dependencies(
            linearize, [first], [self._labels()], _DATA
        )
        self._check_updates(state_labels)
        self._check_draws(loss_labels)
        if not any(gather.axes for parts in self.gathers.values() for gather in parts.values()):
            residual_labels = None

        def accumulate(carry: tuple[ByLeaf, ByLeaf], sliced: tuple[ByLeaf, jax.Array]) -> tuple[Any, Any]:
            current = inputs._replace(state=state | carry[1], rows=sliced[0], position=sliced[1])
            grads, updated, results = _pull_back(linearize, current, residual_labels)
            return (jax.tree.map(jnp.add, carry[0], grads), updated), results

        if count == 1:
            grads, updated, results = _pull_back(linearize, first, residual_labels)
            losses, aux = jax.tree.map(lambda result: result[None], results)
        else:
            zeros = jax.tree.map(lambda shard: widened(jnp.zeros_like(shard)), inputs.trained)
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
        return jax.vjp(
            lambda trained: self._forward(inputs._replace(trained=trained)), inputs.trained, has_aux=True
        )

    def _forward(self, inputs: Inputs) -> tuple[jax.Array, tuple[jax.Array, Any, ByLeaf]]:
        arguments = self.arguments
        values = inputs.state | inputs.shared | inputs.rows
        apart = arguments.batch_devices * self.microbatches > 1
        values |= {
            index: _folded(key, inputs.position) if apart else key for index, key in inputs.keys.items()
        }
        with remembering():
            for index, shards in (inputs.trained | inputs.frozen).items():
                hows = self.gathers[index]
                parts = {name: remembered(hows[name](s), s, hows[name]) for name, s in shards.items()}
                value = arguments.leaves[index].value
                is_composite = isinstance(value, Composite)
                values[index] = (
                    with_gathered_parts(value, parts, arguments.manual_axes) if is_composite else parts[WHOLE]
                )
            tree = arguments.rebuild(
                [values.get(index, leaf.value) for index, leaf in enumerate(arguments.leaves)]
            )
            model, args, kwargs = tree
            loss, aux = _split_result(self.loss_fn(model, *args, **kwargs), self.has_aux)
        watched = {
            index: values[index]
            for index in (*inputs.state, *inputs.trained, *inputs.frozen)
            if in_module(arguments.leaves[index]) and not isinstance(values[index], Composite)
        }
        return loss.total, (loss.count, aux, self._updates(tree, watched))

    def _updates(self, tree: Any, watched: ByLeaf) -> ByLeaf:
        """The new values of the Variables that the loss replaced, if only by passing them through."""
        before = self.arguments.leaves
        after = {leaf.path: leaf for leaf in flatten(tree)[0]}
        paths = {leaf.path for leaf in before}
        if added := [leaf for path, leaf in after.items() if path not in paths and leaf.variable is not None]:
            raise TrainingError(
                f"The loss added the Variable {name_of(added[0])}, but a sharded step keeps the model's "
                "structure. Take it out in the loss with nnx.pop, and return it as an auxiliary output."
            )
        updated = {}
        for index, old in watched.items():
            new = after[before[index].path].value if before[index].path in after else old
            if new is old:
                continue
            if jnp.shape(new) != old.shape:
                raise TrainingError(
                    f"The loss changed the shape of {name_of(before[index])} from {old.shape} to "
                    f"{jnp.shape(new)}, but a sharded step keeps the model's shapes."
                )
            if jnp.issubdtype(jnp.result_type(new), jnp.inexact) and not jnp.issubdtype(
                old.dtype, jnp.inexact
            ):
                raise TrainingError(
                    f"The loss stores floats in {name_of(before[index])}, which is {old.dtype}, but a sharded "
                    "step keeps the model's dtypes. Start it as a float."
                )
            updated[index] = jnp.asarray(new, old.dtype)
        return updated

    def _uneven(self) -> Labels:
        mesh = self.arguments.mesh
        axes = frozenset(
            axis for axis in self.arguments.batch_axes if mesh is not None and mesh.shape[axis] > 1
        )
        return axes | _MICROBATCH if self.microbatches > 1 else axes

    def _labels(self) -> Inputs:
        stepped = _DATA | _MICROBATCH
        rows = {index: stepped.union(*found.splits) for index, found in self.arguments.rows.items()}
        return Inputs(
            _WEIGHTS, _WEIGHTS, stepped, _DATA, _DATA, rows, stepped.union(self.arguments.batch_axes)
        )

    def _check_draws(self, labels: Labels) -> None:
        uneven, batch = self._uneven(), self.arguments.rows.values()
        shared = (label for label in labels if isinstance(label, Draw) and label.key.isdisjoint(uneven))
        if uneven and any(rows.fits(draw.shape) for draw in shared for rows in batch):
            warnings.warn(
                "The loss draws random numbers for its rows from a key that it closes over, so every device "
                "and microbatch gets the same ones, such as one dropout mask. Pass the key as an argument.",
                ShardaxWarning,
                stacklevel=2,
            )

    def _check_updates(self, labels: dict[int, Labels]) -> None:
        for index, found in labels.items():
            name, axes = name_of(self.arguments.leaves[index]), self.arguments.batch_axes
            if index not in self.arguments.state and found & _DATA:
                raise TrainingError(
                    f"The loss assigns to the weight {name}, but only a gathered copy would change. Hold "
                    "what the loss updates in a Variable that is no Param, such as an nnx.BatchStat."
                )
            if found & (self._uneven() - _MICROBATCH):
                raise TrainingError(
                    f"The loss updates {name} from its own device's rows, so the devices would disagree "
                    f"on it. Give a BatchNorm axis_name={axes}, or reduce the new value with "
                    f"jax.lax.pmean(value, {axes})."
                )


def _pull_back(
    linearize: Callable[..., Any], inputs: Inputs, labels: Any
) -> tuple[ByLeaf, ByLeaf, tuple[Mean, Any]]:
    """One microbatch's gradients, new state, loss and auxiliary output."""
    total, pullback, (count, aux, updated) = linearize(inputs)
    if labels is not None:
        # What the backward pass needs of the weights alone is computed again, and so gathered again,
        # and the rest of this second call is unused. `jax.checkpoint` would override the model's own
        # policies. The barrier keeps the compiler from reusing the first gathers.
        after_loss = lambda shard: jax.lax.optimization_barrier((total, shard))[1]  # noqa: E731
        trained, frozen = jax.tree.map(after_loss, (inputs.trained, inputs.frozen))
        again = linearize(inputs._replace(trained=trained, frozen=frozen))[1]
        kept, structure = jax.tree.flatten(pullback)
        choices = zip(jax.tree.leaves(labels), kept, jax.tree.leaves(again), strict=True)
        residuals = [new if found == _WEIGHTS | COMPUTED else old for found, old, new in choices]
        pullback = jax.tree.unflatten(structure, residuals)
    (grads,) = pullback(jnp.ones_like(total))
    updated = {index: value for index, value in updated.items() if index in inputs.state}
    return grads, updated, (Mean(total, count), aux)


def _split_result(result: Any, has_aux: bool) -> tuple[Mean, Any]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TrainingError(
            f"With has_aux=True the loss returns (loss, aux), but it returned {type(result).__name__}."
        )
    loss, aux = result if has_aux else (result, None)
    mean = loss if isinstance(loss, Mean) else Mean(loss, 1)
    numbers = all(
        isinstance(number, (jax.Array, int, float)) or hasattr(number, "dtype")
        for number in (mean.total, mean.count)
    )
    if (
        not numbers
        or jnp.shape(mean.total)
        or jnp.shape(mean.count)
        or not jnp.issubdtype(jnp.result_type(mean.total), jnp.floating)
    ):
        found = jax.tree.map(lambda number: f"{jnp.result_type(number)}{list(jnp.shape(number))}", loss)
        raise TrainingError(
            f"The loss must be a float scalar or sx.Mean of two scalars, but it is {found}. "
            "To return more, pass has_aux=True."
        )
    return Mean(jnp.asarray(mean.total), jnp.asarray(mean.count)), aux


def _microbatched(array: jax.Array, rows: Rows, count: int) -> jax.Array:
    shape = (*rows.local_shape[: rows.axis], count, *rows.local_shape[rows.axis :])
    return jnp.moveaxis(array.reshape(shape), rows.axis, 0)


def _folded(key: jax.Array, stream: jax.Array) -> jax.Array:
    if key.ndim and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.vmap(_folded, (0, None))(key, stream)
    return jax.random.fold_in(key, stream)
