"""Writing a sharded tree as safetensors. Each process writes the elements that its devices hold."""

import collections
import contextlib
import json
import logging
import operator
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardax.errors import CheckpointError, ConfigError, ExportError, raise_all
from shardax.geometry.box import Box
from shardax.io.files.folder import ORBAX_FILES, PathFolder, as_path
from shardax.io.formats.safetensors.shard_files import Staging, weights_in
from shardax.io.schemes.registry import settings_in, with_settings
from shardax.io.transfer.copies import Copy, box_copies, piece_copies, sharing_groups, unbacked
from shardax.io.transfer.loader import resources
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.read_path import read_tasks
from shardax.io.transfer.write_path import coverage, write_array, write_tasks
from shardax.io.views.packed_view import PackedView
from shardax.io.views.recode import Recoded
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View
from shardax.layouts import buffers
from shardax.layouts.placement import Placement
from shardax.layouts.reshard import move
from shardax.planning.inverse import Inverse, Outgoing

logger = logging.getLogger("shardax")


def write(
    inverse: Inverse,
    folder: str | os.PathLike[str],
    files: Mapping[str, bytes | os.PathLike[str]],
    shard_bytes: int,
    progress: Progress,
) -> None:
    """Writes and publishes an export. Every process must call it."""
    path = as_path(folder) if isinstance(folder, (str, os.PathLike)) else None
    if not isinstance(path, Path) or path.is_file() or (path.suffix == ".safetensors" and not path.is_dir()):
        raise ExportError(
            f"An export needs a local folder, but {folder} is none. Export to one, then copy it."
        )
    if any((path / name).exists() for name in ORBAX_FILES):
        raise ExportError(
            f"{folder} holds an Orbax checkpoint, which would be opened in place of the export. "
            "Choose another folder."
        )
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ConfigError(f"`shard_bytes` must be a positive integer, but got {shard_bytes!r}.")
    if not isinstance(files, Mapping) or not all(
        isinstance(f, (bytes, str, os.PathLike)) for f in files.values()
    ):
        raise ConfigError(
            "`files` is a dict from file names to their bytes, or to the paths to copy them from."
        )
    tensors = [tensor for view in inverse.stored.values() for tensor in view.tensors]
    _check_keys(tensors)
    _check_nothing_is_lost(inverse, path)
    groups = sharing_groups(inverse.outgoing, lambda outgoing: (outgoing.path, *outgoing.view.tensors))
    overlapping = _check_coverage(groups)
    if (config := _config(inverse, path)) is not None:
        files = {"config.json": (json.dumps(config, indent=2) + "\n").encode(), **files}

    token = np.uint32(secrets.randbits(32))
    with jax.set_mesh(None):
        token = multihost_utils.broadcast_one_to_all(token) if jax.process_count() > 1 else token
        staging = Staging(path, f"{int(token):08x}", tensors, shard_bytes)
        leads = jax.process_index() == 0
        try:
            with _together(path):  # no process may see the staging folder before it has looked at `path`
                pass
            with _together(path):
                if leads:
                    staging.create(files)
                    _write_constants(inverse, staging)
            _write_groups(groups, overlapping, staging, progress)
            with _together(path):
                if leads:
                    staging.publish()
        except BaseException:
            if leads:
                staging.discard()
            raise
    logger.debug("exported %d tensors to %s", len(tensors), path)


def _config(inverse: Inverse, folder: Path) -> dict[str, Any] | None:
    """The config to write. If the source has none, the folder's stays, but not its quantization settings."""
    if inverse.source.config is None:
        with contextlib.suppress(CheckpointError):
            old = PathFolder(folder).json("config.json")
            new = with_settings(old, settings_in(inverse.config))
            return None if new == old else new
    return inverse.config


