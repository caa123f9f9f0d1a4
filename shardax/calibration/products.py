"""Reads a traced product as rows of inputs times a stack of matrices `[stack, in, out]`."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from shardax.calibration.graph import GROUPED, TracedStep, Value
from shardax.calibration.weight_views import SubAxis, WeightView, size_of
from shardax.geometry.box import Shape, row_major_strides
from shardax.kernels.grouped import grouped_matmul
from shardax.nn.matrices import Matrix


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """A reshape to `split_shape`, a transposition by `order`, and a reshape to `shape`."""

    split_shape: Shape
    order: Shape
    shape: Shape

    def __call__(self, array: jax.Array) -> jax.Array:
        return array.reshape(self.split_shape).transpose(self.order).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Neighbouring matrices of a leaf's stack, which one product takes together.

    Attributes:
        leaf: The index of the weight.
        first: The index of the first within its stack.
        axes: The sizes of the axes of the stack that they span.
        has_own_inputs: For each axis, whether its matrices have inputs of their own, as experts do and heads do not.
        inputs: The number of rows of a matrix.
        outputs: The number of its columns.
        transposed: Whether the weight holds it as `[out, in]`.
    """

    leaf: int
    first: int
    axes: Shape
    has_own_inputs: tuple[bool, ...]
    inputs: int
    outputs: int
    transposed: bool

    @property
    def count(self) -> int:
        """The number of matrices."""
        return math.prod(self.axes)

    @property
    def stack(self) -> int:
        """The number of different inputs that the matrices have."""
        return math.prod(size for size, own in zip(self.axes, self.has_own_inputs, strict=True) if own)

    def side_by_side(self, matrices: jax.Array) -> jax.Array:
        """Maps `[count, rows, out]` to `[stack, rows, columns]`, in which those with the same inputs are joined."""
        _, rows, outputs = matrices.shape
        grid = matrices.reshape(*self.axes, rows, outputs)
        return grid.transpose(self._order).reshape(self.stack, rows, -1)

    def one_by_one(self, joined: jax.Array) -> jax.Array:
        """Undoes `side_by_side`."""
        sizes = (*self.axes, joined.shape[1], self.outputs)
        transposed = joined.reshape([sizes[axis] for axis in self._order])
        grid = transposed.transpose(np.argsort(self._order))
        return grid.reshape(self.count, *sizes[-2:])

    @property
    def _order(self) -> Shape:
        """The permutation of `[*axes, rows, out]` that moves the axes with shared inputs next to `out`."""
        with_own_inputs = [axis for axis, own in enumerate(self.has_own_inputs) if own]
        with_shared_inputs = [axis for axis, own in enumerate(self.has_own_inputs) if not own]
        rows_axis = len(self.axes)
        return (*with_own_inputs, rows_axis, *with_shared_inputs, rows_axis + 1)


@dataclasses.dataclass(frozen=True)
class TracedProduct:
    """A step that multiplies by `matrices`.

    Attributes:
        as_rows: Turns the other operand into `[stack, rows, in]`. It is None for a grouped product, whose operand is
            `[rows, in]`, sorted by expert.
        as_operand: Turns the matrices, in the order in which the weight holds them, into the step's operand.
    """

    step: TracedStep
    matrices: Matrices
    as_rows: Rearrangement | None
    as_operand: Rearrangement

    @property
    def other_inputs(self) -> list[Value]:
        """The step's operands other than the weight: the activations and, for experts, the group sizes."""
        return [value for side, value in enumerate(self.step.inputs) if side != self.step.weight_side]

    def __call__(self, others: Sequence[jax.Array], matrices: jax.Array) -> jax.Array:
        """Returns the step's result from its `other_inputs`, with `matrices` in place of the weight's own."""
        operation = self.step.operation
        side = self.step.weight_side
        assert side is not None
        weight = self.as_operand(matrices).astype(operation.inputs[side].aval.dtype)
        if self.as_rows is None:  # on a CPU, `ragged_dot` would multiply every row by every expert
            return grouped_matmul(others[0], weight, others[1]).astype(operation.result_dtype)
        return operation([*others[:side], weight, *others[side:]])[0]


def summed_axes(step: TracedStep, shape: Shape) -> list[int]:
    """Returns the axes of a weight of `shape` that the product `step` sums over."""
    strides = row_major_strides(shape)
    view = step.weight_view.cut_at(strides)
    contracting, _ = _axes_of_weight(step)
    summed = _sub_axes_of(view, contracting)
    return [axis for axis, size in enumerate(shape) if _within_axis(summed, size, strides[axis])]


