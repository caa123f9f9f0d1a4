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
        flattening = flattening_in(str(keys[-1]))
        if flattening is not None and kind != "string":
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
    leaves_under = collections.Counter(keys[:depth] for keys in kinds for depth in range(len(keys)))
    leaves = []
    for keys, kind in kinds.items():
        if kind != "string":
            name = ".".join(keys)
            boxed = keys[-1] == VALUE and leaves_under[keys[:-1]] == 1  # as an NNX Variable holds its array
            dtype = NUMBER if kind == "scalar" else arrays[name].dtype.name
            description = LeafInfo(".".join(keys[:-1]) if boxed else name, arrays[name].shape, dtype)
            leaves.append((description, {WHOLE: name}))
    return leaves


def _logical(buffer: View, flattening: Flattening) -> View:
    """Returns the logical array in a flat layout's buffer `[*kept, *tile counts, ranks * padded length]`."""
    shape, tiles, lengths = flattening
    tiled_axes = sum(1 for count in tiles if count)
    kept = buffer.shape[: buffer.ndim - 1 - tiled_axes]
    counts = [count or 1 for count in tiles]
    padded = max(lengths)
    rows = buffer.reshape(*kept, *counts, len(lengths) * padded)
    intervals = [
        rows[..., rank * padded : rank * padded + length] for rank, length in enumerate(lengths) if length
    ]
    tile = [size // count for size, count in zip(shape, counts, strict=True)]
    tiled = concatenate(intervals or [rows], -1).reshape(*kept, *counts, *tile)
    # Each axis that counts tiles goes before its axis within the tile, so that the two merge.
    order = list(range(len(kept)))
    for axis in range(len(kept), len(kept) + len(shape)):
        order += [axis, axis + len(shape)]
    if order:
        tiled = tiled.transpose(order)
    return tiled.reshape((*kept, *shape))
