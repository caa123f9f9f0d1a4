"""Reading each device's boxes of stored arrays straight into its buffer."""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from shardax.errors import DtypeMismatchError, ShapeMismatchError
from shardax.geometry.box import Box
from shardax.io.formats.orbax.contents import damage_reported
from shardax.layouts import buffers
from shardax.layouts.placement import Placement

# Fetched and decoded chunks are a second copy of what is being read, so only so much is begun at a time.
_BYTES_IN_FLIGHT = 128 << 20


@dataclass(frozen=True)
class Request:
    """A stored array, and the placement and dtype of its result. `subject` names it in errors."""

    store: ts.TensorStore
    placement: Placement
    dtype: Any
    subject: str


def read_buffers(requests: Sequence[Request]) -> list[jax.Array]:
    """The global buffer of each request. This process reads only the chunks that its devices need."""
    results: list[jax.Array] = []
    pending: collections.deque[_Reading] = collections.deque()
    with jax.set_mesh(None):
        for request in requests:
            pending.append(_Reading(request))
            while len(pending) > 1 and sum(reading.nbytes for reading in pending) > _BYTES_IN_FLIGHT:
                results.append(pending.popleft().result())
        return results + [reading.result() for reading in pending]


def _begin_reads(store: ts.TensorStore, boxes: Iterable[tuple[Box, np.ndarray]]) -> list[Any]:
    """Begins to fill each array with its box, cast to its dtype, and gives the futures."""
    # In one batch, a chunk that several boxes touch is fetched and decoded once.
    with ts.Batch() as batch:
        return [
            ts.array(out, copy=False, write=True).write(ts.cast(store[box.slices], out.dtype), batch=batch)
            for box, out in boxes
        ]


def read_on_host(store: ts.TensorStore, like: Any, subject: str) -> Any:
    """A whole stored array, as a Python number, a NumPy scalar or a NumPy array, whichever `like` is."""
    with damage_reported(subject):
        values = np.asarray(store.read().result(), getattr(like, "dtype", None))
    if not hasattr(like, "dtype"):
        return values.item()
    return values[()] if isinstance(like, np.generic) else values


def check_number(store: ts.TensorStore, dtype: Any, subject: str) -> None:
    """Raises unless a stored scalar keeps its value as `dtype`, up to the rounding of floats."""
    with damage_reported(subject):
        value = store.read().result()
    floats = jax.numpy.issubdtype(dtype, np.inexact) and jax.numpy.issubdtype(value.dtype, np.inexact)
    with np.errstate(all="ignore"):
        if not floats and value.astype(dtype) != value:
            raise DtypeMismatchError(
                f"{subject} is {value}, which {np.dtype(dtype)} cannot hold. Give the target a wider dtype."
            )


class _Reading:
    def __init__(self, request: Request) -> None:
        self._request, placement, dtype = request, request.placement, request.dtype
        self._key_dtype = dtype if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) else None
        if self._key_dtype is not None:
            data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(placement.shape, dtype))
            placement, dtype = Placement(data.shape, placement.sharding), data.dtype
        if request.store.shape != placement.shape:
            raise ShapeMismatchError(
                f"{request.subject} has shape {request.store.shape}, but {placement.shape} is needed."
            )
        self._placement, self._dtype = placement, dtype
        self._shards = [
            (ranks, buffers.local_buffer(placement, ranks[0], dtype))
            for ranks in buffers.local_shards(placement)
        ]
        self.nbytes = len(self._shards) * math.prod(placement.local_shape) * np.dtype(dtype).itemsize
        boxes = [
            (piece.box, piece.view(buffer))
            for ranks, buffer in self._shards
            for piece in placement.pieces(ranks[0])
        ]
        with damage_reported(request.subject):
            self._futures = _begin_reads(request.store, boxes)

    def result(self) -> jax.Array:
        with damage_reported(self._request.subject):
            for future in self._futures:
                future.result()
        arrays: dict[int, jax.Array] = {}
        for ranks, buffer in self._shards:
            arrays |= buffers.put_replicas(buffer, self._placement, ranks)
        array = buffers.global_buffer(arrays, self._placement, self._dtype)
        return array if self._key_dtype is None else jax.random.wrap_key_data(array, dtype=self._key_dtype)
