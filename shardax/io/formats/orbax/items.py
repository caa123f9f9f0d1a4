"""One tree that Orbax has stored: its arrays and strings, and shardax's metadata on them."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import VersionError
from shardax.io.files.folder import Folder, is_inside
from shardax.io.formats import checksums, flax_msgpack
from shardax.io.formats.leaf_info import LeafInfo, joined
from shardax.io.formats.orbax import (
    AGGREGATE_FILE,
    TREE_FILE,
)
from shardax.io.formats.orbax.stored_arrays import (
    DerivedArray,
    StoredArray,
    key_value_store,
    opened,
)
from shardax.io.views.checkpoint import Scalar
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View

VERSION = 2
CHECKSUMS_FILE = "_SHARDAX_CHECKSUMS"

_MANIFEST = "shardax"
_ARRAY_KINDS = ("np.ndarray", "jax.Array", "scalar")
_OCDBT_FILE = "manifest.ocdbt"


class _Leaves(NamedTuple):
    """What a stored tree holds.

    Attributes:
        kinds: Orbax's type name for each leaf, by its keys.
        places: The folder of each array that has one, by its name.
        aggregated: The values in an old checkpoint's msgpack file, by their names.
    """

    kinds: dict[tuple[str, ...], str]
    places: dict[str, str]
    aggregated: dict[str, Parsed]


class Item:
    """One stored tree: the checkpoint itself, or a subfolder of a manager's step.

    Attributes:
        manifest: shardax's metadata, or None in a stock checkpoint.
        kinds: Orbax's type name for each leaf, by its keys.
        arrays: The zarr arrays, by their stored names.
        aggregated: The arrays in an old checkpoint's msgpack file.
    """

    def __init__(self, folder: Folder, subfolder: str, prefix: str = "") -> None:
        def at(name: str) -> str:
            return posixpath.join(subfolder, name)

        self.url = posixpath.join(folder.name, subfolder).rstrip("/")
        # The first of these files that exists tells this save from any other.
        marks = map(at, (CHECKSUMS_FILE, _OCDBT_FILE, TREE_FILE, AGGREGATE_FILE))
        source = folder.file(next(filter(folder.has, marks), at(TREE_FILE)))
        metadata = folder.json(at(TREE_FILE)) if folder.has(at(TREE_FILE)) else None
        settings = metadata or {}
        self.manifest = _checked_manifest(settings.get("custom_metadata"), self.url)
        self.kinds, places, aggregated = _leaves(folder, at(AGGREGATE_FILE), metadata)

        self.strings = {name: value for name, value in aggregated.items() if isinstance(value, str)}
        if list(self.kinds.values()).count("string") > len(self.strings):
            self.strings = folder.json(at("_strings.json")) | self.strings

        ocdbt = settings.get("use_ocdbt")
        self.ocdbt: bool = folder.has(at(_OCDBT_FILE)) if ocdbt is None else ocdbt
        stores = opened(key_value_store(folder, subfolder, self.ocdbt), places.values(), settings)
        self.arrays = {
            name: StoredArray(joined(prefix, name), stores[place], source, folder.meter, folder.name)
            for name, place in places.items()
        }

        self.aggregated = {}
        for name, value in aggregated.items():
            if isinstance(value, str):
                continue
            key = joined(prefix, name)
            view = value if isinstance(value, View) else ArrayTensor(key, np.asarray(value), folder.meter)
            self.aggregated[name] = DerivedArray(key, view, f"{key} in {folder.name}")

    @property
    def described(self) -> list[object]:
        """All the metadata that says what the arrays mean, which one checksum covers."""
        headers = {name: [array.shape, array.dtype.name] for name, array in self.arrays.items()}
        return [self.manifest, self.strings, headers]

    def check(self, stored: Mapping[str, Parsed]) -> None:
        """Checks the metadata against the content of the checksums file, and has each array check its chunks."""
        if stored["metadata"] != checksums.of_json(self.described):
            raise ValueError("its metadata does not have the checksum that was saved")
        for name, array in self.arrays.items():
            array.checksums = str(stored["chunks"][name])


def manifest_of(
    descriptions: Iterable[LeafInfo], scalars: Mapping[str, Scalar] | None = None
) -> dict[str, Parsed]:
    """Returns what is stored as Orbax's `custom_metadata`."""
    manifest = {"version": VERSION, "leaves": [description.to_json() for description in descriptions]}
    if scalars:
        manifest["scalars"] = scalars
    return {_MANIFEST: manifest}


def _leaves(folder: Folder, aggregate_file: str, metadata: Parsed) -> _Leaves:
    """Lists the leaves in Orbax's `metadata`, and those that an old checkpoint keeps in its aggregate file."""
    leaves = _Leaves({}, {}, {})
    skipped = {}
    entries = () if metadata is None else metadata["tree_metadata"].values()
    for entry in entries:
        keys = tuple(key["key"] for key in entry["key_metadata"])
        kind = entry["value_metadata"]["value_type"]
        if entry["value_metadata"]["skip_deserialize"]:
            skipped[keys] = kind
            continue
        leaves.kinds[keys] = kind
        if kind != "string":
            name = ".".join(keys)
            leaves.places[name] = name
    if (metadata is None or skipped) and folder.has(aggregate_file):
        for keys, value in flax_msgpack.leaves_of(folder.file(aggregate_file), folder.meter).items():
            if keys not in leaves.kinds:
                _add_aggregated(leaves, keys, value)
    for keys, kind in skipped.items():
        if keys not in leaves.kinds and kind in _ARRAY_KINDS:
            raise ValueError(f"{'.'.join(keys)} should be in its file {AGGREGATE_FILE!r}, and is not")
    return leaves


def _add_aggregated(leaves: _Leaves, keys: tuple[str, ...], value: Parsed) -> None:
    """Adds one leaf of the aggregate file, which holds its value or names the folder that does."""
    name = ".".join(keys)
    if flax_msgpack.is_placeholder(value):
        _, _, place = value.partition("://")
        if not is_inside(place):
            raise ValueError(f"it keeps {name} at {value!r}, which is no folder of its own")
        leaves.kinds[keys] = "array"
        leaves.places[name] = place
        return
    leaves.aggregated[name] = value
    if isinstance(value, str):
        leaves.kinds[keys] = "string"
    elif isinstance(value, View):
        leaves.kinds[keys] = "array"
    else:
        leaves.kinds[keys] = "scalar"


def _checked_manifest(custom: Parsed, item: str) -> Mapping[str, Parsed] | None:
    manifest = custom.get(_MANIFEST) if isinstance(custom, dict) else None
    if manifest is not None and manifest["version"] > VERSION:
        raise VersionError(
            f"{item} has shardax metadata of version {manifest['version']}, but this release reads up to "
            f"version {VERSION}. Upgrade shardax."
        )
    return manifest
