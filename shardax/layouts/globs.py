"""Choosing each leaf's layout from a table of globs."""

import fnmatch
import functools
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from jax.sharding import PartitionSpec, Sharding

from shardax.errors import ConfigError, LayoutError, ShardaxError, ShardaxWarning
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.kinds import Axes, Flat, InMemory, Layout, Layouts, Ragged, Split, split_of
from shardax.layouts.trees import Leaf
from shardax.text import suggestion

Value = TypeVar("Value")

REPLICATED = PartitionSpec()


class Globs(Generic[Value]):
    """A table from globs over dotted paths to values. `*` crosses dots, and the first match wins."""

    def __init__(self, table: Mapping[str, Value]) -> None:
        for glob in table:
            if not isinstance(glob, str):
                raise ConfigError(f"A glob is a string such as 'layers.*.kernel', but got {glob!r}.")
        self.globs = list(table)
        self.values = list(table.values())
        patterns = (f"(?P<glob{index}>{fnmatch.translate(glob)})" for index, glob in enumerate(table))
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def index(self, names: Iterable[str]) -> int | None:
        """Returns the position of the first glob that matches any of `names`."""
        first = None
        for name in names:
            if match := self._pattern.match(name):
                index = int(str(match.lastgroup).removeprefix("glob"))
                first = index if first is None else min(first, index)
        return first

    def get(self, names: Iterable[str]) -> Value | None:
        """Returns the value of the first glob that matches any of `names`."""
        index = self.index(names)
        return None if index is None else self.values[index]


def match_layouts(leaves: Sequence[Leaf], layouts: Layouts, problems: list[ShardaxError]) -> list[Layout]:
    """Returns each leaf's layout, and adds an error to `problems` for each parameter that has none.

    Moments follow their parameter, and other state is replicated. The kind of memory goes by a leaf's own path,
    so that moments can leave the device without their parameter.
    """
    by_glob = layouts if isinstance(layouts, Mapping) else {"*": layouts}
    names_memory = any(isinstance(layout, InMemory) for layout in by_glob.values())
    memories = Globs(by_glob) if names_memory else None
    splits = _checked_splits(by_glob, leaves)
    owners = _owners(leaves)
    in_memory = functools.cache(InMemory)  # equal layouts share a target if they are one object
    chosen: list[Layout] = []
    for leaf in leaves:
        owner = owners.get(leaf.path, leaf)
        memory = None if memories is None else getattr(memories.get(leaf.names), "memory", None)
        if _is_always_replicated(leaf, owner):
            chosen.append(in_memory(memory, REPLICATED) if memory == "device" else REPLICATED)
            continue
        names = owner.names if leaf.averages is None else (*owner.names, leaf.path)
        layout: Layout | None = splits.get(names)
        if memory is not None:
            layout = in_memory(memory, split_of(layout))
        if layout is None and owner is leaf:
            problems.append(
                LayoutError(
                    f"{leaf.path} has no layout: it matches none of {splits.globs}. Add a glob for it, or "
                    "end the table with '*': PartitionSpec() to replicate the rest."
                )
            )
        chosen.append(REPLICATED if layout is None else layout)
    return chosen


def _checked_splits(by_glob: Mapping[str, Layout], leaves: Sequence[Leaf]) -> Globs[Split | None]:
    """Returns the table without its choices of memory, and raises for an entry that cannot split anything."""
    splits = {}
    for glob, layout in by_glob.items():
        is_memory_alone = isinstance(layout, InMemory) and layout.layout is None
        if not is_memory_alone:
            splits[glob] = split_of(layout)
    table = Globs(splits)
    for glob, split in splits.items():
        if not isinstance(split, (PartitionSpec, Sharding, Axes, Flat, Ragged)):
            raise LayoutError(
                f"The layout for {glob!r} is {split!r}. Expected a PartitionSpec, a Sharding, Axes, Flat "
                "or Ragged, or InMemory around one; PartitionSpec() replicates."
            )
        tiling = split.within if isinstance(split, (Flat, Ragged)) else split
        if isinstance(tiling, Axes) and tiling.mapping and not any(leaf.axes for leaf in leaves):
            raise LayoutError(
                f"{tiling} would split nothing, as no parameter names its axes. Annotate them, as in "
                "nnx.Param(value, axes=('embed', 'mlp')), or use a PartitionSpec."
            )
    return table


def _is_always_replicated(leaf: Leaf, owner: Leaf) -> bool:
    """Returns whether a leaf is small state that no layout applies to. `owner` is its parameter, or else itself."""
    # Factored statistics are small, and no spec of their parameter fits them.
    is_factored = owner is not leaf and owner.shape != leaf.shape and not isinstance(leaf.value, FlatArray)
    return leaf.role == "state" or is_factored or (owner.role == "moment" and _is_setting(owner))


def warn_of_unmatched_layouts(leaves: Sequence[Leaf], layouts: Layouts | None) -> None:
    """Warns of each glob that matches nothing, as a typo may leave large parameters replicated.

    An `InMemory` entry may name a part that this tree lacks, such as the optimizer, so it is exempt.
    """
    if not isinstance(layouts, Mapping):
        return
    for glob, layout in layouts.items():
        if glob == "*" or isinstance(layout, InMemory) or not isinstance(glob, str):
            continue
        if Globs({glob: True}).get(name for leaf in leaves for name in leaf.names) is None:
            nearest = suggestion(glob, [leaf.path for leaf in leaves], "paths")
            warnings.warn(
                f"The layout for {glob!r} matches no parameter.{nearest} Those that it was meant for take another "
                "layout of the table, which may cost memory or time.",
                ShardaxWarning,
                stacklevel=3,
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
    """Returns a sort key that tells apart the models of one tree, such as `critic` for `critic_optimizer`."""
    prefix = os.path.commonprefix([moment.path, parameter.path])  # noqa: RUF071 - these are no file paths
    return -prefix.count("."), len(parameter.keys), moment.shape != parameter.shape, -len(prefix)
