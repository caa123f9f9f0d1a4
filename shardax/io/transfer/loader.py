"""Reading views onto devices: several threads read while finished parameters are transferred."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import DtypeMismatchError, FormatError, TieMismatchError
from shardax.geometry.box import Shape, chunks
from shardax.io.files.file import checksum
from shardax.io.transfer import device_transpose
from shardax.io.transfer.copies import Copy, piece_copies, sharing_groups
from shardax.io.transfer.pipeline import WINDOW_BYTES, Pipeline, Task
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.read_path import is_remote, read_box, read_tasks, release
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import Loaded, View
from shardax.layouts import buffers
from shardax.layouts.flat_array import public_form
from shardax.layouts.kinds import Layout
from shardax.layouts.placement import Placement
from shardax.layouts.targets import WHOLE, AnyMesh, Target, targets_of
from shardax.layouts.trees import Leaf

if TYPE_CHECKING:
    from shardax.quant.packed import PackedArray

logger = logging.getLogger("shardax")

_CPU_READ_AHEAD = 512 << 20
_BARRIER_BYTES = 256 << 20  # what each device takes between two barriers


@dataclass(frozen=True, eq=False)
class LoadRequest:
    """One view to load into one target. `tied_sources` are other views that must hold the same values."""

    name: str
    view: View
    target: Target
    tied_sources: tuple[View, ...] = ()


@dataclass(frozen=True, eq=False)
class _Shard:
    """The host buffer of one part of a request, for the `ranks` that hold the same elements."""

    job: LoadRequest
    part: str
    ranks: list[int]
    buffer: np.ndarray
    order: Shape | None  # of the axes in `buffer`, if its device is to transpose it


def part_views(view: View) -> dict[str, View]:
    """Returns the dense view of each part of the leaf that `view` loads into."""
    return view.array_parts() if isinstance(view, PackedView) else {WHOLE: view}


def abstract_of(view: View) -> "jax.ShapeDtypeStruct | PackedArray":
    """Returns the value that `view` loads into, as shapes."""
    return view.abstract() if isinstance(view, PackedView) else jax.ShapeDtypeStruct(view.shape, view.dtype)


def load_view(view: View, layout: Layout | None, mesh: AnyMesh | None) -> Loaded:
    """Loads one view into one layout."""
    name = view.tensors[0].key
    (target,) = targets_of([Leaf((), name, abstract_of(view), "parameter", name)], layout, mesh)
    return public_form(load([LoadRequest(name, view, target)])[0])


def load(
    jobs: Sequence[LoadRequest],
    *,
    rank: int | None = None,
    progress: Progress = None,
    budget: int | None = None,
    threads: int | None = None,
) -> list[Tree]:
    """Loads each job's value onto this process's devices. With `rank`, returns that rank's parts as host arrays.

    `budget` bounds the host bytes that are staged or on their way to a device. A parameter whose local
    shards exceed it is loaded alone.
    """
    for job in jobs:
        _check_dtypes(job)
    total = sum(_nbytes(job, rank) for job in jobs)
    mesh = widest_mesh(job.target for job in jobs)
    values: dict[LoadRequest, Tree] = {}
    done = 0
    since_barrier = 0

    def finish(group: Sequence[LoadRequest], shards: Sequence[_Shard]) -> None:
        nonlocal done
        for job in group:
            own = [shard for shard in shards if shard.job is job]
            _check_tied_sources(job, own)
            if rank is None:
                values[job] = _on_devices(job, own)
            else:
                values[job] = {shard.part: shard.buffer for shard in own}
            done += _nbytes(job, rank)
            logger.debug("loaded %s: %s", job.name, job.view)
            report(done, job.name)
        release(view for job in group for view in (job.view, *job.tied_sources))

    with (
        distributed.together_if_met(mesh if rank is None else None),
        reporter(progress, total, "Loading") as report,
        jax.set_mesh(None),
        Pipeline(budget, threads, is_remote(job.view for job in jobs)) as pipeline,
    ):
        if jax.default_backend() == "cpu":
            pipeline.ahead = (
                _CPU_READ_AHEAD  # a device adopts the buffer, so it is no memory beside the result
            )
        if distributed.has_peers():
            distributed.agree(fingerprint([job.view for job in jobs]), "the files that they load")
        report(0, "starting")
        # Parameters that are cut from one stored tensor are read together, so that it is read once.
        for group in sharing_groups(jobs, lambda job: job.view.tensors):
            # Rank 0's bytes are the same in every process, so all reach the barrier together.
            since_barrier += sum(_nbytes(job, 0) for job in group)
            if since_barrier > _BARRIER_BYTES:
                since_barrier = 0
                distributed.barrier()
            nbytes = sum(_nbytes(job, rank) for job in group)
            pipeline.make_room(nbytes)
            shards = [shard for job in group for shard in _shards(job, rank)]
            tasks = [Task(functools.partial(check_constants, job.view)) for job in group if job.view.format]
            tasks += read_tasks(_copies(shards), pipeline.window)
            pipeline.start(tasks, nbytes, functools.partial(finish, group, shards))
            del shards, tasks  # or they would stay alive while the next group waits for memory
    logger.debug("loaded %d parameters, %d bytes", len(jobs), total)
    return [values[job] for job in jobs]


def widest_mesh(targets: Iterable[Target]) -> AnyMesh | None:
    """Returns the mesh with the most devices."""
    placements = [target.logical for target in set(targets)]
    return max(placements, key=lambda placement: placement.ranks, default=Placement(())).mesh


def fingerprint(views: Sequence[View]) -> str:
    """Returns a hash that is equal in processes whose views are of the same tensors in copies of the same files."""
    described = []
    for view in views:
        for tensor in view.tensors:
            if tensor.source is not None:
                described.append((tensor.key, tensor.shape, tensor.dtype.name, tensor.source.fingerprint))
    return checksum(repr(described).encode())


def _ranks(job: LoadRequest, part: str, rank: int | None) -> list[list[int]]:
    """Returns the ranks to load for, with those that hold the same elements in one list."""
    placement = job.target.placements[part]
    if rank is None:
        return buffers.local_shards(placement)
    return [[rank if placement.mesh else 0]]


def _nbytes(job: LoadRequest, rank: int | None) -> int:
    """Returns the bytes of the job's host buffers."""
    total = 0
    for part, placement in job.target.placements.items():
        shard_bytes = math.prod(placement.local_shape) * job.target.dtypes[part].itemsize
        total += len(_ranks(job, part, rank)) * shard_bytes
    return total


