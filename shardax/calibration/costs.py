"""Estimates the cost of each rounded weight: the KL divergence that it would cause alone, to second order.

That is half the square of the rounding error's dot product with the gradient of a sampled token's log-probability. So
one backward pass gives the costs of all weights. It goes one segment at a time, and holds only that one's gradients.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardax.calibration.forward import Forward
from shardax.calibration.graph import Value
from shardax.calibration.segments import Segment, matrices_in, segments_of
from shardax.calibration.subject import Subject
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray

Key = TypeVar("Key")


class _Constants(NamedTuple):
    """The arguments of a segment that get no gradient: its fixed arrays, and where in its leaf each stack starts."""

    fixed: list[ArrayLike]
    firsts: list[int]


class _Arguments(NamedTuple):
    """The arguments of `_run_segment`. `weights` are the segment's leaves that are quantized."""

    weights: list[jax.Array]
    inputs: list[jax.Array]
    constants: _Constants


def costs_of(
    subject: Subject, batches: Sequence[Sequence[jax.Array]], packed: Callable[[int], PackedArray]
) -> dict[int, float]:
    """Returns the cost on `batches` of each quantized leaf, by its index. `packed(index)` gives its rounded form.

    If the model's first result is not logits, a cost is half the mean squared error of that result.
    """
    forward = subject.forward
    stage_inputs = [stage.wanted for stage in forward.stages()]
    segments = segments_of(forward, [*stage_inputs, [forward.graph.results[0]]])
    costs = dict.fromkeys(forward.readings, 0.0)
    for number, batch in enumerate(batches):
        for index, cost in _costs_on_batch(segments, subject, batch, packed, jax.random.key(number)):
            costs[index] += cost / len(batches)
    return costs


def _costs_on_batch(
    segments: Sequence[Segment],
    subject: Subject,
    batch: Sequence[jax.Array],
    packed: Callable[[int], PackedArray],
    key: jax.Array,
) -> Iterator[tuple[int, float]]:
    """Runs the forward and the backward pass on one batch, and yields the index and the cost of each leaf."""
    devices = subject.devices
    result = subject.forward.graph.results[0]
    known = _activations(segments, subject, batch)
    gradients = {result: _probe(devices.to_device(known.pop(result)), key, subject.gives_logits)}
    weight_gradients: dict[int, jax.Array] = {}
    for position in reversed(range(len(segments))):
        for index, gradient in _backward(segments[position], subject, known, gradients):
            _accumulate(weight_gradients, index, gradient)
        # A gradient is complete once no earlier segment reads its leaf.
        read_earlier = set().union(*(segment.leaves for segment in segments[:position]))
        for index in sorted(weight_gradients.keys() - read_earlier):
            cost = _cost(weight_gradients.pop(index), subject.load(index), packed(index))
            yield index, float(devices.read(cost))


def _activations(
    segments: Sequence[Segment], subject: Subject, batch: Sequence[jax.Array]
) -> dict[Value, jax.Array]:
    """Runs the dense model on `batch`, and returns the batch's arrays and the outputs of every segment."""
    devices = subject.devices
    known = dict(zip(subject.forward.graph.batch, batch, strict=True))
    for segment in segments:
        arguments = _arguments_of(segment, subject, known)
        program = devices.shared(functools.partial(_run_segment, segment, subject.forward), *arguments)
        outputs = devices.to_host(devices.run(program, *arguments))
        known.update(zip(segment.outputs, outputs, strict=True))
    return known


def _arguments_of(segment: Segment, subject: Subject, known: Mapping[Value, jax.Array]) -> _Arguments:
    """Loads the leaves that `segment` reads, and brings its inputs to the devices."""
    load = functools.cache(subject.load)
    constants = _Constants(segment.fixed_arrays(load), [matrices.first for matrices in segment.matrices])
    weights = [load(index) for index in _chosen_leaves(segment, subject.forward)]
    inputs = subject.devices.to_device([known[value] for value in segment.inputs])
    return _Arguments(weights, inputs, constants)


def _run_segment(
    segment: Segment,
    forward: Forward,
    weights: list[jax.Array],
    inputs: list[jax.Array],
    constants: _Constants,
) -> list[jax.Array]:
    """Returns the outputs of `segment`, as a function in which every use of a quantized leaf reads `weights`."""
    by_leaf = dict(zip(_chosen_leaves(segment, forward), weights, strict=True))
    fixed = list(constants.fixed)
    for position, value in enumerate(segment.fixed):
        if value.part is not None and value.part.leaf in by_leaf:  # as when a tied embedding is looked up
            fixed[position] = by_leaf[value.part.leaf]
    stacks = [
        matrices_in(by_leaf[matrices.leaf], first, matrices)
        for matrices, first in zip(segment.matrices, constants.firsts, strict=True)
    ]
    (outputs,) = segment.run(fixed, [inputs], [stacks])
    return outputs


def _backward(
    segment: Segment,
    subject: Subject,
    known: Mapping[Value, jax.Array],
    gradients: dict[Value, jax.Array],
) -> list[tuple[int, jax.Array]]:
    """Backpropagates `gradients` in place from the outputs of `segment` to its inputs.

    Returns the index and the gradient of each quantized leaf that the segment reads.
    """
    devices = subject.devices
    forward = subject.forward
    with_gradient = [position for position, value in enumerate(segment.outputs) if value in gradients]

    def backward(
        arguments: _Arguments, cotangents: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array | None]]:
        def outputs(weights: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
            results = _run_segment(segment, forward, weights, inputs, arguments.constants)
            return [results[position] for position in with_gradient]

        _, pull_back = jax.vjp(outputs, arguments.weights, arguments.inputs)
        of_weights, of_inputs = pull_back(cotangents)
        # The gradient of an integer has the dtype float0.
        return of_weights, [None if each.dtype == jax.dtypes.float0 else each for each in of_inputs]

    arguments = _arguments_of(segment, subject, known)
    cotangents = [gradients.pop(segment.outputs[position]) for position in with_gradient]
    program = devices.shared(backward, arguments, cotangents)
    weight_gradients, input_gradients = devices.run(program, arguments, cotangents)
    for value, gradient in zip(segment.inputs, input_gradients, strict=True):
        if gradient is not None:
            _accumulate(gradients, value, gradient)
    return list(zip(_chosen_leaves(segment, forward), weight_gradients, strict=True))


def _accumulate(gradients: dict[Key, jax.Array], key: Key, gradient: jax.Array) -> None:
    if key in gradients:
        gradient = gradients[key] + gradient
    gradients[key] = gradient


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
    tokens = result.size // result.shape[-1]
    return (gradient / tokens**0.5).astype(result.dtype)


@jax.jit
def _cost(gradient: jax.Array, dense: jax.Array, packed: PackedArray) -> jax.Array:
    """Returns the cost of one weight's rounding error.

    The errors of two columns are independent, so each is squared alone, which gives a far steadier estimate.
    """
    error = dequantize(packed, jnp.float32) - dense.astype(jnp.float32).reshape(packed.shape)
    input_axis = -1 if packed.transposed else -2
    by_column = (gradient.reshape(packed.shape) * error).sum(axis=input_axis)
    return jnp.square(by_column).sum() / 2
