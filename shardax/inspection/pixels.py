"""A window of a tensor at the size of a picture, and the shard that each part of it lies in."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from shardax.aliases import Tree
from shardax.errors import ConfigError, LayoutError
from shardax.geometry.box import Box, Shape, chunks, row_major_strides
from shardax.inspection import live, stored
from shardax.inspection.differences import Difference, Pair, gaps_between
from shardax.inspection.tallies import real_values
from shardax.io.transfer.read_path import read_box, release
from shardax.io.views.packed_view import PackedView, stored_at
from shardax.io.views.tensors import ChunkedTensor
from shardax.io.views.view import View
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.trees import flatten

MOST_CELLS = 256  # along each side
_VALUES_AT_ONCE = 1 << 21


Index = int | slice | tuple[int | slice, ...]
_Dense = jax.Array | np.ndarray | FlatArray


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A window of a tensor, in cells.

    Attributes:
        shape: The tensor's shape.
        window: The box that is shown. At most two of its axes are longer than one.
        axes: The tensor's axes along the picture's rows and columns. A vector has only the second.
        steps: How many values a cell spans along its rows and columns.
        values: Each cell's value of the largest magnitude, or NaN if it holds one.
        shards: For each cell, a number that stands for the shard or stored piece of its first value.
    """

    shape: Shape
    window: Box
    axes: tuple[int, ...]
    steps: tuple[int, int]
    values: np.ndarray
    shards: np.ndarray

    def as_matrix(self, sizes: Shape, missing: int) -> tuple[int, int]:
        """Returns the entries of `sizes` for the rows and the columns, and `missing` where there is no such axis."""
        return _as_matrix(sizes, self.axes, missing)


def pixels_of(tensor: View | Difference | Tree, index: Index) -> Pixels:
    """Returns the cells of `tensor[index]`, and reads nothing outside that."""
    with without_mesh():
        source = _source_of(tensor)
        shape = tuple(source.first.shape if isinstance(source, Pair) else source.shape)
        pixels = _blank(shape, *_window(shape, index))
        if isinstance(source, Pair | View):
            blocks = _stored_blocks(source, pixels.window)
            _mark_stored_pieces(pixels, source.second if isinstance(source, Pair) else source)
        else:
            blocks = _live_blocks(source, pixels)
        seen = 0
        for box, values in blocks:
            _add(pixels, box, real_values(values))
            seen += box.size
    if seen < pixels.window.size:
        raise LayoutError(
            "Part of this window is in another process. Save the array, and show the checkpoint's view."
        )
    return pixels


def _source_of(tensor: View | Difference | Tree) -> Pair | View | _Dense:
    if isinstance(tensor, Difference):
        if tensor.views is None:
            raise ConfigError(
                f"{tensor.key!r} is {tensor.first} and {tensor.second}, which have no difference."
            )
        return tensor.views
    if isinstance(tensor, View):
        return tensor
    leaves = flatten(tensor)[0]
    if len(leaves) != 1 or not hasattr(leaves[0].value, "dtype"):
        raise ConfigError(
            f"A heat map shows one tensor, such as checkpoint[key] or layer.kernel, but got a {type(tensor).__name__}."
        )
    return live.dense(leaves[0].value, "The tensor")


def _window(shape: Shape, index: Index) -> tuple[Box, tuple[int, ...]]:
    """Returns the box that `index` picks, and its two axes. Of further leading axes it takes the first entry."""
    entries = list(index) if isinstance(index, tuple) else [index]
    entries += [slice(None)] * (len(shape) - len(entries))
    try:
        picked = [range(size)[entry] for size, entry in zip(shape, entries, strict=True)]
    except (IndexError, TypeError, ValueError):
        picked = [range(0)]
    if any(isinstance(along, range) and (not along or along.step != 1) for along in picked):
        raise ConfigError(
            f"`index` must pick some values of the shape {shape} by integers and slices without steps, as in "
            f"np.s_[:512, 100:200], but is {index!r}."
        )
    axes = tuple(axis for axis, along in enumerate(picked) if isinstance(along, range))[-2:]
    offsets = tuple(along.start if isinstance(along, range) else along for along in picked)
    sizes = tuple(
        len(along) if axis in axes and isinstance(along, range) else 1 for axis, along in enumerate(picked)
    )
    return Box(offsets, sizes), axes


def _as_matrix(sizes: Shape, axes: tuple[int, ...], missing: int) -> tuple[int, int]:
    rows = sizes[axes[-2]] if len(axes) > 1 else missing
    columns = sizes[axes[-1]] if axes else missing
    return rows, columns


