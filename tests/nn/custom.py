"""A model of custom modules, which hold and read their weights in the ways that Tunix and others do."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

TOKENS = np.arange(12).reshape(3, 4)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng((seed, *shape)).normal(0, 0.2, shape), jnp.float32)


class Einsum(nnx.Module):
    def __init__(self, einsum_str, *shape):
        self.einsum_str = einsum_str
        self.w = nnx.Param(normal(*shape))

    def __call__(self, x):
        return jnp.einsum(self.einsum_str, x, self.w[...])


class Embedder(nnx.Module):
    def __init__(self):
        self.input_embedding = nnx.Param(normal(12, 32))

    def encode(self, tokens):
        return self.input_embedding[(tokens,)]

    def decode(self, x):
        return jnp.dot(x, self.input_embedding.T)


class RMSNorm(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones((4, 8)))

    def __call__(self, x):
        return x * self.w[...]


class Custom(nnx.Module):
    def __init__(self):
        self.embedder = Embedder()
        self.token = nnx.Param(normal(1, 1, 32))
        self.q_proj = Einsum("BTD,DNH->BTNH", 32, 4, 8)
        self.q_norm = RMSNorm()
        self.kv_proj = Einsum("BSD,CKDH->CBSKH", 2, 4, 32, 8)
        self.o_proj = Einsum("BTNH,NHD->BTD", 4, 8, 32)
        self.stock = nnx.Einsum(
            "btd,dnh->btnh", (32, 2, 16), kernel_init=lambda _, shape, dtype: normal(*shape), rngs=nnx.Rngs(0)
        )
        self.heads = nnx.Param(normal(32, 2, 16, seed=1))
        self.mixers = nnx.List([nnx.Param(normal(32, 32))])
        self.up = nnx.Param(normal(2, 32, 64))
        self.down = nnx.Param(normal(2, 64, 32))

    def __call__(self, tokens):
        x = self.embedder.encode(tokens) + self.token[...]
        keys, values = self.kv_proj(x)
        x += self.o_proj(jax.nn.dot_product_attention(self.q_norm(self.q_proj(x)), keys, values))
        x += (self.stock(x) + jnp.einsum("btd,dnh->btnh", x, self.heads.get_value())).reshape(x.shape)
        x += x @ self.mixers[0]
        for expert in range(2):
            x += 0.3 * jnp.tanh(x @ self.up[expert]) @ self.down.astype(x.dtype)[expert]
        return self.embedder.decode(x)
