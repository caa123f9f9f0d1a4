"""Views that quantize or dequantize each piece as it is read."""

from collections.abc import Sequence

import numpy as np

from shardax.dtypes import checked_cast
from shardax.geometry.box import Box, chunks
from shardax.io.transfer.read_path import read_box
from shardax.io.views.packed_view import PackedView, swap_last
from shardax.io.views.recode import Arrays, Recoded, Recoding
from shardax.io.views.view import Tensor, View
from shardax.quant.dense_values import dequantize
from shardax.quant.formats import Format
from shardax.quant.quantizer import abstract_packed, quantize_array, rows_scaled_together

_DEQUANTIZED_AT_ONCE = 1 << 23


def quantized(view: View, format: Format, axis: int, name: str) -> View:
    """Returns `view` in `format`, grouped along `axis`, which is -2 or -1. Errors call it `name`."""
    if view.format == format:
        return view
    dense = dequantized(view)
    kernel = swap_last(dense) if axis == -1 else dense
    like = abstract_packed(kernel.shape, kernel.dtype, format, name=name)
    ones = (1,) * (kernel.ndim - 2)
    inputs = kernel.shape[-2]
    group = rows_scaled_together(format, inputs)

    def quantize_block(values: np.ndarray, _: Box) -> Arrays:
        return quantize_array(values, format, name=name).parts()

    recoding = Recoding(kernel, (*ones, group, 1), quantize_block, encode=None)
    parts: dict[str, View] = {}
    for part, array in like.parts().items():
        rows_per_group = array.shape[-2] * group // inputs
        parts[part] = Recoded(recoding, part, array.shape, array.dtype, (*ones, rows_per_group, 1))
    constants = view.constants if isinstance(view, PackedView) else ()
    packed = PackedView(parts, format, kernel.dtype, -2, constants)
    return swap_last(packed) if axis == -1 else packed


def dequantized(view: View) -> View:
    """Returns the dense values of a view, packed or not."""
    if not isinstance(view, PackedView):
        return view
    if view.axis == view.ndim - 1:
        return swap_last(dequantized(swap_last(view)))
    return _Dequantized(view)


class _Dequantized(Tensor):
    """A packed `[..., in, out]` view, expanded a few whole columns at a time."""

    __slots__ = ("packed",)

    def __init__(self, packed: PackedView) -> None:
        super().__init__(packed.tensors[0].key, packed.shape, packed.dtype)
        self.packed = packed

    @property
    def tensors(self) -> list[Tensor]:
        return self.packed.tensors

    @property
    def lossy(self) -> bool:
        return True

    def read_box(self, box: Box) -> np.ndarray:
        values = np.empty(box.sizes, self.dtype)
        axes: Sequence[int] = [*range(self.ndim - 2), self.ndim - 1]
        for chunk in chunks(box, _DEQUANTIZED_AT_ONCE, axes):
            *leading, rows, columns = chunk.slices
            view = self.packed[(*leading, slice(None), columns)]
            assert isinstance(view, PackedView)
            parts = {name: read_box(part) for name, part in view.array_parts().items()}
            packed = view.abstract().with_parts(parts, None)
            dense = np.asarray(dequantize(packed, np.float32))[..., rows, :]
            values[chunk.relative_to(box).slices] = checked_cast(dense, self.dtype, repr(self.key))
        return values
