"""Softmax attention, over whole sequences or through the paged cache."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.errors import ConfigError
from shardax.kernels.attention.backends import choose_attention
from shardax.kernels.attention.visibility import beside_sinks
from shardax.kernels.kept import projection
from shardax.kernels.problems import Choice
from shardax.models.layers.cache import Pages, Room
from shardax.models.layers.context import Context, Result
from shardax.models.layers.parts import Parts, unit_rms
from shardax.models.layers.rotary import QueryGain, Rotary
from shardax.nn.together import linears_together


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal attention with grouped queries and rotary positions."""

    name: ClassVar[str] = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    window: int | None = None  # how many tokens a query sees, itself included
    query_gain: QueryGain | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # each head of `q_proj` is a query, then a sigmoid gate for that head's output
    norm_all_heads: bool = False  # whether `qk_norm` spans all heads, and not each
    value_norm: bool = False  # of each head, without a gain
    keys_as_values: bool = False  # no `v_proj`: values start from the output of `k_proj`
    sinks: bool = False  # a learnt score for each head, which takes its share of the softmax and adds nothing
    lends: str | None = None  # the name under which later layers find its finished keys and values
    borrows: str | None = None  # no keys or values of its own, but those lent under this name

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ConfigError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads: "
                "the first must be a multiple of the second."
            )

    def build(self, parts: Parts) -> "SelfAttention":
        """Returns its module."""
        return SelfAttention(self, parts)

    def state(self, room: Room) -> Pages | None:
        """Keys and values, side by side."""
        return None if self.borrows else room.pages(self.kv_heads, 2 * self.head_dim, self.window)

    def explain(self, dtype: Any, packed: bool, kernel: str | None) -> Choice:
        """See `Decoder.explain_attention`."""
        query, key = (
            jax.ShapeDtypeStruct((1, 1, n, self.head_dim), dtype) for n in (self.heads, self.kv_heads)
        )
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
        rows = x.shape[:2]
        layers = [getattr(self, name) for name in ("q_proj", "k_proj", "v_proj") if hasattr(self, name)]
        heads = (spec.heads, spec.kv_heads, spec.kv_heads)
        queries, *own = (
            projection(array.astype(x.dtype)).reshape(*rows, count, -1)
            for array, count in zip(linears_together(layers, x), heads, strict=False)
        )
        if spec.gated:
            queries, gates = jnp.split(queries, 2, axis=-1)
        queries = self._rotated(self._normed("q_norm", queries), context)
        if spec.query_gain is not None:
            queries = spec.query_gain(queries, context.positions)
        if spec.borrows and spec.borrows not in context.shared:
            raise ConfigError(f"A layer borrows the keys {spec.borrows!r}, which no earlier layer lends.")
        lent = context.shared[spec.borrows] if spec.borrows else self._keys_and_values(own, context, pages)
        seen, keys, values = lent

        options: dict[str, Any] = {"scale": spec.scale, "window": spec.window}
        sinks = self.sinks[...] if spec.sinks else None
        if seen is None:
            mixed = context.attend(queries, keys, values, sinks=sinks, **options)
        else:
            entries = None if keys is None else jnp.concatenate([keys, values], axis=-1)
            mixed, log_sum, written = seen.attend(
                queries, entries, context, value_dim=spec.head_dim, **options
            )
            mixed = beside_sinks(mixed, log_sum, sinks)
            pages = None if spec.borrows else written
            lent = (written, None, None) if rows[1] == 1 else lent  # one token is cached before it is read
        if spec.gated:
            mixed *= jax.nn.sigmoid(gates)
        output = projection(self.o_proj(mixed.reshape(*rows, -1)))
        return Result(output, pages, shared={spec.lends: lent} if spec.lends else None)

    def _keys_and_values(self, projected: list[jax.Array], context: Context, pages: Pages | None) -> Any:
        keys = self._normed("k_norm", projected[0])
        values = projected[-1]
        if self.spec.qk_norm and pages is not None:
            # Or a GPU would norm each half of the rotation in a launch of its own.
            keys = jax.lax.optimization_barrier(keys)
        if self.spec.value_norm:
            values = unit_rms(values, self.epsilon).astype(values.dtype)
        return pages, self._rotated(keys, context), values

    def _normed(self, name: str, x: jax.Array) -> jax.Array:
        if not self.spec.qk_norm:
            return x
        norm = getattr(self, name)
        return norm(x.reshape(*x.shape[:2], -1)).reshape(x.shape) if self.spec.norm_all_heads else norm(x)

    def _rotated(self, x: jax.Array, context: Context) -> jax.Array:
        return (
            x if self.spec.rotary is None else self.spec.rotary.rotate(x, context.positions, context.lengths)
        )
