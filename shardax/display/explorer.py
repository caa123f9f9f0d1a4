"""A table that unfolds, filters and sorts in the browser. Where scripts do not run, a static one stands in."""

import base64
import dataclasses
import functools
import gzip
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import Literal, TypeAlias

from shardax.display.figure import Figure
from shardax.text import printable

Cell: TypeAlias = str | int | float | None


@dataclasses.dataclass(frozen=True)
class Column:
    """One value for each tensor.

    Attributes:
        unit: How a cell is written.
        fold: What a group shows of its members. "same" is their common value, if they have one.
        alarm: Whether any value but None and `calm` is a fault.
        picture: The colours with which the picture of layer against kind can show it: by the ratio to the
            median of its kind, or on one scale for all.
    """

    name: str
    cells: Sequence[Cell]
    unit: Literal["text", "count", "bytes", "number", "share"] = "text"
    fold: Literal["same", "sum", "max", "min", "mean", "norm"] = "same"
    alarm: bool = False
    calm: int | None = 0
    picture: Literal["ratio", "scale"] | None = None


@dataclasses.dataclass(frozen=True)
class Detail:
    """What unfolds under one tensor: counts of magnitudes by their exponent, and the largest channels of each axis."""

    histogram: dict[int, int]
    channels: Sequence[Sequence[tuple[int, float]]]


MOST_DETAILS = 4000
"""Of a larger table only so many tensors unfold further, so that the notebook stays small."""


def explorer(
    static: Figure,
    names: Sequence[str],
    columns: Sequence[Column],
    *,
    title: str,
    notes: Sequence[str] = (),
    details: dict[int, Detail] | None = None,
) -> Figure:
    """Returns `static` with a script that replaces it by a row for each of `names`.

    All text goes to the script as compressed data, which it only ever shows as text.
    """
    content = {
        "title": printable(title),
        "notes": list(map(printable, notes)),
        "names": list(map(printable, names)),
        "columns": [vars(column) | _encoded(column) for column in columns if _is_used(column)],
        "details": {row: _encoded_detail(detail) for row, detail in (details or {}).items()},
    }
    text = json.dumps(content, separators=(",", ":"))
    packed = gzip.compress(text.encode(), compresslevel=5, mtime=0)
    data = base64.b64encode(packed).decode()
    markup = (
        f'<div class="shardax-view" data-content="{data}">{static.html}</div><script>{_script()}</script>'
    )
    return Figure(static.text, markup)


def _is_used(column: Column) -> bool:
    return any(cell not in ("", None) for cell in column.cells)


def _encoded(column: Column) -> dict[str, Sequence[Cell]]:
    if column.unit == "text":  # most rows repeat a few texts
        places: dict[Cell, int] = {}
        cells = [places.setdefault(cell, len(places)) for cell in column.cells]
        return {"cells": cells, "texts": list(map(printable, places))}
    if column.unit in ("number", "share"):
        return {"cells": list(map(_rounded, column.cells))}
    return {"cells": column.cells}


def _encoded_detail(detail: Detail) -> dict[str, object]:
    channels = [[(index, _rounded(peak)) for index, peak in axis] for axis in detail.channels]
    return {"histogram": list(detail.histogram.items()), "channels": channels}


def _rounded(number: Cell) -> Cell:
    """Rounds a number to three digits. NaN and the infinities become the strings that JavaScript reads them from."""
    if not isinstance(number, float):
        return number
    return float(f"{number:.3g}") if math.isfinite(number) else json.dumps(number)


@functools.cache
def _script() -> str:
    """Returns the two scripts and the style sheet as one function that runs itself, without comments or indents."""
    files = resources.files("shardax.display")
    css = files.joinpath("explorer.css").read_text("utf-8")
    style = json.dumps(" ".join(css.split()))
    source = "\n".join(
        files.joinpath(name).read_text("utf-8") for name in ("explorer.js", "layer_picture.js")
    )
    lines = [line.strip() for line in source.splitlines()]
    code = "\n".join(line for line in lines if line and not line.startswith("//"))
    return f"(() => {{const STYLE = {style};\n{code}\nstart();}})()"
