"""Cutting a forward pass into the programs that lead from one stage's inputs to the next one's."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.calibration.forward import Forward
from shardax.calibration.graph import TracedStep, Value
from shardax.calibration.products import Matrices, TracedProduct


@dataclasses.dataclass
class Segment:
    """The steps that have not run yet, of those that some wanted values need.

    What does not depend on the batch is computed again wherever it is needed.

    Attributes:
        steps: In order.
        products: Those among them that multiply by chosen matrices.
        inputs: What they take from the batch or from earlier segments.
        fixed: The arrays of the model and the constants that they take.
        outputs: What is wanted, and what later segments take.
    """

    steps: list[TracedStep]
    products: dict[TracedStep, TracedProduct]
    inputs: list[Value]
    fixed: list[Value]
    outputs: list[Value]

    @property
    def matrices(self) -> list[Matrices]:
        return list(dict.fromkeys(product.matrices for product in self.products.values()))

    @property
    def leaves(self) -> list[int]:
        """The indices of the model's leaves that it reads."""
        read = [value.part[0] for value in self.fixed if value.part is not None]
        return list(dict.fromkeys([*read, *(matrices.leaf for matrices in self.matrices)]))

    def fixed_arrays(self, load: Callable[[int], Any]) -> list[Any]:
        """Returns the arrays of `fixed`, given the way from the index of a leaf to its value."""
        return [
            value.constant if value.part is None else jax.tree.leaves(load(value.part[0]))[value.part[1]]
            for value in self.fixed
        ]

    def run(
        self, fixed: Sequence[Any], inputs: Sequence[Sequence[Any]], weights: Sequence[Sequence[jax.Array]]
    ) -> list[list[jax.Array]]:
        """Returns the `outputs` of each stream, given the `inputs` and the `matrices` of each.

        All streams take the first one's integers. So they route each token to the same experts, and their rows match.
        """
        streams = [dict(zip((*self.fixed, *self.inputs), (*fixed, *own), strict=True)) for own in inputs]
        for step in self.steps:
            first = self._results(step, streams[0], weights[0])
            for known, own in zip(streams[1:], weights[1:], strict=True):
                is_same = step not in self.products and all(
                    _read(known, value) is _read(streams[0], value) for value in step.inputs
                )
                results = first if is_same else self._results(step, known, own)
                for value, leading, result in zip(step.outputs, first, results, strict=True):
                    known[value] = leading if jnp.issubdtype(leading.dtype, jnp.signedinteger) else result
            streams[0].update(zip(step.outputs, first, strict=True))
        return [[_read(known, value) for value in self.outputs] for known in streams]

    def _results(
        self, step: TracedStep, known: Mapping[Value, Any], weights: Sequence[jax.Array]
    ) -> Sequence[Any]:
        if product := self.products.get(step):
            others = [_read(known, value) for value in product.others]
            return [product(others, weights[self.matrices.index(product.matrices)])]
        return step.function([_read(known, value) for value in step.inputs])


def segments_of(forward: Forward, wanted: Iterable[Sequence[Value]]) -> list[Segment]:
    """Returns a segment for each list of `wanted` values."""
    done = set(forward.graph.batch)
    segments = []
    for values in wanted:
        segment = _segment(forward, values, done)
        done.update(value for step in segment.steps for value in step.outputs if value.varies)
        segments.append(segment)
    needed: set[Value] = set()
    for segment in reversed(segments):
        made = [value for step in segment.steps for value in step.outputs if value.varies and value in needed]
        segment.outputs = list(dict.fromkeys([*segment.outputs, *made]))
        needed.update(segment.inputs)
    return segments


def matrices_in(weight: jax.Array, first: jax.Array | int, matrices: Matrices) -> jax.Array:
    """Returns `matrices` as the dense `weight` holds them. `first` is an argument, so that layers share a program."""
    shape = (
        (matrices.outputs, matrices.inputs) if matrices.transposed else (matrices.inputs, matrices.outputs)
    )
    return lax.dynamic_slice_in_dim(weight.reshape(-1, *shape), first, matrices.count)


def _segment(forward: Forward, wanted: Sequence[Value], done: set[Value]) -> Segment:
    steps: set[TracedStep] = set()
    sources: dict[Value, None] = {}  # in an order that like layers share
    waiting = list(wanted)
    while waiting:
        value = waiting.pop()
        step = value.step
        if value in done or step is None:
            sources[value] = None
        elif step not in steps:
            steps.add(step)
            waiting += forward.products[step].others if step in forward.products else step.inputs
    ordered = sorted(steps, key=lambda step: step.position)
    products = {step: forward.products[step] for step in ordered if step in forward.products}
    inputs = [value for value in sources if value.varies]
    fixed = [value for value in sources if not value.varies and not _is_literal(value)]
    return Segment(ordered, products, inputs, fixed, list(wanted))


def _is_literal(value: Value) -> bool:
    return (
        value.constant is not None
        and np.ndim(value.constant) == 0
        and not isinstance(value.constant, jax.Array)
    )


def _read(known: Mapping[Value, Any], value: Value) -> Any:
    return value.constant if _is_literal(value) else known[value]
