"""Choosing a group's scale and offset from its extremes, for any format that lists its levels.

The functions take NumPy or JAX arrays. Rounding to nearest calls them once for each group, and calibration
calls them with narrower extremes too, to find what serves best.
"""

import numpy as np

from shardax.quant.codebooks import AnyArray, codebook_of
from shardax.quant.formats import Affine, Format


def scale_dtype(format: Format, weight_dtype: np.dtype) -> np.dtype:
    """Returns the dtype of the float scales and offsets that a weight gets."""
    if format.scale_dtype is not None:
        return np.dtype(format.scale_dtype)
    return weight_dtype if weight_dtype.itemsize > 1 else np.dtype(np.float32)


def divisor_for(values: AnyArray, format: Format) -> AnyArray:
    """Returns the factor `[..., 1, out]` that takes each column of `values` to the top of the format's range."""
    assert format.scale_levels is not None
    top = codebook_of(format.levels).rising[-1] * codebook_of(format.scale_levels).rising[-1]
    largest = abs(values).max(axis=-2, keepdims=True)
    return top / largest.clip(1e-30)


def covering_scales(low: AnyArray, high: AnyArray, format: Format) -> tuple[AnyArray, AnyArray]:
    """Returns the least positive scale and the least negative one whose levels reach `low` and `high`.

    They differ where the levels reach further on one side of zero, as 4-bit integers do.
    """
    xp = low.__array_namespace__()
    levels = codebook_of(format.levels).rising
    reach_down = -levels[0] if levels[0] < 0 else np.inf
    reach_up = levels[-1] if levels[-1] > 0 else np.inf
    positive = xp.maximum(-low / reach_down, high / reach_up)
    negative = -xp.maximum(high / reach_down, -low / reach_up)
    return positive, negative


def stored_scales(exact: AnyArray, format: Format, dtype: np.dtype) -> AnyArray:
    """Returns float32 scales in the form that the format stores. Those that are bytes are rounded up."""
    xp = exact.__array_namespace__()
    if format.scale_levels is None:
        return exact.astype(dtype)
    levels = [level for level in codebook_of(format.scale_levels).rising if level > 0]
    codes = [list(format.scale_levels).index(level) for level in levels]
    # MLX rounds to the weight's dtype first.
    rounded = exact.astype(dtype).astype(np.float32)
    rank = xp.searchsorted(xp.asarray(levels[:-1], dtype=np.float32), rounded)
    return xp.asarray(codes, dtype=np.uint8)[rank]


def scales_and_offsets(
    low: AnyArray, high: AnyArray, format: Format, dtype: np.dtype
) -> tuple[AnyArray, AnyArray]:
    """Returns the stored scales and offsets whose levels run from `low` to `high`."""
    xp = low.__array_namespace__()
    levels = codebook_of(format.levels).rising
    if format.offsets_are_zeros:  # zero is a level, so it must lie within the range
        low = xp.minimum(low, 0)
        high = xp.maximum(high, 0)
    scales = stored_scales((high - low) / (levels[-1] - levels[0]), format, dtype)
    step = steps_of(scales, format)
    if not format.offsets_are_zeros:
        return scales, (low - levels[0] * step).astype(dtype)
    zeros = levels[0] - low / xp.where(step == 0, 1, step)
    return scales, zeros.round().clip(0, (1 << format.bits) - 1).astype(np.uint8)


def steps_of(scales: AnyArray, format: Format) -> AnyArray:
    """Returns the stored `scales` as float32 factors."""
    if format.scale_levels is None:
        return scales.astype(np.float32)
    return scales.__array_namespace__().asarray(format.scale_levels, dtype=np.float32)[scales]


def without_zero_scales(scales: AnyArray, format: Format) -> AnyArray:
    """Returns `scales` with 1 for 0 where a group of zeros can do without, as other readers divide by them."""
    has_float_offsets = format.has_offsets and not format.offsets_are_zeros
    if format.scales_are_bytes or has_float_offsets or 0 not in format.levels:
        return scales
    xp = scales.__array_namespace__()
    return xp.where(scales == 0, xp.ones_like(scales), scales)


def rounded_to_nearest(
    groups: np.ndarray, low: np.ndarray, high: np.ndarray, format: Format, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Returns the uint8 codes, the scales and the offsets of `groups` `[groups, size, out]`, which it overwrites.

    `low` and `high` are the groups' extremes, and `dtype` is that of float scales.
    """
    codebook = codebook_of(format.levels)
    if isinstance(format, Affine):
        step, edge = _as_mlx(low, high, format.bits)
        groups -= edge
        groups /= step
        return codebook.encode(groups), step.astype(dtype), edge.astype(dtype)

    if format.has_offsets:
        scales, offsets = scales_and_offsets(low, high, format, dtype)
        is_empty = steps_of(scales, format) == 0
    else:
        positive, negative = covering_scales(low, high, format)
        takes_negative = (-negative < positive) & (not format.scales_are_bytes)
        exact = np.where(takes_negative, negative, positive)
        scales = stored_scales(exact, format, dtype)
        offsets = None
        is_empty = exact.astype(dtype) == 0
    if offsets is not None and not format.offsets_are_zeros:
        groups -= offsets.astype(np.float32)
    groups += 0  # which takes the sign off a negative zero
    groups /= np.where(is_empty, np.inf, steps_of(scales, format))
    if offsets is not None and format.offsets_are_zeros:
        groups += offsets
    return codebook.encode(groups), without_zero_scales(scales, format), offsets


def _as_mlx(low: np.ndarray, high: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns MLX's scales and offsets bit for bit, so the order of these float32 operations matters."""
    step = np.maximum((high - low) / np.float32((1 << bits) - 1), np.float32(1e-7))
    # The extreme of larger magnitude is code 0, and the step is bent so that zero is a code too.
    from_low = np.abs(low) > np.abs(high)
    edge = np.where(from_low, low, high)
    step = np.where(from_low, step, -step)
    steps_to_zero = np.rint(edge / step)
    scales = np.divide(edge, steps_to_zero, out=step, where=steps_to_zero != 0)
    return scales, np.where(steps_to_zero != 0, edge, np.float32(0))
