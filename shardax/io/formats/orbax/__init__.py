"""Orbax checkpoints, whether shardax or stock Orbax wrote them. Recognising one imports neither Orbax nor JAX."""

import posixpath

from shardax.io.files.folder import Folder
from shardax.io.formats import flax_msgpack
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Checkpoint

TREE_FILE = "_METADATA"
STEP_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"


AGGREGATE_FILE = "checkpoint"
"""The msgpack file in which old releases kept the tree, and the leaves that had no folder of their own."""

ONLY_ITEM = "default"
"""What a CheckpointManager calls an item that has no name."""


def matches(folder: Folder, only: str | None = None, subfolder: str = "") -> bool:
    """Returns whether the folder is a checkpoint, an item of one, or a manager's step."""
    if only is not None:
        return False
    files, folders = folder.listed(subfolder)
    if not {TREE_FILE, STEP_FILE}.isdisjoint(files):
        return True
    # Old releases of Orbax wrote neither file.
    items = []
    if AGGREGATE_FILE in files:
        items.append(subfolder)
    if ONLY_ITEM in folders:
        items.append(posixpath.join(subfolder, ONLY_ITEM))
    return any(holds_tree(folder, item) for item in items) and not holds_weights(folder)


def holds_tree(folder: Folder, subfolder: str) -> bool:
    """Returns whether the subfolder is one stored tree."""
    if folder.has(posixpath.join(subfolder, TREE_FILE)):
        return True
    # TensorFlow has a text file of the aggregate file's name, so the content decides.
    aggregate = posixpath.join(subfolder, AGGREGATE_FILE)
    return folder.has(aggregate) and flax_msgpack.matches(folder, aggregate)


def read(folder: Folder, only: str | None) -> Checkpoint:
    """Returns one view for each array and number, under its canonical path. A PRNG key is its uint32 data."""
    from shardax.io.formats.orbax.contents import contents_of

    return contents_of(folder).checkpoint()
