"""The one decoder that every family is built as."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from shardax.errors import ConfigError
from shardax.kernels.problems import Choice
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.auto_axes import with_auto_axes
from shardax.models.architecture import Architecture
from shardax.models.expert_parallel import with_experts_in_place
from shardax.models.layers.block import Block, LayerState, Stream
from shardax.models.layers.cache import CacheConfig
from shardax.models.layers.context import Context
from shardax.models.layers.parts import Parts, RMSNorm
from shardax.models.layers.routed import Load, balance_loss
from shardax.models.token_rows import (
    Given,
    arranged,
    as_given,
    at_last_token,
    checked_rows,
    rectangular,
    wary_of_masks,
    without_padding,
)
from shardax.nn.adapter import advance_dropout
from shardax.nn.embed import Embed
from shardax.nn.linear import Linear
from shardax.parallel.layer_lists import apply_layers
from shardax.parallel.layer_shards import LayerShards
from shardax.parallel.origins import remembering
from shardax.parallel.recompute import Recompute
from shardax.training.token_scores import log_probs

AXES = ("vocab", "embed", "heads", "mlp", "experts")


class Decoder(nnx.Module):
    """A causal language model: an embedding, layers of a mixer and a feed-forward, a norm and a head.

    Get one from `sx.load_pretrained` or `sx.models.create`. Its parameters have the axis names `vocab`,
    `embed`, `heads`, `mlp` and `experts`. A tied model has no `lm_head`, and one from
    `sx.models.with_head` has `score` in its place.

    Attributes:
        architecture: What it computes.
        cache: How `sx.generate` keeps its keys and values.
        recompute: What the backward pass computes again: "full", "selective", "none" or "offload", as for
            `sx.apply_layers`.
        attention: None takes the fastest kernel that applies. "blockwise", "cudnn" or "splash" insists.
    """

    recompute: Recompute = "full"
    attention: str | None = None

    def __init__(self, architecture: Architecture, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        parts = Parts(architecture, jnp.dtype(dtype), rngs)
        self.architecture = architecture
        self.cache = CacheConfig()
        self.origin: Any = None  # a `models.origin.Origin`, for `save_pretrained`
        self.embed_tokens = parts.embedding(architecture.hidden, "embed")
        if architecture.stem is not None:
            setattr(self, architecture.stem.name, architecture.stem.build(parts))
        self.layers = nnx.List([Block(layer, parts) for layer in architecture.layers])
        self.norm = parts.norm(architecture.hidden)
        if architecture.labels:
            self.score = parts.project_in(len(architecture.labels), None)
        elif not architecture.tied:
            self.lm_head = parts.project_in(architecture.vocab, "vocab")

    @property
    def dtype(self) -> np.dtype:
        """The dtype of activations and logits, which is that of the embedding."""
        return self.embed_tokens.embedding.get_value().dtype

    @on_own_mesh
    @wary_of_masks
    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        attention_mask: ArrayLike | None = None,
    ) -> jax.Array:
        """The logits `[batch, time, vocab]` that follow each of `tokens` `[batch, time]`.

        Each run of equal `segment_ids` is a sequence that sees nothing of the others. `positions` count
        from 0 in each sequence unless given. `attention_mask` is 0 for padding, which may stand anywhere and
        have any id: the other tokens come out as if it were not there. Each is `[batch, time]`, or broadcasts.
        """
        given = Given(positions, segment_ids, attention_mask=attention_mask)
        return self.unembed(self._stream(tokens, given)[0])

    @on_own_mesh
    def hidden_states(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
    ) -> jax.Array:
        """What the head takes, `[batch, time, hidden]`: the last layer's output after the last norm."""
        given = Given(positions, segment_ids, attention_mask=attention_mask)
        return self._normed(self._stream(tokens, given)[0])

    @on_own_mesh
    def log_probs(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        segment_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        with_balance_loss: bool = False,
        mask: ArrayLike | None = None,
    ) -> Any:
        """float32 `[batch, time]`: the log-probability that `targets[b, t]` follows `tokens[b, t]`.

        It holds one block of logits at a time. A negative target, such as -100, gives zero, as does padding.
        `with_balance_loss` adds the second result of the method of that name, over the tokens in `mask`.
        """
        if mask is not None and not with_balance_loss:
            raise ConfigError(
                "`mask` is for the balance loss only. To ignore a token, give it the target -100. "
                "For padding, pass `attention_mask=`."
            )
        require_language_model(self, "log_probs")
        hidden, loads = self._stream(tokens, Given(positions, segment_ids, mask, attention_mask))
        targets = without_padding(rectangular(targets, "targets"), attention_mask, self.architecture.vocab)
        scores = log_probs(self._head(), self._normed(hidden), targets)
        return (scores, balance_loss(loads)) if with_balance_loss else scores

    @on_own_mesh
    @wary_of_masks
    def with_balance_loss(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        *,
        attention_mask: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The logits, and the routers' load-balancing loss over the tokens where `mask` is true.

        The loss is not yet scaled by a coefficient. It is 0 for a model without experts. Padding never counts.
        """
        hidden, loads = self._stream(tokens, Given(positions, segment_ids, mask, attention_mask))
        return self.unembed(hidden), balance_loss(loads)

    @on_own_mesh
    def classify(self, tokens: ArrayLike, *, attention_mask: ArrayLike | None = None) -> jax.Array:
        """The scores `[batch, labels]` of a model from `sx.models.with_head`, at each row's last token.

        As in transformers, the config's padding token is never that one. Calling the model scores every token.
        """
        if not self.architecture.labels:
            raise ConfigError(
                "This model predicts tokens. Give it a head of labels with sx.models.with_head."
            )
        hidden = self._stream(tokens, Given(attention_mask=attention_mask))[0]
        beside = (None if array is None else rectangular(array, "") for array in (tokens, attention_mask))
        last = with_auto_axes(at_last_token, hidden, *beside, self.architecture.pad_token)[0]
        return self.unembed(last)

    def explain_attention(
        self, *, packed: bool = False, dtype: DTypeLike | None = None, layer: int | None = None
    ) -> Choice:
        """The kernel that attention over whole rows takes on the default device, and why.

        Args:
            packed: Whether the rows have `segment_ids`.
            dtype: The activations' dtype if it is not the model's, as under a `gather_dtype`.
            layer: By default the first that has attention.
        """
        mixers = enumerate(spec.mixer for spec in self.architecture.layers)
        specs: dict[int, Any] = {index: mixer for index, mixer in mixers if hasattr(mixer, "explain")}
        if (spec := specs.get(min(specs, default=0) if layer is None else layer)) is None:
            raise ConfigError(f"Layer {layer or 0} has no attention. These have: {list(specs)}.")
        return spec.explain(self.dtype if dtype is None else dtype, packed, self.attention)

    @on_own_mesh
    def embed(self, tokens: jax.Array) -> jax.Array:
        """The first residual stream, `[..., hidden]`."""
        return with_auto_axes(_embed, tokens, self.embed_tokens, self.architecture.embedding_scale)[0]

    def _started(self, tokens: jax.Array, context: Context) -> tuple[Stream, Context]:
        """What the first layer takes."""
        hidden, stem = self.embed(tokens), self.architecture.stem
        if stem is not None:
            inputs = with_auto_axes(_stem, hidden, getattr(self, stem.name), tokens)[0]
            context = dataclasses.replace(context, inputs=inputs)
        return Stream(hidden, {}), context

    @on_own_mesh
    def unembed(self, hidden: jax.Array) -> jax.Array:
        """The logits `[..., vocab]` of the last residual stream."""
        return with_auto_axes(_unembed, hidden, self.norm, self._head())[0]

    def _head(self) -> "_Head":
        if self.architecture.labels:
            return _Head(self.score, 1.0, None)
        head = self.embed_tokens if self.architecture.tied else self.lm_head
        return _Head(head, self.architecture.logit_divisor, self.architecture.logit_cap)

    def _normed(self, hidden: jax.Array) -> jax.Array:
        return with_auto_axes(_norm, hidden, self.norm)[0]

    def _stream(self, tokens: Any, given: Given) -> tuple[jax.Array, list[Load]]:
        """The last residual stream, and each router's load."""
        if isinstance(jax.tree.leaves(self.norm)[0], jax.ShapeDtypeStruct):
            raise ConfigError("This model has only shapes. Load its weights, or call it under eval_shape.")
        advance_dropout(self)
        vocab = self.architecture.vocab
        rows = with_auto_axes(arranged, *checked_rows(tokens, given, vocab), vocab)[0]
        context = dataclasses.replace(rows.context, attention=self.attention)
        with remembering():
            stream, context = self._started(rows.tokens, context)
            stream, loads = apply_layers(
                lambda block, stream: with_auto_axes(_layer, stream.hidden, stream.shared, block, context),
                map(with_experts_in_place, self.layers),
                stream,
                recompute=self.recompute,
                has_aux=True,
            )
        return with_auto_axes(as_given, stream.hidden, rows)[0], [load for each in loads for load in each]


def require_language_model(model: Decoder, job: str) -> None:
    """Raises if the head of `model` scores labels."""
    if model.architecture.labels:
        raise ConfigError(
            f"{job} needs a head that predicts tokens, but this model's scores labels. Use `model.classify`."
        )


@jax.jit
def run_block(
    block: Block, stream: Stream, context: Context, state: LayerState
) -> tuple[Stream, LayerState, list[Load]]:
    """Runs one layer. Layers of one kind share a trace, and a compiled program when called eagerly."""
    return LayerShards.of(block).whole()(stream, context, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Head:
    layer: Embed | Linear
    divisor: float = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})

    def __call__(self, normed: jax.Array) -> jax.Array:
        logits = self.layer.attend(normed) if isinstance(self.layer, Embed) else self.layer(normed)
        logits /= self.divisor
        if self.cap is not None:
            logits = self.cap * jnp.tanh(logits.astype(jnp.float32) / self.cap)
        return logits.astype(normed.dtype)


# The steps of a call, as `with_auto_axes` takes them.


def _embed(tokens: jax.Array, embedding: Embed, scale: float) -> tuple[jax.Array, None]:
    return embedding(tokens) * scale, None


def _stem(hidden: jax.Array, stem: Any, tokens: jax.Array) -> tuple[Any, None]:
    return stem(tokens, hidden), None


def _layer(hidden: jax.Array, shared: Any, block: Block, context: Context) -> tuple[Stream, list[Load]]:
    stream, _, loads = block(Stream(hidden, shared), context)
    return stream, loads


def _norm(hidden: jax.Array, norm: RMSNorm) -> tuple[jax.Array, None]:
    return norm(hidden), None


def _unembed(hidden: jax.Array, norm: RMSNorm, head: _Head) -> tuple[jax.Array, None]:
    return head(norm(hidden)), None
