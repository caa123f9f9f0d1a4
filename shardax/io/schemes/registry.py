"""Finding a checkpoint's scheme in its config, and folding each packed weight's tensors into one entry."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from shardax.errors import ConfigError, FormatError, ShardaxError, raise_all
from shardax.io.schemes import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx
from shardax.io.schemes.module import Module, Settings
from shardax.io.views.packed_view import PackedView, Published
from shardax.io.views.view import View
from shardax.quant.formats import Format


class Scheme(Protocol):
    """How one tool stores quantized weights. A module with these two names is one.

    Attributes:
        CODES: The suffixes of the tensors that mark a packed weight, each with the names of its dtypes or None.
    """

    @property
    def CODES(self) -> Mapping[str, Collection[str] | None]: ...

    def reader(self, settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
        """From the config's settings, the function that makes one module's tensors a weight `[..., out, in]`."""


_SCHEMES: dict[str, Scheme] = {
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "mlx": mlx,
}

WRITABLE: tuple[Any, ...] = (mlx, compressed_tensors)
"""The schemes that can store a weight that was quantized here."""

_CONFIG_KEYS = ("quantization", "quantization_config", "compression_config")


def register_scheme(method: str, scheme: Scheme) -> None:
    """Lets `sx.open` read the checkpoints whose config gives this `quant_method`, and export them again."""
    if not isinstance(getattr(scheme, "CODES", None), Mapping) or not callable(
        getattr(scheme, "reader", None)
    ):
        raise ConfigError(
            f"The scheme of {method!r} needs a dict `CODES` and a function `reader`, but is {scheme!r}."
        )
    _SCHEMES[method] = scheme


def with_packed_entries(
    views: dict[str, View], config: Settings | None, format: Format | Settings | None, name: str
) -> dict[str, View]:
    """`views` with one entry, `<module>.weight`, in place of the tensors of each packed weight."""
    settings = mlx.settings_of(format) if isinstance(format, Format) else format or settings_in(config)
    if settings is None:
        return views
    if not isinstance(settings, Mapping):
        raise FormatError(
            f"The format of {name} is {settings!r}. Expected one such as sx.Affine(4, 64), or a dict."
        )
    method = settings.get("quant_method") or ("mlx" if "bits" in settings or "mode" in settings else None)
    if not isinstance(method, str) or method not in _SCHEMES:
        raise FormatError(
            f"{name} is quantized with {method!r}, which shardax does not read. It reads {list(_SCHEMES)}."
        )
    scheme = _SCHEMES[method]
    try:
        read = scheme.reader(settings, views)
    except FormatError as error:
        raise FormatError(f"{name} ({method}): {error}.") from None

    modules = dict.fromkeys(
        key.removesuffix(f".{suffix}")
        for suffix, dtypes in scheme.CODES.items()
        for key, view in views.items()
        if key.endswith(f".{suffix}")
        and view.format is None
        and (dtypes is None or view.dtype.name in dtypes)
    )
    entries = dict(views)
    problems: list[ShardaxError] = []
    for path in modules:
        module = Module(path, views)
        try:
            weight = read(module)
            if module.has("weight") and f"{path}.weight" not in module.taken:
                raise FormatError("it is stored both packed and dense")
        except FormatError as error:
            cause = str(error).rstrip(".")
            problems.append(
                FormatError(f"{path} in {name} ({method}): {cause}. Check the config against the files.")
            )
            continue
        weight.constants, weight.published = tuple(module.constants), Published(f"{path}.weight", settings)
        for key in module.taken:
            entries.pop(key, None)
        entries[f"{path}.weight"] = weight
    raise_all(problems)
    return entries


def with_settings(config: Settings, settings: Settings | None) -> dict[str, Any]:
    """`config`, changed if need be so that it gives these quantization settings, or none."""
    if settings_in(config) == settings:
        return dict(config)
    changed = {
        name: with_settings(value, None) if name == "text_config" and isinstance(value, Mapping) else value
        for name, value in config.items()
        if name not in _CONFIG_KEYS
    }
    if settings is not None:
        changed["quantization_config"] = dict(settings)
        if settings.get("quant_method") in (None, "mlx"):
            changed["quantization"] = dict(settings)
    return changed


def settings_in(config: Settings | None) -> Any:
    """The quantization settings that a config gives, or None."""
    for level in (config, (config or {}).get("text_config")):
        for key in _CONFIG_KEYS if isinstance(level, Mapping) else ():
            if found := level.get(key):  # type: ignore[union-attr]
                return found
    return None
