"""Reading mesh-and-layout files in TOML, for the library and for the command line."""

import math
import os
import tomllib
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from shardax.aliases import Parsed
from shardax.errors import ConfigError, FormatError, LayoutError, ShardaxWarning, VersionError
from shardax.layouts.kinds import Axes, Flat, InMemory, Layout, Ragged, Split
from shardax.layouts.targets import AnyMesh
from shardax.limits import MAX_DEVICES, MAX_NESTING
from shardax.quant.formats import Affine, Format, Int4
from shardax.quant.named_formats import NAMED_FORMATS
from shardax.text import suggestion

VERSION = 1
MAX_CHARACTERS = 1 << 20
MAX_DOTS = 4 * MAX_NESTING  # in a line. The parser's time grows with the square of a dotted key's depth.

Table = dict[str, Parsed]
Kinds = dict[str, tuple[type, ...]]
"""The types that each key of a table may have."""

_DTYPES = ("bfloat16", "float16", "float32")
_MODEL_AXES = ("vocab", "embed", "heads", "mlp", "experts")
_TYPE_NAMES = {int: "an integer", str: "a string", list: "an array", dict: "a table"}
_TOP_KEYS: Kinds = {
    "version": (int,),
    "dtype": (str,),
    "mesh": (dict,),
    "layouts": (dict,),
    "quantize": (dict,),
}
_FORMAT_KEYS: Kinds = {"format": (str,), "bits": (int,), "group_size": (int,)}
_LAYOUT_KEYS: Kinds = {
    "flat": (str, list),
    "units": (list,),
    "block": (int, str),
    "keep": (int,),
    "axes": (dict,),
    "spec": (list,),
    "memory": (str,),
}
_NEEDS = {
    "units": "flat",
    "keep": "flat",
    "block": "units",
}  # the key without which each of these has no meaning


def read_config(
    path: str | os.PathLike[str], devices: Sequence[jax.Device] | int | None = None
) -> dict[str, Any]:
    """Returns a TOML file's `mesh`, `layouts`, `dtype` and `quantize`, as arguments for `plan` or `load_pretrained`.

        model = sx.load_pretrained(name, **sx.read_config("configs/hybrid.toml"))

    Args:
        path: The file, in UTF-8.
        devices: The mesh's devices, by default all. A number gives an abstract mesh, to plan for.
    """
    return read_settings(path, lambda sizes: _mesh(sizes, devices))


def read_settings(path: str | os.PathLike[str], mesh_of: Callable[[Table], AnyMesh | None]) -> dict[str, Any]:
    """Returns what `read_config` does, with the mesh that `mesh_of` makes of the file's sizes."""
    try:
        settings = _parsed(path)
        version = settings.get("version")
        if type(version) is int and version > VERSION:
            raise VersionError(f"{path} has version {version}, and this shardax reads {VERSION}. Upgrade it.")
        return _arguments(settings, mesh_of)
    except (ConfigError, LayoutError, FormatError) as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply to be a layout file.") from None


def _parsed(path: str | os.PathLike[str]) -> Table:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is larger than the limit of {MAX_CHARACTERS:,} characters")
        if any(line.count(".") > MAX_DOTS for line in text.split("\n")):
            raise ValueError(f"a line has more than {MAX_DOTS} dots")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8, as TOML must be. Save it with that encoding.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"it cannot be read as TOML: {error}.") from None


def _arguments(settings: Table, mesh_of: Callable[[Table], AnyMesh | None]) -> dict[str, Any]:
    _check(settings, "", _TOP_KEYS)
    if not any(settings.get(key) for key in ("mesh", "layouts", "dtype", "quantize")):
        raise ConfigError("it sets nothing. Give it [mesh] and [layouts], [quantize] or a dtype.")
    if ("mesh" in settings) != ("layouts" in settings):
        raise ConfigError("[mesh] and [layouts] go together, and it has only one of them.")
    mesh = mesh_of(settings["mesh"]) if "mesh" in settings else None
    layouts = _layouts(settings.get("layouts", {}), list(settings.get("mesh", ())))
    quantize = _formats(settings.get("quantize", {}))
    dtype = jnp.dtype(_among("dtype", settings["dtype"], _DTYPES)) if "dtype" in settings else None
    return {"mesh": mesh, "layouts": layouts, "dtype": dtype, "quantize": quantize}


def _layouts(tables: Table, mesh_axes: list[str]) -> dict[str, Layout] | None:
    layouts = {glob: _layout(f'layouts."{glob}"', table, mesh_axes) for glob, table in tables.items()}
    if set(tables.get("*", ())) != {"memory"}:  # a memory alone leaves the split to later globs
        _check_star_is_last("layouts", list(layouts))
    return layouts or None


def _formats(tables: Table) -> Format | dict[str, Format | None] | None:
    formats = {glob: _format(f'quantize."{glob}"', table) for glob, table in tables.items()}
    _check_star_is_last("quantize", list(formats))
    if list(formats) == ["*"]:
        return formats["*"]
    return formats or None


def _check_star_is_last(section: str, globs: list[str]) -> None:
    if "*" in globs[:-1]:
        hidden = globs[globs.index("*") + 1]
        raise ConfigError(
            f'{section}."{hidden}" has no effect, as the first glob that matches wins. Put it before "*".'
        )


