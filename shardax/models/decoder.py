"""The one decoder that every family is built as."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from shardax.errors import ConfigError, TrainingError
from shardax.kernels.problems import Choice
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.models.architecture import Architecture
from shardax.models.layers.block import Block, LayerState, Stream
from shardax.models.layers.cache import CacheConfig
from shardax.models.layers.context import Context
from shardax.models.layers.expert_routes import Spread
from shardax.models.layers.parts import Parts, RMSNorm
from shardax.models.layers.routed import Load, RoutedFeedForward, balance_loss, expert_load
from shardax.models.noise import without_gradient
from shardax.models.token_rows import (
    Arranged,
    TokenInputs,
    arranged,
    arranged_embeddings,
    as_arranged,
    as_given,
    at_last_token,
    checked_embeddings,
    checked_rows,
    checked_temperature,
    marked_after_bad_ids,
    rectangular,
    without_padding,
)
from shardax.nn.embed import Embed
from shardax.nn.linear import Linear
from shardax.parallel.calls import TreeArrays
from shardax.parallel.layer_lists import apply_layers
from shardax.parallel.marks import own_share
from shardax.parallel.recompute import Recompute, keeps_logits
from shardax.parallel.roles import current_roles, is_on_one_device
from shardax.parallel.rows import (
    can_split,
    is_row_wise,
    on_own_rows,
    on_own_tokens,
    on_whole_rows,
    over_rows,
    run_part,
)
from shardax.parallel.token_ids import new_token_ids, with_token_ids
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
        attention: None takes the fastest kernel that applies. "blockwise", "cudnn" or "splash" insists.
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
        given = TokenInputs(positions, segment_ids, attention_mask=attention_mask)
        return self.unembed(self._stream(tokens, given, inputs_embeds)[0])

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
        given = TokenInputs(positions, segment_ids, attention_mask=attention_mask)
        return _by_token(_norm, self.norm, self._stream(tokens, given, inputs_embeds)[0])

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
    ) -> Any:
        """float32 `[batch, time]`: the log-probability that `targets[b, t]` follows `tokens[b, t]`.

        It holds one block of logits at a time. A negative target, such as -100, gives zero, as does padding.

        Args:
            temperature: Divides the logits, as it does in `sx.models.sample`.
            with_balance_loss: Adds the second result of the method of that name.
            with_expert_load: Adds, as the last result, how many tokens each expert took: int32 `[routers, experts]`.
            mask: The tokens that count for those two. Padding never does.
        """
        if mask is not None and not (with_balance_loss or with_expert_load):
            raise ConfigError(
                "`mask` is for the balance loss and the experts' load. To ignore a token, give it the target -100. "
                "For padding, pass `attention_mask=`."
            )
        require_language_model(self, "log_probs")
        given = TokenInputs(positions, segment_ids, mask, attention_mask)
        hidden, rows, loads = self._arranged_stream(tokens, given, inputs_embeds)
        targets = without_padding(rectangular(targets, "targets"), attention_mask, self.architecture.vocab)
        # Targets and scores change their order in the place of the hidden states, which are far larger.
        targets = checked_targets(targets, hidden.shape[:-1], self.architecture.vocab)
        normed = _by_token(_norm, self.norm, hidden)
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
        hidden, loads = self._stream(
            tokens, TokenInputs(positions, segment_ids, mask, attention_mask), inputs_embeds
        )
        return self.unembed(hidden), balance_loss(loads)

    @on_own_mesh
    def classify(self, tokens: ArrayLike, *, attention_mask: ArrayLike | None = None) -> jax.Array:
        """Returns the scores `[batch, labels]` of a model from `sx.models.with_head`, at each row's last token.

        As in transformers, the config's padding token is never that one. Calling the model scores every token.
        """
        if not self.architecture.labels:
            raise ConfigError(
                "This model predicts tokens. Give it a head of labels with sx.models.with_head."
            )
        hidden = self._stream(tokens, TokenInputs(attention_mask=attention_mask))[0]
        beside = (None if array is None else rectangular(array, "") for array in (tokens, attention_mask))
        last = run_part(at_last_token, hidden, *beside, self.architecture.pad_token)
        return self.unembed(last)

    def left_dense_by(self, formats: Sequence[Format]) -> tuple[str, ...]:
        """Returns globs of the weights that a format alone leaves dense, as the readers of its export need them so."""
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
        mixers = enumerate(spec.mixer for spec in self.architecture.layers)
        specs: dict[int, Any] = {index: mixer for index, mixer in mixers if hasattr(mixer, "explain")}
        if (spec := specs.get(min(specs, default=0) if layer is None else layer)) is None:
            raise ConfigError(f"Layer {layer or 0} has no attention. These have: {list(specs)}.")
        return spec.explain(self.dtype if dtype is None else dtype, packed, self.attention)

    @on_own_mesh
    def embed(self, tokens: ArrayLike) -> jax.Array:
        """Returns the first residual stream, `[..., hidden]`."""
        return _by_token(_embed, _Embedding(self.embed_tokens, self.architecture.embedding_scale), tokens)

    def _started(
        self, tokens: jax.Array, context: Context, embedded: jax.Array | None = None
    ) -> tuple[Stream, Context]:
        """Returns what the first layer takes."""
        hidden = self.embed(tokens) if embedded is None else embedded
        if (stem := self.architecture.stem) is not None:
            inputs = run_part(_stem, hidden, getattr(self, stem.name), tokens, context.token_ids)
            context = dataclasses.replace(context, inputs=inputs)
        return Stream(hidden, {}), context

    @on_own_mesh
    def unembed(self, hidden: jax.Array) -> jax.Array:
        """Returns the logits `[..., vocab]` of the last residual stream."""
        head = self._head()
        return _by_token(_unembed, (self.norm, head), hidden, new_token_ids(head, hidden.shape[:-1]))

    def _head(self) -> "_Head":
        if self.architecture.labels:
            return _Head(self.score, 1.0, None)
        head = self.embed_tokens if self.architecture.tied else self.lm_head
        return _Head(head, self.architecture.logit_divisor, self.architecture.logit_cap)

    def _stream(
        self, tokens: Any, given: TokenInputs, embedded: ArrayLike | None = None
    ) -> tuple[jax.Array, list[Load]]:
        """Returns the last residual stream, and each router's load."""
        hidden, rows, loads = self._arranged_stream(tokens, given, embedded)
        return run_part(as_given, hidden, rows), loads

    def _arranged_stream(
        self, tokens: Any, given: TokenInputs, embedded: ArrayLike | None
    ) -> tuple[jax.Array, Arranged, list[Load]]:
        """Returns the same with any padding at the end of its row, and where each token came from."""
        if isinstance(jax.tree.leaves(self.norm)[0], jax.ShapeDtypeStruct):
            raise ConfigError("This model has only shapes. Load its weights, or call it under eval_shape.")
        roles = current_roles()
        if roles is not None and roles.devices(roles.sequence) > 1 and is_on_one_device():
            raise TrainingError(
                f"batch_spec splits the rows along their length over {roles.sequence}, so with whole_batch=False "
                "each device would take its piece for a whole row. Leave out whole_batch=False."
            )
        if embedded is not None:
            tokens, embedded = checked_embeddings(tokens, embedded, self.architecture, self.dtype)
        tokens, given = checked_rows(tokens, given, self.architecture.vocab)
        stem = self.architecture.stem and getattr(self, self.architecture.stem.name)
        ids = new_token_ids((self.layers, stem), tokens.shape)
        row_wise = is_row_wise(self)
        of_all_rows = functools.partial(_of_all_rows, row_wise)
        hidden, rows, loads = over_rows(of_all_rows, self, tokens, given, ids, embedded, row_wise=row_wise)
        if self.architecture.noise and not getattr(self, "deterministic", False):
            hidden = without_gradient(self.architecture.noise, hidden)
        return hidden, rows, loads


