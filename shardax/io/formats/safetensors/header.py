"""Reading and writing safetensors headers.

The safetensors package gives no byte offsets and needs a local file, so the header is parsed here.
"""

import collections
import json
import math
import re
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from shardax.aliases import Parsed
from shardax.errors import CheckpointError, ExportError
from shardax.geometry.box import MAX_ELEMENTS, Box, Shape
from shardax.io.files.file import File, Meter
from shardax.io.files.json_text import parse_json
from shardax.io.views.recode import recoded
from shardax.io.views.tensors import FileTensor
from shardax.io.views.view import Tensor, View
from shardax.limits import MAX_JSON_BYTES

SHARD_BYTES = 5_000_000_000
"""The size at which an export starts a new file."""

SCALARS_KEY = "shardax.scalars"
"""The metadata entry with the JSON of an export's numbers and strings."""

_FIRST_BYTES = 32 << 10  # most headers fit, which spares a second request
_DTYPES = {
    code: np.dtype(dtype)
    for code, dtype in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "I8": np.int8,
        "U16": np.uint16,
        "I16": np.int16,
        "U32": np.uint32,
        "I32": np.int32,
        "U64": np.uint64,
        "I64": np.int64,
        "F4": ml_dtypes.float4_e2m1fn,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "F32": np.float32,
        "F64": np.float64,
        "C64": np.complex64,
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_OTHER_KINDS = {
    rb"PK\x03\x04|GGUF": "a zip or GGUF file under another format's name",
    rb"\x80[\x02-\x05]": "a bare pickle",
    rb"\x93NUMPY": "a single NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"lmgg|fmgg|tjgg": "in a format of llama.cpp from before GGUF",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\s*<(!DOCTYPE|!doctype|html)": "a web page",
    rb'\{[\s"]': "a JSON file",
}
_BYTE = _DTYPES["U8"]
_FLOAT4 = _DTYPES["F4"]


def read_header(file: File, meter: Meter) -> tuple[dict[str, View], dict[str, str]]:
    """Returns the tensors of a safetensors file and its metadata. The offsets must tile the rest of the file."""
    text = _header_text(file)
    data_start = 8 + len(text)
    header = parse_json(text, f"The header of {file.name}", object_pairs_hook=_without_repeats)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise _damaged(file, f"its __metadata__ is a {type(metadata).__name__}, not an object")

    views: dict[str, View] = {}
    spans = []
    for key, entry in header.items():
        dtype, shape, first, end = _checked_entry(file, key, entry)
        spans.append((first, end, key))
        if dtype is _FLOAT4:
            stored = FileTensor(key, (end - first,), _BYTE, file, data_start + first, meter)
            views[key] = _float4(stored, shape)
        else:
            views[key] = FileTensor(key, shape, dtype, file, data_start + first, meter)
    _check_spans(file, spans, data_start)
    return views, metadata


def _damaged(file: File, cause: str) -> CheckpointError:
    kind = "safetensors" if file.name.endswith(".safetensors") else "checkpoint"
    return CheckpointError(f"{file.name} is not a whole {kind} file: {cause}. Fetch or write it again.")


def _header_text(file: File) -> bytes:
    """Returns the JSON after the eight bytes of its length. Raises with what the file is instead, if that shows."""
    if file.size == 0:
        raise _damaged(file, "it is empty")
    if file.size < 8:
        raise _damaged(file, f"it has only {file.size} bytes")
    start = file.peek(0, min(file.size, _FIRST_BYTES if file.remote else 32))
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if not any(start[:32]):
        raise _damaged(file, "it starts with zeros, as a download that did not finish does")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES:
        other = _other_kind(file.name, start)
        if other is None:
            raise _damaged(file, f"it declares a header of {length} bytes, and the limit is {MAX_JSON_BYTES}")
        raise CheckpointError(
            f"{file.name} is {other}. shardax reads safetensors, `torch.save`, GGUF, npz and Flax msgpack files, "
            "and folders of those, of Orbax, of PyTorch's distributed checkpoints and of DeepSpeed."
        )
    if 8 + length > file.size:
        raise _damaged(file, f"its header of {length} bytes is cut off after {file.size - 8}")
    return start[8 : 8 + length] if 8 + length <= len(start) else file.peek(8, length)


def _checked_entry(file: File, key: str, entry: Parsed) -> tuple[np.dtype, Shape, int, int]:
    """Returns a tensor's dtype, its shape, and where its bytes start and end after the header."""
    try:
        code = entry["dtype"]
        shape = tuple(entry["shape"])
        first, end = entry["data_offsets"]
        dtype = _DTYPES.get(code)
    except (TypeError, KeyError, ValueError):
        raise _damaged(file, f"the entry of {key!r} lacks a dtype, a shape or two offsets") from None
    if dtype is None:
        raise CheckpointError(f"{key!r} in {file.name} has the dtype {code!r}. Known are {list(_DTYPES)}.")
    for number in (*shape, first, end):
        if type(number) is not int or not 0 <= number <= MAX_ELEMENTS:
            raise _damaged(file, f"{key!r} has the shape {list(shape)} and the offsets {[first, end]}")
    bits_each = 4 if dtype is _FLOAT4 else 8 * dtype.itemsize
    if math.prod(shape) * bits_each != 8 * (end - first):
        raise _damaged(file, f"{key!r} is {code}{list(shape)}, but its offsets span {end - first} bytes")
    return dtype, shape, first, end


def _check_spans(file: File, spans: list[tuple[int, int, str]], data_start: int) -> None:
    """Raises unless the tensors, each as its start, its end and its key, fill the rest of the file exactly."""
    reached = 0
    previous = None
    for first, end, key in sorted(spans):
        if first < reached:
            raise _damaged(file, f"{key!r} overlaps {previous!r}")
        if first > reached:
            raise _damaged(file, f"a gap comes before {key!r}")
        reached = end
        previous = key
    if data_start + reached != file.size:
        raise _damaged(file, f"its header describes {data_start + reached} bytes, but it has {file.size}")


def _other_kind(name: str, start: bytes) -> str | None:
    """Returns what a file is that does not start as safetensors do, or None if it is more likely a damaged one."""
    for signature, kind in _OTHER_KINDS.items():
        if re.match(signature, start):
            return kind
    return None if name.endswith(".safetensors") else "in no known format"


class _Float4Bytes(Tensor):
    """The bytes of a four-bit float tensor that is to be written under its `logical` shape."""

    __slots__ = ("logical",)
    logical: Shape


def blank(key: str, shape: Shape, dtype: np.dtype) -> View:
    """Returns the view of a tensor that is yet to be written."""
    if dtype not in _CODES or (dtype == _FLOAT4 and math.prod(shape) % 2):
        raise ExportError(f"{key!r} is {dtype}{list(shape)}, which safetensors cannot store. Cast it first.")
    if dtype != _FLOAT4:
        return Tensor(key, shape, dtype)
    tensor = _Float4Bytes(key, (math.prod(shape) // 2,), _BYTE)
    tensor.logical = shape
    return _float4(tensor, shape)


def make_header(tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[Tensor, int]]:
    """Returns a file's first bytes, and each tensor's offset in it."""
    header: dict[str, Parsed] = {"__metadata__": dict(metadata)}
    offsets = {}
    reached = 0
    for tensor in sorted(tensors, key=_alignment_order):
        if isinstance(tensor, _Float4Bytes):
            code = "F4"
            shape = tensor.logical
        else:
            code = _CODES[tensor.dtype]
            shape = tensor.shape
        header[tensor.key] = {
            "dtype": code,
            "shape": shape,
            "data_offsets": (reached, reached + tensor.nbytes),
        }
        offsets[tensor] = reached
        reached += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # so that the data starts at a multiple of 64
    start = 8 + len(text)
    return len(text).to_bytes(8, "little") + text, {tensor: start + at for tensor, at in offsets.items()}


def _alignment_order(tensor: Tensor) -> tuple[bool, int]:
    """Sorts tensors of whole 8-byte words first, and the others by falling item size, so that all are aligned."""
    if tensor.nbytes % 8 == 0:
        return False, 0
    return True, -tensor.dtype.itemsize


def _float4(tensor: Tensor, shape: Shape) -> View:
    """Returns the four-bit floats in a tensor of bytes. Each byte has two, the first in its low half."""

    def decode(raw: np.ndarray, _: Box) -> np.ndarray:
        return np.stack([raw & 15, raw >> 4], axis=-1).reshape(-1).view(_FLOAT4)

    def encode(values: np.ndarray, _: Box) -> np.ndarray:
        codes = values.view(np.uint8)
        return (codes[::2] & 15) | (codes[1::2] << 4)

    return recoded(tensor, (1,), (2,), _FLOAT4, decode, encode).reshape(shape)


def _without_repeats(pairs: list[tuple[str, Parsed]]) -> dict[str, Parsed]:
    found = dict(pairs)
    if len(found) < len(pairs):
        (key, _), *_ = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return found
