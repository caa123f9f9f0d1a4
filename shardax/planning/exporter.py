"""Writing an export as safetensors, with its config and side files."""

import collections
import logging
import os
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from shardax import distributed
from shardax.errors import CheckpointError, ConfigError, ExportError, ShardaxError, raise_all
from shardax.io.files.file import checksum
from shardax.io.files.folder import Folder, WritableFolder
from shardax.io.files.locations import PathLike, destination
from shardax.io.files.publisher import published
from shardax.io.files.switch import switched
from shardax.io.formats.safetensors.header import SHARD_BYTES
from shardax.io.formats.safetensors.shard_files import ShardFiles
from shardax.io.formats.weight_names import ADAPTER, DIFFUSERS, OLD_DRAFTS, WeightNames, names_of
from shardax.io.transfer.copies import sharing_groups
from shardax.io.transfer.loader import fingerprint
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.saver import Group, Outgoing, save
from shardax.io.transfer.write_path import coverage
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import Tensor, View
from shardax.planning.export_folders import Files, SmallFiles, files_beside, replaced_weights
from shardax.planning.inverse import Inverse

logger = logging.getLogger("shardax")


def write(
    invert: Callable[[], Inverse],
    folder: PathLike,
    files: Files | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = None,
) -> None:
    """Writes and publishes the export that `invert` describes. Every process must call it."""
    with distributed.together(), jax.set_mesh(None):
        inverse = invert()
        target = _folder_at(folder)
        if not isinstance(shard_bytes, int) or shard_bytes < 1:
            raise ConfigError(f"`shard_bytes` must be a positive integer, but got {shard_bytes!r}.")
        tensors = [tensor for view in inverse.stored.values() for tensor in view.tensors]
        _check_keys(tensors)
        groups = sharing_groups(inverse.outgoing, lambda outgoing: (outgoing.path, *outgoing.view.tensors))
        overlaps = _checked_coverage(groups)
        _check_processes_agree(inverse, tensors, shard_bytes)
        constants = _constants(inverse)
        bundles = _bundles(tensors, groups, constants, target.streams)

        is_leader = distributed.process_index() == 0
        old = switched(target)
        names = _names(inverse.source, old)
        small_files = files_beside(inverse, old, files, names) if is_leader else SmallFiles({}, set(), {})
        with published(
            target,
            replaced=lambda old: replaced_weights(inverse, old, names) | small_files.stale,
            verify=lambda _: shards.verify(),
            entries=(names.index, names.single),
            error=ExportError,
        ) as draft:
            with ShardFiles(target, draft, bundles, constants, inverse.scalars, shard_bytes, names) as shards:
                work = [
                    Group(group, twice, shards.writer_of(group[0].view.tensors[0]))
                    for group, twice in zip(groups, overlaps, strict=True)
                ]
                with reporter(progress, sum(group.nbytes for group in work), "Exporting") as report:
                    save(work, shards.write, report)
            for name, content in small_files.files.items():
                draft.folder.write(name, content)
            if is_leader and names.stem != ADAPTER:  # PEFT reads no index
                draft.folder.write(names.index, shards.index(small_files.metadata))
        if is_leader:
            _remove_old_drafts(target)
    logger.debug("exported %d tensors to %s", len(tensors), target.name)


def _bundles(
    tensors: Sequence[Tensor],
    groups: Sequence[Sequence[Outgoing]],
    constants: Iterable[Tensor],
    streams: bool,
) -> list[list[Tensor]]:
    """Returns the tensors in lists that must each share a file."""
    if not streams:
        return [[tensor] for tensor in tensors]
    bundles = []
    for group in groups:  # an upload has one writer, so what is filled together shares a file
        filled = [tensor for outgoing in group for tensor in outgoing.view.tensors]
        bundles.append(list(dict.fromkeys(filled)))
    bundles[-1] += constants
    return bundles


def _remove_old_drafts(folder: WritableFolder) -> None:
    _, subfolders = folder.listed()
    for name in subfolders:
        if name.startswith(OLD_DRAFTS):
            folder.remove(name)


def _folder_at(location: PathLike) -> WritableFolder:
    try:
        target = destination(location)
    except CheckpointError as error:
        raise ExportError(str(error)) from error
    if target.name.endswith(".safetensors") and not os.path.isdir(target.name):
        raise ExportError(
            f"An export needs a folder, but {location} is named like a file. Leave the suffix out."
        )
    return target


def _names(source: Checkpoint, folder: Folder) -> WeightNames:
    """Returns the source's file names. Without any, it takes diffusers' in a folder of theirs, else transformers'."""
    if source_names := names_of(source._entry or ""):
        return source_names
    is_component = any(found.stem == DIFFUSERS for found in map(names_of, folder.names()) if found)
    return WeightNames(DIFFUSERS) if is_component else WeightNames()


def _constants(inverse: Inverse) -> dict[Tensor, np.ndarray]:
    """Returns the values of the tensors that packed weights imply, and that no array fills."""
    filled = {tensor for outgoing in inverse.outgoing for tensor in outgoing.view.tensors}
    values = {}
    for view in inverse.stored.values():
        if not isinstance(view, PackedView):
            continue
        for constant in view.constants:
            if constant.tensor not in filled:
                values[constant.tensor] = constant.values()
    return values


def _check_processes_agree(inverse: Inverse, tensors: Sequence[Tensor], shard_bytes: int) -> None:
    if distributed.process_count() > 1:
        sources = [outgoing.array for outgoing in inverse.outgoing if isinstance(outgoing.array, View)]
        headers = repr([shard_bytes, *((t.key, t.shape, t.dtype.name) for t in tensors)])
        distributed.agree(checksum(headers.encode()) + fingerprint(sources), "what they export")


def _check_keys(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise ExportError("There is no tensor to export.")
    counts = collections.Counter(["__metadata__", *(tensor.key for tensor in tensors)])
    if taken := [key for key, count in counts.items() if count > 1]:
        raise ExportError(f"The keys {taken} would each be in the header twice. Rename them.")


def _checked_coverage(groups: Sequence[Sequence[Outgoing]]) -> list[bool]:
    """Returns whether each group covers an element twice. Raises if one leaves any uncovered."""
    problems: list[ShardaxError] = []
    overlaps = []
    for group in groups:
        uncovered, twice = coverage([outgoing.view for outgoing in group])
        overlaps.append(twice)
        problems += [
            ExportError(
                f"{count} of the {view.size} elements of {view.tensors[0].key!r} are in no parameter: "
                f"{sorted({outgoing.path for outgoing in group})} take only the rest. Add a rule for them."
            )
            for view, count in uncovered.items()
        ]
    raise_all(problems)
    return overlaps
