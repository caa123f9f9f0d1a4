"""Pictures of placements: who holds what, and what moves where."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax

from shardax.aliases import Tree
from shardax.display.figure import Figure, table
from shardax.display.svg import WIDTH, Canvas, colour
from shardax.errors import LayoutError
from shardax.geometry.box import Box, Shape, row_major_strides
from shardax.layouts.flat_array import placement_of
from shardax.layouts.kinds import Layout
from shardax.layouts.overlaps import overlaps
from shardax.layouts.placement import Placement
from shardax.layouts.targets import AnyMesh, parts_of, target_of
from shardax.layouts.trees import Leaf, flatten
from shardax.planning.entries import Entry

_SHARDS_DRAWN = 32
_RECTANGLES = 64  # for one box; only a tensor-parallel split of an inner axis needs more than one
_TOP = 46
_BUFFERS_LEFT = 400


def shards(parameter: Entry | Tree) -> Figure:
    """Draws which device holds which elements of one parameter, and each device's buffer with its padding.

    `parameter` is an array in any layout, real or abstract, an NNX Variable, or `plan[path]`.
    Of a packed weight, the words are shown.
    """
    _, placement = _first_part(parameter)
    groups = list(placement.replicas.values())
    drawn = groups[:_SHARDS_DRAWN]
    title = f"{_subject(parameter)} {_described(placement)}"
    canvas = Canvas(f"{parameter.path}: {title}" if isinstance(parameter, Entry) else title)
    elements_bottom = _draw_elements(canvas, placement, groups[: 8 * _SHARDS_DRAWN])
    bottom = _draw_buffers(canvas, placement, drawn)
    notes = []
    if len(groups) > len(drawn):
        notes.append(f"... and {len(groups) - len(drawn):,} more shards")
        bottom += 14
        canvas.text(_BUFFERS_LEFT, bottom, notes[0])

    length = math.prod(placement.local_shape)
    rows = []
    for ranks in drawn:
        pieces = placement.pieces(ranks[0])
        held = sum(piece.box.size for piece in pieces)
        boxes = " ".join(f"{piece.box.offsets}+{piece.box.sizes}" for piece in pieces)
        rows.append((_listed(ranks), f"{held:,}", f"{length - held:,}", boxes))
    text = table(title, ("device", "elements", "padding", "boxes"), rows, notes).text
    return canvas.figure(max(elements_bottom, bottom) + 8, text)


def _draw_elements(canvas: Canvas, placement: Placement, groups: Sequence[Sequence[int]]) -> float:
    """Draws the array as a matrix, coloured by the group of ranks that holds each part. Returns its bottom."""
    rows, columns = _as_matrix(placement.shape)
    cell_width = min(300 / columns, 34)
    cell_height = min(220 / rows, 34)
    canvas.text(0, _TOP - 8, "elements" if len(placement.shape) < 3 else "elements, leading axes stacked")
    for index, ranks in enumerate(groups):
        for piece in placement.pieces(ranks[0]):
            tip = f"device {_listed(ranks)}: offsets {piece.box.offsets}, sizes {piece.box.sizes}"
            for row, column, height, width in _rectangles(piece.box, placement.shape):
                x = column * cell_width
                y = _TOP + row * cell_height
                canvas.rect(
                    x, y, width * cell_width, height * cell_height, colour(index), _listed(ranks), tip
                )
    return _TOP + rows * cell_height


def _draw_buffers(canvas: Canvas, placement: Placement, groups: Sequence[Sequence[int]]) -> float:
    """Draws the buffer of each group of ranks as a bar of its pieces and its padding. Returns their bottom."""
    length = math.prod(placement.local_shape)
    scale = 190 / max(length, 1)
    step = min(26, 320 / len(groups)) if len(groups) < 20 else 15
    canvas.text(_BUFFERS_LEFT, _TOP - 8, f"buffers of {length:,}; dashes are padding")
    for index, ranks in enumerate(groups):
        y = _TOP + index * step
        x = float(_BUFFERS_LEFT)
        pieces = placement.pieces(ranks[0])
        for piece in pieces:
            label = "×".join(map(str, piece.box.sizes))
            canvas.rect(x, y, piece.box.size * scale, step - 3, colour(index), label)
            x += piece.box.size * scale
        held = sum(piece.box.size for piece in pieces)
        if held < length:
            canvas.outline(x, y, (length - held) * scale, step - 3)
        canvas.text(_BUFFERS_LEFT - 8, y + step / 2 + 3, f"device {_listed(ranks)}", anchor="end")
        canvas.text(_BUFFERS_LEFT + 198, y + step / 2 + 3, f"{held:,}")
    return _TOP + len(groups) * step


def moves(parameter: Entry | Tree, layout: Layout, mesh: AnyMesh | None = None) -> Figure:
    """Draws which piece of a parameter goes to which device when it is restored or moved into `layout` on `mesh`.

    `parameter` is as for `shards`, in the layout that it is saved from. Nothing is moved.
    """
    _, source = _first_part(parameter)
    target = next(iter(target_of(_leaf_of(parameter), layout, mesh).placements.values()))
    senders = list(source.replicas.values())
    receivers = list(target.replicas.values())
    flows = _flows(source, target, receivers[:_SHARDS_DRAWN])

    title = f"{_subject(parameter)}: from {source.ranks} device(s) to {target.ranks}"
    canvas = Canvas(title)
    canvas.text(0, _TOP - 8, _described(source))
    canvas.text(WIDTH, _TOP - 8, _described(target), anchor="end")
    scale = 220 / max(sum(flows.values()), 1)
    gap = 14 if max(len(senders), len(receivers)) <= 16 else 4
    if len(senders) > _SHARDS_DRAWN:
        last_sender = max((sender for sender, _ in flows), default=0)
        senders = senders[: last_sender + 1]
    sent = [0] * len(senders)
    received = [0] * len(receivers[:_SHARDS_DRAWN])
    for (sender, receiver), size in flows.items():
        sent[sender] += size
        received[receiver] += size
    sender_tops, senders_bottom = _draw_side(canvas, senders, sent, scale, gap, is_source=True)
    receiver_tops, receivers_bottom = _draw_side(canvas, receivers, received, scale, gap, is_source=False)

    rows = []
    for (sender, receiver), size in sorted(flows.items()):
        row = (_listed(senders[sender]), _listed(receivers[receiver]), f"{size:,}")
        rows.append(row)
        tip = "device {} to device {}: {} elements".format(*row)
        height = size * scale
        canvas.band(
            150, sender_tops[sender], WIDTH - 150, receiver_tops[receiver], height, colour(sender), tip
        )
        sender_tops[sender] += height
        receiver_tops[receiver] += height
    bottom = max(senders_bottom, receivers_bottom)
    notes = []
    if len(receivers) > _SHARDS_DRAWN:
        notes.append(f"The first {_SHARDS_DRAWN} new shards are shown.")
        bottom += 14
        canvas.text(0, bottom, notes[0])
    return canvas.figure(bottom + 4, table(title, ("from", "to", "elements"), rows, notes).text)


def _leaf_of(parameter: Entry | Tree) -> Leaf:
    if not isinstance(parameter, Entry):
        (leaf,), _ = flatten(parameter)
        return leaf
    (leaf,), _ = flatten(parameter.target.abstract())
    leaf.axes = parameter.leaf.axes
    return leaf


def _flows(
    source: Placement, target: Placement, receivers: Sequence[Sequence[int]]
) -> dict[tuple[int, int], int]:
    """Returns how many elements go from each old shard to each of the `receivers`, by the indices of both."""
    senders = {tuple(ranks): index for index, ranks in enumerate(source.replicas.values())}
    first_ranks = [ranks[0] for ranks in receivers]
    flows: dict[tuple[int, int], int] = {}
    for receiver, found in enumerate(overlaps(source, target, first_ranks)):
        for overlap in found:
            route = (senders[overlap.holders], receiver)
            flows[route] = flows.get(route, 0) + overlap.box.size
    return flows


def _draw_side(
    canvas: Canvas,
    groups: Sequence[Sequence[int]],
    counts: Sequence[int],
    scale: float,
    gap: int,
    is_source: bool,
) -> tuple[list[float], float]:
    """Draws a labelled bar for each count, one below the other. Returns their tops, and the bottom of all."""
    x = 140 if is_source else WIDTH - 150
    y = float(_TOP)
    tops = []
    for index, count in enumerate(counts):
        tops.append(y)
        height = count * scale
        canvas.rect(x, y, 10, height, colour(index) if is_source else "currentColor")
        if gap + height >= 12:
            label = f"device {_listed(groups[index])}: {count:,}"
            if is_source:
                canvas.text(x - 6, y + height / 2 + 4, label, anchor="end")
            else:
                canvas.text(x + 16, y + height / 2 + 4, label)
        y += height + gap
    return tops, y


def _first_part(parameter: Entry | Tree) -> tuple[str, Placement]:
    """Returns the name and the placement of the parameter's array, which for a packed weight is its words."""
    if isinstance(parameter, Entry):
        return next(iter(parameter.target.placements.items()))
    leaves = flatten(parameter)[0]
    if len(leaves) != 1:
        raise LayoutError(
            f"A picture shows one parameter, but this has {len(leaves)}. Pick one, or use sx.show."
        )
    name, part = next(iter(parts_of(leaves[0].value).items()))
    return name, placement_of(part)


