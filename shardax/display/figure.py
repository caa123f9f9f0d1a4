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
_CELL_STYLE = "text-align:left;padding:1px 14px 1px 0"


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
    """Writes a number of bytes in the largest decimal unit that they fill."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            decimals = 2 if nbytes < 10 * size else 1
            return f"{nbytes / size:.{decimals}f} {unit}"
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
        notes = [f"... and {len(rows) - _ROWS_SHOWN:,} more rows", *notes]
        rows = rows[:_ROWS_SHOWN]
    used = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    cells = []
    for row in (header, *rows):
        cells.append([_shortened(printable(row[index]), whole) for index in used])
    return Figure(_as_text(title, cells, notes), _as_html(title, cells, notes))


def _as_text(title: str, cells: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells if row]
    return "\n".join([printable(title), *lines, *map(printable, notes)])


def _as_html(title: str, cells: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    header, *rows = cells
    head = "".join(
        f'<th style="{_CELL_STYLE};border-bottom:1px solid #8888">{escaped(name)}</th>' for name in header
    )
    body = "".join(f"<tr>{''.join(map(_html_cell, row))}</tr>" for row in rows)
    footer = "".join(f'<div style="opacity:.75">{escaped(note)}</div>' for note in notes)
    return (
        '<div style="font:12px/1.5 ui-monospace,monospace;overflow-x:auto">'
        f'<b>{escaped(title)}</b><table style="border-collapse:collapse;font:inherit;color:inherit;margin:4px 0">'
        f"<tr>{head}</tr>{body}</table>{footer}</div>"
    )


def _html_cell(text: str) -> str:
    wrapping = ";white-space:nowrap" if len(text) < _WRAPPED_LENGTH else ""
    return f'<td style="{_CELL_STYLE}{wrapping}">{escaped(text)}</td>'


def _shortened(text: str, whole: bool) -> str:
    return text if whole or len(text) <= _NAME_LENGTH else text[: _NAME_LENGTH - 3] + "..."
