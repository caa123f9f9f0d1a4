"""The one adapter for plain pytrees, NNX graphs and Linen variables.

`flatten` lists a tree's leaves in one form and gives a function that builds the same tree around
other values. A flat parameter without padding is an ordinary array in its tree. Under `jit` that does not show
how it is split, so its Variable, if it has one, notes the placement, and it is a `FlatArray` on this side.
"""

import operator
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.layouts.composite import Buffer, Composite
from shardax.layouts.features import AxisNames
from shardax.layouts.flat_array import FlatArray, LeafValue, public_form
from shardax.layouts.key_paths import is_optax_state, key_of, only_top_level, optax_states
from shardax.layouts.variable_metadata import variable_like, with_noted_placement

Keys = tuple[Any, ...]
Role = Literal["parameter", "moment", "state"]
Rebuild = Callable[[Sequence[LeafValue]], Tree]


_TRANSIENT_VARIABLES = (nnx.RngState, nnx.Cache, nnx.Intermediate)
_STATE_VARIABLES = (*_TRANSIENT_VARIABLES, nnx.BatchStat, nnx.OptState)
_LINEN_STATE = frozenset(("batch_stats", "cache", "intermediates"))
_ARRAYS = (jax.ShapeDtypeStruct, np.ndarray, np.generic, FlatArray, jax.Array, Composite)
_PLAIN = (jax.ShapeDtypeStruct, np.ndarray)
_AXIS_LISTS = (tuple, list, jax.sharding.PartitionSpec)


@dataclass(slots=True)
class Leaf:
    """One array or number of a tree. A Variable that several paths share is one leaf.

    Attributes:
        keys: The canonical path: the first in the tree's order, as in `nnx.state`.
        path: `keys` joined by dots.
        value: An array, `ShapeDtypeStruct`, `FlatArray`, `Composite` or Python number.
        role: A "moment" is optimizer state that belongs to one parameter. "state" is step counts,
            PRNG keys, batch statistics and the like.
        relative: The path within the leaf's NNX module; for a moment, its parameter's path.
        variable: The NNX Variable that holds the value, if one does.
        axes: The names of the logical axes, if they are annotated.
        aliases: The other paths of a tied Variable.
        in_equinox: Whether an Equinox module holds it.
        averages: In an `nnx.EMA`, the path of the parameter within its model.
    """

    keys: Keys
    path: str
    value: LeafValue
    role: Role
    relative: str
    variable: nnx.Variable | None = None
    axes: AxisNames | None = None
    aliases: tuple[str, ...] = ()
    in_equinox: bool = False
    averages: str | None = None

    @property
    def shape(self) -> Shape:
        return tuple(getattr(self.value, "shape", ()))

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype if hasattr(self.value, "dtype") else jnp.result_type(self.value)

    @property
    def trainable(self) -> bool:
        """Whether it is an `nnx.Param`, or outside NNX a dense floating-point parameter."""
        if self.variable is not None:
            return isinstance(self.variable, nnx.Param)
        dense = not isinstance(self.value, Composite)
        return self.role == "parameter" and dense and jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def keeps_dtype(self) -> bool:
        """Whether it stays as it is when a model's weights are cast."""
        return isinstance(self.variable, Buffer)

    @property
    def constant(self) -> bool:
        """Whether it is a Python number that must stay one, as Equinox would train or trace an array."""
        return self.in_equinox and not hasattr(self.value, "dtype")

    @property
    def transient(self) -> bool:
        """Whether it is state that no checkpoint of weights holds: a PRNG key, a cache or a Python number."""
        is_array = isinstance(getattr(self.value, "dtype", None), np.dtype)
        return self.role == "state" and (isinstance(self.variable, _TRANSIENT_VARIABLES) or not is_array)

    @property
    def names(self) -> tuple[str, ...]:
        """Every path by which a glob may select the leaf."""
        paths = (self.path, *self.aliases)
        if self.relative == self.path:
            return paths
        prefix = self.path.removesuffix(self.relative)
        return (*paths, *(path.removeprefix(prefix) for path in paths))


def copy_of(tree: Tree) -> Tree:
    """Returns a new tree, with new modules and Variables, over the same arrays."""
    leaves, rebuild = flatten(tree)
    return rebuild([leaf.value for leaf in leaves])


def with_value(node: Tree, value: LeafValue) -> Tree:
    """Returns a Variable, a box or a bare array like `node`, which has one leaf, around `value`."""
    _, rebuild = flatten(node)
    return rebuild([value])


