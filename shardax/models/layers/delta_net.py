"""The Gated DeltaNet mixer."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.errors import ConfigError
from shardax.kernels.kept import costly, projection
from shardax.models.layers import delta_rule
from shardax.models.layers.cache import CacheSpace
from shardax.models.layers.context import Context
from shardax.models.layers.parts import ACTIVATIONS, Parts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaState:
    """All that a layer keeps of its sequences, however long they are."""

    memory: jax.Array  # [batch, value heads, key dim, value dim], float32
    recent: tuple[jax.Array, ...]  # the convolutions' last inputs, each [batch, conv width - 1, channels]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet: a short causal convolution, then linear attention with a state of fixed size.

    Attributes:
        key_heads: The number of query and key heads.
        value_heads: The number of value heads, which is a multiple of `key_heads`.
        key_dim: The features of each query and key head.
        value_dim: The features of each value head.
        conv_width: How many tokens the convolution spans.
    """

    name: ClassVar[str] = "linear_attn"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ConfigError(
                f"{self.value_heads} linear-attention value heads cannot share {self.key_heads} key heads: "
                "the first must be a multiple of the second."
            )

    def build(self, parts: Parts) -> "GatedDeltaNet":
        """Returns its module."""
        return GatedDeltaNet(self, parts)

    def state(self, space: CacheSpace) -> DeltaState:
        """Returns the shapes of its memory, and of its convolutions' last inputs."""
        keys = self.key_heads * self.key_dim
        values = self.value_heads * self.value_dim
        memory = space.array((self.value_heads, self.key_dim, self.value_dim), jnp.float32, heads_axis=0)
        recent = tuple(
            space.array((self.conv_width - 1, size), heads_axis=1) for size in (keys, keys, values)
        )
        return DeltaState(memory, recent)


