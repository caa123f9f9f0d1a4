"""What an export will store, and each parameter's view of it. Nothing is read or written here.

The rules are applied to the checkpoint that is yet to be written, so a parameter's elements reach
their places by the same index maps that loaded them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardax.dtypes import float_dtype, is_float
from shardax.errors import (
    ConfigError,
    ExportError,
    MissingSourceError,
    RuleError,
    ShapeMismatchError,
    ShardaxError,
    raise_all,
)
from shardax.io.formats.safetensors.header import blank
from shardax.io.schemes.registry import method_of, with_packed_entries, with_settings
from shardax.io.transfer.loader import abstract_of, part_views
from shardax.io.transfer.requantize import dequantized
from shardax.io.transfer.saver import Outgoing
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View
from shardax.layouts.features import kernel_shape
from shardax.layouts.targets import is_abstract, parts_of
from shardax.layouts.trees import Leaf, flatten
from shardax.planning.entries import Entry
from shardax.planning.export_schemes import (
    check_scheme,
    only_read_dense,
    scheme_config,
    scheme_for,
    warn_of_dense,
)
from shardax.planning.rule_table import Indices, evaluate_kernel, first_key
from shardax.planning.rules import Key, Rule
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.formats import WORD_BITS
from shardax.quant.packed import PackedArray


@dataclass(frozen=True)
class Inverse:
    """The entries of the export, its config, and the arrays that fill it."""

    stored: dict[str, View]
    config: dict[str, Any] | None
    outgoing: list[Outgoing]
    source: Checkpoint
    constants: Mapping[Tensor, np.ndarray] = field(default_factory=dict)


def invert(
    entries: Sequence[Entry],
    source: Checkpoint,
    copied: Mapping[str, np.ndarray],
    tree: Any,
    dtype: Any,
    kept: str | None,
    scheme: str | None,
) -> Inverse:
    """The export of `tree` through the entries' rules, with the small `copied` tensors beside it."""
    if kept not in (None, "write", "omit"):
        raise ConfigError(f"`kept` is 'write' or 'omit', but got {kept!r}.")
    pairs = _paired(entries, flatten(tree)[0], kept)
    before = {key: source[key] for entry in entries for key in entry.keys}
    users: dict[str, list[Leaf]] = {}
    rules = {}
    for entry, leaf in pairs:
        rules[entry], keys = entry.rules, entry.keys
        if entry.kept:
            new_rule, tensor = _new_tensor(entry, leaf)
            if tensor.key in before:
                raise ExportError(f"{leaf.path} would be written as {tensor.key!r}, which is another's key.")
            rules[entry], keys, before[tensor.key] = (new_rule,), (tensor.key,), tensor
        for key in keys:
            users.setdefault(key, []).append(leaf)
    stored, config, unread = _stored(users, before, source.config, float_dtype(dtype), scheme)
    if unread:
        warn_of_dense(unread)
        for leaf in {id(leaf): leaf for key in unread for leaf in users[key]}.values():
            leaf.value = dense_kernel_of(leaf.value)
        before |= {
            key: Tensor(key, before[key].shape, users[key][0].dtype) for key in unread
        }  # so that none rounds
        stored, config, _ = _stored(users, before, source.config, float_dtype(dtype), scheme)

    outgoing = []
    problems: list[ShardaxError] = []
    for entry, leaf in pairs:
        try:
            for rule, indices in rules[entry]:
                features = getattr(leaf.value, "features", None)
                for view in evaluate_kernel(
                    rule, indices, stored.get, kernel_shape(leaf.value), features
                ).views:
                    views = part_views(_fitted(view.reshape(leaf.shape) if features else view, leaf))
                    outgoing += [
                        Outgoing(leaf.path, array, views[name])
                        for name, array in parts_of(leaf.value).items()
                    ]
        except RuleError as error:
            problems.append(ExportError(f"The rule of {leaf.path} cannot be inverted: {error}"))
    raise_all(problems)
    stored |= {key: blank(key, values.shape, values.dtype) for key, values in copied.items()}
    constants = {stored[key].tensors[0]: values for key, values in copied.items()}
    return Inverse(stored, config, outgoing, source, constants)


def invert_entries(source: Checkpoint, views: Mapping[str, View], dtype: Any, scheme: str | None) -> Inverse:
    """The export of `views`, which are the entries of `source`, perhaps in other dtypes and formats."""
    leaves = {key: Leaf((key,), key, abstract_of(view), "parameter", key) for key, view in views.items()}
    users = {key: [leaf] for key, leaf in leaves.items()}
    stored, config, unread = _stored(users, source, source.config, float_dtype(dtype), scheme)
    if unread:
        warn_of_dense(unread)
        dense = {key: dequantized(source[key].astype(views[key].dtype)) for key in unread}
        return invert_entries(source, {**views, **dense}, dtype, scheme)
    outgoing = []
    for key, view in views.items():
        try:
            parts = part_views(_fitted(stored[key], leaves[key]))
        except RuleError as error:
            raise ExportError(f"{key!r} cannot be written: {error}") from None
        outgoing += [Outgoing(key, part, parts[name]) for name, part in part_views(view).items()]
    return Inverse(stored, config, outgoing, source)


