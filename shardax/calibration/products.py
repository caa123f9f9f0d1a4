"""Reading a product as rows of inputs times a stack of matrices `[stack, in, out]`."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from shardax.calibration.graph import GROUPED, TracedStep, Value
from shardax.calibration.weight_views import Run, WeightView
from shardax.geometry.box import Shape, row_major_strides
from shardax.jaxpr.reader import Operation
from shardax.kernels.grouped import grouped_matmul
from shardax.nn.matrices import Matrix


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """A reshape to `parted`, a transposition by `order`, and a reshape to `shape`."""

    parted: Shape
    order: Shape
    shape: Shape

    def __call__(self, array: jax.Array) -> jax.Array:
        return array.reshape(self.parted).transpose(self.order).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Neighbouring matrices of a leaf's stack, which one product takes together.

    Attributes:
        leaf: The index of the weight.
        first: The index of the first within its stack.
        axes: The sizes of the axes of the stack that they span.
        apart: For each axis, whether its matrices have inputs of their own, as experts do and heads do not.
        inputs: The rows of a matrix.
        outputs: Its columns.
        transposed: Whether the weight holds it as `[out, in]`.
    """

    leaf: int
    first: int
    axes: Shape
    apart: tuple[bool, ...]
    inputs: int
    outputs: int
    transposed: bool

    @property
    def count(self) -> int:
        return math.prod(self.axes)

    @property
    def stack(self) -> int:
        """How many different inputs they have."""
        return math.prod(size for size, apart in zip(self.axes, self.apart, strict=True) if apart)

    def side_by_side(self, matrices: jax.Array) -> jax.Array:
        """Maps `[count, rows, out]` to `[stack, rows, columns]`, in which those with the same inputs are joined."""
        _, rows, outputs = matrices.shape
        return (
            matrices.reshape(*self.axes, rows, outputs).transpose(self._order).reshape(self.stack, rows, -1)
        )

    def one_by_one(self, joined: jax.Array) -> jax.Array:
        """Undoes `side_by_side`."""
        sizes = (*self.axes, joined.shape[1], self.outputs)
        parted = joined.reshape([sizes[axis] for axis in self._order])
        return parted.transpose(np.argsort(self._order)).reshape(self.count, *sizes[-2:])

    @property
    def _order(self) -> Shape:
        own = [axis for axis, apart in enumerate(self.apart) if apart]
        shared = [axis for axis, apart in enumerate(self.apart) if not apart]
        return (*own, len(self.axes), *shared, len(self.axes) + 1)


@dataclasses.dataclass(frozen=True)
class TracedProduct:
    """A step that multiplies by `matrices`.

    Attributes:
        as_rows: Makes `[stack, rows, in]` of the other operand. None if that is `[rows, in]`, sorted by expert.
        as_operand: Makes the weight's operand of the matrices, as the weight holds them.
    """

    step: TracedStep
    matrices: Matrices
    as_rows: Rearrangement | None
    as_operand: Rearrangement

    @property
    def others(self) -> list[Value]:
        """The inputs, and for experts the number of rows that each has."""
        return [value for side, value in enumerate(self.step.inputs) if side != self.step.weight_side]

    def __call__(self, others: Sequence[jax.Array], matrices: jax.Array) -> jax.Array:
        """Returns the step's result with these `matrices` for the weight's."""
        operation = _operation(self.step)
        side = self.step.weight_side
        assert side is not None
        weight = self.as_operand(matrices).astype(operation.inputs[side].aval.dtype)
        if self.as_rows is None:  # on a CPU, `ragged_dot` would multiply every row by every expert
            return grouped_matmul(others[0], weight, others[1]).astype(operation.result_dtype)
        return operation([*others[:side], weight, *others[side:]])[0]


def summed_axes(step: TracedStep, shape: Shape) -> list[int]:
    """Returns the axes of a weight of `shape` that the product `step` sums over."""
    strides = row_major_strides(shape)
    view = _view(step).cut_at(strides)
    summed, _ = _axes_of_weight(step)
    runs = [run for axis in summed for run in view.axes[axis]]
    return [
        axis
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if any(stride <= run.stride < size * stride for run in runs)
    ]


