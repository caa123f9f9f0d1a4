"""Changing the two ends of a decoder: the size of its vocabulary, and a head that scores sequences."""

import copy
import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from shardax.aliases import Parsed, Tree
from shardax.errors import ConfigError, ShardaxWarning
from shardax.geometry.box import Shape
from shardax.io.views.view import Tensor
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.derived import current_splits, finer, laid_out
from shardax.layouts.placement import spec_of
from shardax.layouts.targets import AnyMesh, current_layout, is_abstract, target_of
from shardax.layouts.tree_moves import place
from shardax.layouts.trees import Leaf, copy_of, flatten, leaf_of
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
        layer = getattr(model, name, None)
        if adapter_of(layer) is not None or hasattr(layer, ORIGINALS):
            raise ConfigError(
                f"{name} has an adapter of the old size. Resize first, or call sx.nn.merge_lora."
            )
    config = _config_with_vocab(model, vocab)

    resized = copy_of(model)
    resized.architecture = dataclasses.replace(model.architecture, vocab=vocab)
    for _, layer in list(nnx.iter_graph(resized)):
        if isinstance(layer, nnx.Embed) and (leaf_of(layer.embedding).axes or ())[:1] == ("vocab",):
            layer.embedding = _resized(layer.embedding, 0, vocab)
            layer.num_embeddings = vocab
    if hasattr(model, "lm_head"):
        resized.lm_head.kernel = _resized(model.lm_head.kernel, 1, vocab)
        resized.lm_head.out_features = vocab
    leaves, _ = flatten(resized)
    tables = [leaf for leaf in leaves if "vocab" in (leaf.axes or ())]
    shapes = {key: tensor.shape for key, tensor in stored_shapes(resized, tables).items()}
    head = f"{origin.form.head}.weight"
    if origin.checkpoint is not None and head in origin.checkpoint:  # a tied model may store it too
        shapes.setdefault(head, (vocab, model.architecture.hidden))
    resized.origin = _changed_origin(model, config, shapes)
    return copy_of(resized)  # the copy's layers learn their new flat shapes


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
        pad_token: The id that `classify` skips at the end of a row. By default it is the config's.
            transformers needs one to score more than a row at once.
    """
    _check_decoder(model)
    names = _label_names(labels)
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
    form = model.origin.form
    shapes: dict[str, Shape | None] = {SCORE_KEY: (len(names), architecture.hidden)}
    if form.head != form.embedding:
        shapes[f"{form.head}.weight"] = None
    classifier.origin = _changed_origin(model, config, shapes)
    return copy_of(classifier)


def _label_names(labels: int | Sequence[str]) -> tuple[str, ...]:
    if isinstance(labels, str) or not isinstance(labels, Sequence):
        _check_count(labels, "labels", MAX_LABELS)
        return tuple(f"LABEL_{index}" for index in range(int(labels)))
    are_names = all(isinstance(label, str) for label in labels)
    if not labels or not are_names or len(set(labels)) < len(labels):
        raise ConfigError(f"labels must be a count, or different names, but is {labels!r}.")
    return tuple(labels)


def _config_with_vocab(model: Decoder, vocab: int) -> dict[str, Parsed]:
    """Returns the model's config, with `vocab` wherever it gives the size of the vocabulary."""
    config = copy.deepcopy(dict(model.origin.config))
    text_config = config.get("text_config") or config
    for name in getattr(model.architecture.stem, "vocab_settings", ["vocab_size"]):
        text_config[name] = vocab
    for level in (config, text_config):
        level.update({name: vocab for name in level if name.startswith("vocab_size")})
        pad = level.get("pad_token_id")
        if isinstance(pad, int) and vocab <= pad < model.architecture.vocab:
            raise ConfigError(f"A vocabulary of {vocab} would lose the padding token, {pad}. Keep more.")
    return config


def _check_decoder(model: object) -> None:
    if not isinstance(model, Decoder) or model.origin is None:
        raise ConfigError(
            f"Expected a model from sx.load_pretrained or sx.models.create, not this {type(model).__name__}."
        )


def _check_count(count: object, name: str, limit: int) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 < int(count) <= limit:
        raise ConfigError(f"{name} must be an integer from 1 to {limit:,}, but is {count!r}.")


def _changed_origin(
    model: Decoder, config: Mapping[str, Parsed], shapes: Mapping[str, Shape | None]
) -> Origin:
    """Returns the model's origin with `config`, and with dense headers of these `shapes`. None drops a header."""
    checkpoint = model.origin.checkpoint
    if checkpoint is None:
        return model.origin.with_source(config, None)
    views = dict(checkpoint)
    for key, shape in shapes.items():
        if shape is None:
            views.pop(key, None)
            continue
        is_dense = key in views and views[key].format is None
        views[key] = Tensor(key, shape, views[key].dtype if is_dense else model.dtype)
    return model.origin.with_source(config, checkpoint._with_views(views))


def _resized(variable: nnx.Variable, axis: int, size: int) -> Tree:
    """Returns an embedding or a head with `size` tokens along `axis`, laid out like the old one if it can be."""
    old = leaf_of(variable)
    shape = tuple(size if index == axis else length for index, length in enumerate(old.shape))
    _, sharding = current_layout(old.value)
    splits = list(current_splits(old))
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    devices = 1 if mesh is None else math.prod(mesh.shape[name] for name in splits[axis])
    if size % devices:
        splits[axis] = ()
        warnings.warn(
            f"{size} tokens cannot be split over {devices} devices, so each holds them all. "
            f"Take a multiple of {devices}.",
            ShardaxWarning,
            stacklevel=3,
        )
    if is_abstract(old.value):
        values = jax.ShapeDtypeStruct(shape, old.dtype)
    else:
        values = _resized_values(old, axis, size, mesh)
    return laid_out(nnx.Param(values, axes=old.axes), old, tuple(splits), same_memory=True)


def _resized_values(old: Leaf, axis: int, size: int, mesh: AnyMesh | None) -> Tree:
    table = old.value
    if mesh is not None:  # each device takes all tokens of some features
        feature_axis = 1 - axis
        grain = table.grain()[feature_axis] if isinstance(table, PackedArray) else 1
        splits = finer(((), ()), feature_axis, old.shape[feature_axis] // grain, mesh)
        table = place(table, target_of(old, spec_of(splits), mesh))
    with without_mesh():
        if isinstance(table, PackedArray):
            table = dequantize(table)
        return _with_size(table, axis, size)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _with_size(table: jax.Array, axis: int, size: int) -> jax.Array:
    """Cuts `table` to `size` along `axis`, or extends it with its mean."""
    if size <= table.shape[axis]:
        return jax.lax.slice_in_dim(table, 0, size, axis=axis)
    mean = table.mean(axis, keepdims=True, dtype=jnp.float32).astype(table.dtype)
    padding = [(0, 0), (0, 0)]
    padding[axis] = (0, size - table.shape[axis])
    padded = jnp.pad(table, padding)
    is_old = jnp.arange(size) < table.shape[axis]
    return jnp.where(jnp.expand_dims(is_old, 1 - axis), padded, mean)