def _new_tensor(entry: Entry, leaf: Leaf) -> tuple[tuple[Rule, Indices], Tensor]:
    """Where a kept parameter is written: under the key that its `first_of` looked for, else its path."""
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


def _stored(
    users: Mapping[str, Sequence[Leaf]],
    before: Mapping[str, View],
    config: dict[str, Any] | None,
    dtype: np.dtype | None,
    name: str | None,
) -> tuple[dict[str, View], dict[str, Any] | None, list[str]]:
    """Each key's view, in the form that its parameters have now, and the config that describes them.

    `name` is the scheme that the user asked for. If keys come third, they must be made dense first.
    """
    check_scheme(name)
    stored: dict[str, View] = {}
    packed: dict[str, PackedArray] = {}
    settings: list[Mapping[str, Any]] = []
    changed = False
    for key, leaves in users.items():
        forms = {_form(leaf.value) for leaf in leaves}
        if len(forms) > 1:
            paths = [leaf.path for leaf in leaves]
            raise ExportError(
                f"{paths} are stored together in {key!r}, so they need one format. Quantize all alike."
            )
        was = before[key]
        if isinstance(leaves[0].value, PackedArray):
            packed[key] = leaves[0].value
            stored[key] = was
            published = was.published if isinstance(was, PackedView) else None
            if (
                published is None
                or published.key != key
                or _form(was) not in forms
                or name not in (None, method_of(published.settings))
            ):
                changed = True
            elif published.settings not in settings:
                settings.append(published.settings)
        else:
            changed = changed or isinstance(was, PackedView)
            stored[key] = blank(
                key, was.shape, dtype if dtype is not None and is_float(was.dtype) else was.dtype
            )

    if config is not None and dtype is not None:
        config = config | {name: dtype.name for name in ("dtype", "torch_dtype") if name in config}
    if not changed and len(settings) < 2:
        # The settings may have come from `format=`, a side file or another checkpoint.
        return stored, with_settings(config or {}, settings[0]) if settings else config, []
    if config is not None:
        config = with_settings(config, None)
    if not packed:
        return stored, config, []
    scheme = scheme_for(packed.values(), name)
    if unread := only_read_dense(
        scheme, name is not None, {key: users[key][0] for key in packed}, stored, config
    ):
        return stored, config, unread
    tensors: dict[str, View] = {}
    for key, weight in packed.items():
        if not key.endswith(".weight"):
            raise ExportError(
                f"{key!r} is packed now, but schemes name only `<module>.weight`. Export it dense."
            )
        for suffix, (shape, kind) in scheme.headers(_blank_packed(key, stored[key].shape, weight)).items():
            part = key.removesuffix("weight") + suffix
            tensors[part] = blank(part, shape, np.dtype(kind))
    dense = [
        key[:-7]
        for key, view in stored.items()
        if key not in packed and key.endswith(".weight") and view.ndim > 1
    ]
    config = (config or {}) | scheme_config(
        scheme, {key[:-7]: w.format for key, w in packed.items()}, dense, config
    )
    if taken := sorted(tensors.keys() & stored.keys() - packed.keys()):
        raise ExportError(f"{taken} would hold both a parameter and part of a packed weight. Rename them.")
    return stored | with_packed_entries(tensors, config, None, "the export"), config, []


def _form(value: Any) -> Any:
    """What decides how a weight is stored: its format and its parts' dtypes. None for a dense one."""
    if not isinstance(value, (PackedArray, PackedView)):
        return None
    parts = value.parts if isinstance(value, PackedView) else value.parts()
    return value.format, frozenset((name, part.dtype) for name, part in parts.items())


def _blank_packed(key: str, shape: tuple[int, ...], like: PackedArray) -> PackedView:
    format = like.format
    if len(shape) < 2 or shape[-1] % (format.group_size or 1) or shape[-1] * format.bits % WORD_BITS:
        raise ExportError(f"{key!r} is {shape}, whose last axis does not hold whole groups of {format}.")
    widths = {name: format.groups(shape[-1]) for name in like.parts()} | {
        "words": shape[-1] * format.bits // WORD_BITS
    }
    parts = {
        name: Tensor(key, (*shape[:-1], widths[name]), part.dtype) for name, part in like.parts().items()
    }
    return PackedView(parts, format, like.dtype)


def _fitted(view: View, leaf: Leaf) -> View:
    if not isinstance(view, PackedView):
        return view.astype(leaf.dtype)
    if view.abstract().transposed != leaf.value.transposed:
        raise RuleError(
            f"its groups do not run along the last axis of {view.tensors[0].key!r}, as schemes need."
        )
    return view
