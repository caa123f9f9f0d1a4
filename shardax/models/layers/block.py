"""One layer of the decoder."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.layouts.composite import Buffer
from shardax.models.architecture import Layer
from shardax.models.layers.context import Context, Result
from shardax.models.layers.parts import Parts

LayerState = tuple[Any, ...]
"""The state of each part."""


class Stream(NamedTuple):
    """What passes from layer to layer."""

    hidden: jax.Array  # [batch, time, hidden]
    shared: dict[str, Any]


class Block(nnx.Module):
    """The layer that a `Layer` describes. Its parts have the names that they have in transformers."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, spec: Layer, parts: Parts) -> None:
        self.spec = spec
        self.residual_scale = parts.architecture.residual_scale
        for part, *norms in spec.branches:
            setattr(self, part.name, part.build(parts))
            for name in filter(None, norms):
                setattr(self, name, parts.norm(parts.architecture.hidden))
        if spec.scaled:
            self.layer_scalar = Buffer(jnp.ones(1, parts.dtype), axes=(None,))

    @property
    def mixer(self) -> Any:
        """The module of `spec.mixer`."""
        return getattr(self, self.spec.mixer.name)

    def __call__(
        self, stream: Stream, context: Context, states: LayerState | None = None
    ) -> tuple[Stream, LayerState, list[Any]]:
        """Also returns each part's new state, and the load of each router."""
        (x, shared) = stream
        results = []
        branches = self.spec.branches
        for (part, before, after), state in zip(branches, states or [None] * len(branches), strict=True):
            told = dataclasses.replace(context, shared=shared)
            result = Result(*getattr(self, part.name)(self._normed(before, x), told, state))
            x += (self.residual_scale * self._normed(after, result.output)).astype(x.dtype)
            shared = {**shared, **(result.shared or {})}
            results.append(result)
        if self.spec.scaled:
            x = (x * self.layer_scalar[...][0]).astype(x.dtype)
        loads = [result.load for result in results if result.load is not None]
        return Stream(x, shared), tuple(result.state for result in results), loads

    def _normed(self, name: str | None, x: jax.Array) -> jax.Array:
        return x if name is None else getattr(self, name)(x)
