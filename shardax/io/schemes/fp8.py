"""FP8: `weight` is e4m3 `[out, in]`, multiplied by the scale of its block, its row or the whole matrix.

The scale is `weight_scale_inv` or `weight_scale`. Despite the names, both multiply.
"""

import math
from collections.abc import Callable, Mapping

from shardax.errors import FormatError
from shardax.io.schemes import repack
from shardax.io.schemes.module import FLOATS, Module, Settings, block_of, setting, warn_weights_only
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.quant.formats import FP8

CODES = {"weight": ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")}


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    block = block_of(settings, "weight_block_size") if settings.get("weight_block_size") else None
    activations = setting(settings, "activation_scheme", ("dynamic", "static"), None)
    if activations or "activation_scale_ub" in settings:
        warn_weights_only()
    # In order of preference.
    suffixes = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")

    def read(module: Module) -> PackedView:
        suffix = next(filter(module.has, suffixes), suffixes[0])
        return weight(module, suffix, block)

    return read


def weight(module: Module, suffix: str, block: tuple[int, int] | None) -> PackedView:
    """Returns one module. Its tensor `suffix` has a scale for each `block`, or else for each output or matrix."""
    codes = module.matrix("weight", "float8_e4m3fn")
    *leading, outputs, inputs = codes.shape
    scales = module.take(suffix, FLOATS)
    format = FP8(block[1] if block else None)
    if block:
        rows = block[0]
    elif scales.size == math.prod(leading):
        rows = outputs
    else:
        rows = 1
    grid = (*leading, -(-outputs // rows), format.groups(inputs))
    if [size for size in scales.shape if size != 1] != [size for size in grid if size != 1]:
        raise FormatError(
            f"the config makes '{module.name}.{suffix}' {list(grid)}, but it is {list(scales.shape)}"
        )
    scales = scales.reshape(grid)
    if rows != 1:
        scales = repack.per_output(scales, rows, outputs)
    return PackedView({"words": repack.bytes_as_words(codes), "scales": scales}, format, "bfloat16")
