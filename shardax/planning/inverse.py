"""What an export will store, and each parameter's view of it. Nothing is written here.

The rules are applied to the checkpoint that is yet to be written, so a parameter's elements reach
their places by the same index maps that loaded them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardax import distributed
from shardax.dtypes import float_dtype, holds, is_float
from shardax.errors import (
    ConfigError,
    ExportError,
    MissingSourceError,
    RuleError,
    ShapeMismatchError,
    ShardaxError,
    raise_all,
)
from shardax.io.transfer.loader import abstract_of, part_views
from shardax.io.transfer.requantize import dequantized
from shardax.io.transfer.saver import Outgoing
from shardax.io.views.checkpoint import Checkpoint, Scalar
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import Tensor, View
from shardax.layouts.features import kernel_shape
from shardax.layouts.flat_array import buffer_of
from shardax.layouts.targets import is_abstract, parts_of
from shardax.layouts.trees import Leaf, flatten
from shardax.planning.entries import Entry
from shardax.planning.export_schemes import rounded_in_vain, warn_of_dense
from shardax.planning.rule_table import Indices, evaluate_kernel, first_key
from shardax.planning.rules import Key, Rule
from shardax.planning.stored_forms import (
    Config,
    choose_packing,
    form_of,
    keeps_dtype,
    stored_views,
    with_dtype,
)
from shardax.planning.trainer_keys import exported_keys
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray


@dataclass(frozen=True)
class Inverse:
    """The entries of an export, its config, and the arrays that fill it.

    Attributes:
        source: Gives the side files and the names of the weight files.
        omitted: The keys of the source that are not written.
        scalars: The numbers and strings to keep beside the tensors.
    """

    stored: dict[str, View]
    config: Config | None
    outgoing: list[Outgoing]
    source: Checkpoint
    omitted: Sequence[str] = ()
    scalars: Mapping[str, Scalar] = field(default_factory=dict)


@dataclass(frozen=True)
class Parameter:
    """A leaf with values, the `rules` that load it, and the `keys` that those read."""

    leaf: Leaf
    rules: Sequence[tuple[Rule, Indices]]
    keys: Sequence[str]


def invert(
    entries: Sequence[Entry],
    source: Checkpoint,
    carried: Mapping[str, View],
    tree: Any,
    dtype: Any,
    kept: str | None,
    scheme: str | None,
) -> Inverse:
    """Describes the export of `tree` through the entries' rules, with the `carried` entries copied beside it."""
    if kept not in (None, "write", "omit"):
        raise ConfigError(f"`kept` is 'write' or 'omit', but got {kept!r}.")
    pairs = _paired(entries, flatten(tree)[0], kept)
    before = {key: source[key] for entry in entries for key in entry.keys}
    parameters = []
    for entry, leaf in pairs:
        if not entry.kept:
            parameters.append(Parameter(leaf, entry.rules, entry.keys))
            continue
        rule, tensor = _new_tensor(entry, leaf)
        if tensor.key in before:
            raise ExportError(f"{leaf.path} would be written as {tensor.key!r}, which is another's key.")
        before[tensor.key] = tensor
        parameters.append(Parameter(leaf, (rule,), (tensor.key,)))
    dtype = _unrounded_dtype(pairs, before) if dtype is None else float_dtype(dtype)
    carried = {key: view for key, view in carried.items() if key not in before}
    copies = {
        key: _narrowed(view, None if keeps_dtype(key, carried) else dtype) for key, view in carried.items()
    }
    return _inverse(parameters, copies, before | carried, source, dtype, scheme)


def invert_entries(source: Checkpoint, views: Mapping[str, View], dtype: Any, scheme: str | None) -> Inverse:
    """Describes the export of `views`, which are entries of `source`, perhaps in other dtypes and formats."""
    inverse = _inverse([], dict(views), dict(source), source, float_dtype(dtype), scheme)
    return replace(inverse, scalars=source.scalars)


