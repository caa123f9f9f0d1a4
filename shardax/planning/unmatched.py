"""What a plan says about parameters, keys, rules and globs that found no partner."""

import dataclasses
import math
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from shardax.errors import MissingSourceError, ShardaxError, ShardaxWarning, UnusedSourceError
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.globs import Globs
from shardax.layouts.trees import Leaf
from shardax.planning.porting.proposals import propose
from shardax.planning.rule_table import RuleTable, regex_of
from shardax.planning.rules import Rule, Stack, keys_in
from shardax.text import nearest_names, suggestion

_SUGGESTED = 20  # finding the nearest names is slow, and only the first problems are shown


@dataclasses.dataclass(frozen=True)
class Advice:
    """What to do about each kind of problem. By default it is for someone who wrote the rules."""

    missing: str = "Give it the right key, or sx.keep() for its initial value."
    unused: str = "Add a rule for it, or list it in `ignore`."
    shape: str = "Mend the rule or the model."
    transposed: str = "The shapes are transposes: add or remove `.T`."


@dataclasses.dataclass(frozen=True)
class Missing:
    """A parameter, the `keys` that it looked for, and its `rule` if it has one."""

    leaf: Leaf
    keys: list[str]
    rule: Rule | None


@dataclasses.dataclass(frozen=True)
class Unmatched:
    """The parameters without a source, and the keys that nothing took."""

    checkpoint: Checkpoint
    missing: Sequence[Missing]
    unused: Sequence[str]
    ignored: Collection[str]
    advice: Advice

    def problems(
        self, rules: Sequence[Any], found: Sequence[str]
    ) -> tuple[list[ShardaxError], list[ShardaxError]]:
        """Returns those of the parameters, and those of the keys. What a proposal would pair is one problem."""
        order = {id(rule): index for index, rule in enumerate(rules)}
        ported = [
            (one.leaf.path, key)
            for one in sorted(self.missing, key=lambda one: order.get(id(one.rule), 0))
            if one.rule and not isinstance(one.rule, Stack) and (key := next(keys_in(one.rule), None))
        ]
        shapes = {key: self.checkpoint[key].shape for key in self.unused}
        proposal = propose(ported, shapes, found) if ported else None
        if proposal is None:
            return self._of_parameters(), self._of_keys()
        rest = dataclasses.replace(
            self,
            missing=[one for one in self.missing if one.leaf.path not in proposal.paths],
            unused=[key for key in self.unused if key not in proposal.keys],
        )
        first = next(one.leaf for one in self.missing if one.leaf.path in proposal.paths)
        renames = MissingSourceError(
            f"{self.checkpoint.name} has no keys for {len(proposal.paths)} parameters, such as {first.path} "
            f"{first.shape}. By shape and order they would be these; check them, and add them to `rename`:\n"
            f"{proposal.text}"
        )
        return [renames, *rest._of_parameters()], rest._of_keys()

    def _of_parameters(self) -> list[ShardaxError]:
        problems: list[ShardaxError] = []
        for index, one in enumerate(self.missing):
            leaf = one.leaf
            keys = one.keys
            name = self.checkpoint.name
            more = f" and {len(keys) - 2} more" if len(keys) > 2 else ""
            if keys[0] in self.checkpoint.unread:
                lack = f"needs {keys[0]!r}, which cannot be read from {name}: it is {self.checkpoint.unread[keys[0]]}"
            elif one.rule is None:
                lack = f"has no rule, and {name} has no such key"
            elif keys[0] in self.ignored:
                lack = f"needs {keys[0]!r}, but `ignore` leaves that key out"
            else:
                lack = f"needs {', '.join(map(repr, keys[:2]))}{more}, which {name} lacks"
            hint = self._nearest(leaf, keys[0]) if index < _SUGGESTED and keys[0] not in self.ignored else ""
            problems.append(
                MissingSourceError(f"{leaf.path} {leaf.shape} {lack}.{hint} {self.advice.missing}")
            )
        return problems

    def _nearest(self, leaf: Leaf, key: str) -> str:
        pool = self.unused or list(self.checkpoint)
        fitting = [other for other in pool if self.checkpoint[other].size == math.prod(leaf.shape)]
        nearest = nearest_names(key, fitting) or nearest_names(key, pool)
        return f" The nearest key is {nearest[0]!r} {self.checkpoint[nearest[0]].shape}." if nearest else ""

    def _of_keys(self) -> list[ShardaxError]:
        return [
            UnusedSourceError(
                f"No parameter takes {key!r} {self.checkpoint[key].shape} of {self.checkpoint.name}. "
                + self.advice.unused
            )
            for key in self.unused
        ]


def warn_of_unused_rules(table: RuleTable, leaves: Sequence[Leaf]) -> None:
    """A mistyped rule leaves its parameter to a later one, which may load it wrongly."""
    paths = [path for leaf in leaves for path in (leaf.path, *leaf.aliases)]
    for index, pattern in enumerate(table.unused()):
        if index == _SUGGESTED:
            return _warn(f"{len(table.unused()) - index} more rules apply to no parameter.")
        if taken := next(filter(re.compile(regex_of(pattern)).fullmatch, paths), None):
            _warn(f"The rule {pattern!r} is never used: a literal path or an earlier pattern takes {taken}.")
        else:
            _warn(f"The rule {pattern!r} matches no parameter.{suggestion(pattern, paths, 'paths')}")
    return None


def warn_of_unmatched_ignore(globs: Iterable[str], checkpoint: Checkpoint) -> None:
    """For each of the user's globs that leaves out nothing."""
    for glob in globs:
        if Globs({glob: True}).get([*checkpoint, *checkpoint.unread]) is None:
            _warn(f"{glob!r} in `ignore` matches no key of {checkpoint.name}.{suggestion(glob, checkpoint)}")


def _warn(message: str) -> None:
    warnings.warn(message, ShardaxWarning, stacklevel=6)
