"""Random packed weights and their float64 values, for checking and timing the kernels.

The values are worked out in NumPy from the formats' definitions, and share no code with the kernels.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from shardax.quant import formats
from shardax.quant.formats import WORD_BITS, Format
from shardax.quant.packed import PackedArray
from shardax.quant.streams import unpack


def random_packed(
    shape: Sequence[int],
    format: Format,
    dtype: DTypeLike = ml_dtypes.bfloat16,
    *,
    order: bool = False,
    divisor: bool = False,
    seed: int = 0,
) -> PackedArray:
    """A weight `[..., in, out]` of NumPy parts in which every code is as likely as any other."""
    random, (*leading, inputs, outputs) = np.random.default_rng(seed), shape
    words = random.integers(
        0, 1 << WORD_BITS, (*leading, inputs * format.bits // WORD_BITS, outputs), np.uint32
    )
    grouped, levels = (*leading, format.groups(inputs), outputs), 1 << format.bits
    parts: dict[str, Any] = {"scales": (random.uniform(0.5, 2, grouped) / levels).astype(dtype)}
    if isinstance(format, formats.FP8 | formats.MXFP8):
        codes = words.view(np.uint8)
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    if format.scales_are_bytes:
        lowest = 0x28 if isinstance(format, formats.NVFP4) else 125 - format.bits
        parts["scales"] = random.integers(lowest, lowest + 4, grouped, np.uint8)
    elif isinstance(format, formats.Affine):
        parts["scales"] *= random.choice(np.array([-1, 1], dtype), grouped)
        parts["offsets"] = (parts["scales"] * random.uniform(-0.6, -0.4, grouped) * levels).astype(dtype)
    elif format.has_offsets:
        parts["offsets"] = random.integers(levels // 4, 3 * levels // 4 + 1, grouped, np.uint8)
    if order:
        parts["order"] = random.random((*leading, inputs)).argsort().astype(np.int32)
    if divisor:
        parts["divisor"] = random.uniform(0.5, 2, (*leading, 1, outputs)).astype(np.float32)
    return PackedArray(words, **parts, format=format, dtype=dtype)


def exact_values(w: PackedArray) -> np.ndarray:
    """The weight in float64."""
    format, parts = w.format, {name: np.asarray(part) for name, part in w.parts().items()}
    codes = unpack(parts["words"], format.bits, -2)
    group = np.arange(codes.shape[-2]) // (format.group_size or codes.shape[-2])
    scales = parts["scales"]
    if format.scales_are_bytes:
        scales = scales.view(
            ml_dtypes.float8_e4m3fn if isinstance(format, formats.NVFP4) else ml_dtypes.float8_e8m0fnu
        )
    offsets: Any = parts["offsets"].astype(np.float64)[..., group, :] if format.has_offsets else None
    dense = _levels(codes, format).astype(np.float64)
    if isinstance(format, formats.Integer):
        dense -= 1 << (format.bits - 1) if offsets is None else offsets
    dense *= scales.astype(np.float64)[..., group, :]
    if isinstance(format, formats.Affine):
        dense += offsets
    if "order" in parts:
        np.put_along_axis(dense, parts["order"][..., None], dense.copy(), axis=-2)
    dense /= parts.get("divisor", 1)
    return dense.mT if w.transposed else dense


def exact_product(x: Any, dense: np.ndarray, group_sizes: Any = None) -> np.ndarray:
    """`x @ dense` in float64, or with `group_sizes` the grouped product."""
    x = np.asarray(x).astype(np.float64)
    if group_sizes is None:
        return x @ dense
    y, stops = np.zeros((len(x), dense.shape[-1])), np.cumsum(group_sizes)
    for expert, (start, stop) in enumerate(zip(stops - group_sizes, stops, strict=True)):
        y[start:stop] = x[start:stop] @ dense[expert]
    return y


def relative_error(found: Any, exact: np.ndarray) -> float:
    """The largest error over the largest value, and infinity if anything is NaN."""
    error = np.abs(np.asarray(found).astype(np.float64) - exact).max() / (np.abs(exact).max() or 1)
    return float(np.nan_to_num(error, nan=np.inf))


def tolerance(dtype: DTypeLike) -> float:
    """The `relative_error` allowed: four roundings to a 16-bit dtype, or the noise of float32 sums."""
    return max(2 * float(ml_dtypes.finfo(dtype).eps), 1e-5)


def _levels(codes: np.ndarray, format: Format) -> np.ndarray:
    match format:
        case formats.MXFP4() | formats.NVFP4():
            return codes.view(ml_dtypes.float4_e2m1fn)
        case formats.MXFP8() | formats.FP8():
            return codes.view(ml_dtypes.float8_e4m3fn)
        case formats.NF4():
            return np.array(formats.NF4_TABLE)[codes]
    return codes
