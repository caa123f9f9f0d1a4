"""The `rename` table of `torch_rules`: from a module's path here to its name in PyTorch."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from shardax.errors import RuleError, raise_all
from shardax.planning.porting.layer_types import ancestors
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

    def __init__(self, table: Mapping[str, str]) -> None:
        if not isinstance(table, Mapping) or not all(isinstance(x, str) for x in (*table, *table.values())):
            raise RuleError(
                f"`rename` is a dict from the paths of modules here to their names in PyTorch, but got {table!r}."
            )
        self._table = dict(table)
        self._used = set[str]()
        patterns = [(pattern, entry) for entry in table for pattern in _fused_parts(entry)]
        patterns.sort(key=lambda pair: _specificity(pair[0]), reverse=True)
        self._patterns = [(re.compile(regex_of(pattern)), pattern, entry) for pattern, entry in patterns]

    def of(self, path: str, *, exactly: bool = False) -> Renamed:
        """Returns what `path` is renamed to. With `exactly`, only a pattern that spells out its last step counts."""
        steps = path.split(".") if path else []
        for regex, pattern, entry in self._patterns:
            if exactly and pattern.endswith("*"):
                continue
            for count in (len(steps),) if exactly else range(len(steps), -1, -1):
                if count == 0 and pattern:  # only the empty pattern renames the root
                    continue
                if match := regex.fullmatch(".".join(steps[:count])):
                    self._used.add(entry)
                    indices = dict(zip(wildcards_of(pattern), match.groups(), strict=True))
                    return self._applied(entry, indices, steps[count:])
        return Renamed((path,))

    def check_all_match(self, parameters: Collection[str]) -> None:
        """Raises for each entry that matches none of `parameters` or their modules.

        The module that it was meant for would take another name, and perhaps the weights of another module.
        """
        paths = {path for parameter in parameters for path in (*ancestors(parameter), parameter)}
        modules = {parameter.rpartition(".")[0] or parameter for parameter in parameters}
        matching = set(self._used)
        for regex, _, entry in self._patterns:
            if entry not in matching and any(map(regex.fullmatch, paths)):
                matching.add(entry)  # a more specific entry overrides it
        problems = []
        for entry in self._table:
            if entry not in matching:
                problems.append(
                    RuleError(
                        f"{entry!r} in `rename` renames no module. Its keys are the paths here, and its values the "
                        f"names in PyTorch.{suggestion(entry, modules, 'paths')}"
                    )
                )
        raise_all(problems)

    def _applied(self, entry: str, indices: dict[str, str], below: list[str]) -> Renamed:
        """Returns the result of the table's `entry`, for a path that has the steps `below` after what it matched."""
        target = self._table[entry]
        stacked = {name: f"{{{name}}}" for name in wildcards_of(target) if not name.startswith("*")}

        def paths(patterns: str, indices: dict[str, str]) -> tuple[str, ...]:
            return tuple(".".join(filter(None, (filled(p, indices), *below))) for p in _fused_parts(patterns))

        if "+" in entry and "+" in target:
            raise RuleError(
                f"{entry!r}: {target!r} in `rename` joins modules on both sides. Pair them one by one."
            )
        names = paths(target, stacked | indices)
        fused = paths(entry, indices) if "+" in entry else ()
        return Renamed(names, whole=not below, fused=fused)


def _fused_parts(pattern: str) -> list[str]:
    """Returns `a.q` and `a.k` for `a.q+k`."""
    first, *others = pattern.split("+")
    parent, dot, _ = first.rpartition(".")
    return [first, *(parent + dot + other for other in others)]


def _specificity(pattern: str) -> tuple[int, int]:
    """Returns a sort key by which more spelt-out steps win, and then fewer wildcards."""
    return sum(step not in ("", "*") for step in pattern.split(".")), -len(wildcards_of(pattern))
