"""Checkpoints from safetensors files and from arrays."""

import numbers
import posixpath
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from shardax.errors import CheckpointError
from shardax.io.collector import collector_paused
from shardax.io.files.file import LocalFile, Meter
from shardax.io.files.folder import INDEX, SINGLE, STAGING_PREFIX, Folder, is_inside, weight_files
from shardax.io.formats.safetensors.header import read_header
from shardax.io.schemes.registry import with_packed_entries
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import ArrayTensor, Tensor
from shardax.io.views.view import View
from shardax.quant.formats import Format

NamedFormat = Format | Mapping[str, Any] | None

RECORDS_KEY = "shardax.records"
"""The metadata entry that marks a file of rank records."""

_HEADER_THREADS = 8


@collector_paused()
def open_safetensors(
    folder: Folder, only: str | None, format: NamedFormat, config: Mapping[str, Any] | None
) -> Checkpoint:
    """The checkpoint in a folder, or in `only` one of its files."""
    names, weight_map = ([only], None) if only else weight_files(folder)
    meter = Meter()
    views: dict[str, View] = {}
    holders: dict[str, str] = {}
    for name, (found, _) in zip(names, _headers(folder, names, meter), strict=True):
        for key in found.keys() & views.keys():
            if weight_map is None or key not in weight_map:
                raise CheckpointError(
                    f"{key!r} is in both {holders[key]} and {name} of {folder.name}. "
                    "Remove the stray file, or open the one that you mean."
                )
            if weight_map[key] != name:
                del found[key]
        views |= found
        holders |= dict.fromkeys(found, name)
    if weight_map and (absent := [key for key, name in weight_map.items() if holders.get(key) != name]):
        raise CheckpointError(
            f"{folder.name}/{INDEX} is stale: {len(absent)} keys are not in the files that it names, "
            f"such as {absent[0]!r} in {weight_map[absent[0]]}. Fetch the checkpoint again."
        )

    # An export that was cut off while it replaced an older one is whole in its staging folder.
    staged = posixpath.dirname(names[0]) if names and names[0].startswith(STAGING_PREFIX) else ""

    def side_name(name: str) -> str | None:
        places = (posixpath.join(staged, name), name) if is_inside(name) else ()
        return next((place for place in places if folder.has(place)), None)

    def side_file(name: str) -> Any:
        return folder.path(place) if (place := side_name(name)) else None

    if config is None and (place := side_name("config.json")):
        config = folder.json(place)
    name = f"{folder.name}/{only}" if only else folder.name
    settings = format
    if format is None and not (config or {}).get("quantization_config") and side_name("quantize_config.json"):
        settings = {"quant_method": "gptq"} | folder.json("quantize_config.json")
    views = with_packed_entries(views, config, settings, name)
    return Checkpoint(views, name=name, meters=[meter], config=config, side_file=side_file)


def holds_records(folder: Folder, only: str | None) -> bool:
    """Whether the files are rank records, as their metadata says."""
    if only is None and (folder.has(INDEX) or folder.has(SINGLE)):
        return False
    return RECORDS_KEY in read_header(folder.file(only or weight_files(folder)[0][0]), Meter())[1]


def open_arrays(tree: Any, format: NamedFormat, config: Mapping[str, Any] | None) -> Checkpoint:
    """A checkpoint over a dict, or any tree, of arrays, views or `ShapeDtypeStruct`s. Nested keys are dotted."""
    if isinstance(tree, (bytes, numbers.Number, type(None))):
        raise CheckpointError(f"A source is a path, a Hub name or a dict of arrays, but got {tree!r}.")
    meter = Meter()
    views = {key: _view_of(key, value, meter) for key, value in _entries(tree)}
    name = "the given arrays"
    return Checkpoint(
        with_packed_entries(views, config, format, name), name=name, meters=[meter], config=config
    )


def _headers(
    folder: Folder, names: Sequence[str], meter: Meter
) -> list[tuple[dict[str, View], dict[str, str]]]:
    first = folder.file(names[0]) if names else None
    if isinstance(first, LocalFile):  # parsing holds the GIL, so threads would only slow it
        return [read_header(folder.file(name), meter) for name in names]
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        return list(pool.map(lambda name: read_header(folder.file(name), meter), names))


def _entries(tree: Any) -> list[tuple[str, Any]]:
    entries: list[tuple[str, Any]] = []
    for name, value in tree.items() if isinstance(tree, Mapping) else [("", tree)]:
        if isinstance(value, (View, np.ndarray)):
            entries.append((str(name), value))
        elif isinstance(value, dict):
            entries += [(f"{name}.{key}", inner) for key, inner in _entries(value)]
        else:
            from shardax.layouts.trees import flatten  # headers can be read without importing JAX

            leaves = flatten(value)[0]
            if not leaves:
                raise CheckpointError(f"{name!r} should be an array, but is a {type(value).__name__}.")
            entries += [(f"{name}.{leaf.path}".strip("."), leaf.value) for leaf in leaves]
    if len(dict(entries)) < len(entries):
        keys = [key for key, _ in entries]
        raise CheckpointError(f"Two arrays have the key {next(k for k in keys if keys.count(k) > 1)!r}.")
    return entries


def _view_of(key: str, value: Any, meter: Meter) -> View:
    if isinstance(value, View):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSUMm":
            raise CheckpointError(f"{key!r} should hold numbers, but its dtype is {value.dtype}.")
        return ArrayTensor(key, np.asarray(value), meter)
    import jax

    from shardax.quant.packed import PackedArray

    if isinstance(value, PackedArray):
        parts = {name: _view_of(f"{key}.{name}", part, meter) for name, part in value.parts().items()}
        return PackedView.of(parts, value)
    if not hasattr(value, "dtype"):
        value = np.asarray(value, jax.numpy.result_type(value))
    if not isinstance(value.dtype, np.dtype):
        value = jax.random.key_data(value)
    if isinstance(getattr(value, "buffer", value), jax.ShapeDtypeStruct):
        return Tensor(key, tuple(value.shape), value.dtype)
    return ArrayTensor(key, value, meter)
