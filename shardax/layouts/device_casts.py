"""Casts of arrays that lie on devices. Like those on the host, they never overflow silently."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardax.dtypes import checked_cast
from shardax.errors import RangeError
from shardax.layouts.host_memory import on_device


def narrowed(array: Any, name: str = "") -> Any:
    """Returns `array`, and a NumPy one in the dtype that JAX gives it. JAX itself would wrap what does not fit."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    dtype = jax.dtypes.canonicalize_dtype(int if array.dtype == object else array.dtype)
    return checked_cast(array, dtype, name)


def cast(array: Any, dtype: Any, name: str) -> Any:
    """Returns `array`, real or abstract, in the float `dtype` and split as it is."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=dtype)
    if array.dtype == dtype:
        return array
    array = on_device(jnp.asarray(narrowed(array, name)))
    return refuse_overflow(array.astype(dtype), name, array)


def refuse_overflow(result: jax.Array, name: str, source: jax.Array | None = None) -> jax.Array:
    """Returns `result`, which was rounded from `source` or else from finite values.

    What is traced cannot be checked.
    """
    if isinstance(result, jax.core.Tracer) or jnp.finfo(result.dtype).bits >= 32 or not _lost(result, source):
        return result
    raise RangeError(f"{name} has values that do not fit in {result.dtype}. Use a wider dtype.")


@jax.jit
def _lost(result: jax.Array, source: jax.Array | None) -> jax.Array:
    lost = ~jnp.isfinite(result)
    return (lost if source is None else lost & jnp.isfinite(source)).any()
