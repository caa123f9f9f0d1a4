"""Casts of arrays that lie on devices. Like those on the host, they never overflow silently."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from shardax.dtypes import checked_cast
from shardax.errors import RangeError
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.host_memory import on_device


def narrowed(array: LeafValue, name: str = "") -> LeafValue:
    """Casts a NumPy array to the dtype that JAX would give it, and raises where JAX would wrap a value around."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    dtype = jax.dtypes.canonicalize_dtype(int if array.dtype == object else array.dtype)
    return checked_cast(array, dtype, name)


def cast(array: LeafValue, dtype: DTypeLike, name: str) -> LeafValue:
    """Returns `array`, real or abstract, in the float `dtype` and split as it is."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=dtype)
    if array.dtype == dtype:
        return array
    array = on_device(jnp.asarray(narrowed(array, name)))
    return refuse_overflow(array.astype(dtype), name, array)


def refuse_overflow(result: jax.Array, name: str, source: jax.Array | None = None) -> jax.Array:
    """Returns `result`, or raises if rounding it from `source` overflowed. Without one, every value must be finite.

    A traced array cannot be checked.
    """
    if isinstance(result, jax.core.Tracer) or jnp.finfo(result.dtype).bits >= 32:
        return result
    if _lost(result, source):
        raise RangeError(f"{name} has values that do not fit in {result.dtype}. Use a wider dtype.")
    return result


@jax.jit
def _lost(result: jax.Array, source: jax.Array | None) -> jax.Array:
    lost = ~jnp.isfinite(result)
    return (lost if source is None else lost & jnp.isfinite(source)).any()
