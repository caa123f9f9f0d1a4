"""compressed-tensors: `weight_packed` or `weight` `[out, ...]`, with `weight_scale` and more beside it.

Packed integers are offset binary in little-endian int32 words, and their zero points are packed along
`out`. The config's groups each give the settings of the layers that they target.
"""

import collections
from collections.abc import Callable, Iterable, Mapping

import ml_dtypes
import numpy as np

from shardax.errors import FormatError
from shardax.geometry.box import Shape
from shardax.io.schemes import repack
from shardax.io.schemes.module import (
    FLOATS,
    Headers,
    Module,
    Settings,
    block_of,
    pattern_of,
    setting,
    warn_weights_only,
    whole_codes,
)
from shardax.io.views.packed_view import PackedView, swap_last
from shardax.io.views.view import View
from shardax.quant.formats import FP8, MXFP4, MXFP8, Format, Integer

CODES = {"weight_packed": None, "weight": ("int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")}

_NVFP4 = "nvfp4-pack-quantized"
_MX = {
    "mxfp4-pack-quantized": ("weight_packed", "uint8", MXFP4()),
    "mxfp8-quantized": ("weight", "float8_e4m3fn", MXFP8()),
}
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", _NVFP4, *_MX)


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    # With no groups, only the cache is quantized.
    groups = list(setting(settings, "config_groups", dict, {}).values())
    if not all(isinstance(group, dict) for group in groups):
        raise FormatError(
            f"each of `config_groups` should be an object with targets and weights, not {groups}"
        )
    if settings.get("transform_config"):
        raise FormatError("its `transform_config` rotates the weights, which shardax does not implement")
    setting(settings.get("sparsity_config") or {}, "format", ["dense"], None)
    has_activations = any(
        group.get("input_activations") or group.get("output_activations") for group in groups
    )
    if has_activations or settings.get("kv_cache_scheme"):
        warn_weights_only()
    group_of = _targeting(groups)

    def weight(module: Module) -> PackedView:
        group = group_of(module.name)
        layout = setting(group if group.get("format") else settings, "format", _LAYOUTS)
        weights = setting(group, "weights", dict)
        if layout in _MX:
            return _microscaled(module, weights, *_MX[layout])
        if layout == _NVFP4:
            return _nvfp4(module, weights)
        return _weight(module, layout, weights)

    return weight


def can_store(format: Format, parts: Iterable[str]) -> bool:
    """Returns whether a weight of this format, with parts of these names, can be written in this scheme."""
    is_integer = isinstance(format, Integer) and format.bits in (4, 8)
    return (is_integer or format == FP8()) and "order" not in parts  # vLLM takes FP8 in no groups


def headers(view: PackedView) -> Headers:
    """Returns the tensors that would store a weight like `view`, which is `[..., out, in]`."""
    scales = view.parts["scales"]
    if isinstance(view.format, FP8):
        return {"weight": (view.shape, ml_dtypes.float8_e4m3fn), "weight_scale": (scales.shape, scales.dtype)}
    found: Headers = {
        "weight_packed": (view.parts["words"].shape, np.int32),
        "weight_scale": (scales.shape, scales.dtype),
        "weight_shape": ((view.ndim,), np.int64),
    }
    if view.format.has_offsets:
        found["weight_zero_point"] = (_zero_point_shape(scales, view.format.bits), np.int32)
    return found


def config(formats: Mapping[str, Format], dense: Iterable[str]) -> dict[str, object]:
    """Returns the entries of config.json for modules in `formats`, beside the `dense` ones."""
    targets = collections.defaultdict(list)
    for name, format in formats.items():
        targets[format].append(name)
    groups = {}
    for index, (format, names) in enumerate(targets.items()):
        weights = {
            "num_bits": format.bits,
            "type": "float" if isinstance(format, FP8) else "int",
            "symmetric": not format.has_offsets,
            "strategy": "channel" if format.group_size is None else "group",
            "group_size": format.group_size,
        }
        layout = "float-quantized" if isinstance(format, FP8) else "pack-quantized"
        groups[f"group_{index}"] = {"format": layout, "targets": names, "weights": weights}
    layouts = {group["format"] for group in groups.values()}
    block = {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(dense),
    }
    return {"quantization_config": block}


def _targeting(groups: list[Settings]) -> Callable[[str], Settings]:
    """Returns the function that finds a module's group.

    As in compressed-tensors, its name decides, or else the first pattern in sorted order, or else its class.
    """
    targets = {}
    for group in groups:
        for target in setting(group, "targets", list, []):
            targets[str(target)] = group
    patterns = [
        (pattern_of(target.removeprefix("re:")), target)
        for target in sorted(targets)
        if target.startswith("re:")
    ]
    classes = [target for target in targets if target.isidentifier() and target[0].isupper()]
    classes.sort(key=lambda target: target != "Linear")

    def group_of(name: str) -> Settings:
        if name in targets:
            return targets[name]
        for pattern, target in patterns:
            if pattern.match(name):
                return targets[target]
        # A checkpoint does not record a module's class, so its name has to tell an embedding from the rest.
        for target in classes:
            if ("Embed" in target) == ("embed" in name):
                return targets[target]
        raise FormatError("it is stored quantized, but none of `config_groups` targets it")

    return group_of


