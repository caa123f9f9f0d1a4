"""Softmax attention, over whole sequences or through the paged cache."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.attention.backends import attend
from shardax.kernels.kept import costly
from shardax.models.architecture import Attention
from shardax.models.layers.cache import Pages
from shardax.models.layers.context import Context
from shardax.models.layers.parts import Parts


class SelfAttention(nnx.Module):
    """The mixer that an `Attention` describes."""

    def __init__(self, spec: Attention, parts: Parts) -> None:
        self.spec = spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = parts.project_in(queries * (2 if spec.gated else 1), "heads", spec.qkv_bias)
        self.k_proj = parts.project_in(keys, "heads", spec.qkv_bias)
        self.v_proj = parts.project_in(keys, "heads", spec.qkv_bias)
        self.o_proj = parts.project_out(queries, "heads", spec.output_bias)
        if spec.qk_norm:
            self.q_norm = parts.norm(spec.head_dim)
            self.k_norm = parts.norm(spec.head_dim)

    def __call__(self, x: jax.Array, context: Context, pages: Pages | None) -> tuple[jax.Array, Pages | None]:
        """Mixes `x` `[batch, time, hidden]`, after the tokens in `pages` if there are any."""
        spec, rows = self.spec, x.shape[:2]
        queries = costly(self.q_proj(x).astype(x.dtype)).reshape(*rows, spec.heads, -1)
        keys = costly(self.k_proj(x).astype(x.dtype)).reshape(*rows, spec.kv_heads, -1)
        values = costly(self.v_proj(x).astype(x.dtype)).reshape(*rows, spec.kv_heads, -1)
        if spec.gated:
            queries, gates = jnp.split(queries, 2, axis=-1)
        if spec.qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries = spec.rotary.rotate(queries, context.positions, context.lengths)
        keys = spec.rotary.rotate(keys, context.positions, context.lengths)

        if pages is None:
            options: dict[str, Any] = {"scale": spec.scale, "window": spec.window}
            mixed = attend(queries, keys, values, context.segments, kernel=context.attention, **options)
        else:
            pages = pages.write(keys, values, context)
            mixed = self._attend_to_cache(queries, pages, context)
        if spec.gated:
            mixed *= jax.nn.sigmoid(gates)
        return costly(self.o_proj(mixed.reshape(*rows, -1))), pages

    def _attend_to_cache(self, queries: jax.Array, pages: Pages, context: Context) -> jax.Array:
        # Fused with the transposes that follow it, the gather runs three times slower on a CPU.
        dtype = _product_dtype(queries)
        keys, values = jax.lax.optimization_barrier([cached.astype(dtype) for cached in pages.read(context)])
        distance = context.positions[:, None, :, None] - jnp.arange(keys.shape[1]).reshape(1, 1, 1, -1)
        visible = distance >= 0
        if self.spec.window is not None:
            visible &= distance < self.spec.window
        return _attend(queries, keys, values, mask=visible, scale=self.spec.scale)


def _product_dtype(queries: jax.Array) -> Any:
    # XLA's CPU back end has no float16 product with a float32 sum, and is faster in float32 than in bfloat16.
    return jnp.float32 if jax.default_backend() == "cpu" else queries.dtype


def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array, **options: Any) -> jax.Array:
    operands = (operand.astype(_product_dtype(queries)) for operand in (queries, keys, values))
    return jax.nn.dot_product_attention(*operands, **options).astype(queries.dtype)
