"""The one adapter for plain pytrees, NNX graphs and Linen variables.

`flatten` lists a tree's leaves in one form and gives a function that builds the same tree around
other values. A flat parameter without padding is an ordinary array in its tree. Under `jit` that does not show
how it is split, so its Variable, if it has one, notes the placement, and it is a `FlatArray` on this side.
"""

import copy
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata

from shardax.geometry.box import Shape
from shardax.layouts.composite import Buffer, Composite, Frozen
from shardax.layouts.flat_array import FlatArray, public_form
from shardax.layouts.placement import Placement

Keys = tuple[Any, ...]
Role = Literal["parameter", "moment", "state"]
Rebuild = Callable[[Sequence[Any]], Any]

PLACEMENT = "placement"
"""The metadata key under which a Variable notes the `Placement` of an ordinary array in a flat layout."""

# Flax applies these annotations to any Variable made from the metadata, such as a moment. They
# describe another layout, so they wait under other names while the value is flat.
_SUSPENDED = {"out_sharding": "logical_out_sharding", "optimizer_sharding": "logical_optimizer_sharding"}
_RESUMED = {suspended: name for name, suspended in _SUSPENDED.items()}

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
    value: Any
    role: Role
    relative: str
    variable: nnx.Variable | None = None
    axes: tuple[Any, ...] | None = None
    aliases: tuple[str, ...] = ()
    in_equinox: bool = False
    averages: str | None = None

    @property
    def shape(self) -> Shape:
        return tuple(getattr(self.value, "shape", ()))

    @property
    def dtype(self) -> Any:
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


def copy_of(tree: Any) -> Any:
    """Returns a new tree, with new modules and Variables, over the same arrays."""
    leaves, rebuild = flatten(tree)
    return rebuild([leaf.value for leaf in leaves])


def leaf_of(variable: nnx.Variable) -> Leaf:
    """Returns the leaf that one Variable is."""
    return flatten(variable)[0][0]


def flatten(tree: Any) -> tuple[list[Leaf], Rebuild]:
    """Returns the leaves of `tree`, and a function from one new value for each to a new tree.

    The new tree shares no Variable or module with the old one, and keeps its ties.
    """
    walk = _Walk()
    build = walk.visit(tree, (), root=0, optimizer=None)

    def rebuild(values: Sequence[Any]) -> Any:
        return build([_held(leaf, value) for leaf, value in zip(walk.leaves, values, strict=True)])

    return walk.leaves, rebuild


def is_array(node: Any) -> bool:
    """Returns whether `node` is an array of any kind. A Linen module and `jnp.float32` have a `dtype` too."""
    return isinstance(node, _ARRAYS)


def is_maker(tree: Any) -> bool:
    """Returns whether `tree` is a function that makes a model, and not a model, which is callable too."""
    return callable(tree) and not isinstance(tree, nnx.Module) and not is_equinox(tree)


def is_equinox(node: Any) -> bool:
    """Returns whether `node` is an Equinox module."""
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


def is_box(node: Any) -> bool:
    """Returns whether `node` is one of Linen's boxes around a single array, such as `Partitioned`."""
    return isinstance(node, AxisMetadata) and hasattr(node, "value")


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


