"""The compiled steps of generation, and the cache that they carry."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.layouts.derived import current_splits
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.tree_moves import fits_gathered, for_computing
from shardax.layouts.trees import flatten
from shardax.models.auto_meshes import mesh_of, on_auto_mesh
from shardax.models.decoder import Decoder
from shardax.models.generate.sampler import Drawn, Sampler
from shardax.models.layer_stack import first_layer_inputs
from shardax.models.layers.block import Block, LayerState, Stream
from shardax.models.layers.cache import CacheSpace, Pages, bucket
from shardax.models.layers.context import Context, Load, cached_context
from shardax.parallel.calls import TreeArrays

# Prompts go through in chunks whose length is a power of two between these.
_SHORTEST_CHUNK = 16
_LONGEST_CHUNK = 512

_SMALL_LAYER_BYTES = 4 << 20

Shardings = tuple[NamedSharding | None, ...]
Options = tuple[tuple[str, int | str], ...]


def row_groups(model: Decoder, row_axes: tuple[str, ...]) -> int:
    """Returns the number of parts into which these axes of the model's mesh split a batch."""
    if not row_axes:  # which spares a walk through the model before the first token
        return 1
    mesh = mesh_of(model)
    return 1 if mesh is None else math.prod(mesh.shape[name] for name in row_axes)


class Decoding:
    """A batch of sequences on their way through a model. They share its weights and one cache."""

    def __init__(
        self,
        model: Decoder,
        sampler: Sampler,
        prompt_lengths: np.ndarray,
        new_tokens: int,
        row_axes: tuple[str, ...] = (),
        embeddings: Sequence[np.ndarray] | None = None,
    ) -> None:
        # Each walk through a model's modules delays the first token by tens of milliseconds, so there are few.
        leaves, structure = jax.tree.flatten(model)
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            raise ConfigError(
                "Generation needs real weights, but these are abstract or traced. Call it outside jit: "
                "it compiles its own steps."
            )
        self._leaves = leaves
        self._structure = _without_dropout(structure)
        self._model: Decoder = self._structure.unflatten(leaves)
        self._mesh = mesh_of(leaves)
        if self._mesh is not None:
            self._model, self._mesh = on_auto_mesh(self._model)
        self._sampler = sampler
        self._embeddings = embeddings  # `[time, hidden]` for each prompt, in the place of those of its tokens
        self._rows = NamedSharding(self._mesh, PartitionSpec(row_axes)) if self._mesh and row_axes else None
        space = CacheSpace(model.cache, model.dtype, prompt_lengths, new_tokens, self._mesh, row_axes)
        self._abstract_states = [abstract_state(block, space) for block in self._model.layers]
        nodes = jax.tree.leaves(self._abstract_states, is_leaf=_is_pages)
        self._rings = [space.rings[id(pages)] for pages in filter(_is_pages, nodes)]
        self._states: list[LayerState] = []
        self._lengths = prompt_lengths.astype(np.int32)

    def read(self, sequences: Sequence[np.ndarray], step: int) -> Drawn:
        """Fills an empty cache from `sequences`. Returns the token `[batch]` that follows each."""
        lengths = np.array([len(sequence) for sequence in sequences], np.int32)
        self._lengths = lengths
        with self._on_mesh():
            shapes, structure = jax.tree.flatten(self._abstract_states)
            self._states = _empty(structure, tuple(shapes), self._rings)
            self._mark_as_seen(sequences)
            last = None
            for start in range(0, lengths.max(), _LONGEST_CHUNK):
                time = min(bucket(lengths.max() - start, _SHORTEST_CHUNK), _LONGEST_CHUNK)
                tokens = np.zeros((len(lengths), time), np.int32)
                for row, sequence in zip(tokens, sequences, strict=True):
                    piece = sequence[start : start + time]
                    row[: len(piece)] = piece
                counts = np.clip(lengths - start, 0, time)
                context = _chunk_context(np.minimum(lengths, start), counts, lengths, time)
                hidden = self._through_layers(tokens, context, self._embedded(tokens, start))
                last = _keep_last(last, hidden, counts)
            assert last is not None  # no sequence is empty
            return _first_token(self._sampler, self._model.unembed(last), np.int32(step), self._mesh)

    def advance(self, tokens: jax.Array, step: int) -> Drawn:
        """Appends `tokens` `[batch]`. Returns those that follow, without waiting for them."""
        lengths = self._lengths
        with self._on_mesh():
            if self._sampler.seen is not None:
                seen = _also_seen(self._sampler.seen, tokens, self._rows)
                self._sampler = dataclasses.replace(self._sampler, seen=seen)
            if self._whole_step is None:
                context = _chunk_context(
                    lengths, np.ones_like(lengths), lengths + 1, 1, self._model.attention
                )
                logits = self._model.unembed(self._through_layers(tokens[:, None], context)[:, 0])
                drawn = _first_token(self._sampler, logits, np.int32(step), self._mesh)
            else:
                drawn, self._states = self._whole_step(
                    self._states, tokens, lengths, self._sampler, np.int32(step)
                )
        self._lengths = self._lengths + 1
        return drawn

    def _mark_as_seen(self, sequences: Sequence[np.ndarray]) -> None:
        """Gives the sampler the tokens of each sequence, if it penalizes repetition."""
        if self._sampler.penalty is None:
            return
        seen = np.zeros((len(sequences), self._model.architecture.vocab), bool)
        for row, sequence in zip(seen, sequences, strict=True):
            row[sequence] = True
        self._sampler = dataclasses.replace(self._sampler, seen=_placed(seen, self._rows))

    @functools.cached_property
    def _whole_step(self) -> Callable[..., tuple[Drawn, list[LayerState]]] | None:
        """The compiled step for one token, with its weights gathered once, or None if a device cannot hold them."""
        leaves = self._leaves
        structure = self._structure
        if self._mesh is not None or any(map(is_on_host, leaves)):
            if not fits_gathered(self._model):
                return None
            leaves, structure = jax.tree.flatten(for_computing(self._model))
        shardings = tuple(map(_shardings, self._abstract_states))
        step = _compiled_step(structure, shardings, self._rows, self._mesh, _compiler_options(self._model))
        return functools.partial(step, leaves)

    def _embedded(self, tokens: np.ndarray, start: int) -> jax.Array | None:
        """Returns the embeddings of a chunk, if the prompts have their own. New tokens have the model's."""
        if self._embeddings is None:
            return None
        embedded = np.zeros((*tokens.shape, self._model.architecture.hidden), self._model.dtype)
        in_prompt = np.zeros((*tokens.shape, 1), bool)
        for row, prompt in enumerate(self._embeddings):
            piece = prompt[start : start + tokens.shape[1]]
            embedded[row, : len(piece)] = piece
            in_prompt[row, : len(piece)] = True
        return jnp.where(in_prompt, embedded, self._model.embed(tokens))

    def _through_layers(
        self, tokens: ArrayLike, context: Context, embedded: jax.Array | None = None
    ) -> jax.Array:
        # Layer by layer, so that a new prompt length compiles one layer of each kind, not the whole model.
        stream, context = first_layer_inputs(self._model, tokens, context, embedded)
        for index, block in enumerate(self._model.layers):
            shardings = _shardings(self._abstract_states[index])
            stream, self._states[index] = _donating_block(
                block, stream, context, self._states[index], shardings, self._rows
            )
        return stream.hidden

    def _on_mesh(self) -> AbstractContextManager[object]:
        return jax.set_mesh(self._mesh)


