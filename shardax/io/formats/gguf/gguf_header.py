"""One GGUF file: its metadata, and the views of its tensors.

The gguf package maps a local file into memory and takes seconds over a vocabulary, so the header is parsed here.
"""

import reprlib
import struct
from typing import Any

import ml_dtypes
import numpy as np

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
_MOST_AXES = 4
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q").unpack_from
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


def read_file(file: File, meter: Meter) -> tuple[dict[str, Any], dict[str, View]]:
    """The metadata, with NumPy arrays for its lists of numbers, and the tensors with their axes outermost first."""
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
        metadata: dict[str, Any] = {}
        for _ in range(_count(stream, entries, 13)):
            if (key := _string(stream)) in metadata:
                raise ValueError(f"the setting {key!r} is repeated")
            metadata[key] = _value(stream, stream.unpack("<I")[0], 0)
        listed = [_listed_tensor(stream) for _ in range(_count(stream, tensors, 24))]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {reprlib.repr(alignment)}")
        _check_types(file, listed)
        return metadata, _views(file, listed, -(-stream.tell() // alignment) * alignment, meter)


def _count(stream: HeaderStream, count: int, least_bytes: int) -> int:
    if stream.tell() + count * least_bytes > min(stream.size, MAX_JSON_BYTES):
        raise ValueError(
            f"it declares {count} items at byte {stream.tell()}, which its {stream.size} bytes or the limit of "
            f"{MAX_JSON_BYTES} for a header cannot hold"
        )
    return count


def _string(stream: HeaderStream) -> str:
    return stream.take(_count(stream, int.from_bytes(stream.take(8), "little"), 1)).decode(errors="replace")


def _strings(stream: HeaderStream, count: int) -> list[str]:
    """A vocabulary has hundreds of thousands, so most are cut from blocks."""
    found: list[str] = []
    while len(found) < count:
        found.append(_string(stream))
        start = stream.tell()
        block = stream.read(min(1 << 16, 8 * (count - len(found))))
        at = 0
        while at + 8 <= len(block) and (end := at + 8 + _LENGTH(block, at)[0]) <= len(block):
            found.append(block[at + 8 : end].decode("utf-8", "replace"))
            at = end
        stream.seek(start + at)
    return found


def _value(stream: HeaderStream, kind: int, depth: int) -> Any:
    if kind == _STRING:
        return _string(stream)
    if kind in _SCALARS:
        return stream.unpack(f"<{_SCALARS[kind]}")[0]
    if kind != _ARRAY or depth > MAX_NESTING:
        raise ValueError(f"a setting is of the unknown type {kind}, or nested more than {MAX_NESTING} deep")
    kind, count = stream.unpack("<IQ")
    if kind == _STRING:
        return _strings(stream, _count(stream, count, 8))
    if kind not in _SCALARS:
        return [_value(stream, kind, depth + 1) for _ in range(_count(stream, count, 8))]
    dtype = np.dtype(_SCALARS[kind])
    return np.frombuffer(stream.take(_count(stream, count, dtype.itemsize) * dtype.itemsize), dtype)


def _listed_tensor(stream: HeaderStream) -> tuple[int, str, Shape, int]:
    """Returns its offset, key, shape and type."""
    key = _string(stream)
    (axes,) = stream.unpack("<I")
    if axes > _MOST_AXES:
        raise ValueError(f"{key!r} has {axes} axes")
    *sizes, kind, offset = stream.unpack(f"<{axes}QIQ")
    return offset, key, tuple(sizes[::-1]), kind


def _check_types(file: File, listed: list[tuple[int, str, Shape, int]]) -> None:
    unknown = {kind: key for _, key, _, kind in listed if kind not in DENSE_TYPES and kind not in BLOCK_TYPES}
    raise_all(
        [
            FormatError(
                f"{key!r} in {file.name} is of the GGUF type {_NOT_READ.get(kind, kind)}, which shardax does not "
                f"read. Take a file that has only floats and {', '.join(t.name for t in BLOCK_TYPES.values())}."
            )
            for kind, key in unknown.items()
        ]
    )


def _views(
    file: File, listed: list[tuple[int, str, Shape, int]], start: int, meter: Meter
) -> dict[str, View]:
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
    reached = 0
    previous = None
    for (first, end), key in sorted(
        (view.tensors[0].byte_range or (0, 0), key) for key, view in views.items()
    ):
        if first < reached or end > file.size:
            raise ValueError(
                f"{key!r} overlaps {previous!r}"
                if first < reached
                else f"{key!r} ends at byte {end} of {file.size}"
            )
        reached = end
        previous = key
    return views
