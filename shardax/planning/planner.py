"""Making a plan: every parameter gets one source and one target, and every source is accounted for."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from shardax.dtypes import float_dtype, is_float
from shardax.errors import (
    ConfigError,
    DtypeMismatchError,
    FormatError,
    MissingSourceError,
    RuleError,
    ShapeMismatchError,
    ShardaxError,
    TieMismatchError,
    raise_all,
)
from shardax.io.collector import collector_paused
from shardax.io.transfer.loader import abstract_of
from shardax.io.transfer.requantize import quantized
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.layouts.composite import Composite
from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.globs import warn_of_unmatched_layouts
from shardax.layouts.initialisation import abstract_tree
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh, current_layout, is_abstract, targets_of
from shardax.layouts.trees import Leaf, flatten
from shardax.nn.matrices import features_of
from shardax.nn.selection import Chosen, Formats, chosen_formats
from shardax.planning.entries import Entry
from shardax.planning.key_globs import globs_of, matched_by
from shardax.planning.plans import LeftOut, Plan
from shardax.planning.rule_table import Indices, RuleTable, evaluate_kernel, own_key
from shardax.planning.rules import Rule, keys_in
from shardax.planning.unmatched import (
    Advice,
    Missing,
    Unmatched,
    warn_of_unmatched_ignore,
    warn_of_unused_rules,
)
from shardax.quant.packed import PackedArray
from shardax.quant.packed_kernel import in_place_of

logger = logging.getLogger("shardax")

_CONV1D = (
    "If it is a Conv1D of transformers, which stores [in, out], give it a rule without `.T`, and the square "
    "ones too."
)
_MISNAMED = "Check the layer's size and `rename`, where 'a+b' stands for layers that are fused."


@collector_paused()
def make_plan(
    like: Any,
    checkpoint: Checkpoint,
    rules: Mapping[str, Rule | str] | None = None,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    quantize: Formats | None = None,
    ignore: str | Sequence[str] = (),
    dtype: Any = None,
    cast: bool | Literal["stored"] = False,
    order: Callable[[str], Any] | None = None,
    advice: Advice | None = None,
    carry: Sequence[str] = (),
) -> Plan:
    """Returns the plan that fills `like` from an open checkpoint; see `shardax.plan`.

    `order` gives the sort key of a path, for the order in which the plan lists and loads. The keys that
    `carry` matches and `ignore` does not are not loaded, but an export copies them.
    """
    if cast not in (True, False, "stored"):
        raise ConfigError(f"`cast` is True, False or 'stored', but got {cast!r}.")
    make = like if callable(like) and not flatten(like)[0] else None
    like = like if make is None else abstract_tree(make)
    leaves, rebuild = flatten(like)
    problems: list[ShardaxError] = []
    formats = [None] * len(leaves) if quantize is None else chosen_formats(like, leaves, quantize, problems)

    ignore = globs_of(ignore)
    dropped = set(matched_by([*checkpoint, *checkpoint.unread], ignore))
    carried = tuple(key for key in matched_by(checkpoint, carry) if key not in dropped)
    ignored = dropped.union(carried)
    lookup = (lambda key: None if key in ignored else checkpoint.get(key)) if ignored else checkpoint.get
    planner = _Planner(RuleTable(rules or {}), lookup, float_dtype(dtype), cast, problems, advice or Advice())
    planner.if_short = checkpoint._extras.if_short
    if any(isinstance(leaf.value, Composite) for leaf in leaves) or any(
        v.format for v in checkpoint.values()
    ):
        planner.general = features_of(like, leaves)
    entries = [
        planner.entry(leaf, chosen, make is not None) for leaf, chosen in zip(leaves, formats, strict=True)
    ]

    resulting = [_resulting(entry, layouts is None) for entry in entries]
    for entry, target in zip(entries, targets_of(resulting, layouts, mesh, problems), strict=True):
        entry.target = target
    skipped = tuple(key for key in _counters(entries) if key in checkpoint and key not in ignored)
    planner.used.update(skipped)
    if advice is None:  # a family's rules cover all its forms, and so do its globs
        warn_of_unused_rules(planner.table, leaves)
        warn_of_unmatched_ignore(ignore, checkpoint)
    unused = [key for key in checkpoint if key not in planner.used and key not in ignored]
    if planner.missing or unused:
        found = [entry.path for entry in entries if entry.keys]
        sources = Unmatched(checkpoint, planner.missing, unused, ignored, planner.advice)
        before, after = sources.problems(list((rules or {}).values()), found)
        problems = [*before, *problems, *after]
    raise_all(problems)
    warn_of_unmatched_layouts(leaves, layouts)
    logger.debug(
        "planned %d parameters from %d entries of %s", len(entries), len(planner.used), checkpoint.name
    )
    unread = tuple(key for key in checkpoint.unread if key not in ignored)
    left_out = LeftOut(tuple(key for key in checkpoint if key in ignored), skipped, carried, unread)
    return Plan(entries, rebuild, checkpoint, left_out, make, order)


def _counters(entries: Sequence[Entry]) -> Iterator[str]:
    """Yields the keys of the counts that PyTorch keeps beside these parameters."""
    for entry in entries:
        if entry.leaf.role == "state" and any(
            key.counter for rule, _ in entry.rules for key in keys_in(rule)
        ):
            yield from (key.removesuffix("running_mean") + "num_batches_tracked" for key in entry.keys)


@dataclasses.dataclass
class _Planner:
    table: RuleTable
    lookup: Callable[[str], View | None]
    dtype: np.dtype | None
    cast: bool | str
    problems: list[ShardaxError]
    advice: Advice
    used: set[str] = dataclasses.field(default_factory=set)
    missing: list[Missing] = dataclasses.field(default_factory=list)
    general: dict[str, Features] = dataclasses.field(default_factory=dict)
    if_short: str = ""
    _seen: list[str] = dataclasses.field(default_factory=list)

    def entry(self, leaf: Leaf, chosen: Chosen | None, can_initialise: bool) -> Entry:
        """Returns the leaf's entry. If it has a problem, that is recorded and the entry has no views."""
        entry = Entry(leaf)
        self._seen.clear()
        try:
            self._find_sources(entry)
            if entry.views and (chosen or leaf.path in self.general):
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
        leaf = entry.leaf
        rules: list[tuple[Rule, Indices]] = []
        has_rule = False
        for path in (leaf.path, *leaf.aliases):
            found = self.table.find(path)
            has_rule = has_rule or found is not None
            rules.append(found or own_key(path))
        missing: list[str] = []
        for rule, indices in rules:
            outcome = evaluate_kernel(
                rule, indices, self._take, kernel_shape(leaf.value), self.general.get(leaf.path)
            )
            missing += outcome.missing
            entry.kept = entry.kept or outcome.kept
            # A module that is shared under two paths may reach the same tensor by both.
            again = bool(entry.views) and set(outcome.keys) <= set(entry.keys)
            if outcome.views and not (again and any(rule.steps == taken.steps for taken, _ in entry.rules)):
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
        """Returns those of a kernel that is loaded as a packed matrix."""
        view = entry.views[0]
        leaf = entry.leaf
        if isinstance(leaf.value, Composite):
            return leaf.value.features
        if view.format is None:
            return None if chosen is None else chosen.matrix.features
        is_stack = view.ndim == len(leaf.shape) > 2 and getattr(view, "axis", 0) >= view.ndim - 2
        return None if is_stack else self.general.get(leaf.path)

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
            transposed = len(view.shape) == 2 and view.shape[::-1] == leaf.shape
            advice = self.advice.transposed if transposed else self.advice.shape
            if (found := self.table.find(leaf.path)) and any(keys_in(found[0])):
                advice = _CONV1D if transposed else _MISNAMED
            if self.if_short and view.size < math.prod(leaf.shape):
                advice = self.if_short
            if view.format is None and view.dtype.kind in "iu" and is_float(leaf.dtype):
                advice = (
                    "It looks packed, but no config says how: pass `format=` to sx.open, or put the model's "
                    "config.json beside it."
                )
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


def _check_alike(entry: Entry) -> None:
    first = entry.views[0]
    for tied in entry.views[1:]:
        if (tied.dtype, tied.format) != (first.dtype, first.format):
            raise TieMismatchError(
                f"{entry.path} is one parameter, but it has two sources: {first} and {tied}."
            )


def _resulting(entry: Entry, keeps_layout: bool) -> Leaf:
    """Returns the entry's leaf with the dtype and format that loading gives it."""
    leaf = entry.leaf
    view = entry.views[0] if entry.views else None
    if view is None or (view.format is None and view.dtype == leaf.dtype):
        return leaf
    flat, sharding = current_layout(leaf.value) if keeps_layout else (None, None)
    value = abstract_of(view)
    if isinstance(value, PackedArray):
        value = in_place_of(leaf, value, entry.features)
    result = Leaf(
        leaf.keys, leaf.path, value, leaf.role, leaf.relative, leaf.variable, leaf.axes, leaf.aliases
    )
    if sharding is not None:
        result.value = targets_of([result], flat or sharding, getattr(sharding, "mesh", None))[0].abstract()
    return result


def _origin(view: View) -> str:
    tensor = view.tensors[0]
    return f"{tensor.key!r}" + (f" in {tensor.file}" if tensor.file else "")
