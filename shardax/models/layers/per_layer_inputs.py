"""Inputs for each layer: a second, narrow embedding of the token, which every layer mixes into the stream."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.models.layers.cache import CacheSpace
from shardax.models.layers.context import Context, Result
from shardax.models.layers.feed_forward import gated
from shardax.models.layers.parts import Parts

_LAYER_NUMBER = "per-layer inputs used"


@dataclasses.dataclass(frozen=True)
class InputTable:
    """The stem that makes `width` inputs for each of `layers`."""

    name: ClassVar[str] = "per_layer_inputs"
    vocab_settings: ClassVar = ("vocab_size", "vocab_size_per_layer_input")  # which a resize must write

    layers: int
    width: int

    def build(self, parts: Parts) -> "InputMaker":
        """Returns its module."""
        return InputMaker(self, parts)


class InputMaker(nnx.Module):
    """Maps tokens and their embeddings to `[batch, time, layers, width]`."""

    def __init__(self, spec: InputTable, parts: Parts) -> None:
        self.spec = spec
        self.table = parts.embedding(spec.layers * spec.width, None)
        self.projection = parts.project_in(spec.layers * spec.width, None)
        self.norm = parts.norm(spec.width)

    def __call__(self, tokens: jax.Array, embedded: jax.Array) -> jax.Array:
        shape = (*tokens.shape, self.spec.layers, self.spec.width)
        projected = self.projection(embedded) * embedded.shape[-1] ** -0.5
        projected = self.norm(projected.reshape(shape))
        looked_up = self.table(tokens).reshape(shape) * self.spec.width**0.5
        return ((projected + looked_up) * 2**-0.5).astype(embedded.dtype)


@dataclasses.dataclass(frozen=True)
class InputGate:
    """The part that adds a layer's `width` inputs, gated by the stream."""

    name: ClassVar[str] = "per_layer_input"

    width: int

    def build(self, parts: Parts) -> "GatedInput":
        """Returns its module."""
        return GatedInput(self, parts)

    def state(self, space: CacheSpace) -> None:
        """Returns None, since it keeps nothing between steps."""


class GatedInput(nnx.Module):
    """The part that an `InputGate` describes."""

    def __init__(self, spec: InputGate, parts: Parts) -> None:
        self.activation = parts.architecture.activation
        self.gate = parts.project_in(spec.width, None)
        self.projection = parts.project_out(spec.width, None)
        self.norm = parts.norm(parts.architecture.hidden)

    def __call__(self, x: jax.Array, context: Context, state: None) -> Result:
        # The layer's number travels with the stream, so that layers stay alike and can run as a loop.
        layer = context.shared.get(_LAYER_NUMBER, jnp.zeros_like(context.positions[:, 0], jnp.int32))
        inputs = jnp.take_along_axis(context.inputs, layer[:, None, None, None], axis=2, mode="clip")[:, :, 0]
        gated_inputs = gated(self.activation, self.gate(x), inputs)
        output = self.norm(self.projection(gated_inputs))
        return Result(output, None, shared={_LAYER_NUMBER: layer + 1})
