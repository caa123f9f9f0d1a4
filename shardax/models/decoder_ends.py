"""The decoder's embedding, last norm and head, which treat each token alone."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.models.layers.parts import RMSNorm
from shardax.nn.embed import Embed
from shardax.nn.linear import Linear
from shardax.parallel.rows import is_row_wise, on_own_rows, on_own_tokens, over_rows, run_part
from shardax.parallel.token_ids import new_token_ids, with_token_ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """Maps normed hidden states `[..., hidden]` to logits `[..., vocab]`. A tied model's `layer` is its embedding."""

    layer: Embed | Linear
    divisor: float = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})
    temperature: jax.Array | None = None

    def __call__(self, normed: jax.Array) -> jax.Array:
        logits = self.layer.attend(normed) if isinstance(self.layer, Embed) else self.layer(normed)
        logits /= self.divisor
        if self.cap is not None:
            logits = self.cap * jnp.tanh(logits.astype(jnp.float32) / self.cap)
        logits = logits.astype(normed.dtype)
        if self.temperature is None:
            return logits
        return logits.astype(jnp.float32) / self.temperature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Embedding:
    layer: Embed
    scale: float = dataclasses.field(metadata={"static": True})


def embed_tokens(table: Embed, scale: float, tokens: ArrayLike) -> jax.Array:
    """Returns the embeddings `[..., hidden]` of `tokens`, times `scale`."""
    return _by_token(_embed, _Embedding(table, scale), tokens)


def apply_norm(norm: RMSNorm, hidden: jax.Array) -> jax.Array:
    """Returns `norm(hidden)`, for a norm in any layout."""
    return _by_token(_norm, norm, hidden)


def compute_logits(norm: RMSNorm, head: Head, hidden: jax.Array) -> jax.Array:
    """Returns `head(norm(hidden))`, for weights in any layout."""
    token_ids = new_token_ids(head, hidden.shape[:-1])
    return _by_token(_unembed, (norm, head), hidden, token_ids)


def _by_token(
    function: Callable[..., jax.Array], weights: Tree, x: ArrayLike, *others: jax.Array | None
) -> jax.Array:
    """Returns `function(x, *others, weights)`, run on each device's own tokens if the weights are known modules."""

    def run(weights: Tree, *inputs: jax.Array | None) -> jax.Array:
        return run_part(function, *inputs, weights)

    row_wise = is_row_wise(weights)
    token_axes = np.ndim(x)
    if jnp.issubdtype(
        jnp.result_type(x), jnp.floating
    ):  # unlike ids, hidden states end in an axis of features
        token_axes -= 1
    if row_wise and token_axes:
        run = functools.partial(on_own_tokens if token_axes > 1 else on_own_rows, run)
    return over_rows(run, weights, x, *others, row_wise=row_wise)


# `run_part` calls these with the rows first, and traces each once.


def _embed(tokens: jax.Array, embedding: _Embedding) -> jax.Array:
    return embedding.layer(tokens) * embedding.scale


def _norm(hidden: jax.Array, norm: RMSNorm) -> jax.Array:
    return norm(hidden)


def _unembed(hidden: jax.Array, ids: jax.Array | None, weights: tuple[RMSNorm, Head]) -> jax.Array:
    norm, head = weights
    with with_token_ids(head, ids):
        return head(norm(hidden))
