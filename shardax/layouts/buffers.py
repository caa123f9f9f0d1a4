"""Host buffers on their way to and from devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from jax.typing import ArrayLike, DTypeLike

from shardax.geometry.box import Box, Shape
from shardax.layouts.flat_array import LeafValue, buffer_of, placement_of
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.placement import Piece, Placement

# A CPU device adopts a buffer with this alignment and copies nothing, so none may be reused.
_ALIGNMENT = 64


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Returns a fresh, uninitialised array that a CPU device can adopt."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + nbytes].view(dtype).reshape(shape)


def local_buffers(placement: Placement, ranks: Sequence[int], dtype: DTypeLike) -> list[np.ndarray]:
    """Returns a fresh buffer for each of `ranks`, with its padding zeroed and its pieces still to be filled.

    They share one allocation, which gets huge pages where several small ones would not.
    """
    nbytes = math.prod(placement.local_shape) * np.dtype(dtype).itemsize
    rows = aligned_empty((len(ranks), nbytes + -nbytes % _ALIGNMENT), np.uint8)
    buffers = [row[:nbytes].view(dtype).reshape(placement.local_shape) for row in rows]
    if placement.is_padded:
        for rank, buffer in zip(ranks, buffers, strict=True):
            length = placement.interval_lengths[placement.shard_id(rank)[-1]]
            buffer[..., length:].view(np.uint8).fill(0)
    return buffers


def local_buffer(placement: Placement, rank: int, dtype: DTypeLike) -> np.ndarray:
    """Returns a fresh buffer for one rank, as `local_buffers` does."""
    return local_buffers(placement, [rank], dtype)[0]


def local_shards(placement: Placement) -> list[list[int]]:
    """Returns this process's ranks, grouped by the shard that they hold."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in placement.local_ranks():
        groups.setdefault(placement.shard_id(rank), []).append(rank)
    return list(groups.values())


def put_on_rank(values: np.ndarray | jax.Array, placement: Placement, rank: int) -> jax.Array:
    """Returns `values` on the device of `rank`, in the placement's kind of memory."""
    if placement.sharding is None:
        return jax.device_put(values)
    memory = placement.sharding.memory_kind
    return jax.device_put(values, make_single_device_sharding(placement.devices[rank], memory_kind=memory))


def put_replicas(buffer: np.ndarray, placement: Placement, ranks: list[int]) -> dict[int, jax.Array]:
    """Returns a filled buffer on each of `ranks`. The caller must not touch it again."""
    arrays: dict[int, jax.Array] = {}
    for rank in ranks:
        own = buffer
        if arrays and placement.devices[rank].platform == "cpu":
            own = aligned_empty(buffer.shape, buffer.dtype)
            own[...] = buffer
        arrays[rank] = put_on_rank(own, placement, rank)
    return arrays


def global_buffer(arrays: Mapping[int, jax.Array], placement: Placement, dtype: DTypeLike) -> jax.Array:
    """Returns the placement's buffer, from the array of each of this process's ranks."""
    sharding = placement.buffer_sharding
    if sharding is None:
        return arrays[0]
    shards = list(arrays.values())
    return jax.make_array_from_single_device_arrays(placement.buffer_shape, sharding, shards, dtype=dtype)


def put_shards(
    shards: Sequence[tuple[list[int], np.ndarray]], placement: Placement, dtype: DTypeLike
) -> jax.Array:
    """Returns the placement's buffer, from this process's filled buffers and the ranks of each."""
    sharding = placement.buffer_sharding
    if sharding is None or not shards or any(len(ranks) > 1 for ranks, _ in shards):
        arrays: dict[int, jax.Array] = {}
        for ranks, buffer in shards:
            arrays |= put_replicas(buffer, placement, ranks)
        return global_buffer(arrays, placement, dtype)
    # One call for all devices costs a fifth of a call for each.
    indices = sharding.devices_indices_map(placement.buffer_shape)
    by_index = {repr(indices[placement.devices[rank]]): buffer for (rank,), buffer in shards}
    if len(by_index) == 1:
        return jax.make_array_from_callback(placement.buffer_shape, sharding, lambda _: shards[0][1])
    return jax.make_array_from_callback(placement.buffer_shape, sharding, lambda index: by_index[repr(index)])


def shards_by_rank(buffer: jax.Array, placement: Placement) -> dict[int, jax.Array]:
    """Returns this process's single-device arrays of `buffer`."""
    if placement.mesh is None:
        return {0: buffer}
    by_device = {shard.device: shard.data for shard in buffer.addressable_shards}
    return {rank: by_device[placement.devices[rank]] for rank in placement.local_ranks()}


def host_pieces(
    array: LeafValue, box: Box | None = None, *, owned: bool = False
) -> Iterator[tuple[Piece, np.ndarray]]:
    """Yields this process's pieces of a plain or flat array that touch `box`, each once, with its shard on the host.

    With `owned`, a piece that a mesh replicates goes to just one of the processes that hold it.
    """
    placement = placement_of(array)
    buffer = buffer_of(array)
    shards: Mapping[int, jax.Array | np.ndarray]
    if isinstance(buffer, jax.Array) and lies_in(buffer, placement):
        shards = shards_by_rank(buffer, placement)
    else:
        shards = host_shards(np.asarray(buffer), placement)
    for replicas in placement.replicas.values():
        rank = replicas[0] if owned else next((rank for rank in replicas if rank in shards), None)
        if rank is None or rank not in shards:
            continue
        pieces = [piece for piece in placement.pieces(rank) if box is None or piece.box.intersect(box)]
        if pieces:
            values = np.asarray(unshared(shards[rank]), order="C")
            yield from ((piece, values) for piece in pieces)


def unshared(shard: Any) -> Any:
    """Returns another array over the same device memory, as JAX keeps a host copy while its array lives."""
    if not isinstance(shard, jax.Array):
        return shard
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def host_copy(shard: ArrayLike) -> np.ndarray:
    """Returns the values of `shard` in memory that its device does not own, so that it can still be donated.

    NumPy would only view an array in pinned host memory, and a GPU refuses to donate what is being viewed.
    """
    values = np.asarray(shard)
    return values.copy() if is_on_host(shard) else values


def is_host_memory(buffer: jax.Array) -> bool:
    """Returns whether NumPy can view the array's shards without a transfer."""
    devices: Any = buffer.sharding.device_set
    return is_on_host(buffer) or all(device.platform == "cpu" for device in devices)


def lies_in(buffer: jax.Array, placement: Placement) -> bool:
    """Returns whether a buffer is sharded as its placement says; a user's `jit` may have replicated a flat one."""
    sharding = placement.buffer_sharding
    return sharding is not None and buffer.sharding.is_equivalent_to(sharding, buffer.ndim)


def host_shards(values: np.ndarray, placement: Placement) -> dict[int, np.ndarray]:
    """Returns each rank's part of a buffer that is whole on the host, as after `jax.device_get`."""
    if placement.flat is None:
        return {0: values}
    tiles = Placement(placement.buffer_shape, placement.buffer_sharding)
    return {rank: values[piece.box.slices] for rank in range(tiles.ranks) for piece in tiles.pieces(rank)}
