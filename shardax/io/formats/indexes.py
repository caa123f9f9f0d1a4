"""Weights in several files, and the JSON index that gives each key's file."""

from collections.abc import Callable, Sequence

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder, is_inside
from shardax.io.formats.header_stream import each
from shardax.io.views.checkpoint import Entries, Extras
from shardax.io.views.view import View

FileReader = Callable[[str], dict[str, View]]


def is_index(name: str) -> bool:
    """Returns whether the name is that of an index, such as model.safetensors.index.json."""
    return name.endswith(".json") and ".index." in name


def weight_map_of(folder: Folder, index: str) -> dict[str, str]:
    """Returns the index's map from keys to files."""
    weight_map = folder.json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{folder.name}/{index} has no `weight_map` from keys to file names.")
    if outside := sorted(name for name in set(weight_map.values()) if not is_inside(name)):
        raise CheckpointError(f"{folder.name}/{index} names files outside its folder: {outside}.")
    return weight_map


def tensors_in(folder: Folder, name: str, read: FileReader) -> dict[str, View]:
    """Returns the tensors of one file, or of those that an index names."""
    if not is_index(name):
        return read(name)
    index = folder.file(name)
    weight_map = weight_map_of(folder, name)
    names = sorted(set(weight_map.values()))
    if missing := [shard for shard in names if not folder.has(shard)]:
        raise CheckpointError(f"{folder.name}/{name} names files that are missing: {missing}. Fetch them.")
    views, holders = merged(folder, names, read, weight_map)
    index.check_unchanged()  # or the files might be of two exports
    if absent := [key for key, shard in weight_map.items() if holders.get(key) != shard]:
        raise CheckpointError(
            f"{folder.name}/{name} is stale: {len(absent)} keys are not in the files that it names, "
            f"such as {absent[0]!r} in {weight_map[absent[0]]}. Fetch the checkpoint again."
        )
    return views


def merged(
    folder: Folder, names: Sequence[str], read: FileReader, weight_map: dict[str, str]
) -> tuple[dict[str, View], dict[str, str]]:
    """Returns the tensors of several files, and the file of each. Only the map can settle a key that is in two."""
    views: dict[str, View] = {}
    holders: dict[str, str] = {}
    extras = Extras()
    files = each(read, names, remote=not isinstance(folder, LocalFolder))
    for name, found in zip(names, files, strict=True):
        for key in found.keys() & views.keys():
            if key not in weight_map:
                raise CheckpointError(
                    f"{key!r} is in both {holders[key]} and {name} of {folder.name}. "
                    "Remove the stray file, or open the one that you mean."
                )
            if weight_map[key] != name:
                del found[key]
        views |= found
        holders |= dict.fromkeys(found, name)
        if isinstance(found, Entries):
            extras = found.extras.over(extras)
    return Entries(views, extras), holders
