"""Finds code that picks rows by their position, and so would pair other rows in a microbatch than in the batch.

Row `i` goes to microbatch `i % parts`. That separates neighbours, while long runs such as `[chosen; rejected]` stay
aligned if `parts` divides their length.
"""

import math
from dataclasses import dataclass

from shardax.geometry.box import Shape
from shardax.jaxpr.reader import Operation


@dataclass(frozen=True)
class RoundRobin:
    """A batch whose rows go to `parts` microbatches in turn.

    It is traced with `prime` times its `real_rows`, so that every way of grouping the real rows divides it.
    """

    prime: int
    real_rows: int
    parts: int

    @property
    def rows(self) -> int:
        """The number of rows in the trace."""
        return self.prime * self.real_rows

    def regroups(self, operation: Operation, position: int) -> bool:
        """Returns whether other rows of the operand at `position` would be combined in a microbatch."""
        shape = operation.operand_shapes[position] or ()
        axes = [axis for axis, size in enumerate(shape) if size == self.rows]
        return any(self._regroups_axis(operation, position, shape, axis) for axis in axes)

    def _regroups_axis(self, operation: Operation, position: int, shape: Shape, axis: int) -> bool:
        settings = operation.settings
        result = operation.result_shapes[0] or ()
        run = self.prime * self.parts  # a cut at a multiple of this falls alike in every microbatch
        if operation.name == "slice":
            stride = settings["strides"][axis] if settings["strides"] else 1
            return stride > 1 or settings["start_indices"][axis] % run != 0 or result[axis] % run != 0
        if operation.name == "split":
            return settings["axis"] == axis and any(size % run for size in settings["sizes"])
        if operation.name == "dynamic_slice" and position == 0:
            return result[axis] % run != 0
        if operation.name == "gather" and position == 0:
            return not any(size % self.rows == 0 for size in result)
        if operation.name != "reshape" or not math.prod(shape):
            return False
        result_axis = next(index for index, size in enumerate(result) if size % self.prime == 0)
        row_size = math.prod(shape[axis + 1 :])
        joins_neighbours = math.prod(result[result_axis + 1 :]) > row_size
        return joins_neighbours or math.prod(result[result_axis:]) % (run * row_size) != 0