def _shards(job: LoadRequest, rank: int | None) -> Iterator[_Shard]:
    """Allocates the job's host buffers."""
    views = part_views(job.view)
    for part, placement in job.target.placements.items():
        groups = _ranks(job, part, rank)
        fresh = buffers.local_buffers(placement, [ranks[0] for ranks in groups], job.target.dtypes[part])
        order = None
        if rank is None and not job.tied_sources:
            order = device_transpose.order_of(views[part], placement)
        for ranks, buffer in zip(groups, fresh, strict=True):
            yield _Shard(job, part, ranks, buffer, order)


def _copies(shards: Sequence[_Shard]) -> Iterator[Copy]:
    views = {job: part_views(job.view) for job in {shard.job for shard in shards}}
    for shard in shards:
        for piece in shard.job.target.placements[shard.part].pieces(shard.ranks[0]):
            yield from piece_copies(views[shard.job][shard.part], piece, shard.buffer, order=shard.order)


def _on_devices(job: LoadRequest, shards: Sequence[_Shard]) -> Loaded:
    parts = {}
    for part, placement in job.target.placements.items():
        own = [shard for shard in shards if shard.part == part]
        filled = [(shard.ranks, shard.buffer) for shard in own]
        array = buffers.put_shards(filled, placement, job.target.dtypes[part])
        if own and own[0].order is not None:
            array = device_transpose.restored(array, placement, own[0].order)
        # The host buffers count against the budget until their transfers end.
        parts[part] = array.block_until_ready()
    return job.target.assemble(parts)


def _check_dtypes(job: LoadRequest) -> None:
    for dtype in job.target.dtypes.values():
        narrow = jax.dtypes.canonicalize_dtype(dtype)
        if narrow != dtype:
            raise DtypeMismatchError(
                f"{job.name} is {dtype}, which JAX would turn into {narrow}. "
                f"Ask for that with `.astype('{narrow}')`, or set jax_enable_x64."
            )


def check_constants(view: View) -> None:
    """Raises unless the tensors that a packed weight implies hold what it implies."""
    if not isinstance(view, PackedView):
        return
    for constant in view.constants:
        # This also keeps a carried tensor, in case its file is gone by the export.
        expected = constant.values()
        if not constant.meaning:
            continue
        found = read_box(constant.tensor)
        if not np.array_equal(found, expected):
            raise FormatError(
                f"{constant.tensor.key!r} should hold {constant.meaning}, but it starts "
                f"{found.ravel()[:8].tolist()}. The checkpoint and its config disagree."
            )


def _check_tied_sources(job: LoadRequest, shards: Sequence[_Shard]) -> None:
    """Raises unless each tied source holds what was loaded into the shards."""
    for tied in job.tied_sources:
        check_constants(tied)
        views = part_views(tied)
        if not all(_holds(shard, views[shard.part]) for shard in shards):
            raise _untied(job, tied)


def _holds(shard: _Shard, view: View) -> bool:
    """Returns whether the shard's buffer has the same bits as its pieces of `view`."""
    for piece in shard.job.target.placements[shard.part].pieces(shard.ranks[0]):
        for box in chunks(piece.box, 4 * WINDOW_BYTES):
            loaded = piece.window(shard.buffer, box)
            if read_box(view, box).tobytes() != loaded.tobytes():
                return False
    return True


def _untied(job: LoadRequest, tied: View) -> TieMismatchError:
    first = job.view.tensors[0].key
    second = tied.tensors[0].key
    if first == second:
        return TieMismatchError(
            f"{job.name} is one parameter, but its rules take different values of {first!r}."
        )
    return TieMismatchError(
        f"{job.name} is one parameter, but {first!r} and {second!r} hold different values. "
        "Untie it, or ignore one of them."
    )
