"""Changing the two ends of a decoder: the size of its vocabulary, and a head that scores sequences."""

import copy
import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from shardax.errors import ConfigError, ShardaxWarning
from shardax.io.views.view import Tensor
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.derived import current_splits, finer, laid_out
from shardax.layouts.placement import spec_of
from shardax.layouts.targets import current_layout, is_abstract, target_of
from shardax.layouts.tree_moves import place
from shardax.layouts.trees import copy_of, flatten, leaf_of
from shardax.models.blank_headers import stored_shapes
from shardax.models.decoder import Decoder
from shardax.models.families.classifiers import SCORE_KEY, as_classifier
from shardax.models.layers.parts import Parts
from shardax.models.origin import Origin
from shardax.nn.adapter import adapter_of
from shardax.nn.saved_modules import ORIGINALS
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray

MAX_VOCAB = 2**24
MAX_LABELS = 2**20


def resize_vocab(model: Decoder, vocab: int) -> Decoder:
    """Returns a new model with `vocab` tokens, in the same layouts. It shares all weights but the embedding and head.

        model = sx.models.resize_vocab(model, tokenizer.get_vocab_size())

    A new token starts as the mean of the old ones, so it is no likelier than they are. A packed embedding or
    head comes out dense, so that it can be trained. `sx.save_pretrained` writes the new size.
    """
    _check_decoder(model)
    _check_count(vocab, "vocab", MAX_VOCAB)
    vocab = int(vocab)
    origin = model.origin
    for name in ("embed_tokens", "lm_head"):
        if adapter_of(layer := getattr(model, name, None)) is not None or hasattr(layer, ORIGINALS):
            raise ConfigError(
                f"{name} has an adapter of the old size. Resize first, or call sx.nn.merge_lora."
            )
    config = copy.deepcopy(dict(origin.config))
    (config.get("text_config") or config).update(
        dict.fromkeys(getattr(model.architecture.stem, "vocab_settings", ["vocab_size"]), vocab)
    )
    for level in filter(None, (config, config.get("text_config"))):
        level.update({name: vocab for name in level if name.startswith("vocab_size")})
        if isinstance(pad := level.get("pad_token_id"), int) and vocab <= pad < model.architecture.vocab:
            raise ConfigError(f"A vocabulary of {vocab} would lose the padding token, {pad}. Keep more.")
    resized = copy_of(model)
    resized.architecture = dataclasses.replace(model.architecture, vocab=vocab)
    for _, layer in list(nnx.iter_graph(resized)):
        if isinstance(layer, nnx.Embed) and (leaf_of(layer.embedding).axes or ())[:1] == ("vocab",):
            layer.embedding = _resized(layer.embedding, 0, vocab)
            layer.num_embeddings = vocab
    if hasattr(model, "lm_head"):
        resized.lm_head.kernel = _resized(model.lm_head.kernel, 1, vocab)
        resized.lm_head.out_features = vocab
    tables = (leaf for leaf in flatten(resized)[0] if "vocab" in (leaf.axes or ()))
    shapes = {key: tensor.shape for key, tensor in stored_shapes(resized, tables).items()}
    if (spare := f"{origin.form.head}.weight") in (origin.checkpoint or ()):
        shapes.setdefault(spare, (vocab, model.architecture.hidden))
    resized.origin = _changed(origin, config, shapes, model)
    return copy_of(resized)  # whose layers learn their new flat shapes


