"""Mesh-and-layout files in TOML, which the library and the command line both read."""

import itertools
import json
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

from shardax.errors import ConfigError, FormatError, LayoutError, ShardaxWarning, VersionError
from shardax.layouts.kinds import Axes, Flat, InMemory, Layout, Ragged
from shardax.limits import MAX_DEVICES, MAX_NESTING
from shardax.quant.formats import Affine, Format, Int4
from shardax.quant.named_formats import NAMED_FORMATS
from shardax.text import suggestion

VERSION = 1
MAX_BYTES = 1 << 20

_DTYPES = ("bfloat16", "float16", "float32")
_MODEL_AXES = ("vocab", "embed", "heads", "mlp", "experts")
_TYPE_NAMES = {int: "an integer", str: "a string", list: "an array", dict: "a table"}
_LAYOUT_KEYS: dict[str, tuple[type, ...]] = {
    "flat": (str, list),
    "units": (list,),
    "block": (int, str),
    "keep": (int,),
    "axes": (dict,),
    "spec": (list,),
    "memory": (str,),
}


def read_config(path: str | os.PathLike[str], devices: Sequence[Any] | int | None = None) -> dict[str, Any]:
    """The `mesh`, `layouts`, `dtype` and `quantize` of a TOML file, as arguments for `plan` or `load_pretrained`.

        model = sx.load_pretrained(name, **sx.read_config("configs/hybrid.toml"))

    Args:
        path: The file.
        devices: The mesh's devices, by default all. A number gives an abstract mesh, to plan for.
    """
    return read_settings(path, lambda sizes: _mesh(sizes, devices))


