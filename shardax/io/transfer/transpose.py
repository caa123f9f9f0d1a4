"""Strided assignment that stays fast when it transposes."""

import numpy as np

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_SMALL = 1 << 14
_CACHE_LINE = 64
_ROWS_AT_ONCE = 256  # one cache line of each stays in the first-level cache


def assign(target: np.ndarray, values: np.ndarray) -> None:
    """Does `target[...] = values` for arrays of one shape and dtype."""
    assert target.dtype == values.dtype
    bits = _UNSIGNED.get(target.itemsize, target.dtype)
    target = target.view(bits)
    values = values.view(bits)
    if target.size < _SMALL or _fastest(target) == _fastest(values):
        target[...] = values
        return
    # NumPy walks down the columns of `values`. Rows whose length is a power of two would all fall in
    # one cache set, which is five times slower than first copying them to an odd number of lines apart.
    axes = (_fastest(target), _fastest(values))
    target = np.moveaxis(target, axes, (-2, -1))
    values = np.moveaxis(values, axes, (-2, -1))
    *leading, height, width = values.shape
    per_line = _CACHE_LINE // bits.itemsize
    odd_lines = -(-width // per_line) | 1
    padded = np.empty((*leading, min(height, _ROWS_AT_ONCE), odd_lines * per_line), bits)
    for start in range(0, height, _ROWS_AT_ONCE):
        block = padded[..., : height - start, :width]
        block[...] = values[..., start : start + _ROWS_AT_ONCE, :]
        target[..., start : start + _ROWS_AT_ONCE, :] = block


def _fastest(array: np.ndarray) -> int:
    """Returns the axis along which neighbours are closest in memory."""
    return min(range(array.ndim), key=lambda axis: abs(array.strides[axis]))