def leaf_of(variable: nnx.Variable) -> Leaf:
    """Returns the leaf that one Variable is."""
    return flatten(variable)[0][0]


def flatten(tree: Tree) -> tuple[list[Leaf], Rebuild]:
    """Returns the leaves of `tree`, and a function from one new value for each to a new tree.

    The new tree shares no Variable or module with the old one, and keeps its ties.
    """
    walk = _Walk()
    build = walk.visit(tree, (), root=0, optimizer=None)

    def rebuild(values: Sequence[LeafValue]) -> Tree:
        return build([_held(leaf, value) for leaf, value in zip(walk.leaves, values, strict=True)])

    return walk.leaves, rebuild


def is_array(node: object) -> bool:
    """Returns whether `node` is an array of any kind. A Linen module and `jnp.float32` have a `dtype` too."""
    return isinstance(node, _ARRAYS)


def is_maker(tree: object) -> bool:
    """Returns whether `tree` is a function that makes a model, and not a model, which is callable too."""
    return callable(tree) and not isinstance(tree, nnx.Module) and not is_equinox(tree)


def is_equinox(node: object) -> bool:
    """Returns whether `node` is an Equinox module."""
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


def is_box(node: object) -> bool:
    """Returns whether `node` is one of Linen's boxes around a single array, such as `Partitioned`."""
    return isinstance(node, AxisMetadata) and hasattr(node, "value")


def dotted(keys: Keys) -> str:
    """Returns `keys` joined by dots."""
    return ".".join(map(str, keys))


class _Walk:
    """Collects leaves. Each visit returns a function that builds its node from all the new leaves."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self._by_variable: dict[int, int] = {}

    def visit(self, node: Tree, keys: Keys, root: int, optimizer: int | None) -> Rebuild:
        """Collects the leaves of `node`, whose path is `keys`.

        Args:
            root: Where in `keys` the path within the outermost module starts.
            optimizer: Where the path within a field of optax state starts, if `node` is in one.
        """
        # Large trees are mostly dicts and plain arrays, and Flax's instance checks are slow.
        if type(node) is dict:
            first = len(self.leaves)
            entries = {name: self.visit(node[name], (*keys, name), root, optimizer) for name in sorted(node)}
            self._mark_collections(node, first, len(keys))
            return lambda new: {name: entries[name](new) for name in node}
        if type(node) in _PLAIN:
            return self._record(node, keys, root, optimizer)
        if isinstance(node, (nnx.Variable, *_ARRAYS, int, float, complex)) or is_box(node):
            return self._leaf(node, keys, root, optimizer)
        if isinstance(node, nnx.Pytree):
            return self._graph(node, keys, root or len(keys), optimizer)
        pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=only_top_level())
        if jax.tree_util.treedef_is_leaf(treedef):
            return lambda new: node
        if is_optax_state(node):
            optimizer = len(keys) + 1
        first = len(self.leaves)
        children = [self.visit(child, (*keys, key_of(path[0])), root, optimizer) for path, child in pairs]
        self._mark_collections([key_of(path[0]) for path, _ in pairs], first, len(keys))
        if is_equinox(node):
            for leaf in self.leaves[first:]:
                leaf.in_equinox = True
        return lambda new: jax.tree.unflatten(treedef, [child(new) for child in children])

    def _mark_collections(self, names: Collection[Hashable], first: int, depth: int) -> None:
        """Marks the leaves of Linen's collections as state. Away from `params`, "cache" may name a layer."""
        if _LINEN_STATE.isdisjoint(names):
            return
        are_collections = "params" in names or _LINEN_STATE.issuperset(names)
        collections = _LINEN_STATE if are_collections else {"batch_stats"}
        for leaf in self.leaves[first:]:
            if leaf.keys[depth] in collections and leaf.role == "parameter" and leaf.variable is None:
                leaf.role = "state"

    def _graph(self, node: nnx.Pytree, keys: Keys, root: int, optimizer: int | None) -> Rebuild:
        graphdef, state = nnx.split(node, graph=True)
        first = len(self.leaves)
        flat_state = list(nnx.to_flat_state(state))
        # An NNX state forgets which of its levels were optax's, so they are found in the node.
        has_optimizer = any(isinstance(held, nnx.OptState) for _, held in flat_state)
        optax_paths = set(optax_states(node)) if has_optimizer else None
        builds = []
        for path, held in flat_state:
            field_start = optimizer
            if optax_paths:
                depths = [depth for depth in range(len(path) + 1) if path[:depth] in optax_paths]
                if depths:
                    field_start = len(keys) + depths[-1] + 1
            builds.append(self.visit(held, (*keys, *path), root, field_start))

        bare = {(*keys, *path) for path, held in flat_state if not isinstance(held, nnx.Variable)}
        for leaf in self.leaves[first:]:
            if leaf.keys in bare:  # no Variable could hold its placement, so it is never flattened
                leaf.role = "state"
        if any("params" in path for path, _ in flat_state):
            _mark_averages(node, keys, self.leaves[first:])
        for path, held in jax.tree.leaves_with_path(node, is_leaf=lambda x: isinstance(x, nnx.Variable)):
            if id(held) in self._by_variable:
                self._alias(self._by_variable[id(held)], dotted((*keys, *map(key_of, path))))

        def build(new: Sequence[LeafValue]) -> Tree:
            entries = [(path, child(new)) for (path, _), child in zip(flat_state, builds, strict=True)]
            return nnx.merge(graphdef, nnx.from_flat_state(entries))

        return build

    def _leaf(self, node: Tree, keys: Keys, root: int, optimizer: int | None) -> Rebuild:
        if is_box(node):
            box = node
            boxed = self._record(box.value, keys, root, optimizer, None, getattr(box, "names", None))
            return lambda new: box.replace_boxed(boxed(new))
        if not isinstance(node, nnx.Variable):
            return self._record(node, keys, root, optimizer)
        if id(node) in self._by_variable:
            self._alias(self._by_variable[id(node)], dotted(keys))
            return operator.itemgetter(self._by_variable[id(node)])
        value = node.get_raw_value()
        metadata = node.get_metadata()
        if not isinstance(value, (*_ARRAYS, int, float, complex)):
            inner = self.visit(value, keys, root, optimizer)
            return lambda new: type(node).from_metadata(inner(new), metadata)
        self._by_variable[id(node)] = len(self.leaves)
        axes = metadata.get("axes") or metadata.get("out_sharding") or metadata.get("logical_out_sharding")
        return self._record(with_noted_placement(value, metadata), keys, root, optimizer, node, axes)

    def _record(
        self,
        value: LeafValue,
        keys: Keys,
        root: int,
        optimizer: int | None,
        variable: nnx.Variable | None = None,
        axes: object = None,
    ) -> Rebuild:
        path = dotted(keys)
        role = _role(value, variable, keys, optimizer)
        start = optimizer if role == "moment" else root
        relative = dotted(keys[start:]) if start else path
        names = tuple(axes) if axes is not None and isinstance(axes, _AXIS_LISTS) else None
        self.leaves.append(Leaf(keys, path, value, role, relative, variable, names))
        return operator.itemgetter(len(self.leaves) - 1)

    def _alias(self, index: int, path: str) -> None:
        leaf = self.leaves[index]
        if path != leaf.path and path not in leaf.aliases:
            leaf.aliases += (path,)


