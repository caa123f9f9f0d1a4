"""Causal attention over rows that are split along their length.

Neighbouring devices form a group, and trade their runs for a share of the heads, so each has its group's tokens. If
there are several groups, each gathers all keys of its heads, and trades half its queries with the group at the other
end of the row, so that all have equally many keys to look at:

    runs of all heads -> all-to-all -> the group's tokens of some heads -> gather keys -> attend -> all-to-all
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from shardax.errors import ConfigError, DtypeMismatchError, ShapeMismatchError, TrainingError
from shardax.kernels.attention.backends import attend, check_shapes
from shardax.kernels.kept import projection
from shardax.parallel.roles import Axes, current_roles, is_on_one_device
from shardax.parallel.rows import on_own_tokens
from shardax.parallel.split_rows import whole_rows

_MAX_GROUP_SIZE = 8  # the GPUs of one node, between which an all-to-all is fast


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segment_ids: ArrayLike | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: ArrayLike | None = None,
    kernel: str | None = None,
    sequence_axes: str | Sequence[str] = (),
) -> jax.Array:
    """Returns causal attention `[batch, time, heads, value dim]`, by the fastest kernel that the device has.

        mixed = sx.attention(query, key, value, segment_ids)

    Its memory is linear in the length. Under `sx.value_and_grad` with `batch_spec=P("fsdp", "seq")`, each device
    holds a part of every row.

    Args:
        query: `[batch, time, heads, dim]`.
        key: `[batch, time, kv heads, dim]`, where the kv heads divide the heads.
        value: `[batch, time, kv heads, value dim]`.
        segment_ids: Integers `[batch, time]`. A token sees only its own document, which is a run of equal ids.
        scale: What the scores are multiplied by. The default is `dim ** -0.5`.
        window: How many tokens a query sees, itself included.
        sinks: `[heads]`, a score that joins each softmax and has no value.
        kernel: "blockwise", "cudnn" or "splash", to require that kernel.
        sequence_axes: Within a `shard_map` of your own, the mesh axes that split the rows along their length.
    """
    query, key, value = map(jnp.asarray, (query, key, value))
    segment_ids = None if segment_ids is None else jnp.asarray(segment_ids)
    sinks = None if sinks is None else jnp.asarray(sinks)
    axes = (sequence_axes,) if isinstance(sequence_axes, str) else tuple(sequence_axes)
    check_shapes(query, key, value, segment_ids, sinks)
    _check_call(query, key, scale, window, axes)
    if isinstance(scale, jax.core.Tracer):  # the kernels take only a constant
        query = (query * scale).astype(query.dtype)
        scale = 1.0
    query, key, value = map(projection, (query, key, value))
    attend_runs = functools.partial(attend_split, scale=scale, window=window, kernel=kernel)
    roles = current_roles()
    if axes or roles is None or not roles.tokens:
        return attend_runs(query, key, value, segment_ids, sinks=sinks, axes=axes)
    if is_on_one_device() and roles.devices(roles.sequence) > 1:
        raise TrainingError(
            f"batch_spec splits the rows along their length, and this code runs on each device by itself. Pass "
            f"sequence_axes={roles.sequence} to sx.attention."
        )

    def on_one_device(sinks: jax.Array | None, *operands: jax.Array) -> jax.Array:
        return attend_runs(*operands, sinks=sinks, axes=roles.sequence if is_on_one_device() else ())

    return on_own_tokens(on_one_device, sinks, query, key, value, segment_ids)


def _check_call(query: jax.Array, key: jax.Array, scale: object, window: object, axes: Axes) -> None:
    """Raises unless the operands are whole rows of floats, and the options are of the right kinds."""
    if query.shape[1] != key.shape[1]:
        raise ShapeMismatchError(
            f"sx.attention takes a key for each query, but got {query.shape[1]} queries and {key.shape[1]} keys."
        )
    if not jnp.issubdtype(query.dtype, jnp.floating):
        raise DtypeMismatchError(f"The query must be floats, but is {query.dtype}.")
    is_scalar_array = isinstance(scale, jax.Array | np.ndarray) and scale.ndim == 0
    if not (scale is None or isinstance(scale, numbers.Real) or is_scalar_array):
        raise ConfigError(f"scale must be None or one number, but is {scale!r}.")
    if isinstance(window, bool) or not isinstance(window, numbers.Integral | None):
        raise ConfigError(
            f"window must be None or an integer that is not traced, but is {window!r}. It counts the tokens that "
            "a query sees, itself included."
        )
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not set(axes) <= set(manual_axes):
        raise ConfigError(
            f"sequence_axes is {axes}, but the axes of a shard_map around this call are {tuple(manual_axes)}. "
            "Outside a shard_map of your own, leave it out: `batch_spec` splits the rows."
        )


def attend_split(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    *,
    axes: Axes,
    scale: float | None = None,
    window: int | None = None,
    sinks: jax.Array | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """Returns attention for this device's run of the rows, which the manual `axes` split, if there are any."""
    attend_whole = functools.partial(attend, scale=scale, window=window, kernel=kernel)
    if not axes or lax.axis_size(axes) == 1:
        return attend_whole(query, key, value, segments, sinks=sinks)
    heads = query.shape[2]
    kv_heads = key.shape[2]
    groups = _Groups.of(axes, heads)
    # Every device of a group needs key heads of its own.
    copies = math.lcm(kv_heads, groups.size) // kv_heads
    key, value = (jnp.repeat(array, copies, axis=2) for array in (key, value))
    shares = key.shape[2] // groups.size

    query, key, value = (groups.to_heads(array, shares) for array in (query, key, value))
    segments = None if segments is None else whole_rows(segments, axes)
    if sinks is not None:
        sinks = lax.dynamic_index_in_dim(sinks.reshape(shares, groups.size, -1), groups.member, 1).reshape(-1)
    key = groups.all_keys(key)
    value = groups.all_keys(value)

    def attend_from(query: jax.Array, offset: jax.Array | None) -> jax.Array:
        return attend_whole(query, key, value, segments, offset=offset, sinks=sinks)

    length = query.shape[1]
    if groups.count == 1:
        mixed = attend_from(query, None)
    elif length < 2 or (window is not None and window <= length):  # then all groups have equal work anyway
        mixed = attend_from(query, groups.own * length)
    else:
        mixed = _balanced(attend_from, query, groups)
    return groups.to_runs(mixed, shares)


