"""Elementwise changes of values, each with its inverse. They run on the host, on each piece as it is read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardax.dtypes import checked_cast, holds, widened
from shardax.errors import RuleError

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, slots=True)
class Step:
    """Maps values to `dtype`. It is `lossy` if `backward(forward(x))` may differ from `x`."""

    name: str
    dtype: np.dtype
    forward: Function
    backward: Function
    lossy: bool


def cast(source: np.dtype, target: np.dtype) -> Step:
    """Returns the step that rounds to `target`, and refuses a value that is out of its range."""
    if (source.kind == "c") != (target.kind == "c"):
        raise RuleError(f"{source} cannot be cast to {target}: only one of them is complex.")
    forward = functools.partial(checked_cast, target=target)
    backward = functools.partial(checked_cast, target=source)
    return Step(f"astype({target})", target, forward, backward, lossy=not holds(target, source))


def negate_log(dtype: np.dtype) -> Step:
    """Returns the step `log(-x)`, which is how state-space models keep their decay rates."""

    def forward(values: np.ndarray) -> np.ndarray:
        wide = widened(values)
        if not (wide < 0).all():
            raise RuleError(
                f"negate_log needs negative values, but found {wide.max()}. Is it a logarithm already?"
            )
        return np.log(-wide).astype(dtype)

    def backward(values: np.ndarray) -> np.ndarray:
        return checked_cast(-np.exp(widened(values)), dtype)

    return Step("negate_log()", dtype, forward, backward, lossy=True)


def add(dtype: np.dtype, amount: float) -> Step:
    """Returns the step `x + amount`, rounded to the same dtype."""

    def adding(amount: float) -> Function:
        return lambda values: checked_cast(widened(values) + amount, dtype)

    return Step(f"add({amount})", dtype, adding(amount), adding(-amount), lossy=True)


def bitcast(source: np.dtype, target: np.dtype) -> Step:
    """Returns the step that reads the same bits as another dtype of the same width."""
    return Step(f"bitcast({target})", target, lambda x: x.view(target), lambda x: x.view(source), lossy=False)


def byteswap(dtype: np.dtype) -> Step:
    """Returns the step that turns big-endian values into native ones."""
    return Step("byteswap()", dtype, lambda x: x.byteswap(), lambda x: x.byteswap(), lossy=False)
