"""MLX: `weight` is uint32 `[..., out, in * bits / 32]`, with `scales` and, if affine, `biases` for each group.

The config holds `{group_size, bits, mode}`, and the same or `false` under the path of a layer that differs.
"""

import collections
import re
from collections.abc import Callable, Iterable, Mapping

from shardax.errors import FormatError
from shardax.io.schemes import repack
from shardax.io.schemes.module import FLOATS, Headers, Module, Settings, setting, whole_codes
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.quant.formats import MXFP4, MXFP8, NVFP4, Affine, Format

CODES = {"weight": ("uint32",)}

_TABLES: dict[str, Format] = {"mxfp4": MXFP4(), "mxfp8": MXFP8(), "nvfp4": NVFP4()}
_LARGEST_NVFP4 = 6 * 448  # the largest code times the largest scale, which stands for `global_scale`
_WITHIN_MODEL = re.compile(r"[^.]+\.\d+\..*|[^.]+$")


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    overrides = {path: value for path, value in settings.items() if isinstance(value, (dict, bool))}
    # Converters add and drop prefixes such as `language_model.` without rewriting the overrides.
    moved = collections.defaultdict(list)
    for path, value in overrides.items():
        if f"{path}.weight" not in views:
            moved[_unprefixed(path)].append(value)

    def weight(module: Module) -> PackedView:
        found = moved.get(_unprefixed(module.name), [True])
        if module.name in overrides:
            found = [overrides[module.name]]
        if any(value != found[0] for value in found):
            raise FormatError(f"the config has overrides that disagree for it: {found}")
        if found[0] is False:
            raise FormatError("the config says that it is not quantized, but it is stored as words")
        own = settings if found[0] is True else found[0]
        has_global_scale = module.has("global_scale") or own.get("global_scale") is True
        return _weight(module, _format(own), has_global_scale)

    return weight


def can_store(format: Format, parts: Iterable[str]) -> bool:
    """Returns whether a weight of this format, with parts of these names, can be written in this scheme."""
    return (isinstance(format, Affine) or format in _TABLES.values()) and "divisor" not in parts


def headers(view: PackedView) -> Headers:
    """Returns the tensors that would store a weight like `view`, which is `[..., out, in]`."""
    suffixes = {"words": "weight", "scales": "scales", "offsets": "biases"}
    return {suffixes[name]: (part.shape, part.dtype) for name, part in view.parts.items()}


def config(formats: Mapping[str, Format], dense: Iterable[str]) -> dict[str, object]:
    """Returns the entries of config.json for modules in `formats`. A layer without scales is dense anyway."""
    ((usual, _),) = collections.Counter(formats.values()).most_common(1)
    overrides = {name: settings_of(format) for name, format in formats.items() if format != usual}
    block = settings_of(usual) | overrides
    return {"quantization": block, "quantization_config": block}


def settings_of(format: Format) -> dict[str, object]:
    """Returns the settings that MLX writes for `format`."""
    if not can_store(format, ()):
        raise FormatError(
            f"{format} does not say how its tensors are stored. Pass the settings as a dict instead, as in a "
            "config's quantization_config: {'quant_method': 'gptq', 'bits': 4, 'group_size': 128}."
        )
    mode = next((mode for mode, table in _TABLES.items() if table == format), "affine")
    return {"group_size": format.group_size, "bits": format.bits, "mode": mode}


def _unprefixed(path: str) -> str:
    """Returns the path from its list of layers on, as in `layers.3.mlp`, or else its last component."""
    match = _WITHIN_MODEL.search(path)
    return match[0] if match else path


def _format(settings: Settings) -> Format:
    mode = setting(settings, "mode", ("affine", *_TABLES), "affine")
    if mode == "affine":
        # mlx-lm's mixed recipes write null for MLX's defaults.
        return Affine(setting(settings, "bits", int, 4), setting(settings, "group_size", int, 64))
    setting(settings, "bits", [_TABLES[mode].bits], None)
    setting(settings, "group_size", [_TABLES[mode].group_size], None)
    return _TABLES[mode]


def _weight(module: Module, format: Format, has_global_scale: bool) -> PackedView:
    words = module.matrix("weight", "uint32")
    inputs = whole_codes(words.shape[-1], format.bits, module.name)
    if inputs % (format.group_size or 1):
        raise FormatError(f"its words hold {inputs} inputs of {format}, which are no whole groups")
    grouped = (*words.shape[:-1], format.groups(inputs))
    if not isinstance(format, Affine):
        parts = {"words": words, "scales": module.take("scales", "uint8", grouped)}
        if has_global_scale and format == NVFP4():
            largest = module.per_matrix("global_scale", "float32", words.shape[:-2])
            divisor = repack.quotient(_LARGEST_NVFP4, largest, module.carry("global_scale"))
            parts["divisor"] = repack.per_tensor(divisor, words.shape[:-2], words.shape[-2])
        return PackedView(parts, format, "bfloat16")
    scales = module.take("scales", FLOATS, grouped)
    offsets = module.take("biases", scales.dtype.name, grouped)
    return PackedView({"words": words, "scales": scales, "offsets": offsets}, format, scales.dtype)
