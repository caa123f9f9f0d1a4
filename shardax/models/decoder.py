"""The decoder that every family is built as, and the calls that it offers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.kernels.problems import Choice
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.models.architecture import Architecture
from shardax.models.decoder_ends import Head, apply_norm, compute_logits, embed_tokens
from shardax.models.layer_stack import run_layers, run_layers_arranged
from shardax.models.layers.block import Block
from shardax.models.layers.cache import CacheConfig
from shardax.models.layers.parts import Parts
from shardax.models.layers.routed import balance_loss, expert_load
from shardax.models.token_rows import (
    TokenInputs,
    as_arranged,
    as_given,
    at_last_token,
    checked_temperature,
    rectangular,
    without_padding,
)
from shardax.parallel.recompute import Recompute, keeps_logits
from shardax.parallel.rows import (
    run_part,
)
from shardax.planning.export_schemes import dense_for_readers
from shardax.quant.formats import Format
from shardax.training.token_scores import checked_targets, log_probs

AXES = ("vocab", "embed", "heads", "mlp", "experts")


class Decoder(nnx.Module):
    """A causal language model: an embedding, layers of a mixer and a feed-forward, a norm and a head.

    Get one from `sx.load_pretrained` or `sx.models.create`. Its parameters have the axis names `vocab`,
    `embed`, `heads`, `mlp` and `experts`. A tied model has no `lm_head`, and one from
    `sx.models.with_head` has `score` in its place.

    Attributes:
        architecture: What it computes.
        cache: How `sx.generate` keeps its keys and values.
        recompute: What the backward pass computes again, as for `sx.apply_layers`.
        attention: The attention kernel: "blockwise", "cudnn" or "splash". None takes the fastest that applies.
        deterministic: Whether a model whose config asks for dropout may train without it. `eval` sets it too.
    """

    recompute: Recompute = "full"
    attention: str | None = None
    precise_layers = ("lm_head", "score")  # which `sx.nn.with_fp8` leaves alone

    def __init__(self, architecture: Architecture, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        parts = Parts(architecture, jnp.dtype(dtype), rngs)
        self.architecture = architecture
        self.cache = CacheConfig()
        if architecture.noise:  # in other models, `eval` would only change the tree's structure
            self.deterministic = False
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
    def __call__(
        self,
        tokens: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns the logits `[batch, time, vocab]` that follow each of `tokens` `[batch, time]`.

        A row may hold several documents, which see nothing of each other. Each of the other arguments is
        `[batch, time]`, or broadcasts.

        Args:
            positions: By default they count from 0 in each document. Without `segment_ids`, a new document
                starts wherever they do not rise.
            segment_ids: Each run of equal ids is a document.
            attention_mask: 0 for padding, which may stand anywhere and have any id: the other tokens come out as if
                it were not there. Runs of other numbers, such as 1, 1, 2, 2, are documents.
            inputs_embeds: `[batch, time, hidden]`, in the place of `model.embed(tokens)`. `tokens` may then be None.
        """
        inputs = TokenInputs(positions, segment_ids, attention_mask=attention_mask)
        hidden, _ = run_layers(self, tokens, inputs, inputs_embeds)
        return self.unembed(hidden)

    @on_own_mesh
    def hidden_states(
        self,
        tokens: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns what the head takes, `[batch, time, hidden]`: the last layer's output after the last norm."""
        inputs = TokenInputs(positions, segment_ids, attention_mask=attention_mask)
        hidden, _ = run_layers(self, tokens, inputs, inputs_embeds)
        return apply_norm(self.norm, hidden)

    @on_own_mesh
    def log_probs(
        self,
        tokens: ArrayLike | None,
        targets: ArrayLike,
        segment_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
        temperature: ArrayLike | None = None,
        with_balance_loss: bool = False,
        with_expert_load: bool = False,
        mask: ArrayLike | None = None,
    ) -> Tree:
        """Returns the log-probability that `targets[b, t]` follows `tokens[b, t]`, as float32 `[batch, time]`.

        It holds one block of logits at a time. A negative target, such as -100, gives zero, as does padding.

        Args:
            temperature: Divides the logits, as it does in `sx.models.sample`.
            with_balance_loss: Also returns the routers' load-balancing loss, so that the result is a tuple.
            with_expert_load: Also returns, last, how many tokens each expert took: int32 `[routers, experts]`.
            mask: The tokens that count for the balance loss and the load. Padding never does.
        """
        if mask is not None and not (with_balance_loss or with_expert_load):
            raise ConfigError(
                "`mask` is for the balance loss and the experts' load. To ignore a token, give it the target -100. "
                "For padding, pass `attention_mask=`."
            )
        require_language_model(self, "log_probs")
        inputs = TokenInputs(positions, segment_ids, mask, attention_mask)
        hidden, rows, loads = run_layers_arranged(self, tokens, inputs, inputs_embeds)
        targets = without_padding(rectangular(targets, "targets"), attention_mask, self.architecture.vocab)
        targets = checked_targets(targets, hidden.shape[:-1], self.architecture.vocab)
        normed = apply_norm(self.norm, hidden)
        # Reordering the targets and the scores costs far less than reordering the hidden states.
        targets = run_part(as_arranged, targets, rows)
        head = dataclasses.replace(self._head(), temperature=checked_temperature(temperature))
        scores = log_probs(head, normed, targets, keep_logits=keeps_logits(self.recompute))
        scores = run_part(as_given, scores, rows)

        results = [scores]
        if with_balance_loss:
            results.append(balance_loss(loads))
        if with_expert_load:
            results.append(expert_load(loads))
        return tuple(results) if len(results) > 1 else scores

    @on_own_mesh
    def with_balance_loss(
        self,
        tokens: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the logits, and the routers' load-balancing loss over the tokens where `mask` is true.

        The loss is not yet scaled by a coefficient. It is 0 for a model without experts. Padding never counts.
        """
        inputs = TokenInputs(positions, segment_ids, mask, attention_mask)
        hidden, loads = run_layers(self, tokens, inputs, inputs_embeds)
        return self.unembed(hidden), balance_loss(loads)

    @on_own_mesh
    def classify(self, tokens: ArrayLike, *, attention_mask: ArrayLike | None = None) -> jax.Array:
        """Returns the scores `[batch, labels]` of a model from `sx.models.with_head`, at each row's last token.

        As in transformers, the config's padding token is skipped. To score every token, call the model.
        """
        if not self.architecture.labels:
            raise ConfigError(
                "This model predicts tokens. Give it a head of labels with sx.models.with_head."
            )
        hidden, _ = run_layers(self, tokens, TokenInputs(attention_mask=attention_mask))
        tokens = rectangular(tokens, "tokens")
        if attention_mask is not None:
            attention_mask = rectangular(attention_mask, "attention_mask")
        last = run_part(at_last_token, hidden, tokens, attention_mask, self.architecture.pad_token)
        return self.unembed(last)

    def left_dense_by(self, formats: Sequence[Format]) -> tuple[str, ...]:
        """Returns globs of the weights that stay dense in these `formats`, since readers of the export need that."""
        return dense_for_readers(formats, getattr(self.origin, "config", {}))

    def explain_attention(
        self, *, packed: bool = False, dtype: DTypeLike | None = None, layer: int | None = None
    ) -> Choice:
        """Returns the kernel that attention over whole rows takes on the default device, and why.

        Args:
            packed: Whether the rows have `segment_ids`.
            dtype: The activations' dtype if it is not the model's, as under a `gather_dtype`.
            layer: By default the first that has attention.
        """
        explainers = {}
        for index, spec in enumerate(self.architecture.layers):
            if hasattr(spec.mixer, "explain"):
                explainers[index] = spec.mixer.explain
        chosen = min(explainers, default=0) if layer is None else layer
        if chosen not in explainers:
            raise ConfigError(f"Layer {chosen} has no attention. These have: {list(explainers)}.")
        return explainers[chosen](self.dtype if dtype is None else dtype, packed, self.attention)

    @on_own_mesh
    def embed(self, tokens: ArrayLike) -> jax.Array:
        """Returns the embeddings `[..., hidden]` of `tokens`, as the first layer takes them."""
        return embed_tokens(self.embed_tokens, self.architecture.embedding_scale, tokens)

    @on_own_mesh
    def unembed(self, hidden: jax.Array) -> jax.Array:
        """Returns the logits `[..., vocab]` for the last layer's output. It applies the last norm and the head."""
        return compute_logits(self.norm, self._head(), hidden)

    def _head(self) -> Head:
        if self.architecture.labels:
            return Head(self.score, divisor=1.0, cap=None)
        layer = self.embed_tokens if self.architecture.tied else self.lm_head
        return Head(layer, self.architecture.logit_divisor, self.architecture.logit_cap)


def require_language_model(model: Decoder, job: str) -> None:
    """Raises if the head of `model` scores labels."""
    if model.architecture.labels:
        raise ConfigError(
            f"{job} needs a head that predicts tokens, but this model's scores labels. Use `model.classify`."
        )
