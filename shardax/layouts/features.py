"""A kernel with several axes of inputs or outputs, as in attention, is packed and adapted as one matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from jax.sharding import AbstractMesh, Mesh

from shardax.geometry.box import Shape
from shardax.layouts.placement import Splits, device_count

Entry = TypeVar("Entry")

AxisNames: TypeAlias = tuple[Any, ...]
"""The names that a parameter's metadata gives its axes, with None for an axis that has none."""


@dataclass(frozen=True)
class Features:
    """The last axes of a kernel `[..., *inputs, *outputs]`, whose matrix is `[..., in, out]`."""

    inputs: Shape
    outputs: Shape

    @staticmethod
    def of(shape: Shape, inputs: int, outputs: int) -> "Features":
        """Returns the features of a kernel of `shape` that has this many input and output axes."""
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
        leading, inputs, outputs = self._grouped(kernel)
        return (*leading, sum(inputs, ()), sum(outputs, ()))

    def kernel_splits(self, matrix: Splits, mesh: Mesh | AbstractMesh | None) -> Splits:
        """Returns the kernel's splits from the matrix's: its first input and output axes, if the mesh divides them."""
        splits = list(matrix[:-2])
        for axes, sizes in zip(matrix[-2:], (self.inputs, self.outputs), strict=True):
            divides = mesh is None or sizes[0] % device_count(mesh, axes) == 0
            splits.append(axes if divides else ())
            splits += [()] * (len(sizes) - 1)
        return tuple(splits)

    def matrix_names(self, kernel: AxisNames) -> AxisNames:
        """Returns the names of the matrix's axes, from those of the kernel's last ones."""
        unnamed = (None,) * (self.ndim - len(kernel))
        leading, inputs, outputs = self._grouped((*unnamed, *kernel))
        return (*leading, next(filter(None, inputs), None), next(filter(None, outputs), None))

    def _grouped(self, entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[Entry], Sequence[Entry]]:
        """Splits one entry for each of a kernel's axes into those of its leading, input and output axes."""
        outputs = len(self.outputs)
        return entries[: -self.ndim], entries[-self.ndim : -outputs], entries[-outputs:]


def kernel_shape(value: object) -> Shape:
    """Returns the shape that a leaf's value has in its layer: its own, or its kernel's if it is a packed matrix."""
    shape = tuple(getattr(value, "shape", ()))
    features = getattr(value, "features", None)
    return shape if not isinstance(features, Features) else features.kernel_shape(shape)
