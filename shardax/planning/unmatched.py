"""What a plan says about parameters, keys and rules that found no partner."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence

from shardax.errors import MissingSourceError, RuleError, ShardaxError, UnusedSourceError
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.trees import Leaf
from shardax.planning.porting.proposals import propose
from shardax.planning.rule_table import RuleTable, regex_of
from shardax.planning.rules import Rule, Stack, TorchKey, keys_in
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
        self, rules: Sequence[object], found: Sequence[str]
    ) -> tuple[list[ShardaxError], list[ShardaxError]]:
        """Returns the errors of the parameters, and those of the keys. All that a proposal would pair is one error.

        `found` are the paths that have a source.
        """
        ported = self._from_torch_rules(rules)
        shapes = {key: self.checkpoint[key].shape for key in self.unused}
        proposal = propose(ported, shapes, found) if ported else None
        if proposal is None:
            return self._of_parameters(), self._of_keys()
        rest = dataclasses.replace(
            self,
            missing=[parameter for parameter in self.missing if parameter.leaf.path not in proposal.paths],
            unused=[key for key in self.unused if key not in proposal.keys],
        )
        first = next(parameter.leaf for parameter in self.missing if parameter.leaf.path in proposal.paths)
        renames = MissingSourceError(
            f"{self.checkpoint.name} has no keys for {len(proposal.paths)} parameters, such as {first.path} "
            f"{first.shape}. By shape and order they would be these; check them, and add them to `rename`:\n"
            f"{proposal.text}"
        )
        return [renames, *rest._of_parameters()], rest._of_keys()

    def _from_torch_rules(self, rules: Sequence[object]) -> list[tuple[str, TorchKey]]:
        """Returns the path and first key of each missing parameter that `torch_rules` named, in the rules' order."""
        order = {id(rule): index for index, rule in enumerate(rules)}
        ported = []
        for parameter in sorted(self.missing, key=lambda parameter: order.get(id(parameter.rule), 0)):
            if parameter.rule is None or isinstance(parameter.rule, Stack):
                continue
            key = next(keys_in(parameter.rule), None)
            if key is not None:
                ported.append((parameter.leaf.path, key))
        return ported

    def _of_parameters(self) -> list[ShardaxError]:
        problems: list[ShardaxError] = []
        for index, parameter in enumerate(self.missing):
            leaf = parameter.leaf
            key = parameter.keys[0]
            hint = self._nearest(leaf, key) if index < _SUGGESTED and key not in self.ignored else ""
            message = f"{leaf.path} {leaf.shape} {self._cause(parameter)}.{hint} {self.advice.missing}"
            problems.append(MissingSourceError(message))
        return problems

    def _cause(self, parameter: Missing) -> str:
        keys = parameter.keys
        name = self.checkpoint.name
        if keys[0] in self.checkpoint.unread:
            return f"needs {keys[0]!r}, which cannot be read from {name}: it is {self.checkpoint.unread[keys[0]]}"
        if parameter.rule is None:
            return f"has no rule, and {name} has no such key"
        if keys[0] in self.ignored:
            return f"needs {keys[0]!r}, but `ignore` leaves that key out"
        more = f" and {len(keys) - 2} more" if len(keys) > 2 else ""
        return f"needs {', '.join(map(repr, keys[:2]))}{more}, which {name} lacks"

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


def unused_rule_errors(table: RuleTable, leaves: Sequence[Leaf]) -> list[RuleError]:
    """Returns an error for each rule that no parameter took, since another may have loaded its parameter wrongly.

    A pattern may be overridden by literal paths, which is how a table is corrected.
    """
    paths = [path for leaf in leaves for path in (leaf.path, *leaf.aliases)]
    errors: list[RuleError] = []
    for pattern in table.unused():
        matches = list(filter(re.compile(regex_of(pattern)).fullmatch, paths))
        hidden = [path for path in matches if not table.has_literal(path)]
        if hidden:
            cause = f"is never used, as an earlier pattern takes {hidden[0]}. Put it first, or remove it."
        elif not matches:
            hint = suggestion(pattern, paths, "paths") if len(errors) < _SUGGESTED else ""
            cause = f"matches no parameter.{hint} Correct its path, or remove it."
        else:
            continue
        errors.append(RuleError(f"The rule {pattern!r} {cause}"))
    return errors
