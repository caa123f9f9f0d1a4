"""One layer of the decoder."""

from typing import Any

import jax
from flax import nnx

from shardax.models.architecture import Attention, Layer, Routed
from shardax.models.layers.attention import SelfAttention
from shardax.models.layers.cache import Pages
from shardax.models.layers.context import Context
from shardax.models.layers.delta_net import DeltaState, GatedDeltaNet
from shardax.models.layers.feed_forward import DenseFeedForward, Load, RoutedFeedForward
from shardax.models.layers.parts import Parts

LayerState = Pages | DeltaState


class Block(nnx.Module):
    """The layer that a `Layer` describes. Its parts have the names that they have in transformers."""

    def __init__(self, spec: Layer, parts: Parts) -> None:
        self.spec = spec
        self.residual_scale = parts.architecture.residual_scale
        self.input_layernorm = parts.norm(parts.architecture.hidden)
        if isinstance(spec.mixer, Attention):
            self.self_attn = SelfAttention(spec.mixer, parts)
        else:
            self.linear_attn = GatedDeltaNet(spec.mixer, parts)
        self.post_attention_layernorm = parts.norm(parts.architecture.hidden)
        self.mlp: DenseFeedForward | RoutedFeedForward
        if isinstance(spec.feed_forward, Routed):
            self.mlp = RoutedFeedForward(spec.feed_forward, parts)
        else:
            self.mlp = DenseFeedForward(spec.feed_forward, parts)

    @property
    def mixer(self) -> Any:
        """The attention or the DeltaNet."""
        return self.self_attn if isinstance(self.spec.mixer, Attention) else self.linear_attn

    def __call__(
        self, x: jax.Array, context: Context, state: LayerState | None = None
    ) -> tuple[jax.Array, LayerState | None, Load | None]:
        """Maps `x` `[batch, time, hidden]`. Also returns the mixer's new state and the router's load."""
        mixed, state = self.mixer(self.input_layernorm(x), context, state)
        x += (self.residual_scale * mixed).astype(x.dtype)
        normed = self.post_attention_layernorm(x)
        if isinstance(self.mlp, RoutedFeedForward):
            fed, load = self.mlp(normed, context.real)
        else:
            fed, load = self.mlp(normed), None
        return x + (self.residual_scale * fed).astype(x.dtype), state, load