def outgoing_of(parameter: Parameter, stored: Callable[[str], View | None]) -> list[Outgoing]:
    """Pairs each array of a parameter with its view of the tensors that `stored` gives by key."""
    leaf = parameter.leaf
    features = getattr(leaf.value, "features", None)
    outgoing = []
    try:
        for rule, indices in parameter.rules:
            for view in evaluate_kernel(rule, indices, stored, kernel_shape(leaf.value), features).views:
                parts = part_views(_fitted(view.reshape(leaf.shape) if features else view, leaf))
                outgoing += [
                    Outgoing(leaf.path, array, parts[name]) for name, array in parts_of(leaf.value).items()
                ]
    except RuleError as error:
        raise ExportError(f"The rule of {leaf.path} cannot be inverted: {error}") from None
    return outgoing


def _inverse(
    parameters: Sequence[Parameter],
    copies: dict[str, View],
    before: Mapping[str, View],
    source: Checkpoint,
    dtype: np.dtype | None,
    scheme: str | None,
) -> Inverse:
    """Describes the export of `parameters` and `copies`, whose keys the source stored as `before`."""
    users: dict[str, list[Leaf]] = {}
    for parameter in parameters:
        for key in parameter.keys:
            users.setdefault(key, []).append(parameter.leaf)
    names = exported_keys([*users, *copies], source.config)
    was = {name: before[key] for key, name in names.items()}
    carried = {names[key] for key in copies} if parameters else set()
    unpacked: dict[str, None] = {}
    while True:
        leaves = {names[key]: _shared_leaf(key, own) for key, own in users.items()}
        leaves |= {
            names[key]: Leaf((key,), key, abstract_of(view), "parameter", key) for key, view in copies.items()
        }
        packing = choose_packing(leaves, was, source.config, scheme, carried)
        if not packing.dense:
            break
        of_tree = {names[key] for key in users}.intersection(packing.never_packed)
        if fresh := sorted(
            {leaves[name].path for name in of_tree if was[name].format != leaves[name].value.format}
        ):
            raise rounded_in_vain(fresh)
        unpacked |= dict.fromkeys(packing.dense)
        for key in (key for key, name in names.items() if name in unpacked):
            if (
                key in copies and copies[key].format is not None
            ):  # from the source's values, not the rounded ones
                copies[key] = dequantized(before[key].astype(copies[key].dtype))
            for leaf in users.get(key, ()):
                leaf.value = (
                    dense_kernel_of(leaf.value) if isinstance(leaf.value, PackedArray) else leaf.value
                )
    if unpacked:
        warn_of_dense(list(unpacked))

    dtypes = {}
    for key, name in names.items():
        if key in copies or leaves[name].keeps_dtype or keeps_dtype(name, was):
            dtypes[name] = (
                leaves[name].dtype if key in copies else _wider(leaves[name].dtype, was[name].dtype)
            )
        elif dtype is not None and is_float(was[name].dtype):
            dtypes[name] = dtype
        else:
            dtypes[name] = leaves[name].dtype if name in unpacked else was[name].dtype
    config = (
        source.config if source.config is None or dtype is None else with_dtype(source.config, dtype.name)
    )
    stored, config = stored_views(leaves, was, dtypes, config, packing)

    outgoing = []
    problems: list[ShardaxError] = []
    for parameter in parameters:
        try:
            outgoing += outgoing_of(parameter, lambda key: stored[names[key]] if key in users else None)
        except ExportError as error:
            problems.append(error)
    raise_all(problems)
    for key, view in copies.items():
        try:
            parts = part_views(_fitted(stored[names[key]], leaves[names[key]]))
        except RuleError as error:
            raise ExportError(f"{key!r} cannot be written: {error}") from None
        outgoing += [Outgoing(key, part, parts[name]) for name, part in part_views(view).items()]
    return Inverse(stored, config, outgoing, source, [key for key in source if key not in names])


def _shared_leaf(key: str, leaves: Sequence[Leaf]) -> Leaf:
    """Returns the first of the leaves that are stored in `key`, if all are packed alike."""
    if len({form_of(leaf.value) for leaf in leaves}) > 1:
        paths = [leaf.path for leaf in leaves]
        raise ExportError(
            f"{paths} are stored together in {key!r}, so they need one format. Quantize all alike."
        )
    return leaves[0]


