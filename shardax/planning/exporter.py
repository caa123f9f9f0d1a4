"""Writing an export as safetensors, with its config and side files."""

import collections
import contextlib
import json
import logging
import os
import posixpath
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from shardax import distributed
from shardax.errors import CheckpointError, ConfigError, ExportError, ShardaxError, ShardaxWarning, raise_all
from shardax.io.files.file import checksum
from shardax.io.files.folder import Folder, WritableFolder, is_inside
from shardax.io.files.locations import PathLike, destination
from shardax.io.files.publisher import published
from shardax.io.files.switch import PREFIX, switched
from shardax.io.formats import orbax, side_files
from shardax.io.formats.safetensors.shard_files import ShardFiles, weights_in
from shardax.io.formats.weight_names import ADAPTER, DIFFUSERS, OLD_DRAFTS, WeightNames, names_of
from shardax.io.schemes.registry import SETTINGS_FILES, settings_in, with_settings
from shardax.io.transfer.copies import sharing_groups
from shardax.io.transfer.loader import fingerprint
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.saver import Group, Outgoing, save
from shardax.io.transfer.write_path import coverage
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View
from shardax.planning.inverse import Inverse

logger = logging.getLogger("shardax")

Files = Mapping[str, bytes | os.PathLike[str]]

_DESCRIBING = (side_files.ADAPTER_CONFIG, *SETTINGS_FILES)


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
        filled = {tensor for outgoing in inverse.outgoing for tensor in outgoing.view.tensors}
        constants = {
            c.tensor: c.values() for view in packed for c in view.constants if c.tensor not in filled
        } | dict(inverse.constants)
        bundles = [[tensor] for tensor in tensors]
        if target.streams:
            bundles = [list(dict.fromkeys(t for o in group for t in o.view.tensors)) for group in groups]
            bundles[-1] += constants
        old, leads = switched(target), distributed.process_index() == 0
        names = _names(inverse.source, old)
        beside, carried = _beside(inverse, old, files, names) if leads else ({}, {})

        with published(
            target,
            replaced=lambda old: _replaced(inverse, old, carried, names),
            verify=lambda _: shards.verify(),
            entries=(names.index, names.single),
            error=ExportError,
        ) as draft:
            with ShardFiles(target, draft, bundles, constants, shard_bytes, names) as shards:
                work = [
                    Group(group, twice, shards.writer_of(group[0].view.tensors[0]))
                    for group, twice in zip(groups, overlaps, strict=True)
                ]
                with reporter(progress, sum(group.nbytes for group in work), "Exporting") as report:
                    save(work, shards.write, report)
            if leads:
                index = shards.index({side_files.CARRIED_KEY: carried} if carried else {})
                for name, content in (beside | {names.index: index}).items():
                    draft.folder.write(name, content)
        for name in target.listed()[1] if leads else ():
            if name.startswith(OLD_DRAFTS):
                target.remove(name)
    if leads:
        _warn_of_other_weights(target, names)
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


def _names(source: Checkpoint, folder: Folder) -> WeightNames:
    """The source's names. Without any, diffusers' if the folder is one of its, and else those of transformers."""
    if own := names_of(source._entry or ""):
        return own
    is_component = any(found.stem == DIFFUSERS for found in map(names_of, folder.names()) if found)
    return WeightNames(DIFFUSERS) if is_component else WeightNames()


def _warn_of_other_weights(folder: Folder, names: WeightNames) -> None:
    others = [
        name
        for name in folder.names()
        if (found := names_of(name)) and found != names and (found.stem == ADAPTER) == (names.stem == ADAPTER)
    ]
    if others:
        warnings.warn(
            f"{folder.name} also holds {', '.join(others)}, which the export did not replace. A reader that asks "
            f"for those instead of {names.single} gets the old weights. Delete them if they are out of date.",
            ShardaxWarning,
            stacklevel=4,
        )


def _beside(
    inverse: Inverse, old: Folder, files: Files | None, names: WeightNames
) -> tuple[dict[str, bytes], dict[str, str]]:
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
        if normal.startswith(PREFIX) or normal in (".", names.index, names.single, *weights_in(old, names)):
            raise ExportError(f"{name!r} cannot be written beside the weights. Give it a name of its own.")
        try:
            given[normal] = content if isinstance(content, bytes) else Path(content).read_bytes()
        except OSError as error:
            raise ExportError(f"{error.filename} cannot be copied to {name!r}: {error.strerror}.") from error
    sources = {name: data for name, data in side_files.of(inverse.source).items() if name not in given}
    # These say what the weights mean, so like the config they go with them or not at all.
    describing = {name: sources.pop(name) for name in _DESCRIBING if name in sources}
    given |= {name: data for name, data in describing.items() if name in _described_by(inverse, names)}
    carried = side_files.sparing_users_own(sources, old, given.keys())
    if (config := inverse.config if names.stem == ADAPTER else _config(inverse, old)) is not None:
        given = {"config.json": (json.dumps(config, indent=2) + "\n").encode()} | given
    return carried | given, {name: checksum(data) for name, data in carried.items()}


def _described_by(inverse: Inverse, names: WeightNames) -> Collection[str]:
    if names.stem == ADAPTER:
        return (side_files.ADAPTER_CONFIG,)
    packed = [(key, view) for key, view in inverse.stored.items() if view.format is not None]
    return SETTINGS_FILES if packed and all(inverse.source.get(key) is view for key, view in packed) else ()


def _config(inverse: Inverse, folder: Folder) -> dict[str, Any] | None:
    """The config to write. If the source has none, the folder's stays, but not its quantization settings."""
    if inverse.source.config is None:
        with contextlib.suppress(CheckpointError):
            old = folder.json("config.json")
            new = with_settings(old, settings_in(inverse.config))
            return None if new == old else new
    return inverse.config


def _replaced(inverse: Inverse, folder: Folder, carried: Mapping[str, str], names: WeightNames) -> set[str]:
    """What the export makes obsolete. Over its own source, that must not be the only copy of anything."""
    if orbax.matches(folder):
        raise ExportError(
            f"{folder.name} holds an Orbax checkpoint, which would be opened in place of the export. "
            "Choose another folder."
        )
    replaced = weights_in(folder, names)
    omitted = (view for key, view in inverse.source.items() if key not in inverse.stored)
    for file, key in {t.file: t.key for view in omitted for t in view.tensors if t.file}.items():
        home, name = posixpath.split(file)
        if name in replaced and folder.name in (home, os.path.realpath(home)):
            raise ExportError(
                f"Exporting into {folder.name} would delete tensors of the source that the model does not "
                f"hold, such as {key!r}. Choose another folder."
            )
    stale = set() if names.stem == ADAPTER else set(filter(folder.has, SETTINGS_FILES))
    return replaced | stale | side_files.superseded(carried, folder)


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
