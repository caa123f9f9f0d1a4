"""Writing arrays from their devices into stored tensors. Nothing is gathered.

Each process writes the elements that it holds. Where a region needs one writer, because it is repacked,
compared or uploaded, the others send it their fragments, a few megabytes at a time.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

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
from shardax.io.views.recode import Recoded
from shardax.io.views.view import View
from shardax.layouts import buffers
from shardax.layouts.flat_array import buffer_of

_ROUND_BYTES = 32 << 20  # what each process receives between two exchanges
_CHECK_IN_BYTES = 512 << 20  # what each process writes between two barriers


@dataclass(frozen=True, eq=False)
class Outgoing:
    """One dense array of a tree, or view of another checkpoint, and the view of stored tensors that it fills."""

    path: str
    array: Any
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


def save(groups: Sequence[Group], write: Write, report: Report) -> None:
    """Writes the groups. Every process must call it, with the same groups."""
    count = distributed.process_count()
    me = distributed.process_index()
    sources = [member.array for group in groups for member in group.members if isinstance(member.array, View)]
    if count > 1 and not all(group.is_copied for group in groups):
        groups = _with_one_copy(groups)
    routed = {group: None for group in groups if count > 1 and not group.is_copied and _needs_routes(group)}
    done = checked = 0

    def advance(nbytes: int, path: str) -> None:
        nonlocal done
        done += nbytes
        report(done, path)

    with Pipeline(remote=is_remote(sources)) as pipeline:
        for number, group in enumerate(_in_turns([group for group in groups if group not in routed])):
            if (checked := checked + group.nbytes) > count * _CHECK_IN_BYTES:
                checked = 0
                distributed.barrier()
            finish = functools.partial(advance, group.nbytes, group.members[0].path)
            if not group.is_copied:
                pipeline.make_room(group.nbytes // count)
                pipeline.start(_write_tasks(group, _held_copies(group), write), group.nbytes // count, finish)
            elif me == (number % count if group.writer is None else group.writer):
                _start_copy(group, write, pipeline, finish)
            else:
                finish()
        _save_routed(list(routed), write, pipeline, advance)


def _with_one_copy(groups: Sequence[Group]) -> list[Group]:
    """Of an array that every process has whole on a mesh of its own, only the first one's copy is written."""
    members = [member for group in groups if not group.is_copied for member in group.members]
    whole = [getattr(buffer_of(member.array), "is_fully_addressable", True) for member in members]
    spare = set(itertools.compress(members, distributed.holds_everywhere(whole)))
    if distributed.process_index() == 0:
        return list(groups)
    return [
        replace(group, members=[replace(m, array=None) if m in spare else m for m in group.members])
        for group in groups
    ]


def _in_turns(groups: Sequence[Group]) -> list[Group]:
    """Returns the groups with their writers taking turns, so that all are busy between two barriers."""
    queues: dict[int | None, list[Group]] = {}
    for group in groups:
        queues.setdefault(group.writer, []).append(group)
    return [group for turn in itertools.zip_longest(*queues.values()) for group in turn if group is not None]


def _needs_routes(group: Group) -> bool:
    if group.overlaps or group.writer is not None:
        return True
    return any(isinstance(copy.holder, Recoded) for copy in whole_copies(m.view for m in group.members))


def _held_copies(group: Group) -> list[Copy]:
    """Returns the copies from this process's shards."""
    pieces = (
        (m.view, *held)
        for m in group.members
        if m.array is not None
        for held in buffers.host_pieces(m.array, owned=True)
    )
    return [copy for view, piece, shard in pieces for copy in piece_copies(view, piece, shard)]


def _write_tasks(group: Group, copies: Sequence[Copy], write: Write) -> list[Task]:
    return [Task(functools.partial(r.write, parts, write, group.overlaps)) for r, parts in regions(copies)]


def _start_copy(group: Group, write: Write, pipeline: Pipeline, finish: Callable[[], None]) -> None:
    """Reads views of another checkpoint, and then writes them."""
    nbytes = sum(member.array.size * member.array.dtype.itemsize for member in group.members)
    pipeline.make_room(nbytes)
    reads = []
    writes = []
    for member in group.members:
        whole = Box.whole(member.array.shape)
        buffer = np.empty(member.array.shape, member.array.dtype)
        reads += box_copies(member.array, whole, buffer)
        writes += box_copies(member.view, whole, buffer)

    def start_writes() -> None:
        release(member.array for member in group.members)
        pipeline.start(_write_tasks(group, writes, write), nbytes, finish)

    pipeline.start(read_tasks(reads, pipeline.window), nbytes, start_writes)


def _save_routed(
    groups: Sequence[Group], write: Write, pipeline: Pipeline, advance: Callable[[int, str], None]
) -> None:
    count = distributed.process_count()
    queues: list[collections.deque[tuple[Group, Region, list[View]]]] = [
        collections.deque() for _ in range(count)
    ]
    turn = itertools.cycle(range(count))
    unsent = collections.Counter[Group]()
    for group in groups:
        for region, parts in regions(whole_copies(member.view for member in group.members)):
            holders = list(dict.fromkeys(part.holder for part in parts))
            queues[next(turn) if group.writer is None else group.writer].append((group, region, holders))
            unsent[group] += 1
    held: dict[Group, Any] = {}
    while any(queues):
        batches = [_next_batch(queue) for queue in queues]
        outgoing = collections.defaultdict(list)
        for writer, batch in enumerate(batches):
            for number, (group, region, holders) in enumerate(batch):
                if group not in held:
                    held[group] = by_holder(_held_copies(group))
                for part in region.parts(held[group].get(region.holder, ())):
                    outgoing[writer].append((number, holders.index(part.holder), *_fragment(part)))
                unsent[group] -= 1
                if not unsent[group]:
                    del held[group]
                    advance(group.nbytes, group.members[0].path)
        mine = batches[distributed.process_index()]
        received = collections.defaultdict(list)
        for number, holder, index_map, values in exchange(outgoing):
            received[number].append(Copy(mine[number][2][holder], index_map, (), values))
        pipeline.make_room(_ROUND_BYTES)
        tasks = (
            functools.partial(r.write, received[n], write, g.overlaps) for n, (g, r, _) in enumerate(mine)
        )
        pipeline.start(map(Task, tasks), _ROUND_BYTES)


def _next_batch(queue: collections.deque[Any]) -> list[Any]:
    batch = []
    nbytes = 0
    while queue and nbytes < _ROUND_BYTES:
        batch.append(queue.popleft())
        nbytes += batch[-1][1].nbytes
    return batch


def _fragment(part: Copy) -> tuple[IndexMap, np.ndarray]:
    """Returns a part's values on their own, and their map."""
    values = np.ascontiguousarray(part.stored_values())
    strides = row_major_strides([count for count, _, _ in part.index_map.dims])
    dims = tuple((dim[0], dim[1], stride) for dim, stride in zip(part.index_map.dims, strides, strict=True))
    return IndexMap(part.index_map.source, 0, dims), values.reshape(-1)
