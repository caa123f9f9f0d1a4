"""What every table and picture is: HTML for a notebook, and text for a terminal.

Names come from strangers' files, so all text passes through `printable` or `escaped`.
"""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from shardax.text import printable

_ROWS_SHOWN = 120
_NAME_LENGTH = 120
_WRAPPED_LENGTH = 24


@dataclass(frozen=True, repr=False)
class Figure:
    """A table or a picture. Jupyter shows its `html`, which for a picture is SVG; `print` gives its `text`."""

    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def escaped(text: object) -> str:
    """Returns `text` for HTML or SVG."""
    return html.escape(printable(text))


def in_units(nbytes: float) -> str:
    """Bytes in the largest decimal unit that they fill."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.{2 if nbytes < 10 * size else 1}f} {unit}"
    return f"{int(nbytes)} B"


def table(
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    notes: Sequence[str] = (),
    whole: bool = False,
) -> Figure:
    """Returns a table without its empty columns, and unless `whole` without the rows past a screenful or two."""
    if not whole and len(rows) > _ROWS_SHOWN:
        rows, notes = rows[:_ROWS_SHOWN], [f"... and {len(rows) - _ROWS_SHOWN:,} more rows", *notes]
    used = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    cells = [[_shortened(printable(row[index]), whole) for index in used] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells if row]
    text = "\n".join([printable(title), *lines, *map(printable, notes)])

    cell = "text-align:left;padding:1px 14px 1px 0"
    head = "".join(
        f'<th style="{cell};border-bottom:1px solid #8888">{escaped(name)}</th>' for name in cells[0]
    )
    body = "".join(
        "<tr>" + "".join(f'<td style="{cell}{_wrapping(c)}">{escaped(c)}</td>' for c in row) + "</tr>"
        for row in cells[1:]
    )
    footer = "".join(f'<div style="opacity:.75">{escaped(note)}</div>' for note in notes)
    markup = (
        '<div style="font:12px/1.5 ui-monospace,monospace;overflow-x:auto">'
        f'<b>{escaped(title)}</b><table style="border-collapse:collapse;font:inherit;color:inherit;margin:4px 0">'
        f"<tr>{head}</tr>{body}</table>{footer}</div>"
    )
    return Figure(text, markup)


def _wrapping(text: str) -> str:
    return ";white-space:nowrap" if len(text) < _WRAPPED_LENGTH else ""


def _shortened(text: str, whole: bool) -> str:
    return text if whole or len(text) <= _NAME_LENGTH else text[: _NAME_LENGTH - 3] + "..."
