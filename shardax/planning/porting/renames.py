"""The `rename` table of `torch_rules`: from a module's path here to its name in PyTorch."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from shardax.errors import RuleError, ShardaxWarning
from shardax.planning.rule_table import filled, regex_of, wildcards_of
from shardax.text import suggestion


@dataclasses.dataclass(frozen=True)
class Renamed:
    """What `rename` says of one path.

    Attributes:
        names: Its name in PyTorch, or those of the modules that it joins. Stacked axes stay as `{i}`.
        whole: Whether a pattern named the path itself, and not just a module above it.
        fused: The paths that share the name, in their stored order, if there are several.
    """

    names: tuple[str, ...]
    whole: bool = False
    fused: tuple[str, ...] = ()


class Renames:
    """A pattern renames a module with all that is under it. Of several, the most specific one applies."""

    def __init__(self, table: Any) -> None:
        if not isinstance(table, Mapping) or not all(isinstance(x, str) for x in (*table, *table.values())):
            raise RuleError(
                f"`rename` is a dict from the paths of modules here to their names in PyTorch, but got {table!r}."
            )
        self._table = dict(table)
        self._used = set[str]()
        patterns = [(pattern, given) for given in table for pattern in _apart(given)]
        patterns.sort(key=lambda pair: _specificity(pair[0]), reverse=True)
        self._patterns = [(re.compile(regex_of(pattern)), pattern, given) for pattern, given in patterns]

    def of(self, path: str, *, exactly: bool = False) -> Renamed:
        """With `exactly`, only a pattern that spells out the last step of `path` counts."""
        steps = path.split(".") if path else []
        for regex, pattern, given in self._patterns:
            if exactly and pattern.endswith("*"):
                continue
            for count in (len(steps),) if exactly else range(len(steps), -1, -1):
                if (count or not pattern) and (match := regex.fullmatch(".".join(steps[:count]))):
                    self._used.add(given)
                    indices = dict(zip(wildcards_of(pattern), match.groups(), strict=True))
                    return self._applied(given, indices, steps[count:])
        return Renamed((path,))

    def warn_of_unused(self, known: Collection[str]) -> None:
        """For each pattern that applied to nothing."""
        for given in self._table:
            if given not in self._used:
                warnings.warn(
                    f"{given!r} in `rename` renames no module. Its keys are the paths here, and its values the "
                    f"names in PyTorch.{suggestion(given, known, 'paths')}",
                    ShardaxWarning,
                    stacklevel=3,
                )

    def _applied(self, given: str, indices: dict[str, str], below: list[str]) -> Renamed:
        target = self._table[given]
        stacked = {name: f"{{{name}}}" for name in wildcards_of(target) if not name.startswith("*")}

        def paths(patterns: str, indices: dict[str, str]) -> tuple[str, ...]:
            return tuple(".".join(filter(None, (filled(p, indices), *below))) for p in _apart(patterns))

        if "+" in given and "+" in target:
            raise RuleError(
                f"{given!r}: {target!r} in `rename` joins modules on both sides. Pair them one by one."
            )
        return Renamed(
            paths(target, stacked | indices), not below, paths(given, indices) if "+" in given else ()
        )


def _apart(pattern: str) -> list[str]:
    """`a.q+k` is `a.q` and `a.k`."""
    first, *others = pattern.split("+")
    parent, dot, _ = first.rpartition(".")
    return [first, *(parent + dot + other for other in others)]


def _specificity(pattern: str) -> tuple[int, int]:
    return sum(step not in ("", "*") for step in pattern.split(".")), -len(wildcards_of(pattern))
