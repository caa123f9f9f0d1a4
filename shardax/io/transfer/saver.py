"""Writing arrays from their devices into stored tensors. Nothing is gathered.

Each process writes the elements that it holds. Where a region needs one writer, because it is repacked,
compared or uploaded, the others send it their fragments, a few megabytes at a time.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from shardax import distributed
from shardax.geometry.box import Box, row_major_strides
from shardax.geometry.index_maps import IndexMap
from shardax.io.transfer.copies import Copy, box_copies, by_holder, piece_copies
from shardax.io.transfer.exchange import exchange
from shardax.io.transfer.pipeline import Pipeline, Task
from shardax.io.transfer.progress import Report
from shardax.io.transfer.read_path import is_remote, read_tasks, release
from shardax.io.transfer.write_path import Region, Write, regions, whole_copies
from shardax.io.views.recode import Recoded, Recoding
from shardax.io.views.view import Tensor, View
from shardax.layouts import buffers
from shardax.layouts.flat_array import FlatArray, buffer_of

_ROUND_BYTES = 32 << 20  # what each process receives between two exchanges
_BARRIER_BYTES = 512 << 20  # what each process writes between two barriers


@dataclass(frozen=True, eq=False)
class Outgoing:
    """One source of values, and the `view` of stored tensors that it fills.

    Attributes:
        array: A dense array of a tree, a view of another checkpoint, or None if another process writes its own copy.
    """

    path: str
    array: jax.Array | np.ndarray | FlatArray | View | None
    view: View


@dataclass(frozen=True, eq=False)
class Group:
    """All that fills some stored tensors.

    Attributes:
        overlaps: Whether an element is filled twice. The two values must then agree.
        writer: The process that must write all of it, if one must.
    """

    members: Sequence[Outgoing]
    overlaps: bool
    writer: int | None = None

    @property
    def is_copied(self) -> bool:
        """Whether it is filled from another checkpoint, and not from arrays."""
        return isinstance(self.members[0].array, View)

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in {t for member in self.members for t in member.view.tensors})


class _Assignment(NamedTuple):
    """A region that one process writes, and the views in it that hold elements."""

    group: Group
    region: Region
    holders: list[View]


class _Fragment(NamedTuple):
    """Values for the writer of a region. The indices are into its batch, and into that assignment's holders."""

    assignment: int
    holder: int
    index_map: IndexMap
    values: np.ndarray


def save(groups: Sequence[Group], write: Write, report: Report) -> None:
    """Writes the groups. Every process must call it, with the same groups."""
    count = distributed.process_count()
    me = distributed.process_index()
    members = [member for group in groups for member in group.members]
    sources = [member.array for member in members if isinstance(member.array, View)]
    if count > 1 and not all(group.is_copied for group in groups):
        groups = _with_one_copy(groups)
    local = []
    routed = []
    for group in groups:
        if count > 1 and _needs_one_writer(group):
            routed.append(group)
        else:
            local.append(group)
    done = 0
    since_barrier = 0

    def advance(nbytes: int, path: str) -> None:
        nonlocal done
        done += nbytes
        report(done, path)

    with Pipeline(remote=is_remote(sources)) as pipeline:
        for number, group in enumerate(_in_turns(local)):
            since_barrier += group.nbytes
            if since_barrier > count * _BARRIER_BYTES:
                since_barrier = 0
                distributed.barrier()
            finish = functools.partial(advance, group.nbytes, group.members[0].path)
            copier = number % count if group.writer is None else group.writer
            if not group.is_copied:
                share = group.nbytes // count
                pipeline.make_room(share)
                pipeline.start(_write_tasks(group, _held_copies(group), write), share, finish)
            elif me == copier:
                _start_copy(group, write, pipeline, finish)
            else:
                finish()
        _save_routed(routed, write, pipeline, advance)


def _with_one_copy(groups: Sequence[Group]) -> list[Group]:
    """Leaves an array that every process has whole, on a mesh of its own, to the first process."""
    members = [member for group in groups if not group.is_copied for member in group.members]
    whole = [getattr(buffer_of(member.array), "is_fully_addressable", True) for member in members]
    spare = set(itertools.compress(members, distributed.holds_everywhere(whole)))
    if distributed.process_index() == 0:
        return list(groups)
    trimmed = []
    for group in groups:
        kept = [replace(member, array=None) if member in spare else member for member in group.members]
        trimmed.append(replace(group, members=kept))
    return trimmed


def _in_turns(groups: Sequence[Group]) -> list[Group]:
    """Returns the groups with their writers taking turns, so that all are busy between two barriers."""
    queues: dict[int | None, list[Group]] = {}
    for group in groups:
        queues.setdefault(group.writer, []).append(group)
    return [group for turn in itertools.zip_longest(*queues.values()) for group in turn if group is not None]


