"""Choosing each leaf's layout from a table of globs."""

import fnmatch
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from jax.sharding import PartitionSpec, Sharding

from shardax.errors import ConfigError, LayoutError, ShardaxError, ShardaxWarning
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.kinds import Axes, Flat, InMemory, Layout, Layouts, Ragged, split_of
from shardax.layouts.trees import Leaf
from shardax.text import suggestion

Value = TypeVar("Value")

REPLICATED = PartitionSpec()


class Globs(Generic[Value]):
    """A table from globs over dotted paths to values. `*` crosses dots, and the first match wins."""

    def __init__(self, table: Mapping[str, Value]) -> None:
        if wrong := [glob for glob in table if not isinstance(glob, str)]:
            raise ConfigError(f"A glob is a string such as 'layers.*.kernel', but got {wrong[0]!r}.")
        self.globs = list(table)
        self.values = list(table.values())
        patterns = (f"(?P<glob{index}>{fnmatch.translate(glob)})" for index, glob in enumerate(table))
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def index(self, names: Iterable[str]) -> int | None:
        """Returns the position of the first glob that matches any of `names`."""
        first = None
        for name in names:
            if match := self._pattern.match(name):
                index = int(str(match.lastgroup)[4:])
                first = index if first is None else min(first, index)
        return first

    def get(self, names: Iterable[str]) -> Value | None:
        """Returns the value of the first glob that matches any of `names`."""
        index = self.index(names)
        return None if index is None else self.values[index]


def match_layouts(leaves: Sequence[Leaf], layouts: Layouts, problems: list[ShardaxError]) -> list[Layout]:
    """Returns each leaf's layout. Moments follow their parameter, and other state is replicated.

    The memory goes by a leaf's own path, so that moments can leave the device without their parameter.
    """
    given = layouts if isinstance(layouts, Mapping) else {"*": layouts}
    memories = Globs(given) if any(isinstance(layout, InMemory) for layout in given.values()) else None
    split_only = {
        glob: split_of(layout)
        for glob, layout in given.items()
        if not (isinstance(layout, InMemory) and layout.layout is None)
    }
    table = Globs(split_only)
    for glob, layout in zip(table.globs, table.values, strict=True):
        if not isinstance(layout, (PartitionSpec, Sharding, Axes, Flat, Ragged)):
            raise LayoutError(
                f"The layout for {glob!r} is {layout!r}. Expected a PartitionSpec, a Sharding, Axes, Flat "
                "or Ragged, or InMemory around one; PartitionSpec() replicates."
            )
        split = layout.within if isinstance(layout, (Flat, Ragged)) else layout
        if isinstance(split, Axes) and split.mapping and not any(leaf.axes for leaf in leaves):
            raise LayoutError(
                f"{split} would split nothing, as no parameter names its axes. Annotate them, as in "
                "nnx.Param(value, axes=('embed', 'mlp')), or use a PartitionSpec."
            )
    owners = _owners(leaves)
    chosen: list[Layout] = []
    in_memory = functools.cache(InMemory)  # equal layouts share a target if they are one object
    for leaf in leaves:
        owner = owners.get(leaf.path, leaf)
        memory = getattr(memories and memories.get(leaf.names), "memory", None)
        # Factored statistics are small, and no spec of their parameter fits them.
        factored = owner is not leaf and owner.shape != leaf.shape and not isinstance(leaf.value, FlatArray)
        if leaf.role == "state" or factored or (owner.role == "moment" and _is_setting(owner)):
            chosen.append(in_memory(memory, REPLICATED) if memory == "device" else REPLICATED)
            continue
        found: Layout | None = table.get(owner.names if leaf.averages is None else (*owner.names, leaf.path))
        if memory is not None:
            found = in_memory(memory, split_of(found))
        if found is None and owner is leaf:
            problems.append(
                LayoutError(
                    f"{leaf.path} has no layout: it matches none of {table.globs}. Add a glob for it, or "
                    "end the table with '*': PartitionSpec() to replicate the rest."
                )
            )
        chosen.append(REPLICATED if found is None else found)
    return chosen


def warn_of_unmatched_layouts(leaves: Sequence[Leaf], layouts: Layouts | None) -> None:
    """A mistyped glob leaves its parameters to a later one. Those that only move a part to the host may be spare."""
    for glob, layout in layouts.items() if isinstance(layouts, Mapping) else ():
        if glob == "*" or isinstance(layout, InMemory) or not isinstance(glob, str):
            continue
        if Globs({glob: True}).get(name for leaf in leaves for name in leaf.names) is None:
            nearest = suggestion(glob, [leaf.path for leaf in leaves], "paths")
            warnings.warn(
                f"The layout for {glob!r} matches no parameter.{nearest}", ShardaxWarning, stacklevel=3
            )


def _is_setting(leaf: Leaf) -> bool:
    """Returns whether optimizer state that follows no parameter is a learning rate, muon's coefficients or the like."""
    kind = type(leaf.variable).__name__
    follows = isinstance(leaf.value, FlatArray) or kind == "OptVariable"
    return (leaf.shape == () or kind == "OptArray") and not follows


def _owners(leaves: Sequence[Leaf]) -> dict[str, Leaf]:
    """Returns the parameter of each moment or moving average: of those whose path ends as its does, the nearest."""
    moments = [
        (leaf, leaf.averages or leaf.relative) for leaf in leaves if leaf.role == "moment" or leaf.averages
    ]
    if not moments:
        return {}
    by_ending: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        if leaf.role == "parameter" and leaf.averages is None:
            steps = leaf.path.split(".")
            for start in range(len(steps)):
                by_ending.setdefault(".".join(steps[start:]), []).append(leaf)
    return {
        moment.path: min(by_ending[ending], key=lambda leaf: _distance(moment, leaf))
        for moment, ending in moments
        if ending in by_ending
    }


def _distance(moment: Leaf, parameter: Leaf) -> tuple[int, ...]:
    """Tells apart the models of a tree that holds several, such as `critic` for `critic_optimizer`."""
    pairs = zip(moment.path, parameter.path, strict=False)
    shared = [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return -shared.count("."), len(parameter.keys), moment.shape != parameter.shape, -len(shared)
