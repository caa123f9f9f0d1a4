"""Finding a path's rule, and the view that the rule makes of a checkpoint."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardax.errors import RuleError
from shardax.geometry.box import Shape
from shardax.io.views.joined import concatenate, stack
from shardax.io.views.view import View
from shardax.layouts.features import Features
from shardax.planning.rules import (
    Concat,
    FirstOf,
    Keep,
    Key,
    Rule,
    Stack,
    TorchKey,
    as_rule,
    inner_rules,
    step_text,
    with_inner_rules,
)

Indices = Mapping[str, str]
Wanted = Sequence[int | None] | None  # the shape that a rule should give, as far as it is known

_WILDCARD = re.compile(r"\{(\w+)\}|\*")


class RuleTable:
    """Rules by path. A literal path comes before any pattern, and of patterns the first match wins."""

    def __init__(self, rules: Mapping[str, Rule | str]) -> None:
        if not isinstance(rules, Mapping) or not all(isinstance(path, str) for path in rules):
            raise RuleError(f"Rules are a dict from dotted paths to rules, but got {rules!r}.")
        checked = {path: as_rule(rule, f"The path {path!r}", may_keep=True) for path, rule in rules.items()}
        self._literal = {path: rule for path, rule in checked.items() if not _WILDCARD.search(path)}
        self._paths = list(checked)
        self._patterns = {}
        self._used: set[str] = set()
        alternatives = []
        group = 1
        for path, rule in checked.items():
            if path not in self._literal:
                alternatives.append(f"({regex_of(path)})")
                self._patterns[group] = (path, rule, tuple(enumerate(wildcards_of(path), group + 1)))
                group += 1 + len(wildcards_of(path))
        self._match = re.compile("|".join(alternatives) or "(?!)").fullmatch

    def find(self, path: str) -> tuple[Rule, Indices] | None:
        """Returns the rule for `path`, and what its wildcards matched."""
        if path in self._literal:
            self._used.add(path)
            return self._literal[path], {}
        match = self._match(path)
        if match is None:
            return None
        pattern, rule, names = self._patterns[match.lastindex or 0]
        self._used.add(pattern)
        return rule, {name: match[group] for group, name in names}

    def unused(self) -> list[str]:
        """Returns the paths and patterns whose rule `find` has not given."""
        return [path for path in self._paths if path not in self._used]


@dataclass(slots=True)
class Outcome:
    """What a rule gives: its view, then those of other alternatives that are present; or what is missing."""

    views: list[View] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    kept: bool = False


def evaluate(rule: Rule, indices: Indices, lookup: Callable[[str], View | None], wanted: Wanted) -> Outcome:
    """Applies `rule` to the entries that `lookup` gives. A step that does not fit raises `RuleError`."""
    if isinstance(rule, Key):
        key = filled(rule.pattern, indices)
        view = lookup(key)
        outcome = Outcome([], [], [key]) if view is None else Outcome([view], [key], [])
        if view is not None and type(rule) is TorchKey:
            _check_stored_shape(rule, key, view)
    elif isinstance(rule, Keep):
        return Outcome(kept=True)
    else:
        outcome = _combine(rule, indices, lookup, _before_steps(rule, wanted))
    for step, arguments in rule.steps:
        try:
            if step == "transpose" and not arguments:
                outcome.views = [view.T for view in outcome.views]
            else:
                outcome.views = [getattr(view, step)(*arguments) for view in outcome.views]
        except RuleError as error:
            raise RuleError(f"{outcome.keys[0]!r}: {error}") from None
    return outcome


def evaluate_kernel(
    rule: Rule,
    indices: Indices,
    lookup: Callable[[str], View | None],
    shape: Shape,
    features: Features | None,
) -> Outcome:
    """As `evaluate`, for a kernel of `shape`. Packed inputs cannot be cut into heads, so then it gives the matrix."""
    try:
        return evaluate(rule, indices, lookup, shape)
    except RuleError:
        if features is None:
            raise
        outcome = evaluate(_to_matrix(rule, features), indices, lookup, features.matrix_shape(shape))
        if not outcome.views or any(view.format is None for view in outcome.views):
            raise
        return outcome


def _to_matrix(rule: Rule, features: Features) -> Rule:
    """Returns `rule` with a last `reshape` that stops at the matrix."""
    if not rule.steps:
        return with_inner_rules(rule, lambda inner: _to_matrix(inner, features))
    *before, (step, sizes) = rule.steps
    return replace(rule, steps=(*before, (step, features.matrix_shape(sizes)))) if step == "reshape" else rule


def steps_of(rule: Rule, indices: Indices, keys: Collection[str]) -> list[str] | None:
    """Returns what happens to the stored `keys` under `rule`, as text. None if it does not read them."""
    before: list[str] | None
    if isinstance(rule, Key):
        before = [] if filled(rule.pattern, indices) in keys else None
    else:
        indices = {**indices, rule.over: "0"} if isinstance(rule, Stack) else indices
        found = (steps_of(inner, indices, keys) for inner in inner_rules(rule))
        before = next((steps for steps in found if steps is not None), None)
        if before is not None and isinstance(rule, (Stack, Concat)):
            before.append(f"{type(rule).__name__.lower()}(axis={rule.axis})")
    return None if before is None else [*before, *(step_text(*step).lstrip(".") for step in rule.steps)]


def _check_stored_shape(rule: TorchKey, key: str, view: View) -> None:
    """A reshape would take a tensor of any shape that has the right size."""
    if rule.shape not in (None, view.shape) and any(step == "reshape" for step, _ in rule.steps):
        raise RuleError(f"{key!r} is {view.shape}, where PyTorch's layer of this size has {rule.shape}.")


def first_key(rule: Rule, indices: Indices, shape: Shape) -> tuple[Rule, str, Shape] | None:
    """For `first_of(key(...), keep())`: that key's rule alone, the key, and the shape that would give `shape`."""
    if not isinstance(rule, FirstOf):
        return None
    if not isinstance(first := rule.rules[0], Key):
        return first_key(replace(first, steps=first.steps + rule.steps), indices, shape)
    alone = replace(first, steps=first.steps + rule.steps)
    key = filled(alone.pattern, indices)
    stored = _before_steps(alone, shape)
    stored = getattr(alone, "shape", None) if stored is None else stored
    if stored is None:
        raise RuleError(f"the shape of the new tensor {key!r} does not follow from its steps.")
    return alone, key, tuple(size or 0 for size in stored)


