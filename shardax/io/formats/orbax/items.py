"""One tree that Orbax has stored: its arrays and strings, and our metadata on them."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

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


class Item:
    """One stored tree: the checkpoint itself, or a subfolder of a manager's step.

    Attributes:
        manifest: Our metadata, or None in a stock checkpoint.
        kinds: Orbax's type name for each leaf, by its keys.
        arrays: By their stored names.
        aggregated: Likewise, those in an old checkpoint's msgpack file.
    """

    def __init__(self, folder: Folder, subfolder: str, prefix: str = "") -> None:
        def at(name: str) -> str:
            return posixpath.join(subfolder, name)

        self.url = posixpath.join(folder.name, subfolder).rstrip("/")
        # The first of these that there is tells this save from any other.
        marks = (CHECKSUMS_FILE, _OCDBT_FILE, TREE_FILE, AGGREGATE_FILE)
        source = folder.file(next(filter(folder.has, map(at, marks))))
        metadata = folder.json(at(TREE_FILE)) if folder.has(at(TREE_FILE)) else None
        self.manifest = _checked_manifest((metadata or {}).get("custom_metadata"), self.url)
        self.kinds, places, aggregated = _leaves(folder, at(AGGREGATE_FILE), metadata)
        texts = {name: value for name, value in aggregated.items() if isinstance(value, str)}
        has_strings = sum(kind == "string" for kind in self.kinds.values()) > len(texts)
        self.strings = (folder.json(at("_strings.json")) if has_strings else {}) | texts
        ocdbt = (metadata or {}).get("use_ocdbt")
        self.ocdbt: bool = folder.has(at(_OCDBT_FILE)) if ocdbt is None else ocdbt
        stores = opened(key_value_store(folder, subfolder, self.ocdbt), places.values(), metadata or {})
        self.arrays = {
            name: StoredArray(joined(prefix, name), stores[place], source, folder.meter, folder.name)
            for name, place in places.items()
        }
        self.aggregated = {}
        for name in (name for name in aggregated if name not in texts):
            key = joined(prefix, name)
            value = aggregated[name]
            view = value if isinstance(value, View) else ArrayTensor(key, np.asarray(value), folder.meter)
            self.aggregated[name] = DerivedArray(key, view, f"{key} in {folder.name}")

    @property
    def described(self) -> Any:
        """All that says what the arrays mean."""
        return [self.manifest, self.strings, {n: [a.shape, a.dtype.name] for n, a in self.arrays.items()}]

    def check(self, stored: Mapping[str, Any]) -> None:
        """Checks the metadata against the content of the checksums file, and has each array check its chunks."""
        if stored["metadata"] != checksums.of_json(self.described):
            raise ValueError("its metadata does not have the checksum that was saved")
        for name, array in self.arrays.items():
            array.checksums = str(stored["chunks"][name])


def manifest_of(
    descriptions: Iterable[LeafInfo], scalars: Mapping[str, Scalar] | None = None
) -> dict[str, Any]:
    """Returns what is stored as Orbax's `custom_metadata`."""
    manifest = {"version": VERSION, "leaves": [description.to_json() for description in descriptions]}
    return {_MANIFEST: manifest | {"scalars": scalars} if scalars else manifest}


def _leaves(
    folder: Folder, aggregate_file: str, metadata: Any
) -> tuple[dict[tuple[str, ...], str], dict[str, str], dict[str, Any]]:
    """Returns each leaf's kind by its keys, the folder of each array that has one, and the aggregated values."""
    entries = {
        tuple(key["key"] for key in entry["key_metadata"]): entry["value_metadata"]
        for entry in (() if metadata is None else metadata["tree_metadata"].values())
    }
    kinds = {keys: entry["value_type"] for keys, entry in entries.items() if not entry["skip_deserialize"]}
    places = {name: name for name in (".".join(keys) for keys, kind in kinds.items() if kind != "string")}
    aggregated = {}
    skipped = [keys for keys, entry in entries.items() if keys not in kinds]
    if (metadata is None or skipped) and folder.has(aggregate_file):
        for keys, value in flax_msgpack.leaves_of(folder.file(aggregate_file), folder.meter).items():
            name = ".".join(keys)
            if keys in kinds:
                continue
            if not flax_msgpack.is_placeholder(value):
                aggregated[name] = value
                kinds[keys] = (
                    "string" if isinstance(value, str) else "array" if isinstance(value, View) else "scalar"
                )
                continue
            kinds[keys] = "array"
            places[name] = value.partition("://")[2]
            if not is_inside(places[name]):
                raise ValueError(f"it keeps {name} at {value!r}, which is no folder of its own")
    if lost := [
        keys for keys in skipped if keys not in kinds and entries[keys]["value_type"] in _ARRAY_KINDS
    ]:
        raise ValueError(f"{'.'.join(lost[0])} should be in its file {AGGREGATE_FILE!r}, and is not")
    return kinds, places, aggregated


def _checked_manifest(custom: Any, item: str) -> Mapping[str, Any] | None:
    manifest = custom.get(_MANIFEST) if isinstance(custom, dict) else None
    if manifest is not None and manifest["version"] > VERSION:
        raise VersionError(
            f"{item} has shardax metadata of version {manifest['version']}, but this release reads up to "
            f"version {VERSION}. Upgrade shardax."
        )
    return manifest
