"""Finding a checkpoint's scheme in its config, and folding each packed weight's tensors into one entry."""

import collections
import re
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Protocol

from shardax.aliases import Parsed
from shardax.errors import ConfigError, FormatError, ShardaxError, raise_all
from shardax.io.files.folder import Folder
from shardax.io.schemes import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
)
from shardax.io.schemes.module import Module, Settings
from shardax.io.views.packed_view import PackedView, Published
from shardax.io.views.view import View
from shardax.quant.formats import Format


class Scheme(Protocol):
    """How one tool stores quantized weights. A module with these two names is one.

    Attributes:
        CODES: The suffixes of the tensors that mark a packed weight, each with the names of its dtypes or None.

    With `BARE = True` too, the tensors are `<name>_<suffix>` and the entry is `<name>`, not `<name>.weight`.
    """

    @property
    def CODES(self) -> Mapping[str, Collection[str] | None]: ...

    def reader(self, settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
        """Checks the settings, and returns the function that makes one module's tensors a weight `[..., out, in]`."""


_SCHEMES: dict[str, Scheme] = {
    "auto-round": auto_round,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "intel/auto-round": auto_round,
    "mlx": mlx,
    "modelopt": modelopt,
    "modelopt_fp4": modelopt,
    "mxfp4": mxfp4,
}

WRITABLE: dict[str, ModuleType] = {"mlx": mlx, "compressed-tensors": compressed_tensors}
"""The schemes that can store a weight that was quantized here."""

SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""Where each tool put its settings before transformers had a place for them in config.json."""

# The settings that give a scheme away when there is no `quant_method`.
_METHOD_BY_SETTING = {"bits": "mlx", "mode": "mlx", "quant_algo": "modelopt", "producer": "modelopt"}
_FOR_ACTIVATIONS = re.compile(r"(input|output|activation)_(global_)?(scale|zero_point)(_ub)?")
_FOR_THE_CACHE = re.compile(r"[qkv]_(scale|zero_point)|kv_scale|prob_scale|[kv]_bias")
_FOR_WEIGHTS = re.compile("scale|zero|amax|g_idx|smooth")
_CONFIG_KEYS = ("quantization", "quantization_config", "compression_config")


def register_scheme(method: str, scheme: Scheme) -> None:
    """Lets `sx.open` read the checkpoints whose config has `method` as its `quant_method`, and export them again.

    `scheme` is a module or an object with a dict `CODES` and a function `reader(settings, views)`.
    """
    has_codes = isinstance(getattr(scheme, "CODES", None), Mapping)
    if not has_codes or not callable(getattr(scheme, "reader", None)):
        raise ConfigError(
            f"The scheme of {method!r} needs a dict `CODES` and a function `reader`, but is {scheme!r}."
        )
    _SCHEMES[method] = scheme


def with_packed_entries(
    views: dict[str, View], config: Settings | None, format: Format | Settings | None, name: str
) -> dict[str, View]:
    """Returns `views` with one entry, `<module>.weight`, in place of the tensors of each packed weight."""
    if isinstance(format, Format):
        format = mlx.settings_of(format)
    settings = format or settings_in(config)
    if settings is None:
        return views
    if not isinstance(settings, Mapping):
        raise FormatError(
            f"The format of {name} is {settings!r}. Expected one such as sx.Affine(4, 64), or a dict."
        )
    method = method_of(settings)
    if not isinstance(method, str) or method not in _SCHEMES:
        raise FormatError(
            f"{name} is quantized with {method!r}, which shardax does not read. It reads {list(_SCHEMES)}."
        )
    scheme = _SCHEMES[method]
    try:
        read = scheme.reader(settings, views)
    except FormatError as error:
        raise FormatError(f"{name} ({method}): {error}.") from None

    is_bare = getattr(scheme, "BARE", False)
    separator = "_" if is_bare else "."
    ending = "" if is_bare else ".weight"
    entries = dict(views)
    suffixes = collections.defaultdict(list)
    for key in views:
        path, _, suffix = key.rpartition(".")
        suffixes[path].append(suffix)
    problems: list[ShardaxError] = []
    for path in _packed_modules(views, scheme, separator):
        module = Module(path, views, separator)
        try:
            weight = read(module)
            if path + ending in views and path + ending not in module.taken:
                raise FormatError("it is stored both packed and dense")
            _check_other_tensors(module, suffixes[path])
        except FormatError as error:
            cause = str(error).rstrip(".")
            problems.append(
                FormatError(f"{path} in {name} ({method}): {cause}. Check the config against the files.")
            )
            continue
        weight.constants = tuple(module.constants)
        weight.published = Published(path + ending, settings)
        for key in module.taken:
            entries.pop(key, None)
        entries[path + ending] = weight
    raise_all(problems)
    return entries


def _packed_modules(views: Mapping[str, View], scheme: Scheme, separator: str) -> list[str]:
    """Returns the path of each module that has a tensor of the scheme's codes."""
    paths = []
    for suffix, dtypes in scheme.CODES.items():
        ending = separator + suffix
        for key, view in views.items():
            if key.endswith(ending) and view.format is None and (dtypes is None or view.dtype.name in dtypes):
                paths.append(key.removesuffix(ending))
    return list(dict.fromkeys(paths))


def method_of(settings: Settings) -> Parsed:
    """Returns the name of the scheme that has these settings, or None."""
    if settings.get("quant_method"):
        return settings["quant_method"]
    return next((method for key, method in _METHOD_BY_SETTING.items() if key in settings), None)


def _check_other_tensors(module: Module, suffixes: list[str]) -> None:
    """Carries the scales of activations, and refuses any other unused tensor that would change the weight."""
    for suffix in suffixes:
        if f"{module.name}.{suffix}" in module.taken or is_for_the_cache(suffix):
            continue
        if _FOR_ACTIVATIONS.fullmatch(suffix):
            module.carry(suffix)
        elif _FOR_WEIGHTS.search(suffix):
            raise FormatError(f"it has a {suffix!r}, which shardax does not apply in this scheme")


def is_for_the_cache(key: str) -> bool:
    """Returns whether the tensor only says how a runtime would quantize the keys and values of attention."""
    return _FOR_THE_CACHE.fullmatch(key.rpartition(".")[2]) is not None


def with_settings(config: Settings, settings: Settings | None) -> dict[str, Parsed]:
    """Returns `config`, changed if need be so that it gives these quantization settings, or none."""
    if settings_in(config) == settings:
        return dict(config)
    changed = {name: value for name, value in config.items() if name not in _CONFIG_KEYS}
    if isinstance(changed.get("text_config"), Mapping):
        changed["text_config"] = with_settings(changed["text_config"], None)
    if settings is not None:
        changed["quantization_config"] = dict(settings)
        if method_of(settings) == "mlx":
            changed["quantization"] = dict(settings)
    return changed


def settings_beside(folder: Folder) -> Settings | None:
    """Returns the quantization settings in a file of their own, or None."""
    name = next(filter(folder.has, SETTINGS_FILES), None)
    return None if name is None else {"quant_method": SETTINGS_FILES[name]} | folder.json(name)


def settings_in(config: Settings | None) -> Parsed:
    """Returns the quantization settings that a config gives, or None."""
    if config is None:
        return None
    for level in (config, config.get("text_config")):
        if not isinstance(level, Mapping):
            continue
        for key in _CONFIG_KEYS:
            if level.get(key):
                return level[key]
    return None
