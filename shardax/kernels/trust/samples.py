"""Random packed weights and their float64 values, for checking and timing the kernels.

The values are worked out in NumPy from the formats' definitions, and share no code with the kernels.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.quant.formats import WORD_BITS, Format
from shardax.quant.packed import PackedArray
from shardax.quant.streams import unpack


def random_packed(
    shape: Sequence[int],
    format: Format,
    dtype: DTypeLike = ml_dtypes.bfloat16,
    *,
    offset_dtype: DTypeLike | None = None,
    order: bool = False,
    divisor: bool = False,
    seed: int = 0,
) -> PackedArray:
    """Returns a packed weight `[..., in, out]` with NumPy parts, in which every code is equally likely.

    `dtype` is that of the scales. `order` adds a random row order, and `divisor` a global scale.
    """
    random = np.random.default_rng(seed)
    *leading, inputs, outputs = shape
    word_rows = inputs * format.bits // WORD_BITS
    words = random.integers(0, 1 << WORD_BITS, (*leading, word_rows, outputs), np.uint32)
    grouped = (*leading, format.groups(inputs), outputs)
    levels = 1 << format.bits
    scales = random.uniform(0.5, 2, grouped) / levels
    parts: dict[str, Tree] = {"scales": scales.astype(dtype)}
    if format.bits == 8:
        codes = words.view(np.uint8)
        codes[np.isnan(format.levels)[codes]] = 0  # no code may stand for NaN
    if format.scale_levels is not None:
        lowest = np.nanargmin(np.abs(np.array(format.scale_levels) - 0.25 / levels))
        parts["scales"] = random.integers(lowest, lowest + 4, grouped, np.uint8)
    if format.has_offsets and format.offsets_are_zeros:
        parts["offsets"] = random.integers(levels // 4, 3 * levels // 4 + 1, grouped, np.uint8)
    elif format.has_offsets:
        if not format.scales_are_bytes:
            parts["scales"] *= random.choice(np.array([-1, 1], dtype), grouped)
        middle = _factors(parts["scales"], format) * levels
        parts["offsets"] = (middle * random.uniform(-0.6, -0.4, grouped)).astype(offset_dtype or dtype)
    if order:
        parts["order"] = random.random((*leading, inputs)).argsort().astype(np.int32)
    if divisor:
        parts["divisor"] = random.uniform(0.5, 2, (*leading, 1, outputs)).astype(np.float32)
    return PackedArray(words, **parts, format=format, dtype=dtype)


def exact_values(w: PackedArray) -> np.ndarray:
    """Returns the weight in float64."""
    format = w.format
    parts = {name: np.asarray(part) for name, part in w.parts().items()}
    codes = unpack(parts["words"], format.bits, -2)
    group = np.arange(codes.shape[-2]) // (format.group_size or codes.shape[-2])
    dense = np.array(format.levels, np.float64)[codes]
    factors = _factors(parts["scales"], format)[..., group, :]
    if format.has_offsets:
        offsets = parts["offsets"].astype(np.float64)[..., group, :]
        dense = (dense - offsets) * factors if format.offsets_are_zeros else dense * factors + offsets
    else:
        dense = dense * factors
    if "order" in parts:
        np.put_along_axis(dense, parts["order"][..., None], dense.copy(), axis=-2)
    dense /= parts.get("divisor", 1)
    return dense.mT if w.transposed else dense


def exact_product(
    x: npt.ArrayLike, dense: np.ndarray, group_sizes: Sequence[int] | None = None
) -> np.ndarray:
    """Returns `x @ dense` in float64, or with `group_sizes` the grouped product."""
    x = np.asarray(x).astype(np.float64)
    if group_sizes is None:
        return x @ dense
    y = np.zeros((len(x), dense.shape[-1]))
    stops = np.cumsum(group_sizes)
    for expert, (start, stop) in enumerate(zip(stops - group_sizes, stops, strict=True)):
        y[start:stop] = x[start:stop] @ dense[expert]
    return y


def relative_error(found: npt.ArrayLike, exact: np.ndarray) -> float:
    """Returns the largest error over the largest value, and infinity if anything is NaN."""
    difference = np.abs(np.asarray(found).astype(np.float64) - exact).max()
    error = difference / (np.abs(exact).max() or 1)
    return float(np.nan_to_num(error, nan=np.inf))


def tolerance(dtype: DTypeLike) -> float:
    """Returns the `relative_error` allowed: four roundings to a 16-bit dtype, or the noise of float32 sums."""
    return max(2 * float(ml_dtypes.finfo(dtype).eps), 1e-5)


def _factors(scales: np.ndarray, format: Format) -> np.ndarray:
    """Returns the float64 numbers that `scales` stand for."""
    return np.array(format.scale_levels)[scales] if format.scales_are_bytes else scales.astype(np.float64)
