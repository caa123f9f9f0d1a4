"""Which safetensors files of a folder hold its weights, and their tensors."""

import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder, is_inside
from shardax.io.formats.safetensors.header import read_header
from shardax.io.views.view import View

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"

OLD_DRAFTS = ".shardax-export-"
"""How version 0.1 named its drafts. One that was killed while it switched has its index point into one."""

_HEADER_THREADS = 16


def matches(folder: Folder, only: str | None) -> bool:
    """Whether the folder has safetensors files. Any single file is tried, so that the error can name its fault."""
    return only is not None or folder.has(INDEX) or bool(loose_files(folder))


def read(folder: Folder, only: str | None) -> dict[str, View]:
    """The tensors of a folder, or of `only` one of its files."""
    index = folder.file(INDEX) if only in (None, INDEX) and folder.has(INDEX) else None
    names, weight_map = _weight_files(folder, only)
    views: dict[str, View] = {}
    holders: dict[str, str] = {}
    for name, found in zip(names, _tensors(folder, names), strict=True):
        for key in found.keys() & views.keys():
            if weight_map is None or key not in weight_map:
                raise CheckpointError(
                    f"{key!r} is in both {holders[key]} and {name} of {folder.name}. "
                    "Remove the stray file, or open the one that you mean."
                )
            if weight_map[key] != name:
                del found[key]
        views |= found
        holders |= dict.fromkeys(found, name)
    if index is not None:
        index.check_unchanged()  # or the files might be of two exports
    if weight_map and (absent := [key for key, name in weight_map.items() if holders.get(key) != name]):
        raise CheckpointError(
            f"{folder.name}/{INDEX} is stale: {len(absent)} keys are not in the files that it names, "
            f"such as {absent[0]!r} in {weight_map[absent[0]]}. Fetch the checkpoint again."
        )
    return views


def loose_files(folder: Folder) -> list[str]:
    """Every safetensors file that is directly in the folder."""
    return [name for name in folder.names() if name.endswith(".safetensors")]


def weight_map_of(folder: Folder) -> dict[str, str]:
    """The index's map from keys to files."""
    weight_map = folder.json(INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{folder.name}/{INDEX} has no `weight_map` from keys to file names.")
    if outside := sorted(name for name in set(weight_map.values()) if not is_inside(name)):
        raise CheckpointError(f"{folder.name}/{INDEX} names files outside its folder: {outside}.")
    return weight_map


def side_folder(folder: Folder) -> Folder:
    """Where the config and the tokenizer that go with the weights are."""
    if (
        isinstance(folder, LocalFolder)
        and folder.has(INDEX)
        and any(name.startswith(OLD_DRAFTS) for name in folder.listed()[1])
    ):
        draft = posixpath.dirname(next(iter(weight_map_of(folder).values()), ""))
        if draft.startswith(OLD_DRAFTS) and folder.has(f"{draft}/config.json"):
            return folder.below(draft)
    return folder


def _weight_files(folder: Folder, only: str | None) -> tuple[list[str], dict[str, str] | None]:
    """The files that hold the weights, and the index's map from keys to them if it applies.

    As in transformers, which leaves stale indexes behind, model.safetensors comes before an index.
    With neither, every file counts.
    """
    if only not in (None, INDEX):
        return [str(only)], None
    if not folder.has(INDEX):
        return [SINGLE] if folder.has(SINGLE) else loose_files(folder), None
    weight_map = weight_map_of(folder)
    names = sorted(set(weight_map.values()))
    current = only == INDEX or SINGLE in names or any(name.startswith(OLD_DRAFTS) for name in names)
    if not current and folder.has(SINGLE):
        return [SINGLE], None
    if missing := [name for name in names if not folder.has(name)]:
        raise CheckpointError(f"{folder.name}/{INDEX} names files that are missing: {missing}. Fetch them.")
    return names, weight_map


def _tensors(folder: Folder, names: Sequence[str]) -> list[dict[str, View]]:
    def of_file(name: str) -> dict[str, View]:
        return read_header(folder.file(name), folder.meter)[0]

    if isinstance(folder, LocalFolder):  # parsing holds the GIL, so threads would only slow it
        return list(map(of_file, names))
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        return list(pool.map(of_file, names))