def _needs_one_writer(group: Group) -> bool:
    """Returns whether the processes must send each region of the group to one of them."""
    if group.is_copied:
        return False
    if group.overlaps or group.writer is not None:
        return True
    copies = whole_copies(member.view for member in group.members)
    return any(isinstance(copy.holder, Recoded) for copy in copies)


def _held_copies(group: Group) -> list[Copy]:
    """Returns the copies from this process's shards."""
    copies = []
    for member in group.members:
        if member.array is not None:
            for piece, shard in buffers.host_pieces(member.array, owned=True):
                copies += piece_copies(member.view, piece, shard)
    return copies


def _write_tasks(group: Group, copies: Sequence[Copy], write: Write) -> list[Task]:
    return [
        Task(functools.partial(region.write, parts, write, group.overlaps))
        for region, parts in regions(copies)
    ]


def _start_copy(group: Group, write: Write, pipeline: Pipeline, finish: Callable[[], None]) -> None:
    """Reads views of another checkpoint, and then writes them."""
    sources = [member.array for member in group.members if isinstance(member.array, View)]
    nbytes = sum(source.size * source.dtype.itemsize for source in sources)
    pipeline.make_room(nbytes)
    reads = []
    writes = []
    for source, member in zip(sources, group.members, strict=True):
        whole = Box.whole(source.shape)
        buffer = np.empty(source.shape, source.dtype)
        reads += box_copies(source, whole, buffer)
        writes += box_copies(member.view, whole, buffer)

    def start_writes() -> None:
        release(sources)
        pipeline.start(_write_tasks(group, writes, write), nbytes, finish)

    pipeline.start(read_tasks(reads, pipeline.window), nbytes, start_writes)


def _save_routed(
    groups: Sequence[Group], write: Write, pipeline: Pipeline, advance: Callable[[int, str], None]
) -> None:
    """Writes the groups in rounds. In each, every process receives the fragments of a batch of regions."""
    queues = _assign_regions(groups)
    unsent = collections.Counter(assignment.group for queue in queues for assignment in queue)
    held: dict[Group, dict[Tensor | Recoding, list[Copy]]] = {}
    while any(queues):
        batches = [_next_batch(queue) for queue in queues]
        outgoing = collections.defaultdict(list)
        for writer, batch in enumerate(batches):
            for number, (group, region, holders) in enumerate(batch):
                if group not in held:
                    held[group] = by_holder(_held_copies(group))
                for part in region.parts(held[group].get(region.holder, ())):
                    outgoing[writer].append(_fragment(part, number, holders.index(part.holder)))
                unsent[group] -= 1
                if not unsent[group]:
                    del held[group]
                    advance(group.nbytes, group.members[0].path)
        received = exchange(outgoing)
        pipeline.make_room(_ROUND_BYTES)
        pipeline.start(_batch_tasks(batches[distributed.process_index()], received, write), _ROUND_BYTES)


def _assign_regions(groups: Sequence[Group]) -> list[collections.deque[_Assignment]]:
    """Returns the regions that each process writes. Those without a fixed writer go to the processes in turn."""
    count = distributed.process_count()
    queues = [collections.deque[_Assignment]() for _ in range(count)]
    turns = itertools.cycle(range(count))
    for group in groups:
        for region, parts in regions(whole_copies(member.view for member in group.members)):
            holders = list(dict.fromkeys(part.holder for part in parts))
            writer = next(turns) if group.writer is None else group.writer
            queues[writer].append(_Assignment(group, region, holders))
    return queues


def _batch_tasks(batch: Sequence[_Assignment], fragments: Sequence[_Fragment], write: Write) -> list[Task]:
    """Returns the tasks that write this process's batch from the fragments that it has received."""
    copies: list[list[Copy]] = [[] for _ in batch]
    for fragment in fragments:
        holder = batch[fragment.assignment].holders[fragment.holder]
        copies[fragment.assignment].append(Copy(holder, fragment.index_map, (), fragment.values))
    return [
        Task(functools.partial(assignment.region.write, parts, write, assignment.group.overlaps))
        for assignment, parts in zip(batch, copies, strict=True)
    ]


def _next_batch(queue: collections.deque[_Assignment]) -> list[_Assignment]:
    batch = []
    nbytes = 0
    while queue and nbytes < _ROUND_BYTES:
        batch.append(queue.popleft())
        nbytes += batch[-1].region.nbytes
    return batch


def _fragment(part: Copy, assignment: int, holder: int) -> _Fragment:
    """Returns a part's values in a contiguous array of their own, with the map from there to the stored elements."""
    values = np.ascontiguousarray(part.stored_values())
    strides = row_major_strides([count for count, _, _ in part.index_map.dims])
    dims = tuple((dim[0], dim[1], stride) for dim, stride in zip(part.index_map.dims, strides, strict=True))
    return _Fragment(assignment, holder, IndexMap(part.index_map.source, 0, dims), values.reshape(-1))
