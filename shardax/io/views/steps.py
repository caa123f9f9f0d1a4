"""Changes to single values, each with its inverse. They run on a device's piece after the copy."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from shardax.errors import ConfigError, RuleError

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, slots=True)
class Step:
    """Maps values to `dtype`. It is `lossy` if `backward(forward(x))` may differ from `x`."""

    name: str
    dtype: np.dtype
    forward: Function
    backward: Function
    lossy: bool


def is_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is a real floating-point type, NumPy's own or not."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def as_dtype(dtype: Any) -> np.dtype:
    """A dtype as the user gave it."""
    if dtype is not None:  # which NumPy takes for float64
        with contextlib.suppress(TypeError):
            return np.dtype(dtype)
    raise ConfigError(f"{dtype!r} is no dtype. Give one such as jnp.bfloat16 or 'float32'.")


def float_dtype(dtype: Any) -> np.dtype | None:
    """A `dtype=` argument, which applies to floating-point values only."""
    if dtype is not None and not is_float(as_dtype(dtype)):
        raise ConfigError(f"`dtype` applies to floating-point values, so it cannot be {np.dtype(dtype)}.")
    return None if dtype is None else np.dtype(dtype)


def cast(source: np.dtype, target: np.dtype) -> Step:
    """Rounds to `target`, and refuses a value that is out of its range."""
    if (source.kind == "c") != (target.kind == "c"):
        raise RuleError(f"{source} cannot be cast to {target}: only one of them is complex.")
    forward, backward = _converter(source, target), _converter(target, source)
    return Step(f"astype({target})", target, forward, backward, not _holds(target, source))


def negate_log(dtype: np.dtype) -> Step:
    """`log(-x)`, as state-space models keep their decay rates."""

    def forward(values: np.ndarray) -> np.ndarray:
        wide = _widened(values)
        if not (wide < 0).all():
            raise RuleError(
                f"negate_log needs negative values, but found {wide.max()}. Is it a logarithm already?"
            )
        return np.log(-wide).astype(dtype)

    return Step(
        "negate_log()", dtype, forward, lambda values: (-np.exp(_widened(values))).astype(dtype), True
    )


def add(dtype: np.dtype, amount: float) -> Step:
    """`x + amount`, rounded to the same dtype."""

    def adding(amount: float) -> Function:
        return lambda values: (_widened(values) + amount).astype(dtype)

    return Step(f"add({amount})", dtype, adding(amount), adding(-amount), True)


def bitcast(source: np.dtype, target: np.dtype) -> Step:
    """The same bits as another dtype of the same width."""
    return Step(f"bitcast({target})", target, lambda x: x.view(target), lambda x: x.view(source), False)


def _widened(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.float64 else values.astype(np.float32)


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    if is_float(wide) and is_float(narrow):
        a, b = ml_dtypes.finfo(wide), ml_dtypes.finfo(narrow)
        return a.nmant >= b.nmant and a.maxexp >= b.maxexp and a.minexp <= b.minexp
    if is_float(wide) and narrow.kind in "iu":
        return ml_dtypes.finfo(wide).nmant >= 8 * narrow.itemsize - 1
    return bool(np.can_cast(narrow, wide))


def _converter(source: np.dtype, target: np.dtype) -> Function:
    if _holds(target, source):
        return lambda values: values.astype(target)

    # Four- and six-bit floats have neither infinity nor NaN, so an overflow leaves no trace in them.
    saturates = is_float(target) and np.isfinite(np.float32("inf").astype(target))

    def convert(values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = values.astype(target)
            if saturates:
                lost = ~(np.abs(_widened(values)) <= float(ml_dtypes.finfo(target).max))
            elif not is_float(target):
                lost = result != values
            elif np.isfinite(result).all():
                return result
            else:
                lost = (np.isfinite(values) & np.isinf(result)) | (np.isnan(result) & ~np.isnan(values))
        if lost.any():
            raise RuleError(
                f"the {source} value {values[lost][0]} does not fit in {target}. Use a wider dtype."
            )
        return result

    return convert
