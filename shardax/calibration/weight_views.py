"""Follows a weight through casts, transposes, reshapes and slices, to see what a product does with its axes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardax.geometry.box import Shape, row_major_strides
from shardax.jaxpr.reader import Operation

_IDENTITIES = frozenset(
    ("convert_element_type", "copy", "device_put", "name", "reshard", "sharding_constraint", "stop_gradient")
)
"""The operations that leave each element of their one operand in its place."""

_RESHAPING = ("broadcast_in_dim", "reshape", "squeeze")


class SubAxis(NamedTuple):
    """A factor of an axis: `size` elements that lie `stride` apart in the flattened weight."""

    size: int
    stride: int


@dataclasses.dataclass(frozen=True)
class WeightView:
    """An array that holds elements of a weight, like a strided view in NumPy.

    Attributes:
        leaf: The index of the weight among the model's leaves.
        offset: The position of its first element in the flattened weight.
        axes: The sub-axes of each axis, major first. An axis of size 1 has none, and one that a reshape has merged
            can have several.
    """

    leaf: int
    offset: int
    axes: tuple[tuple[SubAxis, ...], ...]

    @staticmethod
    def whole(leaf: int, shape: Shape) -> "WeightView":
        """Returns the view of a whole weight of `shape`."""
        return WeightView(leaf, 0, tuple(map(_axis, shape, row_major_strides(shape))))

    @property
    def sub_axes(self) -> list[SubAxis]:
        """The sub-axes of all axes, in order."""
        return [sub_axis for axis in self.axes for sub_axis in axis]

    @property
    def shape(self) -> Shape:
        return tuple(size_of(axis) for axis in self.axes)

    @property
    def is_contiguous(self) -> bool:
        """Whether it holds each element of one contiguous range of the weight once, in any order."""
        expected_stride = 1
        for sub_axis in sorted(self.sub_axes, key=lambda each: each.stride):
            if sub_axis.stride != expected_stride:
                return False
            expected_stride *= sub_axis.size
        return True

    def after(self, operation: Operation) -> "WeightView | None":
        """Returns the result of an operation whose only operand is this view, or None if that is no view."""
        settings = operation.settings
        shape = operation.result_shapes[0] or ()
        if operation.name in _IDENTITIES:
            return self
        if operation.name == "transpose":
            return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in settings["permutation"]))
        if operation.name == "slice" and all(step == 1 for step in settings["strides"] or ()):
            return self.sliced(settings["start_indices"], shape)
        if operation.name == "reshape" and settings.get("dimensions") is not None:  # it also transposes
            return None
        if operation.name in _RESHAPING and math.prod(shape) == math.prod(self.shape):
            return self.reshaped(shape)
        return None

    def reshaped(self, shape: Shape) -> "WeightView | None":
        """Returns the view in another shape, or None if the new axes do not factor its sub-axes."""
        remaining = _merged(self.sub_axes)
        axes = []
        for size in shape:
            axis = []
            while size > 1:
                source = remaining.pop(0)
                taken = min(size, source.size)
                if size % taken or source.size % taken:
                    return None
                minor_size = source.size // taken
                axis.append(SubAxis(taken, source.stride * minor_size))
                if minor_size > 1:
                    remaining.insert(0, SubAxis(minor_size, source.stride))
                size //= taken
            axes.append(tuple(axis))
        return dataclasses.replace(self, axes=tuple(axes))

    def sliced(self, starts: Sequence[int], shape: Shape) -> "WeightView | None":
        """Returns the box of `shape` at `starts`, or None if it cuts an axis that has several sub-axes."""
        offset = self.offset
        axes = []
        for axis, start, size in zip(self.axes, starts, shape, strict=True):
            if size == size_of(axis):
                axes.append(axis)
            elif len(axis) == 1:
                offset += start * axis[0].stride
                axes.append(_axis(size, axis[0].stride))
            else:
                return None
        return WeightView(self.leaf, offset, tuple(axes))

    def indexed(self, axis: int, index: int) -> "WeightView | None":
        """Returns the slice at `index` along `axis`, without that axis."""
        before = self.shape[:axis]
        after = self.shape[axis + 1 :]
        starts = [0] * len(self.axes)
        starts[axis] = index
        piece = self.sliced(starts, (*before, 1, *after))
        if piece is None:
            return None
        return piece.reshaped((*before, *after))

    def split(self, axis: int, shapes: Sequence[Shape]) -> list["WeightView | None"]:
        """Returns the consecutive pieces along `axis` that have these `shapes`."""
        starts = [0] * len(self.axes)
        pieces = []
        for shape in shapes:
            piece = self.sliced(starts, shape)
            pieces.append(None if piece is None else piece.reshaped(shape))  # this merges its sub-axes
            starts[axis] += shape[axis]
        return pieces

    def cut_at(self, strides: Sequence[int]) -> "WeightView":
        """Returns the same array, in which each sub-axis that spans one of these `strides` is cut in two there."""
        return dataclasses.replace(self, axes=tuple(_cut(axis, strides) for axis in self.axes))


def size_of(sub_axes: Sequence[SubAxis]) -> int:
    """Returns the number of elements that the sub-axes span together."""
    return math.prod(sub_axis.size for sub_axis in sub_axes)


def _axis(size: int, stride: int) -> tuple[SubAxis, ...]:
    return (SubAxis(size, stride),) if size > 1 else ()


def _cut(sub_axes: Sequence[SubAxis], strides: Sequence[int]) -> tuple[SubAxis, ...]:
    pieces: list[SubAxis] = []
    for sub_axis in sub_axes:
        stride = next((stride for stride in strides if _can_cut(sub_axis, stride)), None)
        if stride is None:
            pieces.append(sub_axis)
            continue
        minor = SubAxis(stride // sub_axis.stride, sub_axis.stride)
        major = SubAxis(sub_axis.size // minor.size, stride)
        pieces += _cut([major, minor], strides)
    return tuple(pieces)


def _can_cut(sub_axis: SubAxis, stride: int) -> bool:
    minor_size, remainder = divmod(stride, sub_axis.stride)
    return remainder == 0 and 1 < minor_size < sub_axis.size and sub_axis.size % minor_size == 0


def _merged(sub_axes: Sequence[SubAxis]) -> list[SubAxis]:
    """Joins each sub-axis to the one before it, where the two have no gap between them."""
    merged: list[SubAxis] = []
    for sub_axis in sub_axes:
        if merged and merged[-1].stride == sub_axis.size * sub_axis.stride:
            merged[-1] = SubAxis(merged[-1].size * sub_axis.size, sub_axis.stride)
        else:
            merged.append(sub_axis)
    return merged
