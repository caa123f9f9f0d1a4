"""Orbax checkpoints, ours and stock. Telling one from other folders imports neither Orbax nor JAX."""

from shardax.io.files.folder import Folder
from shardax.io.views.checkpoint import Checkpoint

TREE_FILE, STEP_FILE, COMMIT_FILE = "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"


def matches(folder: Folder, only: str | None = None, subfolder: str = "") -> bool:
    """Whether the folder is a checkpoint, an item of one, or a manager's step."""
    return only is None and not {TREE_FILE, STEP_FILE}.isdisjoint(folder.listed(subfolder)[0])


def read(folder: Folder, only: str | None) -> Checkpoint:
    """One view for each array and number, under its canonical path. A PRNG key is its uint32 data."""
    from shardax.io.formats.orbax.contents import contents_of

    return contents_of(folder).checkpoint()
