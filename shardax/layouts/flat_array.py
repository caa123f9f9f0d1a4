"""An array in a flat or ragged layout, and the traceable maps between its buffer and its logical shape."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import treescope
from jax.sharding import NamedSharding

from shardax.errors import LayoutError
from shardax.geometry.box import Shape
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.placement import Placement
from shardax.shown import Shown

HOW_TO_CALL = "Call the model inside sx.value_and_grad or sx.evaluate, or call sx.unshard(model)."


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class FlatArray(Shown):
    """A flat or ragged parameter in a plain pytree: a node whose one leaf is the padded `buffer`.

    `shape` is the logical shape, and `shardax.unshard` gives the logical values. An NNX Variable
    holds the bare buffer instead, with the placement in its metadata.
    """

    buffer: Any
    _placement: Placement

    def __post_init__(self) -> None:
        # The buffer alone tells its memory, so that offloaded moments have their parameters' tree structure.
        object.__setattr__(self, "_placement", self._placement.in_memory(host=False))

    @property
    def placement(self) -> Placement:
        """Which boxes each device holds. It follows the buffer into host memory, and when a scan slices it."""
        placement = self._placement
        if not hasattr(self.buffer, "shape"):
            return placement
        if not isinstance(self.buffer, jax.core.Tracer):
            placement = placement.in_memory(is_on_host(self.buffer))
        return placement.with_leading(tuple(self.buffer.shape[: -1 - len(placement.tiled_axes)]))

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        return self.placement.shape

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.buffer.dtype

    def __repr__(self) -> str:
        if not hasattr(self.buffer, "dtype"):
            return f"FlatArray({self.buffer!r}, {self._placement})"
        placement = self.placement
        return f"FlatArray({self.dtype}{list(self.shape)}, {placement.flat}, mesh={placement.mesh_shape})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LayoutError(f"{self!r} is in flat shards, which no layer can compute with. {HOW_TO_CALL}")

    __array__ = __jax_array__ = __getitem__ = __matmul__ = __rmatmul__ = __mul__ = __rmul__ = _refuse

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        fields = {"shape": self._placement.shape, "layout": self._placement.flat, "buffer": self.buffer}
        return treescope.repr_lib.render_object_constructor(type(self), fields, path, subtree_renderer)

    def tree_flatten_with_keys(self) -> tuple[Any, Placement]:
        return ((jax.tree_util.GetAttrKey("buffer"), self.buffer),), self._placement

    @classmethod
    def tree_unflatten(cls, placement: Placement, children: Any) -> "FlatArray":
        return cls(children[0], placement)


def buffer_of(array: Any) -> Any:
    """The array that holds the elements of a plain or flat array."""
    return array.buffer if isinstance(array, FlatArray) else array


def placement_of(array: Any) -> Placement:
    """Where a plain or flat array is. Host arrays and tracers count as whole."""
    if isinstance(array, FlatArray):
        return array.placement
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.empty:
        sharding = None
    return Placement(tuple(np.shape(array)), sharding)


def placed(buffer: Any, placement: Placement) -> Any:
    """The plain or flat array that `buffer` holds."""
    return buffer if placement.flat is None else FlatArray(buffer, placement)


def join(buffer: jax.Array, placement: Placement) -> jax.Array:
    """The logical values of a buffer whose last axis has been gathered.

    Sizes of the other axes are read from `buffer`, so it may be a `shard_map`'s local part of them.
    """
    keep, length, cuts = placement.keep, placement.shard_length, placement.cuts
    shares = [stop - start for start, stop in itertools.pairwise(cuts)]
    if all(cut == min(rank * length, cuts[-1]) for rank, cut in enumerate(cuts)):
        values = jax.lax.slice_in_dim(buffer, 0, cuts[-1], axis=-1)
    else:
        runs = [(rank * length, rank * length + share) for rank, share in enumerate(shares) if share]
        values = jnp.concatenate([jax.lax.slice_in_dim(buffer, *run, axis=-1) for run in runs], axis=-1)
    tile = placement.tile_shape[keep:]
    values = values.reshape(buffer.shape[:-1] + tile)
    if not placement.tiled_axes:
        return values
    counts = dict(zip(placement.tiled_axes, buffer.shape[keep:-1], strict=True))
    shape = tuple(size * counts.get(axis, 1) for axis, size in enumerate(tile, keep))
    return values.transpose(_interleaving(placement)).reshape(buffer.shape[:keep] + shape)


def cut(values: jax.Array, placement: Placement) -> jax.Array:
    """The inverse of `join`: the zero-padded buffer of logical `values`, not yet sharded."""
    keep, length, cuts = placement.keep, placement.shard_length, placement.cuts
    tile = placement.tile_shape[keep:]
    leading = values.shape[:keep]
    if placement.tiled_axes:
        counts = tuple(values.shape[axis] // max(tile[axis - keep], 1) for axis in placement.tiled_axes)
        order = _interleaving(placement)
        apart = leading + counts + tile
        values = values.reshape([apart[axis] for axis in order]).transpose(tuple(np.argsort(order).tolist()))
        leading += counts
    values = values.reshape(*leading, math.prod(tile))

    def padded(start: int, stop: int, size: int) -> jax.Array:
        widths = [(0, 0)] * len(leading) + [(0, size - (stop - start))]
        return jnp.pad(jax.lax.slice_in_dim(values, start, stop, axis=-1), widths)

    if all(end == min(rank * length, cuts[-1]) for rank, end in enumerate(cuts)):
        return padded(0, cuts[-1], placement.world * length)
    return jnp.concatenate([padded(*run, length) for run in itertools.pairwise(cuts)], axis=-1)


def _interleaving(placement: Placement) -> tuple[int, ...]:
    """The transposition of `[*kept, *tile counts, *tile]` that puts each count before its own axis."""
    keep, tiled = placement.keep, placement.tiled_axes
    order = list(range(keep))
    for axis in range(keep, len(placement.shape)):
        if axis in tiled:
            order.append(keep + tiled.index(axis))
        order.append(axis + len(tiled))
    return tuple(order)
