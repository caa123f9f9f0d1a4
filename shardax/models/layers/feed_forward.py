"""The gated feed-forward that every token takes."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.kept import costly
from shardax.models.layers.cache import CacheSpace
from shardax.models.layers.context import Context, Result
from shardax.models.layers.parts import ACTIVATIONS, Parts
from shardax.nn.together import linears_together
from shardax.parallel.token_blocks import in_token_blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense:
    """A gated feed-forward: `down(activation(gate(x)) * up(x))`.

    Attributes:
        width: The outputs of `gate` and of `up`.
        bias: Whether the three projections have biases.
    """

    name: ClassVar[str] = "mlp"

    width: int
    bias: bool = False

    def build(self, parts: Parts) -> "DenseFeedForward":
        """Returns its module."""
        return DenseFeedForward(self, parts)

    def state(self, space: CacheSpace) -> None:
        """Returns None, since it keeps nothing between steps."""


def gated(activation: str, gate: jax.Array, up: jax.Array) -> jax.Array:
    """Returns `activation(gate) * up`, computed in float32."""
    return (ACTIVATIONS[activation](gate.astype(jnp.float32)) * up.astype(jnp.float32)).astype(up.dtype)


class DenseFeedForward(nnx.Module):
    """The feed-forward that a `Dense` describes."""

    def __init__(self, spec: Dense, parts: Parts) -> None:
        self.activation = parts.architecture.activation
        self.gate_proj = parts.project_in(spec.width, "mlp", spec.bias)
        self.up_proj = parts.project_in(spec.width, "mlp", spec.bias)
        self.down_proj = parts.project_out(spec.width, "mlp", spec.bias)

    def __call__(self, x: jax.Array, context: Context, state: None) -> Result:
        return Result(self.transform(x), None)

    def transform(self, x: jax.Array) -> jax.Array:
        """Returns the output for `x` `[..., hidden]`, computed a block of tokens at a time."""
        return in_token_blocks(DenseFeedForward._of_block, self, self.up_proj.out_features, x)

    def _of_block(self, x: jax.Array) -> jax.Array:
        gate, up = map(costly, linears_together((self.gate_proj, self.up_proj), x))
        return self.down_proj(gated(self.activation, gate, up))
