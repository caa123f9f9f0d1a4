"""Finding the tensors among the objects of a pickle, and what each says about its storage."""

import itertools
import reprlib
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from shardax.aliases import Parsed
from shardax.geometry.box import Shape, row_major_strides
from shardax.io.formats.header_stream import count_of, shape_of, size_of
from shardax.io.formats.pytorch.inert_pickle import PERSISTENT, Inert, as_key
from shardax.io.views.checkpoint import Scalar
from shardax.limits import MAX_JSON_BYTES, MAX_NESTING

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
}
_NEWER_DTYPES = (
    "uint16",
    "uint32",
    "uint64",
    "float8_e8m0fnu",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
)
_DTYPES = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*_STORAGE_DTYPES.values(), *_NEWER_DTYPES)
}
_REBUILD = "torch._utils._rebuild_"
_WITH_ATTRIBUTES = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")  # which a state dict leaves out of its keys
_PLAIN = (bool, int, float, str)
_MAX_DEPTH = 4 * MAX_NESTING  # each level of a pickled module is three objects
_MAX_REPEATED = 2**31  # the elements that strides of zero may make of fewer


class Storage(NamedTuple):
    """The bytes that a file holds under `key`."""

    key: str
    dtype: np.dtype
    nbytes: int


class SavedTensor(NamedTuple):
    """Element `i` is element `offset + i·strides` of the storage."""

    storage: Storage
    dtype: np.dtype
    offset: int
    shape: Shape
    strides: Shape

    @property
    def span(self) -> int:
        """The elements of the storage from its first to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    @property
    def is_row_major(self) -> bool:
        axes = zip(self.shape, self.strides, row_major_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == usual for size, stride, usual in axes)


def dtype_of(node: Parsed) -> np.dtype | None:
    """Returns the dtype that a pickled `torch.dtype` stands for, if NumPy has one."""
    return _DTYPES.get(node.name.removeprefix("torch."))


def storage_of(node: Parsed) -> tuple[Storage, int]:
    """Returns the storage behind a persistent id, and the element at which an old file's view of it starts."""
    if type(node) is not Inert or node.name != PERSISTENT or not node.arguments:
        raise ValueError(f"a tensor's storage is {reprlib.repr(node)}")
    _, kind, key, _, count, *view = node.arguments[0]
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGE_DTYPES or type(key) is not str:
        raise ValueError(f"a storage is a {kind!r} under the key {reprlib.repr(key)}")
    dtype = _DTYPES[_STORAGE_DTYPES[name]]
    storage = Storage(key, dtype, count_of(count, "the size of a storage") * dtype.itemsize)
    if view and view[0]:
        return storage, count_of(view[0][1], "the offset of a storage")
    return storage, 0


def tensor_of(node: Parsed) -> SavedTensor | str | None:
    """Returns the tensor that a node is, or what kind of tensor it is instead, or None if it is no tensor."""
    if type(node) is not Inert or node.arguments is None:
        return None
    name, arguments = _unwrapped(node.name, node.arguments)
    if name.endswith(".ShardedTensor") or name == f"{_REBUILD}wrapper_subclass":
        return "one rank's part of a DTensor, or another tensor subclass"
    if name.startswith("numpy.") and name.endswith(("._reconstruct", "._frombuffer")):
        return "a pickled NumPy array"
    if not name.startswith(_REBUILD):
        return None
    kind = name.removeprefix(_REBUILD)
    if kind not in ("tensor", "tensor_v2", "tensor_v3"):
        return f"a {kind[:40].replace('_', ' ')}"
    return _dense_tensor(arguments, has_own_dtype=kind == "tensor_v3")


def _unwrapped(name: str, arguments: Parsed) -> tuple[str, Parsed]:
    """Returns the call inside those that make a tensor a parameter, move it to a device or add attributes."""
    for _ in range(4):
        if name in _WITH_ATTRIBUTES:
            name = arguments[0].name
            arguments = arguments[2]
        elif name.startswith((f"{_REBUILD}parameter", f"{_REBUILD}device_tensor_from_cpu")):
            name = arguments[0].name
            arguments = arguments[0].arguments
    return name, arguments


def _dense_tensor(arguments: Parsed, has_own_dtype: bool) -> SavedTensor | str:
    """Returns the tensor of a `_rebuild_tensor` call, or why it cannot be read.

    The arguments are `(storage, offset, shape, strides, requires_grad, hooks)`, then perhaps a dtype and flags.
    """
    storage, first = storage_of(arguments[0])
    offset = count_of(arguments[1], "a tensor's offset")
    dtype = dtype_of(arguments[6]) if has_own_dtype else storage.dtype
    if dtype is None:
        return f"of the dtype {arguments[6]!r}"
    if any(any(bits.values()) for bits in arguments[6:] if type(bits) is dict):
        return "a negated or conjugated view"
    shape = shape_of(arguments[2], "a tensor's shape")
    strides = shape_of(arguments[3], "a tensor's strides")
    tensor = SavedTensor(storage, dtype, first + offset, shape, strides)
    size = size_of(shape, "a tensor")
    span = tensor.span
    if span and (tensor.offset + span) * dtype.itemsize > storage.nbytes:
        raise ValueError(f"a tensor of the shape {list(shape)} reaches beyond its storage {storage.key!r}")
    if size > max(span, _MAX_REPEATED):
        raise ValueError(f"a tensor repeats {span} values as {list(shape)}, and the limit is {_MAX_REPEATED}")
    return tensor


