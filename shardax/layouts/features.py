"""A kernel with several axes of inputs or outputs, as in attention, is packed and adapted as one matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardax.geometry.box import Shape
from shardax.layouts.placement import Splits


@dataclass(frozen=True)
class Features:
    """The last axes of a kernel `[..., *inputs, *outputs]`, whose matrix is `[..., in, out]`."""

    inputs: Shape
    outputs: Shape

    @staticmethod
    def of(shape: Shape, inputs: int, outputs: int) -> "Features":
        """Returns those of a kernel with this many axes of each."""
        return Features(shape[-inputs - outputs : -outputs], shape[-outputs:])

    @property
    def ndim(self) -> int:
        return len(self.inputs) + len(self.outputs)

    def matrix_shape(self, kernel: Shape) -> Shape:
        return (*kernel[: -self.ndim], math.prod(self.inputs), math.prod(self.outputs))

    def kernel_shape(self, matrix: Shape) -> Shape:
        return (*matrix[:-2], *self.inputs, *self.outputs)

    def matrix_splits(self, kernel: Splits) -> Splits:
        """Returns the mesh axes that split the matrix, from those that split the kernel."""
        *leading, inputs, outputs = self._parted(kernel)
        return (*leading, sum(inputs, ()), sum(outputs, ()))

    def kernel_splits(self, matrix: Splits, mesh: Any) -> Splits:
        """The other way: the first axis of each kind is split, if the mesh divides it."""
        splits = list(matrix[:-2])
        for axes, sizes in zip(matrix[-2:], (self.inputs, self.outputs), strict=True):
            divides = sizes[0] % math.prod(mesh.shape[axis] for axis in axes) == 0
            splits += [axes if divides else (), *[()] * (len(sizes) - 1)]
        return tuple(splits)

    def matrix_names(self, kernel: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the names of the matrix's axes, from those of the kernel's last ones."""
        *leading, inputs, outputs = self._parted((*[None] * (self.ndim - len(kernel)), *kernel))
        return (*leading, next(filter(None, inputs), None), next(filter(None, outputs), None))

    def _parted(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        outputs = len(self.outputs)
        return (*entries[: -self.ndim], entries[-self.ndim : -outputs], entries[-outputs:])


def kernel_shape(value: Any) -> Shape:
    """Returns the shape that a leaf's value has in its layer, which is another than its own if it is such a matrix."""
    shape = tuple(getattr(value, "shape", ()))
    features = getattr(value, "features", None)
    return shape if not isinstance(features, Features) else features.kernel_shape(shape)
