"""Sending a weight to an accelerator in its stored order, and transposing it there, where that is far quicker."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from shardax.geometry.box import Shape
from shardax.io.transfer.copies import storage_order
from shardax.io.views.view import View
from shardax.layouts import buffers
from shardax.layouts.placement import Placement

SMALLEST_BYTES = 1 << 20
"""A smaller shard is transposed on the host sooner than the program for it is compiled."""


def is_accelerator(placement: Placement) -> bool:
    """Returns whether the placement is in the memory of a GPU or a TPU."""
    in_host_memory = "host" in (getattr(placement.sharding, "memory_kind", None) or "")
    device = placement.devices[0] or jax.local_devices()[0]
    return device.platform != "cpu" and not in_host_memory


def order_of(view: View, placement: Placement) -> Shape | None:
    """Returns the order in which to send the axes of `view`, or None for their own.

    A flat layout's kept axes stay first.
    """
    shard_bytes = math.prod(placement.local_shape) * view.dtype.itemsize
    if not is_accelerator(placement) or shard_bytes < SMALLEST_BYTES:
        return None
    moving = [axis for axis in storage_order(view) if axis >= placement.keep and view.shape[axis] > 1]
    if moving == sorted(moving):
        return None
    staying = [axis for axis in range(view.ndim) if axis not in moving]
    return (*staying, *moving)


def restored(buffer: jax.Array, placement: Placement, order: Shape) -> jax.Array:
    """Returns the placement's buffer, from one in which the axes of each piece lie in `order`."""
    shards = {}
    for rank, shard in buffers.shards_by_rank(buffer, placement).items():
        pieces = tuple((piece.box.sizes, piece.start, piece.stop) for piece in placement.pieces(rank))
        shards[rank] = _transposed(shard, pieces, order)
    return buffers.global_buffer(shards, placement, buffer.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _transposed(shard: jax.Array, pieces: tuple[tuple[Shape, int, int], ...], order: Shape) -> jax.Array:
    """Transposes each piece of a shard in its place. A piece is its shape, and its start and stop in each row."""
    if not pieces:
        return shard
    sizes, start, stop = pieces[0]
    rows = shard.reshape(math.prod(sizes) // (stop - start), -1)
    runs = []
    for sizes, start, stop in pieces:
        sent = jax.lax.slice_in_dim(rows, start, stop, axis=1).reshape([sizes[axis] for axis in order])
        runs.append(sent.transpose(np.argsort(order).tolist()).reshape(len(rows), -1))
    padding = jax.lax.slice_in_dim(rows, stop, None, axis=1)
    return jnp.concatenate([*runs, padding], axis=1).reshape(shard.shape)
