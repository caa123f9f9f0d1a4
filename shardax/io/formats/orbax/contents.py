"""The table of contents of any Orbax checkpoint, read without any payload."""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shardax.errors import CheckpointError, FormatError
from shardax.io.files.folder import Folder
from shardax.io.files.locations import PathLike, locate, text_of
from shardax.io.files.switch import PREFIX
from shardax.io.formats import orbax
from shardax.io.formats.leaf_info import NUMBER, VALUE, DescribedCheckpoint, LeafInfo, joined
from shardax.io.formats.orbax import (
    COMMIT_FILE,
    ONLY_ITEM,
    STEP_FILE,
    TREE_FILE,
    stock_leaves,
)
from shardax.io.formats.orbax.items import CHECKSUMS_FILE, Item
from shardax.io.formats.orbax.stored_arrays import (
    Array,
    StoredArray,
    damage_reported,
)
from shardax.io.views.checkpoint import Checkpoint, Extras, Scalar
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.layouts.targets import WHOLE
from shardax.quant.packed import PackedArray

UNFINISHED = ".orbax-checkpoint-tmp"
"""What Orbax puts in the name of a folder until it is whole."""

_V1_ITEMS = ("state", "pytree")  # what the v1 API calls the tree that it is given, now and at first
_PACKED_PARTS = ("words", "scales", "offsets", "order", "divisor")


@dataclass
class Contents:
    """The leaves of a checkpoint.

    Attributes:
        descriptions: By canonical path and by alias.
        names: For each canonical path, the stored name of each part.
        arrays: Each stored array, by name.
        strings: Each stored string, by name.
        scalars: The values that a conversion brought along, and that are no leaves.
        stock: Whether it lacks shardax's metadata, so that ties and trainability are unknown.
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
        """Returns the leaf at the first of `paths` that is stored."""
        return next((self.descriptions[path] for path in paths if path in self.descriptions), None)

    def parts(self, description: LeafInfo) -> dict[str, Array]:
        """Returns the array of each part of a leaf."""
        return {part: self.arrays[name] for part, name in self.names[description.path].items()}

    def abstract_packed(self, description: LeafInfo, dtype: DTypeLike) -> PackedArray:
        """Returns a packed leaf that computes in `dtype`, with shapes for its parts."""
        packing = description.packing
        arrays = self.parts(description)
        assert packing is not None
        parts: dict[str, Any] = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
        return PackedArray(
            **parts, format=packing.format, dtype=jnp.dtype(dtype), transposed=packing.transposed
        )

    def take_as_packed(self, wanted: LeafInfo) -> None:
        """Joins the parts of a packed weight that stock Orbax stored without its format, taking that from `wanted`."""
        if wanted.packing is None or self.find(wanted.paths):
            return
        bases = [base for path in wanted.paths for base in (path, joined(path, VALUE))]
        for base in bases:
            parts = [part for part in _PACKED_PARTS if joined(base, part) in self.names]
            if "words" not in parts or "scales" not in parts:
                continue
            self.names[wanted.path] = {part: self.names.pop(joined(base, part))[WHOLE] for part in parts}
            packing = dataclasses.replace(wanted.packing, parts=tuple(parts))
            found = LeafInfo(wanted.path, wanted.shape, wanted.dtype, packing=packing)
            try:
                shape = self.abstract_packed(found, wanted.dtype).shape
            except FormatError as error:
                raise FormatError(
                    f"{wanted.path} in {self.path} is not packed as {packing.format}: {error}"
                ) from None
            self.descriptions[wanted.path] = dataclasses.replace(found, shape=shape)
            return

    def checkpoint(self) -> Checkpoint:
        """Returns one view for each leaf, under its canonical path."""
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
        if item.manifest is None:
            kinds, arrays = stock_leaves.with_logical_arrays(item.kinds, arrays)
            described = stock_leaves.described(kinds, arrays)
            self.stock = True
        else:
            scalars = item.manifest.get("scalars", {})
            self.scalars |= {joined(prefix, key): value for key, value in scalars.items()}
            descriptions = map(LeafInfo.from_json, item.manifest["leaves"])
            described = [
                (description, _stored_names(description, item.arrays)) for description in descriptions
            ]
        self.arrays |= {joined(prefix, name): array for name, array in arrays.items()}
        for description, names in described:
            description = description.under(prefix)
            self.descriptions |= dict.fromkeys(description.paths, description)
            self.names[description.path] = {part: joined(prefix, name) for part, name in names.items()}
            if item.manifest is None:  # a key of the user's may be called "value" too
                self.descriptions.setdefault(joined(prefix, names[WHOLE]), description)


def open_contents(location: PathLike, wanted: Iterable[str] | None = None) -> Contents:
    """Returns the checkpoint at `location`, or if that has none of the `wanted` paths, the tree of Orbax's v1 API."""
    folder, only = locate(location) or (None, None)
    if folder is None or not orbax.matches(folder, only):
        raise CheckpointError(f"There is no Orbax checkpoint at {text_of(location)}. {_advice(folder, only)}")
    contents = contents_of(folder)
    if wanted is None or contents.find(wanted) is not None:
        return contents
    item = _v1_item(folder)
    return contents if item is None else contents_of(folder, item)


