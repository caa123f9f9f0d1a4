"""Writing pairs of names that differ only in their indices as one pair of patterns."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

Rest = TypeVar("Rest")

Row = tuple[str, list[str], Rest]
"""A path, the other names that go with it, and a value that must be equal for rows to be merged."""

Column = tuple[str, ...]
"""One index, as each of several names has it."""

INDEX = re.compile(r"(?<![^._])(\d{1,9})(?![^.])")
"""A step that is a number, or the number at the end of one of Linen's names, such as `Dense_0`."""

_LETTERS = "ijklmnpq"


def as_patterns(rows: Iterable[Row[Rest]]) -> list[Row[Rest]]:
    """Returns the rows, with those that one pattern describes merged into that pattern."""
    groups: dict[tuple[str, ...], list[Row[Rest]]] = {}
    for row in rows:
        groups.setdefault(_between_indices(row[0]), []).append(row)
    return [row for members in groups.values() for row in _folded(members, 0)]


def _folded(rows: list[Row[Rest]], tried: int) -> list[Row[Rest]]:
    """Merges `rows`. If no pattern fits all, it divides them by their last index, then by the one before, and so on."""
    if len(rows) == 1:
        return rows
    columns = _columns([path for path, _, _ in rows])
    merged = _merged(rows, columns)
    if merged is not None:
        return [merged]
    parts: dict[str, list[Row[Rest]]] = {}
    for row, index in zip(rows, columns[-1 - tried], strict=True):
        parts.setdefault(index, []).append(row)
    return [row for part in parts.values() for row in _folded(part, tried + 1)]


def _merged(rows: list[Row[Rest]], columns: list[Column]) -> Row[Rest] | None:
    """Returns the one row that stands for all `rows`, whose paths have these `columns`, or None if there is none."""
    _, first_names, first_rest = rows[0]
    if any(rest != first_rest or len(names) != len(first_names) for _, names, rest in rows):
        return None
    free = [letter for letter in _LETTERS if not any(f"{{{letter}}}" in name for name in first_names)]
    varying = [column for column in columns if len(set(column)) > 1]
    letters = dict(zip(varying, free, strict=False))
    if len(letters) != len(varying):
        return None
    patterns = []
    for counterparts in zip(*([path, *names] for path, names, _ in rows), strict=True):
        pattern = _pattern(counterparts, letters)
        if pattern is None:
            return None
        patterns.append(pattern)
    return patterns[0], patterns[1:], first_rest


def _between_indices(name: str) -> tuple[str, ...]:
    return tuple(INDEX.split(name)[::2])


def _columns(names: Sequence[str]) -> list[Column]:
    return list(zip(*(INDEX.findall(name) for name in names), strict=True))


def _pattern(names: Sequence[str], letters: dict[Column, str]) -> str | None:
    """Returns the pattern that gives all `names`, or None if they differ in more than the columns with `letters`."""
    texts, *others = set(map(_between_indices, names))
    if others:
        return None
    pattern = texts[0]
    for column, text in zip(_columns(names), texts[1:], strict=True):
        if column in letters:
            pattern += f"{{{letters[column]}}}{text}"
        elif len(set(column)) == 1:
            pattern += column[0] + text
        else:
            return None
    return pattern
