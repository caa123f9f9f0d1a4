"""Writing a checkpoint's views as an Orbax checkpoint or as rank records, with no model and no device."""

import dataclasses
import functools
import uuid
from collections.abc import Mapping

import numpy as np
import orbax.checkpoint as ocp

from shardax.aliases import Tree
from shardax.errors import CheckpointError, DtypeMismatchError, RecordError
from shardax.geometry.intervals import even_interval
from shardax.io.files.file import Meter
from shardax.io.files.folder import Folder
from shardax.io.files.locations import PathLike, destination
from shardax.io.files.publisher import published
from shardax.io.files.switch import PREFIX, switched
from shardax.io.formats.leaf_info import VALUE, DescribedCheckpoint, LeafInfo, Packing, joined
from shardax.io.formats.orbax.items import manifest_of
from shardax.io.formats.orbax.logical_writer import snapshot_of
from shardax.io.formats.records import rank_file
from shardax.io.formats.records.record import DTYPES, Record
from shardax.io.transfer.loader import part_views
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.joined import concatenate
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View
from shardax.state.save import save_stored


def to_orbax(
    source: Checkpoint, views: Mapping[str, View], path: PathLike, overwrite: bool, progress: Progress
) -> None:
    """Writes `views`, which are entries of `source` or their conversions, a few chunks at a time."""
    parts = {key: part_views(view) for key, view in views.items()}
    total = sum(part.size * part.dtype.itemsize for by_name in parts.values() for part in by_name.values())
    with reporter(progress, total, "Converting") as report:
        done = 0

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            report(done, str(path))

        scalars = source.scalars
        leaves: dict[str, object] = {}
        for key in list(scalars):
            if isinstance(scalars[key], str):  # a string is a leaf, and the other scalars go in the manifest
                leaves[key] = scalars.pop(key)
        for key, by_name in parts.items():
            for name, part in by_name.items():
                leaves[joined(key or VALUE, name)] = snapshot_of(part, key, advance)
        manifest = manifest_of([_described(source, key, view) for key, view in views.items()], scalars)
        save_stored(path, lambda: ocp.args.PyTreeSave(_nested(leaves), custom_metadata=manifest), overwrite)


def to_records(
    source: Checkpoint,
    views: Mapping[str, View],
    folder: PathLike,
    *,
    world: int,
    rank: int | None,
    save_id: str | None,
    overwrite: bool,
    progress: Progress,
) -> None:
    """Writes a file for each rank, or adds that of `rank`, one record at a time."""
    packed = [key for key, view in views.items() if view.format]
    if packed:
        raise DtypeMismatchError(
            f"A record is dense, but {len(packed)} entries are not, such as {packed[:3]}. Unpack them with "
            "--dequantize, leave them out with --ignore, or convert to Orbax."
        )
    scalars = source.scalars
    save_id = save_id or _default_save_id(source, rank)
    ranks = range(world) if rank is None else [rank]

    def records(rank: int) -> list[Record]:
        return [_record(source, key, view, rank, world, save_id) for key, view in views.items()]

    target = destination(folder)
    nbytes = sum(record.values.size * record.dtype.itemsize for record in records(ranks[0]))
    with reporter(progress, nbytes * len(ranks), "Converting") as report:
        if rank is not None:
            _replaced(switched(target), rank, overwrite)
            rank_file.write_rank(f"{target.name}/{_file_name(rank)}", records(rank), scalars)
            report(nbytes, _file_name(rank))
            return
        replaced = functools.partial(_replaced, rank=None, overwrite=overwrite)
        with published(target, replaced=replaced, entries=(_file_name(0),)) as draft:
            for file_rank in ranks:
                rank_file.write_file(draft.folder, _file_name(file_rank), records(file_rank), scalars)
                report(nbytes * (file_rank + 1), _file_name(file_rank))


def _default_save_id(source: Checkpoint, rank: int | None) -> str:
    """Returns the source's own save id, or a new one if all ranks are written now."""
    if isinstance(source, DescribedCheckpoint) and source.save_id:
        return source.save_id
    if rank is not None:
        raise RecordError(
            f"Ranks that are written one by one need a name for their save, and {source.name} has none. "
            "Give them all the same --save-id."
        )
    return uuid.uuid4().hex


def _file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _replaced(folder: Folder, rank: int | None, overwrite: bool) -> list[str]:
    """Returns the files of an older set, which may have had other names and another number of ranks."""
    files, subfolders = folder.listed()
    if rank is None:
        names = [name for name in (*files, *subfolders) if not name.startswith(PREFIX)]
    else:
        names = [name for name in files if name == _file_name(rank)]
    for name in names:
        try:
            rank_file.records_in(folder.file(name), folder.meter)
        except CheckpointError:
            raise CheckpointError(
                f"{folder.name}/{name} is no file of rank records, so its folder is left alone. Choose another folder."
            ) from None
        if not overwrite:
            raise CheckpointError(f"{folder.name}/{name} exists already. Pass --force to replace it.")
    return names


def _record(source: Checkpoint, key: str, view: View, rank: int, world: int, save_id: str) -> Record:
    replicated = view.dtype.name not in DTYPES or not view.size  # such as a step count or a PRNG key
    pieces = [view.reshape(view.size)]
    if not replicated:
        start, stop = even_interval(view.size, world, rank)
        pieces = [pieces[0][start:stop]] if start < stop else []
        shard_length = -(-view.size // world)
        padding = shard_length - (stop - start)
        if padding:
            pieces.append(ArrayTensor("padding", np.zeros(padding, view.dtype), Meter()))
    known = _stored_description(source, key)
    return Record(
        path=key,
        aliases=known.aliases if known else (),
        trainable=bool(known.trainable) if known else not replicated,  # a file of weights holds parameters
        shape=view.shape,
        dtype=view.dtype,
        values=concatenate(pieces, 0),
        replicated=replicated,
        rank=rank,
        world=world,
        save_id=save_id,
    )


def _stored_description(source: Checkpoint, key: str) -> LeafInfo | None:
    return source.descriptions.get(key) if isinstance(source, DescribedCheckpoint) else None


def _described(source: Checkpoint, key: str, view: View) -> LeafInfo:
    """Returns what `source` says of the entry, with the dtype and the packing that it has now."""
    known = _stored_description(source, key)
    if known and (view.dtype, view.format) == (source[key].dtype, source[key].format):
        return known
    described = dataclasses.replace(known or LeafInfo(key, view.shape, ""), dtype=view.dtype.name)
    if not isinstance(view, PackedView):
        return described
    return dataclasses.replace(described, packing=Packing.of(view.abstract()), trainable=False)


def _nested(leaves: Mapping[str, object]) -> dict[str, Tree]:
    """Nests the leaves by their dotted keys. Nesting stops at a prefix that is a key itself, or has an empty step."""
    tree: dict[str, Tree] = {}
    for key, leaf in leaves.items():
        steps = key.split(".")
        node = tree
        depth = 0
        while depth < len(steps) - 1 and all(steps) and ".".join(steps[: depth + 1]) not in leaves:
            node = node.setdefault(steps[depth], {})
            depth += 1
        node[".".join(steps[depth:])] = leaf
    return tree
