"""Making a plan: every parameter gets one source and one target, and every source is accounted for."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.dtypes import float_dtype
from shardax.errors import (
    ConfigError,
    ShardaxError,
    raise_all,
)
from shardax.io.collector import collector_paused
from shardax.io.transfer.loader import abstract_of
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.layouts.composite import Composite
from shardax.layouts.globs import warn_of_unmatched_layouts
from shardax.layouts.initialisation import abstract_tree
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh, current_layout, targets_of
from shardax.layouts.trees import Leaf, flatten
from shardax.nn.matrices import features_of
from shardax.nn.selection import Formats, chosen_formats
from shardax.planning.entries import Entry
from shardax.planning.entry_maker import EntryMaker
from shardax.planning.key_globs import globs_of, matched_by
from shardax.planning.plans import LeftOut, Plan
from shardax.planning.rule_table import RuleTable
from shardax.planning.rules import Rule, keys_in
from shardax.planning.unmatched import Advice, Unmatched, unused_rule_errors
from shardax.quant.packed import PackedArray
from shardax.quant.packed_kernel import in_place_of

logger = logging.getLogger("shardax")


@collector_paused()
def make_plan(
    like: Tree,
    checkpoint: Checkpoint,
    rules: Mapping[str, Rule | str] | None = None,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    quantize: Formats | None = None,
    ignore: str | Sequence[str] = (),
    dtype: DTypeLike | None = None,
    cast: bool | Literal["stored"] = False,
    order: Callable[[str], int] | None = None,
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
    if make is not None:
        like = abstract_tree(make)
    leaves, rebuild = flatten(like)
    problems: list[ShardaxError] = []
    formats = [None] * len(leaves) if quantize is None else chosen_formats(like, leaves, quantize, problems)

    ignore = globs_of(ignore)
    ignored, carried = _keys_not_loaded(checkpoint, ignore, carry)

    def lookup(key: str) -> View | None:
        return None if key in ignored else checkpoint.get(key)

    table = RuleTable(rules or {})
    features = features_of(like, leaves) if _may_be_packed(leaves, checkpoint) else {}
    maker = EntryMaker(
        table,
        lookup,
        float_dtype(dtype),
        cast,
        problems,
        advice or Advice(),
        features,
        checkpoint._extras.if_short,
    )
    entries = [
        maker.entry(leaf, chosen, make is not None) for leaf, chosen in zip(leaves, formats, strict=True)
    ]

    loaded_leaves = [_as_loaded(entry, layouts is None) for entry in entries]
    for entry, target in zip(entries, targets_of(loaded_leaves, layouts, mesh, problems), strict=True):
        entry.target = target

    skipped = tuple(key for key in _counters(entries) if key in checkpoint and key not in ignored)
    maker.used.update(skipped)
    if advice is None:  # a family's rules cover all its forms
        problems += unused_rule_errors(table, leaves)
    unused = [key for key in checkpoint if key not in maker.used and key not in ignored]
    if maker.missing or unused:
        found = [entry.path for entry in entries if entry.keys]
        unmatched = Unmatched(checkpoint, maker.missing, unused, ignored, maker.advice)
        of_parameters, of_keys = unmatched.problems(list((rules or {}).values()), found)
        problems = [*of_parameters, *problems, *of_keys]
    raise_all(problems)

    warn_of_unmatched_layouts(leaves, layouts)
    logger.debug(
        "planned %d parameters from %d entries of %s", len(entries), len(maker.used), checkpoint.name
    )
    unread = tuple(key for key in checkpoint.unread if key not in ignored)
    left_out = LeftOut(tuple(key for key in checkpoint if key in ignored), skipped, carried, unread)
    return Plan(entries, rebuild, checkpoint, left_out, make, order)


def _keys_not_loaded(
    checkpoint: Checkpoint, ignore: Sequence[str], carry: Sequence[str]
) -> tuple[set[str], tuple[str, ...]]:
    """Returns the keys that either list of globs matches, and those of them that an export copies."""
    dropped = set(matched_by([*checkpoint, *checkpoint.unread], ignore))
    carried = tuple(key for key in matched_by(checkpoint, carry) if key not in dropped)
    return dropped.union(carried), carried


def _may_be_packed(leaves: Sequence[Leaf], checkpoint: Checkpoint) -> bool:
    if any(isinstance(leaf.value, Composite) for leaf in leaves):
        return True
    return any(view.format for view in checkpoint.values())


def _counters(entries: Sequence[Entry]) -> Iterator[str]:
    """Yields the keys of the counts that PyTorch keeps beside these parameters."""
    for entry in entries:
        if entry.leaf.role != "state":
            continue
        torch_keys = [key for rule, _ in entry.rules for key in keys_in(rule)]
        if any(key.counter for key in torch_keys):
            yield from (key.removesuffix("running_mean") + "num_batches_tracked" for key in entry.keys)


def _as_loaded(entry: Entry, keeps_layout: bool) -> Leaf:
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
        (target,) = targets_of([result], flat or sharding, getattr(sharding, "mesh", None))
        result.value = target.abstract()
    return result
