"""Which files in a folder are its Orbax checkpoint, and which only lie beside that."""

import re

from shardax.io.files.folder import WritableFolder
from shardax.io.formats.orbax import AGGREGATE_FILE, COMMIT_FILE, ONLY_ITEM, STEP_FILE, TREE_FILE, holds_tree
from shardax.io.formats.orbax.items import CHECKSUMS_FILE

_FILES = (TREE_FILE, STEP_FILE, COMMIT_FILE, CHECKSUMS_FILE, "manifest.ocdbt", "_sharding", "_strings.json")
_FOLDERS = re.compile(r"ocdbt\.process_\w+|array_metadatas|descriptor")
_DATA_FILE = re.compile(r"d/[0-9a-f]{32}")
_ARRAY_MARKS = {".zarray", "zarr.json"}


def files_of_checkpoint(folder: WritableFolder) -> set[str]:
    """Lists the files that Orbax or shardax wrote as the checkpoint in `folder`. A step's items are among them."""
    files, subfolders = folder.listed()
    found = set(files).intersection(_FILES)
    if not folder.has(TREE_FILE) or not folder.has("manifest.ocdbt"):
        if AGGREGATE_FILE in files and holds_tree(folder, ""):
            found.add(AGGREGATE_FILE)
        for array in _arrays(folder, subfolders):
            found.update(folder.walk(array))
    found.update(filter(_DATA_FILE.fullmatch, folder.names("d")))
    for subfolder in {*filter(_FOLDERS.fullmatch, subfolders), *_items(folder)}:
        found.update(folder.walk(subfolder))
    return found


def _arrays(folder: WritableFolder, subfolders: list[str]) -> list[str]:
    """Lists the folders of the arrays that are stored each on their own. A user's own zarr array is none."""
    stored = [name for name in subfolders if _ARRAY_MARKS.intersection(folder.listed(name)[0])]
    if not folder.has(TREE_FILE):
        return stored if holds_tree(folder, "") else []
    entries = folder.json(TREE_FILE).get("tree_metadata", {}).values()
    leaves = {".".join(str(key["key"]) for key in entry["key_metadata"]) for entry in entries}
    return [name for name in stored if name in leaves]


def _items(folder: WritableFolder) -> list[str]:
    """Lists the items, if the folder is a manager's step."""
    if folder.has(TREE_FILE):
        return []
    handlers = folder.json(STEP_FILE).get("item_handlers") if folder.has(STEP_FILE) else None
    if isinstance(handlers, dict):
        return [name for name in folder.listed()[1] if name in handlers]
    return [ONLY_ITEM] if holds_tree(folder, ONLY_ITEM) else []
