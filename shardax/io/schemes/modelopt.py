"""NVIDIA's Model Optimizer: FP8 or NVFP4 `weight`s with `weight_scale`, and for NVFP4 a factor `weight_scale_2`.

`quant_algo` names the layout, in config.json or under `quantization` in hf_quant_config.json.
"""

from collections.abc import Callable, Mapping

from shardax.io.schemes import fp8, repack
from shardax.io.schemes.module import Module, Settings, setting, warn_weights_only
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View

CODES = {"weight": ("uint8", "int8", "float8_e4m3fn"), "weight_scale": None}

_FP8 = ("fp8", "fp8_per_channel_per_token")
_FP8_BLOCKS = "fp8_pb_wo"
_NVFP4 = ("nvfp4", "w4a16_nvfp4")
_ALGORITHMS = (*_FP8, _FP8_BLOCKS, *_NVFP4)


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    settings = setting(settings, "quantization", dict, None) or settings
    # With none, only the cache is quantized.
    algorithm = setting(settings, "quant_algo", (*_ALGORITHMS, "mixed_precision"), None)
    if algorithm not in (_FP8_BLOCKS, "w4a16_nvfp4") or settings.get("kv_cache_quant_algo"):
        warn_weights_only()

    def weight(module: Module) -> PackedView:
        own = settings
        if algorithm == "mixed_precision":
            layers = setting(settings, "quantized_layers", dict)
            own = setting(layers, module.name, dict)
        kind = setting(own, "quant_algo", _ALGORITHMS)
        if kind == _FP8_BLOCKS:
            size = setting(own, "group_size", int, 128)
            return fp8.weight(module, "weight_scale", (size, size))
        if kind in _FP8:
            return fp8.weight(module, "weight_scale", None)
        setting(own, "group_size", [16], 16)
        codes = module.matrix("weight", "uint8")
        factor = module.per_matrix("weight_scale_2", "float32", codes.shape[:-2])
        divisor = repack.quotient(1, factor, module.carry("weight_scale_2"))
        return repack.nvfp4(module, codes, divisor)

    return weight
