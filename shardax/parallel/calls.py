"""Tracing a function of a tree on logical arrays, with what it changes in that tree."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from shardax.aliases import Tree
from shardax.jaxpr.reader import Program
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray, PlainOrFlat, buffer_of
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.placement import Splits, restricted_to, spec_of
from shardax.layouts.targets import WHOLE, AnyMesh, parts_of
from shardax.layouts.tree_moves import auto_form
from shardax.layouts.trees import Leaf, Rebuild, flatten, is_array
from shardax.parallel.changes import Change, ChangeTracker
from shardax.parallel.gathers import gather_together
from shardax.parallel.lazy_weights import LazyWeight


@dataclass(frozen=True)
class TreeArrays:
    """A tree flattened into its plain and flat arrays. A packed weight has several.

    Attributes:
        owners: For each array, the index of its leaf, and its name among that leaf's parts.
    """

    leaves: list[Leaf]
    rebuild: Rebuild
    owners: list[tuple[int, str]]

    @staticmethod
    def of(tree: Tree) -> "TreeArrays":
        return TreeArrays.of_leaves(*flatten(tree))

    @staticmethod
    def of_leaves(leaves: list[Leaf], rebuild: Rebuild) -> "TreeArrays":
        owners = []
        for index, leaf in enumerate(leaves):
            if is_array(leaf.value):
                owners += [(index, name) for name in parts_of(leaf.value)]
        return TreeArrays(leaves, rebuild, owners)

    @property
    def arrays(self) -> list[Any]:
        return [parts_of(self.leaves[index].value)[name] for index, name in self.owners]

    @property
    def needs_transfer(self) -> bool:
        """Whether any array is in flat shards or in host memory."""
        return any(isinstance(array, FlatArray) or is_on_host(buffer_of(array)) for array in self.arrays)

    def tree(self, arrays: Sequence[object]) -> Tree:
        """Returns a new tree with `arrays` in the place of its own."""
        parts: dict[int, dict[str, object]] = {}
        for (index, name), array in zip(self.owners, arrays, strict=True):
            parts.setdefault(index, {})[name] = array
        return self.rebuild([_value(leaf.value, parts.get(index)) for index, leaf in enumerate(self.leaves)])

    def lazy(self, arrays: Sequence[PlainOrFlat]) -> list[LazyWeight]:
        """Returns `arrays`, which stand for its own, as lazy weights."""
        packed = [isinstance(self.leaves[index].value, Composite) for index, _ in self.owners]
        return [LazyWeight.of(array, frozen=frozen) for array, frozen in zip(arrays, packed, strict=True)]

    def gathered(self) -> Tree:
        """Returns a new tree with all weights whole, from one all-gather for each dtype."""
        weights = self.lazy(self.arrays)
        return self.tree(gather_together([each.shard for each in weights], [each.gather for each in weights]))


@dataclass(frozen=True)
class Call:
    """A traced call of a function on a tree.

    Attributes:
        program: From the tree's arrays, and then those of the other inputs, to those of `shapes`.
        shapes: The function's result and the list of its changes, with a shape for each array.
    """

    program: Program
    shapes: tuple[Tree, list[Change]]

    @staticmethod
    def trace(
        function: Callable[[Tree, Tree], Tree],
        arrays: TreeArrays,
        values: Sequence[object],
        inputs: Tree = (),
    ) -> "Call":
        """Traces `function(tree, inputs)`. The tree holds `values`, which are arrays, shapes or lazy weights."""

        def watched(values: list[jax.Array], inputs: Tree) -> Tree:
            tree = arrays.tree(values)
            tracker = ChangeTracker(tree)
            return function(tree, inputs), tracker.changes()

        types = [value.type if isinstance(value, LazyWeight) else value for value in values]
        program, shapes = Program.trace(watched, types, inputs)
        result, changes = jax.tree.unflatten(jax.tree.structure(shapes), range(len(program.results)))

        # A transformation of NNX hands every Variable back, and most are as they were.
        def is_real(new: Change, old: list[int] | None) -> bool:
            if old is None:
                return True
            sources = program.passed_through
            pairs = zip(new.arrays, old, strict=True)
            return any(sources[after] is None or sources[after] != sources[before] for after, before in pairs)

        kept = (result, [new for new, old in changes if is_real(new, old)])
        all_shapes = jax.tree.leaves(shapes)
        return Call(program.returning(jax.tree.leaves(kept)), jax.tree.map(all_shapes.__getitem__, kept))

    def outputs(self, results: Sequence[object]) -> tuple[Tree, list[Change]]:
        """Returns the function's result and its changes, with one of `results` for each array."""
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)


def auto_axes_of(mesh: AnyMesh | None) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which the compiler splits arrays along the Explicit axes of `mesh` too.

    Explicit axes would want each reshape, sort and look-up spelled out, and refuse sizes that do not divide.
    """
    if mesh is None or not mesh.explicit_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(auto_form(mesh.abstract_mesh))


def with_type(array: jax.Array, mesh: AnyMesh | None, splits: Splits = ()) -> jax.Array:
    """Returns an array from `auto_axes_of(mesh)`, split by the Explicit axes among `splits`."""
    if mesh is None or not mesh.explicit_axes:
        return array
    typed = restricted_to(splits, mesh.explicit_axes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.reshard(jnp.asarray(array), NamedSharding(mesh.abstract_mesh, spec_of(typed)))


def _value(value: object, parts: dict[str, Any] | None) -> object:
    """Returns a leaf's value with other `parts`, or as it is if it has no arrays."""
    if parts is None:
        return value
    if not isinstance(value, Composite):
        return parts[WHOLE]
    sharding = value.sharding
    if sharding is not None:
        name, part = next(iter(parts.items()))
        sliced = value.parts()[name].ndim - part.ndim  # a scan takes the axis of layers away
        sharding = sharding.update(spec=jax.P(*sharding.spec[sliced:]))
    return value.with_parts(parts, sharding)