def _of_all_rows(
    row_wise: bool,
    model: Decoder,
    tokens: jax.Array,
    given: TokenInputs,
    ids: jax.Array | None,
    embedded: jax.Array | None,
) -> tuple[jax.Array, Arranged, list[Load]]:
    """Runs the layers on each device's tokens if they are known to keep rows apart, and else on all together."""
    roles = current_roles()
    is_split = roles is not None and bool(roles.sequence) and can_split(roles)

    def arrange(tokens: jax.Array, given: TokenInputs) -> Arranged:
        return run_part(arranged, tokens, given, model.architecture.vocab)

    if roles is not None and is_split:
        # XLA makes a loop over single tokens of a running sum along an axis that is split.
        given = jax.tree.map(lambda array: jnp.broadcast_to(array, tokens.shape), given)
        rows = on_whole_rows(arrange, roles, tokens, given)
    else:
        rows = arrange(tokens, given)
    context = dataclasses.replace(rows.context, token_ids=ids, attention=model.attention)
    if roles is not None and is_split and row_wise:
        # The devices need not divide the length, so the layers must be told which tokens count.
        real = jnp.ones_like(rows.tokens, bool) if context.real is None else context.real
        context = dataclasses.replace(context, real=real, sequence=roles.sequence)
    through_layers = functools.partial(on_own_tokens, _through_layers) if row_wise else _through_layers
    if embedded is not None:
        embedded = run_part(arranged_embeddings, embedded, rows)
    hidden, loads = through_layers(model, rows.tokens, context, embedded)
    return run_part(marked_after_bad_ids, hidden, rows), rows, loads


