"""One device's shard of a weight inside a `shard_map`, and its way to the whole weight."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray, buffer_of, cut, join
from shardax.layouts.placement import Placement, Splits, spec_of, splits_of
from shardax.layouts.tree_moves import constrain


@dataclass(frozen=True)
class Gather:
    """How a local shard becomes a logical array.

    Attributes:
        splits: For each axis of the buffer, the manual mesh axes that cut it.
        tiles: For each axis of the buffer, the other mesh axes that cut it. Those cuts stay.
        placement: The flat placement, if the buffer is flat.
        dtype: What the shard is cast to before it is sent, if anything.
    """

    splits: Splits
    tiles: Splits
    placement: Placement | None = None
    dtype: Any = None

    @staticmethod
    def of(array: Any, manual: Sequence[str], dtype: Any = None) -> "Gather":
        """The gather of a plain or flat array over the `manual` axes."""
        cuts = buffer_splits(array)
        splits = tuple(tuple(axis for axis in axes if axis in manual) for axes in cuts)
        tiles = tuple(() if own else axes for axes, own in zip(cuts, splits, strict=True))
        casts = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating) and array.dtype != dtype
        placement = array.placement if isinstance(array, FlatArray) else None
        return Gather(splits, tiles, placement, dtype if casts else None)

    @property
    def spec(self) -> PartitionSpec:
        return spec_of(self.splits)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for axes in self.splits for axis in axes)

    def __call__(self, local: jax.Array) -> jax.Array:
        tiling = frozenset().union(*self.tiles)
        if not tiling or not self.axes:
            return self._of_tile(local)
        # Tile by tile, as JAX cannot carry several cuts through the reshape to the logical shape.
        cuts = self.tiles if self.placement is None else self.placement.splits
        logical = spec_of(tuple(axes if tiling.issuperset(axes) else () for axes in cuts))
        return jax.shard_map(
            self._of_tile, in_specs=spec_of(self.tiles), out_specs=logical, axis_names=tiling, check_vma=False
        )(local)

    def of_one_layer(self) -> "Gather":
        """The gather of one slice along the leading axis."""
        stacked = self.placement
        placement = stacked and stacked.with_leading(stacked.shape[1 : stacked.keep])
        return Gather(self.splits[1:], self.tiles[1:], placement, self.dtype)

    def _of_tile(self, local: jax.Array) -> jax.Array:
        splits, dtype = self.splits, self.dtype
        whole = _all_gather(local, splits) if dtype is None else _narrowed(local, splits, dtype)
        return whole if self.placement is None else join(whole, self.placement)


def buffer_splits(array: Any) -> Splits:
    """The mesh axes that cut each axis of an array's buffer, as far as a traced array shows them."""
    sharding = array.placement.buffer_sharding if isinstance(array, FlatArray) else jax.typeof(array).sharding
    return splits_of(sharding.spec, buffer_of(array).ndim)  # type: ignore[union-attr]


def with_gathered_parts(composite: Composite, parts: dict[str, Any], manual: Sequence[str]) -> Composite:
    """`composite` over parts that are whole along the `manual` axes."""
    sharding = composite.sharding
    if sharding is not None:
        splits = splits_of(sharding.spec, len(sharding.spec))
        left = tuple(tuple(axis for axis in axes if axis not in manual) for axes in splits)
        sharding = sharding.update(spec=spec_of(left))
    return composite.with_parts(parts, sharding)


def constrained_like(buffer: jax.Array, value: Any) -> jax.Array:
    """A traced buffer, sharded as that of `value` if that is flat."""
    if not isinstance(value, FlatArray):
        return buffer
    assert isinstance(value.placement.buffer_sharding, NamedSharding)
    return constrain(buffer, value.placement.buffer_sharding)


def stored_like(logical: jax.Array, value: Any) -> jax.Array:
    """The buffer that holds traced `logical` values as `value` holds its own."""
    return constrained_like(cut(logical, value.placement), value) if isinstance(value, FlatArray) else logical


def _all_gather(local: jax.Array, splits: Splits) -> jax.Array:
    for axis, axes in enumerate(splits):
        if axes and local.size:
            local = jax.lax.all_gather(local, axes, axis=axis, tiled=True)
        elif axes:
            local = jnp.concatenate([local] * jax.lax.axis_size(axes), axis=axis)
    return local


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _narrowed(local: jax.Array, splits: Splits, dtype: Any) -> jax.Array:
    return _all_gather(local.astype(dtype), splits)


@_narrowed.defjvp
def _narrowed_jvp(splits: Splits, dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The tangent is cast after its gather, so the transpose widens before it reduces.
    return _narrowed(primals[0], splits, dtype), _all_gather(tangents[0], splits).astype(dtype)


Origins = dict[int, tuple[jax.Array, jax.Array, Gather]]

_origins: contextvars.ContextVar[Origins | None] = contextvars.ContextVar("origins", default=None)


@contextlib.contextmanager
def remembered_gathers() -> Iterator[Callable[[jax.Array, Gather], jax.Array]]:
    """Gives a function that gathers a shard, such that `origin_of` finds the shard again.

    So a loss sees ordinary arrays, while `scan` goes back to the shards and leaves the gather of the
    whole stack unused, which drops it from the program.
    """
    origins = dict(_origins.get() or {})

    def gather(local: jax.Array, how: Gather) -> jax.Array:
        whole = how(local)
        origins[id(whole)] = (whole, local, how)  # holding `whole` keeps its id from being used again
        return whole

    token = _origins.set(origins)
    try:
        yield gather
    finally:
        _origins.reset(token)


def origin_of(array: Any) -> tuple[jax.Array, Gather] | None:
    """The local shard that `array` was gathered from, and how."""
    found = (_origins.get() or {}).get(id(array))
    return None if found is None else found[1:]
