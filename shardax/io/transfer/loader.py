"""Reading views onto devices: several threads read while finished parameters are transferred."""

import collections
import logging
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from shardax.errors import ConfigError, DtypeMismatchError, FormatError, TieMismatchError
from shardax.geometry.box import chunks
from shardax.io.transfer.copies import Copy, piece_copies, sharing_groups
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.read_path import WINDOW_BYTES, read_box, read_tasks
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.layouts import buffers
from shardax.layouts.kinds import Layout
from shardax.layouts.targets import WHOLE, AnyMesh, Target, targets_of
from shardax.layouts.trees import Leaf

logger = logging.getLogger("shardax")

DEFAULT_BUDGET = 256 << 20
_CPU_READ_AHEAD = 512 << 20
_STAGING_COPIES = 8  # a generous count of the temporaries that a cast or a quantizer makes of its window


@dataclass(frozen=True, eq=False)
class Job:
    """One view to load into one target. `tied_sources` are other views that must hold the same values."""

    name: str
    view: View
    target: Target
    tied_sources: tuple[View, ...] = ()


@dataclass(frozen=True, eq=False)
class _Shard:
    job: Job
    part: str
    ranks: list[int]
    buffer: np.ndarray


def part_views(view: View) -> dict[str, View]:
    """The dense view of each part of the leaf that `view` loads into."""
    return view.array_parts() if isinstance(view, PackedView) else {WHOLE: view}


def abstract_of(view: View) -> Any:
    """The value that `view` loads into, as shapes."""
    return view.abstract() if isinstance(view, PackedView) else jax.ShapeDtypeStruct(view.shape, view.dtype)


def load_view(view: View, layout: Layout | None, mesh: AnyMesh | None) -> Any:
    """One view in one layout."""
    name = view.tensors[0].key
    (target,) = targets_of([Leaf((), name, abstract_of(view), "parameter", name)], layout, mesh)
    return load([Job(name, view, target)])[0]


def load(
    jobs: Sequence[Job],
    *,
    rank: int | None = None,
    progress: Progress = None,
    budget: int | None = None,
    threads: int | None = None,
) -> list[Any]:
    """Each job's value on this process's devices; with `rank`, that rank's parts as host arrays.

    `budget` bounds the host bytes that are staged or on their way to a device. A parameter whose local
    shards exceed it is loaded alone.
    """
    budget, threads, window = resources(budget, threads)
    for job in jobs:
        _check_dtypes(job)
    total = sum(_nbytes(job, rank) for job in jobs)
    values: dict[Job, Any] = {}
    pending: collections.deque[tuple[list[Job], list[_Shard], list[Future[None]], int]] = collections.deque()
    done = in_flight = 0
    # A CPU device adopts the buffer that was read into, so there nothing waits for a transfer.
    ahead = _CPU_READ_AHEAD if jax.default_backend() == "cpu" else budget // 2
    pool = ThreadPoolExecutor(threads, thread_name_prefix="shardax-read")

    def finish_oldest() -> None:
        nonlocal done, in_flight
        group, shards, futures, nbytes = pending.popleft()
        for future in futures:
            future.result()
        for job in group:
            own = [shard for shard in shards if shard.job is job]
            _check_tied_sources(job, own)
            values[job] = _on_devices(job, own) if rank is None else {s.part: s.buffer for s in own}
            done += _nbytes(job, rank)
            logger.debug("loaded %s: %s", job.name, job.view)
            report(done, job.name)
        in_flight -= nbytes

    try:
        with reporter(progress, total, "Loading") as report, jax.set_mesh(None):
            report(0, "starting")
            # Parameters that are cut from one stored tensor are read together, so that it is read once.
            for group in sharing_groups(jobs, lambda job: job.view.tensors):
                nbytes = sum(_nbytes(job, rank) for job in group)
                while pending and in_flight + nbytes > ahead:
                    finish_oldest()
                shards = [shard for job in group for shard in _shards(job, rank)]
                futures = [pool.submit(check_constants, job.view) for job in group if job.view.format]
                futures += [pool.submit(task) for task in read_tasks(_copies(shards), window)]
                pending.append((group, shards, futures, nbytes))
                in_flight += nbytes
            while pending:
                finish_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
    logger.debug("loaded %d parameters, %d bytes, on %d threads", len(jobs), total, threads)
    return [values[job] for job in jobs]


