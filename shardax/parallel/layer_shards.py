"""A layer, or a stack of layers, taken apart into the shards that it is gathered from."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from shardax.errors import ShardaxWarning, TrainingError
from shardax.layouts.composite import Composite, Frozen
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.targets import WHOLE, parts_of
from shardax.layouts.tree_moves import check_buffer, is_closed_over
from shardax.layouts.trees import Leaf, Rebuild, flatten
from shardax.parallel.gathers import Gather, gather_together, stored_like
from shardax.parallel.origins import gathered_shapes, origin_of, remembered, remembering

Updates = dict[int, Any]
"""The new values of a layer's Variables, by the index of their leaf."""


@dataclass(frozen=True)
class LayerShards:
    """The leaves of a layer, and an entry in the last three lists for each of their arrays.

    Attributes:
        owners: The index of the array's leaf, and its name among that leaf's parts.
    """

    leaves: list[Leaf]
    rebuild: Rebuild
    owners: list[tuple[int, str]]
    shards: list[Any]
    gathers: list[Gather]

    @staticmethod
    def of(layer: Any) -> "LayerShards":
        leaves, rebuild = flatten(layer)
        found = LayerShards(leaves, rebuild, [], [], [])
        for index, leaf in enumerate(leaves):
            for name, part in parts_of(leaf.value).items() if hasattr(leaf.value, "dtype") else ():
                shard, how = _source(part, frozen=isinstance(leaf.value, Composite))
                found.owners.append((index, name))
                found.shards.append(shard)
                found.gathers.append(how)
        return found

    @property
    def arrays(self) -> list[Any]:
        """What the layer holds in the place of each shard."""
        return [parts_of(self.leaves[index].value)[name] for index, name in self.owners]

    @property
    def travels(self) -> bool:
        """Whether any array has to come from another device or from the host."""
        return any(how.axes for how in self.gathers) or any(map(is_on_host, self.shards))

    def lost_shards(self) -> list[str]:
        """The paths of weights that look like a gathered one, but whose shard is not known."""
        unknown = [
            (self.leaves[index], array)
            for (index, _), array in zip(self.owners, self.arrays, strict=True)
            if isinstance(array, jax.core.Tracer) and origin_of(array) is None
        ]
        shapes = gathered_shapes() if unknown else ()
        return [leaf.path for leaf, array in unknown if array.shape in shapes and not is_mutable(leaf)]

    def assembled(self, arrays: Sequence[Any]) -> Any:
        """The layer with one of `arrays` in the place of each shard."""
        parts: dict[int, dict[str, Any]] = {}
        for (index, name), array in zip(self.owners, arrays, strict=True):
            parts.setdefault(index, {})[name] = array
        return self.rebuild([_value(leaf.value, parts.get(i)) for i, leaf in enumerate(self.leaves)])

    def whole(self) -> Any:
        """The layer, gathered."""
        return self.assembled(gather_together(self.shards, self.gathers))

    def run(
        self, layer_fn: Callable[[Any, Any], Any], shards: Sequence[Any], x: Any, has_aux: bool
    ) -> tuple[Any, tuple[Any, Updates]]:
        """Gathers `shards`, and calls `layer_fn` on the layer that they make."""
        with remembering():
            wholes = gather_together(shards, self.gathers)
            layer = self.assembled(list(map(remembered, wholes, shards, self.gathers)))
            result = layer_fn(layer, x)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TrainingError(
                f"With has_aux=True a layer returns (x, aux), but it returned {type(result).__name__}."
            )
        x, aux = result if has_aux else (result, None)
        after = {leaf.path: leaf.value for leaf in flatten(layer)[0]}
        if added := sorted(after.keys() - {leaf.path for leaf in self.leaves}):
            message = f"The layer added {added[0]}, which is lost. Return it with has_aux=True."
            warnings.warn(message, ShardaxWarning, stacklevel=2)
        given = {index: whole for (index, _), whole in zip(self.owners, wholes, strict=True)}
        return x, (
            aux,
            {
                i: after[leaf.path]
                for i, leaf in enumerate(self.leaves)
                if is_mutable(leaf) and after[leaf.path] is not given.get(i, leaf.value)
            },
        )

    def update(self, updates: Updates) -> None:
        """Stores new values in the layer's own Variables."""
        for index, value in updates.items():
            leaf = self.leaves[index]
            leaf.variable.set_raw_value(stored_like(value, leaf.value))  # type: ignore[union-attr]

    def with_sources(self, sources: Sequence[tuple[Any, Gather]]) -> "LayerShards":
        """The same layer, from other shards and gathers."""
        shards, gathers = zip(*sources, strict=True)
        return dataclasses.replace(self, shards=list(shards), gathers=list(gathers))


def is_mutable(leaf: Leaf) -> bool:
    """Whether a leaf is a Variable that a forward pass may update."""
    fixed = (nnx.Param, Frozen, nnx.RngKey)
    return (
        leaf.variable is not None
        and not isinstance(leaf.variable, fixed)
        and not isinstance(leaf.value, Composite)
    )


def _source(array: Any, frozen: bool) -> tuple[Any, Gather]:
    if not isinstance(array, FlatArray):
        return origin_of(array) or (array, Gather(frozen=frozen))
    check_buffer(array)
    assert array.placement.flat is not None
    if is_closed_over(array):
        return array.buffer, Gather(placement=array.placement, frozen=True)
    return array.buffer, Gather.of(array, array.placement.flat.axes, frozen=frozen, local=False)


def _value(value: Any, parts: dict[str, Any] | None) -> Any:
    if parts is None:
        return value
    if not isinstance(value, Composite):
        return parts[WHOLE]
    name, part = next(iter(parts.items()))
    sharding, sliced = value.sharding, value.parts()[name].ndim - part.ndim
    return value.with_parts(parts, sharding and sharding.update(spec=jax.P(*sharding.spec[sliced:])))
