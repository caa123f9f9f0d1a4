"""Writing an export as safetensors, with its config and side files."""

import collections
import contextlib
import json
import logging
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from shardax import distributed
from shardax.errors import CheckpointError, ConfigError, ExportError, ShardaxError, raise_all
from shardax.io.files.file import checksum
from shardax.io.files.folder import Folder, WritableFolder, is_inside
from shardax.io.files.locations import PathLike, destination
from shardax.io.files.publisher import published
from shardax.io.files.switch import PREFIX, switched
from shardax.io.formats import orbax, side_files
from shardax.io.formats.safetensors.reader import INDEX, OLD_DRAFTS, SINGLE
from shardax.io.formats.safetensors.shard_files import ShardFiles, weights_in
from shardax.io.schemes.registry import settings_in, with_settings
from shardax.io.transfer.copies import sharing_groups
from shardax.io.transfer.loader import fingerprint
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.saver import Group, Outgoing, save
from shardax.io.transfer.write_path import coverage
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View
from shardax.planning.inverse import Inverse

logger = logging.getLogger("shardax")

Files = Mapping[str, bytes | os.PathLike[str]]


def write(
    invert: Callable[[], Inverse], folder: PathLike, files: Files | None, shard_bytes: int, progress: Progress
) -> None:
    """Writes and publishes the export that `invert` describes. Every process must call it."""
    with distributed.together(), jax.set_mesh(None):
        inverse, target = invert(), export_folder(folder)
        if not isinstance(shard_bytes, int) or shard_bytes < 1:
            raise ConfigError(f"`shard_bytes` must be a positive integer, but got {shard_bytes!r}.")
        tensors = [tensor for view in inverse.stored.values() for tensor in view.tensors]
        _check_keys(tensors)
        groups = sharing_groups(inverse.outgoing, lambda outgoing: (outgoing.path, *outgoing.view.tensors))
        overlaps = _checked_coverage(groups)
        if distributed.process_count() > 1:
            sources = [outgoing.array for outgoing in inverse.outgoing if isinstance(outgoing.array, View)]
            headers = repr([shard_bytes, *((t.key, t.shape, t.dtype.name) for t in tensors)])
            distributed.agree(checksum(headers.encode()) + fingerprint(sources), "what they export")
        packed = (view for view in inverse.stored.values() if isinstance(view, PackedView))
        constants = {constant.tensor: constant.values() for view in packed for constant in view.constants}
        bundles = [[tensor] for tensor in tensors]
        if target.streams:
            bundles = [list(dict.fromkeys(t for o in group for t in o.view.tensors)) for group in groups]
            bundles[-1] += constants
        beside, carried = (
            _beside(inverse, switched(target), files) if distributed.process_index() == 0 else ({}, {})
        )

        with published(
            target,
            replaced=lambda old: _replaced(inverse, old, carried),
            verify=lambda _: shards.verify(),
            entries=(INDEX, SINGLE),
            error=ExportError,
        ) as draft:
            with ShardFiles(target, draft, bundles, constants, shard_bytes) as shards:
                work = [
                    Group(group, twice, shards.writer_of(group[0].view.tensors[0]))
                    for group, twice in zip(groups, overlaps, strict=True)
                ]
                with reporter(progress, sum(group.nbytes for group in work), "Exporting") as report:
                    save(work, shards.write, report)
            if distributed.process_index() == 0:
                index = shards.index({side_files.CARRIED_KEY: carried} if carried else {})
                for name, content in (beside | {INDEX: index}).items():
                    draft.folder.write(name, content)
        for name in target.listed()[1] if distributed.process_index() == 0 else ():
            if name.startswith(OLD_DRAFTS):
                target.remove(name)
    logger.debug("exported %d tensors to %s", len(tensors), target.name)


def export_folder(folder: PathLike) -> WritableFolder:
    """Where an export or an adapter goes."""
    try:
        target = destination(folder)
    except CheckpointError as error:
        raise ExportError(str(error)) from error
    if target.name.endswith(".safetensors") and not os.path.isdir(target.name):
        raise ExportError(
            f"An export needs a folder, but {folder} is named like a file. Leave the suffix out."
        )
    return target


def _beside(inverse: Inverse, old: Folder, files: Files | None) -> tuple[dict[str, bytes], dict[str, str]]:
    """The files to write beside the weights, and the checksums of those that come from the source."""
    if not isinstance(files, Mapping | None) or not all(
        isinstance(content, (bytes, str, os.PathLike)) for content in (files or {}).values()
    ):
        raise ConfigError(
            "`files` is a dict from file names to their bytes, or to the paths to copy them from."
        )
    given = {}
    for name, content in (files or {}).items():
        normal = posixpath.normpath(name) if isinstance(name, str) and is_inside(name) else PREFIX
        if normal.startswith(PREFIX) or normal in (".", INDEX, SINGLE) or normal in weights_in(old):
            raise ExportError(f"{name!r} cannot be written beside the weights. Give it a name of its own.")
        try:
            given[normal] = content if isinstance(content, bytes) else Path(content).read_bytes()
        except OSError as error:
            raise ExportError(f"{error.filename} cannot be copied to {name!r}: {error.strerror}.") from error
    sources = {name: data for name, data in side_files.of(inverse.source).items() if name not in given}
    carried = side_files.sparing_users_own(sources, old, given.keys())
    if (config := _config(inverse, old)) is not None:
        given = {"config.json": (json.dumps(config, indent=2) + "\n").encode()} | given
    return carried | given, {name: checksum(data) for name, data in carried.items()}


def _config(inverse: Inverse, folder: Folder) -> dict[str, Any] | None:
    """The config to write. If the source has none, the folder's stays, but not its quantization settings."""
    if inverse.source.config is None:
        with contextlib.suppress(CheckpointError):
            old = folder.json("config.json")
            new = with_settings(old, settings_in(inverse.config))
            return None if new == old else new
    return inverse.config


def _replaced(inverse: Inverse, folder: Folder, carried: Mapping[str, str]) -> set[str]:
    """What the export makes obsolete. Over its own source, that must not be the only copy of anything."""
    if orbax.matches(folder):
        raise ExportError(
            f"{folder.name} holds an Orbax checkpoint, which would be opened in place of the export. "
            "Choose another folder."
        )
    replaced = weights_in(folder)
    omitted = (view for key, view in inverse.source.items() if key not in inverse.stored)
    for file, key in {t.file: t.key for view in omitted for t in view.tensors if t.file}.items():
        home, name = posixpath.split(file)
        if name in replaced and folder.name in (home, os.path.realpath(home)):
            raise ExportError(
                f"Exporting into {folder.name} would delete tensors of the source that the model does not "
                f"hold, such as {key!r}. Choose another folder."
            )
    return replaced | side_files.superseded(carried, folder)


def _check_keys(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise ExportError("There is no tensor to export.")
    counts = collections.Counter(["__metadata__", *(tensor.key for tensor in tensors)])
    if taken := [key for key, count in counts.items() if count > 1]:
        raise ExportError(f"The keys {taken} would each be in the header twice. Rename them.")


def _checked_coverage(groups: Sequence[Sequence[Outgoing]]) -> list[bool]:
    """Whether each group covers an element twice. Raises if one leaves any uncovered."""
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
