"""Inputs for each layer: a second, narrow embedding of the token, which every layer mixes into the stream."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.models.layers.cache import Room
from shardax.models.layers.context import Context, Result
from shardax.models.layers.feed_forward import gated
from shardax.models.layers.parts import Parts

_DONE = "per-layer inputs used"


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
        projected = self.norm((self.projection(embedded) * embedded.shape[-1] ** -0.5).reshape(shape))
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

    def state(self, room: Room) -> None:
        """It keeps nothing."""


class GatedInput(nnx.Module):
    """The part that an `InputGate` describes."""

    def __init__(self, spec: InputGate, parts: Parts) -> None:
        self.activation = parts.architecture.activation
        self.gate = parts.project_in(spec.width, None)
        self.projection = parts.project_out(spec.width, None)
        self.norm = parts.norm(parts.architecture.hidden)

    def __call__(self, x: jax.Array, context: Context, state: None) -> Result:
        # The layer's number travels with the stream, so that layers stay alike and can run as a loop.
        done = context.shared.get(_DONE, jnp.zeros_like(context.positions[:, 0], jnp.int32))
        own = jnp.take_along_axis(context.inputs, done[:, None, None, None], axis=2, mode="clip")[:, :, 0]
        output = self.norm(self.projection(gated(self.activation, self.gate(x), own)))
        return Result(output, None, shared={_DONE: done + 1})
