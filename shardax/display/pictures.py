"""Pictures of placements: who holds what, and what moves where."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from shardax.display.figure import Figure, table
from shardax.display.svg import WIDTH, Canvas, colour
from shardax.errors import LayoutError
from shardax.geometry.box import Box, Shape, row_major_strides
from shardax.layouts.flat_array import placement_of
from shardax.layouts.kinds import Layout
from shardax.layouts.overlaps import overlaps
from shardax.layouts.placement import Placement
from shardax.layouts.targets import AnyMesh, parts_of, target_of
from shardax.layouts.trees import flatten
from shardax.planning.entries import Entry

_SHARDS_DRAWN = 32
_RECTANGLES = 64  # for one box; only a tensor-parallel split of an inner axis needs more than one
_TOP = 46


def shards(parameter: Any) -> Figure:
    """Returns which device holds which elements of one parameter, and each device's buffer with its padding.

    `parameter` is an array in any layout, real or abstract, an NNX Variable, or `plan[path]`.
    Of a packed weight, the words are shown.
    """
    placement = _first_part(parameter)[1]
    groups = list(placement.replicas.values())
    drawn = groups[:_SHARDS_DRAWN]
    title = f"{_subject(parameter)} {_described(placement)}"
    canvas = Canvas(f"{parameter.path}: {title}" if isinstance(parameter, Entry) else title)

    rows, columns = _as_matrix(placement.shape)
    across = min(300 / columns, 34)
    down = min(220 / rows, 34)
    canvas.text(0, _TOP - 8, "elements" if len(placement.shape) < 3 else "elements, leading axes stacked")
    for index, ranks in enumerate(groups[: 8 * _SHARDS_DRAWN]):
        for piece in placement.pieces(ranks[0]):
            tip = f"device {_listed(ranks)}: offsets {piece.box.offsets}, sizes {piece.box.sizes}"
            for row, column, height, width in _rectangles(piece.box, placement.shape):
                at = (column * across, _TOP + row * down, width * across, height * down)
                canvas.rect(*at, colour(index), _listed(ranks), tip)

    left = 400
    length = math.prod(placement.local_shape)
    scale = 190 / max(length, 1)
    step = min(26, 320 / len(drawn)) if len(drawn) < 20 else 15
    canvas.text(left, _TOP - 8, f"buffers of {length:,}; dashes are padding")
    lines = []
    for index, ranks in enumerate(drawn):
        y = _TOP + index * step
        x = float(left)
        pieces = placement.pieces(ranks[0])
        for piece in pieces:
            canvas.rect(
                x, y, piece.box.size * scale, step - 3, colour(index), "×".join(map(str, piece.box.sizes))
            )
            x += piece.box.size * scale
        held = sum(piece.box.size for piece in pieces)
        if held < length:
            canvas.outline(x, y, (length - held) * scale, step - 3)
        canvas.text(left - 8, y + step / 2 + 3, f"device {_listed(ranks)}", anchor="end")
        canvas.text(left + 198, y + step / 2 + 3, f"{held:,}")
        boxes = " ".join(f"{piece.box.offsets}+{piece.box.sizes}" for piece in pieces)
        lines.append((_listed(ranks), f"{held:,}", f"{length - held:,}", boxes))
    notes = [f"... and {len(groups) - len(drawn):,} more shards"] if len(groups) > len(drawn) else []
    bottom = _TOP + len(drawn) * step
    for note in notes:
        canvas.text(left, bottom := bottom + 14, note)
    text = table(title, ("device", "elements", "padding", "boxes"), lines, notes).text
    return canvas.figure(max(_TOP + rows * down, bottom) + 8, text)


def moves(parameter: Any, layout: Layout, mesh: AnyMesh | None = None) -> Figure:
    """Returns which piece of a parameter goes to which device when it is restored or moved into `layout` on `mesh`.

    `parameter` is as for `shards`, in the layout that it is saved from. Nothing is moved.
    """
    source = _first_part(parameter)[1]
    leaf = parameter.leaf if isinstance(parameter, Entry) else flatten(parameter)[0][0]
    if isinstance(parameter, Entry):
        leaf = flatten(parameter.target.abstract())[0][0]
        leaf.axes = parameter.leaf.axes
    target = next(iter(target_of(leaf, layout, mesh).placements.values()))
    receivers = list(target.replicas.values())
    senders = {tuple(ranks): index for index, ranks in enumerate(source.replicas.values())}
    flows: dict[tuple[int, int], int] = {}
    for index, found in enumerate(
        overlaps(source, target, (ranks[0] for ranks in receivers[:_SHARDS_DRAWN]))
    ):
        for overlap in found:
            route = (senders[overlap.holders], index)
            flows[route] = flows.get(route, 0) + overlap.box.size

    title = f"{_subject(parameter)}: from {source.ranks} device(s) to {target.ranks}"
    canvas = Canvas(title)
    canvas.text(0, _TOP - 8, _described(source))
    canvas.text(WIDTH, _TOP - 8, _described(target), anchor="end")
    scale = 220 / max(sum(flows.values()), 1)
    gap = 14 if max(len(senders), len(receivers)) <= 16 else 4
    last_sender = (
        max((sender for sender, _ in flows), default=0) if len(senders) > _SHARDS_DRAWN else len(senders)
    )
    sides: list[list[Any]] = [list(senders)[: last_sender + 1], receivers[:_SHARDS_DRAWN]]
    tops: list[list[float]] = [[], []]
    bottom = float(_TOP)
    for side, groups in enumerate(sides):
        y = float(_TOP)
        for index, ranks in enumerate(groups):
            count = sum(size for route, size in flows.items() if route[side] == index)
            tops[side].append(y)
            x = (140, WIDTH - 150)[side]
            canvas.rect(x, y, 10, count * scale, colour(index) if side == 0 else "currentColor")
            if gap + count * scale >= 12:
                label = f"device {_listed(ranks)}: {count:,}"
                canvas.text(
                    x + (-6, 16)[side], y + count * scale / 2 + 4, label, anchor=("end", "start")[side]
                )
            y += count * scale + gap
        bottom = max(bottom, y)
    lines = []
    for (sender, receiver), size in sorted(flows.items()):
        lines.append((_listed(sides[0][sender]), _listed(receivers[receiver]), f"{size:,}"))
        tip = "device {} to device {}: {} elements".format(*lines[-1])
        canvas.band(150, tops[0][sender], WIDTH - 150, tops[1][receiver], size * scale, colour(sender), tip)
        tops[0][sender] += size * scale
        tops[1][receiver] += size * scale
    notes = [f"The first {_SHARDS_DRAWN} new shards are shown."] if len(receivers) > _SHARDS_DRAWN else []
    for note in notes:
        canvas.text(0, bottom := bottom + 14, note)
    return canvas.figure(bottom + 4, table(title, ("from", "to", "elements"), lines, notes).text)


def _first_part(parameter: Any) -> tuple[str, Placement]:
    if isinstance(parameter, Entry):
        return next(iter(parameter.target.placements.items()))
    leaves = flatten(parameter)[0]
    if len(leaves) != 1:
        raise LayoutError(
            f"A picture shows one parameter, but this has {len(leaves)}. Pick one, or use sx.show."
        )
    name, part = next(iter(parts_of(leaves[0].value).items()))
    return name, placement_of(part)


def _subject(parameter: Any) -> str:
    name, placement = _first_part(parameter)
    return f"{name} {list(placement.shape)}".strip()


def _described(placement: Placement) -> str:
    if placement.mesh is None:
        return "on one device"
    assert isinstance(placement.sharding, jax.sharding.NamedSharding)
    mesh = ", ".join(f"{axis}={size}" for axis, size in placement.mesh_shape.items())
    return f"{placement.flat or placement.sharding.spec} on {mesh}"


def _listed(ranks: Any) -> str:
    return ",".join(map(str, ranks)) if len(ranks) <= 3 else f"{ranks[0]}+{len(ranks) - 1}"


def _as_matrix(shape: Shape) -> tuple[int, int]:
    return max(math.prod(shape[:-1]), 1), max(shape[-1], 1) if shape else 1


def _rectangles(box: Box, shape: Shape) -> Iterator[tuple[int, int, int, int]]:
    """Yields a box as rows and columns of the array with its leading axes stacked."""
    if len(shape) < 2:
        yield 0, sum(box.offsets), 1, box.size
        return
    strides = row_major_strides(shape[:-1])
    inner = max((axis for axis in range(len(strides)) if box.sizes[axis] < shape[axis]), default=0)
    outer = itertools.product(*(range(box.offsets[axis], box.ends[axis]) for axis in range(inner)))
    for index in itertools.islice(outer, _RECTANGLES):
        row = sum(i * stride for i, stride in zip((*index, box.offsets[inner]), strides, strict=False))
        yield row, box.offsets[-1], box.sizes[inner] * strides[inner], box.sizes[-1]