def _subject(parameter: Entry | Tree) -> str:
    name, placement = _first_part(parameter)
    return f"{name} {list(placement.shape)}".strip()


def _described(placement: Placement) -> str:
    if placement.mesh is None:
        return "on one device"
    assert isinstance(placement.sharding, jax.sharding.NamedSharding)
    mesh = ", ".join(f"{axis}={size}" for axis, size in placement.mesh_shape.items())
    return f"{placement.flat or placement.sharding.spec} on {mesh}"


def _listed(ranks: Sequence[int]) -> str:
    """Writes a few ranks out, and many as the first plus the number of others."""
    return ",".join(map(str, ranks)) if len(ranks) <= 3 else f"{ranks[0]}+{len(ranks) - 1}"


def _as_matrix(shape: Shape) -> tuple[int, int]:
    rows = math.prod(shape[:-1])
    columns = shape[-1] if shape else 1
    return max(rows, 1), max(columns, 1)


def _rectangles(box: Box, shape: Shape) -> Iterator[tuple[int, int, int, int]]:
    """Yields a box as `(row, column, height, width)` in the array with its leading axes stacked."""
    if len(shape) < 2:
        yield 0, sum(box.offsets), 1, box.size
        return
    strides = row_major_strides(shape[:-1])
    inner = max((axis for axis in range(len(strides)) if box.sizes[axis] < shape[axis]), default=0)
    outer = itertools.product(*(range(box.offsets[axis], box.ends[axis]) for axis in range(inner)))
    for index in itertools.islice(outer, _RECTANGLES):
        row = sum(i * stride for i, stride in zip((*index, box.offsets[inner]), strides, strict=False))
        yield row, box.offsets[-1], box.sizes[inner] * strides[inner], box.sizes[-1]
