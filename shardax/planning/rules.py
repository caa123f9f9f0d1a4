"""Rules: where in a checkpoint a parameter's values are. They are plain values that read nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from jax.typing import DTypeLike

from shardax.dtypes import as_dtype
from shardax.errors import RuleError
from shardax.io.views.indexing import integers

Step = tuple[str, tuple[Any, ...]]
"""The name of a method of `View`, and its arguments."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Rule:
    """Says where a parameter's values are: a source such as `sx.key(...)`, then the `steps` to apply to it."""

    steps: tuple[Step, ...] = ()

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

    def __getitem__(self, index: object) -> Self:
        """Takes integers, slices, `...` and None, as NumPy does."""
        return self._then("__getitem__", index)

    def __iter__(self) -> NoReturn:
        raise RuleError(
            "A rule cannot be unpacked. Take each piece of a fused tensor with `.split(sizes, index)`."
        )

    def split(self, sizes: int | Sequence[int], index: int, axis: int = 0, groups: int = 1) -> Self:
        """Takes piece `index` of a fused tensor, whose pieces along `axis` are in proportion to `sizes`.

        An integer stands for that many equal pieces. With `groups`, the tensor is that many runs, such as heads,
        each of which holds its share of every piece.
        """
        if isinstance(sizes, Sequence):
            sizes = tuple(sizes)
        return self._then("split", sizes, index, axis, groups)

    def astype(self, dtype: DTypeLike) -> Self:
        """Casts, and so permits the change of dtype."""
        return self._then("astype", as_dtype(dtype))

    def negate_log(self) -> Self:
        """Takes `log(-x)`."""
        return self._then("negate_log")

    def add(self, amount: float) -> Self:
        """Adds `amount`, such as 1 or -1."""
        return self._then("add", amount)

    def __repr__(self) -> str:
        return self._source() + "".join(step_text(*step) for step in self.steps)

    def _source(self) -> str:
        return "Rule()"

    def _then(self, step: str, *arguments: object) -> Self:
        if isinstance(self, Keep):
            raise RuleError(f"keep() leaves a value as it is, so it takes no `{step}`.")
        return replace(self, steps=(*self.steps, (step, arguments)))


@dataclass(frozen=True, repr=False)
class Key(Rule):
    pattern: str

    def _source(self) -> str:
        return f"key({self.pattern!r})"


@dataclass(frozen=True, repr=False)
class TorchKey(Key):
    """A key from `torch_rules`, with what a plan needs to propose another name.

    Attributes:
        collection: What comes before the module's path in Linen's variables, such as "params.".
        suffix: What comes after the module's name in the key. Empty for a parameter of no stock layer.
        shape: The shape that the stored tensor must have, if that is known.
        counter: The key of a count that PyTorch keeps beside it and Flax does not.
    """

    collection: str
    suffix: str
    shape: tuple[int, ...] | None
    counter: str | None = None


@dataclass(frozen=True, repr=False)
class Stack(Rule):
    rule: Rule
    over: str
    axis: int

    def _source(self) -> str:
        return f"stack({self.rule}, over={self.over!r}, axis={self.axis})"


@dataclass(frozen=True, repr=False)
class Concat(Rule):
    rules: tuple[Rule, ...]
    axis: int

    def _source(self) -> str:
        return f"concat({list(self.rules)}, axis={self.axis})"


@dataclass(frozen=True, repr=False)
class FirstOf(Rule):
    rules: tuple[Rule, ...]

    def _source(self) -> str:
        return f"first_of({', '.join(map(repr, self.rules))})"


@dataclass(frozen=True, repr=False)
class Keep(Rule):
    def _source(self) -> str:
        return "keep()"


def key(pattern: str) -> Rule:
    """Returns the rule that reads one key. `{i}` and `*` stand for what they matched in the parameter's path.

    Example:
        rules = {"layers.{i}.*.kernel": sx.key("model.layers.{i}.*.weight").T}
    """
    if not isinstance(pattern, str):
        raise RuleError(f"A key is a string, but got {pattern!r}.")
    return Key(pattern)


def stack(rule: Rule | str, *, over: str, axis: int = 0) -> Rule:
    """Returns the rule that stacks `rule` for `{over}` = 0, 1, 2 and so on, as for experts or a scan's layers."""
    return Stack(as_rule(rule, "stack"), over, *integers((axis,)))


def concat(rules: Sequence[Rule | str], axis: int = 0) -> Rule:
    """Returns the rule that joins the results of `rules` along an axis."""
    if isinstance(rules, (str, Rule)) or not rules:
        raise RuleError(f"concat takes a list of rules, but got {rules!r}.")
    return Concat(tuple(as_rule(rule, "concat") for rule in rules), *integers((axis,)))


def first_of(*rules: Rule | str) -> Rule:
    """Returns the rule that takes the first of `rules` whose keys are stored.

    If another's are stored too, loading checks that the two agree.
    """
    if not rules:
        raise RuleError("first_of needs at least one rule.")
    return FirstOf(tuple(as_rule(rule, "first_of", may_keep=True) for rule in rules))


def keep() -> Rule:
    """Returns the rule of a parameter that has no source and keeps its initial value, as a new head does."""
    return Keep()


def as_rule(rule: object, owner: str, *, may_keep: bool = False) -> Rule:
    """Returns `rule`, where a string is short for its key."""
    if isinstance(rule, str):
        return Key(rule)
    if not isinstance(rule, Rule) or (isinstance(rule, Keep) and not may_keep):
        raise RuleError(f"{owner} needs a key or a rule such as sx.key(...), but got {rule!r}.")
    return rule


def inner_rules(rule: Rule) -> tuple[Rule, ...]:
    """Returns the rules that `rule` stacks, joins or chooses from."""
    return (rule.rule,) if isinstance(rule, Stack) else getattr(rule, "rules", ())


def with_inner_rules(rule: Rule, change: Callable[[Rule], Rule]) -> Rule:
    """Returns `rule` over the changed forms of its `inner_rules`."""
    if isinstance(rule, Stack):
        return replace(rule, rule=change(rule.rule))
    if isinstance(rule, Concat | FirstOf):
        return replace(rule, rules=tuple(map(change, rule.rules)))
    return rule


def keys_in(rule: Rule) -> Iterator[TorchKey]:
    """Yields the keys in `rule` that `torch_rules` made."""
    if isinstance(rule, TorchKey):
        yield rule
    for inner in inner_rules(rule):
        yield from keys_in(inner)


def with_keys(rule: Rule, change: Callable[[TorchKey], Rule]) -> Rule:
    """Returns `rule` with each of its `keys_in` changed."""
    if isinstance(rule, TorchKey):
        return change(rule)
    return with_inner_rules(rule, lambda inner: with_keys(inner, change))


def step_text(step: str, arguments: tuple[object, ...]) -> str:
    """Returns a step as it is written in a rule."""
    if step == "transpose" and not arguments:
        return ".T"
    if step == "__getitem__":
        (index,) = arguments
        items = index if isinstance(index, tuple) else (index,)
        return f"[{', '.join(map(_index_text, items))}]"
    if step == "split" and arguments[2:] == (0, 1):
        arguments = arguments[:2]
    return f".{step}({', '.join(map(str, arguments))})"


def _index_text(index: object) -> str:
    if not isinstance(index, slice):
        return "..." if index is ... else str(index)
    ends = ("" if end is None else str(end) for end in (index.start, index.stop, index.step))
    return ":".join(ends).removesuffix(":")
