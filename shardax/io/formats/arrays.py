"""Arrays in memory as a checkpoint."""

import collections
import numbers
from collections.abc import Mapping

import numpy as np

from shardax.aliases import Parsed, Tree
from shardax.dtypes import checked_cast
from shardax.errors import CheckpointError
from shardax.io.files.file import Meter
from shardax.io.schemes.registry import with_packed_entries
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import Tensor, View
from shardax.quant.formats import Format

NamedFormat = Format | Mapping[str, Parsed] | None


def open_arrays(tree: Tree, format: NamedFormat, config: Mapping[str, Parsed] | None) -> Checkpoint:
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


def _entries(tree: Tree) -> list[tuple[str, Tree]]:
    """Returns the leaves under their dotted keys. Dicts of NumPy arrays and views are walked without JAX."""
    entries: list[tuple[str, Tree]] = []
    children = tree if isinstance(tree, Mapping) else {"": tree}
    for name, value in children.items():
        if isinstance(value, (View, np.ndarray)):
            entries.append((str(name), value))
        elif isinstance(value, dict):
            entries += [(f"{name}.{key}", inner) for key, inner in _entries(value)]
        else:
            from shardax.layouts.trees import flatten  # headers can be read without importing JAX

            leaves, _ = flatten(value)
            if not leaves:
                raise CheckpointError(f"{name!r} should be an array, but is a {type(value).__name__}.")
            entries += [(f"{name}.{leaf.path}".strip("."), leaf.value) for leaf in leaves]
    for key, count in collections.Counter(key for key, _ in entries).items():
        if count > 1:
            raise CheckpointError(f"Two arrays have the key {key!r}.")
    return entries


def _view_of(key: str, value: Tree, meter: Meter) -> View:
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
    if not hasattr(value, "dtype"):  # a Python number
        value = checked_cast(value, jax.numpy.result_type(value), repr(key))
    if not isinstance(value.dtype, np.dtype):  # a typed PRNG key
        value = jax.random.key_data(value)
    if isinstance(getattr(value, "buffer", value), jax.ShapeDtypeStruct):
        return Tensor(key, tuple(value.shape), value.dtype)
    return ArrayTensor(key, value, meter)
