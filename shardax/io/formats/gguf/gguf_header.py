"""One GGUF file: its metadata, and the views of its tensors.

The gguf package maps a local file into memory and takes seconds over a vocabulary, so the header is parsed here.
"""

import reprlib
import struct
from typing import NamedTuple

import ml_dtypes
import numpy as np

from shardax.aliases import Parsed
from shardax.errors import CheckpointError, FormatError, raise_all
from shardax.geometry.box import Shape
from shardax.io.files.file import File, Meter
from shardax.io.formats.gguf.blocks import BLOCK_TYPES
from shardax.io.formats.header_stream import HeaderStream, damage_named, size_of
from shardax.io.views.tensors import FileTensor
from shardax.io.views.view import View
from shardax.limits import MAX_JSON_BYTES, MAX_NESTING

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_SMALLEST_SETTING = 13  # bytes
_SMALLEST_TENSOR_INFO = 24
_MAX_AXES = 4
_STRING = 8
_ARRAY = 9
_unpack_length = struct.Struct("<Q").unpack_from
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
DENSE_TYPES = {
    0: np.float32,
    1: np.float16,
    24: np.int8,
    25: np.int16,
    26: np.int32,
    27: np.int64,
    28: np.float64,
    30: ml_dtypes.bfloat16,
}
_NOT_READ = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    29: "IQ1_M",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
}


class _TensorInfo(NamedTuple):
    """A tensor as the header lists it. `offset` counts from the end of the header, and `kind` numbers its type."""

    offset: int
    key: str
    shape: Shape
    kind: int


def read_file(file: File, meter: Meter) -> tuple[dict[str, Parsed], dict[str, View]]:
    """Returns the metadata, with NumPy arrays for lists of numbers, and the tensors with their outermost axis first."""
    with damage_named(file.name, "a GGUF file"):
        stream = HeaderStream(file)
        magic, version, tensors, entries = stream.unpack("<4sIQQ")
        if magic != MAGIC:
            raise ValueError("it does not start as one")
        if version not in _VERSIONS:
            found = "for big-endian machines" if version >> 24 in _VERSIONS else f"of version {version}"
            raise CheckpointError(
                f"{file.name} is a GGUF file {found}. shardax reads little-endian ones of {_VERSIONS}."
            )
        metadata: dict[str, Parsed] = {}
        for _ in range(_checked_count(stream, entries, _SMALLEST_SETTING)):
            key = _string(stream)
            if key in metadata:
                raise ValueError(f"the setting {key!r} is repeated")
            (kind,) = stream.unpack("<I")
            metadata[key] = _value(stream, kind, 0)
        listed = [_tensor_info(stream) for _ in range(_checked_count(stream, tensors, _SMALLEST_TENSOR_INFO))]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {reprlib.repr(alignment)}")
        _check_types(file, listed)
        data_start = -(-stream.tell() // alignment) * alignment
        views = _views(file, listed, data_start, meter)
        _check_byte_ranges(views, file.size)
        return metadata, views


def _checked_count(stream: HeaderStream, count: int, least_bytes: int) -> int:
    """Returns `count`, unless that many items of at least `least_bytes` cannot follow in the header."""
    if stream.tell() + count * least_bytes > min(stream.size, MAX_JSON_BYTES):
        raise ValueError(
            f"it declares {count} items at byte {stream.tell()}, which its {stream.size} bytes or the limit of "
            f"{MAX_JSON_BYTES} for a header cannot hold"
        )
    return count


def _string(stream: HeaderStream) -> str:
    length = int.from_bytes(stream.take(8), "little")
    return stream.take(_checked_count(stream, length, 1)).decode(errors="replace")


def _strings(stream: HeaderStream, count: int) -> list[str]:
    """Reads `count` strings. A vocabulary has hundreds of thousands, so most are cut from larger reads."""
    found: list[str] = []
    while len(found) < count:
        found.append(_string(stream))
        start = stream.tell()
        block = stream.read(min(1 << 16, 8 * (count - len(found))))
        at = 0
        while at + 8 <= len(block):
            end = at + 8 + _unpack_length(block, at)[0]
            if end > len(block):
                break
            found.append(block[at + 8 : end].decode("utf-8", "replace"))
            at = end
        stream.seek(start + at)
    return found


def _value(stream: HeaderStream, kind: int, depth: int) -> Parsed:
    if kind == _STRING:
        return _string(stream)
    if kind in _SCALARS:
        return stream.unpack(f"<{_SCALARS[kind]}")[0]
    if kind != _ARRAY or depth > MAX_NESTING:
        raise ValueError(f"a setting is of the unknown type {kind}, or nested more than {MAX_NESTING} deep")
    kind, count = stream.unpack("<IQ")
    if kind == _STRING:
        return _strings(stream, _checked_count(stream, count, 8))
    if kind not in _SCALARS:
        return [_value(stream, kind, depth + 1) for _ in range(_checked_count(stream, count, 8))]
    dtype = np.dtype(_SCALARS[kind])
    nbytes = _checked_count(stream, count, dtype.itemsize) * dtype.itemsize
    return np.frombuffer(stream.take(nbytes), dtype)


def _tensor_info(stream: HeaderStream) -> _TensorInfo:
    """Reads the next entry in the list of tensors."""
    key = _string(stream)
    (axes,) = stream.unpack("<I")
    if axes > _MAX_AXES:
        raise ValueError(f"{key!r} has {axes} axes")
    *sizes, kind, offset = stream.unpack(f"<{axes}QIQ")
    return _TensorInfo(offset, key, tuple(sizes[::-1]), kind)


def _check_types(file: File, listed: list[_TensorInfo]) -> None:
    """Raises one error for each type that is not read."""
    known = DENSE_TYPES.keys() | BLOCK_TYPES.keys()
    unknown = {info.kind: info.key for info in listed if info.kind not in known}
    block_names = ", ".join(block_type.name for block_type in BLOCK_TYPES.values())
    problems = [
        FormatError(
            f"{key!r} in {file.name} is of the GGUF type {_NOT_READ.get(kind, kind)}, which shardax does not "
            f"read. Take a file that has only floats and {block_names}."
        )
        for kind, key in unknown.items()
    ]
    raise_all(problems)


def _check_byte_ranges(views: dict[str, View], file_size: int) -> None:
    """Raises if tensors overlap, or one ends after the file."""
    byte_ranges = sorted((view.tensors[0].byte_range or (0, 0), key) for key, view in views.items())
    reached = 0
    previous = None
    for (start, end), key in byte_ranges:
        if start < reached:
            raise ValueError(f"{key!r} overlaps {previous!r}")
        if end > file_size:
            raise ValueError(f"{key!r} ends at byte {end} of {file_size}")
        reached = end
        previous = key


def _views(file: File, listed: list[_TensorInfo], start: int, meter: Meter) -> dict[str, View]:
    views: dict[str, View] = {}
    for offset, key, shape, kind in listed:
        size = size_of(shape, repr(key))
        if key in views:
            raise ValueError(f"it holds {key!r} twice")
        if kind in DENSE_TYPES:
            views[key] = FileTensor(key, shape, DENSE_TYPES[kind], file, start + offset, meter)
            continue
        blocks = BLOCK_TYPES[kind]
        if not shape or not size or shape[-1] % blocks.values:
            raise ValueError(f"{key!r} is {list(shape)}, whose rows are no whole blocks of {blocks.name}")
        leading = shape[:-1] or (1,)  # a packed weight is a matrix
        rows = (*leading, shape[-1] // blocks.values * blocks.nbytes)
        views[key] = blocks.view(FileTensor(key, rows, np.uint8, file, start + offset, meter))
    return views