def dense_tensor_of(node: Parsed) -> SavedTensor:
    """Returns the tensor that a node must be."""
    tensor = tensor_of(node)
    if not isinstance(tensor, SavedTensor):
        raise ValueError("it has something else where a dense tensor belongs")
    return tensor


def size_in(node: Parsed, subject: str) -> Shape:
    """Returns the sizes in a pickled `torch.Size` or tuple."""
    return shape_of(node if type(node) in (tuple, list) else node.arguments[0], subject)


def entries_of(node: Parsed) -> dict[Parsed, Parsed]:
    """Returns what a dict, a list or an object holds: by key, by index or by attribute."""
    if type(node) is dict:
        return node
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if type(node) is not Inert:
        return {}
    arguments = node.arguments or ()
    entries = node.entries or {}
    if node.name == "collections.OrderedDict":  # Python 2 passes the pairs as an argument
        return {as_key(key): value for pairs in arguments for key, value in pairs} | entries
    return dict(enumerate(arguments)) | _attributes(node.state) | entries


def _attributes(state: Parsed) -> dict[Parsed, Parsed]:
    """Returns the attributes in a pickled object's state."""
    if state is None:
        return {}
    if type(state) is dict:
        return state
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        attributes, slots = state
        return attributes | slots if type(attributes) is dict else slots
    return {"state": state}


def tensors_in(root: Parsed, nbytes: int) -> dict[str, SavedTensor | str]:
    """Returns each tensor under the object in a pickle of `nbytes`, by its dotted path."""
    tensors: dict[str, SavedTensor | str] = {}
    for dotted, tensor in _TensorSearch(nbytes).below(root, 0):
        path = dotted.removeprefix(".")
        if tensors.setdefault(path, tensor) != tensor:
            raise ValueError(f"two tensors have the path {path!r}")
    return tensors


class _TensorSearch:
    """Lists the paths to tensors, visiting each object once."""

    def __init__(self, nbytes: int) -> None:
        self._found: dict[int, list[tuple[str, SavedTensor | str]]] = {}
        # Objects that each hold the one before twice have more paths than any memory.
        self._budget = min(10 * MAX_JSON_BYTES, 256 * nbytes + (1 << 20))

    def below(self, node: Parsed, depth: int) -> Iterable[tuple[str, SavedTensor | str]]:
        """Returns the tensors in `node`, each with its path from there, in which a dot precedes each key."""
        if type(node) not in (dict, list, tuple, Inert):
            return ()
        if id(node) not in self._found:
            if depth > _MAX_DEPTH:
                raise ValueError(f"its objects are nested more than {_MAX_DEPTH} deep")
            self._found[id(node)] = []  # what it gives where it is among its own contents
            tensor = tensor_of(node)
            self._found[id(node)] = self._in_entries(node, depth) if tensor is None else [("", tensor)]
        return self._found[id(node)]

    def _in_entries(self, node: Parsed, depth: int) -> list[tuple[str, SavedTensor | str]]:
        paths = []
        entries = entries_of(node)
        self._spend(16 * len(entries))
        numbers = itertools.count()
        for key, child in entries.items():
            # An object has no name, and a whole optimizer keeps its state under the parameters themselves.
            is_object = type(key) is Inert and key.arguments is not None
            name = f"#{next(numbers)}" if is_object else key
            for path, tensor in self.below(child, depth + 1):
                is_module_field = type(node) is Inert and key in _MODULE_FIELDS
                if not is_module_field:
                    path = f".{_key_text(name)}{path}"
                paths.append((path, tensor))
                self._spend(16 + len(path))
        return paths

    def _spend(self, nbytes: int) -> None:
        self._budget -= nbytes
        if self._budget < 0:
            raise ValueError("its objects refer to each other so often that their paths cannot be listed")


def scalars_in(root: Parsed) -> dict[str, Scalar]:
    """Returns the numbers and strings in the dicts, lists and namespaces under `root`, by their dotted paths."""
    scalars: dict[str, Scalar] = {}
    seen = set()
    budget = MAX_JSON_BYTES // 2  # they go into a header
    waiting = [("", root)]
    while waiting:
        path, node = waiting.pop()
        value = _scalar_of(node)
        if value is not None:
            scalars[path[1:]] = value
            budget -= len(repr(value))
        elif _is_container(node) and id(node) not in seen:
            seen.add(id(node))
            for key, child in reversed(entries_of(node).items()):
                waiting.append((f"{path}.{_key_text(key)}", child))
                budget -= len(waiting[-1][0])
                if budget < 0:
                    break
        if budget < 0:
            raise ValueError(f"its numbers and strings take more than {MAX_JSON_BYTES // 2} bytes")
    return scalars


def _scalar_of(node: Parsed) -> Scalar | None:
    """Returns the node if it is a number, a string or a list of numbers, and the number in a NumPy scalar."""
    if type(node) in _PLAIN:
        return node
    if type(node) in (list, tuple) and node and all(type(item) in (bool, int, float) for item in node):
        return list(node)
    if type(node) is Inert and node.name.endswith("multiarray.scalar") and node.arguments:
        dtype, data = node.arguments
        if type(data) is Inert and data.arguments:  # protocol 2 spells bytes as a call that encodes a string
            data = data.arguments[0].encode("latin1")
        dtype_code = dtype.arguments[0]
        if dtype_code[0] in "biuf":
            return np.frombuffer(data, dtype_code)[0].item()
    return None


def _is_container(node: Parsed) -> bool:
    if type(node) is Inert:
        return node.entries is not None or node.name == "argparse.Namespace"
    return type(node) in (dict, list, tuple)


def _key_text(key: Parsed) -> str:
    return ".".join(map(str, key)) if type(key) is tuple else str(key)
