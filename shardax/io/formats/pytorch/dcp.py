"""`torch.distributed.checkpoint`: `.metadata` gives each tensor's boxes, and where in the ranks' files they are."""

import collections
import re

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.geometry.box import Box, Shape
from shardax.io.files.file import File
from shardax.io.files.folder import Folder, is_inside
from shardax.io.formats.header_stream import count_of, damage_named, size_of
from shardax.io.formats.pytorch.dcp_chunks import DcpChunk, Heads
from shardax.io.formats.pytorch.inert_pickle import unpickled
from shardax.io.formats.pytorch.saved_objects import dtype_of, size_in
from shardax.io.formats.pytorch.tiles import tiled
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Entries, Extras, Scalar
from shardax.io.views.view import Tensor, View
from shardax.limits import MAX_DCP_METADATA_BYTES, MAX_DEVICES

_KIND = "a PyTorch distributed checkpoint"
_METADATA = re.compile(r"(__\d+)?\.metadata")  # ranks that save without collectives each write their own
_RANK_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_ANY_FILE_OF_RANK = re.compile(r"__(\d+)(\.metadata|_\d+\.distcp)")


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder has ranks' files or their metadata, or the file is one of those."""
    names = folder.listed()[0] if only is None else [only]
    found = any(_METADATA.fullmatch(name) or _RANK_FILE.fullmatch(name) for name in names)
    return found and (only is not None or not holds_weights(folder))


def read(folder: Folder, only: str | None) -> Entries:
    """Returns each tensor whole, under its dotted path."""
    if only is not None and not _METADATA.fullmatch(only):
        raise CheckpointError(
            f"{folder.name}/{only} is one file of {_KIND}. Open its folder or, if that has other weights too, "
            "its .metadata."
        )
    names = sorted(filter(_METADATA.fullmatch, folder.listed()[0]))
    if ".metadata" in names:  # it covers all ranks
        names = [".metadata"]
    if not names:
        raise CheckpointError(
            f"{folder.name} has .distcp files but no .metadata, which is written last. The save did not finish, "
            "or a copy left that hidden file out."
        )
    if names != [".metadata"]:
        _require_metadata_of_all_ranks(folder)
    contents = _Contents(folder)
    for name in names:
        with damage_named(f"{folder.name}/{name}", _KIND):
            contents.add(_metadata(folder.file(name)))
    if contents.missing:
        ranks = sorted({int(match[1]) for match in map(_RANK_FILE.fullmatch, contents.missing) if match})
        raise CheckpointError(
            f"{folder.name} lacks the files of the ranks {ranks[:40]}: {sorted(contents.missing)[:8]}. "
            "Copy them from the hosts that wrote them."
        )
    with damage_named(folder.name, _KIND):
        views = contents.views()
    return Entries(views, Extras(contents.unread, contents.scalars))


def _require_metadata_of_all_ranks(folder: Folder) -> None:
    names = set(folder.listed()[0])
    last = max((int(match[1]) for match in map(_ANY_FILE_OF_RANK.fullmatch, names) if match), default=0)
    ranks = [rank for rank in range(min(last + 1, MAX_DEVICES)) if f"__{rank}.metadata" not in names]
    if ranks:
        raise CheckpointError(
            f"{folder.name} lacks the metadata of the ranks {ranks[:40]}, such as __{ranks[0]}.metadata. "
            "Copy their files from the hosts that wrote them."
        )


def _metadata(file: File) -> dict[str, Parsed]:
    if file.size > MAX_DCP_METADATA_BYTES:
        raise ValueError(f"it has {file.size} bytes, and the limit is {MAX_DCP_METADATA_BYTES}")
    metadata, _ = unpickled(file.peek(0, file.size))
    return metadata.state