def with_head(
    model: Decoder, labels: int | Sequence[str], *, rngs: nnx.Rngs, pad_token: int | None = None
) -> Decoder:
    """Returns a new model that scores sequences, with a linear layer `score` in place of `lm_head`. It shares the rest.

        reward_model = sx.models.with_head(model, 1, rngs=nnx.Rngs(0))
        rewards = reward_model.classify(tokens, attention_mask=mask)[:, 0]

    `sx.save_pretrained` writes it as transformers' `AutoModelForSequenceClassification` reads it.

    Args:
        model: A language model, or one with another such head.
        labels: How many scores a sequence gets, or their names.
        rngs: Gives the head its values, from its `params` stream.
        pad_token: The id that `classify` passes over at the end of a row. By default the config's.
            transformers needs one to score more than a row at once.
    """
    _check_decoder(model)
    if isinstance(labels, Sequence) and not isinstance(labels, str):
        if not all(isinstance(label, str) for label in labels) or not 0 < len(set(labels)) == len(labels):
            raise ConfigError(f"labels must be a count, or different names, but is {labels!r}.")
        names = tuple(labels)
    else:
        _check_count(labels, "labels", MAX_LABELS)
        names = tuple(f"LABEL_{index}" for index in range(labels))  # type: ignore[arg-type]
    if not isinstance(rngs, nnx.Rngs):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but is {rngs!r}.")
    config, architecture = as_classifier(model.origin.config, model.architecture, names, pad_token)

    classifier = copy_of(model)
    classifier.architecture = architecture
    if hasattr(classifier, "lm_head"):
        del classifier.lm_head
    with without_mesh():
        classifier.score = Parts(architecture, model.dtype, rngs).project_in(len(names), None)
    classifier.score.kernel = laid_out(classifier.score.kernel, leaf_of(model.norm.scale), ((), ()))
    origin = model.origin
    head = {f"{origin.form.head}.weight": None} if origin.form.head != origin.form.embedding else {}
    classifier.origin = _changed(
        origin, config, {**head, SCORE_KEY: (len(names), architecture.hidden)}, model
    )
    return copy_of(classifier)


def _check_decoder(model: Any) -> None:
    if not isinstance(model, Decoder) or model.origin is None:
        raise ConfigError(
            f"Expected a model from sx.load_pretrained or sx.models.create, not this {type(model).__name__}."
        )


def _check_count(count: Any, name: str, limit: int) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 < int(count) <= limit:
        raise ConfigError(f"{name} must be an integer from 1 to {limit:,}, but is {count!r}.")


def _changed(origin: Origin, config: Any, shapes: dict[str, Any], model: Decoder) -> Origin:
    """Returns `origin` with `config`, and with dense headers of these `shapes`, where None drops one."""
    checkpoint = origin.checkpoint
    if checkpoint is not None:
        views = {key: view for key, view in checkpoint.items() if shapes.get(key, True)}
        for key, shape in shapes.items():
            if shape:
                is_dense = key in views and views[key].format is None
                views[key] = Tensor(key, shape, views[key].dtype if is_dense else model.dtype)
        checkpoint = checkpoint._with_views(views)
    return origin.with_source(config, checkpoint)


def _resized(variable: nnx.Variable, axis: int, size: int) -> Any:
    old = leaf_of(variable)
    shape = tuple(size if index == axis else length for index, length in enumerate(old.shape))
    sharding = current_layout(old.value)[1]
    splits = list(current_splits(old))
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    if mesh is not None and size % (n := math.prod(mesh.shape[name] for name in splits[axis])):
        splits[axis] = ()
        warnings.warn(
            f"{size} tokens cannot be split over {n} devices, so each holds them all. Take a multiple of {n}.",
            ShardaxWarning,
            stacklevel=3,
        )
    if is_abstract(old.value):
        values: Any = jax.ShapeDtypeStruct(shape, old.dtype)
    else:
        shares = old.value
        if mesh is not None:  # each device takes all tokens of some features
            steps = old.shape[1 - axis] // (
                shares.grain()[1 - axis] if isinstance(shares, PackedArray) else 1
            )
            shares = place(shares, target_of(old, spec_of(finer(((), ()), 1 - axis, steps, mesh)), mesh))
        with without_mesh():
            values = _with_size(dequantize(shares) if isinstance(shares, PackedArray) else shares, axis, size)
    return laid_out(nnx.Param(values, axes=old.axes), old, tuple(splits), same_memory=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _with_size(table: jax.Array, axis: int, size: int) -> jax.Array:
    if size <= table.shape[axis]:
        return jax.lax.slice_in_dim(table, 0, size, axis=axis)
    mean = table.mean(axis, keepdims=True, dtype=jnp.float32).astype(table.dtype)
    padded = jnp.pad(table, [(0, (size - table.shape[axis]) * (index == axis)) for index in range(2)])
    return jnp.where(jnp.expand_dims(jnp.arange(size) < table.shape[axis], 1 - axis), padded, mean)
