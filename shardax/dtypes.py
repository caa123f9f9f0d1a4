"""Dtypes as users give them, and the one cast, which never overflows silently."""

import contextlib
import functools

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardax.errors import ConfigError, RangeError


def is_float(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is a real floating-point type, NumPy's own or not."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Returns the dtype that a user's argument names, and raises if it names none."""
    if dtype is not None:  # which NumPy takes for float64
        with contextlib.suppress(TypeError):
            return np.dtype(dtype)
    raise ConfigError(f"{dtype!r} is no dtype. Give one such as jnp.bfloat16 or 'float32'.")


def float_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """Checks a `dtype=` argument, which applies to floating-point values only."""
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
        outer = ml_dtypes.finfo(wide)
        inner = ml_dtypes.finfo(narrow)
        return outer.nmant >= inner.nmant and outer.maxexp >= inner.maxexp and outer.minexp <= inner.minexp
    if is_float(wide) and narrow.kind in "iu":
        return ml_dtypes.finfo(wide).nmant >= 8 * narrow.itemsize - 1
    return bool(np.can_cast(narrow, wide))


def checked_cast(values: ArrayLike, target: DTypeLike, name: str = "") -> np.ndarray:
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
        elif np.isfinite(np.array(np.inf, np.float32).astype(target)):
            # Four- and six-bit floats have neither infinity nor NaN, so an overflow leaves no trace in them.
            result = values.astype(target)
            lost = ~(np.abs(widened(values)) <= float(ml_dtypes.finfo(target).max))
        else:
            result = values.astype(target)
            if np.isfinite(result).all():
                return result
            lost = (np.isfinite(values) & np.isinf(result)) | (np.isnan(result) & ~np.isnan(values))
    if np.any(lost):
        subject = f"{name}: " if name else ""
        raise RangeError(
            f"{subject}the {values.dtype} value {values[lost][0]} does not fit in {target}. "
            "Use a wider dtype."
        )
    return result