class _Contents:
    """The tensors and other values that the metadata files describe.

    Attributes:
        headers: Each tensor's key, whole shape and dtype.
        tiles: The stored chunks of each tensor, by their boxes.
        missing: The files that the metadata names, and that are not there.
    """

    def __init__(self, folder: Folder) -> None:
        self.headers: dict[str, Tensor] = {}
        self.tiles: dict[str, dict[Box, View]] = collections.defaultdict(dict)
        self.unread: dict[str, str] = {}
        self.objects: dict[str, dict[str, Parsed]] = {}  # where each value that is no tensor is stored
        self.missing: set[str] = set()
        self._folder = folder
        self._files: dict[str, File] = {}
        self._heads = Heads()

    def add(self, metadata: dict[str, Parsed]) -> None:
        """Adds the contents of one metadata file."""
        places = {}
        for index, place in metadata["storage_data"].items():
            key = _text(index.state["fqn"])
            if index.state.get("offset") is None:
                self.objects[key] = place.state
            else:
                places[key, _sizes(index.state["offset"])] = place.state
        for key, entry in metadata["state_dict_metadata"].items():
            if not entry.name.endswith(".BytesStorageMetadata"):
                self._add_tensor(_text(key), entry.state, places)

    def views(self) -> dict[str, View]:
        """Returns each tensor whole. Raises `ValueError` unless its chunks fill it exactly."""
        views: dict[str, View] = {}
        for key, header in self.headers.items():
            if header.size:
                views[key] = tiled(key, Box.whole(header.shape), list(self.tiles[key].items()))
            else:
                views[key] = header
        return views

    def scalars(self) -> dict[str, Scalar]:
        """Reads the values that are no tensors. Each is a small file of `torch.save`, within a rank's file."""
        scalars: dict[str, Scalar] = {}
        for key, place in self.objects.items():
            with damage_named(self._folder.name, _KIND):
                name = _text(place["relative_path"])
                _require_inside(name)
                offset, length = _extent(place)
            saved = TorchFile(self._folder.file(name), self._folder.meter, offset, length)
            values = saved.scalars()
            for path, view in saved.views().items():
                values[path] = np.asarray(view).tolist()
            for path, value in values.items():
                scalars[f"{key}.{path}" if path else key] = value
        return scalars

    def _add_tensor(self, key: str, entry: Parsed, places: dict[tuple[str, Shape], Parsed]) -> None:
        """Adds a tensor's chunks. `places` says where each is stored, by key and offsets."""
        properties = entry["properties"].state
        torch_dtype = properties["dtype"] if type(properties) is dict else properties[0]
        dtype = dtype_of(torch_dtype)
        if dtype is None:
            self.unread[key] = f"of the dtype {torch_dtype!r}"
            return
        header = self.headers.setdefault(key, Tensor(key, _sizes(entry["size"]), dtype))
        size_of(header.shape, repr(key))  # raises if it overflows
        for chunk in entry["chunks"]:
            box = Box(_sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"]))
            if not len(box.offsets) == len(box.sizes) == header.ndim:
                raise ValueError(f"{key!r} is {list(header.shape)}, but has a chunk of {list(box.sizes)}")
            if not box.size:
                continue
            if (key, box.offsets) not in places:
                raise ValueError(f"it does not say where {key!r} from {list(box.offsets)} on is stored")
            self._add_chunk(header, box, places.pop((key, box.offsets)))

    def _add_chunk(self, header: Tensor, box: Box, place: dict[str, Parsed]) -> None:
        name = _text(place["relative_path"])
        folder = self._folder
        if place.get("transform_descriptors"):
            raise CheckpointError(
                f"{folder.name} was saved through a stream extension, such as zstd, which shardax does not "
                "read. Save it without `_extensions`."
            )
        if name not in self._files:
            _require_inside(name)
            if name in self.missing or not folder.has(name):
                self.missing.add(name)
                return
            self._files[name] = folder.file(name)
        file = self._files[name]
        offset, length = _extent(place)
        if offset + length > file.size:
            raise CheckpointError(
                f"{file.name} has {file.size} bytes, but {header.key!r} ends at {offset + length}. It is cut "
                "short, or of another save. Copy it again."
            )
        if box.size * header.dtype.itemsize > max(length, 1 << 31):  # which only strides of zero could give
            raise ValueError(f"a chunk of {header.key!r} is {list(box.sizes)}, but takes {length} bytes")
        self.tiles[header.key][box] = DcpChunk(
            header.key, box.sizes, header.dtype, file, offset, length, folder.meter, self._heads
        )


def _require_inside(name: str) -> None:
    if not is_inside(name):
        raise ValueError(f"it names {name!r}, which is outside its folder")


def _extent(place: dict[str, Parsed]) -> tuple[int, int]:
    """Returns the offset and the length of a stored value in its file."""
    return count_of(place["offset"], "offset"), count_of(place["length"], "length")


def _sizes(size: Parsed) -> Shape:
    """Returns the sizes in a pickled `torch.Size`."""
    return size_in(size, "a size or an offset")


def _text(value: object) -> str:
    if type(value) is not str:
        raise ValueError(f"a key or a file name is a {type(value).__name__}")
    return value
