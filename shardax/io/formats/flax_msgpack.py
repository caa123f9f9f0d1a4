"""Flax's MessagePack files, which old Orbax checkpoints hold too.

The msgpack package cannot pass over an array without reading it, so the tree is walked here.
"""

from typing import Any

import ml_dtypes
import numpy as np

from shardax.errors import CheckpointError
from shardax.io.files.file import File, Meter
from shardax.io.files.folder import Folder
from shardax.io.formats import indexes
from shardax.io.formats.header_stream import HeaderStream, damage_named, shape_of, size_of
from shardax.io.views.checkpoint import Entries, Extras
from shardax.io.views.joined import concatenate
from shardax.io.views.tensors import FileTensor
from shardax.io.views.view import View
from shardax.limits import MAX_JSON_BYTES, MAX_NESTING

Keys = tuple[str, ...]

PLACEHOLDER = "PLACEHOLDER://"
"""How a string starts that stands for an array in a folder beside the file."""

_OTHER_PLACEHOLDERS = ("AGGREGATED://", "//GDAPlaceholder:")
_CHUNKED = "__msgpack_chunked_array__"
_ARRAY, _SCALAR, _TUPLE = 1, 3, 4  # extension types
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {
    first + index: (kind, layout)
    for kind, first, layouts in (
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    )
    for index, layout in enumerate(layouts)
}


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the file starts as a map whose first key is a string, or under its usual suffix as any tree."""
    if only is None or indexes.is_index(only):
        return only is not None and ".msgpack." in only
    file = folder.file(only)
    start = file.peek(0, min(file.size, 9))
    at = {0xDE: 3, 0xDF: 5}.get(start[0], 1 if 0x80 < start[0] < 0x90 else 9) if start else 0
    is_safetensors = start[4:] == b"\0\0\0\0{"
    has_name = at < len(start) and (0xA0 <= start[at] < 0xC0 or start[at] == 0xD9)
    is_tree = bool(start) and (0x80 < start[0] < 0xA0 or 0xDC <= start[0] <= 0xDF)
    return (has_name or (is_tree and only.endswith(".msgpack"))) and not is_safetensors


def read(folder: Folder, only: str | None) -> dict[str, View]:
    """Returns each array, under its dotted path."""

    def of_file(name: str) -> dict[str, View]:
        file = folder.file(name)
        leaves = {".".join(keys): leaf for keys, leaf in leaves_of(file, folder.meter).items()}
        if elsewhere := [key for key, leaf in leaves.items() if is_placeholder(leaf)]:
            raise CheckpointError(
                f"{file.name} only names {len(elsewhere)} of its arrays, such as {elsewhere[0]!r}. It is part "
                "of an old Orbax or Flax checkpoint: open the folder that holds it and those arrays."
            )
        views = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, View)}
        scalars = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, int | float | str)}
        return Entries(views, Extras(read_scalars=lambda: scalars))

    return indexes.tensors_in(folder, str(only), of_file)


def is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, str) and leaf.startswith((PLACEHOLDER, *_OTHER_PLACEHOLDERS))


def leaves_of(file: File, meter: Meter) -> dict[Keys, Any]:
    """Returns every view, number and string, by its keys."""
    with damage_named(file.name, "a Flax msgpack file"):
        walk = _Walk(file, meter)
        leaves = dict(_flattened(walk.value(()), ()))
        if walk.stream.tell() != file.size:
            raise ValueError(f"its tree ends after {walk.stream.tell()} of its {file.size} bytes")
        if len({".".join(keys) for keys in leaves}) < len(leaves):
            raise ValueError("two of its paths are the same once joined by dots")
        return leaves


class _Walk:
    def __init__(self, file: File, meter: Meter) -> None:
        self.stream = HeaderStream(file)
        self._file = file
        self._meter = meter
        self._budget = MAX_JSON_BYTES  # for the paths of its values, which can be far longer than the file

    def value(self, keys: Keys) -> Any:
        """Returns the next value. A list is a dict from its indices, and bytes are the range that they take."""
        self._budget -= 64 + sum(map(len, keys))
        if len(keys) > MAX_NESTING or self._budget < 0:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep, or has over a million values")
        (code,) = self.stream.take(1)
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 256
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return self.stream.unpack(f">{_NUMBERS[code]}")[0]
        kind, size = self._kind_and_size(code)
        if kind == "text":
            return self.stream.take(size).decode()
        if kind == "bytes":
            return range(self.stream.skip(size), self.stream.tell())
        if kind == "extension":
            return self._extension(keys, size)
        entries = {}
        for index in range(size):
            key = str(index if kind == "list" else self._key(keys))
            if key in entries:
                raise ValueError(f"the key {key!r} is repeated")
            entries[key] = self.value((*keys, key))
        return entries

    def _kind_and_size(self, code: int) -> tuple[str, int]:
        if code < 0xC0:
            return ("text", code & 31) if code >= 0xA0 else ("list" if code >= 0x90 else "map", code & 15)
        if 0xD4 <= code <= 0xD8:
            return "extension", 1 << (code - 0xD4)
        if code not in _SIZED:
            raise ValueError(f"byte {self.stream.tell() - 1} starts no value")
        return _SIZED[code][0], self.stream.unpack(f">{_SIZED[code][1]}")[0]

    def _key(self, keys: Keys) -> str | int:
        if not isinstance(key := self.value((*keys, "")), (str, int)):
            raise ValueError(f"a key of {'.'.join(keys)!r} is no string and no integer")
        return key

    def _extension(self, keys: Keys, size: int) -> Any:
        kind = self.stream.take(1)[0]
        start = self.stream.tell()
        key = ".".join(keys)
        if kind not in (_ARRAY, _SCALAR, _TUPLE):
            self.stream.skip(size)
            return None
        if not isinstance(found := self._enclosed(keys), dict) or self.stream.tell() != start + size:
            raise ValueError(f"{key!r} is no list of the {size} bytes that it declares")
        if kind == _TUPLE:
            return found
        sizes, name, data = found.values()
        shape = shape_of(list(sizes.values()), f"the shape of {key!r}")
        dtype = _dtype(name, key)
        if not isinstance(data, range) or len(data) != size_of(shape, repr(key)) * dtype.itemsize:
            raise ValueError(f"{key!r} is {dtype}{list(shape)}, but has another number of bytes")
        return FileTensor(key, shape, dtype, self._file, data.start, self._meter)

    def _enclosed(self, keys: Keys) -> Any:
        """Returns the list in an extension. One extension straight inside another would escape the limit on nesting."""
        (code,) = self.stream.take(1)
        self.stream.seek(self.stream.tell() - 1)
        return self.value(keys) if code >> 4 == 9 or code in (0xDC, 0xDD) else None


def _dtype(name: Any, key: str) -> np.dtype:
    kind = (getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)) if isinstance(name, str) else None
    if not isinstance(kind, type) or not issubclass(kind, np.generic) or np.dtype(kind).kind in "OSUMm":
        raise ValueError(f"{key!r} has the dtype {str(name)[:40]!r}, which holds no numbers")
    return np.dtype(kind)


def _flattened(node: Any, keys: Keys) -> list[tuple[Keys, Any]]:
    if not isinstance(node, dict):
        return [] if node is None or isinstance(node, range) else [(keys, node)]
    if _CHUNKED in node:  # Flax cuts an array of over 1 GiB into flat pieces
        shape = shape_of(list(node["shape"].values()), "a shape")
        chunks = list(node["chunks"].values())
        if any((chunk.ndim, chunk.dtype) != (1, chunks[0].dtype) for chunk in chunks) or sum(
            chunk.size for chunk in chunks
        ) != size_of(shape, "an array"):
            raise ValueError(f"the pieces of {'.'.join(keys)!r} do not make up {list(shape)}")
        return [(keys, concatenate(chunks, 0).reshape(shape))]
    if node.get("driver") == "zarr" and "kvstore" in node:  # T5X names its arrays by TensorStore specs
        return [(keys, f"{PLACEHOLDER}{node['kvstore']['path']}")]
    return [leaf for key, child in node.items() for leaf in _flattened(child, (*keys, key))]
