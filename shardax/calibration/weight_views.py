"""Following a weight through casts, transposes, reshapes and slices, to see what a product does with its axes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardax.geometry.box import Shape, row_major_strides
from shardax.jaxpr.reader import Operation

KEEPING = frozenset(
    ("convert_element_type", "copy", "device_put", "name", "reshard", "sharding_constraint", "stop_gradient")
)
"""The operations that leave each element of their one operand in its place."""

_RESHAPING = ("broadcast_in_dim", "reshape", "squeeze")


class Run(NamedTuple):
    """`size` elements of the flattened weight that lie `stride` apart."""

    size: int
    stride: int


@dataclasses.dataclass(frozen=True)
class WeightView:
    """An array whose elements are those of the weight `leaf`, from `offset` on. An axis is runs, major first."""

    leaf: int
    offset: int
    axes: tuple[tuple[Run, ...], ...]

    @staticmethod
    def whole(leaf: int, shape: Shape) -> "WeightView":
        """Returns the weight as it is."""
        runs = map(Run, shape, row_major_strides(shape))
        return WeightView(leaf, 0, tuple((run,) if run.size > 1 else () for run in runs))

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(run.size for run in axis) for axis in self.axes)

    @property
    def is_contiguous(self) -> bool:
        """Whether it holds each element of one stretch of the weight once."""
        reach = 1
        for run in sorted(self.runs, key=lambda run: run.stride):
            if run.stride != reach:
                return False
            reach *= run.size
        return True

    def after(self, operation: Operation) -> "WeightView | None":
        """Returns the result of an operation on it alone, or None if that is no view."""
        settings = operation.settings
        shape = operation.result_shapes[0] or ()
        if operation.name in KEEPING:
            return self
        if operation.name == "transpose":
            return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in settings["permutation"]))
        if operation.name == "slice" and set(settings["strides"] or (1,)) == {1}:
            return self.sliced(settings["start_indices"], shape)
        keeps_order = operation.name in _RESHAPING and settings.get("dimensions") is None
        if (keeps_order or operation.name == "squeeze") and math.prod(shape) == math.prod(self.shape):
            return self.reshaped(shape)
        return None

    def reshaped(self, shape: Shape) -> "WeightView | None":
        """Returns it in another shape, or None if an axis would end inside a step of a run."""
        waiting = _merged(self.runs)
        axes = []
        for size in shape:
            runs = []
            while size > 1:
                run = waiting.pop(0)
                taken = min(size, run.size)
                if size % taken or run.size % taken:
                    return None
                runs.append(Run(taken, run.stride * run.size // taken))
                if taken < run.size:
                    waiting.insert(0, Run(run.size // taken, run.stride))
                size //= taken
            axes.append(tuple(runs))
        return dataclasses.replace(self, axes=tuple(axes))

    def sliced(self, starts: Sequence[int], shape: Shape) -> "WeightView | None":
        """Returns the box of `shape` at `starts`, or None if it cuts an axis of several runs."""
        offset = self.offset
        axes = []
        for runs, start, size, whole in zip(self.axes, starts, shape, self.shape, strict=True):
            if size == whole:
                axes.append(runs)
            elif len(runs) == 1:
                offset += start * runs[0].stride
                axes.append((Run(size, runs[0].stride),) if size > 1 else ())
            else:
                return None
        return WeightView(self.leaf, offset, tuple(axes))

    def cut_at(self, strides: Sequence[int]) -> "WeightView":
        """Returns the same array with each run that passes one of these `strides` as two."""

        def pieces(run: Run) -> list[Run]:
            for stride in strides:
                inner = stride // run.stride
                if 1 < inner < run.size and stride % run.stride == 0 and run.size % inner == 0:
                    return [*pieces(Run(run.size // inner, stride)), *pieces(Run(inner, run.stride))]
            return [run]

        axes = tuple(tuple(piece for run in runs for piece in pieces(run)) for runs in self.axes)
        return dataclasses.replace(self, axes=axes)


def _merged(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        else:
            merged.append(run)
    return merged
