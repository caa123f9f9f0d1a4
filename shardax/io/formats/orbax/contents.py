"""An Orbax checkpoint's table of contents, ours or stock, read without any payload."""

import collections
import json
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from shardax.errors import CheckpointError, VersionError
from shardax.io.files.folder import Folder
from shardax.io.files.locations import PathLike, locate, text_of
from shardax.io.files.switch import PREFIX
from shardax.io.formats import checksums, orbax
from shardax.io.formats.leaf_info import NUMBER, VALUE, DescribedCheckpoint, LeafInfo, joined
from shardax.io.formats.orbax import COMMIT_FILE, STEP_FILE, TREE_FILE
from shardax.io.formats.orbax.stored_arrays import StoredArray, damage_reported, opened
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.layouts.targets import WHOLE
from shardax.quant.packed import PackedArray

VERSION = 2
CHECKSUMS_FILE = "_SHARDAX_CHECKSUMS"
UNFINISHED = ".orbax-checkpoint-tmp"
"""What Orbax puts in the name of a folder until it is whole."""

_MANIFEST = "shardax"
_ONLY_ITEM = "default"  # what a CheckpointManager calls an item that has no name
_OCDBT_FILE = "manifest.ocdbt"


class Item:
    """One stored tree: the checkpoint itself, or a subfolder of a manager's step.

    Attributes:
        manifest: Our metadata, or None in a stock checkpoint.
        kinds: Orbax's type name for each leaf, by its keys.
        arrays: By their stored names.
    """

    def __init__(self, folder: Folder, subfolder: str, prefix: str = "") -> None:
        def at(name: str) -> str:
            return posixpath.join(subfolder, name)

        self.url = posixpath.join(folder.name, subfolder).rstrip("/")
        # The first of these that there is tells this save from any other.
        source = folder.file(next(filter(folder.has, map(at, (CHECKSUMS_FILE, _OCDBT_FILE, TREE_FILE)))))
        metadata = json.loads(folder.read(at(TREE_FILE)))
        self.manifest = _checked_manifest(metadata.get("custom_metadata"), self.url)
        self.kinds: dict[tuple[str, ...], str] = {
            tuple(key["key"] for key in entry["key_metadata"]): entry["value_metadata"]["value_type"]
            for entry in metadata["tree_metadata"].values()
            if not entry["value_metadata"]["skip_deserialize"]
        }
        self.strings = folder.json(at("_strings.json")) if "string" in self.kinds.values() else {}
        self.ocdbt = (
            folder.has(at(_OCDBT_FILE)) if metadata.get("use_ocdbt") is None else metadata["use_ocdbt"]
        )
        names = [".".join(keys) for keys, kind in self.kinds.items() if kind != "string"]
        self.arrays = {
            name: StoredArray(joined(prefix, name), store, source, folder.meter, folder.name)
            for name, store in opened(self.url, names, metadata, self.ocdbt).items()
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
        stock: Whether it lacks our metadata, so that ties and trainability are unknown.
    """

    folder: Folder
    descriptions: dict[str, LeafInfo] = field(default_factory=dict)
    names: dict[str, dict[str, str]] = field(default_factory=dict)
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    strings: dict[str, str] = field(default_factory=dict)
    stock: bool = False

    @property
    def path(self) -> str:
        return self.folder.name

    def find(self, paths: Iterable[str]) -> LeafInfo | None:
        """The leaf at the first of `paths` that is stored."""
        return next((self.descriptions[path] for path in paths if path in self.descriptions), None)

    def parts(self, description: LeafInfo) -> dict[str, StoredArray]:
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
        checkpoint.descriptions, checkpoint.strings = {} if self.stock else self.descriptions, self.strings
        return checkpoint

    def add(self, item: Item, prefix: str) -> None:
        """Adds the leaves of an item, with `prefix` before their paths."""
        self.strings |= {joined(prefix, name): text for name, text in item.strings.items()}
        self.arrays |= {joined(prefix, name): array for name, array in item.arrays.items()}
        if item.manifest is None:
            described, self.stock = _inferred(item.kinds, item.arrays), True
        else:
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


def manifest_of(descriptions: Iterable[LeafInfo]) -> dict[str, Any]:
    """What is stored as Orbax's `custom_metadata`."""
    return {
        _MANIFEST: {"version": VERSION, "leaves": [description.to_json() for description in descriptions]}
    }


def open_contents(location: PathLike) -> Contents:
    """The checkpoint at `location`."""
    folder, only = locate(location) or (None, None)
    if folder is None or not orbax.matches(folder, only):
        children = [] if folder is None or only else folder.listed()[1]
        steps = sorted(
            c for c in children if folder and orbax.matches(folder, None, c) and _is_finished(folder, c)
        )
        advice = f"Name one of the checkpoints in it: {steps}." if steps else "Check the path."
        raise CheckpointError(f"There is no Orbax checkpoint at {text_of(location)}. {advice}")
    return contents_of(folder)


def contents_of(folder: Folder) -> Contents:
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
        if folder.has(TREE_FILE)
        else sorted(c for c in folder.listed()[1] if folder.has(f"{c}/{TREE_FILE}"))
    )
    if not items:
        raise CheckpointError(f"{folder.name} holds no tree: there is no {TREE_FILE} in it or in its items.")
    contents = Contents(folder)
    with damage_reported(folder.name):
        for name in items:
            prefix, sums = "" if items == [_ONLY_ITEM] else name, posixpath.join(name, CHECKSUMS_FILE)
            item = Item(folder, name, prefix)
            if folder.has(sums) or (item.manifest is not None and item.manifest["version"] > 1):
                item.check(folder.json(sums))
            contents.add(item, prefix)
    return contents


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
    entries: Mapping[tuple[str, ...], str], arrays: Mapping[str, StoredArray]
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
