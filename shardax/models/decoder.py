"""The one decoder that every family is built as."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from shardax.errors import ConfigError, ShapeMismatchError
from shardax.layouts.tree_moves import unshard
from shardax.models.architecture import Architecture
from shardax.models.auto_meshes import with_auto_axes
from shardax.models.layers.block import Block, LayerState
from shardax.models.layers.cache import CacheConfig
from shardax.models.layers.context import Context, uncached_context
from shardax.models.layers.feed_forward import Load, balance_loss
from shardax.models.layers.parts import Parts, RMSNorm
from shardax.nn.embed import Embed
from shardax.nn.linear import Linear

AXES = ("vocab", "embed", "heads", "mlp", "experts")


class Decoder(nnx.Module):
    """A causal language model: an embedding, layers of a mixer and a feed-forward, a norm and a head.

    Get one from `sx.load_pretrained` or `sx.models.create`. Its parameters have the axis names `vocab`,
    `embed`, `heads`, `mlp` and `experts`. A tied model has no `lm_head`.

    Attributes:
        architecture: What it computes.
        cache: How `sx.generate` keeps its keys and values.
    """

    def __init__(self, architecture: Architecture, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        parts = Parts(architecture, jnp.dtype(dtype), rngs)
        self.architecture = architecture
        self.cache = CacheConfig()
        self.origin: Any = None  # a `models.origin.Origin`, for `save_pretrained`
        self.embed_tokens = Embed(
            architecture.vocab,
            architecture.hidden,
            param_dtype=parts.dtype,
            embedding_init=parts.initializer,
            embedding_metadata={"axes": ("vocab", "embed")},
            rngs=rngs,
        )
        self.embed_tokens.dtype = None  # type: ignore[assignment]  # follow the table, whatever is loaded
        self.layers = nnx.List([Block(layer, parts) for layer in architecture.layers])
        self.norm = parts.norm(architecture.hidden)
        if not architecture.tied:
            self.lm_head = parts.project_in(architecture.vocab, "vocab")

    @property
    def dtype(self) -> np.dtype:
        """The dtype of activations and logits, which is that of the embedding."""
        return self.embed_tokens.embedding.get_value().dtype

    def __call__(
        self, tokens: ArrayLike, positions: ArrayLike | None = None, segment_ids: ArrayLike | None = None
    ) -> jax.Array:
        """The logits `[batch, time, vocab]` that follow each of `tokens` `[batch, time]`.

        Each run of equal `segment_ids` is a sequence that sees nothing of the others. `positions` count
        from 0 in each sequence unless given. Both are `[batch, time]`, or broadcast to it.
        """
        return self._run(tokens, positions, segment_ids, None, balance=False)[0]

    def with_balance_loss(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The logits, and the routers' load-balancing loss over the tokens where `mask` is true.

        The loss is not yet scaled by a coefficient. It is 0 for a model without experts.
        """
        logits, loss = self._run(tokens, positions, segment_ids, mask, balance=True)
        return logits, loss

    def embed(self, tokens: jax.Array) -> jax.Array:
        """The first residual stream, `[..., hidden]`."""
        return _embed(self.embed_tokens, tokens, self.architecture.embedding_scale)

    def unembed(self, hidden: jax.Array) -> jax.Array:
        """The logits `[..., vocab]` of the last residual stream."""
        head = self.embed_tokens if self.architecture.tied else self.lm_head
        return _unembed(self.norm, head, hidden, self.architecture.logit_divisor)

    def _run(
        self, tokens: Any, positions: Any, segment_ids: Any, mask: Any, *, balance: bool
    ) -> tuple[jax.Array, ...]:
        if isinstance(jax.tree.leaves(self.norm)[0], jax.ShapeDtypeStruct):
            raise ConfigError("This model has only shapes. Load its weights, or call it under eval_shape.")
        tokens = checked_tokens(tokens, self.architecture.vocab)
        given = {"positions": positions, "segment_ids": segment_ids, "mask": mask}
        beside = [_checked_beside(tokens, name, array) for name, array in given.items()]
        forward, ranks = (_logits_and_loss, (3, 0)) if balance else (_logits, (3,))
        return with_auto_axes(forward, ranks, self, tokens, *beside)


def rectangular(values: Any, name: str) -> Any:
    """`values` as an array, on the host unless it is JAX's already."""
    try:
        return values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError as error:
        raise ShapeMismatchError(f"The rows of {name} differ in length. Pad them at the end.") from error


def checked_tokens(tokens: Any, vocab: int) -> Any:
    """`tokens` as an array, if they are `[batch, time]` integers and, unless traced, in `vocab`."""
    tokens = rectangular(tokens, "tokens")
    if tokens.ndim != 2 or 0 in tokens.shape:
        raise ShapeMismatchError(
            f"Tokens must be [batch, time] with at least one of each, but have shape {tokens.shape}."
        )
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ConfigError(f"Tokens must be integer ids, but are {tokens.dtype}. Use the model's tokenizer.")
    if isinstance(tokens, jax.core.Tracer) or not getattr(tokens, "is_fully_addressable", True):
        return tokens
    seen = np.asarray(tokens)
    if (outside := seen[(seen < 0) | (seen >= vocab)]).size:
        raise ConfigError(
            f"Token {outside[0]} is outside the vocabulary, 0 to {vocab - 1}. Use the model's tokenizer."
        )
    return tokens if isinstance(tokens, jax.Array) else seen.astype(np.int32)


def _checked_beside(tokens: jax.Array, name: str, array: Any) -> Any:
    if array is None:
        return None
    array = rectangular(array, name)
    # transformers takes its attention mask where we take positions, and a mask of booleans gives that away.
    if name != "mask" and array.dtype.kind not in ("iu" if name == "positions" else "iub"):
        raise ConfigError(f"{name} must be integers, but are {array.dtype}.")
    if array.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1])):
        raise ShapeMismatchError(f"{name} has shape {array.shape}, but the tokens have {tokens.shape}.")
    return array


def _stream(model: Decoder, tokens: jax.Array, *beside: Any) -> tuple[jax.Array, list[Load]]:
    context = uncached_context(tokens, *beside)
    hidden, loads = model.embed(tokens), []
    for block in model.layers:
        hidden, _, load = run_block(block, hidden, context, None)
        loads += [] if load is None else [load]
    return hidden, loads


def _logits(model: Decoder, tokens: jax.Array, *beside: Any) -> tuple[jax.Array, ...]:
    return (model.unembed(_stream(model, tokens, *beside)[0]),)


def _logits_and_loss(model: Decoder, tokens: jax.Array, *beside: Any) -> tuple[jax.Array, ...]:
    hidden, loads = _stream(model, tokens, *beside)
    return model.unembed(hidden), balance_loss(loads)


@jax.jit
def run_block(
    block: Block, hidden: jax.Array, context: Context, state: LayerState | None
) -> tuple[jax.Array, LayerState | None, Load | None]:
    """Runs one layer. Layers of one kind share a trace, and a compiled program when called eagerly."""
    return unshard(block)(hidden, context, state)


@functools.partial(jax.jit, static_argnums=2)
def _embed(embedding: Embed, tokens: jax.Array, scale: float) -> jax.Array:
    return unshard(embedding)(tokens) * scale


@functools.partial(jax.jit, static_argnums=3)
def _unembed(norm: RMSNorm, head: Embed | Linear, hidden: jax.Array, divisor: float) -> jax.Array:
    normed, head = unshard(norm)(hidden), unshard(head)
    logits = head.attend(normed) if isinstance(head, Embed) else head(normed)
    return (logits / divisor).astype(hidden.dtype)
