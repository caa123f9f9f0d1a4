"""Softmax attention, over whole sequences or through the paged cache."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from shardax.errors import ConfigError
from shardax.kernels.attention.backends import choose_attention
from shardax.kernels.attention.visibility import apply_sinks
from shardax.kernels.kept import projection
from shardax.kernels.problems import Choice
from shardax.models.layers.cache import CacheSpace, Pages
from shardax.models.layers.context import Context, Result
from shardax.models.layers.parts import Parts, unit_rms
from shardax.models.layers.rotary import QueryGain, Rotary
from shardax.nn.together import linears_together


class KeysAndValues(NamedTuple):
    """What a layer attends to, and may lend to later layers."""

    pages: Pages | None  # of earlier tokens; None without a cache
    keys: jax.Array | None  # [batch, time, kv heads, head dim]; None if `pages` has them already
    values: jax.Array | None

    def entries(self) -> jax.Array | None:
        """Returns the keys and values side by side, as the cache holds them."""
        if self.keys is None or self.values is None:
            return None
        return jnp.concatenate([self.keys, self.values], axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal attention with grouped queries and rotary positions.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key-value heads, which divides `heads`.
        head_dim: The features of each head.
        rotary: The rotary positions, or None for a layer without them.
        scale: Multiplies the scores. None is `head_dim ** -0.5`.
        window: How many tokens a query sees, itself included. None is all earlier ones.
        query_gain: Scales each query by its position.
        qkv_bias: Whether the query, key and value projections have biases.
        output_bias: Whether the output projection has a bias.
        qk_norm: Whether queries and keys are normed before they are rotated.
        gated: Whether each head of `q_proj` is a query followed by a sigmoid gate for that head's output.
        norm_all_heads: Whether `qk_norm` spans all heads together, and not each head.
        value_norm: Whether each value head is normed, without a gain.
        keys_as_values: Whether the values start from the output of `k_proj`, so that there is no `v_proj`.
        sinks: Whether each head has a learnt score that takes its share of the softmax and adds nothing.
        lends: The name under which later layers find this layer's finished keys and values.
        borrows: The name of the lent keys and values that this layer uses in place of its own.
    """

    name: ClassVar[str] = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    scale: float | None = None
    window: int | None = None
    query_gain: QueryGain | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False
    norm_all_heads: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    sinks: bool = False
    lends: str | None = None
    borrows: str | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ConfigError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads: "
                "the first must be a multiple of the second."
            )

    def build(self, parts: Parts) -> "SelfAttention":
        """Returns its module."""
        return SelfAttention(self, parts)

    def state(self, space: CacheSpace) -> Pages | None:
        """Returns a paged cache of keys and values, side by side, or None if it borrows them."""
        return None if self.borrows else space.pages(self.kv_heads, 2 * self.head_dim, self.window)

    def explain(self, dtype: DTypeLike, packed: bool, kernel: str | None) -> Choice:
        """Returns the kernel that this attention takes, as `Decoder.explain_attention` reports it."""
        query = jax.ShapeDtypeStruct((1, 1, self.heads, self.head_dim), dtype)
        key = jax.ShapeDtypeStruct((1, 1, self.kv_heads, self.head_dim), dtype)
        return choose_attention(query, key, key, packed, self.window, kernel)