def read_settings(path: str | os.PathLike[str], mesh_of: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """As `read_config`, with the mesh that `mesh_of` makes of the file's sizes."""
    try:
        with open(path, "rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        if (
            max(itertools.accumulate((byte in b"[{") - (byte in b"]}") for byte in data), default=0)
            > MAX_NESTING
        ):
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if (
            max(line.count(b".") for line in data.split(b"\n")) > 4 * MAX_NESTING
        ):  # each dot in a key nests too
            raise ValueError(f"a line has more than {4 * MAX_NESTING} dots")
        settings = tomllib.loads(
            data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
        )
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as TOML: {error}.") from None
    if type(settings.get("version")) is int and settings["version"] > VERSION:
        raise VersionError(
            f"{path} has version {settings['version']}, and this shardax reads {VERSION}. Upgrade it."
        )
    try:
        kinds: dict[str, tuple[type, ...]] = {"version": (int,), "dtype": (str,)}
        _check(settings, "", kinds | dict.fromkeys(("mesh", "layouts", "quantize"), (dict,)))
        if not any(settings.get(key) for key in ("mesh", "layouts", "dtype", "quantize")):
            raise ConfigError("it sets nothing. Give it [mesh] and [layouts], [quantize] or a dtype.")
        if ("mesh" in settings) != ("layouts" in settings):
            raise ConfigError("[mesh] and [layouts] go together, and it has only one of them.")
        mesh = mesh_of(settings["mesh"]) if "mesh" in settings else None
        names = list(settings.get("mesh", ()))
        layouts = {
            glob: _layout(f'layouts."{glob}"', t, names) for glob, t in settings.get("layouts", {}).items()
        }
        formats = {glob: _format(f'quantize."{glob}"', t) for glob, t in settings.get("quantize", {}).items()}
        dtype = jnp.dtype(_among("dtype", settings["dtype"], _DTYPES)) if "dtype" in settings else None
    except (ConfigError, LayoutError, FormatError) as error:
        raise ConfigError(f"{path}: {error}") from None
    # A layout that names a memory alone leaves the split to later globs.
    splits = [] if set(settings.get("layouts", {}).get("*", ())) == {"memory"} else list(layouts)
    for table, globs in (("layouts", splits), ("quantize", list(formats))):
        if "*" in globs[:-1]:
            warnings.warn(
                f'{path}: {table}."{globs[globs.index("*") + 1]}" has no effect, as the first glob that matches '
                'wins. Put it before "*".',
                ShardaxWarning,
                stacklevel=3,
            )
    quantize = formats["*"] if list(formats) == ["*"] else formats or None
    return {"mesh": mesh, "layouts": layouts or None, "dtype": dtype, "quantize": quantize}


def _check(table: Any, where: str, kinds: dict[str, tuple[type, ...]]) -> None:
    if not isinstance(table, dict):
        raise ConfigError(
            f"{where.rstrip('.')} must be a table with some of {list(kinds)}, but is {table!r}."
        )
    for key, value in table.items():
        if key not in kinds:
            hint = suggestion(key.lower(), kinds) or f" Known are {list(kinds)}."
            quoting = " Put a glob with dots in quotes." if isinstance(value, dict) and where else ""
            raise ConfigError(f"the key {where}{key} is unknown.{hint}{quoting}")
        if type(value) not in kinds[key]:
            expected = " or ".join(_TYPE_NAMES[kind] for kind in kinds[key])
            number = isinstance(value, str) and value.lstrip("-").isdigit() and int in kinds[key]
            raise ConfigError(
                f"{where}{key} must be {expected}, but is {value!r}.{' Drop the quotes.' * number}"
            )


def _among(where: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ConfigError(
            f"{where} is {value!r}, but must be one of {list(known)}.{suggestion(str(value), known, 'ones')}"
        )
    return value


def _mesh(sizes: dict[str, Any], devices: Sequence[Any] | int | None) -> Mesh | AbstractMesh:
    _check(sizes, "mesh.", dict.fromkeys(sizes, (int,)))
    if (
        not sizes
        or list(sizes.values()).count(-1) > 1
        or any(size < 1 and size != -1 for size in sizes.values())
    ):
        raise ConfigError(f"[mesh] needs axes of positive size, and at most one of -1, but has {sizes}.")
    pool = jax.devices() if devices is None else devices
    count = pool if isinstance(pool, int) else len(pool)
    if count > MAX_DEVICES:
        raise ConfigError(f"{count:,} devices are more than the limit of {MAX_DEVICES:,}.")
    fixed = math.prod(size for size in sizes.values() if size != -1)
    shape = tuple(count // fixed if size == -1 else size for size in sizes.values())
    if count < 1 or math.prod(shape) != count:
        needed = f"a multiple of {fixed}" if -1 in sizes.values() else fixed
        raise ConfigError(f"the mesh {sizes} needs {needed} devices, but there are {count}.")
    return (
        AbstractMesh(shape, tuple(sizes))
        if isinstance(pool, int)
        else Mesh(np.array(pool).reshape(shape), tuple(sizes))
    )


def _layout(where: str, table: Any, mesh_axes: list[str]) -> Layout:
    _check(table, f"{where}.", _LAYOUT_KEYS)
    if "memory" in table:
        memory: Any = _among(f"{where}.memory", table["memory"], ("host", "device"))
        rest = {key: value for key, value in table.items() if key != "memory"}
        return InMemory(memory, _layout(where, rest, mesh_axes) if rest else None)  # type: ignore[arg-type]

    def axes(key: str, names: Any) -> tuple[str, ...]:
        return tuple(
            _among(f"{where}.{key}", name, mesh_axes)
            for name in (names if isinstance(names, list) else [names])
        )

    if "axes" in table and "spec" in table:
        raise ConfigError(f"{where} has both `axes` and `spec`. Keep one.")
    split: Axes | PartitionSpec | None = None
    if "axes" in table:
        split = Axes(**{name: axes(f"axes.{name}", over) for name, over in table["axes"].items()})
        for name in set(table["axes"]).difference(_MODEL_AXES):
            nearest = suggestion(name, _MODEL_AXES, "ones")
            warnings.warn(
                f"{where}.axes.{name} is no axis of the built-in models.{nearest}",
                ShardaxWarning,
                stacklevel=3,
            )
    elif "spec" in table:
        split = PartitionSpec(
            *(axes("spec", entry) if entry not in ("", []) else None for entry in table["spec"])
        )
    needs = {"units": "flat", "keep": "flat", "block": "units"}
    for key in needs.keys() & table.keys():
        if needs[key] not in table:
            raise ConfigError(f"{where}.{key} means nothing without `{needs[key]}`.")
    if "flat" not in table:
        return PartitionSpec() if split is None else split
    options: dict[str, Any] = {"keep": table.get("keep", 0), "within": split}
    if "units" in table:
        return Ragged(axes("flat", table["flat"]), table["units"], table.get("block", 1), **options)
    return Flat(axes("flat", table["flat"]), **options)


def _format(where: str, table: Any) -> Format | None:
    _check(table, f"{where}.", {"format": (str,), "bits": (int,), "group_size": (int,)})
    others: dict[str, Format | None] = {**NAMED_FORMATS, "dense": None}
    name = _among(f"{where}.format", table.get("format"), ("affine", "int4", *others))
    options = {key: value for key, value in table.items() if key != "format"}
    if name == "int4" and "bits" not in options:
        return Int4(**options)
    if name != "affine" and options:
        raise ConfigError(f"{where} is {name}, which takes no {' or '.join(options)}.")
    return Affine(**options) if name == "affine" else others[name]
