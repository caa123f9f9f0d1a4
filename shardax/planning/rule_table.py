"""Finding a path's rule, and the view that the rule makes of a checkpoint."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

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
Lookup = Callable[[str], View | None]

Size = TypeVar("Size", int, int | None)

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
        # One regular expression tries all patterns. Each is a group, which the groups of its wildcards follow.
        alternatives = []
        group = 1
        for path, rule in checked.items():
            if path not in self._literal:
                alternatives.append(f"({regex_of(path)})")
                wildcards = wildcards_of(path)
                self._patterns[group] = (path, rule, tuple(enumerate(wildcards, group + 1)))
                group += 1 + len(wildcards)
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

    def has_literal(self, path: str) -> bool:
        """Returns whether `path` has a rule of its own, which comes before any pattern."""
        return path in self._literal

    def unused(self) -> list[str]:
        """Returns the paths and patterns whose rule `find` has not given."""
        return [path for path in self._paths if path not in self._used]


@dataclass(slots=True)
class Outcome:
    """What a rule gives.

    Attributes:
        views: Its view, then those of the other alternatives that are present. Empty if a key is missing.
        keys: The keys that it found.
        missing: The keys that it did not find.
        kept: Whether the parameter keeps its initial value.
    """

    views: list[View] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    kept: bool = False


def evaluate(rule: Rule, indices: Indices, lookup: Lookup, wanted: Wanted) -> Outcome:
    """Applies `rule` to the entries that `lookup` gives. A step that does not fit raises `RuleError`."""
    if isinstance(rule, Key):
        key = filled(rule.pattern, indices)
        view = lookup(key)
        outcome = Outcome(missing=[key]) if view is None else Outcome([view], [key])
        if view is not None and type(rule) is TorchKey:
            _check_stored_shape(rule, key, view)
    elif isinstance(rule, Keep):
        return Outcome(kept=True)
    elif isinstance(rule, FirstOf):
        outcome = _first_present(rule, indices, lookup, _before_steps(rule, wanted))
    else:
        assert isinstance(rule, Stack | Concat)
        outcome = _joined(rule, indices, lookup, _before_steps(rule, wanted))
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
    lookup: Lookup,
    shape: Shape,
    features: Features | None,
) -> Outcome:
    """Applies `rule` for a kernel of `shape`. Packed inputs cannot be cut into heads, so those give the matrix."""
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
    if step != "reshape":
        return rule
    return replace(rule, steps=(*before, (step, features.matrix_shape(sizes))))


def steps_of(rule: Rule, indices: Indices, keys: Collection[str]) -> list[str] | None:
    """Returns what happens to the stored `keys` under `rule`, as text. None if it does not read them."""
    source_steps = _source_steps(rule, indices, keys)
    if source_steps is None:
        return None
    return [*source_steps, *(step_text(*step).lstrip(".") for step in rule.steps)]


def _source_steps(rule: Rule, indices: Indices, keys: Collection[str]) -> list[str] | None:
    """Returns the steps that come before the rule's own: those of an inner rule, and the join."""
    if isinstance(rule, Key):
        return [] if filled(rule.pattern, indices) in keys else None
    if isinstance(rule, Stack):
        indices = {**indices, rule.over: "0"}
    for inner in inner_rules(rule):
        steps = steps_of(inner, indices, keys)
        if steps is None:
            continue
        if isinstance(rule, Stack | Concat):
            steps.append(f"{type(rule).__name__.lower()}(axis={rule.axis})")
        return steps
    return None


def _check_stored_shape(rule: TorchKey, key: str, view: View) -> None:
    """Raises if the stored shape is not PyTorch's. A reshape would take any tensor of the right size."""
    if rule.shape not in (None, view.shape) and any(step == "reshape" for step, _ in rule.steps):
        raise RuleError(f"{key!r} is {view.shape}, where PyTorch's layer of this size has {rule.shape}.")


