"""Splash attention, the Pallas kernel for TPUs that JAX ships."""

from typing import Any

import jax
import jax.numpy as jnp

from shardax.kernels.attention.visibility import padded
from shardax.kernels.kept import COSTLY

_LANES = 128
_BLOCK = 512


def splash_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    *,
    scale: float,
    window: int | None,
    interpret: bool = False,
) -> jax.Array:
    """As `attend`."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas takes a second to import

    _, time, heads, _ = query.shape
    block = min(_BLOCK, -(-time // _LANES) * _LANES)
    query, key, value = (padded(array, block).swapaxes(1, 2) for array in (query * scale, key, value))
    square = (query.shape[2],) * 2
    mask = splash.CausalMask(square) if window is None else splash.LocalMask(square, (window - 1, 0), 0)
    sizes = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**dict.fromkeys(sizes, block)),  # type: ignore[arg-type]
        residual_checkpoint_name=COSTLY,
        interpret=interpret,
    )
    ids = None if segments is None else splash.SegmentIds(*[padded(segments, block, "edge")] * 2)
    return jax.vmap(kernel)(query, key, value, ids).swapaxes(1, 2)[:, :time]


def splash_obstacle(query: Any, key: Any, value: Any, packed: bool, window: int | None) -> str | None:
    """Why splash attention cannot run these operands, or None if it can."""
    if query.dtype not in (jnp.bfloat16, jnp.float32):
        return f"splash attention takes bfloat16 and float32, not {query.dtype}"
    if key.shape[-1] % 64 or value.shape[-1] % 64:
        return f"splash attention takes heads of a multiple of 64 features, not {key.shape[-1]}"
    return None
