"""What an export will store, and each parameter's view of it. Nothing is written here.

The rules are applied to the checkpoint that is yet to be written, so a parameter's elements reach
their places by the same index maps that loaded them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.dtypes import float_dtype, holds, is_float
from shardax.errors import (
    ConfigError,
    ExportError,
    RuleError,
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
from shardax.layouts.targets import parts_of
from shardax.layouts.trees import Leaf, flatten
from shardax.planning.entries import Entry
from shardax.planning.export_leaves import paired_leaves, unrounded_dtype
from shardax.planning.export_schemes import needs_dense_error, warn_of_dense
from shardax.planning.rule_table import Indices, evaluate_kernel, first_key
from shardax.planning.rules import Key, Rule
from shardax.planning.stored_forms import (
    Config,
    ExportScheme,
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
        stored: A view of each tensor that is yet to be written, by key.
        config: The object for config.json, if there is one.
        outgoing: Each array, with its view of `stored`.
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
    tree: Tree,
    dtype: DTypeLike | None,
    kept: str | None,
    scheme: str | None,
) -> Inverse:
    """Describes the export of `tree` through the entries' rules, with the `carried` entries copied beside it."""
    if kept not in (None, "write", "omit"):
        raise ConfigError(f"`kept` is 'write' or 'omit', but got {kept!r}.")
    leaves, _ = flatten(tree)
    pairs = paired_leaves(entries, leaves, kept)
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
    dtype = unrounded_dtype(pairs, before) if dtype is None else float_dtype(dtype)
    carried = {key: view for key, view in carried.items() if key not in before}
    copies = {}
    for key, view in carried.items():
        copies[key] = view if keeps_dtype(key, carried) else _narrowed(view, dtype)
    return _inverse(parameters, copies, before | carried, source, dtype, scheme)


def invert_entries(
    source: Checkpoint, views: Mapping[str, View], dtype: DTypeLike | None, scheme: str | None
) -> Inverse:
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
            outcome = evaluate_kernel(rule, indices, stored, kernel_shape(leaf.value), features)
            for view in outcome.views:
                if features:
                    view = view.reshape(leaf.shape)
                parts = part_views(_fitted(view, leaf))
                for name, array in parts_of(leaf.value).items():
                    outgoing.append(Outgoing(leaf.path, array, parts[name]))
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
    contents = _Contents(parameters, copies, before, source.config)
    packing = contents.settle_packing(scheme)
    if contents.unpacked:
        warn_of_dense(contents.unpacked)

    config = source.config
    if config is not None and dtype is not None:
        config = with_dtype(config, dtype.name)
    stored, config = stored_views(
        contents.leaves, contents.originals, contents.dtypes(dtype), config, packing
    )
    omitted = [key for key in source if key not in contents.names]
    return Inverse(stored, config, contents.outgoing(stored), source, omitted)


