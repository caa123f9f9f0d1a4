"""Making one parameter's entry: finding its sources, and checking their shape, dtype and format."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from shardax.dtypes import is_float
from shardax.errors import (
    DtypeMismatchError,
    FormatError,
    MissingSourceError,
    RuleError,
    ShapeMismatchError,
    ShardaxError,
    TieMismatchError,
)
from shardax.io.transfer.requantize import quantized
from shardax.io.views.view import View
from shardax.layouts.composite import Composite
from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.targets import is_abstract
from shardax.layouts.trees import Leaf
from shardax.nn.selection import Chosen
from shardax.planning.entries import Entry
from shardax.planning.rule_table import Indices, RuleTable, evaluate_kernel, own_key
from shardax.planning.rules import Rule, keys_in
from shardax.planning.unmatched import Advice, Missing

_CONV1D = (
    "If it is a Conv1D of transformers, which stores [in, out], give it a rule without `.T`, and the square "
    "ones too."
)
_MISNAMED = "Check the layer's size and `rename`, where 'a+b' stands for layers that are fused."
_LOOKS_PACKED = (
    "It looks packed, but no config says how: pass `format=` to sx.open, or put the model's config.json "
    "beside it."
)


@dataclasses.dataclass
class EntryMaker:
    """Makes the entries of one plan, and collects what goes wrong so that all of it can be reported at once.

    Attributes:
        table: The rules.
        lookup: Gives the checkpoint's view of a key, or None if it is absent or ignored.
        dtype: As for `sx.plan`, like `cast`.
        problems: Gets each error.
        advice: The remedies that the errors give.
        kernel_features: The input and output axes of each kernel that has several, by path, if any may be packed.
        if_short: The remedy for a tensor that is too small, if the checkpoint may lack a rank's files.
        used: Gets the keys that entries take.
        missing: Gets the parameters without a source.
    """

    table: RuleTable
    lookup: Callable[[str], View | None]
    dtype: np.dtype | None
    cast: bool | str
    problems: list[ShardaxError]
    advice: Advice
    kernel_features: dict[str, Features]
    if_short: str
    used: set[str] = dataclasses.field(default_factory=set)
    missing: list[Missing] = dataclasses.field(default_factory=list)
    _seen: list[str] = dataclasses.field(default_factory=list)  # the keys that the current entry has found

    def entry(self, leaf: Leaf, chosen: Chosen | None, can_initialise: bool) -> Entry:
        """Returns the leaf's entry. If it has a problem, that is recorded and the entry has no views."""
        entry = Entry(leaf)
        self._seen.clear()
        try:
            self._find_sources(entry)
            if entry.views and (chosen or leaf.path in self.kernel_features):
                entry.features = self._features(entry, chosen)
            entry.views = tuple([self._fitted(view, leaf, chosen, entry.features) for view in entry.views])
            if len(entry.views) > 1:
                _check_alike(entry)
            if entry.kept and is_abstract(leaf.value) and not can_initialise:
                raise MissingSourceError(
                    f"{leaf.path} keeps its initial value, but `like` holds only its shape. Pass the "
                    "function that builds the model as `like`, or a real model."
                )
        except RuleError as error:
            self.problems.append(RuleError(f"The rule of {leaf.path} does not apply: {error}"))
            entry.views = ()
        except ShardaxError as error:
            self.problems.append(error)
            entry.views = ()
        # An alternative that is only partly there gives nothing, so its keys are left over.
        self.used.update(entry.keys if entry.views else self._seen)
        return entry

    def _find_sources(self, entry: Entry) -> None:
        """Gives `entry` the views of all its paths' rules, or marks it as kept or missing."""
        leaf = entry.leaf
        rules: list[tuple[Rule, Indices]] = []
        has_rule = False
        for path in (leaf.path, *leaf.aliases):
            found = self.table.find(path)
            has_rule = has_rule or found is not None
            rules.append(found or own_key(path))
        missing: list[str] = []
        shape = kernel_shape(leaf.value)
        for rule, indices in rules:
            outcome = evaluate_kernel(rule, indices, self._take, shape, self.kernel_features.get(leaf.path))
            missing += outcome.missing
            entry.kept = entry.kept or outcome.kept
            # A module that is shared under two paths may reach the same tensor by both.
            has_same_keys = set(outcome.keys) <= set(entry.keys)
            has_same_steps = any(rule.steps == earlier.steps for earlier, _ in entry.rules)
            if outcome.views and not (has_same_keys and has_same_steps):
                entry.views += tuple(outcome.views)
                entry.keys += tuple(outcome.keys)
                entry.rules += ((rule, indices),)
        if entry.views:
            entry.kept = False
        elif not has_rule and leaf.transient:
            entry.kept = True
        elif entry.kept:
            entry.rules = tuple(rules)
        else:
            self.missing.append(Missing(leaf, missing, rules[0][0] if has_rule else None))

    def _features(self, entry: Entry, chosen: Chosen | None) -> Features | None:
        """Returns the input and output axes of a kernel that is loaded as a packed matrix, or None for any other."""
        view = entry.views[0]
        leaf = entry.leaf
        if isinstance(leaf.value, Composite):
            return leaf.value.features
        if view.format is None:
            return None if chosen is None else chosen.matrix.features
        is_stack = view.ndim == len(leaf.shape) > 2 and getattr(view, "axis", 0) >= view.ndim - 2
        return None if is_stack else self.kernel_features.get(leaf.path)

    def _take(self, key: str) -> View | None:
        view = self.lookup(key)
        if view is not None:
            self._seen.append(key)
        return view

    def _fitted(self, view: View, leaf: Leaf, chosen: Chosen | None, features: Features | None) -> View:
        """Returns `view` in the leaf's dtype and format, if the user permitted what that takes."""
        shape = kernel_shape(leaf.value)
        if features is not None and (view.shape == shape or view.shape == features.matrix_shape(shape)):
            view = view.reshape(features.matrix_shape(shape))
        elif view.shape != leaf.shape:
            advice = self._shape_advice(view, leaf)
            raise ShapeMismatchError(
                f"{leaf.path} needs {shape}, but {_origin(view)} gives {view.shape}. {advice}"
            )
        stored = view.dtype
        wanted = leaf.dtype
        if chosen is not None:
            view = quantized(view, chosen.format, -1 if chosen.matrix.transposed else -2, leaf.path)
        if isinstance(leaf.value, Composite) and view.format != getattr(leaf.value, "format", None):
            raise FormatError(
                f"{leaf.path} is {leaf.value}, but {_origin(view)} is {view.format or 'dense'}. "
                "Pass `quantize=` to convert it, or give `like` a dense parameter."
            )
        if self.dtype is not None and is_float(stored) and is_float(wanted) and not leaf.keeps_dtype:
            return view.astype(self.dtype)
        if self.cast == "stored" or stored == wanted:
            return view
        if view.format is None and not (self.cast and isinstance(wanted, np.dtype)):
            raise DtypeMismatchError(
                f"{leaf.path} is {wanted}, but {_origin(view)} is {stored}. Permit the cast with `.astype` in "
                "its rule or with `cast=True`, or keep what is stored with `cast='stored'`."
            )
        return view.astype(wanted)

    def _shape_advice(self, view: View, leaf: Leaf) -> str:
        """Returns the remedy for the likeliest cause of a view whose shape is not the leaf's."""
        if view.format is None and view.dtype.kind in "iu" and is_float(leaf.dtype):
            return _LOOKS_PACKED
        if self.if_short and view.size < math.prod(leaf.shape):
            return self.if_short
        is_transposed = len(view.shape) == 2 and view.shape[::-1] == leaf.shape
        found = self.table.find(leaf.path)
        if found is not None and any(keys_in(found[0])):  # the rule is from `torch_rules`
            return _CONV1D if is_transposed else _MISNAMED
        return self.advice.transposed if is_transposed else self.advice.shape


def _check_alike(entry: Entry) -> None:
    first = entry.views[0]
    for tied in entry.views[1:]:
        if (tied.dtype, tied.format) != (first.dtype, first.format):
            raise TieMismatchError(
                f"{entry.path} is one parameter, but it has two sources: {first} and {tied}."
            )


def _origin(view: View) -> str:
    tensor = view.tensors[0]
    return f"{tensor.key!r} in {tensor.file}" if tensor.file else repr(tensor.key)