def _wider(first: np.dtype, second: np.dtype) -> np.dtype:
    return second if not is_float(second) or holds(second, first) else first


def _narrowed(view: View, dtype: np.dtype | None) -> View:
    """Casts a dense view to `dtype`, unless that would only widen it."""
    if dtype is None or view.format is not None or not is_float(view.dtype) or holds(dtype, view.dtype):
        return view
    return view.astype(dtype)


def _unrounded_dtype(pairs: Sequence[tuple[Entry, Leaf]], before: Mapping[str, View]) -> np.dtype | None:
    """Returns None if the source's dtypes hold every dense value exactly, and else a dtype that does."""
    dense = [
        (entry, leaf)
        for entry, leaf in pairs
        if not isinstance(leaf.value, PackedArray) and is_float(np.dtype(leaf.dtype)) and not leaf.keeps_dtype
    ]
    for entry, leaf in dense:
        stored = before[entry.keys[0]].dtype if entry.keys else leaf.dtype
        is_computed = any(step.startswith(("add", "negate_log")) for step in entry.steps)
        if not is_float(stored) or holds(stored, leaf.dtype) or is_computed:
            continue
        values = buffer_of(leaf.value)
        # Not under jit, where XLA would drop the pair of casts.
        with distributed.collectively(), np.errstate(over="ignore"):
            if not (values.astype(stored).astype(leaf.dtype) == values).all():
                return functools.reduce(jnp.promote_types, {leaf.dtype for _, leaf in dense})
    return None


def _new_tensor(entry: Entry, leaf: Leaf) -> tuple[tuple[Rule, Indices], Tensor]:
    """Returns where a kept parameter is written: under the key that its `first_of` looked for, else its path."""
    try:
        found = first_key(*entry.rules[0], kernel_shape(leaf.value))
    except RuleError as error:
        raise ExportError(f"The rule of {leaf.path} cannot be inverted: {error}") from None
    rule, key, shape = found or (Key(leaf.path), leaf.path, leaf.shape)
    return (rule, entry.rules[0][1]), Tensor(key, shape, leaf.dtype)


def _paired(entries: Sequence[Entry], leaves: Sequence[Leaf], kept: str | None) -> list[tuple[Entry, Leaf]]:
    by_path = {path: leaf for leaf in leaves for path in (leaf.path, *leaf.aliases)}
    planned = {entry.path for entry in entries}
    problems: list[ShardaxError] = [
        ExportError(
            f"{leaf.path} is not in the plan, so it would be lost. Merge or remove it, or plan for this tree."
        )
        for leaf in leaves
        if leaf.role != "state" and planned.isdisjoint((leaf.path, *leaf.aliases))
    ]
    pairs = []
    for entry in entries:
        leaf = by_path.get(entry.path)
        if entry.kept and (kept == "omit" or entry.leaf.transient):
            continue
        if entry.kept and kept is None:
            problems.append(
                ExportError(
                    f"{entry.path} is under keep(), which has no inverse. Pass kept='write' or kept='omit'."
                )
            )
        elif leaf is None or is_abstract(leaf.value):
            problems.append(
                MissingSourceError(f"The plan has {entry.path}, but the tree has no values for it.")
            )
        elif kernel_shape(leaf.value) != kernel_shape(entry.leaf.value):
            problems.append(
                ShapeMismatchError(
                    f"The plan has {entry.path} as {entry.shape}, but the tree as {leaf.shape}."
                )
            )
        else:
            pairs.append((entry, leaf))
    raise_all(problems)
    return pairs


def _fitted(view: View, leaf: Leaf) -> View:
    if not isinstance(view, PackedView):
        return view.astype(leaf.dtype)
    if view.abstract().transposed != leaf.value.transposed:
        raise RuleError(
            f"its groups do not run along the last axis of {view.tensors[0].key!r}, as schemes need."
        )
    return view
