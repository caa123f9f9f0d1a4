"""Matching the leaves of a tree to a plan's entries for an export, and finding a dtype that holds their values."""

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from shardax import distributed
from shardax.dtypes import holds, is_float
from shardax.errors import ExportError, MissingSourceError, ShapeMismatchError, ShardaxError, raise_all
from shardax.io.views.view import View
from shardax.layouts.features import kernel_shape
from shardax.layouts.flat_array import buffer_of
from shardax.layouts.targets import is_abstract
from shardax.layouts.trees import Leaf
from shardax.planning.entries import Entry
from shardax.quant.packed import PackedArray


def paired_leaves(
    entries: Sequence[Entry], leaves: Sequence[Leaf], kept: str | None
) -> list[tuple[Entry, Leaf]]:
    """Returns each entry that is to be written, with its leaf. Raises unless the tree and the plan agree."""
    by_path = {path: leaf for leaf in leaves for path in (leaf.path, *leaf.aliases)}
    planned = {entry.path for entry in entries}
    problems: list[ShardaxError] = []
    for leaf in leaves:
        if leaf.role != "state" and planned.isdisjoint((leaf.path, *leaf.aliases)):
            message = f"{leaf.path} is not in the plan, so it would be lost. Merge or remove it, or plan for this tree."
            problems.append(ExportError(message))

    pairs = []
    for entry in entries:
        if entry.kept and (kept == "omit" or entry.leaf.transient):
            continue
        try:
            pairs.append((entry, _checked_leaf(entry, by_path.get(entry.path), kept)))
        except ShardaxError as error:
            problems.append(error)
    raise_all(problems)
    return pairs


def _checked_leaf(entry: Entry, leaf: Leaf | None, kept: str | None) -> Leaf:
    if entry.kept and kept is None:
        raise ExportError(
            f"{entry.path} is under keep(), which has no inverse. Pass kept='write' or kept='omit'."
        )
    if leaf is None or is_abstract(leaf.value):
        raise MissingSourceError(f"The plan has {entry.path}, but the tree has no values for it.")
    if kernel_shape(leaf.value) != kernel_shape(entry.leaf.value):
        raise ShapeMismatchError(f"The plan has {entry.path} as {entry.shape}, but the tree as {leaf.shape}.")
    return leaf


def unrounded_dtype(pairs: Sequence[tuple[Entry, Leaf]], before: Mapping[str, View]) -> np.dtype | None:
    """Returns None if the source's dtypes hold every dense value exactly, and else a dtype that does."""
    dense = [(entry, leaf) for entry, leaf in pairs if _takes_dtype(leaf)]
    for entry, leaf in dense:
        stored = before[entry.keys[0]].dtype if entry.keys else leaf.dtype
        is_computed = any(step.startswith(("add", "negate_log")) for step in entry.steps)
        if not is_float(stored) or holds(stored, leaf.dtype) or is_computed:
            continue
        if not _survives_cast(leaf, stored):
            return functools.reduce(jnp.promote_types, {leaf.dtype for _, leaf in dense})
    return None


def _takes_dtype(leaf: Leaf) -> bool:
    return not isinstance(leaf.value, PackedArray) and is_float(np.dtype(leaf.dtype)) and not leaf.keeps_dtype


def _survives_cast(leaf: Leaf, dtype: np.dtype) -> bool:
    values = buffer_of(leaf.value)
    # This must not run under jit, where XLA would drop the pair of casts.
    with distributed.collectively(), np.errstate(over="ignore"):
        round_trip = values.astype(dtype).astype(leaf.dtype)
        return bool((round_trip == values).all())