def _blank(shape: Shape, window: Box, axes: tuple[int, ...]) -> Pixels:
    rows, columns = _as_matrix(window.sizes, axes, 1)
    row_step = -(-rows // MOST_CELLS)
    column_step = -(-columns // MOST_CELLS)
    cells = (-(-rows // row_step), -(-columns // column_step))
    return Pixels(shape, window, axes, (row_step, column_step), np.zeros(cells), np.zeros(cells, np.int64))


def _add(pixels: Pixels, box: Box, values: np.ndarray) -> None:
    """Takes the values of `box` into the cells that it touches."""
    starts = pixels.as_matrix(box.relative_to(pixels.window).offsets, 0)
    greatest = values.reshape(pixels.as_matrix(box.sizes, 1))
    least = greatest
    cells = []
    for axis, (start, step) in enumerate(zip(starts, pixels.steps, strict=True)):
        edges = np.maximum(np.arange(-(start % step), greatest.shape[axis], step), 0)
        greatest = np.maximum.reduceat(greatest, edges, axis)
        least = np.minimum.reduceat(least, edges, axis)
        cells.append(slice(start // step, start // step + len(edges)))
    so_far = pixels.values[tuple(cells)]
    for extreme in (greatest, least):
        np.copyto(so_far, extreme, where=np.isnan(extreme) | (np.abs(extreme) > np.abs(so_far)))


def _stored_blocks(source: View | Pair, window: Box) -> Iterator[tuple[Box, np.ndarray]]:
    views = [source.first, source.second] if isinstance(source, Pair) else [source]
    try:
        for box in stored.blocks_of(views[0], _VALUES_AT_ONCE, window):
            blocks = [read_box(stored.dense(view), box) for view in views]
            yield box, gaps_between(*blocks) if isinstance(source, Pair) else blocks[0]
    finally:
        release(views)


def _live_blocks(array: _Dense, pixels: Pixels) -> Iterator[tuple[Box, np.ndarray]]:
    """Yields this process's values in the window, and numbers the cells by their shards on the way."""
    numbers: dict[int, int] = {}
    alive = []  # so that no later shard gets an earlier one's id
    for piece, shard in live.own_pieces(array, owned=False):
        overlap = piece.box.intersect(pixels.window)
        if not overlap:
            continue
        alive.append(shard)
        inside = overlap.relative_to(pixels.window)
        starts = pixels.as_matrix(inside.offsets, 0)
        stops = pixels.as_matrix(inside.ends, 1)
        ranges = zip(starts, stops, pixels.steps, strict=True)
        cells = tuple(slice(-(-start // step), -(-stop // step)) for start, stop, step in ranges)
        pixels.shards[cells] = numbers.setdefault(id(shard), len(numbers))
        for box in chunks(overlap, _VALUES_AT_ONCE):
            # Only the window of a device's shard is copied to the host.
            if isinstance(shard, np.ndarray):
                yield box, piece.window(shard, box)
            else:
                yield box, np.asarray(piece.window(shard, box))


def _mark_stored_pieces(pixels: Pixels, view: View) -> None:
    """Numbers the cells by the stored tensor, or the chunk of one, in which each begins."""
    coordinates = [np.full(pixels.values.shape, offset) for offset in pixels.window.offsets]
    grid = np.indices(pixels.values.shape)
    for axis, cell, step in zip(pixels.axes[::-1], grid[::-1], pixels.steps[::-1], strict=False):
        coordinates[axis] += cell * step
    if isinstance(view, PackedView):
        words = view.parts["words"]
        coordinates[view.axis] = coordinates[view.axis] * words.shape[view.axis] // view.shape[view.axis]
        view = words
    positions = np.zeros(pixels.values.shape, np.int64)
    for along, stride in zip(coordinates, row_major_strides(view.shape), strict=True):
        positions += along * stride
    numbers: dict[tuple[View, Shape], int] = {}

    def number_at(position: int) -> int:
        holder, stored_position = stored_at(view, int(position))
        chunk: Shape = ()
        if isinstance(holder, ChunkedTensor):
            at = np.unravel_index(stored_position, holder.shape)
            chunk = tuple(int(index) // size for index, size in zip(at, holder.chunk, strict=True))
        return numbers.setdefault((holder, chunk), len(numbers))

    def mark(row: int, first: int, last: int) -> None:
        """Halves a run of cells until its ends lie in one piece."""
        number = number_at(positions[row, first])
        pixels.shards[row, first:last] = number
        pixels.shards[row, last] = number_at(positions[row, last])
        if pixels.shards[row, last] != number and last - first > 1:
            mark(row, first, (first + last) // 2)
            mark(row, (first + last) // 2, last)

    for row in range(len(positions)):
        mark(row, 0, len(positions[row]) - 1)
