"""A decoder's embedding and head, which PEFT resizes and adapts separately even where they are tied."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shardax.io.views.view import Tensor
from shardax.layouts.derived import current_splits, laid_out
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import copy_of, flatten, leaf_of
from shardax.models.adapters.low_rank import Adapter
from shardax.models.decoder import Decoder
from shardax.models.heads import resize_vocab
from shardax.models.layers.parts import Parts
from shardax.models.origin import Origin

HEAD = "lm_head"


def was_resized(model: Decoder) -> bool:
    """Returns whether the vocabulary differs from the source's. `resize_vocab` leaves a header with no data."""
    origin = model.origin
    if origin.checkpoint is None:
        return False
    return type(origin.checkpoint.get(f"{origin.form.embedding}.weight")) is Tensor


def shares_head(model: Decoder) -> bool:
    """Returns whether the model's head is its embedding."""
    return model.architecture.tied and not model.architecture.labels


def mirrored(adapter: Adapter) -> Adapter:
    """Returns an embedding's adapter as that of a head with the same table."""
    return Adapter(adapter.b.T, adapter.a.T, adapter.scale)


def with_vocabulary(model: Decoder, tensors: dict[str, np.ndarray], embedding: str) -> Decoder:
    """Returns the model with as many tokens as the adapter's own embedding has."""
    table = tensors.get(f"{embedding}.weight")
    if table is None or table.ndim != 2 or table.shape[1] != model.architecture.hidden:
        return model
    return model if len(table) == model.architecture.vocab else resize_vocab(model, len(table))


def with_fitting_head(
    model: Decoder,
    adapters: dict[str, Adapter],
    tensors: dict[str, np.ndarray],
    embedding: str,
    saved: Collection[str],
    keeps_tie: bool,
) -> Decoder:
    """Returns a tied model, with a head of its own unless the adapter treats both ends alike.

    If it stays tied, what `adapters` and `tensors` hold for the head is taken out of them.
    """
    table = f"{embedding}.weight"
    head = f"{HEAD}.weight"
    # What is not among `modules_to_save` is loaded into the weight that both share.
    for key, other in ((table, head), (head, table)):
        if key in tensors and (key not in saved or keeps_tie):
            tensors.setdefault(other, tensors[key])
    if embedding in adapters and keeps_tie:
        adapters.setdefault(HEAD, mirrored(adapters[embedding]))
    has_same_adapters = _mirror_each_other(adapters.get(embedding), adapters.get(HEAD))
    if not has_same_adapters or not np.array_equal(tensors.get(table, ()), tensors.get(head, ())):
        return _untied(model)
    adapters.pop(HEAD, None)
    tensors.pop(head, None)
    return model


def _mirror_each_other(of_embedding: Adapter | None, of_head: Adapter | None) -> bool:
    if of_embedding is None or of_head is None:
        return of_embedding is of_head
    expected = mirrored(of_embedding)
    return (
        np.array_equal(expected.a, of_head.a)
        and np.array_equal(expected.b, of_head.b)
        and expected.scale == of_head.scale
    )


def _untied(model: Decoder) -> Decoder:
    """Returns the model with a head of its own, which starts as a copy of the embedding."""
    untied = copy_of(model)
    table = leaf_of(model.embed_tokens.embedding)
    architecture = dataclasses.replace(model.architecture, tied=False)
    untied.architecture = architecture
    head = nnx.eval_shape(
        lambda: Parts(architecture, model.dtype, nnx.Rngs(0)).project_in(architecture.vocab, "vocab")
    )
    if not is_abstract(table.value):
        _, rebuild = flatten(head.kernel)
        head.kernel = rebuild([jax.tree.map(jnp.copy, gathered(table.value).T)])
    head.kernel = laid_out(head.kernel, table, current_splits(table)[::-1])
    untied.lm_head = head
    untied.origin = _untied_origin(model)
    return copy_of(untied)


def _untied_origin(model: Decoder) -> Origin:
    """Returns the model's origin, with a header for each of the embedding and the head."""
    origin = model.origin
    form = dataclasses.replace(origin.form, embedding=f"{origin.form.prefix}embed_tokens")
    checkpoint = origin.checkpoint
    if checkpoint is not None:
        shape = (model.architecture.vocab, model.architecture.hidden)
        keys = (f"{form.head}.weight", f"{form.embedding}.weight")
        added = {key: Tensor(key, shape, model.dtype) for key in keys if key not in checkpoint}
        checkpoint = checkpoint._with_views(dict(checkpoint) | added)
    return dataclasses.replace(origin, form=form).with_source(origin.config, checkpoint)