def _check(table: Parsed, where: str, kinds: Kinds) -> None:
    """Raises unless `table` is a table with only the keys of `kinds`. `where` comes before a key in an error."""
    if not isinstance(table, dict):
        raise ConfigError(
            f"{where.rstrip('.')} must be a table with some of {list(kinds)}, but is {table!r}."
        )
    for key, value in table.items():
        if key not in kinds:
            hint = suggestion(key.lower(), kinds) or f" Known are {list(kinds)}."
            if isinstance(value, dict) and where:
                hint += " Put a glob with dots in quotes."
            raise ConfigError(f"the key {where}{key} is unknown.{hint}")
        if type(value) not in kinds[key]:
            expected = " or ".join(_TYPE_NAMES[kind] for kind in kinds[key])
            is_quoted_number = isinstance(value, str) and value.lstrip("-").isdigit()
            hint = " Drop the quotes." if is_quoted_number and int in kinds[key] else ""
            raise ConfigError(f"{where}{key} must be {expected}, but is {value!r}.{hint}")


def _among(where: str, value: Parsed, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ConfigError(
            f"{where} is {value!r}, but must be one of {list(known)}.{suggestion(str(value), known, 'ones')}"
        )
    return value


def _mesh(sizes: Table, devices: Sequence[jax.Device] | int | None) -> AnyMesh:
    _check(sizes, "mesh.", dict.fromkeys(sizes, (int,)))
    others = [size for size in sizes.values() if size != -1]
    if not sizes or len(sizes) - len(others) > 1 or any(size < 1 for size in others):
        raise ConfigError(f"[mesh] needs axes of positive size, and at most one of -1, but has {sizes}.")
    pool = jax.devices() if devices is None else devices
    count = pool if isinstance(pool, int) else len(pool)
    if count > MAX_DEVICES:
        raise ConfigError(f"{count:,} devices are more than the limit of {MAX_DEVICES:,}.")
    fixed = math.prod(others)
    shape = tuple(count // fixed if size == -1 else size for size in sizes.values())
    if count < 1 or math.prod(shape) != count:
        needed = f"a multiple of {fixed}" if -1 in sizes.values() else fixed
        raise ConfigError(f"the mesh {sizes} needs {needed} devices, but there are {count}.")
    if isinstance(pool, int):
        return AbstractMesh(shape, tuple(sizes))
    return Mesh(np.array(pool).reshape(shape), tuple(sizes))


def _layout(where: str, table: Parsed, mesh_axes: list[str]) -> Layout:
    _check(table, f"{where}.", _LAYOUT_KEYS)
    if "memory" not in table:
        return _split(where, table, mesh_axes)
    _among(f"{where}.memory", table["memory"], ("host", "device"))
    has_split = len(table) > 1
    return InMemory(table["memory"], _split(where, table, mesh_axes) if has_split else None)


def _split(where: str, table: Table, mesh_axes: list[str]) -> Split:
    tiles = _tiles(where, table, mesh_axes)
    for key, needed in _NEEDS.items():
        if key in table and needed not in table:
            raise ConfigError(f"{where}.{key} means nothing without `{needed}`.")
    if "flat" not in table:
        return PartitionSpec() if tiles is None else tiles
    flat = _axis_names(f"{where}.flat", table["flat"], mesh_axes)
    keep = table.get("keep", 0)
    if "units" in table:
        return Ragged(flat, table["units"], table.get("block", 1), keep=keep, within=tiles)
    return Flat(flat, keep=keep, within=tiles)


def _tiles(where: str, table: Table, mesh_axes: list[str]) -> Axes | PartitionSpec | None:
    """Returns the split that `axes` or `spec` gives, or None if the table has neither."""
    if "axes" in table and "spec" in table:
        raise ConfigError(f"{where} has both `axes` and `spec`. Keep one.")
    if "axes" in table:
        mapping = {}
        for name, over in table["axes"].items():
            mapping[name] = _axis_names(f"{where}.axes.{name}", over, mesh_axes)
            if name not in _MODEL_AXES:
                _warn_of_unknown_axis(f"{where}.axes.{name}", name)
        return Axes(**mapping)
    if "spec" in table:
        entries = [
            None if entry in ("", []) else _axis_names(f"{where}.spec", entry, mesh_axes)
            for entry in table["spec"]
        ]
        return PartitionSpec(*entries)
    return None


def _axis_names(where: str, value: Parsed, mesh_axes: list[str]) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    return tuple(_among(where, name, mesh_axes) for name in names)


def _warn_of_unknown_axis(where: str, name: str) -> None:
    warnings.warn(
        f"{where} is no axis of the built-in models, so it saves none of their memory."
        f"{suggestion(name, _MODEL_AXES, 'ones')}",
        ShardaxWarning,
        stacklevel=2,
    )


def _format(where: str, table: Parsed) -> Format | None:
    _check(table, f"{where}.", _FORMAT_KEYS)
    named: dict[str, Format | None] = {**NAMED_FORMATS, "dense": None}
    name = _among(f"{where}.format", table.get("format"), ("affine", "int4", *named))
    options = {key: value for key, value in table.items() if key != "format"}
    if name == "affine":
        return Affine(**options)
    if name == "int4" and "bits" not in options:
        return Int4(**options)
    if options:
        raise ConfigError(f"{where} is {name}, which takes no {' or '.join(options)}.")
    return named[name]
