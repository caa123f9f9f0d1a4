"""The last step of a save: checking that every chunk is there, and joining the processes' checksums."""

import collections
import json
from collections.abc import Mapping

from etils import epath

from shardax.errors import CheckpointError
from shardax.io.files.locations import locate
from shardax.io.formats import checksums
from shardax.io.formats.orbax.items import CHECKSUMS_FILE, Item
from shardax.io.formats.orbax.stored_arrays import damage_reported, folder_of, key_value_store

PART_PREFIX = f"{CHECKSUMS_FILE}.part-"
"""The files in which writers leave the checksums of their chunks."""

_ZARR_FILES = (".zarray", "zarr.json")


def seal(path: epath.Path) -> None:
    """Writes the checksums of the item at `path`, once Orbax has merged the files of its processes."""
    parts = [child for child in path.iterdir() if child.name.startswith(PART_PREFIX)]
    sums: dict[str, dict[str, str]] = collections.defaultdict(dict)
    with damage_reported(f"What was just written to {path}"):
        for part in parts:
            for name, found in json.loads(part.read_text()).items():
                sums[name] |= found
        folder, _ = locate(path) or (None, None)
        assert folder is not None
        item = Item(folder, "")
        keys = (key.decode() for key in key_value_store(folder, "", item.ocdbt).list().result())
        owners = {folder_of(name): name for name in item.arrays}
        written = collections.Counter(_array_of(key, owners) for key in keys if not key.endswith(_ZARR_FILES))
    chunks = {}
    for name, array in item.arrays.items():
        present = min(len(sums[name]), written[name])
        if present < array.chunk_count:
            raise CheckpointError(
                f"{name} has only {present} of its {array.chunk_count} chunks in "
                f"{path}, so nothing was saved. All processes need one shared folder; without one, use sx.records."
            )
        chunks[name] = "".join(sums[name][str(number)] for number in range(array.chunk_count))
    (path / CHECKSUMS_FILE).write_text(
        json.dumps({"metadata": checksums.of_json(item.described), "chunks": chunks})
    )
    for part in parts:
        part.unlink()


def _array_of(key: str, owners: Mapping[str, str]) -> str | None:
    """Returns the array that a chunk's key belongs to. Both may have slashes, and the key may be another's name."""
    while key := key.rpartition("/")[0]:
        if f"{key}/" in owners:
            return owners[f"{key}/"]
    return owners.get("/")
