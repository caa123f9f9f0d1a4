"""An Orbax checkpoint's table of contents, ours or stock, read without any payload."""

import collections
import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from shardax.errors import CheckpointError, ShardaxError, VersionError
from shardax.io.files.folder import ORBAX_FILES
from shardax.io.files.publisher import replacement_of
from shardax.io.formats.leaf_info import NUMBER, VALUE, LeafInfo, joined
from shardax.layouts.targets import WHOLE
from shardax.quant.packed import PackedArray

VERSION = 1
TREE_FILE, STEP_FILE = ORBAX_FILES

_MANIFEST = "shardax"
_ONLY_ITEM = "default"  # what a CheckpointManager calls an item that has no name

PathLike = str | os.PathLike[str]


@dataclass
class Contents:
    """The leaves of a checkpoint.

    Attributes:
        descriptions: By canonical path and by alias.
        names: For each canonical path, the stored name of each part.
        stores: Each stored array, opened, by name.
        strings: Each stored string, by name.
        stock: Whether it lacks our metadata, so that ties and trainability are unknown.
    """

    path: epath.Path
    descriptions: dict[str, LeafInfo] = field(default_factory=dict)
    names: dict[str, dict[str, str]] = field(default_factory=dict)
    stores: dict[str, ts.TensorStore] = field(default_factory=dict)
    strings: dict[str, str] = field(default_factory=dict)
    stock: bool = False

    def find(self, paths: Iterable[str]) -> LeafInfo | None:
        """The leaf at the first of `paths` that is stored."""
        return next((self.descriptions[path] for path in paths if path in self.descriptions), None)

    def parts(self, description: LeafInfo) -> dict[str, ts.TensorStore]:
        """The array of each part of a leaf."""
        return {part: self.stores[name] for part, name in self.names[description.path].items()}

    def abstract_packed(self, description: LeafInfo, dtype: Any) -> PackedArray:
        """A packed leaf that computes in `dtype`, with shapes for its parts."""
        packing, stores = description.packing, self.parts(description)
        assert packing is not None
        parts: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(store.shape, store.dtype.numpy_dtype) for name, store in stores.items()
        }
        return PackedArray(
            **parts, format=packing.format, dtype=jnp.dtype(dtype), transposed=packing.transposed
        )


def manifest_of(descriptions: Iterable[LeafInfo]) -> dict[str, Any]:
    """What is stored as Orbax's `custom_metadata`."""
    return {
        _MANIFEST: {"version": VERSION, "leaves": [description.to_json() for description in descriptions]}
    }


def absolute(path: PathLike) -> epath.Path:
    """`path` as Orbax wants it. A link gives its folder, as renaming would move the link alone."""
    if not isinstance(path, (str, os.PathLike)):
        raise CheckpointError(
            f"The first argument is the checkpoint's path, but got a {type(path).__name__}."
        )
    text = os.fspath(path)
    if "://" in text:
        return epath.Path(text)
    text = os.path.abspath(os.path.expanduser(text))
    return epath.Path(os.path.realpath(text) if os.path.islink(text) else text)


def holds_checkpoint(path: epath.Path) -> bool:
    return (path / TREE_FILE).exists() or (path / STEP_FILE).exists()


def open_folder(location: PathLike) -> Contents:
    """The checkpoint at `location`. In a step of a `CheckpointManager`, each item's name leads its paths."""
    path = absolute(location)
    if not path.exists() and replacement_of(path).exists():
        path = replacement_of(path)  # an overwrite was cut short between its two renames
    if not path.exists() or not holds_checkpoint(path):
        children = (child for child in path.iterdir() if child.is_dir()) if path.is_dir() else ()
        steps = sorted(child.name for child in children if holds_checkpoint(child) and _is_finished(child))
        advice = f"Name one of the checkpoints in it: {steps}." if steps else "Check the path."
        raise CheckpointError(f"There is no Orbax checkpoint at {path}. {advice}")
    if not _is_finished(path):
        raise CheckpointError(
            f"{path} is what an unfinished save left behind. Restore an earlier checkpoint."
        )
    items = {"": path}
    if not (path / TREE_FILE).exists():
        items = {
            child.name: child
            for child in sorted(path.iterdir())
            if child.is_dir() and (child / TREE_FILE).exists()
        }
        if not items:
            raise CheckpointError(f"{path} holds no tree: there is no {TREE_FILE} in it or in its items.")
    folder = Contents(path)
    with damage_reported(path):
        for name, item in items.items():
            _add_item(folder, item, "" if list(items) == [_ONLY_ITEM] else name)
    return folder


@contextlib.contextmanager
def damage_reported(subject: object) -> Iterator[None]:
    """Turns what JSON and TensorStore raise about stored data into a `CheckpointError`."""
    try:
        yield
    except ShardaxError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        cause = str(error).partition(" [")[0]  # TensorStore appends its whole spec
        raise CheckpointError(
            f"{subject} is damaged or incomplete ({type(error).__name__}: {cause}). Copy it again, or "
            "restore an earlier checkpoint."
        ) from error


