"""Reading stored arrays into the buffers of their layouts, through the loader."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shardax.dtypes import checked_cast
from shardax.errors import ShapeMismatchError
from shardax.io.formats.orbax.stored_arrays import Array
from shardax.io.transfer import loader
from shardax.io.transfer.progress import Progress
from shardax.io.transfer.read_path import read_box
from shardax.layouts.flat_array import LeafValue, buffer_of, is_key_dtype
from shardax.layouts.placement import Placement
from shardax.layouts.targets import WHOLE, Target


class Request(NamedTuple):
    """A stored array, and the placement and dtype of its result. A Python number has no dtype.

    Attributes:
        on_host: For a result that stays on the host, its type: a NumPy array or scalar, or a Python number.
    """

    array: Array
    placement: Placement
    dtype: Any
    on_host: type | None


def read_buffers(
    requests: Sequence[Request], progress: Progress = None, budget: int | None = None
) -> list[LeafValue]:
    """Returns the global buffer, or the host value, of each request."""
    loads = [_load_request(request) for request in requests if request.on_host is None]
    buffers = map(buffer_of, loader.load(loads, progress=progress, budget=budget))
    values = []
    for request in requests:
        if request.on_host is None:
            values.append(_typed(next(buffers), request.dtype))
        else:
            values.append(_host_value(request))
    return values


def _load_request(request: Request) -> loader.LoadRequest:
    array, placement, dtype, _ = request
    if is_key_dtype(dtype):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(placement.shape, dtype))
        placement = Placement(data.shape, placement.sharding)
        dtype = data.dtype
    if array.shape != placement.shape:
        raise ShapeMismatchError(f"{array.subject} has shape {array.shape}, but {placement.shape} is needed.")
    target = Target(None, placement, {WHOLE: placement}, {WHOLE: np.dtype(dtype)})
    return loader.LoadRequest(array.key, array.astype(dtype), target)


def _typed(buffer: jax.Array, dtype: Any) -> jax.Array:
    with jax.set_mesh(None):
        return jax.random.wrap_key_data(buffer, dtype=dtype) if is_key_dtype(dtype) else buffer


def _host_value(request: Request) -> LeafValue:
    values = read_box(request.array)
    if request.dtype is None:
        return values.item()
    values = checked_cast(values, request.dtype, request.array.subject)
    return values[()] if issubclass(request.on_host or object, np.generic) else values
