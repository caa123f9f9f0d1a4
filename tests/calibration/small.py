"""Small models and rows on which calibration has something to find."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import shardax as sx
from shardax.layouts.trees import flatten

LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "tie_word_embeddings": True,
}
MIXTRAL = LLAMA | {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}


def correlated(rows, *shape, seed=0):
    """Normal values of which a few directions carry most, as in real activations."""
    width = int(np.prod(shape[-1:]))
    mixing = np.random.default_rng(0).normal(size=(width, width)) * 0.8 ** np.arange(width)[:, None]
    return (np.random.default_rng(seed).normal(size=(rows, *shape)) @ mixing).astype(np.float32)


@functools.cache
def llama():
    return decoder(LLAMA)


def decoder(config):
    """A model whose weights have such directions, so that its activations do."""
    leaves, rebuild = flatten(sx.models.abstract(config))
    values = [
        0.1 * correlated(*leaf.shape, seed=seed) if len(leaf.shape) > 1 else np.ones(leaf.shape, np.float32)
        for seed, leaf in enumerate(leaves)
    ]
    return rebuild(list(map(jnp.asarray, values)))


def tokens(rows, seed=0):
    return np.random.default_rng(seed).integers(64, size=(rows, 16), dtype=np.int32)


_call = jax.jit(lambda model, inputs: model(inputs))


def error(packed, dense, inputs):
    """The squared error of the outputs, relative to theirs. Both run one compiled program."""
    want = np.asarray(_call(dense, inputs))
    return np.square(np.asarray(_call(sx.dequantize(packed), inputs)) - want).sum() / np.square(want).sum()
