"""Block-scaled FP8: `weight` is e4m3 `[out, in]`, multiplied by the `weight_scale_inv` of its block."""

from collections.abc import Callable, Mapping

from shardax.io.schemes import repack
from shardax.io.schemes.module import FLOATS, Module, Settings, block_of, setting, warn_weights_only
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.quant.formats import FP8

CODES = {"weight": ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")}


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    block, group_size = block_of(settings, "weight_block_size")
    format = FP8(group_size)
    if setting(settings, "activation_scheme", ("dynamic", "static"), None):
        warn_weights_only()

    def weight(module: Module) -> PackedView:
        codes = module.matrix("weight", "float8_e4m3fn")
        *leading, outputs, inputs = codes.shape
        scales = module.take(
            "weight_scale_inv", FLOATS, (*leading, -(-outputs // block), format.groups(inputs))
        )
        for suffix in filter(module.has, ("activation_scale", "input_scale")):
            module.carry(suffix)
        parts = {
            "words": repack.bytes_as_words(codes),
            "scales": repack.per_output(scales, block, outputs),
        }
        return PackedView(parts, format, "bfloat16")

    return weight
