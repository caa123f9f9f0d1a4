"""Rank records: each rank's flat pieces in a file of its own. Telling them from other files imports no JAX."""

from shardax.io.files.folder import Folder
from shardax.io.formats.indexes import is_index
from shardax.io.formats.safetensors import reader
from shardax.io.formats.safetensors.header import read_header
from shardax.io.formats.weight_names import names_of
from shardax.io.views.checkpoint import Checkpoint

RECORDS_KEY = "shardax.records"
"""The metadata entry that marks a file of rank records."""


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the files are rank records, as their metadata says."""
    names = reader.loose_files(folder) if only is None else [only]
    if not names:
        return False
    if only and is_index(only):
        return False
    if not only and any(map(names_of, folder.names())):  # a model under its usual name comes first
        return False
    _, metadata = read_header(folder.file(names[0]), folder.meter)
    # A file whose mark is damaged must not pass for one of plain tensors.
    is_like_records = any(
        str(text).startswith('{"version": ') and '"save_id": ' in str(text) for text in metadata.values()
    )
    return RECORDS_KEY in metadata or is_like_records


def read(folder: Folder, only: str | None) -> Checkpoint:
    """Returns the logical tensors of a folder that holds one file for each rank."""
    from shardax.io.formats.records.rank_set import open_records

    return open_records(folder, only)
