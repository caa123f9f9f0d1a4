"""AWQ's GEMM layout: `qweight` `[in, out / 8]` and `qzeros` `[groups, out / 8]`, both packed along `out`."""

from collections.abc import Callable, Mapping

import numpy as np

from shardax.errors import FormatError
from shardax.geometry.box import Box
from shardax.io.schemes.module import FLOATS, Module, Settings, setting
from shardax.io.views.packed_view import PackedView, swap_last
from shardax.io.views.recode import recoded
from shardax.io.views.view import View
from shardax.quant import streams
from shardax.quant.formats import Integer

CODES = {"qweight": None}

_COLUMN_OF_NIBBLE = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    setting(settings, "version" if "version" in settings else "format", ["gemm"], "gemm")
    setting(settings, "zero_point", [True], True)
    older_names = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    return lambda module: weight(module, {**older_names, **settings})


def weight(module: Module, settings: Settings) -> PackedView:
    """Returns one module in this layout, with its own `bits` and `group_size`."""
    setting(settings, "bits", [4])
    size = setting(settings, "group_size", int)
    format = Integer(4, None if size == -1 else size, symmetric=False)
    stored = module.matrix("qweight", "int32")
    *leading, inputs, width = stored.shape
    if inputs % 8:
        raise FormatError(f"its {inputs} inputs do not fill whole 32-bit words, which shardax needs")
    scales = module.take("scales", FLOATS, (*leading, format.groups(inputs), 8 * width))
    zeros = module.take("qzeros", "int32", (*scales.shape[:-1], width))
    words = recoded(stored, (8, 1), (1, 8), np.uint32, _packed_along_inputs, _packed_along_outputs)
    offsets = recoded(zeros, (1,), (8,), np.uint8, _codes, _stored)
    view = PackedView({"words": words, "scales": scales, "offsets": offsets}, format, scales.dtype, -2)
    return swap_last(view)


def _packed_along_inputs(stored: np.ndarray, box: Box) -> np.ndarray:
    return streams.pack(_codes(stored, box), 4, -2)


def _packed_along_outputs(words: np.ndarray, box: Box) -> np.ndarray:
    return _stored(streams.unpack(words, 4, -2), box)


def _codes(words: np.ndarray, _: Box) -> np.ndarray:
    """Unpacks AWQ's words along the last axis, and puts their interleaved nibbles in order."""
    return _reordered(streams.unpack(words, 4, -1), np.argsort(_COLUMN_OF_NIBBLE))


def _stored(codes: np.ndarray, _: Box) -> np.ndarray:
    """Undoes `_codes`."""
    return streams.pack(_reordered(codes, _COLUMN_OF_NIBBLE), 4, -1).view(np.int32)


def _reordered(codes: np.ndarray, order: np.ndarray) -> np.ndarray:
    return codes.reshape(*codes.shape[:-1], -1, 8)[..., order].reshape(codes.shape)
