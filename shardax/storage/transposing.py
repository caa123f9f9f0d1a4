"""Strided assignment that stays fast when it transposes."""

import numpy as np

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def assign(target: np.ndarray, values: np.ndarray) -> None:
    """`target[...] = values` for arrays of one shape and dtype."""
    assert target.dtype == values.dtype
    bits = _UNSIGNED.get(target.itemsize, target.dtype)
    target.view(bits)[...] = values.view(bits)
