"""A model's forward pass as one flat list of steps, in which the products with chosen weights stand out.

Calls and scans that take a chosen weight are opened, and a scan is unrolled. So each layer's product is a step
of its own, whatever module, `einsum` or loop it was written with.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.calibration.weight_views import WeightView
from shardax.jaxpr.primitives import CALLS, RECOMPUTED
from shardax.jaxpr.reader import Operation, Program

GROUPED = "ragged_dot_general"
_PRODUCTS = ("dot_general", GROUPED)


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the forward pass.

    Attributes:
        step: What makes it. None for an input or a constant.
        constant: Its value, if the program holds that.
        part: The index of the model's leaf and of the array within that, if it is one.
        varies: Whether it depends on the batch.
        weights: If it does not vary, the chosen leaves that it is made of.
        view: How it shows a chosen leaf, if it only rearranges that.
    """

    step: "TracedStep | None" = None
    constant: Any = None
    part: tuple[int, int] | None = None
    varies: bool = False
    weights: frozenset[int] = frozenset()
    view: WeightView | None = None


@dataclasses.dataclass(eq=False)
class TracedStep:
    """One operation. `weight_side` is the operand that shows a chosen leaf, if it is a product with one."""

    position: int
    function: Callable[[Sequence[Any]], Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value]
    weight_side: int | None = None


class Graph:
    """The steps of `program`, which takes the arrays of the model's leaves and then those of a batch.

    Attributes:
        steps: In the order in which they run.
        batch: The arrays of the batch.
        results: Those of the program.
        hidden: The chosen leaves that reach a product or a loop in a way that cannot be followed.
    """

    def __init__(self, program: Program, leaves: Sequence[Any], batch: Any, chosen: Collection[int]) -> None:
        self.steps: list[TracedStep] = []
        self.hidden: set[int] = set()
        self.batch = [Value(varies=True) for _ in jax.tree.leaves(batch)]
        inputs = []
        for index, leaf in enumerate(leaves):
            if index in chosen:
                view = WeightView.whole(index, leaf.shape)
                inputs.append(Value(part=(index, 0), weights=frozenset([index]), view=view))
            else:
                inputs += [Value(part=(index, part)) for part in range(len(jax.tree.leaves(leaf)))]
        self.results = self._opened(program, inputs + self.batch)

    def _opened(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        return program.run(inputs, self._added, _constant, _constant)

    def _added(self, operation: Operation, inputs: list[Value]) -> list[Value]:
        weights = frozenset().union(*(value.weights for value in inputs))
        if weights and (operation.name in CALLS or operation.name == RECOMPUTED):
            return self._opened(operation.programs[0], inputs)
        if weights and operation.name == "scan":
            return self._unrolled(operation, inputs)
        if weights and operation.name == "optimization_barrier":
            return inputs
        step = self._step(operation, inputs, len(operation.result_shapes))
        if weights and operation.name in _PRODUCTS:
            sides = (1,) if operation.name == GROUPED else (1, 0)
            step.weight_side = next((side for side in sides if inputs[side].view), None)
            if step.weight_side is not None:
                step.outputs[0] = Value(step, varies=True)
            self.hidden |= weights
        elif weights and operation.programs:
            self.hidden |= weights
        elif inputs and inputs[0].view:
            _follow(operation, inputs, step.outputs)
        return step.outputs

    def _step(
        self, function: Callable[[Sequence[Any]], Sequence[Any]], inputs: list[Value], results: int
    ) -> TracedStep:
        step = TracedStep(len(self.steps), function, inputs, [])
        varies = any(value.varies for value in inputs)
        weights = frozenset() if varies else frozenset().union(*(value.weights for value in inputs))
        step.outputs = [Value(step, varies=varies, weights=weights) for _ in range(results)]
        self.steps.append(step)
        return step

    def _unrolled(self, scan: Operation, inputs: list[Value]) -> list[Value]:
        carries = scan.carries
        rounds = range(scan.scan_options["length"])
        carried = inputs[carries.start : carries.stop]
        made = {}
        for index in reversed(rounds) if scan.scan_options["reverse"] else rounds:
            slices = [self._slice(stack, index) for stack in inputs[carries.stop :]]
            results = self._opened(scan.programs[0], [*inputs[: carries.start], *carried, *slices])
            carried = results[: len(carries)]
            made[index] = results[len(carries) :]
        columns = zip(*(made[index] for index in rounds), strict=True)
        return carried + [self._step(_stacked, list(column), 1).outputs[0] for column in columns]

    def _slice(self, stack: Value, index: int) -> Value:
        # The index is an argument, so that all layers share a compiled program.
        (value,) = self._step(_indexed, [stack, _constant(np.array([index]))], 1).outputs
        if stack.view is not None:
            rest = stack.view.shape[1:]
            row = stack.view.sliced((index, *[0] * len(rest)), (1, *rest))
            value.view = row and row.reshaped(rest)
        return value


def _follow(operation: Operation, inputs: list[Value], outputs: list[Value]) -> None:
    """Gives the results of an operation on a view their views."""
    view = inputs[0].view
    assert view is not None
    if operation.name in ("split", "unstack"):
        axis = operation.settings["axis"]
        starts = [0] * len(view.shape)
        for value, shape in zip(outputs, operation.result_shapes, strict=True):
            assert shape is not None
            box = shape if operation.name == "split" else (*shape[:axis], 1, *shape[axis:])
            piece = view.sliced(starts, box)
            value.view = piece and piece.reshaped(shape)
            starts[axis] += box[axis]
    elif operation.name == "dynamic_slice" and all(start.constant is not None for start in inputs[1:]):
        outputs[0].view = view.sliced(
            [int(start.constant) for start in inputs[1:]], operation.result_shapes[0] or ()
        )
    elif len(inputs) == len(outputs) == 1:
        outputs[0].view = view.after(operation)


def _constant(value: Any) -> Value:
    return Value(constant=value)


def _indexed(operands: Sequence[jax.Array]) -> list[jax.Array]:
    stack, index = operands
    return [lax.dynamic_index_in_dim(stack, index[0], keepdims=False)]


def _stacked(operands: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.stack(operands)]
