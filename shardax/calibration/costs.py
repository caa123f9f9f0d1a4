"""What each rounded weight costs: the KL divergence that it would cause alone, to second order.

That is half the square of the error's product with the gradient of a sampled token's log-probability. So one backward
pass prices all weights. It goes a segment at a time, and holds only that segment's gradients.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shardax.calibration.forward import Forward
from shardax.calibration.graph import Value
from shardax.calibration.segments import Segment, matrices_in, segments_of
from shardax.calibration.subject import Subject
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray


def costs_of(
    subject: Subject, batches: Sequence[Sequence[jax.Array]], packed: Callable[[int], PackedArray]
) -> dict[int, float]:
    """Returns the cost of each chosen leaf on `batches`, by its index. `packed` gives its rounded form likewise.

    If the model's first result is not logits, a cost is half the mean squared error of that.
    """
    forward = subject.forward
    devices = subject.devices
    result = forward.graph.results[0]
    segments = segments_of(forward, [*(stage.wanted for stage in forward.stages()), [result]])
    costs = dict.fromkeys(forward.readings, 0.0)
    for number, batch in enumerate(batches):
        known = dict(zip(forward.graph.batch, batch, strict=True))
        for segment in segments:
            function, arguments = _bound(segment, subject, known)
            results = devices.run(devices.shared(function, *arguments), *arguments)
            known.update(zip(segment.outputs, devices.parked(results), strict=True))
        gradients = {
            result: _probe(devices.fetched(known.pop(result)), jax.random.key(number), subject.gives_logits)
        }

        of_weights: dict[int, jax.Array] = {}
        for position in reversed(range(len(segments))):
            for index, gradient in _pulled_back(segments[position], subject, known, gradients):
                of_weights[index] = of_weights[index] + gradient if index in of_weights else gradient
            earlier = set().union(*(segment.leaves for segment in segments[:position]))
            for index in sorted(of_weights.keys() - earlier):
                cost = _cost(of_weights.pop(index), subject.load(index), packed(index))
                costs[index] += float(devices.read(cost)) / len(batches)
    return costs


def _bound(
    segment: Segment, subject: Subject, known: Mapping[Value, jax.Array]
) -> tuple[Callable[..., list[jax.Array]], tuple[Any, ...]]:
    """Returns the segment as a function of its chosen weights, its inputs and the rest, and those arguments."""
    chosen = _chosen_leaves(segment, subject.forward)
    load = functools.cache(subject.load)

    def run(
        weights: list[jax.Array], inputs: list[jax.Array], rest: tuple[list[Any], list[int]]
    ) -> list[jax.Array]:
        by_leaf = dict(zip(chosen, weights, strict=True))
        fixed = [
            by_leaf.get(value.part[0], array) if value.part else array
            for value, array in zip(segment.fixed, rest[0], strict=True)
        ]
        matrices = [
            matrices_in(by_leaf[own.leaf], first, own)
            for own, first in zip(segment.matrices, rest[1], strict=True)
        ]
        return segment.run(fixed, [inputs], [matrices])[0]

    rest = segment.fixed_arrays(load), [matrices.first for matrices in segment.matrices]
    return run, (
        list(map(load, chosen)),
        subject.devices.fetched([known[value] for value in segment.inputs]),
        rest,
    )


def _pulled_back(
    segment: Segment,
    subject: Subject,
    known: Mapping[Value, jax.Array],
    gradients: dict[Value, jax.Array],
) -> list[tuple[int, jax.Array]]:
    """Moves `gradients` from the outputs of `segment` to its inputs, and returns those of its chosen weights."""
    devices = subject.devices
    reached = [position for position, value in enumerate(segment.outputs) if value in gradients]
    function, arguments = _bound(segment, subject, known)

    def backward(weights: list[jax.Array], inputs: list[jax.Array], rest: Any, given: list[jax.Array]) -> Any:
        def outputs(weights: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
            results = function(weights, inputs, rest)
            return [results[position] for position in reached]

        of_weights, of_inputs = jax.vjp(outputs, weights, inputs)[1](given)
        return of_weights, [None if own.dtype == jax.dtypes.float0 else own for own in of_inputs]

    given = [gradients.pop(segment.outputs[position]) for position in reached]
    of_weights, of_inputs = devices.run(devices.shared(backward, *arguments, given), *arguments, given)
    for value, gradient in zip(segment.inputs, of_inputs, strict=True):
        if gradient is not None:
            gradients[value] = gradients[value] + gradient if value in gradients else gradient
    return list(zip(_chosen_leaves(segment, subject.forward), of_weights, strict=True))


def _chosen_leaves(segment: Segment, forward: Forward) -> list[int]:
    return [index for index in segment.leaves if index in forward.readings]


@functools.partial(jax.jit, static_argnums=2)
def _probe(result: jax.Array, key: jax.Array, is_logits: bool) -> jax.Array:
    """Returns a random gradient of `result` whose covariance is the curvature of the mean loss.

    A sampled token would give the same on average, but would reach only one row of the head.
    """
    signs = jax.random.rademacher(key, result.shape, jnp.float32)
    if not is_logits:
        return (signs / result.size**0.5).astype(result.dtype)
    probabilities = jax.nn.softmax(result.astype(jnp.float32))
    noise = jnp.sqrt(probabilities) * signs
    gradient = noise - probabilities * noise.sum(axis=-1, keepdims=True)
    return (gradient / (result.size // result.shape[-1]) ** 0.5).astype(result.dtype)


@jax.jit
def _cost(gradient: jax.Array, dense: jax.Array, packed: PackedArray) -> jax.Array:
    """The errors of two columns are independent, so each is squared alone, which gives a far steadier estimate."""
    error = dequantize(packed, jnp.float32) - dense.astype(jnp.float32).reshape(packed.shape)
    by_column = (gradient.reshape(packed.shape) * error).sum(axis=-1 if packed.transposed else -2)
    return jnp.square(by_column).sum() / 2
