"""Arrays in memory as a checkpoint."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax.dtypes import checked_cast
from shardax.errors import CheckpointError
from shardax.io.files.file import Meter
from shardax.io.schemes.registry import with_packed_entries
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import Tensor, View
from shardax.quant.formats import Format

NamedFormat = Format | Mapping[str, Any] | None


def open_arrays(tree: Any, format: NamedFormat, config: Mapping[str, Any] | None) -> Checkpoint:
    """Returns a checkpoint over a dict, or any tree, of arrays, views or `ShapeDtypeStruct`s.

    Nested keys are dotted.
    """
    if isinstance(tree, (bytes, numbers.Number, type(None))):
        raise CheckpointError(f"A source is a path, a Hub name or a dict of arrays, but got {tree!r}.")
    meter = Meter()
    views = {key: _view_of(key, value, meter) for key, value in _entries(tree)}
    name = "the given arrays"
    return Checkpoint(
        with_packed_entries(views, config, format, name), name=name, meters=[meter], config=config
    )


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
        value = checked_cast(value, jax.numpy.result_type(value), repr(key))
    if not isinstance(value.dtype, np.dtype):
        value = jax.random.key_data(value)
    if isinstance(getattr(value, "buffer", value), jax.ShapeDtypeStruct):
        return Tensor(key, tuple(value.shape), value.dtype)
    return ArrayTensor(key, value, meter)