@dataclasses.dataclass(frozen=True)
class _Groups:
    """The devices along `axes`, as `count` groups of `size` neighbours."""

    axes: Axes
    size: int
    count: int

    @staticmethod
    def of(axes: Axes, heads: int) -> "_Groups":
        """Returns the largest groups whose size divides both the devices and the heads."""
        devices = lax.axis_size(axes)
        common = math.gcd(devices, heads)
        size = max(size for size in range(1, _MAX_GROUP_SIZE + 1) if common % size == 0)
        return _Groups(axes, size, devices // size)

    @property
    def own(self) -> jax.Array:
        """The number of this device's group."""
        return lax.axis_index(self.axes) // self.size

    @property
    def member(self) -> jax.Array:
        """This device's place in its group."""
        return lax.axis_index(self.axes) % self.size

    def to_heads(self, array: jax.Array, shares: int) -> jax.Array:
        """Returns the group's tokens of this device's heads, from its own tokens of all heads.

        The heads are handed out in `shares` rounds, so a split of them by tensor parallelism stays as it is.
        """
        batch, time, _, features = array.shape
        by_member = array.reshape(batch, time, shares, self.size, -1, features)
        return self._all_to_all(by_member, 3, 1).reshape(batch, time * self.size, -1, features)

    def to_runs(self, array: jax.Array, shares: int) -> jax.Array:
        """Undoes `to_heads`."""
        batch, time, _, features = array.shape
        own = array.reshape(batch, time, shares, 1, -1, features)
        return self._all_to_all(own, 1, 3).reshape(batch, time // self.size, -1, features)

    def all_keys(self, array: jax.Array) -> jax.Array:
        """Returns all groups' tokens of this device's heads."""
        if self.count == 1:
            return array
        peers = [list(range(member, self.size * self.count, self.size)) for member in range(self.size)]
        return lax.all_gather(array, self.axes, axis=1, tiled=True, axis_index_groups=peers)

    def mirrored(self, array: jax.Array) -> jax.Array:
        """Swaps `array` with the same member of the group at the other end of the row."""
        pairs = []
        for device in range(self.size * self.count):
            group, member = divmod(device, self.size)
            pairs.append((device, (self.count - 1 - group) * self.size + member))
        return lax.ppermute(array, self.axes, pairs)

    def _all_to_all(self, array: jax.Array, split: int, joined: int) -> jax.Array:
        if self.size == 1:
            return array
        starts = range(0, self.size * self.count, self.size)
        members = [list(range(start, start + self.size)) for start in starts] if self.count > 1 else None
        return lax.all_to_all(array, self.axes, split, joined, tiled=True, axis_index_groups=members)


def _balanced(
    attend_from: Callable[[jax.Array, jax.Array], jax.Array], query: jax.Array, groups: _Groups
) -> jax.Array:
    """Attends for the first half of this group's queries, and the second half of those of its mirror image."""
    length = query.shape[1]
    half = length // 2
    first = attend_from(query[:, :half], groups.own * length)
    mirror = groups.count - 1 - groups.own
    second = attend_from(groups.mirrored(query[:, half:]), mirror * length + half)
    return jnp.concatenate([first, groups.mirrored(second)], axis=1)
