"""Running a decoder's layers over whole rows, however a training step splits those over devices."""

import dataclasses
import functools
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import ConfigError, TrainingError
from shardax.models.architecture import Architecture
from shardax.models.layers.block import Block, Stream
from shardax.models.layers.context import Context, Load
from shardax.models.layers.expert_routes import Spread
from shardax.models.layers.parts import RMSNorm
from shardax.models.layers.routed import RoutedFeedForward
from shardax.models.noise import without_gradient
from shardax.models.token_rows import (
    Arranged,
    TokenInputs,
    arranged,
    arranged_embeddings,
    as_given,
    checked_embeddings,
    checked_rows,
    marked_after_bad_ids,
)
from shardax.parallel.layer_lists import apply_layers
from shardax.parallel.marks import own_share
from shardax.parallel.recompute import Recompute
from shardax.parallel.roles import current_roles, is_on_one_device
from shardax.parallel.rows import can_split, is_row_wise, on_own_tokens, on_whole_rows, over_rows, run_part
from shardax.parallel.token_ids import new_token_ids, with_token_ids


class LayeredModel(Protocol):
    """What running the layers needs of a `Decoder`."""

    architecture: Architecture
    layers: nnx.List
    norm: RMSNorm
    recompute: Recompute
    attention: str | None

    @property
    def dtype(self) -> np.dtype: ...

    def embed(self, tokens: ArrayLike) -> jax.Array: ...


def run_layers(
    model: LayeredModel, tokens: ArrayLike | None, inputs: TokenInputs, embedded: ArrayLike | None = None
) -> tuple[jax.Array, list[Load]]:
    """Returns the last residual stream `[batch, time, hidden]`, and each router's load."""
    hidden, rows, loads = run_layers_arranged(model, tokens, inputs, embedded)
    return run_part(as_given, hidden, rows), loads


def run_layers_arranged(
    model: LayeredModel, tokens: ArrayLike | None, inputs: TokenInputs, embedded: ArrayLike | None
) -> tuple[jax.Array, Arranged, list[Load]]:
    """Returns the last residual stream with each row's padding at its end, the tokens' order, and the loads."""
    _check_can_run(model)
    architecture = model.architecture
    if embedded is not None:
        tokens, embedded = checked_embeddings(tokens, embedded, architecture, model.dtype)
    tokens, inputs = checked_rows(tokens, inputs, architecture.vocab)
    token_ids = new_token_ids((model.layers, _stem_of(model)), tokens.shape)
    row_wise = is_row_wise(model)
    run = functools.partial(_of_all_rows, row_wise)
    hidden, rows, loads = over_rows(run, model, tokens, inputs, token_ids, embedded, row_wise=row_wise)
    if architecture.noise and not getattr(model, "deterministic", False):
        hidden = without_gradient(architecture.noise, hidden)
    return hidden, rows, loads


def first_layer_inputs(
    model: LayeredModel, tokens: ArrayLike, context: Context, embedded: jax.Array | None = None
) -> tuple[Stream, Context]:
    """Returns the embedded tokens, and `context` with the output of the model's stem if it has one."""
    hidden = model.embed(tokens) if embedded is None else embedded
    stem = _stem_of(model)
    if stem is not None:
        inputs = run_part(_stem, hidden, stem, tokens, context.token_ids)
        context = dataclasses.replace(context, inputs=inputs)
    return Stream(hidden, {}), context


def _check_can_run(model: LayeredModel) -> None:
    if isinstance(jax.tree.leaves(model.norm)[0], jax.ShapeDtypeStruct):
        raise ConfigError("This model has only shapes. Load its weights, or call it under eval_shape.")
    roles = current_roles()
    if roles is not None and roles.devices(roles.sequence) > 1 and is_on_one_device():
        raise TrainingError(
            f"batch_spec splits the rows along their length over {roles.sequence}, so with whole_batch=False "
            "each device would take its piece for a whole row. Leave out whole_batch=False."
        )


def _stem_of(model: LayeredModel) -> nnx.Module | None:
    stem = model.architecture.stem
    return None if stem is None else getattr(model, stem.name)


