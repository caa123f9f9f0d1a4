"""Seeing whether code picks rows by their place, in a way that dealing them into parts would upset.

Row `i` goes to part `i % parts`. So neighbours are parted, while long runs such as `[chosen; rejected]` stay aligned
if the parts divide them.
"""

import math
from dataclasses import dataclass

from shardax.geometry.box import Shape
from shardax.jaxpr.reader import Operation


@dataclass(frozen=True)
class Dealing:
    """A batch that was traced with `prime` times its real rows, so that every way of grouping them divides it."""

    prime: int
    real_rows: int
    parts: int

    @property
    def rows(self) -> int:
        return self.prime * self.real_rows

    def upsets(self, operation: Operation, position: int) -> bool:
        """Returns whether the operation would bring other rows together in a part than in the whole batch."""
        shape = operation.operand_shapes[position] or ()
        return any(self._upsets_axis(operation, position, shape, axis) for axis in self._axes(shape))

    def _axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size == self.rows]

    def _upsets_axis(self, operation: Operation, position: int, shape: Shape, axis: int) -> bool:
        settings = operation.settings
        result = operation.result_shapes[0] or ()
        run = self.prime * self.parts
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
        to = next(at for at, size in enumerate(result) if size % self.prime == 0)
        row_size = math.prod(shape[axis + 1 :])
        joins_neighbours = math.prod(result[to + 1 :]) > row_size
        return joins_neighbours or math.prod(result[to:]) % (run * row_size) != 0
