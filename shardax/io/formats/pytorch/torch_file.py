"""The files of `torch.save`: a zip archive of a pickle and its storages, or before PyTorch 1.6 all in a row."""

import math

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.geometry.box import Shape
from shardax.io.files.file import File, Meter
from shardax.io.files.folder import Folder
from shardax.io.formats import indexes
from shardax.io.formats.header_stream import damage_named, starts_with
from shardax.io.formats.pytorch.inert_pickle import PERSISTENT, Inert, unpickled
from shardax.io.formats.pytorch.saved_objects import SavedTensor, Storage, scalars_in, storage_of, tensors_in
from shardax.io.formats.zip_members import SIGNATURE, ZipMember, members_of
from shardax.io.views.checkpoint import Entries, Extras, Scalar
from shardax.io.views.tensors import FileTensor
from shardax.io.views.view import Strided, Tensor, View
from shardax.limits import MAX_JSON_BYTES

KIND = "a PyTorch file"

# The pickled number that a legacy file starts with.
_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
_FRAME = b"\x95" + len(_MAGIC).to_bytes(8, "little")
_LEGACY = (
    b"\x80\x02" + _MAGIC,
    b"\x80\x03" + _MAGIC,
    b"\x80\x04" + _FRAME + _MAGIC,  # from protocol 4 on, a pickle is in frames
    b"\x80\x05" + _FRAME + _MAGIC,
)
_COUNT_BYTES = 8  # before each storage of a legacy file


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the file starts as either kind does, or is the index of such files."""
    if only is None:
        return False
    if indexes.is_index(only):
        return ".bin." in only
    return starts_with(folder, only, SIGNATURE, *_LEGACY)


def read(folder: Folder, only: str | None) -> dict[str, View]:
    """Returns each tensor, under its dotted path. Tied ones are one view."""
    return indexes.tensors_in(
        folder, str(only), lambda name: TorchFile(folder.file(name), folder.meter).views()
    )


class TorchFile:
    """What one call of `torch.save` wrote: a whole file, or the `size` bytes of it from `start` on.

    Attributes:
        root: The object that was saved, with `Inert` records for all but plain data.
    """

    def __init__(self, file: File, meter: Meter, start: int = 0, size: int | None = None) -> None:
        self.file = file
        self._meter = meter
        self._members: dict[str, ZipMember] = {}  # an archive's storages
        self._places: dict[str, tuple[int, Storage]] = {}  # a legacy file's, with their offsets
        with damage_named(file.name, KIND):
            first = file.peek(start, min(file.size - start, 32))
            if first.startswith(SIGNATURE):
                self.root, self._nbytes = self._read_archive(start, size)
            elif first.startswith(_LEGACY) and not start:
                self.root, self._nbytes = self._read_legacy()
            elif b"git-lfs" in first:
                raise ValueError("it is a Git LFS pointer")
            else:
                raise ValueError("it does not start as one")

    def tensors(self) -> dict[str, SavedTensor | str]:
        """Returns each tensor, or the kind of one that cannot be read, by its dotted path."""
        with damage_named(self.file.name, KIND):
            return tensors_in(self.root, self._nbytes)

    def scalars(self) -> dict[str, Scalar]:
        """Returns each number and string by its dotted path."""
        with damage_named(self.file.name, KIND):
            return scalars_in(self.root)

    def views(self) -> Entries:
        """Returns a view of each tensor. Tied ones share theirs."""
        views: dict[str, View] = {}
        shared: dict[SavedTensor, View] = {}
        unread = {}
        for key, tensor in self.tensors().items():
            if isinstance(tensor, str):
                unread[key] = tensor
                continue
            if tensor not in shared:
                shared[tensor] = self.view(key, tensor)
            views[key] = shared[tensor]
        return Entries(views, Extras(unread, self.scalars))

    def view(self, key: str, tensor: SavedTensor) -> View:
        """Returns a tensor's view. It covers only its own part of the storage, so tensors that share one load alone."""
        if tensor.is_row_major:
            return self.contiguous(key, tensor, 0, tensor.shape)
        elements = self.contiguous(key, tensor, 0, (tensor.span,))
        return Strided(elements, tensor.shape, 0, tensor.strides)

    def contiguous(self, key: str, tensor: SavedTensor, first: int, shape: Shape) -> Tensor:
        """Returns as `shape` the elements that follow each other in the storage, from the tensor's `first` on."""
        storage = tensor.storage
        offset = (tensor.offset + first) * tensor.dtype.itemsize if math.prod(shape) else 0
        if storage.key in self._members and self._members[storage.key].size >= storage.nbytes:
            return self._members[storage.key].tensor(key, shape, tensor.dtype, offset, self._meter)
        if storage.key in self._places and self._places[storage.key][1].nbytes >= storage.nbytes:
            start = self._places[storage.key][0]
            return FileTensor(key, shape, tensor.dtype, self.file, start + offset, self._meter)
        raise CheckpointError(
            f"{self.file.name} lacks the {storage.nbytes} bytes of the storage {storage.key!r} of {key!r}. "
            "Fetch or write it again."
        )

    def _read_archive(self, start: int, size: int | None) -> tuple[Parsed, int]:
        members = members_of(self.file, start, size)
        pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise ValueError(
                f"it is a zip archive of {list(members)[:3]}, without one data.pkl in its folder"
            )
        top = pickles[0].removesuffix("data.pkl")
        if f"{top}byteorder" in members and members[f"{top}byteorder"].size != len("little"):
            raise ValueError("it was saved on a big-endian machine")
        self._members = {name.removeprefix(f"{top}data/"): member for name, member in members.items()}
        return unpickled(members[pickles[0]].content())

    def _read_legacy(self) -> tuple[Parsed, int]:
        (_, _, _, root, keys), end = _legacy_head(self.file)
        storages = _storages_in(root)
        position = end
        for key in keys:
            if type(key) is not str or key not in storages:
                raise ValueError("it lists a storage that its pickle does not have")
            self._places[key] = position + _COUNT_BYTES, storages[key]
            position += _COUNT_BYTES + storages[key].nbytes
        if position != self.file.size:
            raise ValueError(f"its pickle describes {position} bytes, but it has {self.file.size}")
        if keys:  # the counts show whether the list is in the storages' order
            start, last = self._places[keys[-1]]
            count = np.frombuffer(self.file.peek(start - _COUNT_BYTES, _COUNT_BYTES), "<i8")[0]
            if int(count) * last.dtype.itemsize != last.nbytes:
                raise ValueError("its storages do not have the sizes that its pickle gives them")
        return root, end