def product_of(step: TracedStep, matrix: Matrix, shape: Shape) -> TracedProduct | None:
    """Reads `step`, whose weight has `shape`. Returns None unless it sums over all inputs of whole matrices."""
    *_, inputs, outputs = matrix.shape(shape)
    matrix_size = inputs * outputs
    minor_size = inputs if matrix.transposed else outputs
    input_stride = 1 if matrix.transposed else outputs
    # After this cut, each sub-axis runs along the stack, the inputs or the outputs.
    view = step.weight_view.cut_at([minor_size, matrix_size])
    stored_order = sorted(view.sub_axes, key=lambda sub_axis: -sub_axis.stride)
    stack_axes = [sub_axis for sub_axis in stored_order if sub_axis.stride >= matrix_size]
    input_axes = _within_axis(stored_order, inputs, input_stride)
    starts_at_matrix = view.offset % matrix_size == 0
    has_whole_matrices = math.prod(view.shape) == matrix_size * size_of(stack_axes)
    if not (view.is_contiguous and starts_at_matrix and has_whole_matrices):
        return None

    contracting, batch = _axes_of_weight(step)
    summed = _sub_axes_of(view, contracting)
    paired = summed + _sub_axes_of(view, batch)  # the other operand has these too
    sums_all_inputs = size_of(input_axes) == inputs and set(input_axes) <= set(summed)
    leaves_outputs_free = set(paired) <= {*input_axes, *stack_axes}
    if not (sums_all_inputs and leaves_outputs_free):
        return None

    is_grouped = step.operation.name == GROUPED
    matrices = Matrices(
        leaf=view.leaf,
        first=view.offset // matrix_size,
        axes=tuple(sub_axis.size for sub_axis in stack_axes),
        has_own_inputs=tuple(is_grouped or sub_axis in paired for sub_axis in stack_axes),
        inputs=inputs,
        outputs=outputs,
        transposed=matrix.transposed,
    )
    as_operand = Rearrangement(
        split_shape=tuple(sub_axis.size for sub_axis in stored_order),
        order=tuple(stored_order.index(sub_axis) for sub_axis in view.sub_axes),
        shape=view.shape,
    )
    if is_grouped:
        rows_shape = step.operation.operand_shapes[0] or ()
        is_plain = rows_shape[1:] == (inputs,) and view.sub_axes == stored_order
        if not is_plain and not matrix.transposed:
            return None
        return TracedProduct(step, matrices, None, as_operand)
    paired_stack_axes = [sub_axis for sub_axis in stack_axes if sub_axis in paired]
    return TracedProduct(step, matrices, _as_rows(step, view, paired_stack_axes, input_axes), as_operand)


def _as_rows(
    step: TracedStep, view: WeightView, stack_axes: list[SubAxis], input_axes: list[SubAxis]
) -> Rearrangement:
    """Returns the rearrangement of a product's other operand into `[stack, rows, in]`.

    Each axis that it shares with the weight is split as the weight's `view` is. Its other axes become the rows.
    """
    assert step.weight_side is not None
    operand_shape = step.operation.operand_shapes[1 - step.weight_side] or ()
    contracting, batch = _axes_of_weight(step)
    weight_axis_of = {other: weight_axis for weight_axis, other in (contracting | batch).items()}

    split_shape: list[int] = []
    position_of: dict[SubAxis, int] = {}
    row_positions = []
    for axis, size in enumerate(operand_shape):
        if axis in weight_axis_of:
            for sub_axis in view.axes[weight_axis_of[axis]]:
                position_of[sub_axis] = len(split_shape)
                split_shape.append(sub_axis.size)
        else:
            row_positions.append(len(split_shape))
            split_shape.append(size)
    stack_positions = [position_of[sub_axis] for sub_axis in stack_axes]
    input_positions = [position_of[sub_axis] for sub_axis in input_axes]
    order = (*stack_positions, *row_positions, *input_positions)
    return Rearrangement(tuple(split_shape), order, (size_of(stack_axes), -1, size_of(input_axes)))


def _axes_of_weight(step: TracedStep) -> tuple[dict[int, int], dict[int, int]]:
    """Returns the contracting and the batch axes of the weight's operand, each mapped to the other operand's."""
    settings = step.operation.settings
    if step.operation.name == GROUPED:
        contracting, batch = settings["ragged_dot_dimension_numbers"].dot_dimension_numbers
    else:
        contracting, batch = settings["dimension_numbers"]
    side = step.weight_side
    assert side is not None
    contracting_pairs = dict(zip(contracting[side], contracting[1 - side], strict=True))
    batch_pairs = dict(zip(batch[side], batch[1 - side], strict=True))
    return contracting_pairs, batch_pairs


def _sub_axes_of(view: WeightView, axes: Iterable[int]) -> list[SubAxis]:
    return [sub_axis for axis in axes for sub_axis in view.axes[axis]]


def _within_axis(sub_axes: Sequence[SubAxis], size: int, stride: int) -> list[SubAxis]:
    """Returns the sub-axes that run along the weight's axis of that `size` and `stride`."""
    return [sub_axis for sub_axis in sub_axes if stride <= sub_axis.stride < size * stride]
