"""An Orbax checkpoint's table of contents, ours or stock, read without any payload."""

import collections
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from shardax.errors import CheckpointError, VersionError
from shardax.io.files.folder import Folder, is_inside
from shardax.io.files.locations import PathLike, locate, text_of
from shardax.io.files.switch import PREFIX
from shardax.io.formats import checksums, flax_msgpack, orbax
from shardax.io.formats.leaf_info import NUMBER, VALUE, DescribedCheckpoint, LeafInfo, joined
from shardax.io.formats.orbax import AGGREGATE_FILE, COMMIT_FILE, ONLY_ITEM, STEP_FILE, TREE_FILE
from shardax.io.formats.orbax.stored_arrays import (
    AggregatedArray,
    StoredArray,
    damage_reported,
    key_value_store,
    opened,
)
from shardax.io.views.checkpoint import Checkpoint, Extras, Scalar
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.layouts.targets import WHOLE
from shardax.quant.packed import PackedArray

VERSION = 2
CHECKSUMS_FILE = "_SHARDAX_CHECKSUMS"
UNFINISHED = ".orbax-checkpoint-tmp"
"""What Orbax puts in the name of a folder until it is whole."""

_MANIFEST = "shardax"
_V1_ITEMS = ("state", "pytree")  # what the v1 API calls the tree that it is given, now and at first
_ARRAY_KINDS = ("np.ndarray", "jax.Array", "scalar")
_OCDBT_FILE = "manifest.ocdbt"

Array = StoredArray | AggregatedArray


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
        self.aggregated = {
            name: AggregatedArray(joined(prefix, name), value, folder.meter, folder.name)
            for name, value in aggregated.items()
            if name not in texts
        }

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


@dataclass
class Contents:
    """The leaves of a checkpoint.

    Attributes:
        descriptions: By canonical path and by alias.
        names: For each canonical path, the stored name of each part.
        arrays: Each stored array, by name.
        strings: Each stored string, by name.
        scalars: The values that a conversion brought along, and that are no leaves.
        stock: Whether it lacks our metadata, so that ties and trainability are unknown.
    """

    folder: Folder
    descriptions: dict[str, LeafInfo] = field(default_factory=dict)
    names: dict[str, dict[str, str]] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    strings: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, Scalar] = field(default_factory=dict)
    stock: bool = False

    @property
    def path(self) -> str:
        return self.folder.name

    def find(self, paths: Iterable[str]) -> LeafInfo | None:
        """The leaf at the first of `paths` that is stored."""
        return next((self.descriptions[path] for path in paths if path in self.descriptions), None)

    def parts(self, description: LeafInfo) -> dict[str, Array]:
        """The array of each part of a leaf."""
        return {part: self.arrays[name] for part, name in self.names[description.path].items()}

    def abstract_packed(self, description: LeafInfo, dtype: Any) -> PackedArray:
        """A packed leaf that computes in `dtype`, with shapes for its parts."""
        packing, arrays = description.packing, self.parts(description)
        assert packing is not None
        parts: dict[str, Any] = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
        return PackedArray(
            **parts, format=packing.format, dtype=jnp.dtype(dtype), transposed=packing.transposed
        )

    def checkpoint(self) -> Checkpoint:
        """One view for each leaf, under its canonical path."""
        views: dict[str, View] = {}
        for key in self.names:
            description = self.descriptions[key]
            parts = self.parts(description)
            for name, array in parts.items():
                array.key = joined(key, name)
            if description.packing is None:
                views[key] = parts[WHOLE]
            else:
                views[key] = PackedView.of(parts, self.abstract_packed(description, description.dtype))
        checkpoint = DescribedCheckpoint(views, name=self.path, meters=[self.folder.meter])
        checkpoint.descriptions = {} if self.stock else self.descriptions
        checkpoint._extras = Extras(read_scalars=lambda: self.scalars | self.strings)
        return checkpoint

    def add(self, item: Item, prefix: str) -> None:
        """Adds the leaves of an item, with `prefix` before their paths."""
        self.strings |= {joined(prefix, name): text for name, text in item.strings.items()}
        arrays: dict[str, Array] = {**item.arrays, **item.aggregated}
        self.arrays |= {joined(prefix, name): array for name, array in arrays.items()}
        if item.manifest is None:
            described, self.stock = _inferred(item.kinds, arrays), True
        else:
            self.scalars |= {joined(prefix, key): x for key, x in item.manifest.get("scalars", {}).items()}
            descriptions = map(LeafInfo.from_json, item.manifest["leaves"])
            described = [
                (description, _stored_names(description, item.arrays)) for description in descriptions
            ]
        for description, names in described:
            description = description.under(prefix)
            self.descriptions |= dict.fromkeys(description.paths, description)
            self.names[description.path] = {part: joined(prefix, name) for part, name in names.items()}
            if item.manifest is None:  # a key of the user's may be called "value" too
                self.descriptions.setdefault(joined(prefix, names[WHOLE]), description)


def manifest_of(
    descriptions: Iterable[LeafInfo], scalars: Mapping[str, Scalar] | None = None
) -> dict[str, Any]:
    """Returns what is stored as Orbax's `custom_metadata`."""
    manifest = {"version": VERSION, "leaves": [description.to_json() for description in descriptions]}
    return {_MANIFEST: manifest | {"scalars": scalars} if scalars else manifest}