def first_key(rule: Rule, indices: Indices, shape: Shape) -> tuple[Rule, str, Shape] | None:
    """Returns where `first_of(key(...), keep())` would find a parameter of `shape`, or None for another rule.

    The result is that key's rule alone, the key, and the stored shape.
    """
    if not isinstance(rule, FirstOf):
        return None
    first = rule.rules[0]
    alone = replace(first, steps=first.steps + rule.steps)
    if not isinstance(alone, Key):
        return first_key(alone, indices, shape)
    key = filled(alone.pattern, indices)
    stored = _before_steps(alone, shape)
    if stored is None and isinstance(alone, TorchKey):
        stored = alone.shape
    if stored is None:
        raise RuleError(f"the shape of the new tensor {key!r} does not follow from its steps.")
    return alone, key, tuple(size or 0 for size in stored)


def _first_present(rule: FirstOf, indices: Indices, lookup: Lookup, wanted: Wanted) -> Outcome:
    outcomes = [evaluate(inner, indices, lookup, wanted) for inner in rule.rules]
    present = Outcome()
    for outcome in outcomes:
        if outcome.views:
            present.views += outcome.views
            present.keys += outcome.keys
    if present.views:
        return present
    # Keys that are partly there show which form the checkpoint has, so name what that form lacks.
    for outcome in outcomes:
        if outcome.keys:
            return outcome
    if any(outcome.kept for outcome in outcomes):
        return Outcome(kept=True)
    return Outcome(missing=[outcome.missing[0] for outcome in outcomes if outcome.missing])


def _joined(rule: Stack | Concat, indices: Indices, lookup: Lookup, wanted: Wanted) -> Outcome:
    piece_shape = None
    if wanted is not None and -len(wanted) <= rule.axis < len(wanted):
        piece_shape = list(wanted)
    if isinstance(rule, Concat):
        if piece_shape is not None:
            piece_shape[rule.axis] = None
        pieces = [evaluate(inner, indices, lookup, piece_shape) for inner in rule.rules]
    else:
        count = None if piece_shape is None else piece_shape.pop(rule.axis)
        pieces = _stacked_pieces(rule, indices, lookup, piece_shape, count)

    keys = [key for piece in pieces for key in piece.keys]
    missing = [key for piece in pieces for key in piece.missing]
    if missing:
        return Outcome([], keys, missing)
    if any(len(piece.views) != len(pieces[0].views) or piece.kept for piece in pieces):
        raise RuleError(f"the pieces joined from {keys[:3]} are not all stored in the same way.")
    join = stack if isinstance(rule, Stack) else concatenate
    alternatives = zip(*(piece.views for piece in pieces), strict=True)
    return Outcome([join(views, rule.axis) for views in alternatives], keys)


def _stacked_pieces(
    rule: Stack, indices: Indices, lookup: Lookup, wanted: Wanted, count: int | None
) -> list[Outcome]:
    """Applies the inner rule for `count` indices or, if that is unknown, for as long as it finds keys."""
    pieces: list[Outcome] = []
    for index in itertools.count() if count is None else range(max(count, 1)):
        piece = evaluate(rule.rule, {**indices, rule.over: str(index)}, lookup, wanted)
        if count is None and index and not piece.keys:
            break
        if index == 1 and piece.keys and piece.keys == pieces[0].keys:
            raise RuleError(f"the stack is over {rule.over!r}, but its key has no {{{rule.over}}}.")
        pieces.append(piece)
    return pieces


def _before_steps(rule: Rule, wanted: Wanted) -> Wanted:
    """Returns the shape that the rule's steps turn into `wanted`, or None if that does not follow from them."""
    for step, arguments in reversed(rule.steps):
        if wanted is None or step in ("reshape", "split", "__getitem__"):
            return None
        if step == "transpose":
            wanted = before_transpose(arguments, wanted)
    return wanted


def before_transpose(axes: Sequence[int], shape: Sequence[Size]) -> list[Size] | None:
    """Returns the shape that `transpose(*axes)` turns into `shape`, or None if the axes do not fit it."""
    if not axes:
        return list(shape)[::-1]
    order = [axis % max(len(shape), 1) for axis in axes]
    if sorted(order) != list(range(len(shape))):
        return None
    return [shape[order.index(axis)] for axis in range(len(shape))]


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
    regex = re.escape(texts[0])
    for name, text in zip(names, texts[1:], strict=True):
        group = "(.*)" if name.startswith("*") else r"(\d+)"
        regex += group + re.escape(text)
    return regex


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
