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
from shardax.nn.together import linears_together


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
        projected = linears_together((self.q_proj, self.k_proj, self.v_proj), x)
        queries, keys, values = (
            costly(array.astype(x.dtype)).reshape(*rows, heads, -1)
            for array, heads in zip(projected, (spec.heads, spec.kv_heads, spec.kv_heads), strict=True)
        )
        if spec.gated:
            queries, gates = jnp.split(queries, 2, axis=-1)
        if spec.qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
            if pages is not None:  # or a GPU would norm each half of the rotation in a launch of its own
                keys = jax.lax.optimization_barrier(keys)
        queries = spec.rotary.rotate(queries, context.positions, context.lengths)
        keys = spec.rotary.rotate(keys, context.positions, context.lengths)

        options: dict[str, Any] = {"scale": spec.scale, "window": spec.window}
        if pages is None:
            mixed = attend(queries, keys, values, context.segments, kernel=context.attention, **options)
        else:
            entries = jnp.concatenate([keys, values], axis=-1)
            mixed, _, pages = pages.attend(queries, entries, context, value_dim=spec.head_dim, **options)
        if spec.gated:
            mixed *= jax.nn.sigmoid(gates)
        return costly(self.o_proj(mixed.reshape(*rows, -1))), pages
