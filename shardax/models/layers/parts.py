"""The small layers that mixers and feed-forwards are made of, each with its axis names."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shardax.models.architecture import Architecture
from shardax.nn.embed import Embed
from shardax.nn.experts import Experts
from shardax.nn.linear import Linear

AxisNames = tuple[str | None, ...]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """Returns `x` in float32, scaled to a root mean square of one along its last axis."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    """Scales the last axis to a root mean square of one, then by `offset + scale`, in float32."""

    def __init__(self, features: int, epsilon: float, offset: float, dtype: np.dtype) -> None:
        self.epsilon = epsilon
        self.offset = offset
        self.scale = nnx.Param(jnp.full(features, 1 - offset, dtype), axes=(None,))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = unit_rms(x, self.epsilon)
        gain = self.offset + self.scale[...].astype(jnp.float32)
        return (wide * jnp.expand_dims(gain, range(x.ndim - 1))).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes freshly initialised layers for one decoder. They can be laid out, packed and adapted."""

    architecture: Architecture
    dtype: np.dtype
    rngs: nnx.Rngs

    @property
    def initializer(self) -> nnx.Initializer:
        return nnx.initializers.normal(self.architecture.init_deviation)

    def project_in(self, features: int, axis: str | None, bias: bool = False) -> Linear:
        """Returns a linear layer from the residual stream to `features`, whose axis is named `axis`."""
        return self.linear(self.architecture.hidden, features, ("embed", axis), bias)

    def project_out(self, features: int, axis: str | None, bias: bool = False) -> Linear:
        """Returns a linear layer from `features`, whose axis is named `axis`, back to the residual stream."""
        return self.linear(features, self.architecture.hidden, (axis, "embed"), bias)

    def experts(self, count: int, inputs: int, outputs: int, axes: AxisNames, bias: bool = False) -> Experts:
        """Returns a stack of `count` kernels `[inputs, outputs]`, whose axes have these names."""
        return Experts(
            count,
            inputs,
            outputs,
            param_dtype=self.dtype,
            kernel_init=self.initializer,
            kernel_metadata={"axes": ("experts", *axes)},
            use_bias=bias,
            bias_metadata={"axes": ("experts", axes[-1])},
            rngs=self.rngs,
        )

    def norm(self, features: int, offset: float | None = None, epsilon: float | None = None) -> RMSNorm:
        """Returns an RMS norm, by default with the decoder's offset and epsilon."""
        offset = self.architecture.norm_offset if offset is None else offset
        return RMSNorm(features, epsilon or self.architecture.norm_epsilon, offset, self.dtype)

    def embedding(self, features: int, axis: str | None) -> Embed:
        """Returns an embedding with `features` for each token, whose axis is named `axis`."""
        embedding = Embed(
            self.architecture.vocab,
            features,
            param_dtype=self.dtype,
            embedding_init=self.initializer,
            embedding_metadata={"axes": ("vocab", axis)},
            rngs=self.rngs,
        )
        embedding.dtype = None  # type: ignore[assignment]  # follow the table, whatever is loaded
        return embedding

    def linear(self, inputs: int, outputs: int, axes: AxisNames, bias: bool = False) -> Linear:
        """Returns a linear layer with a kernel `[inputs, outputs]`, whose axes have these names."""
        return Linear(
            inputs,
            outputs,
            use_bias=bias,
            param_dtype=self.dtype,
            kernel_init=self.initializer,
            kernel_metadata={"axes": axes},
            bias_metadata={"axes": axes[1:]},
            rngs=self.rngs,
        )
