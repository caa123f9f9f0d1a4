"""An array in a flat or ragged layout, and the traceable maps between its buffer and its logical shape."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import treescope
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike
from treescope.renderers import TreescopeSubtreeRenderer

from shardax.aliases import Tree
from shardax.errors import LayoutError, TrainingError
from shardax.geometry.box import Shape
from shardax.layouts.buffer_names import buffer_name
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.kinds import Flat
from shardax.layouts.placement import Placement, splits_of
from shardax.shown import Shown

HOW_TO_CALL = "Call the model inside sx.value_and_grad or sx.evaluate, or call sx.unshard(model)."
WRAP = "Wrap the optimizer, as in sx.optimizer(optax.adamw(1e-3)), so that it sees logical shapes."


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class FlatArray(Shown):
    """A padded or ragged parameter: a pytree node whose one leaf is the `buffer` of all devices' shards.

    `shape` is the logical shape, and `sx.unshard` gives the logical values. Where the devices divide
    a parameter's rows, a tree holds an ordinary array in its place.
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
        flattened = len(placement.buffer_shape) - placement.keep
        return placement.with_leading(tuple(self.buffer.shape[: len(self.buffer.shape) - flattened]))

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

    @property
    def addressable_shards(self) -> Sequence[jax.Shard]:
        """This process's shards of the buffer, with their padding."""
        return self.buffer.addressable_shards

    def __repr__(self) -> str:
        if not hasattr(self.buffer, "dtype"):
            return f"FlatArray({self.buffer!r}, {self._placement})"
        placement = self.placement
        return f"FlatArray({self.dtype}{list(self.shape)}, {placement.flat}, mesh={placement.mesh_shape})"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise LayoutError(f"{self!r} is in flat shards, which no layer can compute with. {HOW_TO_CALL}")

    __array__ = __jax_array__ = __matmul__ = __rmatmul__ = astype = reshape = transpose = _refuse

    # Scaling, and sums of arrays in one layout, are right on the buffers. A moving average needs them.

    def __mul__(self, factor: "ArrayLike | FlatArray") -> Self:
        if isinstance(factor, FlatArray) or np.ndim(factor) != 0:
            self._refuse()
        return type(self)(self.buffer * factor, self._placement)

    def __add__(self, other: object) -> Self:
        return type(self)(self.buffer + self._buffer_of(other), self._placement)

    def __sub__(self, other: object) -> Self:
        return type(self)(self.buffer - self._buffer_of(other), self._placement)

    __rmul__ = __mul__
    __radd__ = _refuse
    __rsub__ = _refuse

    def __setitem__(self, index: object, other: object) -> None:
        """Takes the values of an array in the same layout, for `variable[...] = other`."""
        if index is not ...:
            self._refuse()
        object.__setattr__(self, "buffer", self._buffer_of(other).astype(self.dtype))

    def _buffer_of(self, other: object) -> jax.Array:
        if not isinstance(other, FlatArray) or other._placement != self._placement:
            self._refuse()
        return other.buffer

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> "FlatArray":
        """Returns itself for `[...]`, which is how NNX reads a Variable, and refuses any other index."""
        return self if index is ... else self._refuse()

    def __treescope_repr__(self, path: str | None, subtree_renderer: TreescopeSubtreeRenderer) -> object:
        fields = {"shape": self._placement.shape, "layout": self._placement.flat, "buffer": self.buffer}
        return treescope.repr_lib.render_object_constructor(type(self), fields, path, subtree_renderer)

    def tree_flatten_with_keys(self) -> tuple[Tree, Placement]:
        return ((jax.tree_util.GetAttrKey(buffer_name(self._placement)), self.buffer),), self._placement

    @classmethod
    def tree_unflatten(cls, placement: Placement, children: Sequence[object]) -> "FlatArray":
        # A mask, muon and adafactor leave marks of their own on a leaf, by the shape of its buffer.
        if type(children[0]).__module__.startswith("optax."):
            raise TrainingError(f"optax has taken the padded buffer of {placement} for the parameter. {WRAP}")
        return cls(children[0], placement)


class _ReprWithAdvice(type):
    def __repr__(cls) -> str:
        return f"<the gradient of a padded or ragged parameter. {WRAP}>"


@jax.tree_util.register_pytree_with_keys_class
class FlatGradient(FlatArray, metaclass=_ReprWithAdvice):
    """The gradient of a padded or ragged parameter.

    It is another kind of node than its parameter, so an optimizer that pairs them with `jax.tree.map`
    raises where it would have misread their shapes. JAX's message then shows the type.
    """