def _check_keys(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise ExportError("There is no tensor to export.")
    counts = collections.Counter(["__metadata__", *(tensor.key for tensor in tensors)])
    if taken := [key for key, count in counts.items() if count > 1]:
        raise ExportError(f"The keys {taken} would each be in the header twice. Rename them.")


def _check_nothing_is_lost(inverse: Inverse, folder: Path) -> None:
    """An export over its own source would delete the only copy of what the plan ignores."""
    omitted = (view for key, view in inverse.source.items() if key not in inverse.stored)
    files = {tensor.file: tensor.key for view in omitted for tensor in view.tensors if tensor.file}
    replaced = weights_in(folder) if files and folder.is_dir() else set()
    for file, key in files.items():
        if Path(file).name in replaced and Path(file).parent.resolve() == folder.resolve():
            raise ExportError(
                f"Exporting into {folder} would delete tensors of the source that the model does not hold, "
                f"such as {key!r}. Choose another folder."
            )


def _check_coverage(groups: Sequence[Sequence[Outgoing]]) -> list[bool]:
    """Whether each group covers an element twice. Raises if one leaves any uncovered."""
    problems, overlapping = [], []
    for group in groups:
        uncovered, twice = coverage(outgoing.view for outgoing in group)
        overlapping.append(twice)
        problems += [
            ExportError(
                f"{count} of the {view.size} elements of {view.tensors[0].key!r} are in no parameter: "
                f"{sorted({outgoing.path for outgoing in group})} take only the rest. Add a rule for them."
            )
            for view, count in uncovered.items()
        ]
    raise_all(problems)
    return overlapping


def _write_constants(inverse: Inverse, staging: Staging) -> None:
    for view in inverse.stored.values():
        for constant in view.constants if isinstance(view, PackedView) else ():
            write_array(constant.tensor, Box.whole(constant.tensor.shape), constant.values(), staging.places)


def _write_groups(
    groups: Sequence[Sequence[Outgoing]], overlapping: Sequence[bool], staging: Staging, progress: Progress
) -> None:
    sizes = [
        sum(tensor.nbytes for tensor in {t for out in group for t in out.view.tensors}) for group in groups
    ]
    done = 0
    failure: Exception | None = None
    with (
        _together(staging.folder),
        ThreadPoolExecutor(resources(None, None)[1], thread_name_prefix="shardax-write") as pool,
        reporter(progress, sum(sizes), "Exporting") as report,
    ):
        for number, (group, twice) in enumerate(zip(groups, overlapping, strict=True)):
            arrays = [outgoing.array for outgoing in group]
            if isinstance(arrays[0], View):
                if number % jax.process_count() != jax.process_index():
                    continue
            elif jax.process_count() > 1 and (twice or any(map(_is_recoded, group))):
                arrays = [_in_one_process(array, number) for array in arrays]
            # After a failure this process still takes part in the moves, which the others wait for.
            if failure is None:
                try:
                    reads, writes = _copies(group, arrays)
                    list(pool.map(operator.call, read_tasks(reads)))
                    list(pool.map(operator.call, write_tasks(writes, staging.places, twice)))
                    done += sizes[number]
                    report(done, group[0].path)
                except Exception as error:
                    failure = error
        if failure is not None:
            raise failure
        staging.flush()


def _copies(group: Sequence[Outgoing], arrays: Sequence[Any]) -> tuple[list[Copy], list[Copy]]:
    """The copies that fetch what is still in another checkpoint, and those that write this process's part."""
    reads, writes = [], []
    for outgoing, array in zip(group, arrays, strict=True):
        if isinstance(array, View):
            whole, buffer = Box.whole(array.shape), np.empty(array.shape, array.dtype)
            reads += box_copies(array, whole, buffer)
            writes += box_copies(outgoing.view, whole, buffer)
        else:
            for piece, shard in buffers.host_pieces(array, owned=True):
                writes += piece_copies(outgoing.view, piece, shard)
    return reads, writes


def _is_recoded(outgoing: Outgoing) -> bool:
    view = outgoing.view
    return any(
        isinstance(copy.holder, Recoded) for copy in box_copies(view, Box.whole(view.shape), unbacked(view))
    )


def _in_one_process(array: Any, turn: int) -> Any:
    """`array` on one device. Repacking and comparing need elements that several processes may hold."""
    device = jax.devices()[turn % jax.device_count()]
    sharding = NamedSharding(Mesh(np.array([device]), ("device",)), PartitionSpec())
    return move(array, Placement(tuple(array.shape), sharding))


@contextlib.contextmanager
def _together(folder: Path) -> Iterator[None]:
    """A stage that every process leaves together, and with an error if any had one."""
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    failed = np.array([failure is not None])
    if jax.process_count() > 1:
        failed = multihost_utils.process_allgather(failed)
    if isinstance(failure, OSError):
        raise ExportError(
            f"Writing to {folder} failed: {failure}. A checkpoint that was there is whole, or wholly replaced."
        ) from failure
    if failure is not None:
        raise failure
    if failed.any():
        raise ExportError(
            f"Process {int(np.argmax(failed))} failed to write its part of {folder}; see its error."
        )