def _advice(folder: Folder | None, only: str | None) -> str:
    """Returns what to do about a location that is no Orbax checkpoint."""
    if folder is None:
        return "Check the path."
    children = [] if only else folder.listed()[1]
    steps = sorted(
        child for child in children if orbax.matches(folder, None, child) and _is_finished(folder, child)
    )
    if steps:
        return f"Name one of the checkpoints in it: {steps}."
    return "Check the path, or load another format with sx.plan."


def _v1_item(folder: Folder) -> str | None:
    """Returns the item in which Orbax's v1 API saved its tree, if it wrote the folder."""
    handlers = folder.json(STEP_FILE).get("item_handlers") if folder.has(STEP_FILE) else None
    if not isinstance(handlers, dict):
        return None
    for name in _V1_ITEMS:
        is_v1 = re.search(r"\.v1\.|\.V1Handler", str(handlers.get(name)))
        if is_v1 and orbax.holds_tree(folder, name):
            return name
    return None


def contents_of(folder: Folder, only_item: str | None = None) -> Contents:
    """Returns the checkpoint in `folder`. In a step of a `CheckpointManager`, each item's name leads its paths."""
    if UNFINISHED in posixpath.basename(folder.name) or not _is_finished(_step_of(folder), ""):
        raise CheckpointError(
            f"{folder.name} is what an unfinished save left behind. Restore an earlier checkpoint."
        )
    if orbax.holds_tree(folder, ""):
        items = [""]
    else:
        children = [child for child in folder.listed()[1] if only_item in (None, child)]
        items = sorted(child for child in children if orbax.holds_tree(folder, child))
    if not items:
        raise CheckpointError(f"{folder.name} holds no tree: there is no {TREE_FILE} in it or in its items.")
    contents = Contents(folder)
    with damage_reported(folder.name):
        for name in items:
            prefix = "" if items == [only_item or ONLY_ITEM] else name
            checksums_file = posixpath.join(name, CHECKSUMS_FILE)
            item = Item(folder, name, prefix)
            if folder.has(checksums_file) or (item.manifest is not None and item.manifest["version"] > 1):
                item.check(folder.json(checksums_file))
            contents.add(item, prefix)
    return contents


def _step_of(folder: Folder) -> Folder:
    """Returns the manager's step that the folder is an item of, or the folder. An item is as finished as its step."""
    if folder.has(STEP_FILE):
        return folder
    parent, _ = locate(posixpath.dirname(folder.name)) or (None, None)
    return parent if parent is not None and parent.has(STEP_FILE) else folder


def _is_finished(folder: Folder, subfolder: str) -> bool:
    """Returns whether a save has ended. It ends by renaming its folder or by adding a file, and notes the time."""
    name = subfolder or posixpath.basename(folder.name)
    step_file = posixpath.join(subfolder, STEP_FILE)
    if UNFINISHED in name or name.startswith(PREFIX):
        return False
    if folder.has(posixpath.join(subfolder, COMMIT_FILE)):
        return True
    if folder.name.startswith("gs://"):  # there Orbax always writes in place
        return False
    return not folder.has(step_file) or folder.json(step_file).get("commit_timestamp_nsecs", True) is not None


def _stored_names(description: LeafInfo, arrays: Mapping[str, StoredArray]) -> dict[str, str]:
    """Returns the stored name of each part of a leaf. Raises unless the arrays are as the description says."""
    parts = (WHOLE,) if description.packing is None else description.packing.parts
    base = description.path
    if joined(base, parts[0]) not in arrays or not base:
        base = joined(base, VALUE)
    names = {part: joined(base, part) for part in parts}
    first, *_ = (arrays[name] for name in names.values())  # raises if any part is missing
    plain = description.packing is None and not description.is_key and description.dtype != NUMBER
    if plain and (first.shape, first.dtype.name) != (description.shape, description.dtype):
        raise ValueError(
            f"{base} is {first.dtype.name}{first.shape}, not {description.dtype}{description.shape}"
        )
    return names
