"""A model's forward pass as one flat list of steps, in which the products with chosen weights stand out.

A call that takes a chosen weight is inlined, and such a scan is unrolled. So each layer's product is a step
of its own, whatever module, `einsum` or loop it was written with.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.aliases import Tree
from shardax.calibration.weight_views import WeightView
from shardax.jaxpr.primitives import CALLS, RECOMPUTED
from shardax.jaxpr.reader import Operation, Program

GROUPED = "ragged_dot_general"
_PRODUCTS = ("dot_general", GROUPED)

StepFunction: TypeAlias = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]


class LeafPart(NamedTuple):
    """One array of the model: the index of its leaf, and its index among the arrays of that leaf."""

    leaf: int
    array: int


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the forward pass.

    Attributes:
        step: The step that computes it. None for an input or a constant.
        constant: Its value, if it is a constant of the program.
        part: Which of the model's arrays it is, if it is one.
        varies: Whether it depends on the batch.
        weights: If it does not depend on the batch, the chosen leaves that it is computed from.
        view: Its place in a chosen leaf, if it only rearranges the elements of that leaf.
    """

    step: "TracedStep | None" = None
    constant: Any = None
    part: LeafPart | None = None
    varies: bool = False
    weights: frozenset[int] = frozenset()
    view: WeightView | None = None


@dataclasses.dataclass(eq=False)
class TracedStep:
    """One operation. If it is a product with a view of a chosen leaf, `weight_side` is the index of that operand."""

    position: int
    function: StepFunction
    inputs: list[Value]
    outputs: list[Value]
    weight_side: int | None = None

    @property
    def weight_view(self) -> WeightView:
        """The view of the weight in a product."""
        assert self.weight_side is not None
        view = self.inputs[self.weight_side].view
        assert view is not None
        return view

    @property
    def operation(self) -> Operation:
        """The traced operation of a product."""
        assert isinstance(self.function, Operation)
        return self.function


class Graph:
    """The steps of `program`, which takes the arrays of the model's leaves and then those of a batch.

    Attributes:
        steps: In the order in which they run.
        batch: The arrays of the batch.
        results: The results of the program.
        multiplied: The chosen leaves that reach a product, or control flow that may hold one.
    """

    def __init__(
        self, program: Program, leaves: Sequence[Tree], batch: Tree, chosen: Collection[int]
    ) -> None:
        self.steps: list[TracedStep] = []
        self.multiplied: set[int] = set()
        self.batch = [Value(varies=True) for _ in jax.tree.leaves(batch)]
        inputs = []
        for index, leaf in enumerate(leaves):
            if index in chosen:
                view = WeightView.whole(index, leaf.shape)
                inputs.append(Value(part=LeafPart(index, 0), weights=frozenset([index]), view=view))
            else:
                count = len(jax.tree.leaves(leaf))
                inputs += [Value(part=LeafPart(index, array)) for array in range(count)]
        self.results = self._inline(program, inputs + self.batch)

    def _inline(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        """Adds the operations of `program`, and returns its results."""
        return program.run(inputs, self._add_operation, _constant, _constant)

    def _add_operation(self, operation: Operation, inputs: list[Value]) -> list[Value]:
        """Adds the steps of one operation, and returns its results."""
        weights = _weights_in(inputs)
        if not weights:
            return self._add_step(operation, inputs, len(operation.result_shapes)).outputs
        if operation.name in CALLS or operation.name == RECOMPUTED:
            return self._inline(operation.programs[0], inputs)
        if operation.name == "scan":
            return self._unroll(operation, inputs)
        if operation.name == "optimization_barrier":
            return inputs

        step = self._add_step(operation, inputs, len(operation.result_shapes))
        if operation.name in _PRODUCTS:
            self.multiplied |= weights
            step.weight_side = _weight_side(operation, inputs)
            if step.weight_side is not None:  # its result differs between the dense and the rounded model
                step.outputs[0] = Value(step, varies=True)
        elif operation.programs:
            self.multiplied |= weights
        elif inputs[0].view is not None:
            views = _views_of_results(operation, inputs[0].view, inputs[1:])
            for value, view in zip(step.outputs, views, strict=True):
                value.view = view
        return step.outputs

    def _add_step(self, function: StepFunction, inputs: list[Value], results: int) -> TracedStep:
        step = TracedStep(len(self.steps), function, inputs, [])
        varies = any(value.varies for value in inputs)
        weights = frozenset() if varies else _weights_in(inputs)
        step.outputs = [Value(step, varies=varies, weights=weights) for _ in range(results)]
        self.steps.append(step)
        return step

    def _unroll(self, scan: Operation, inputs: list[Value]) -> list[Value]:
        """Adds the body of `scan` once for each iteration, and returns the last carry and the stacked outputs."""
        constants = inputs[: scan.carries.start]
        carry = inputs[scan.carries.start : scan.carries.stop]
        stacks = inputs[scan.carries.stop :]
        indices = range(scan.scan_options["length"])
        order = reversed(indices) if scan.scan_options["reverse"] else indices
        outputs_at = {}
        for index in order:
            slices = [self._add_slice(stack, index) for stack in stacks]
            results = self._inline(scan.programs[0], [*constants, *carry, *slices])
            carry = results[: len(scan.carries)]
            outputs_at[index] = results[len(scan.carries) :]

        stacked = []
        for pieces in zip(*(outputs_at[index] for index in indices), strict=True):
            stacked += self._add_step(_stacked, list(pieces), 1).outputs
        return carry + stacked

    def _add_slice(self, stack: Value, index: int) -> Value:
        """Adds a step for `stack[index]`, and returns its result."""
        # The index is an array, and so an argument, so that all layers share a compiled program.
        index_value = _constant(np.array([index]))
        (value,) = self._add_step(_indexed, [stack, index_value], 1).outputs
        if stack.view is not None:
            value.view = stack.view.indexed(0, index)
        return value


def _weights_in(values: Sequence[Value]) -> frozenset[int]:
    return frozenset().union(*(value.weights for value in values))


def _weight_side(product: Operation, inputs: Sequence[Value]) -> int | None:
    """Returns the index of the operand that is a view of a weight. A grouped product has its weight on the right."""
    if inputs[1].view is not None:
        return 1
    if inputs[0].view is not None and product.name != GROUPED:
        return 0
    return None


def _views_of_results(
    operation: Operation, view: WeightView, other_inputs: Sequence[Value]
) -> list[WeightView | None]:
    """Returns the view, or None, for each result of an operation whose first operand is `view`."""
    shapes = [shape or () for shape in operation.result_shapes]
    if operation.name == "unstack":
        return [view.indexed(operation.settings["axis"], index) for index in range(len(shapes))]
    if operation.name == "split":
        return view.split(operation.settings["axis"], shapes)
    if operation.name == "dynamic_slice" and all(start.constant is not None for start in other_inputs):
        starts = [int(start.constant) for start in other_inputs]
        return [view.sliced(starts, shapes[0])]
    if not other_inputs and len(shapes) == 1:
        return [view.after(operation)]
    return [None] * len(shapes)


def _constant(value: object) -> Value:
    return Value(constant=value)


def _indexed(operands: Sequence[jax.Array]) -> list[jax.Array]:
    stack, index = operands
    return [lax.dynamic_index_in_dim(stack, index[0], keepdims=False)]


def _stacked(operands: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.stack(operands)]