def _of_all_rows(
    row_wise: bool,
    model: LayeredModel,
    tokens: jax.Array,
    inputs: TokenInputs,
    token_ids: jax.Array | None,
    embedded: jax.Array | None,
) -> tuple[jax.Array, Arranged, list[Load]]:
    """Runs the layers on each device's own tokens if they are `row_wise`, and otherwise on all tokens together."""
    roles = current_roles()
    sequence_axes = roles.sequence if roles is not None and roles.sequence and can_split(roles) else ()

    def arrange(tokens: jax.Array, inputs: TokenInputs) -> Arranged:
        return run_part(arranged, tokens, inputs, model.architecture.vocab)

    if roles is not None and sequence_axes:
        # XLA turns a running sum along a split axis into a loop over single tokens.
        inputs = jax.tree.map(lambda array: jnp.broadcast_to(array, tokens.shape), inputs)
        rows = on_whole_rows(arrange, roles, tokens, inputs)
    else:
        rows = arrange(tokens, inputs)

    context = dataclasses.replace(rows.context, token_ids=token_ids, attention=model.attention)
    if sequence_axes and row_wise:
        # The devices need not divide the length, so the layers must know which tokens are padding.
        real = jnp.ones_like(rows.tokens, bool) if context.real is None else context.real
        context = dataclasses.replace(context, real=real, sequence=sequence_axes)
    if embedded is not None:
        embedded = run_part(arranged_embeddings, embedded, rows)

    if row_wise:
        hidden, loads = on_own_tokens(_through_layers, model, rows.tokens, context, embedded)
    else:
        hidden, loads = _through_layers(model, rows.tokens, context, embedded)
    return run_part(marked_after_bad_ids, hidden, rows), rows, loads


def _through_layers(
    model: LayeredModel, tokens: jax.Array, context: Context, embedded: jax.Array | None
) -> tuple[jax.Array, list[Load]]:
    blocks, spread = _with_local_experts(list(model.layers))
    context = dataclasses.replace(context, spread=spread)
    stream, context = first_layer_inputs(model, tokens, context, embedded)

    def run_layer(block: Block, stream: Stream) -> tuple[Stream, list[Load]]:
        return run_part(_layer, stream.hidden, stream.shared, block, context)

    stream, loads_by_layer = apply_layers(run_layer, blocks, stream, recompute=model.recompute, has_aux=True)
    return stream.hidden, [load for loads in loads_by_layer for load in loads]


def _with_local_experts(blocks: list[Block]) -> tuple[list[Block], Spread]:
    """Returns the layers, and how the step splits their experts.

    If tokens are to be sent to the devices of their experts, the layers keep only this device's experts.
    """
    experts = [routed.experts for routed in _routed_feed_forwards(blocks)]
    if not experts or not is_row_wise(experts):
        return blocks, Spread()
    spread = Spread.of(current_roles())
    if not spread.experts or spread.tokens:
        return blocks, spread
    if not is_row_wise(blocks):
        return blocks, Spread()

    def local_share(array: jax.Array) -> jax.Array:
        return own_share(array, spread.experts) if array.ndim else array

    blocks = jax.tree.map(lambda leaf: leaf, blocks)  # a copy, which leaves the model as it is
    for routed in _routed_feed_forwards(blocks):
        routed.experts = jax.tree.map(local_share, routed.experts)
    return blocks, spread


def _routed_feed_forwards(blocks: list[Block]) -> list[RoutedFeedForward]:
    feed_forwards = [getattr(block, "mlp", None) for block in blocks]
    return [module for module in feed_forwards if isinstance(module, RoutedFeedForward)]


# `run_part` calls these with the rows first, and traces each once.


def _stem(hidden: jax.Array, stem: nnx.Module, tokens: jax.Array, token_ids: jax.Array | None) -> Tree:
    with with_token_ids(stem, token_ids):
        return stem(tokens, hidden)


def _layer(
    hidden: jax.Array, shared: dict[str, Tree], block: Block, context: Context
) -> tuple[Stream, list[Load]]:
    with with_token_ids(block, context.token_ids):
        stream, _, loads = block(Stream(hidden, shared), context)
    return stream, loads