def open_contents(location: PathLike, wanted: Iterable[str] | None = None) -> Contents:
    """The checkpoint at `location`. If it has none of the `wanted` paths, the tree that the v1 API loads."""
    folder, only = locate(location) or (None, None)
    if folder is None or not orbax.matches(folder, only):
        children = [] if folder is None or only else folder.listed()[1]
        steps = sorted(
            c for c in children if folder and orbax.matches(folder, None, c) and _is_finished(folder, c)
        )
        advice = (
            "Check the path." if folder is None else "Check the path, or load another format with sx.plan."
        )
        advice = f"Name one of the checkpoints in it: {steps}." if steps else advice
        raise CheckpointError(f"There is no Orbax checkpoint at {text_of(location)}. {advice}")
    contents = contents_of(folder)
    if wanted is not None and contents.find(wanted) is None and folder.has(STEP_FILE):
        handlers = folder.json(STEP_FILE).get("item_handlers")
        for name in _V1_ITEMS:
            if (
                isinstance(handlers, dict)
                and ".v1." in str(handlers.get(name))
                and orbax.holds_tree(folder, name)
            ):
                return contents_of(folder, name)
    return contents


def contents_of(folder: Folder, only_item: str | None = None) -> Contents:
    """The checkpoint in `folder`. In a step of a `CheckpointManager`, each item's name leads its paths."""
    step: Folder | None = folder
    if not folder.has(STEP_FILE):  # an item is as finished as its step
        step = (locate(posixpath.dirname(folder.name)) or (None,))[0]
    step = step if step is not None and step.has(STEP_FILE) else folder
    if UNFINISHED in posixpath.basename(folder.name) or not _is_finished(step, ""):
        raise CheckpointError(
            f"{folder.name} is what an unfinished save left behind. Restore an earlier checkpoint."
        )
    items = (
        [""]
        if orbax.holds_tree(folder, "")
        else sorted(c for c in folder.listed()[1] if only_item in (None, c) and orbax.holds_tree(folder, c))
    )
    if not items:
        raise CheckpointError(f"{folder.name} holds no tree: there is no {TREE_FILE} in it or in its items.")
    contents = Contents(folder)
    with damage_reported(folder.name):
        for name in items:
            prefix, sums = (
                "" if items == [only_item or ONLY_ITEM] else name,
                posixpath.join(name, CHECKSUMS_FILE),
            )
            item = Item(folder, name, prefix)
            if folder.has(sums) or (item.manifest is not None and item.manifest["version"] > 1):
                item.check(folder.json(sums))
            contents.add(item, prefix)
    return contents


def _leaves(
    folder: Folder, aggregate_file: str, metadata: Any
) -> tuple[dict[tuple[str, ...], str], dict[str, str], dict[str, Any]]:
    """Each leaf's kind by its keys, the folder of each array that has one, and the aggregated values."""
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
            kinds[keys], places[name] = "array", value.partition("://")[2]
            if not is_inside(places[name]):
                raise ValueError(f"it keeps {name} at {value!r}, which is no folder of its own")
    if lost := [
        keys for keys in skipped if keys not in kinds and entries[keys]["value_type"] in _ARRAY_KINDS
    ]:
        raise ValueError(f"{'.'.join(lost[0])} should be in its file {AGGREGATE_FILE!r}, and is not")
    return kinds, places, aggregated


def _is_finished(folder: Folder, subfolder: str) -> bool:
    """A save ends by renaming its folder or by adding a file, and notes the time of either."""
    name, step_file = subfolder or posixpath.basename(folder.name), posixpath.join(subfolder, STEP_FILE)
    if UNFINISHED in name or name.startswith(PREFIX):
        return False
    if folder.has(posixpath.join(subfolder, COMMIT_FILE)):
        return True
    if folder.name.startswith("gs://"):  # there Orbax always writes in place
        return False
    return not folder.has(step_file) or folder.json(step_file).get("commit_timestamp_nsecs", True) is not None


def _checked_manifest(custom: Any, item: str) -> Mapping[str, Any] | None:
    manifest = custom.get(_MANIFEST) if isinstance(custom, dict) else None
    if manifest is not None and manifest["version"] > VERSION:
        raise VersionError(
            f"{item} has shardax metadata of version {manifest['version']}, but this release reads up to "
            f"version {VERSION}. Upgrade shardax."
        )
    return manifest


def _stored_names(description: LeafInfo, arrays: Mapping[str, StoredArray]) -> dict[str, str]:
    parts = (WHOLE,) if description.packing is None else description.packing.parts
    base = description.path
    if joined(base, parts[0]) not in arrays or not base:
        base = joined(base, VALUE)
    names = {part: joined(base, part) for part in parts}
    first = [arrays[name] for name in names.values()][0]  # noqa: RUF015 - every part must be there
    plain = description.packing is None and not description.is_key and description.dtype != NUMBER
    if plain and (first.shape, first.dtype.name) != (description.shape, description.dtype):
        raise ValueError(
            f"{base} is {first.dtype.name}{first.shape}, not {description.dtype}{description.shape}"
        )
    return names


def _inferred(
    entries: Mapping[tuple[str, ...], str], arrays: Mapping[str, Array]
) -> list[tuple[LeafInfo, dict[str, str]]]:
    """The leaves of a stock checkpoint, which knows no ties and no trainability."""
    below = collections.Counter(keys[:depth] for keys in entries for depth in range(len(keys)))
    described = []
    for keys, kind in entries.items():
        if kind != "string":
            name = ".".join(keys)
            boxed = keys[-1] == VALUE and below[keys[:-1]] == 1
            dtype = NUMBER if kind == "scalar" else arrays[name].dtype.name
            description = LeafInfo(".".join(keys[:-1]) if boxed else name, arrays[name].shape, dtype)
            described.append((description, {WHOLE: name}))
    return described
