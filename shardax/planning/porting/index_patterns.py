"""Writing pairs of names that differ only in their indices as one pair of patterns."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

Rest = TypeVar("Rest")

INDEX = re.compile(r"(?<![^._])(\d{1,9})(?![^.])")
"""A step that is a number, or the number at the end of one of Linen's names, such as `Dense_0`."""

_LETTERS = "ijklmnpq"


def as_patterns(rows: Iterable[tuple[str, list[str], Rest]]) -> list[tuple[str, list[str], Rest]]:
    """Rows of a path, its other names and anything else. Those that one pattern describes become one."""
    groups: dict[tuple[str, ...], list[tuple[str, list[str], Rest]]] = {}
    for row in rows:
        groups.setdefault(tuple(INDEX.split(row[0])[::2]), []).append(row)
    return [row for members in groups.values() for row in _folded(members, 0)]


def _folded(members: list[tuple[str, list[str], Rest]], tried: int) -> list[tuple[str, list[str], Rest]]:
    """If no pattern fits all, they are parted by their last index, then by the one before, and so on."""
    (_, names, rest), paths = members[0], [path for path, _, _ in members]
    columns = _columns(paths)
    if len(members) == 1:
        return members
    free = [letter for letter in _LETTERS if not any(f"{{{letter}}}" in name for name in names)]
    varying = [column for column in columns if len(set(column)) > 1]
    letters = dict(zip(varying, free, strict=False))
    if len(letters) == len(varying) and all(r == rest and len(n) == len(names) for _, n, r in members):
        others = [_pattern(column, letters) for column in zip(*(n for _, n, _ in members), strict=True)]
        if None not in others:
            return [(str(_pattern(paths, letters)), list(map(str, others)), rest)]
    parts: dict[str, list[tuple[str, list[str], Rest]]] = {}
    for member, index in zip(members, columns[-1 - tried], strict=True):
        parts.setdefault(index, []).append(member)
    return [row for part in parts.values() for row in _folded(part, tried + 1)]


def _columns(names: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(*(INDEX.findall(name) for name in names), strict=True))


def _pattern(names: Sequence[str], letters: dict[tuple[str, ...], str]) -> str | None:
    texts, *others = {tuple(INDEX.split(name)[::2]) for name in names}
    if others or any(len(set(column)) > 1 and column not in letters for column in _columns(names)):
        return None
    holes = [f"{{{letters[column]}}}" if column in letters else column[0] for column in _columns(names)]
    return "".join(text + hole for text, hole in zip(texts, [*holes, ""], strict=True))
