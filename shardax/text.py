"""Names from other people's files, as they appear in messages."""

import difflib
import heapq
from collections.abc import Collection

_CANDIDATES = 300


def printable(text: object) -> str:
    """Returns `text` with control characters written out, so that it cannot steer a terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def nearest_names(name: object, known: Collection[str]) -> list[str]:
    """Returns up to three of `known` that are near `name`, the nearest first."""
    name = str(name)
    if len(known) > _CANDIDATES:
        steps = set(name.split("."))
        known = heapq.nlargest(
            _CANDIDATES, known, key=lambda other: len(steps.intersection(other.split(".")))
        )
    return difflib.get_close_matches(name, known, n=3, cutoff=0.4)


def suggestion(name: object, known: Collection[str], kind: str = "keys") -> str:
    """Returns a sentence with the names in `known` that are nearest to `name`, or nothing."""
    nearest = nearest_names(name, known)
    return f" The nearest {kind} are {', '.join(map(repr, nearest))}." if nearest else ""