def _weight(module: Module, layout: str, weights: Settings) -> PackedView:
    """Returns a weight of integers, packed or as bytes, or of 8-bit floats."""
    kind = setting(weights, "type", ("int", "float"), "int")
    packed = layout == "pack-quantized"
    bits = setting(weights, "num_bits", int if packed and kind == "int" else [8])
    symmetric = setting(weights, "symmetric", bool if kind == "int" else [True], True)
    if packed:
        words = repack.bitcast(module.matrix("weight_packed", "int32"), np.uint32)
    elif kind == "int":
        words = repack.bytes_as_words(repack.offset_binary(module.matrix("weight", "int8")))
    else:
        words = repack.bytes_as_words(module.matrix("weight", "float8_e4m3fn"))
    shape = (*words.shape[:-1], whole_codes(words.shape[-1], bits, module.name))
    if packed or module.has("weight_shape"):
        stored_shape = module.take("weight_shape", ("int64", "int32"), (len(shape),))
        module.imply(stored_shape, lambda: np.array(shape), f"the shape {shape} that its words give")

    strategies = ("channel", "group", "tensor", "block") if symmetric else ("channel", "group")
    strategy = setting(weights, "strategy", strategies)
    block = 1  # the outputs that share a scale
    group_size = None
    if strategy == "group":
        group_size = setting(weights, "group_size", int)
    elif strategy == "block":
        block, group_size = block_of(weights, "block_structure")
    format = Integer(bits, group_size, symmetric) if kind == "int" else FP8(group_size)
    stored_scales, scales = _scales(module, shape, format, block, is_per_tensor=strategy == "tensor")

    parts = {"words": words, "scales": scales}
    if symmetric and module.has("weight_zero_point"):
        zeros = module.take("weight_zero_point", ("int8", "float8_e4m3fn"), stored_scales.shape)
        module.imply(zeros, lambda: np.zeros(zeros.shape), "zeros, as the weight is symmetric")
    elif not symmetric and packed:
        zeros = module.take("weight_zero_point", "int32", _zero_point_shape(scales, bits))
        parts["offsets"] = swap_last(repack.unpacked(swap_last(zeros), bits, shape[-2]))
    elif not symmetric:
        parts["offsets"] = repack.offset_binary(module.take("weight_zero_point", "int8", scales.shape))
    if module.has("weight_g_idx") or weights.get("actorder") in ("group", "dynamic", True):
        groups = module.take("weight_g_idx", ("int32", "int64"), shape[-1:])
        parts = repack.in_group_order(parts, groups, bits, group_size or shape[-1])
    return PackedView(parts, format, scales.dtype)


def _scales(
    module: Module, shape: Shape, format: Format, block: int, is_per_tensor: bool
) -> tuple[View, View]:
    """Returns the scales of a weight of `shape` as they are stored, and as `[..., out, groups]`."""
    leading = shape[:-2]
    outputs, inputs = shape[-2:]
    if is_per_tensor:
        stored = module.per_matrix("weight_scale", FLOATS, leading)
        return stored, repack.per_tensor(stored, leading, outputs)
    stored = module.take("weight_scale", FLOATS, (*leading, -(-outputs // block), format.groups(inputs)))
    if block == 1:
        return stored, stored
    return stored, repack.per_output(stored, block, outputs)


def _nvfp4(module: Module, weights: Settings) -> PackedView:
    setting(weights, "num_bits", [4])
    setting(weights, "group_size", [16])
    codes = module.matrix("weight_packed", "uint8")
    divisor = module.per_matrix("weight_global_scale", "float32", codes.shape[:-2])
    return repack.nvfp4(module, codes, divisor)


def _microscaled(module: Module, weights: Settings, suffix: str, dtype: str, format: Format) -> PackedView:
    setting(weights, "num_bits", [format.bits])
    setting(weights, "group_size", [format.group_size])
    codes = module.matrix(suffix, dtype)
    grouped = (*codes.shape[:-1], format.groups(codes.shape[-1] * 8 // format.bits))
    parts = {"words": repack.bytes_as_words(codes), "scales": module.take("weight_scale", "uint8", grouped)}
    return PackedView(parts, format, "bfloat16")


def _zero_point_shape(scales: View, bits: int) -> tuple[int, ...]:
    return (*scales.shape[:-2], -(-scales.shape[-2] * bits // 32), scales.shape[-1])
