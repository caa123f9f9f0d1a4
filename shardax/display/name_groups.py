"""Folding names that differ only in their indices, so that 100,000 tensors make a few rows."""

import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

Facts = TypeVar("Facts", bound=Hashable)

_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")
_RUNS_SHOWN = 4


def folded(rows: Iterable[tuple[str, Facts]]) -> list[tuple[str, int, Facts]]:
    """Returns one row, such as `layers.{0-29}.up`, with its count for each set of names that have equal facts."""
    groups: dict[tuple[tuple[str, ...], Facts], list[list[str]]] = {}
    for name, facts in rows:
        pieces = _INDEX.split(name)  # texts and indices in turn
        groups.setdefault((tuple(pieces[::2]), facts), []).append(pieces[1::2])
    found = []
    for (texts, facts), members in groups.items():
        indices = [_runs(set(column)) for column in zip(*members, strict=True)]
        name = "".join(text + index for text, index in zip(texts, [*indices, ""], strict=True))
        found.append((name, len(members), facts))
    return sorted(found, key=lambda row: sort_key(row[0]))


def folded_names(names: Iterable[str]) -> list[str]:
    """Returns the names, with those that differ only in their indices folded into one."""
    return [name for name, _, _ in folded((name, None) for name in names)]


def without_indices(name: str) -> tuple[str, ...]:
    """Returns what names that fold into one row have in common."""
    return tuple(_INDEX.split(name)[::2])


def sort_key(name: str) -> tuple[str, list[int]]:
    """Returns the key that sorts names, folded or not, by their words and then by their numbers."""
    words = re.sub(r"\{[^}]*\}|\d+", "", name)
    numbers = [int(number) for number in re.findall(r"[0-9]{1,9}", name)]
    return words, numbers


def _runs(indices: set[str]) -> str:
    """Writes indices as runs, such as `{0-3,7}`."""
    if len(indices) == 1:
        return indices.pop()
    runs: list[list[int]] = []
    for index in sorted(map(int, indices)):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(shown) > _RUNS_SHOWN:
        shown = [*shown[:2], "...", shown[-1]]
    return "{" + ",".join(shown) + "}"