def _five_pickles(data: bytes) -> tuple[list[Parsed], int]:
    """Returns the magic number, a version, facts about the writer, the object, and the keys of its storages."""
    found = []
    end = 0
    for _ in range(5):
        value, end = unpickled(data, end)
        found.append(value)
    return found, end


def _legacy_head(file: File) -> tuple[list[Parsed], int]:
    """Returns the five pickles and their end. Nothing gives their length, so more is read until they parse."""
    data = b""
    while True:
        data += file.peek(len(data), min(3 * len(data) + (64 << 10), file.size - len(data)))
        try:
            return _five_pickles(data[:MAX_JSON_BYTES])
        except EOFError:
            if len(data) >= MAX_JSON_BYTES:
                raise ValueError(f"its pickle is longer than the limit of {MAX_JSON_BYTES} bytes") from None
            if len(data) == file.size:
                raise


def _storages_in(root: Parsed) -> dict[str, Storage]:
    """Returns every storage, whether or not a tensor that can be read rests on it."""
    storages: dict[str, Storage] = {}
    seen = set()
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if type(node) not in (dict, list, tuple, Inert) or id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is dict:
            waiting += [*node, *node.values()]
        elif type(node) is not Inert:
            waiting += node
        elif node.name == PERSISTENT and node.arguments and node.arguments[0][0] == "storage":
            storage, _ = storage_of(node)
            storages[storage.key] = storage
        else:
            waiting += [node.arguments, node.state, node.entries]
    return storages