def resources(budget: int | None, threads: int | None) -> tuple[int, int, int]:
    """The budget and the threads, with defaults filled in, and the window that each thread may stage."""
    for name, value in (("budget", budget), ("threads", threads)):
        if value is not None and (not isinstance(value, (int, np.integer)) or value < 1):
            raise ConfigError(f"`{name}` must be a positive integer, but got {value!r}.")
    budget = budget or DEFAULT_BUDGET
    threads = threads or min(16, max(2, os.cpu_count() or 2))
    return budget, threads, max(4096, min(WINDOW_BYTES, budget // (2 * threads * _STAGING_COPIES)))


def _ranks(job: Job, part: str, rank: int | None) -> list[list[int]]:
    placement = job.target.placements[part]
    return buffers.local_shards(placement) if rank is None else [[rank if placement.mesh else 0]]


def _nbytes(job: Job, rank: int | None) -> int:
    return sum(
        len(_ranks(job, part, rank)) * math.prod(placement.local_shape) * job.target.dtypes[part].itemsize
        for part, placement in job.target.placements.items()
    )


def _shards(job: Job, rank: int | None) -> Iterator[_Shard]:
    for part, placement in job.target.placements.items():
        groups = _ranks(job, part, rank)
        fresh = buffers.local_buffers(placement, [ranks[0] for ranks in groups], job.target.dtypes[part])
        yield from (_Shard(job, part, ranks, buffer) for ranks, buffer in zip(groups, fresh, strict=True))


def _copies(shards: Sequence[_Shard]) -> Iterator[Copy]:
    views = {job: part_views(job.view) for job in {shard.job for shard in shards}}
    for shard in shards:
        for piece in shard.job.target.placements[shard.part].pieces(shard.ranks[0]):
            yield from piece_copies(views[shard.job][shard.part], piece, shard.buffer)


def _on_devices(job: Job, shards: Sequence[_Shard]) -> Any:
    parts = {}
    for part, placement in job.target.placements.items():
        filled = [(shard.ranks, shard.buffer) for shard in shards if shard.part == part]
        # The host buffers count against the budget until their transfers end.
        parts[part] = buffers.put_shards(filled, placement, job.target.dtypes[part]).block_until_ready()
    return job.target.assemble(parts)


def _check_dtypes(job: Job) -> None:
    for dtype in job.target.dtypes.values():
        if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise DtypeMismatchError(
                f"{job.name} is {dtype}, which JAX would turn into {narrow}. "
                f"Ask for that with `.astype('{narrow}')`, or set jax_enable_x64."
            )


def check_constants(view: View) -> None:
    """Raises unless the tensors that a packed weight implies hold what it implies."""
    for constant in view.constants if isinstance(view, PackedView) else ():
        # This also keeps a carried tensor, in case its file is gone by the export.
        expected = constant.values()
        if constant.meaning and not np.array_equal(found := read_box(constant.tensor), expected):
            raise FormatError(
                f"{constant.tensor.key!r} should hold {constant.meaning}, but it starts "
                f"{found.ravel()[:8].tolist()}. The checkpoint and its config disagree."
            )


def _check_tied_sources(job: Job, shards: Sequence[_Shard]) -> None:
    for tied in job.tied_sources:
        check_constants(tied)
        views = part_views(tied)
        for shard in shards:
            for piece in job.target.placements[shard.part].pieces(shard.ranks[0]):
                for box in chunks(piece.box, 4 * WINDOW_BYTES):
                    loaded = piece.view(shard.buffer)[box.relative_to(piece.box).slices]
                    if read_box(views[shard.part], box).tobytes() != loaded.tobytes():
                        raise _untied(job, tied)


def _untied(job: Job, tied: View) -> TieMismatchError:
    first, second = job.view.tensors[0].key, tied.tensors[0].key
    if first == second:
        return TieMismatchError(
            f"{job.name} is one parameter, but its rules take different values of {first!r}."
        )
    return TieMismatchError(
        f"{job.name} is one parameter, but {first!r} and {second!r} hold different values. "
        "Untie it, or ignore one of them."
    )
