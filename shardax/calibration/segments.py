"""Cuts a forward pass into the programs that lead from one stage's inputs to the next one's."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from shardax.calibration.forward import Forward
from shardax.calibration.graph import TracedStep, Value
from shardax.calibration.products import Matrices, TracedProduct
from shardax.layouts.flat_array import LeafValue

_Stream: TypeAlias = dict[Value, Any]
"""The array or the constant that each value has in one run of a segment."""


@dataclasses.dataclass
class Segment:
    """The steps that some wanted values need, and that no earlier segment has run.

    What does not depend on the batch is computed again in each segment that needs it.

    Attributes:
        steps: In the order in which they run.
        products: The steps that multiply by chosen matrices.
        inputs: The values that it takes from the batch or from earlier segments.
        fixed: The arrays of the model and the constants that it takes, other than the matrices of its products.
        outputs: The wanted values, and those that later segments take.
    """

    steps: list[TracedStep]
    products: dict[TracedStep, TracedProduct]
    inputs: list[Value]
    fixed: list[Value]
    outputs: list[Value]

    @property
    def matrices(self) -> list[Matrices]:
        """The matrices of its products, each once."""
        return list(dict.fromkeys(product.matrices for product in self.products.values()))

    @property
    def fixed_leaves(self) -> list[int]:
        """The indices of the model's leaves that it reads outside its products."""
        return [value.part.leaf for value in self.fixed if value.part is not None]

    @property
    def leaves(self) -> list[int]:
        """The indices of all leaves that it reads, each once."""
        multiplied = [matrices.leaf for matrices in self.matrices]
        return list(dict.fromkeys(self.fixed_leaves + multiplied))

    def fixed_arrays(self, load: Callable[[int], LeafValue]) -> list[ArrayLike]:
        """Returns the arrays of `fixed`. `load` gives the value of a leaf by its index."""
        arrays = []
        for value in self.fixed:
            if value.part is None:
                arrays.append(value.constant)
            else:
                leaf_arrays = jax.tree.leaves(load(value.part.leaf))
                arrays.append(leaf_arrays[value.part.array])
        return arrays

    def run(
        self,
        fixed: Sequence[ArrayLike],
        inputs: Sequence[Sequence[jax.Array]],
        weights: Sequence[Sequence[jax.Array]],
    ) -> list[list[jax.Array]]:
        """Runs the segment in one or more streams, and returns the `outputs` of each.

        All streams take the first one's integers. So they route each token to the same experts, and their rows match.

        Args:
            fixed: The arrays of `self.fixed`, which the streams share.
            inputs: For each stream, the arrays of `self.inputs`.
            weights: For each stream, the arrays of `self.matrices`.
        """
        streams: list[_Stream] = []
        for arrays in inputs:
            stream: _Stream = dict(zip(self.fixed, fixed, strict=True))
            stream.update(zip(self.inputs, arrays, strict=True))
            streams.append(stream)

        leader = streams[0]
        for step in self.steps:
            leader_results = self._results(step, leader, weights[0])
            leader.update(zip(step.outputs, leader_results, strict=True))
            for stream, stream_weights in zip(streams[1:], weights[1:], strict=True):
                results = leader_results
                if step in self.products or not _have_same_inputs(step, stream, leader):
                    results = self._results(step, stream, stream_weights)
                for value, result in zip(step.outputs, results, strict=True):
                    is_integer = jnp.issubdtype(leader[value].dtype, jnp.signedinteger)
                    stream[value] = leader[value] if is_integer else result
        return [_read_all(stream, self.outputs) for stream in streams]

    def _results(
        self, step: TracedStep, stream: _Stream, weights: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        product = self.products.get(step)
        if product is None:
            return step.function(_read_all(stream, step.inputs))
        matrices = weights[self.matrices.index(product.matrices)]
        return [product(_read_all(stream, product.other_inputs), matrices)]


def segments_of(forward: Forward, wanted: Iterable[Sequence[Value]]) -> list[Segment]:
    """Returns a segment for each list of `wanted` values."""
    done = set(forward.graph.batch)
    segments = []
    for values in wanted:
        segment = _segment(forward, values, done)
        done.update(_activations_of(segment))
        segments.append(segment)

    needed_later: set[Value] = set()
    for segment in reversed(segments):
        passed_on = [value for value in _activations_of(segment) if value in needed_later]
        segment.outputs = list(dict.fromkeys(segment.outputs + passed_on))
        needed_later.update(segment.inputs)
    return segments


def _activations_of(segment: Segment) -> Iterator[Value]:
    """Yields the values that `segment` computes and that depend on the batch."""
    for step in segment.steps:
        yield from (value for value in step.outputs if value.varies)


def matrices_in(weight: jax.Array, first: jax.Array | int, matrices: Matrices) -> jax.Array:
    """Returns `matrices` as the dense `weight` holds them. `first` is an argument, so that layers share a program."""
    shape = (matrices.inputs, matrices.outputs)
    if matrices.transposed:
        shape = (matrices.outputs, matrices.inputs)
    return lax.dynamic_slice_in_dim(weight.reshape(-1, *shape), first, matrices.count)


def _segment(forward: Forward, wanted: Sequence[Value], done: set[Value]) -> Segment:
    """Returns the segment that computes `wanted`, found by walking back to the values that are `done`."""
    steps: set[TracedStep] = set()
    sources: dict[Value, None] = {}  # an ordered set, so that layers of one kind get the same program
    waiting = list(wanted)
    while waiting:
        value = waiting.pop()
        step = value.step
        if value in done or step is None:
            sources[value] = None
        elif step not in steps:
            steps.add(step)
            product = forward.products.get(step)
            waiting += step.inputs if product is None else product.other_inputs
    ordered = sorted(steps, key=lambda step: step.position)
    products = {step: forward.products[step] for step in ordered if step in forward.products}
    inputs = [value for value in sources if value.varies]
    fixed = [value for value in sources if not value.varies and not _is_literal(value)]
    return Segment(ordered, products, inputs, fixed, list(wanted))


def _is_literal(value: Value) -> bool:
    """Returns whether a value is a scalar on the host, which is compiled into the program and is no argument."""
    if value.constant is None or isinstance(value.constant, jax.Array):
        return False
    return np.ndim(value.constant) == 0


def _read_all(stream: _Stream, values: Sequence[Value]) -> list[jax.Array]:
    return [value.constant if _is_literal(value) else stream[value] for value in values]


def _have_same_inputs(step: TracedStep, a: _Stream, b: _Stream) -> bool:
    """Returns whether two streams give `step` the very same arrays, so that it need run only once."""
    pairs = zip(_read_all(a, step.inputs), _read_all(b, step.inputs), strict=True)
    return all(in_a is in_b for in_a, in_b in pairs)
