"""Attention whose keys and values are all made from one small latent vector, which is all that is cached."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from shardax.kernels.attention.backends import choose_attention
from shardax.kernels.kept import projection
from shardax.kernels.problems import Choice
from shardax.models.layers.cache import CacheSpace, Pages
from shardax.models.layers.context import Context, Result
from shardax.models.layers.parts import Parts
from shardax.models.layers.rotary import Rotary
from shardax.nn.lora import dense_kernel

_EPSILON = 1e-6  # of the latents' norms, whatever that of the others is


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention, as in DeepSeek V3.

    Attributes:
        heads: The number of heads.
        latent: The size of the vector that keys and values are made from.
        query_latent: The size of the vector that queries are made from. None makes them in one step.
        plain_dim: The features of a key that belong to its head, and have no position.
        rotary_dim: The rotated features that follow those, which all heads' keys share.
        value_dim: The features of each value head.
        rotary: The rotary positions.
        scale: Multiplies the scores.
        bias: Whether the projections into the latents, and the output projection, have biases.
    """

    name: ClassVar[str] = "self_attn"

    heads: int
    latent: int
    query_latent: int | None
    plain_dim: int
    rotary_dim: int
    value_dim: int
    rotary: Rotary
    scale: float
    bias: bool = False

    def build(self, parts: Parts) -> "LatentSelfAttention":
        """Returns its module."""
        return LatentSelfAttention(self, parts)

    def state(self, space: CacheSpace) -> Pages:
        """Returns a paged cache of one head, which holds the shared part of the key and then the latent."""
        return space.pages(1, self.rotary_dim + self.latent, None)

    def explain(self, dtype: DTypeLike, packed: bool, kernel: str | None) -> Choice:
        """Returns the kernel that this attention takes, as `Decoder.explain_attention` reports it."""
        key = jax.ShapeDtypeStruct((1, 1, self.heads, self.plain_dim + self.rotary_dim), dtype)
        value = jax.ShapeDtypeStruct((1, 1, self.heads, self.value_dim), dtype)
        return choose_attention(key, key, value, packed, None, kernel)


class LatentSelfAttention(nnx.Module):
    """The mixer that a `LatentAttention` describes."""

    def __init__(self, spec: LatentAttention, parts: Parts) -> None:
        self.spec = spec
        queries = spec.heads * (spec.plain_dim + spec.rotary_dim)
        if spec.query_latent is None:
            self.q_proj = parts.project_in(queries, "heads")
        else:
            self.q_a_proj = parts.project_in(spec.query_latent, None, spec.bias)
            self.q_a_layernorm = parts.norm(spec.query_latent, epsilon=_EPSILON)
            self.q_b_proj = parts.linear(spec.query_latent, queries, (None, "heads"))
        self.kv_a_proj_with_mqa = parts.project_in(spec.latent + spec.rotary_dim, None, spec.bias)
        self.kv_a_layernorm = parts.norm(spec.latent, epsilon=_EPSILON)
        self.kv_b_proj = parts.linear(
            spec.latent, spec.heads * (spec.plain_dim + spec.value_dim), (None, "heads")
        )
        self.o_proj = parts.project_out(spec.heads * spec.value_dim, "heads", spec.bias)

    def __call__(self, x: jax.Array, context: Context, pages: Pages | None) -> Result:
        """Mixes `x` `[batch, time, hidden]`, after the tokens in `pages` if there are any."""
        spec = self.spec
        rows = x.shape[:2]
        if spec.query_latent:
            query_latent = self.q_a_layernorm(self.q_a_proj(x))
            queries = self.q_b_proj(query_latent)
        else:
            queries = self.q_proj(x)
        queries = projection(queries.astype(x.dtype)).reshape(*rows, spec.heads, -1)
        plain_queries, rotary_queries = jnp.split(queries, [spec.plain_dim], axis=-1)
        compressed = projection(self.kv_a_proj_with_mqa(x).astype(x.dtype))
        latent, rotary_key = jnp.split(compressed[:, :, None], [spec.latent], axis=-1)
        rotary_queries = spec.rotary.rotate(rotary_queries, context.positions, context.lengths)
        rotary_key = spec.rotary.rotate(rotary_key, context.positions, context.lengths)
        latent = self.kv_a_layernorm(latent)

        if pages is None:
            expanded = projection(self.kv_b_proj(latent[:, :, 0]).astype(x.dtype))
            expanded = expanded.reshape(*rows, spec.heads, -1)
            plain_keys, values = jnp.split(expanded, [spec.plain_dim], axis=-1)
            rotary_keys = jnp.broadcast_to(rotary_key, rotary_queries.shape)
            keys = jnp.concatenate([plain_keys, rotary_keys], axis=-1)
            queries = jnp.concatenate([plain_queries, rotary_queries], axis=-1)
            mixed = context.attend(queries, keys, values, scale=spec.scale)
        else:
            # The expansion moves to the query and the output, so every head attends to the cache as it is.
            expansion = dense_kernel(self.kv_b_proj).astype(x.dtype).reshape(spec.latent, spec.heads, -1)
            to_keys, to_values = jnp.split(expansion, [spec.plain_dim], axis=-1)
            latent_queries = jnp.einsum("bthd,lhd->bthl", plain_queries, to_keys)
            queries = jnp.concatenate([rotary_queries, latent_queries], axis=-1)
            entries = jnp.concatenate([rotary_key, latent], axis=-1)
            mixed, _, pages = pages.attend(
                queries, entries, context, value_dim=spec.latent, scale=spec.scale, window=None
            )
            mixed = jnp.einsum("bthl,lhd->bthd", mixed, to_values)
        return Result(projection(self.o_proj(mixed.reshape(*rows, -1))), pages)
