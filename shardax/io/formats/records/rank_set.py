"""A complete set of rank records: as logical tensors, and cut again for another number of ranks."""

import dataclasses
import math
import os
from collections.abc import Iterable

import numpy as np

from shardax.errors import CheckpointError, DeviceMismatchError, RecordError
from shardax.geometry.box import Box
from shardax.geometry.intervals import even_interval
from shardax.io.files.file import Meter
from shardax.io.files.folder import Folder
from shardax.io.files.locations import locate, text_of
from shardax.io.formats.leaf_info import DescribedCheckpoint, LeafInfo
from shardax.io.formats.records.rank_file import records_in, scalars_in
from shardax.io.formats.records.record import Record, check_rank, disagreement, listed
from shardax.io.formats.safetensors.reader import loose_files
from shardax.io.transfer.read_path import read_into
from shardax.io.views.checkpoint import Checkpoint, Extras
from shardax.io.views.joined import concatenate
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Record]


_PARAMETER_FIELDS = ("aliases", "shape", "dtype", "trainable", "replicated")


def open_records(folder: Folder, only: str | None) -> Checkpoint:
    """Returns the logical tensors of a folder that holds one file for each rank."""
    meter = folder.meter
    views = {}
    descriptions = {}
    for ranks in _complete(_in_folder(folder, only, meter)):
        first = ranks[0]
        padded = _flattened(ranks, meter)
        views[first.path] = padded[: math.prod(first.shape)].reshape(first.shape)
        descriptions[first.path] = LeafInfo(
            first.path, first.shape, first.dtype.name, first.aliases, first.trainable
        )
    checkpoint = DescribedCheckpoint(
        views, name=f"{folder.name}/{only}" if only else folder.name, meters=[meter]
    )
    checkpoint.descriptions = descriptions
    checkpoint.save_id = first.save_id
    file = folder.file(only or loose_files(folder)[0])
    checkpoint._extras = Extras(read_scalars=lambda: scalars_in(file))
    return checkpoint


def repartition(source: Source, rank: int, world: int) -> list[Record]:
    """Returns the records of `rank` among `world`, from a complete set for any other number of ranks.

    Only the overlaps are read, and the padding is zero. No mesh is needed.

    Args:
        source: A folder of record files, or files and records. Records in memory must all be on one
            device, where the new ones will be too.
        rank: The new rank whose records are returned.
        world: How many new ranks there are.

    Raises:
        RecordError: if a rank is missing, repeated or foreign, or the records are from different saves.
    """
    check_rank(rank, world, "repartition")
    meter = Meter()
    complete = _complete(_collected(source, meter))
    for ranks in complete:
        others = [record for record in ranks if record.device != ranks[0].device]
        if others:
            other = others[0]
            raise DeviceMismatchError(
                f"{other.path} is on {ranks[0].device or 'the host'} for rank 0 and on "
                f"{other.device or 'the host'} for rank {other.rank}. "
                "Bring them together with record.to(device)."
            )
    records = []
    for ranks in complete:
        first = ranks[0]
        if first.replicated:
            records.append(dataclasses.replace(first, rank=rank, world=world).to(first.device))
            continue
        size = math.prod(first.shape)
        start, stop = even_interval(size, world, rank)
        values = np.zeros(-(-size // world), first.dtype)
        read_into(_flattened(ranks, meter), Box((start,), (stop - start,)), values[: stop - start])
        records.append(dataclasses.replace(first, rank=rank, world=world, values=values).to(first.device))
    return records


def _collected(source: Source, meter: Meter) -> list[Record]:
    records: list[Record] = []
    entries = source if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    for entry in entries:
        if not isinstance(entry, (str, os.PathLike)):
            records += listed([entry])
            continue
        found = locate(entry)
        if found is None:
            raise CheckpointError(f"{text_of(entry)} cannot be read: there is no such file or folder.")
        records += _in_folder(*found, meter)
    if not records:
        raise RecordError(f"There are no records in {source!r}. Name a folder of their .safetensors files.")
    return records


def _in_folder(folder: Folder, only: str | None, meter: Meter) -> list[Record]:
    names = [only] if only else loose_files(folder)
    return [record for name in names for record in records_in(folder.file(name), meter)]


def _complete(records: list[Record]) -> list[list[Record]]:
    """Returns each parameter's records in the order of their ranks, if every one has them all."""
    first = records[0]
    by_path: dict[str, dict[int, Record]] = {}
    for record in records:
        ranks = by_path.setdefault(record.path, {})
        peer = next(iter(ranks.values()), record)
        of_save = {"save_id": first.save_id, "world": first.world}
        of_parameter = {name: getattr(peer, name) for name in _PARAMETER_FIELDS}
        if error := disagreement(record, of_save, f"rank {first.rank}"):
            raise error
        if error := disagreement(record, of_parameter, f"rank {peer.rank}"):
            raise error
        if record.rank in ranks:
            raise RecordError(f"Rank {record.rank} has two records of {record.path}. Remove the copy.")
        ranks[record.rank] = record
    for path, ranks in by_path.items():
        if len(ranks) < first.world:
            missing = next(rank for rank in range(first.world) if rank not in ranks)
            raise RecordError(
                f"{path} has records of {len(ranks)} of its {first.world} ranks, and none of rank {missing}. "
                "Bring the files of all ranks together."
            )
    return [[ranks[rank] for rank in range(first.world)] for ranks in by_path.values()]


def _flattened(ranks: list[Record], meter: Meter) -> View:
    """Returns the flat parameter, followed by its padding."""
    if ranks[0].replicated:
        ranks = ranks[:1]
    views = []
    for record in ranks:
        if isinstance(record.values, View):
            views.append(record.values)
        else:
            views.append(ArrayTensor(record.path, record.values, meter))
    return concatenate(views, 0)