def _through_layers(
    model: Decoder, tokens: jax.Array, context: Context, embedded: jax.Array | None
) -> tuple[jax.Array, list[Load]]:
    blocks, spread = _with_experts_in_place(list(model.layers))
    stream, context = model._started(tokens, dataclasses.replace(context, spread=spread), embedded)

    def run_layer(block: Block, stream: Stream) -> tuple[Stream, list[Load]]:
        return run_part(_layer, stream.hidden, stream.shared, block, context)

    stream, loads = apply_layers(run_layer, blocks, stream, recompute=model.recompute, has_aux=True)
    return stream.hidden, [load for own in loads for load in own]


def _with_experts_in_place(blocks: list[Block]) -> tuple[list[Block], Spread]:
    """Returns the layers with this device's experts alone, if tokens are to travel to those, and how they lie."""
    experts = [
        block.mlp.experts for block in blocks if isinstance(getattr(block, "mlp", None), RoutedFeedForward)
    ]
    spread = Spread.of(current_roles()) if experts and is_row_wise(experts) else Spread()
    if not spread.experts or spread.tokens:
        return blocks, spread
    if not is_row_wise(blocks):
        return blocks, Spread()
    blocks = jax.tree.map(lambda leaf: leaf, blocks)
    for block in blocks:
        if isinstance(routed := getattr(block, "mlp", None), RoutedFeedForward):
            routed.experts = jax.tree.map(
                lambda array: own_share(array, spread.experts) if array.ndim else array, routed.experts
            )
    return blocks, spread


def _by_token(function: Callable[..., jax.Array], weights: Any, x: Any, *others: Any) -> jax.Array:
    """Returns `function(x, *others, weights)`, which treats each token alone if the weights are known modules."""

    def run(weights: Any, *inputs: Any) -> jax.Array:
        return run_part(function, *inputs, weights)

    row_wise = is_row_wise(weights)
    token_axes = np.ndim(x) - jnp.issubdtype(jnp.result_type(x), jnp.floating)  # ids have no axis of features
    if row_wise and token_axes:
        run = functools.partial(on_own_tokens if token_axes > 1 else on_own_rows, run)
    return over_rows(run, weights, x, *others, row_wise=row_wise)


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
    return TreeArrays.of(block).gathered()(stream, context, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Head:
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
        return logits if self.temperature is None else logits.astype(jnp.float32) / self.temperature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Embedding:
    layer: Embed
    scale: float = dataclasses.field(metadata={"static": True})


# The parts of a call, as `run_part` takes them.


def _embed(tokens: jax.Array, embedding: _Embedding) -> jax.Array:
    return embedding.layer(tokens) * embedding.scale


def _stem(hidden: jax.Array, stem: Any, tokens: jax.Array, ids: jax.Array | None) -> Any:
    with with_token_ids(stem, ids):
        return stem(tokens, hidden)


def _layer(hidden: jax.Array, shared: Any, block: Block, context: Context) -> tuple[Stream, list[Load]]:
    with with_token_ids(block, context.token_ids):
        stream, _, loads = block(Stream(hidden, shared), context)
    return stream, loads


def _norm(hidden: jax.Array, norm: RMSNorm) -> jax.Array:
    return norm(hidden)


def _unembed(hidden: jax.Array, ids: jax.Array | None, weights: tuple[RMSNorm, _Head]) -> jax.Array:
    norm, head = weights
    with with_token_ids(head, ids):
        return head(norm(hidden))
