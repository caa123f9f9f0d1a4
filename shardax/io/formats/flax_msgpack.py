"""Flax's MessagePack files, which old Orbax checkpoints hold too.

The msgpack package cannot pass over an array without reading it, so the tree is walked here.
"""

import ml_dtypes
import numpy as np

from shardax.aliases import Parsed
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
# Flax's extension types.
_ARRAY = 1
_SCALAR = 3
_TUPLE = 4

# MessagePack's first bytes. In the short forms, the low bits are the value or the size.
_SHORT_MAPS = range(0x80, 0x90)
_SHORT_LISTS = range(0x90, 0xA0)
_SHORT_TEXTS = range(0xA0, 0xC0)
_FIXED_EXTENSIONS = range(0xD4, 0xD9)
_NEGATIVE_INTEGERS = range(0xE0, 0x100)
_TEXT_8 = 0xD9
_LONG_LISTS = (0xDC, 0xDD)
_LONG_MAP_HEADS = {0xDE: 3, 0xDF: 5}  # the bytes before the first key
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# The kind of each long form, and the `struct` code of its size.
_SIZED = {
    0xC4: ("bytes", "B"),
    0xC5: ("bytes", "H"),
    0xC6: ("bytes", "I"),
    0xC7: ("extension", "B"),
    0xC8: ("extension", "H"),
    0xC9: ("extension", "I"),
    0xD9: ("text", "B"),
    0xDA: ("text", "H"),
    0xDB: ("text", "I"),
    0xDC: ("list", "H"),
    0xDD: ("list", "I"),
    0xDE: ("map", "H"),
    0xDF: ("map", "I"),
}


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the file starts as a map whose first key is a string, or under its usual suffix as any tree."""
    if only is None:
        return False
    if indexes.is_index(only):
        return ".msgpack." in only
    file = folder.file(only)
    start = file.peek(0, min(file.size, 9))
    is_safetensors = start[4:] == b"\0\0\0\0{"
    if not start or is_safetensors:
        return False
    code = start[0]
    is_map = code in _SHORT_MAPS[1:] or code in _LONG_MAP_HEADS
    is_list = code in _SHORT_LISTS or code in _LONG_LISTS
    if only.endswith(".msgpack"):
        return is_map or is_list
    first_key = _LONG_MAP_HEADS.get(code, 1)
    if not is_map or first_key >= len(start):
        return False
    return start[first_key] in _SHORT_TEXTS or start[first_key] == _TEXT_8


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


def is_placeholder(leaf: Parsed) -> bool:
    """Returns whether the leaf only names an array that is stored beside the file."""
    return isinstance(leaf, str) and leaf.startswith((PLACEHOLDER, *_OTHER_PLACEHOLDERS))


def leaves_of(file: File, meter: Meter) -> dict[Keys, Parsed]:
    """Returns every view, number and string, by its keys."""
    with damage_named(file.name, "a Flax msgpack file"):
        parser = _Parser(file, meter)
        leaves = dict(_flattened(parser.value(()), ()))
        if parser.stream.tell() != file.size:
            raise ValueError(f"its tree ends after {parser.stream.tell()} of its {file.size} bytes")
        if len({".".join(keys) for keys in leaves}) < len(leaves):
            raise ValueError("two of its paths are the same once joined by dots")
        return leaves


class _Parser:
    """Reads MessagePack values from a file, and passes over the bytes of arrays."""

    def __init__(self, file: File, meter: Meter) -> None:
        self.stream = HeaderStream(file)
        self._file = file
        self._meter = meter
        self._budget = MAX_JSON_BYTES  # for the paths of its values, which can be far longer than the file

    def value(self, keys: Keys) -> Parsed:
        """Returns the next value. A list is a dict from its indices, and bytes are the range that they take."""
        self._budget -= 64 + sum(map(len, keys))
        if len(keys) > MAX_NESTING or self._budget < 0:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep, or has over a million values")
        (code,) = self.stream.take(1)
        if code < _SHORT_MAPS.start:
            return code
        if code in _NEGATIVE_INTEGERS:
            return code - 256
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
        for kind, codes in (("map", _SHORT_MAPS), ("list", _SHORT_LISTS), ("text", _SHORT_TEXTS)):
            if code in codes:
                return kind, code - codes.start
        if code in _FIXED_EXTENSIONS:
            return "extension", 1 << (code - _FIXED_EXTENSIONS.start)
        if code not in _SIZED:
            raise ValueError(f"byte {self.stream.tell() - 1} starts no value")
        kind, layout = _SIZED[code]
        (size,) = self.stream.unpack(f">{layout}")
        return kind, size

    def _key(self, keys: Keys) -> str | int:
        key = self.value((*keys, ""))
        if not isinstance(key, (str, int)):
            raise ValueError(f"a key of {'.'.join(keys)!r} is no string and no integer")
        return key

    def _extension(self, keys: Keys, size: int) -> Parsed:
        kind = self.stream.take(1)[0]
        start = self.stream.tell()
        key = ".".join(keys)
        if kind not in (_ARRAY, _SCALAR, _TUPLE):
            self.stream.skip(size)
            return None
        found = self._enclosed(keys)
        if not isinstance(found, dict) or self.stream.tell() != start + size:
            raise ValueError(f"{key!r} is no list of the {size} bytes that it declares")
        if kind == _TUPLE:
            return found
        sizes, name, data = found.values()
        shape = shape_of(list(sizes.values()), f"the shape of {key!r}")
        dtype = _dtype(name, key)
        if not isinstance(data, range) or len(data) != size_of(shape, repr(key)) * dtype.itemsize:
            raise ValueError(f"{key!r} is {dtype}{list(shape)}, but has another number of bytes")
        return FileTensor(key, shape, dtype, self._file, data.start, self._meter)

    def _enclosed(self, keys: Keys) -> Parsed:
        """Returns the list in an extension. One extension straight inside another would escape the limit on nesting."""
        (code,) = self.stream.take(1)
        self.stream.seek(self.stream.tell() - 1)
        return self.value(keys) if code in _SHORT_LISTS or code in _LONG_LISTS else None


def _dtype(name: Parsed, key: str) -> np.dtype:
    kind = None
    if isinstance(name, str):
        kind = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    if not isinstance(kind, type) or not issubclass(kind, np.generic) or np.dtype(kind).kind in "OSUMm":
        raise ValueError(f"{key!r} has the dtype {str(name)[:40]!r}, which holds no numbers")
    return np.dtype(kind)


def _flattened(node: Parsed, keys: Keys) -> list[tuple[Keys, Parsed]]:
    """Returns the leaves under a parsed node, each with its keys."""
    if not isinstance(node, dict):
        return [] if node is None or isinstance(node, range) else [(keys, node)]
    if _CHUNKED in node:  # Flax cuts an array of over 1 GiB into flat pieces
        shape = shape_of(list(node["shape"].values()), "a shape")
        chunks = list(node["chunks"].values())
        are_flat = all((chunk.ndim, chunk.dtype) == (1, chunks[0].dtype) for chunk in chunks)
        if not are_flat or sum(chunk.size for chunk in chunks) != size_of(shape, "an array"):
            raise ValueError(f"the pieces of {'.'.join(keys)!r} do not make up {list(shape)}")
        return [(keys, concatenate(chunks, 0).reshape(shape))]
    if node.get("driver") == "zarr" and "kvstore" in node:  # T5X names its arrays by TensorStore specs
        return [(keys, f"{PLACEHOLDER}{node['kvstore']['path']}")]
    return [leaf for key, child in node.items() for leaf in _flattened(child, (*keys, key))]