def _combine(rule: Rule, indices: Indices, lookup: Callable[[str], View | None], wanted: Wanted) -> Outcome:
    if isinstance(rule, FirstOf):
        outcomes = [evaluate(inner, indices, lookup, wanted) for inner in rule.rules]
        if present := [outcome for outcome in outcomes if outcome.views]:
            return Outcome([v for o in present for v in o.views], [k for o in present for k in o.keys])
        # Keys that are partly there show which form the checkpoint has, so name what that form lacks.
        partial = next((outcome for outcome in outcomes if outcome.keys), None)
        if partial is None and any(outcome.kept for outcome in outcomes):
            return Outcome(kept=True)
        return partial or Outcome(missing=[key for outcome in outcomes for key in outcome.missing[:1]])

    assert isinstance(rule, (Stack, Concat))
    inner = list(wanted) if wanted is not None and -len(wanted) <= rule.axis < len(wanted) else None
    if isinstance(rule, Concat):
        if inner is not None:
            inner[rule.axis] = None
        outcomes = [evaluate(part, indices, lookup, inner) for part in rule.rules]
    else:
        count = None if inner is None else inner.pop(rule.axis)
        outcomes = []
        for index in itertools.count() if count is None else range(max(count, 1)):
            outcome = evaluate(rule.rule, {**indices, rule.over: str(index)}, lookup, inner)
            if count is None and index and not outcome.keys:
                break
            if index == 1 and outcome.keys and outcome.keys == outcomes[0].keys:
                raise RuleError(f"the stack is over {rule.over!r}, but its key has no {{{rule.over}}}.")
            outcomes.append(outcome)
    keys = [k for o in outcomes for k in o.keys]
    missing = [k for o in outcomes for k in o.missing]
    if missing:
        return Outcome([], keys, missing)
    if any(len(outcome.views) != len(outcomes[0].views) or outcome.kept for outcome in outcomes):
        raise RuleError(f"the pieces joined from {keys[:3]} are not all stored in the same way.")
    join = stack if isinstance(rule, Stack) else concatenate
    return Outcome([join(parts, rule.axis) for parts in zip(*(o.views for o in outcomes), strict=True)], keys)


def _before_steps(rule: Rule, wanted: Wanted) -> Wanted:
    for step, arguments in reversed(rule.steps):
        if wanted is None or step in ("reshape", "split", "__getitem__"):
            return None
        if step == "transpose":
            wanted = before_transpose(arguments, wanted)
    return wanted


def before_transpose(axes: Sequence[int], shape: Sequence[Any]) -> list[Any] | None:
    """Returns the shape that `transpose(*axes)` turns into `shape`, or None if the axes do not fit it."""
    order = [axis % max(len(shape), 1) for axis in axes] or list(range(len(shape)))[::-1]
    fits = sorted(order) == list(range(len(shape)))
    return [shape[order.index(axis)] for axis in range(len(shape))] if fits else None


@functools.lru_cache(4096)
def _parsed(pattern: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the literal stretches of a pattern and the wildcards between them. Stars are numbered."""
    stars = itertools.count()
    pieces = _WILDCARD.split(pattern)
    return tuple(pieces[::2]), tuple(name or f"*{next(stars)}" for name in pieces[1::2])


def wildcards_of(pattern: str) -> tuple[str, ...]:
    """Returns the names of a pattern's wildcards, in order."""
    return _parsed(pattern)[1]


def own_key(path: str) -> tuple[Rule, Indices]:
    """Returns the rule of a path that has none. What looks like a wildcard in it stands for itself."""
    names = wildcards_of(path) if _WILDCARD.search(path) else ()
    return Key(path), {name: "*" if name.startswith("*") else f"{{{name}}}" for name in names}


def regex_of(pattern: str) -> str:
    """Returns the regular expression of a pattern, with a group for each wildcard."""
    texts, names = _parsed(pattern)
    holes = [*("(.*)" if name.startswith("*") else r"(\d+)" for name in names), ""]
    return "".join(re.escape(text) + hole for text, hole in zip(texts, holes, strict=True))


def filled(pattern: str, indices: Indices) -> str:
    """Returns the pattern with what its wildcards stand for."""
    if "{" not in pattern and "*" not in pattern:
        return pattern
    texts, names = _parsed(pattern)
    key = texts[0]
    for name, text in zip(names, texts[1:], strict=True):
        if name not in indices:
            wildcard = "a *" if name.startswith("*") else f"{{{name}}}"
            raise RuleError(f"the key {pattern!r} has {wildcard} that neither its path nor a stack gives.")
        key += indices[name] + text
    return key