class _Walk:
    """Collects leaves. Each visit returns a function that builds its node from all the new leaves."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self._by_variable: dict[int, int] = {}

    def visit(self, node: Any, keys: Keys, root: int, optimizer: int | None) -> Rebuild:
        """`keys[root:]` is the path within a module; `keys[optimizer:]` within a field of optax state."""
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
        pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=_below_top())
        if jax.tree_util.treedef_is_leaf(treedef):
            return lambda new: node
        if _is_optax_state(node):
            optimizer = len(keys) + 1
        first = len(self.leaves)
        children = [self.visit(child, (*keys, key_of(path[0])), root, optimizer) for path, child in pairs]
        self._mark_collections([key_of(path[0]) for path, _ in pairs], first, len(keys))
        for leaf in self.leaves[first:] if is_equinox(node) else ():
            leaf.in_equinox = True
        return lambda new: jax.tree.unflatten(treedef, [child(new) for child in children])

    def _mark_collections(self, names: Collection[Any], first: int, depth: int) -> None:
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
        if not any(isinstance(held, nnx.OptState) for _, held in flat_state):
            builds = [self.visit(held, (*keys, *path), root, optimizer) for path, held in flat_state]
        else:
            # An NNX state forgets which of its levels were optax's, so they are found in the node.
            fields = set(_optax_states(node))
            builds = []
            for path, held in flat_state:
                depth = max((n for n in range(len(path) + 1) if path[:n] in fields), default=None)
                inner = optimizer if depth is None else len(keys) + depth + 1
                builds.append(self.visit(held, (*keys, *path), root, inner))
        bare = {(*keys, *path) for path, held in flat_state if not isinstance(held, nnx.Variable)}
        for leaf in self.leaves[first:]:
            if leaf.keys in bare:  # no Variable could hold its placement, so it is never flattened
                leaf.role = "state"
        for path in _averages(node) if any("params" in path for path, _ in flat_state) else ():
            start = (*keys, *path, "params")
            for leaf in self.leaves[first:]:
                if leaf.keys[: len(start)] == start:
                    leaf.averages = dotted(leaf.keys[len(start) :])
        for path, held in jax.tree.leaves_with_path(node, is_leaf=lambda x: isinstance(x, nnx.Variable)):
            if id(held) in self._by_variable:
                self._alias(self._by_variable[id(held)], dotted((*keys, *map(key_of, path))))

        def build(new: Sequence[Any]) -> Any:
            entries = [(path, child(new)) for (path, _), child in zip(flat_state, builds, strict=True)]
            return nnx.merge(graphdef, nnx.from_flat_state(entries))

        return build

    def _leaf(self, node: Any, keys: Keys, root: int, optimizer: int | None) -> Rebuild:
        if is_box(node):
            box: Any = node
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
        if PLACEMENT in metadata and _still_lies_in(value, metadata[PLACEMENT]):
            value = FlatArray(value, metadata[PLACEMENT])
        return self._record(value, keys, root, optimizer, node, axes)

    def _record(
        self,
        value: Any,
        keys: Keys,
        root: int,
        optimizer: int | None,
        variable: nnx.Variable | None = None,
        axes: Any = None,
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


def _below_top() -> Callable[[Any], bool]:
    """Returns an `is_leaf` that opens only the first node that it is shown."""
    answers = iter((False,))
    return lambda _: next(answers, True)


def key_of(entry: Any) -> Any:
    """Returns the name or index in an entry of a JAX key path."""
    for field in ("key", "name", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return str(entry)


def _still_lies_in(array: Any, placement: Placement) -> bool:
    """Returns whether a Variable's note describes its array, which stock code may have reshaped or moved since."""
    if not isinstance(array, (jax.Array, *_PLAIN)):
        return False
    flattened = placement.shape[placement.keep :]
    if array.shape[array.ndim - len(flattened) :] != flattened:
        return False
    if isinstance(array, jax.core.Tracer):
        mesh = jax.typeof(array).sharding.mesh
        return dict(mesh.shape) == placement.mesh_shape and not mesh.manual_axes
    return not isinstance(array, jax.Array) or getattr(array.sharding, "mesh", None) == placement.mesh


def _averages(node: nnx.Pytree) -> list[Keys]:
    return [path for path, inner in nnx.iter_graph(node, graph=True) if isinstance(inner, nnx.EMA)]


def _is_optax_state(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__module__.startswith(("optax.", "shardax."))


def _optax_states(node: Any, keys: Keys = ()) -> Iterator[Keys]:
    if isinstance(node, (nnx.Variable, nnx.State, nnx.Module)):
        return
    if _is_optax_state(node):
        yield keys
    for path, child in jax.tree.leaves_with_path(node, is_leaf=_below_top()):
        if path:
            yield from _optax_states(child, (*keys, key_of(path[0])))


def _role(value: Any, variable: nnx.Variable | None, keys: Keys, optimizer: int | None) -> Role:
    if not hasattr(value, "dtype") or not isinstance(value.dtype, np.dtype):
        return "state"  # a Python number or a typed PRNG key
    if variable is not None and isinstance(variable, nnx.Param):
        return "parameter"
    if value.dtype.kind in "iub" and (value.shape == () or (value.shape == (2,) and value.dtype == "uint32")):
        return "state"  # a counter or a raw PRNG key
    if optimizer is not None:
        return "moment" if len(keys) > optimizer or value.shape else "state"
    if variable is not None:
        return "state" if isinstance(variable, _STATE_VARIABLES) else "parameter"
    return "parameter"


def _held(leaf: Leaf, value: Any) -> Any:
    """Returns `value` as the leaf's tree holds it."""
    if leaf.variable is None:
        return leaf.value if leaf.constant and hasattr(value, "dtype") else public_form(value)
    metadata = leaf.variable.get_metadata()
    metadata.pop(PLACEMENT, None)
    renamed = _SUSPENDED if isinstance(value, FlatArray) else _RESUMED
    metadata = {renamed.get(name, name): entry for name, entry in metadata.items()}
    if isinstance(value, FlatArray) and not value.placement.is_padded:
        metadata[PLACEMENT] = value.placement.in_memory(host=False)
        value = value.buffer
    elif isinstance(value, FlatArray):
        value = copy.copy(value)  # a Variable assigns to its node in place
    freeze = isinstance(value, Composite) and isinstance(leaf.variable, nnx.Param)
    return (Frozen if freeze else type(leaf.variable)).from_metadata(value, metadata)
