"""A user's model of stock Flax layers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import shardax as sx
from shardax.layouts.trees import flatten

TOKENS = np.arange(24).reshape(6, 4) % 20


def _normal(key, shape, dtype):
    """Spares the tests a compile of JAX's generator for each shape."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.1, shape), dtype)


class Stock(nnx.Module):
    """An embedding that is also the head, two linears that share a kernel, a norm and stacked experts."""

    def __init__(self):
        rngs = nnx.Rngs(0)

        def named(*axes):
            return {"kernel_init": _normal, "kernel_metadata": {"axes": axes}, "rngs": rngs}

        axes = {"axes": ("vocab", "embed")}
        self.embed = nnx.Embed(20, 64, embedding_init=_normal, embedding_metadata=axes, rngs=rngs)
        self.up = nnx.Linear(64, 128, bias_init=_normal, **named("embed", "mlp"))
        self.twin = nnx.Linear(64, 128, use_bias=False, **named())
        self.twin.kernel = self.up.kernel
        self.norm = nnx.LayerNorm(128, rngs=rngs)
        self.down = nnx.Linear(128, 64, **named("mlp", "embed"))
        self.experts = sx.nn.Experts(2, 64, 64, **named("experts", None, None))

    def __call__(self, tokens):
        x = self.embed(tokens).reshape(-1, 64)
        x = self.down(self.norm(self.up(x) * jax.nn.sigmoid(self.twin(x))))
        return self.embed.attend(self.experts(x, jnp.array([1, len(x) - 1])))


def with_dequantized_weights(dense, packed):
    """The stock layers of `dense` around the values that `packed` stands for."""
    values = [leaf.value for leaf in flatten(sx.unshard(packed))[0]]
    return flatten(dense)[1]([sx.dequantize(v) if isinstance(v, sx.PackedArray) else v for v in values])


def packed_paths(tree):
    return {leaf.path for leaf in flatten(tree)[0] if isinstance(leaf.value, sx.PackedArray)}
