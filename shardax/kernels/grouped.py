"""The product of rows sorted by expert and each row's expert."""

from typing import Any

import jax
import jax.numpy as jnp

from shardax.quant.dequantizing import dequantize
from shardax.quant.packed import PackedArray


def grouped_matmul(x: Any, w: Any, group_sizes: Any, *, implementation: str | None = None) -> jax.Array:
    """Rows `x` `[rows, in]`, sorted by expert, times `w` `[experts, in, out]`."""
    dense = dequantize(w, jnp.float32) if isinstance(w, PackedArray) else w.astype(jnp.float32)
    return jax.lax.ragged_dot(x.astype(jnp.float32), dense, group_sizes).astype(x.dtype)