class SelfAttention(nnx.Module):
    """The mixer that an `Attention` describes."""

    def __init__(self, spec: Attention, parts: Parts) -> None:
        self.spec = spec
        self.epsilon = parts.architecture.norm_epsilon
        queries = spec.heads * spec.head_dim
        keys = spec.kv_heads * spec.head_dim
        self.q_proj = parts.project_in(queries * (2 if spec.gated else 1), "heads", spec.qkv_bias)
        if not spec.borrows:
            self.k_proj = parts.project_in(keys, "heads", spec.qkv_bias)
        if not spec.borrows and not spec.keys_as_values:
            self.v_proj = parts.project_in(keys, "heads", spec.qkv_bias)
        self.o_proj = parts.project_out(queries, "heads", spec.output_bias)
        if spec.qk_norm:
            self.q_norm = parts.norm(queries if spec.norm_all_heads else spec.head_dim)
        if spec.qk_norm and not spec.borrows:
            self.k_norm = parts.norm(keys if spec.norm_all_heads else spec.head_dim)
        if spec.sinks:
            self.sinks = nnx.Param(jnp.zeros(spec.heads, parts.dtype), axes=("heads",))

    def __call__(self, x: jax.Array, context: Context, pages: Pages | None) -> Result:
        """Mixes `x` `[batch, time, hidden]`, after the tokens in `pages` if there are any."""
        spec = self.spec
        batch, time = x.shape[:2]
        queries, *projected = self._project(x)
        if spec.gated:
            queries, gates = jnp.split(queries, 2, axis=-1)
        queries = self._rotated(self._normed("q_norm", queries), context)
        if spec.query_gain is not None:
            queries = spec.query_gain(queries, context.positions)
        if spec.borrows:
            source = self._borrowed(spec.borrows, context)
        else:
            source = self._keys_and_values(projected, context, pages)

        sinks = self.sinks[...] if spec.sinks else None
        if source.pages is None:
            assert source.keys is not None and source.values is not None
            mixed = context.attend(
                queries, source.keys, source.values, sinks=sinks, scale=spec.scale, window=spec.window
            )
        else:
            mixed, log_sum, written = source.pages.attend(
                queries,
                source.entries(),
                context,
                value_dim=spec.head_dim,
                scale=spec.scale,
                window=spec.window,
            )
            mixed = apply_sinks(mixed, log_sum, sinks)
            pages = None if spec.borrows else written
            if time == 1:  # a single token is cached before it is read
                source = KeysAndValues(written, None, None)

        if spec.gated:
            mixed *= jax.nn.sigmoid(gates)
        output = projection(self.o_proj(mixed.reshape(batch, time, -1)))
        return Result(output, pages, shared={spec.lends: source} if spec.lends else None)

    def _project(self, x: jax.Array) -> list[jax.Array]:
        """Returns the queries, and the keys and values that the layer has, each `[batch, time, heads, features]`."""
        layers = [getattr(self, name) for name in ("q_proj", "k_proj", "v_proj") if hasattr(self, name)]
        head_counts = (self.spec.heads, self.spec.kv_heads, self.spec.kv_heads)
        outputs = []
        for output, heads in zip(linears_together(layers, x), head_counts, strict=False):
            output = projection(output.astype(x.dtype))
            outputs.append(output.reshape(*x.shape[:2], heads, -1))
        return outputs

    def _borrowed(self, name: str, context: Context) -> KeysAndValues:
        if name not in context.shared:
            raise ConfigError(f"A layer borrows the keys {name!r}, which no earlier layer lends.")
        return KeysAndValues(*context.shared[name])

    def _keys_and_values(
        self, projected: list[jax.Array], context: Context, pages: Pages | None
    ) -> KeysAndValues:
        keys = self._normed("k_norm", projected[0])
        values = projected[-1]  # the projected keys, if there is no `v_proj`
        if self.spec.qk_norm and pages is not None:
            # Without this, a GPU would norm each half of the rotation in a launch of its own.
            keys = jax.lax.optimization_barrier(keys)
        if self.spec.value_norm:
            values = unit_rms(values, self.epsilon).astype(values.dtype)
        return KeysAndValues(pages, self._rotated(keys, context), values)

    def _normed(self, name: str, x: jax.Array) -> jax.Array:
        if not self.spec.qk_norm:
            return x
        norm = getattr(self, name)
        if self.spec.norm_all_heads:
            return norm(x.reshape(*x.shape[:2], -1)).reshape(x.shape)
        return norm(x)

    def _rotated(self, x: jax.Array, context: Context) -> jax.Array:
        if self.spec.rotary is None:
            return x
        return self.spec.rotary.rotate(x, context.positions, context.lengths)