def abstract_state(block: Block, space: CacheSpace) -> LayerState:
    """Returns the shapes of a layer's cache, with each part's heads split as those of its weights are."""
    states = []
    for branch in block.spec.branches:
        head_axes = _head_axes(getattr(block, branch.part.name)) if space.mesh else ()
        states.append(branch.part.state(dataclasses.replace(space, head_axes=head_axes)))
    return tuple(states)


def _head_axes(module: nnx.Module) -> tuple[str, ...]:
    """Returns the mesh axes that split the heads of a module's weights."""
    leaves, _ = flatten(module)
    for leaf in leaves:
        if leaf.axes and "heads" in leaf.axes:
            split = current_splits(leaf)[leaf.axes.index("heads")]
            if split:
                return split
    return ()


@functools.lru_cache(maxsize=16)
def _without_dropout(structure: PyTreeDef) -> PyTreeDef:
    """Returns the structure that a model has after `eval`, which leaves the caller's model as it is."""
    model = structure.unflatten(range(structure.num_leaves))
    model.eval()
    return jax.tree.structure(model)


def _compiler_options(model: Decoder) -> Options:
    """Returns options that wake fewer threads on a CPU, where that can take longer than one token's product."""
    layer = jax.tree.leaves(model.layers[0])
    if any(device.platform != "cpu" for device in jnp.asarray(layer[0]).devices()):
        return ()
    widest = ("xla_cpu_prefer_vector_width", 512)  # where the CPU has it; XLA stops at 256 by itself
    in_order = ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
    one_thread = ("xla_disable_hlo_passes", "cpu-parallel-task-assigner")
    if sum(leaf.nbytes for leaf in layer) < _SMALL_LAYER_BYTES:
        return widest, in_order, one_thread
    return widest, in_order


