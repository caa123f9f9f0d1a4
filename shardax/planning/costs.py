"""The bytes that a plan puts on each device and makes each host read."""

import collections
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from shardax.errors import LayoutError
from shardax.io.files.file import File
from shardax.io.transfer.copies import sharing_groups
from shardax.io.transfer.read_path import read_cost
from shardax.io.views.joined import Joined
from shardax.io.views.packed_view import PackedView
from shardax.io.views.recode import Recoded
from shardax.io.views.tensors import ChunkedTensor
from shardax.io.views.view import Mapped, Strided, Tensor, View
from shardax.planning.entries import Entry

Group = list[Entry]
"""Entries that read from the same stored tensors."""


@dataclass(frozen=True)
class Host:
    """The stored bytes that a host's `ranks` need, and those that it fetches.

    It also fetches the gaps that it reads over, the rest of each chunk, and all of a file that it downloads.
    """

    ranks: tuple[int, ...]
    needed: int
    fetched: int


def device_bytes(entries: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes that each rank holds, and how many of them are padding. Host memory is left out."""
    counts = collections.Counter(entry.target for entry in entries)
    ranks = max((target.logical.ranks for target in counts), default=1)
    held = np.zeros(ranks, np.int64)
    padding = np.zeros(ranks, np.int64)
    for target, count in counts.items():
        if target.logical.is_on_host:
            continue
        for part, placement in target.placements.items():
            size = math.prod(placement.local_shape)
            element_bytes = count * target.dtypes[part].itemsize
            held[: placement.ranks] += size * element_bytes
            padding[: placement.ranks] += (size - placement.held()) * element_bytes
    return held, padding


def host_bytes(entries: Sequence[Entry], devices_per_host: int | None) -> list[Host]:
    """Returns what each host reads. Parameters that are alike in source and target are worked out once."""
    if not entries:
        return []
    ranks_by_host = _ranks_by_host(entries, devices_per_host)
    kinds = _groups_by_kind(entries)
    return [_host(ranks, kinds) for ranks in ranks_by_host]


def _ranks_by_host(entries: Sequence[Entry], devices_per_host: int | None) -> list[list[int]]:
    widest = max((entry.target.logical for entry in entries), key=lambda placement: placement.ranks)
    groups: dict[int, list[int]] = {}
    if devices_per_host is None:
        try:
            devices = widest.devices
        except LayoutError:
            raise LayoutError("An abstract mesh has no hosts. Pass `devices_per_host`.") from None
        for rank, device in enumerate(devices):
            groups.setdefault(getattr(device, "process_index", 0), []).append(rank)
    elif not isinstance(devices_per_host, (int, np.integer)) or devices_per_host < 1:
        raise LayoutError(f"A host has at least one device, but `devices_per_host` is {devices_per_host!r}.")
    else:
        for rank in range(widest.ranks):
            groups.setdefault(rank // devices_per_host, []).append(rank)
    return [ranks for _, ranks in sorted(groups.items())]


def _groups_by_kind(entries: Sequence[Entry]) -> list[list[Group]]:
    """Sorts the entries into groups that share stored tensors, and those into kinds that cost the same to read."""
    kinds: dict[Hashable, list[Group]] = {}
    for group in sharing_groups(entries, lambda entry: entry.keys):
        seen: dict[View, int] = {}
        kind = []
        for entry in group:
            kind.append((entry.target, tuple(_form(view, seen) for view in entry.views)))
        kinds.setdefault(tuple(kind), []).append(group)
    return list(kinds.values())


def _host(ranks: list[int], kinds: Sequence[Sequence[Group]]) -> Host:
    needed = 0
    fetched = 0
    downloads: set[File] = set()
    for groups in kinds:
        copies = [copy for entry in groups[0] for copy in entry.copies(ranks)]
        group_needs, group_fetches = read_cost(copies)
        needed += group_needs * len(groups)
        if any(tensor.source is not None and tensor.source.downloads for tensor in _tensors(groups[0])):
            read = {tensor for copy in copies for tensor in copy.holder.tensors}
            downloads |= _files_read(groups, read)
        else:
            fetched += group_fetches * len(groups)
    return Host(tuple(ranks), needed, fetched + sum(file.size for file in downloads))


def _files_read(groups: Sequence[Group], read: set[Tensor]) -> set[File]:
    """Returns the files that all `groups` of one kind read, given the tensors that the first one reads."""
    first_tensors = _tensors(groups[0])
    files = set()
    for group in groups:
        for counterpart, tensor in zip(first_tensors, _tensors(group), strict=True):
            if counterpart in read and tensor.source is not None:
                files.add(tensor.source)
    return files


def _tensors(group: Sequence[Entry]) -> list[Tensor]:
    return [tensor for entry in group for view in entry.views for tensor in view.tensors]


def _form(view: View, seen: dict[View, int]) -> Hashable:
    """Returns all that decides what reading a view costs, which leaves out where its tensors are."""
    if isinstance(view, Strided):
        return view.shape, view.offset, view.strides, _form(view.base, seen)
    if isinstance(view, Mapped):
        return view.step.name, _form(view.base, seen)
    if isinstance(view, Joined):
        return view.axis, tuple(_form(part, seen) for part in view.views)
    if isinstance(view, PackedView):
        return view.axis, tuple((name, _form(part, seen)) for name, part in view.parts.items())
    if isinstance(view, Recoded):
        return view.shape, view.cell, view.recoding.cell, _form(view.recoding.base, seen)
    source = view.source if isinstance(view, Tensor) else None
    reading = None if source is None else (source.gap, source.downloads)
    chunk = view.chunk if isinstance(view, ChunkedTensor) else None
    number = seen.setdefault(
        view, len(seen)
    )  # which tells a tensor that is read twice from two that are alike
    return view.shape, view.dtype, reading, chunk, number
