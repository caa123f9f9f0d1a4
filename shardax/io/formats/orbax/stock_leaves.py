"""The leaves of a checkpoint that stock Orbax wrote, which knows no layouts, no ties and no trainability."""

import collections
from collections.abc import Mapping

from shardax.io.formats.leaf_info import NUMBER, VALUE, LeafInfo
from shardax.io.formats.orbax.stored_arrays import Array, DerivedArray
from shardax.io.views.joined import concatenate
from shardax.io.views.view import View
from shardax.layouts.buffer_names import Flattening, flattening_in
from shardax.layouts.targets import WHOLE

Keys = tuple[str, ...]


def with_logical_arrays(
    kinds: Mapping[Keys, str], arrays: Mapping[str, Array]
) -> tuple[dict[Keys, str], dict[str, Array]]:
    """Returns Orbax's type of each leaf, and the arrays, with its logical array in the place of each padded buffer."""
    new_kinds = {}
    new_arrays = dict(arrays)
    for keys, kind in kinds.items():
        if (flattening := flattening_in(str(keys[-1]))) is not None and kind != "string":
            buffer = new_arrays.pop(".".join(keys))
            keys = keys[:-1] or (VALUE,)
            key = buffer.key.rpartition(".")[0]
            new_arrays[".".join(keys)] = DerivedArray(key, _logical(buffer, flattening), buffer.subject)
        new_kinds[keys] = kind
    return new_kinds, new_arrays


def described(
    kinds: Mapping[Keys, str], arrays: Mapping[str, Array]
) -> list[tuple[LeafInfo, dict[str, str]]]:
    """Returns each leaf's description, with the name of its array."""
    below = collections.Counter(keys[:depth] for keys in kinds for depth in range(len(keys)))
    leaves = []
    for keys, kind in kinds.items():
        if kind != "string":
            name = ".".join(keys)
            boxed = keys[-1] == VALUE and below[keys[:-1]] == 1
            dtype = NUMBER if kind == "scalar" else arrays[name].dtype.name
            description = LeafInfo(".".join(keys[:-1]) if boxed else name, arrays[name].shape, dtype)
            leaves.append((description, {WHOLE: name}))
    return leaves


def _logical(buffer: View, flattening: Flattening) -> View:
    shape, tiles, lengths = flattening
    kept = buffer.shape[: buffer.ndim - 1 - sum(map(bool, tiles))]
    counts = [count or 1 for count in tiles]
    padded = max(lengths)
    rows = buffer.reshape(*kept, *counts, len(lengths) * padded)
    intervals = [
        rows[..., rank * padded : rank * padded + length] for rank, length in enumerate(lengths) if length
    ]
    tile = [size // count for size, count in zip(shape, counts, strict=True)]
    tiled = concatenate(intervals or [rows], -1).reshape(*kept, *counts, *tile)
    pairs = (
        axis for index in range(len(shape)) for axis in (len(kept) + index, len(kept) + len(shape) + index)
    )
    order = (*range(len(kept)), *pairs)
    return (tiled.transpose(order) if order else tiled).reshape((*kept, *shape))
