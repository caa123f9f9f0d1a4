"""A quantized weight in a checkpoint: one logical entry over the views of its parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from shardax.aliases import Parsed
from shardax.dtypes import as_dtype, is_float
from shardax.errors import RuleError
from shardax.geometry.box import Shape, row_major_strides
from shardax.geometry.index_maps import IndexMap
from shardax.io.views.view import Strided, Tensor, View
from shardax.quant.formats import WORD_BITS, Format, period

if TYPE_CHECKING:
    from shardax.quant.packed import PackedArray


AnyView = TypeVar("AnyView", bound=View)


@dataclass(frozen=True, eq=False)
class Constant:
    """A stored tensor that no device keeps, since its values are implied. Loading checks it, and export writes it."""

    tensor: Tensor
    values: Callable[[], np.ndarray]
    meaning: str | None = None  # None if the values were taken from the tensor itself


@dataclass(frozen=True)
class Published:
    """Marks an entry that a scheme made. Its tensors can be written back as they are, under this key and settings."""

    key: str
    settings: Mapping[str, Parsed]


class PackedView(View):
    """A packed weight that computes in `dtype`, from views of its `words`, `scales` and perhaps `offsets`.

    Each part has the logical axes, and differs from the logical shape only along `axis`, the inputs.
    So a step on the other axes is the same step on every part.
    """

    __slots__ = ("axis", "constants", "format", "parts", "published")
    format: Format

    def __init__(
        self,
        parts: Mapping[str, View],
        format: Format,
        dtype: DTypeLike,
        axis: int = -1,
        constants: Sequence[Constant] = (),
    ) -> None:
        words = parts["words"]
        self.parts = dict(parts)
        self.format = format
        self.dtype = np.dtype(dtype)
        self.axis = axis % words.ndim
        self.constants = tuple(constants)
        self.published: Published | None = None
        self.shape = _replaced(words.shape, self.axis, words.shape[self.axis] * WORD_BITS // format.bits)

    @staticmethod
    def of(parts: Mapping[str, View], like: "PackedArray") -> "PackedView":
        """Returns the view over parts that are shaped as those of a `PackedArray`."""
        full = dict(parts)
        if "order" in parts:
            full["order"] = broadcast(parts["order"][..., None], -1, parts["words"].shape[-1])
        view = PackedView(full, like.format, like.dtype, -2)
        return swap_last(view) if like.transposed else view

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys([*super().tensors, *(constant.tensor for constant in self.constants)]))

    def astype(self, dtype: DTypeLike) -> View:
        if not is_float(as_dtype(dtype)):
            raise RuleError(f"A packed weight computes in a float dtype, not {np.dtype(dtype)}.")
        return PackedView(self.parts, self.format, dtype, self.axis, self.constants)

    def array_parts(self) -> dict[str, View]:
        """Returns the views of the parts as a `PackedArray` holds them, `[..., in, out]`."""
        if self.ndim < 2 or self.axis < self.ndim - 2:
            raise RuleError(f"{self} is packed along axis {self.axis}, which must be one of the last two.")
        parts = dict(self.parts)
        if self.axis == self.ndim - 1:
            parts = {name: swap_last(part) for name, part in parts.items()}
        if "order" in parts:
            order = parts["order"]  # [..., in, out], and the same for every output unless weights were joined
            if stored_at(order, 0) != stored_at(order, order.shape[-1] - 1):
                raise RuleError(f"{self} joins weights with activation orders of their own. Keep them apart.")
            parts["order"] = order[..., 0]
        return parts

    def abstract(self) -> "PackedArray":
        """Returns the `PackedArray` that loading gives, with shapes for parts."""
        import jax  # headers can be read without importing JAX

        from shardax.quant.packed import PackedArray

        parts: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(part.shape, part.dtype) for name, part in self.array_parts().items()
        }
        return PackedArray(
            **parts, format=self.format, dtype=self.dtype, transposed=self.axis == self.ndim - 1
        )

    def _bases(self) -> Sequence[View]:
        return list(self.parts.values())

    def _map_parts(self, step: Callable[[View], View], axis: int) -> View:
        parts = {name: step(part) for name, part in self.parts.items()}
        return PackedView(parts, self.format, self.dtype, axis, self.constants)

    def _transposed(self, order: Shape) -> View:
        return self._map_parts(lambda part: part._transposed(order), order.index(self.axis))

    def _reshaped(self, shape: Shape) -> View:
        axis = self._packed_axis_in(shape)
        return self._map_parts(
            lambda part: part._reshaped(_replaced(shape, axis, part.shape[self.axis])), axis
        )

    def _packed_axis_in(self, shape: Shape) -> int:
        """Returns the axis of a new shape that is the packed axis, whole."""
        leading_size = math.prod(self.shape[: self.axis])
        inputs = self.shape[self.axis]
        for axis, size in enumerate(shape):
            if size == inputs and math.prod(shape[:axis]) == leading_size:
                return axis
        raise RuleError(f"Reshaping {self} to {shape} would break up its packed axis of {inputs}.")

    def _sliced(self, ranges: tuple[range, ...]) -> View:
        picked = ranges[self.axis]
        inputs = self.shape[self.axis]
        if picked != range(inputs):
            step = self._cut_multiple()
            if picked.step != 1 or picked.start % step or picked.stop % step:
                raise RuleError(f"{self} can be cut along its packed axis only at multiples of {step}.")

        def sliced(part: View) -> View:
            size = part.shape[self.axis]
            scaled = range(picked.start * size // inputs, -(-picked.stop * size // inputs))
            return part._sliced((*ranges[: self.axis], scaled, *ranges[self.axis + 1 :]))

        return self._map_parts(sliced, self.axis)

    def _cut_multiple(self) -> int:
        """Returns the number of inputs at whose multiples the packed axis can be cut."""
        inputs = self.shape[self.axis]
        if "order" in self.parts or inputs % (self.format.group_size or 1):
            return inputs
        return self.format.group_size or period(self.format.bits)


def swap_last(view: AnyView) -> AnyView:
    """Returns the view with its last two axes swapped. Pass a `View` or a `PackedView`, which stays one."""
    return cast(AnyView, view.transpose(*range(view.ndim - 2), -1, -2))


def broadcast(view: View, axis: int, size: int) -> View:
    """Returns a view with an axis of one element, repeated `size` times along it."""
    axis %= view.ndim
    strides = _replaced(row_major_strides(view.shape), axis, 0)
    return Strided(view, _replaced(view.shape, axis, size), 0, strides)


def stored_at(view: View, position: int) -> tuple[View, int]:
    """Returns what holds the element at a flat position of `view`, and its position there."""
    holder, index_map, _ = next(view.resolve(IndexMap(position, 0, ())))
    return holder, index_map.source


def _replaced(sizes: Shape, axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
