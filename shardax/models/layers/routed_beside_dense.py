"""Routed experts beside a dense feed-forward, each between norms of its own."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.models.layers.context import Context, Result
from shardax.models.layers.parts import Parts, unit_rms
from shardax.models.layers.routed import Routed, RoutedFeedForward


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutedBesideDense(Routed):
    """Routed experts and a dense feed-forward, which is the shared expert. Each has its own norms, so none precedes."""

    shared_gate: bool = False

    def build(self, parts: Parts) -> "SideBySide":
        """Returns its module."""
        return SideBySide(self, parts)


class SideBySide(RoutedFeedForward):
    """The feed-forward that a `RoutedBesideDense` describes."""

    def __init__(self, spec: Routed, parts: Parts) -> None:
        super().__init__(spec, parts)
        hidden = parts.architecture.hidden
        self.epsilon = parts.architecture.norm_epsilon
        self.before_shared = parts.norm(hidden)
        self.after_shared = parts.norm(hidden)
        self.before_experts = parts.norm(hidden)
        self.after_experts = parts.norm(hidden)
        self.router_scale = nnx.Param(jnp.ones(hidden, parts.dtype), axes=(None,))
        self.per_expert_scale = nnx.Param(jnp.ones(spec.experts, parts.dtype), axes=(None,))

    def __call__(self, x: jax.Array, context: Context, state: None) -> Result:
        gain = self.router_scale[...].astype(jnp.float32)[None, None] * x.shape[-1] ** -0.5
        router_input = (unit_rms(x, self.epsilon) * gain).astype(x.dtype)
        mixed, load = self.mix_experts(self.before_experts(x), router_input, context)
        shared = self.after_shared(self.shared_expert.transform(self.before_shared(x)))
        return Result((shared + self.after_experts(mixed)).astype(x.dtype), None, load)

    def choose(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        probabilities, weights, choices = super().choose(tokens)
        return probabilities, weights * self.per_expert_scale[...].astype(jnp.float32)[choices], choices
