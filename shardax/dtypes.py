"""Dtypes as users give them, and the one cast, which never overflows silently."""

import contextlib
import functools
from typing import Any

import ml_dtypes
import numpy as np

from shardax.errors import ConfigError, RangeError


def is_float(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is a real floating-point type, NumPy's own or not."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def as_dtype(dtype: Any) -> np.dtype:
    """Returns a dtype as the user gave it."""
    if dtype is not None:  # which NumPy takes for float64
        with contextlib.suppress(TypeError):
            return np.dtype(dtype)
    raise ConfigError(f"{dtype!r} is no dtype. Give one such as jnp.bfloat16 or 'float32'.")


def float_dtype(dtype: Any) -> np.dtype | None:
    """Returns a `dtype=` argument, which applies to floating-point values only."""
    if dtype is not None and not is_float(as_dtype(dtype)):
        raise ConfigError(f"`dtype` applies to floating-point values, so it cannot be {np.dtype(dtype)}.")
    return None if dtype is None else np.dtype(dtype)


def widened(values: np.ndarray) -> np.ndarray:
    """Returns the values as float32, unless they are float64."""
    return values if values.dtype == np.float64 else values.astype(np.float32)


@functools.cache
def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Returns whether every value of `narrow` is one of `wide`."""
    if is_float(wide) and is_float(narrow):
        a = ml_dtypes.finfo(wide)
        b = ml_dtypes.finfo(narrow)
        return a.nmant >= b.nmant and a.maxexp >= b.maxexp and a.minexp <= b.minexp
    if is_float(wide) and narrow.kind in "iu":
        return ml_dtypes.finfo(wide).nmant >= 8 * narrow.itemsize - 1
    return bool(np.can_cast(narrow, wide))


def checked_cast(values: Any, target: Any, name: str = "") -> np.ndarray:
    """Rounds floats to `target`, and refuses a value that it cannot hold. Errors call the values `name`."""
    values = np.asarray(values)
    target = np.dtype(target)
    if values.dtype == target or (values.dtype != object and holds(target, values.dtype)):
        return values.astype(target, copy=False)
    with np.errstate(all="ignore"):
        if values.dtype == object:  # Python integers beyond 64 bits
            result = values
            lost = np.ones(values.shape, bool)
        elif not is_float(target) and target.kind != "c":
            result = values.astype(target)
            lost = result != values
        elif np.isfinite(np.float32("inf").astype(target)):
            # Four- and six-bit floats have neither infinity nor NaN, so an overflow leaves no trace in them.
            result = values.astype(target)
            lost = ~(np.abs(widened(values)) <= float(ml_dtypes.finfo(target).max))
        elif np.isfinite(result := values.astype(target)).all():
            return result
        else:
            lost = (np.isfinite(values) & np.isinf(result)) | (np.isnan(result) & ~np.isnan(values))
    if np.any(lost):
        raise RangeError(
            f"{name}{': ' * bool(name)}the {values.dtype} value {values[lost][0]} does not fit in {target}. "
            "Use a wider dtype."
        )
    return result