def product_of(step: TracedStep, matrix: Matrix, shape: Shape) -> TracedProduct | None:
    """Reads `step`, whose weight has `shape`. Returns None unless it sums over all inputs of whole matrices."""
    *_, inputs, outputs = matrix.shape(shape)
    size = inputs * outputs
    view = _view(step).cut_at([inputs if matrix.transposed else outputs, size])
    lowest = 1 if matrix.transposed else outputs
    of_inputs = _major_first([run for run in view.runs if lowest <= run.stride < lowest * inputs])
    of_stack = _major_first([run for run in view.runs if run.stride >= size])
    if not view.is_contiguous or view.offset % size or math.prod(view.shape) != size * _size(of_stack):
        return None

    summed, batched = _axes_of_weight(step)
    paired = {axis: view.axes[own] for own, axis in (summed | batched).items()}  # by the other operand's axes
    shared = [run for runs in paired.values() for run in runs]
    summed_runs = {run for axis in summed for run in view.axes[axis]}
    if (
        _size(of_inputs) != inputs
        or not set(of_inputs) <= summed_runs
        or not set(shared) <= {*of_inputs, *of_stack}
    ):
        return None

    is_grouped = _operation(step).name == GROUPED
    apart = tuple(is_grouped or run in shared for run in of_stack)
    sizes = tuple(run.size for run in of_stack)
    matrices = Matrices(view.leaf, view.offset // size, sizes, apart, inputs, outputs, matrix.transposed)
    stored = _major_first(view.runs)
    as_operand = Rearrangement(
        tuple(run.size for run in stored), tuple(map(stored.index, view.runs)), view.shape
    )
    if is_grouped:
        is_plain = (_operation(step).operand_shapes[0] or ())[1:] == (inputs,) and view.runs == stored
        return TracedProduct(step, matrices, None, as_operand) if is_plain or matrix.transposed else None
    own = [run for run in of_stack if run in shared]
    return TracedProduct(step, matrices, _as_rows(step, paired, own, of_inputs), as_operand)


def _as_rows(
    step: TracedStep, paired: dict[int, tuple[Run, ...]], of_stack: list[Run], of_inputs: list[Run]
) -> Rearrangement:
    """Returns the way to `[stack, rows, in]` from the other operand, whose `paired` axes are runs of the weight."""
    assert step.weight_side is not None
    parted: list[int] = []
    positions = {}
    free = []
    for axis, size in enumerate(_operation(step).operand_shapes[1 - step.weight_side] or ()):
        if axis not in paired:
            free.append(len(parted))
            parted.append(size)
        for run in paired.get(axis, ()):
            positions[run] = len(parted)
            parted.append(run.size)
    order = (*(positions[run] for run in of_stack), *free, *(positions[run] for run in of_inputs))
    return Rearrangement(tuple(parted), order, (_size(of_stack), -1, _size(of_inputs)))


def _axes_of_weight(step: TracedStep) -> tuple[dict[int, int], dict[int, int]]:
    """Returns the summed axes and the batch axes of the weight's operand, each mapped to the other operand's."""
    settings = _operation(step).settings
    numbers = (
        settings.get("dimension_numbers") or settings["ragged_dot_dimension_numbers"].dot_dimension_numbers
    )
    side = step.weight_side
    assert side is not None
    summed, batched = (dict(zip(axes[side], axes[1 - side], strict=True)) for axes in numbers)
    return summed, batched


def _operation(step: TracedStep) -> Operation:
    assert isinstance(step.function, Operation)
    return step.function


def _view(step: TracedStep) -> WeightView:
    assert step.weight_side is not None
    view = step.inputs[step.weight_side].view
    assert view is not None
    return view


def _major_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: -run.stride)


def _size(runs: Sequence[Run]) -> int:
    return math.prod(run.size for run in runs)