def _is_finished(path: epath.Path) -> bool:
    """A local save ends by renaming its folder, and a remote one by adding a file."""
    if "://" in str(path):
        return ocp.path.step.is_path_finalized(path)
    return ocp.utils.TMP_DIR_SUFFIX not in path.name


def _add_item(folder: Contents, item: epath.Path, prefix: str) -> None:
    metadata = json.loads((item / TREE_FILE).read_text())
    manifest = _checked_manifest(metadata.get("custom_metadata"), item)
    entries = {
        tuple(key["key"] for key in entry["key_metadata"]): entry["value_metadata"]["value_type"]
        for entry in metadata["tree_metadata"].values()
        if not entry["value_metadata"]["skip_deserialize"]
    }
    if "string" in entries.values():
        strings = json.loads((item / "_strings.json").read_text())
        folder.strings |= {joined(prefix, name): text for name, text in strings.items()}
    kinds = {".".join(keys): kind for keys, kind in entries.items() if kind != "string"}
    stores = _opened(item, kinds, metadata)
    folder.stores |= {joined(prefix, name): store for name, store in stores.items()}
    if manifest is None:
        described, folder.stock = _inferred(entries, stores), True
    else:
        descriptions = map(LeafInfo.from_json, manifest["leaves"])
        described = [(description, _stored_names(description, stores)) for description in descriptions]
    for description, names in described:
        description = description.under(prefix)
        folder.descriptions |= dict.fromkeys(description.paths, description)
        folder.names[description.path] = {part: joined(prefix, name) for part, name in names.items()}
        if manifest is None:  # a key of the user's may be called "value" too
            folder.descriptions.setdefault(joined(prefix, names[WHOLE]), description)


def _checked_manifest(custom: Any, item: epath.Path) -> Mapping[str, Any] | None:
    manifest = custom.get(_MANIFEST) if isinstance(custom, dict) else None
    if manifest is not None and manifest["version"] > VERSION:
        raise VersionError(
            f"{item} has shardax metadata of version {manifest['version']}, but this release reads up to "
            f"version {VERSION}. Upgrade shardax."
        )
    return manifest


def _opened(item: epath.Path, names: Iterable[str], metadata: Mapping[str, Any]) -> dict[str, ts.TensorStore]:
    ocdbt = metadata.get("use_ocdbt")
    ocdbt = ocp.type_handlers.is_ocdbt_checkpoint(item) if ocdbt is None else ocdbt
    context = ocp.type_handlers.get_ts_context(use_ocdbt=ocdbt)
    # Old releases of Orbax left out chunks of zeros. Elsewhere a missing chunk is damage.
    complete = metadata.get("store_array_data_equal_to_fill_value", False)
    opening = {}
    for name in names:
        info = ocp.type_handlers.ParamInfo(
            name=name, parent_dir=item, use_zarr3=metadata.get("use_zarr3", False), ts_context=context
        )
        spec = ocp.type_handlers.get_json_tspec_read(info, ocdbt, raise_array_data_missing_error=complete)
        opening[name] = ts.open(ts.Spec(spec), open=True, read=True, context=context)
    return {name: store.result() for name, store in opening.items()}


def _stored_names(description: LeafInfo, stores: Mapping[str, ts.TensorStore]) -> dict[str, str]:
    parts = (WHOLE,) if description.packing is None else description.packing.parts
    base = description.path
    if joined(base, parts[0]) not in stores or not base:
        base = joined(base, VALUE)
    names = {part: joined(base, part) for part in parts}
    first = [stores[name] for name in names.values()][0]  # noqa: RUF015 - every part must be there
    plain = description.packing is None and not description.is_key and description.dtype != NUMBER
    if plain and (first.shape, first.dtype.name) != (description.shape, description.dtype):
        raise ValueError(
            f"{base} is {first.dtype.name}{first.shape}, not {description.dtype}{description.shape}"
        )
    return names


def _inferred(
    entries: Mapping[tuple[str, ...], str], stores: Mapping[str, ts.TensorStore]
) -> list[tuple[LeafInfo, dict[str, str]]]:
    """The leaves of a stock checkpoint, which knows no ties and no trainability."""
    below = collections.Counter(keys[:depth] for keys in entries for depth in range(len(keys)))
    described = []
    for keys, kind in entries.items():
        if kind != "string":
            name = ".".join(keys)
            boxed = keys[-1] == VALUE and below[keys[:-1]] == 1
            dtype = NUMBER if kind == "scalar" else jnp.dtype(stores[name].dtype.numpy_dtype).name
            description = LeafInfo(".".join(keys[:-1]) if boxed else name, stores[name].shape, dtype)
            described.append((description, {WHOLE: name}))
    return described