def _mark_averages(node: nnx.Pytree, keys: Keys, leaves: Sequence[Leaf]) -> None:
    """Notes on each leaf of an `nnx.EMA` within `node` which parameter it averages."""
    for path, inner in nnx.iter_graph(node, graph=True):
        if isinstance(inner, nnx.EMA):
            start = (*keys, *path, "params")
            for leaf in leaves:
                if leaf.keys[: len(start)] == start:
                    leaf.averages = dotted(leaf.keys[len(start) :])


def _role(value: LeafValue, variable: nnx.Variable | None, keys: Keys, optimizer: int | None) -> Role:
    if not hasattr(value, "dtype") or not isinstance(value.dtype, np.dtype):
        return "state"  # a Python number or a typed PRNG key
    if variable is not None and isinstance(variable, nnx.Param):
        return "parameter"
    is_counter = value.dtype.kind in "iub" and value.shape == ()
    is_raw_key = value.shape == (2,) and value.dtype == "uint32"
    if is_counter or is_raw_key:
        return "state"
    if optimizer is not None:
        return "moment" if len(keys) > optimizer or value.shape else "state"
    if variable is not None:
        return "state" if isinstance(variable, _STATE_VARIABLES) else "parameter"
    return "parameter"


def _held(leaf: Leaf, value: LeafValue) -> Tree:
    """Returns `value` as the leaf's tree holds it."""
    if leaf.variable is not None:
        return variable_like(leaf.variable, value)
    if leaf.constant and hasattr(value, "dtype"):
        return leaf.value
    return public_form(value)
