"""The form in which an export stores each key: its dtype or its scheme, and the config that says so."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import ExportError
from shardax.io.formats.safetensors.header import blank
from shardax.io.schemes.registry import method_of, with_packed_entries, with_settings
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import Tensor, View
from shardax.layouts.trees import Leaf
from shardax.planning.export_schemes import WritableScheme, check_scheme, scheme_config, scheme_for
from shardax.quant.formats import WORD_BITS
from shardax.quant.packed import PackedArray

Config = dict[str, Parsed]

_DTYPE_NAMES = ("dtype", "torch_dtype")
# Small values that rounding would change by more than their meaning allows: a router's correction decides
# between experts by thousandths, and bfloat16 counts steps exactly only up to 256.
_NEVER_CAST = (
    "e_score_correction_bias",
    "expert_bias",
    "inv_freq",
    "original_inv_freq",
    "layer_scalar",
    "step",
)


@dataclasses.dataclass(frozen=True)
class ExportScheme:
    """How an export stores its packed weights.

    Attributes:
        scheme: The one to write them in, or None if they stay as their source has them.
        dense: The keys that must be unpacked first.
        never_packed: Those of them that the scheme's readers take in no format.
    """

    scheme: WritableScheme | None = None
    dense: tuple[str, ...] = ()
    never_packed: tuple[str, ...] = ()


def keeps_dtype(key: str, keys: Collection[str]) -> bool:
    """Tells whether a cast of the checkpoint with these `keys` leaves one of them alone."""
    module, _, name = key.rpartition(".")
    is_router = name == "weight" and f"{module}.e_score_correction_bias" in keys  # transformers keeps it too
    return is_router or name in _NEVER_CAST


def with_dtype(config: Mapping[str, Parsed], dtype: str) -> Config:
    """Returns the config with `dtype` wherever it or one of its parts names one. A model's config always gets one."""
    changed = dict(config)
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, Mapping) and "model_type" in part:
            changed[name] = with_dtype(part, dtype)
    names = [name for name in _DTYPE_NAMES if name in config]
    if not names and "model_type" in config:
        names = [_DTYPE_NAMES[0]]
    return changed | dict.fromkeys(names, dtype)


def choose_packing(
    leaves: Mapping[str, Leaf],
    before: Mapping[str, View],
    config: Config | None,
    scheme: str | None,
    carried: Collection[str] = (),
) -> ExportScheme:
    """Chooses how to store the packed ones among `leaves`, which the source stored as `before`.

    `scheme` is the one that the user asked for. The `carried` keys are no part of the model that is written.
    """
    check_scheme(scheme)
    packed = {key: leaf for key, leaf in leaves.items() if isinstance(leaf.value, PackedArray)}
    if not packed or _source_settings(leaves, before, scheme) is not None:
        return ExportScheme()
    if others := tuple(key for key in packed if key in carried):
        return ExportScheme(dense=others)
    # Weights that are still as they were published for transformers go to MLX only on request.
    published = (_settings_of(key, leaf, before[key]) for key, leaf in packed.items())
    is_for_transformers = all(settings and method_of(settings) != "mlx" for settings in published)
    shapes = {key: before[key].shape for key in leaves if key not in carried}
    chosen, dense = scheme_for(packed, shapes, config, scheme, is_for_transformers)
    never_packed = tuple(key for key, is_joined in dense.items() if not is_joined)
    return ExportScheme(chosen, tuple(dense), never_packed)


def stored_views(
    leaves: Mapping[str, Leaf],
    before: Mapping[str, View],
    dtypes: Mapping[str, np.dtype],
    config: Config | None,
    packing: ExportScheme,
) -> tuple[dict[str, View], Config | None]:
    """Returns each key's view of the tensors that are to be written, and the config that describes them."""
    packed = {key: leaf.value for key, leaf in leaves.items() if isinstance(leaf.value, PackedArray)}
    stored = {
        key: before[key] if key in packed else blank(key, before[key].shape, dtypes[key]) for key in leaves
    }
    if packed and packing.scheme is None:
        # The settings may have come from `format=`, a side file or another checkpoint.
        return stored, with_settings(config or {}, _source_settings(leaves, before, None))
    if config is not None and (packed or any(before[key].format for key in leaves)):
        config = with_settings(config, None)
    if not packed or packing.scheme is None:
        return stored, config

    tensors: dict[str, View] = {}
    for key, weight in packed.items():
        tensors |= _scheme_tensors(packing.scheme, key, stored[key].shape, weight)
    if taken := sorted(tensors.keys() & stored.keys() - packed.keys()):
        raise ExportError(f"{taken} would hold both a parameter and part of a packed weight. Rename them.")
    formats = {key.removesuffix(".weight"): weight.format for key, weight in packed.items()}
    matrices = [key for key, view in stored.items() if key.endswith(".weight") and view.ndim > 1]
    dense = [key.removesuffix(".weight") for key in matrices if key not in packed]
    config = (config or {}) | scheme_config(packing.scheme, formats, dense, config)
    return stored | with_packed_entries(tensors, config, None, "the export"), config


def _scheme_tensors(
    scheme: WritableScheme, key: str, shape: tuple[int, ...], weight: PackedArray
) -> dict[str, View]:
    """Returns the tensors, yet to be written, in which `scheme` stores one packed weight."""
    if not key.endswith(".weight"):
        raise ExportError(f"{key!r} is packed now, but schemes name only `<module>.weight`. Export it dense.")
    headers = scheme.headers(_blank_packed(key, shape, weight))
    tensors: dict[str, View] = {}
    for suffix, (part_shape, dtype) in headers.items():
        part = key.removesuffix("weight") + suffix
        tensors[part] = blank(part, part_shape, np.dtype(dtype))
    return tensors


def form_of(value: object) -> Hashable:
    """Returns what decides how a weight is stored: its format and its parts' dtypes. None for a dense one."""
    if not isinstance(value, (PackedArray, PackedView)):
        return None
    parts = value.parts if isinstance(value, PackedView) else value.parts()
    return value.format, frozenset((name, part.dtype) for name, part in parts.items())


def _source_settings(
    leaves: Mapping[str, Leaf], before: Mapping[str, View], scheme: str | None
) -> Mapping[str, Parsed] | None:
    """Returns the source's quantization settings, if they still describe every weight and are of `scheme`."""
    found = [
        _settings_of(key, leaf, before[key])
        for key, leaf in leaves.items()
        if isinstance(leaf.value, PackedArray) or before[key].format is not None
    ]
    settings = found[0]
    if settings is None or any(other != settings for other in found):
        return None
    return settings if scheme in (None, method_of(settings)) else None


def _settings_of(key: str, leaf: Leaf, original: View) -> Mapping[str, Parsed] | None:
    """Returns the settings under which the weight was published, if it still has that key and form."""
    published = original.published if isinstance(original, PackedView) else None
    if published is None or published.key != key or form_of(original) != form_of(leaf.value):
        return None
    return published.settings


def _blank_packed(key: str, shape: tuple[int, ...], like: PackedArray) -> PackedView:
    format = like.format
    if len(shape) < 2 or shape[-1] % (format.group_size or 1) or shape[-1] * format.bits % WORD_BITS:
        raise ExportError(f"{key!r} is {shape}, whose last axis does not hold whole groups of {format}.")
    parts: dict[str, View] = {}
    for name, part in like.parts().items():
        width = shape[-1] * format.bits // WORD_BITS if name == "words" else format.groups(shape[-1])
        parts[name] = Tensor(key, (*shape[:-1], width), part.dtype)
    return PackedView(parts, format, like.dtype)
