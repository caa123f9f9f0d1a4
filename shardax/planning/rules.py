"""Rules: where in a checkpoint a parameter's values are. They are plain values that read nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardax.dtypes import as_dtype
from shardax.errors import RuleError
from shardax.io.views.view import integers


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A source, then `steps`: the names and arguments of the `View` methods to apply to it."""

    steps: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @property
    def T(self) -> Self:
        """Reverses the axes."""
        return self._then("transpose")

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """Puts the axes in the given order."""
        return self._then("transpose", *integers(axes))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Gives the elements another shape. One size may be -1."""
        return self._then("reshape", *integers(shape))

    def __getitem__(self, index: Any) -> Self:
        """Takes integers, slices, `...` and None, as NumPy does."""
        return self._then("__getitem__", index)

    def __iter__(self) -> Any:
        raise RuleError(
            "A rule cannot be unpacked. Take each piece of a fused tensor with `.split(sizes, index)`."
        )

    def split(self, sizes: int | Sequence[int], index: int, axis: int = 0, groups: int = 1) -> Self:
        """Takes piece `index` of a fused tensor; see `View.split`."""
        return self._then(
            "split", tuple(sizes) if isinstance(sizes, Sequence) else sizes, index, axis, groups
        )

    def astype(self, dtype: Any) -> Self:
        """Casts, and so permits the change of dtype."""
        return self._then("astype", as_dtype(dtype))

    def negate_log(self) -> Self:
        """Takes `log(-x)`."""
        return self._then("negate_log")

    def add(self, amount: float) -> Self:
        """Adds `amount`, such as 1 or -1."""
        return self._then("add", amount)

    def _then(self, step: str, *arguments: Any) -> Self:
        if isinstance(self, Keep):
            raise RuleError(f"keep() leaves a value as it is, so it takes no `{step}`.")
        return replace(self, steps=(*self.steps, (step, arguments)))


@dataclass(frozen=True)
class Key(Rule):
    pattern: str


@dataclass(frozen=True)
class Stack(Rule):
    rule: Rule
    over: str
    axis: int


@dataclass(frozen=True)
class Concat(Rule):
    rules: tuple[Rule, ...]
    axis: int


@dataclass(frozen=True)
class FirstOf(Rule):
    rules: tuple[Rule, ...]


@dataclass(frozen=True)
class Keep(Rule):
    pass


def key(pattern: str) -> Rule:
    """The tensor under a key. `{i}` and `*` stand for what they matched in the parameter's path.

    rules = {"layers.{i}.*.kernel": sx.key("model.layers.{i}.*.weight").T}
    """
    if not isinstance(pattern, str):
        raise RuleError(f"A key is a string, but got {pattern!r}.")
    return Key(pattern)


def stack(rule: Rule | str, *, over: str, axis: int = 0) -> Rule:
    """`rule` for `{over}` = 0, 1, 2 and so on, stacked along a new axis: experts, or layers for a scan."""
    return Stack(as_rule(rule, "stack"), over, *integers((axis,)))


def concat(rules: Sequence[Rule | str], axis: int = 0) -> Rule:
    """The results of `rules`, joined along an axis."""
    if isinstance(rules, (str, Rule)) or not rules:
        raise RuleError(f"concat takes a list of rules, but got {rules!r}.")
    return Concat(tuple(as_rule(rule, "concat") for rule in rules), *integers((axis,)))


def first_of(*rules: Rule | str) -> Rule:
    """The first rule whose keys the checkpoint has. If it has another's too, loading checks that they agree."""
    if not rules:
        raise RuleError("first_of needs at least one rule.")
    return FirstOf(tuple(as_rule(rule, "first_of", may_keep=True) for rule in rules))


def keep() -> Rule:
    """No source: the parameter keeps its initial value, as a new head does."""
    return Keep()


def as_rule(rule: object, owner: str, *, may_keep: bool = False) -> Rule:
    """`rule`, where a string is short for its key."""
    if isinstance(rule, str):
        return Key(rule)
    if not isinstance(rule, Rule) or (isinstance(rule, Keep) and not may_keep):
        raise RuleError(f"{owner} needs a key or a rule such as sx.key(...), but got {rule!r}.")
    return rule
