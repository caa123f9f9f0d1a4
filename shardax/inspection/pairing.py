"""Finding the entries of two checkpoints that stand for the same tensor."""

import collections
from collections.abc import Collection
from typing import TypeAlias

from shardax.api.published_names import in_common_names
from shardax.errors import ShardaxError
from shardax.io.formats.leaf_info import DescribedCheckpoint
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View

Views: TypeAlias = dict[str, View]


def paired(
    first: Checkpoint, second: Checkpoint
) -> tuple[dict[str, tuple[View | None, View | None]], list[str] | None]:
    """Returns both views of each key, and if they had to be renamed, the keys of a state that are beside its model."""
    if type(first) is not type(second):
        first = in_common_names(first)
        second = in_common_names(second)
    ours = dict(first)
    theirs = dict(second)
    left_out = None
    if ours and theirs and ours.keys().isdisjoint(theirs):
        if aligned := _model_in_state(first, theirs):
            ours, theirs, left_out = aligned
        elif aligned := _model_in_state(second, ours):
            theirs, ours, left_out = aligned
    keys = ours | theirs
    ours = _tied(first) | ours
    theirs = _tied(second) | theirs
    return {key: (ours.get(key), theirs.get(key)) for key in keys}, left_out


def _tied(checkpoint: Checkpoint) -> Views:
    """Returns the views under their other names. Orbax and records list a tied tensor once, unlike other formats."""
    if not isinstance(checkpoint, DescribedCheckpoint):
        return {}
    views: Views = {}
    for key, view in checkpoint.items():
        if key in checkpoint.descriptions:
            views |= dict.fromkeys(checkpoint.descriptions[key].aliases, view)
    return views


def _model_in_state(model: Checkpoint, state: Views) -> tuple[Views, Views, list[str]] | None:
    """Returns the model's views, the same parameters of `state`, and its other keys. None if it holds no such model."""
    views = dict(model)
    prefix = _prefix_of(views, state)
    if prefix is None:
        views = _under_parameter_paths(model)
        prefix = _prefix_of(views, state)
    if prefix is None:
        return None
    inside = {key.removeprefix(prefix): view for key, view in state.items() if key.startswith(prefix)}
    return views, inside, [key for key in state if not key.startswith(prefix)]


def _prefix_of(names: Collection[str], keys: Collection[str]) -> str | None:
    """Returns what stands before most of `names` in `keys`. Moments have longer paths than their parameters."""
    counts: collections.Counter[str] = collections.Counter()
    for key in keys:
        starts = [0, *(at + 1 for at, character in enumerate(key) if character == ".")]
        counts.update(key[:start] for start in starts if key[start:] in names)
    prefixes = [prefix for prefix, count in counts.items() if 2 * count > len(names)]
    shallowest = min((prefix.count(".") for prefix in prefixes), default=0)
    prefixes = [prefix for prefix in prefixes if prefix.count(".") == shallowest]
    return prefixes[0] if len(prefixes) == 1 else None  # a policy beside its reference is ambiguous


def _under_parameter_paths(checkpoint: Checkpoint) -> Views:
    """Returns a published model's views as its decoder holds them, or nothing if it is of no built-in family."""
    if "model_type" not in (checkpoint.config or {}):
        return {}
    from shardax.models.builders import plan  # the models are slow to import

    try:
        return {path: entry.views[0] for path, entry in plan(checkpoint).items() if entry.views}
    except ShardaxError:
        return {}