def _is_pages(node: object) -> bool:
    return isinstance(node, Pages)


def _shardings(state: LayerState) -> Shardings:
    return tuple(leaf.sharding for leaf in jax.tree.leaves(state))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _empty(
    structure: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...], rings: Sequence[jax.Array]
) -> list[LayerState]:
    """Returns every layer's state as zeros in its layout. The paged caches take the `rings` in order."""
    unassigned = iter(rings)

    def empty(like: Tree) -> Tree:
        state = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), like)
        if isinstance(state, Pages):
            state = dataclasses.replace(state, rings=next(unassigned))
        return jax.tree.map(lambda array, like: _pinned(array, like.sharding), state, like)

    return jax.tree.map(empty, structure.unflatten(shapes), is_leaf=_is_pages)


def _pinned(array: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    return array if sharding is None else jax.lax.with_sharding_constraint(array, sharding)


_placed = jax.jit(_pinned, static_argnums=1)


@functools.partial(jax.jit, static_argnums=2)
def _also_seen(seen: jax.Array, tokens: jax.Array, rows: NamedSharding | None) -> jax.Array:
    return _pinned(seen | jax.nn.one_hot(tokens, seen.shape[1], dtype=bool), rows)


def _replicated(drawn: Drawn, mesh: Mesh | None) -> Drawn:
    if mesh is None:
        return drawn
    return jax.lax.with_sharding_constraint(drawn, NamedSharding(mesh, PartitionSpec()))


@jax.jit
def run_block(
    block: Block, stream: Stream, context: Context, state: LayerState
) -> tuple[Stream, LayerState, list[Load]]:
    """Runs one layer. Layers of one kind share a trace, and a compiled program when called eagerly."""
    return TreeArrays.of(block).gathered()(stream, context, state)


def _cached_block(
    block: Block,
    stream: Stream,
    context: Context,
    state: LayerState,
    shardings: Shardings,
    rows: NamedSharding | None,
) -> tuple[Stream, LayerState]:
    """Runs a layer. Its state keeps its layout, so the buffers are reused and the next call is not new."""
    stream = stream._replace(hidden=_pinned(stream.hidden, rows))
    stream, state, _ = run_block(block, stream, context, state)
    leaves, structure = jax.tree.flatten(state)
    kept = [_pinned(leaf, sharding) for leaf, sharding in zip(leaves, shardings, strict=True)]
    return stream._replace(hidden=_pinned(stream.hidden, rows)), jax.tree.unflatten(structure, kept)


_donating_block = jax.jit(_cached_block, donate_argnums=3, static_argnums=(4, 5))
_chunk_context = jax.jit(cached_context, static_argnums=(3, 4))


@jax.jit
def _keep_last(last: jax.Array | None, hidden: jax.Array, counts: jax.Array) -> jax.Array:
    """Returns each row's last real token of `hidden` `[batch, time, hidden]`, or `last` if it has none here."""
    here = jnp.take_along_axis(hidden, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)[:, 0]
    return here if last is None else jnp.where(counts[:, None] > 0, here, last)


@functools.partial(jax.jit, static_argnums=3)
def _first_token(sampler: Sampler, logits: jax.Array, step: jax.Array, mesh: Mesh | None) -> Drawn:
    return _replicated(sampler(logits, step), mesh)


@functools.lru_cache(maxsize=16)
def _compiled_step(
    structure: PyTreeDef,
    shardings: tuple[Shardings, ...],
    rows: NamedSharding | None,
    mesh: Mesh | None,
    options: Options,
) -> Callable[..., tuple[Drawn, list[LayerState]]]:
    """Returns the jitted step for one token. It takes bare leaves, since flattening a model costs milliseconds."""

    def decode_step(
        leaves: list[jax.Array],
        states: list[LayerState],
        tokens: jax.Array,
        lengths: jax.Array,
        sampler: Sampler,
        step: jax.Array,
    ) -> tuple[Drawn, list[LayerState]]:
        model: Decoder = structure.unflatten(leaves)
        context = cached_context(lengths, jnp.ones_like(lengths), lengths + 1, 1, model.attention)
        stream, context = first_layer_inputs(model, tokens[:, None], context)
        new_states = []
        for block, state, kept in zip(model.layers, states, shardings, strict=True):
            stream, state = _cached_block(block, stream, context, state, kept, rows)
            new_states.append(state)
        logits = model.unembed(stream.hidden[:, 0])
        return _replicated(sampler(logits, step), mesh), new_states

    return jax.jit(decode_step, donate_argnums=1, compiler_options=dict(options))
