"""A tensor's values as a picture, with the borders of its shards."""

import base64
import struct
import zlib

import numpy as np

from shardax.aliases import Tree
from shardax.display.figure import Figure
from shardax.display.svg import ALARM, GREY, WIDTH, Canvas
from shardax.inspection.differences import Difference
from shardax.inspection.pixels import Index, Pixels, pixels_of
from shardax.io.views.view import View

_LEFT = 56
_TOP = 52
_MAX_WIDTH = WIDTH - _LEFT - 112
_MAX_HEIGHT = 400
_LEGEND_HEIGHT = 120
_MAX_TIPS = 1024  # cells that tell their value under the pointer
_POSITIVE = (245, 140, 20)
_NEGATIVE = (50, 140, 240)
_NOT_FINITE = (240, 48, 60, 255)


def heat_map(tensor: View | Difference | Tree, index: Index = ()) -> Figure:
    """Returns a picture of a tensor's values, with the borders of its shards or stored pieces.

        sx.display.heat_map(checkpoint["model.embed_tokens.weight"], np.s_[:512, 100:300])

    It reads only the part that it shows. A cell that spans several values takes the one of the largest magnitude, so
    no outlier or NaN is lost.

    Args:
        tensor: A view, an array in any layout, packed or not, an NNX Variable, or an entry of `sx.diff`.
        index: The part to show, as integers and slices. Of axes before the last two it takes the first entry.
    """
    pixels = pixels_of(tensor, index)
    rows, columns = pixels.values.shape
    cell_width = min(_MAX_WIDTH / columns, 44)
    cell_height = min(_MAX_HEIGHT / rows, 24)
    is_finite = np.isfinite(pixels.values)
    largest = float(np.abs(pixels.values[is_finite]).max(initial=0))

    title = f"{_subject(tensor)}{list(pixels.shape)} at [{_window_as_index(pixels)}]"
    facts = [f"The largest magnitude is {largest:.3g}."]
    if pixels.steps != (1, 1):
        facts.append("A cell is the largest of {}×{} values.".format(*pixels.steps))
    pieces = len(np.unique(pixels.shards))
    if pieces > 1:
        facts.append(f"Lines divide {pieces} shards.")
    if not is_finite.all():
        facts.append(f"{np.count_nonzero(~is_finite):,} cell(s) hold a NaN or an infinity.")
    canvas = Canvas(title)
    canvas.text(0, 31, " ".join(facts))

    colours = _colours(pixels.values / (largest or 1))
    canvas.image(_LEFT, _TOP, cell_width * columns, cell_height * rows, _png(colours))
    _draw_borders(canvas, pixels.shards, cell_width, cell_height)
    _draw_cells(canvas, pixels, cell_width, cell_height)
    _draw_axes(canvas, pixels, cell_width * columns, cell_height * rows)
    _draw_legend(canvas, _LEFT + cell_width * columns + 16, largest)
    return canvas.figure(
        _TOP + max(cell_height * rows, _LEGEND_HEIGHT) + 8, "\n".join([canvas.title, *facts])
    )


def _subject(tensor: object) -> str:
    if isinstance(tensor, Difference):
        return f"Change in {tensor.key} "
    return f"{tensor.tensors[0].key} " if isinstance(tensor, View) else ""


def _window_as_index(pixels: Pixels) -> str:
    entries = []
    for axis, (start, stop) in enumerate(zip(pixels.window.offsets, pixels.window.ends, strict=True)):
        entries.append(f"{start}:{stop}" if axis in pixels.axes else str(start))
    return ", ".join(entries)


def _colours(shares: np.ndarray) -> np.ndarray:
    """Returns RGBA for values from -1 to 1. Zero is transparent, which suits any theme."""
    colours = np.empty((*shares.shape, 4), np.uint8)
    is_finite = np.isfinite(shares)
    colours[..., :3] = np.where(shares[..., None] > 0, _POSITIVE, _NEGATIVE)
    strength = np.sqrt(np.abs(np.where(is_finite, shares, 0)))
    colours[..., 3] = np.round(31 * strength) * (255 / 31)  # few levels keep the PNG small
    colours[~is_finite] = _NOT_FINITE
    return colours


def _png(colours: np.ndarray) -> str:
    """Returns the picture as a data URL."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", colours.shape[1], len(colours), 8, 6, 0, 0, 0)  # 8-bit RGBA
    lines = zlib.compress(b"".join(b"\0" + row.tobytes() for row in colours))
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _draw_borders(canvas: Canvas, shards: np.ndarray, cell_width: float, cell_height: float) -> None:
    for row, start, stop in _runs(shards[1:] != shards[:-1]):
        y = _TOP + (row + 1) * cell_height
        canvas.line([(_LEFT + start * cell_width, y), (_LEFT + stop * cell_width, y)], "currentColor")
    for column, start, stop in _runs((shards[:, 1:] != shards[:, :-1]).T):
        x = _LEFT + (column + 1) * cell_width
        canvas.line([(x, _TOP + start * cell_height), (x, _TOP + stop * cell_height)], "currentColor")


def _runs(marks: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns the row, the start and the stop of each run of True."""
    rows, edges = np.nonzero(np.diff(marks, axis=1, prepend=False, append=False))
    return list(zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def _draw_cells(canvas: Canvas, pixels: Pixels, cell_width: float, cell_height: float) -> None:
    """Gives each cell its value as a tooltip if they are few, and otherwise frames those that are not finite."""
    first_row, first_column = pixels.as_matrix(pixels.window.offsets, 0)
    is_few = pixels.values.size <= _MAX_TIPS
    marked = np.argwhere(is_few | ~np.isfinite(pixels.values))
    for row, column in marked[:_MAX_TIPS].tolist():
        value = pixels.values[row, column]
        x = _LEFT + column * cell_width
        y = _TOP + row * cell_height
        tip = f"[{first_row + row * pixels.steps[0]}, {first_column + column * pixels.steps[1]}]: {value:.4g}"
        if is_few:
            canvas.rect(x, y, cell_width, cell_height, "transparent", tip=tip)
        else:
            canvas.line(_frame(x - 3, y - 3, cell_width + 6, cell_height + 6), ALARM, width=2, tip=tip)


def _frame(x: float, y: float, width: float, height: float) -> list[tuple[float, float]]:
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height), (x, y)]


def _draw_axes(canvas: Canvas, pixels: Pixels, width: float, height: float) -> None:
    first_row, first_column = pixels.as_matrix(pixels.window.offsets, 0)
    rows, columns = pixels.as_matrix(pixels.window.sizes, 1)
    canvas.line(_frame(_LEFT, _TOP, width, height), GREY)
    canvas.text(_LEFT, _TOP - 4, first_column)
    if columns > 1:
        canvas.text(_LEFT + width, _TOP - 4, first_column + columns - 1, anchor="end")
    if rows > 1:
        canvas.text(_LEFT - 5, _TOP + 11, first_row, anchor="end")
        canvas.text(_LEFT - 5, _TOP + height, first_row + rows - 1, anchor="end")


def _draw_legend(canvas: Canvas, left: float, largest: float) -> None:
    canvas.image(left, _TOP, 12, _LEGEND_HEIGHT, _png(_colours(np.linspace(1, -1, 61)[:, None])))
    for share in (1, 0, -1):
        y = _TOP + 9 + (_LEGEND_HEIGHT - 9) * (1 - share) / 2
        canvas.text(left + 17, y, f"{share * largest or 0:.3g}")