class _Contents:
    """The tensors of an export, while its scheme and dtypes are chosen.

    A *key* is what the source calls a tensor, and a *name* what the export calls it.

    Attributes:
        names: The name of each key.
        originals: The source's view, by name.
        leaves: What is to be stored, by name. Of several parameters in one tensor, it has the first.
        unpacked: The names of the packed weights that are written dense.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        copies: dict[str, View],
        before: Mapping[str, View],
        config: Config | None,
    ) -> None:
        self._parameters = parameters
        self._copies = copies
        self._config = config
        self._users: dict[str, list[Leaf]] = {}  # the leaves that are stored in each key
        for parameter in parameters:
            for key in parameter.keys:
                self._users.setdefault(key, []).append(parameter.leaf)
        self.names = exported_keys([*self._users, *copies], config)
        self.originals = {name: before[key] for key, name in self.names.items()}
        self.leaves = self._current_leaves()
        self.unpacked: list[str] = []

    def settle_packing(self, scheme: str | None) -> ExportScheme:
        """Chooses a scheme, and unpacks what its readers need dense. That can change the choice, so it repeats."""
        carried = {self.names[key] for key in self._copies} if self._parameters else set()
        while True:
            packing = choose_packing(self.leaves, self.originals, self._config, scheme, carried)
            if not packing.dense:
                return packing
            self._refuse_needless_rounding(packing.never_packed)
            self._unpack(packing.dense)

    def dtypes(self, requested: np.dtype | None) -> dict[str, np.dtype]:
        """Returns the dtype to store, by name."""
        unpacked = set(self.unpacked)
        dtypes = {}
        for key, name in self.names.items():
            leaf = self.leaves[name]
            original = self.originals[name].dtype
            if key in self._copies:
                dtypes[name] = leaf.dtype
            elif leaf.keeps_dtype or keeps_dtype(name, self.originals):
                dtypes[name] = _wider(leaf.dtype, original)
            elif requested is not None and is_float(original):
                dtypes[name] = requested
            else:
                dtypes[name] = leaf.dtype if name in unpacked else original
        return dtypes

    def outgoing(self, stored: Mapping[str, View]) -> list[Outgoing]:
        """Pairs every array with its view of the `stored` tensors."""

        def lookup(key: str) -> View | None:
            return stored[self.names[key]] if key in self._users else None

        outgoing = []
        problems: list[ShardaxError] = []
        for parameter in self._parameters:
            try:
                outgoing += outgoing_of(parameter, lookup)
            except ExportError as error:
                problems.append(error)
        raise_all(problems)
        for key, view in self._copies.items():
            name = self.names[key]
            try:
                parts = part_views(_fitted(stored[name], self.leaves[name]))
            except RuleError as error:
                raise ExportError(f"{key!r} cannot be written: {error}") from None
            outgoing += [Outgoing(key, values, parts[part]) for part, values in part_views(view).items()]
        return outgoing

    def _current_leaves(self) -> dict[str, Leaf]:
        leaves = {self.names[key]: _shared_leaf(key, users) for key, users in self._users.items()}
        for key, view in self._copies.items():
            leaves[self.names[key]] = Leaf((key,), key, abstract_of(view), "parameter", key)
        return leaves

    def _refuse_needless_rounding(self, never_packed: Collection[str]) -> None:
        """Raises if a parameter that must be written dense was quantized after it was loaded."""
        paths = set()
        for name in {self.names[key] for key in self._users}.intersection(never_packed):
            leaf = self.leaves[name]
            if self.originals[name].format != leaf.value.format:
                paths.add(leaf.path)
        if paths:
            raise needs_dense_error(sorted(paths))

    def _unpack(self, names: Sequence[str]) -> None:
        self.unpacked = list(dict.fromkeys([*self.unpacked, *names]))
        unpacked = set(self.unpacked)
        for key, name in self.names.items():
            if name not in unpacked:
                continue
            copy = self._copies.get(key)
            if copy is not None and copy.format is not None:
                # It starts from the source's values, and not from the rounded ones.
                self._copies[key] = dequantized(self.originals[name].astype(copy.dtype))
            for leaf in self._users.get(key, ()):
                if isinstance(leaf.value, PackedArray):
                    leaf.value = dense_kernel_of(leaf.value)
        self.leaves = self._current_leaves()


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


def _new_tensor(entry: Entry, leaf: Leaf) -> tuple[tuple[Rule, Indices], Tensor]:
    """Returns where a kept parameter is written: under the key that its `first_of` looked for, else its path."""
    rule, indices = entry.rules[0]
    try:
        found = first_key(rule, indices, kernel_shape(leaf.value))
    except RuleError as error:
        raise ExportError(f"The rule of {leaf.path} cannot be inverted: {error}") from None
    rule, key, shape = found or (Key(leaf.path), leaf.path, leaf.shape)
    return (rule, indices), Tensor(key, shape, leaf.dtype)


def _fitted(view: View, leaf: Leaf) -> View:
    """Returns a view of the export in the dtype of the leaf that fills it. Raises if their groups do not line up."""
    if not isinstance(view, PackedView):
        return view.astype(leaf.dtype)
    if view.abstract().transposed != leaf.value.transposed:
        raise RuleError(
            f"its groups do not run along the last axis of {view.tensors[0].key!r}, as schemes need."
        )
    return view