PlainOrFlat: TypeAlias = jax.Array | FlatArray

AnyArray: TypeAlias = jax.Array | np.ndarray | jax.ShapeDtypeStruct | FlatArray

LeafValue: TypeAlias = Any
"""What a tree's leaf holds: any of those, a `Composite` or a Python number. Most code tells them by attributes."""


def is_key_dtype(dtype: DTypeLike) -> bool:
    """Returns whether `dtype` is that of a typed PRNG key."""
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def visible_sharding(array: jax.Array | jax.ShapeDtypeStruct) -> Sharding | None:
    """Returns an array's sharding. That of a tracer shows only the splits along Explicit axes."""
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding


def buffer_of(array: LeafValue) -> LeafValue:
    """Returns the array that holds the elements of a plain or flat array."""
    return array.buffer if isinstance(array, FlatArray) else array


def placement_of(array: LeafValue) -> Placement:
    """Returns where a plain or flat array is. Host arrays and tracers count as whole."""
    if isinstance(array, FlatArray):
        return array.placement
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.empty:
        sharding = None
    return Placement(tuple(np.shape(array)), sharding)


def placed(buffer: AnyArray, placement: Placement) -> LeafValue:
    """Returns the plain or flat array that `buffer` holds."""
    return buffer if placement.flat is None else FlatArray(buffer, placement)


def public_form(value: LeafValue) -> LeafValue:
    """Returns `value` as a user's tree holds it: a flat array without padding is an ordinary array."""
    return value.buffer if isinstance(value, FlatArray) and not value.placement.is_padded else value


def as_flat(array: LeafValue) -> LeafValue:
    """Returns a `FlatArray` for an array that is split along its rows alone, and anything else as it is."""
    if not isinstance(array, (jax.Array, jax.ShapeDtypeStruct)):
        return array
    sharding = visible_sharding(array)
    if not isinstance(sharding, NamedSharding):
        return array
    rows, *others = splits_of(sharding.spec, max(array.ndim, 1))
    if not rows or any(others):
        return array
    return FlatArray(array, Placement(array.shape, sharding.update(spec=jax.P()), Flat(rows)))


def join(buffer: jax.Array, placement: Placement) -> jax.Array:
    """Returns the logical values of a buffer whose last axis has been gathered.

    Sizes of the other axes are read from `buffer`, so it may be a `shard_map`'s local part of them.
    """
    if not placement.is_padded:
        return buffer
    keep = placement.keep
    length = placement.shard_length
    cuts = placement.cuts
    shares = placement.interval_lengths
    if _is_padded_at_end(placement):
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
    """Returns the zero-padded buffer of logical `values`, not yet sharded. It undoes `join`."""
    if not placement.is_padded:
        return values
    keep = placement.keep
    length = placement.shard_length
    cuts = placement.cuts
    tile = placement.tile_shape[keep:]
    leading = values.shape[:keep]
    if placement.tiled_axes:
        counts = tuple(values.shape[axis] // max(tile[axis - keep], 1) for axis in placement.tiled_axes)
        order = _interleaving(placement)
        grouped_shape = leading + counts + tile
        values = values.reshape([grouped_shape[axis] for axis in order])
        values = values.transpose(tuple(np.argsort(order).tolist()))
        leading += counts
    values = values.reshape(*leading, math.prod(tile))

    def padded(start: int, stop: int, size: int) -> jax.Array:
        widths = [(0, 0)] * len(leading) + [(0, size - (stop - start))]
        return jnp.pad(jax.lax.slice_in_dim(values, start, stop, axis=-1), widths)

    if _is_padded_at_end(placement):
        return padded(0, cuts[-1], placement.world * length)
    return jnp.concatenate([padded(*run, length) for run in itertools.pairwise(cuts)], axis=-1)


def _is_padded_at_end(placement: Placement) -> bool:
    """Returns whether all padding follows the last element, as under `Flat`."""
    size = placement.cuts[-1]
    return all(end == min(rank * placement.shard_length, size) for rank, end in enumerate(placement.cuts))


def _interleaving(placement: Placement) -> tuple[int, ...]:
    """Returns the transposition of `[*kept, *tile counts, *tile]` that puts each count before its own axis."""
    keep = placement.keep
    tiled = placement.tiled_axes
    order = list(range(keep))
    for axis in range(keep, len(placement.shape)):
        if axis in tiled:
            order.append(keep + tiled.index(axis))
        order.append(axis + len(tiled))
    return tuple(order)
