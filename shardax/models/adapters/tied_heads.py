"""A decoder's embedding and head, which PEFT resizes and adapts apart even where they are tied."""

import dataclasses
from collections.abc import Collection
from typing import Any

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

HEAD = "lm_head"


def was_resized(model: Decoder) -> bool:
    """Returns whether its vocabulary is another than that of its source, whose embedding is then a bare header."""
    return type((model.origin.checkpoint or {}).get(f"{model.origin.form.embedding}.weight")) is Tensor


def shares_head(model: Decoder) -> bool:
    return model.architecture.tied and not model.architecture.labels


def mirrored(adapter: Adapter) -> Adapter:
    """Returns an embedding's adapter as that of a head with the same table."""
    a, b, scale = adapter
    return b.T, a.T, scale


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
    pair: Any = mirrored(adapters[embedding]) if embedding in adapters else ()
    own: Any = adapters.get(HEAD, ())
    is_alike = len(pair) == len(own) and all(map(np.array_equal, pair, own))
    if not is_alike or not np.array_equal(tensors.get(table, ()), tensors.get(head, ())):
        return _untied(model)
    adapters.pop(HEAD, None)
    tensors.pop(head, None)
    return model


def _untied(model: Decoder) -> Decoder:
    untied = copy_of(model)
    table = leaf_of(model.embed_tokens.embedding)
    untied.architecture = architecture = dataclasses.replace(model.architecture, tied=False)
    head = nnx.eval_shape(
        lambda: Parts(architecture, model.dtype, nnx.Rngs(0)).project_in(architecture.vocab, "vocab")
    )
    if not is_abstract(table.value):
        (_,), rebuild = flatten(head.kernel)
        head.kernel = rebuild([jax.tree.map(jnp.copy, gathered(table.value).T)])
    head.kernel = laid_out(head.kernel, table, current_splits(table)[::-1])
    untied.lm_head = head
    origin = model.origin
    checkpoint = model.origin.checkpoint
    if checkpoint is not None:
        shape = (architecture.vocab, architecture.hidden)
        keys = (f"{name}.weight" for name in (origin.form.head, f"{origin.form.prefix}embed_tokens"))
        added = {key: Tensor(key, shape, model.dtype) for key in keys if key not in checkpoint}
        checkpoint = checkpoint._with_views(dict(checkpoint) | added)
    origin = dataclasses.replace(
        origin, form=dataclasses.replace(origin.form, embedding=f"{origin.form.prefix}embed_tokens")
    )
    untied.origin = origin.with_source(origin.config, checkpoint)
    return copy_of(untied)
