"""The product of activations and a dense or packed weight."""

from typing import Any

import jax
import jax.numpy as jnp

from shardax.quant.dequantizing import dequantize
from shardax.quant.packed import PackedArray


def matmul(x: Any, w: Any, *, implementation: str | None = None) -> jax.Array:
    """`x @ w` for `x` `[..., in]` and `w` `[in, out]`, in the dtype of `x`."""
    dense = dequantize(w, jnp.float32) if isinstance(w, PackedArray) else w
    return jnp.matmul(x, dense, preferred_element_type=jnp.float32).astype(x.dtype)