class ShortConv(nnx.Module):
    """A causal convolution of each channel on its own, with a kernel `[width, 1, channels]`."""

    def __init__(self, width: int, channels: int, parts: Parts) -> None:
        kernel = parts.initializer(parts.rngs.params(), (width, 1, channels), parts.dtype)
        self.taps = nnx.Param(kernel, axes=(None, None, "heads"))

    def __call__(
        self, x: jax.Array, context: Context, recent: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Convolves `x` `[batch, time, channels]` after `recent`. Returns float32, and the new `recent`."""
        taps = self.taps[...].astype(jnp.float32)
        past = len(taps) - 1
        time = x.shape[1]
        recent = context.before(x, past) if recent is None else recent
        inputs = jnp.concatenate([recent, x.astype(recent.dtype)], axis=1)
        windows = [inputs[:, tap : tap + time].astype(jnp.float32) for tap in range(past + 1)]
        if context.segments is not None:
            earlier = jnp.concatenate([context.before(context.segments, past), context.segments], axis=1)
            in_document = [earlier[:, tap : tap + time] == context.segments for tap in range(past + 1)]
            for tap, keep in enumerate(in_document):
                windows[tap] = jnp.where(keep[..., None], windows[tap], 0)
        outputs = jnp.asarray(sum(window * taps[tap][None] for tap, window in enumerate(windows)))
        if context.real is None:
            return outputs, inputs[:, time:]
        last = context.real.sum(axis=1, keepdims=True) + jnp.arange(past)[None]
        return outputs, jnp.take_along_axis(inputs, last[..., None], axis=1)


class GatedDeltaNet(nnx.Module):
    """The mixer that a `DeltaNet` describes. Its projections are separate, so that each splits by head."""

    precise_layers = ("in_proj_a", "in_proj_b")

    def __init__(self, spec: DeltaNet, parts: Parts) -> None:
        self.spec = spec
        self.activation = parts.architecture.activation
        keys = spec.key_heads * spec.key_dim
        values = spec.value_heads * spec.value_dim
        self.in_proj_q = parts.project_in(keys, "heads")
        self.in_proj_k = parts.project_in(keys, "heads")
        self.in_proj_v = parts.project_in(values, "heads")
        self.in_proj_z = parts.project_in(values, "heads")
        self.in_proj_b = parts.project_in(spec.value_heads, "heads")
        self.in_proj_a = parts.project_in(spec.value_heads, "heads")
        self.conv_q = ShortConv(spec.conv_width, keys, parts)
        self.conv_k = ShortConv(spec.conv_width, keys, parts)
        self.conv_v = ShortConv(spec.conv_width, values, parts)
        speeds = jax.random.uniform(parts.rngs.params(), (spec.value_heads,), minval=0.01, maxval=16)
        self.A_log = nnx.Param(jnp.log(speeds).astype(parts.dtype), axes=("heads",))
        self.dt_bias = nnx.Param(jnp.ones(spec.value_heads, parts.dtype), axes=("heads",))
        self.norm = parts.norm(spec.value_dim, offset=0.0)
        self.out_proj = parts.project_out(values, "heads")

    def __call__(
        self, x: jax.Array, context: Context, state: DeltaState | None
    ) -> tuple[jax.Array, DeltaState | None]:
        """Mixes `x` `[batch, time, hidden]`, after the tokens in `state` if there is one."""
        spec = self.spec
        (batch, time) = x.shape[:2]
        (query, key, value), recent = self._convolved(x, context, state)
        query = self._unit_heads(query) * spec.key_dim**-0.5
        key = self._unit_heads(key)
        value = value.reshape(batch, time, spec.value_heads, spec.value_dim)

        rate = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32))
        log_speed = self.A_log[...].astype(jnp.float32)[None, None]
        bias = self.dt_bias[...].astype(jnp.float32)[None, None]
        log_decay = -jnp.exp(log_speed) * jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + bias)
        if state is None:
            # Made from `value`, so that inside a shard_map it varies over the same mesh axes.
            memory = jnp.zeros_like(value[:, 0, :, None, :]).repeat(spec.key_dim, axis=2)
        else:
            assert context.real is not None
            memory = state.memory
            rate = jnp.where(context.real[..., None], rate, 0)  # so that padding leaves the memory as it is
            log_decay = jnp.where(context.real[..., None], log_decay, 0)

        inputs = (query.astype(x.dtype), key.astype(x.dtype), value.astype(x.dtype), log_decay, rate)
        if context.sequence:
            mixed = delta_rule.of_split_rows(*inputs, context.segments, context.sequence)
        elif time == 1:
            memory, mixed = delta_rule.recurrent_step(memory, *(part[:, 0] for part in inputs))
            mixed = mixed[:, None]
        else:
            memory, mixed = delta_rule.chunked(memory, *inputs, segments=context.segments)

        normed = self.norm(costly(mixed)).reshape(batch, time, -1)
        gate = projection(self.in_proj_z(x)).astype(jnp.float32)
        gated = normed * jax.nn.silu(gate)
        output = projection(self.out_proj(gated.astype(x.dtype)))
        return output, None if state is None else DeltaState(memory, recent)

    def _convolved(
        self, x: jax.Array, context: Context, state: DeltaState | None
    ) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        """Returns the queries, keys and values after their convolutions, and the last inputs of those."""
        paths = ((self.in_proj_q, self.conv_q), (self.in_proj_k, self.conv_k), (self.in_proj_v, self.conv_v))
        outputs = []
        last_inputs = []
        for index, (project, convolve) in enumerate(paths):
            recent = None if state is None else state.recent[index]
            output, recent = convolve(projection(project(x)), context, recent)
            outputs.append(output)
            last_inputs.append(recent)
        activation = ACTIVATIONS[self.activation]
        return [activation(output) for output in outputs], tuple(last_inputs)

    def _unit_heads(self, x: jax.Array) -> jax.Array:
        """Reshapes `[batch, time, channels]` to `[batch, time, key heads, key dim]`, and normalizes each head."""
        x = x.reshape(*x.shape[:2], self.spec.key_heads, self.spec.key_dim)
        return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
