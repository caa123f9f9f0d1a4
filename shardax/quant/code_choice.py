"""Choosing codes and scales for float32 groups `[groups, group_size, out]`, in NumPy.

The affine and MXFP4 rules give MLX's bits, so the order of their float32 operations matters.
"""

from collections.abc import Callable

import numpy as np

from shardax.quant.formats import MXFP4, Affine, Format, Integer

Rounded = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Codes as uint8, with scales and offsets `[groups, 1, out]` in their stored dtypes."""


def rounded(
    groups: np.ndarray, low: np.ndarray, high: np.ndarray, format: Format, dtype: np.dtype
) -> Rounded:
    """Quantizes `groups`, which it overwrites. `low` and `high` are their extremes, `dtype` the source's."""
    rule = next(rule for kind, rule in _RULES.items() if isinstance(format, kind))
    return rule(groups, low, high, format, dtype)


def _affine(
    groups: np.ndarray, low: np.ndarray, high: np.ndarray, format: Affine, dtype: np.dtype
) -> Rounded:
    top = (1 << format.bits) - 1
    step = np.maximum((high - low) / np.float32(top), np.float32(1e-7))
    # The extreme of larger magnitude is code 0, and the step is bent so that zero is a code too.
    from_low = np.abs(low) > np.abs(high)
    edge, step = np.where(from_low, low, high), np.where(from_low, step, -step)
    steps_to_zero = np.rint(edge / step)
    scales = np.divide(edge, steps_to_zero, out=step, where=steps_to_zero != 0)
    offsets = np.where(steps_to_zero != 0, edge, np.float32(0))
    groups -= offsets
    groups /= scales
    return _codes(groups, top), scales.astype(dtype), offsets.astype(dtype)


def _integer(
    groups: np.ndarray, low: np.ndarray, high: np.ndarray, format: Integer, dtype: np.dtype
) -> Rounded:
    top, middle = (1 << format.bits) - 1, 1 << (format.bits - 1)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    exact = np.maximum(-low, high) / (middle - 1) if format.symmetric else (high - low) / top
    scales = exact.astype(dtype)
    scales[scales == 0] = 1  # other readers divide by the scale
    step = scales.astype(np.float32)
    zeros = None if format.symmetric else _codes(-low / step, top)
    groups /= step
    np.rint(groups, out=groups)
    groups += middle if zeros is None else zeros
    return _codes(groups, top), scales, zeros


def _mxfp4(groups: np.ndarray, low: np.ndarray, high: np.ndarray, format: MXFP4, dtype: np.dtype) -> Rounded:
    largest = np.maximum(-low, high)
    fraction, exponent = np.frexp((largest / np.float32(6)).astype(dtype).astype(np.float32))
    exponent = np.where(fraction == 0, -127, np.maximum(exponent - (fraction == 0.5), -127))
    negative = groups < 0
    np.abs(groups, out=groups)
    groups *= np.ldexp(np.sign(fraction), -exponent)
    codes = negative.view(np.uint8) << 3
    # A value on the midpoint of two levels takes the even code.
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += (groups >= midpoint if code % 2 else groups > midpoint).view(np.uint8)
    return codes, (exponent + 127).astype(np.uint8), None


def _codes(scaled: np.ndarray, top: int) -> np.ndarray:
    np.rint(scaled, out=scaled)
    return np.clip(scaled, 0, top, out=scaled).astype(np.uint8)


_RULES: dict[type[Format], Callable[..., Rounded]] = {Affine: _affine, Integer: _integer, MXFP4: _mxfp4}
QUANTIZABLE = tuple(_RULES)
