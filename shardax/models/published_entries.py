"""Presenting a checkpoint's entries as a family's rules expect them, whatever trainer or quantizer wrote it."""

import copy
import functools
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from shardax.errors import CheckpointError, ConfigError
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.schemes.module import carried
from shardax.io.schemes.registry import is_for_the_cache
from shardax.io.transfer.view_tensor import as_tensor
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import Constant, PackedView
from shardax.io.views.view import View
from shardax.models.families import meta_names
from shardax.models.families.form import PREFIXES
from shardax.models.families.gguf_models import as_transformers
from shardax.planning.key_globs import matched_by
from shardax.planning.trainer_keys import WRAPPERS

_EMBEDDING = "embed_tokens.weight"
_UNDER_ADAPTER = re.compile(r"(\.token_adapter)?(\.base_layer|\.original_module)+\.")


def under_usual_names(checkpoint: Checkpoint, ignore: Sequence[str] = ()) -> Checkpoint:
    """Returns the checkpoint under transformers' keys, without what trainers add. Keys to `ignore` are unchanged."""
    if not isinstance(checkpoint, Checkpoint):
        raise ConfigError(f"Expected an open checkpoint, but got {checkpoint!r}. Pass sx.open(source).")
    if isinstance(checkpoint, GgufCheckpoint):
        return as_transformers(checkpoint)
    ignored = set(matched_by(checkpoint, ignore))
    keys = [key for key in checkpoint if key not in ignored]
    names = {key: _unwrapped(key) for key in keys}
    meta_prefixes = _owners(names.values(), meta_names.EMBEDDING)
    outer = _outer_prefix(checkpoint, names.values())
    views: dict[str, View] = {}
    for key, view in checkpoint.items():
        name = names[key].removeprefix(outer) if key in names else key
        if name in views:
            raise CheckpointError(
                f"{checkpoint.name} has {name!r} a second time, as {key!r}. List one in `ignore`."
            )
        views[name] = view
    if meta_prefixes:
        # Of several copies, such as a model and its moving average, the plan names all but the first.
        kept = {key: view for key, view in views.items() if key not in ignored}
        renamed = meta_names.as_transformers(checkpoint._with_views(kept), min(meta_prefixes, key=len))
        return renamed._with_views({**renamed, **{key: views[key] for key in ignored}})
    return checkpoint if views.keys() == checkpoint.keys() else checkpoint._with_views(views)


def _unwrapped(key: str) -> str:
    if "._" in f".{key}":  # a quick test, which spares most keys the regular expression
        key = WRAPPERS.sub("", key)
    # transformers 5.27 saves Kimi K2.5's layers under the name of those of its tower.
    key = key.replace("language_model.model.blocks.", "language_model.model.layers.")
    return _UNDER_ADAPTER.sub(".", key)


def _owners(names: Collection[str], end: str) -> list[str]:
    """Returns what comes before `end` in each name that has it."""
    return [name.removesuffix(end) for name in names if f".{name}".endswith(f".{end}")]


def _outer_prefix(checkpoint: Checkpoint, names: Collection[str]) -> str:
    """Returns what comes before the model's own keys, such as `state_dict.` or `module.`."""
    layers = tuple(f"{prefix}layers." for prefix in PREFIXES)
    if any(name.startswith(layers) for name in names):
        return ""
    owners = _owners(names, _EMBEDDING)
    outers = [_without_model_prefix(owner) for owner in owners]
    if len(owners) > 1:
        candidates = outers if len(set(outers)) > 1 else owners
        # Suggest a prefix that matches only one of the copies.
        glob = max(candidates, key=lambda prefix: (prefix not in PREFIXES, len(prefix)))
        raise CheckpointError(
            f"{checkpoint.name} holds a model under both {owners[0]!r} and {owners[1]!r}. List the keys of one in "
            f"`ignore`, as '{glob}*'."
        )
    return outers[0] if owners else ""


def _without_model_prefix(owner: str) -> str:
    """Removes the longest of the usual prefixes, such as `model.`, from the end of `owner`."""
    matching = [prefix for prefix in PREFIXES if f".{owner}".endswith(f".{prefix}")]
    return owner.removesuffix(max(matching, key=len))


def with_quantizer_extras(
    checkpoint: Checkpoint, biases: Collection[str], ignore: Sequence[str]
) -> Checkpoint:
    """Attaches the tensors that a quantizer adds to the packed weights beside them, so that an export keeps them.

    They are the scales of a quantized cache, and the zeros that AutoGPTQ gives a layer whose bias is not in `biases`.
    """
    views = dict(checkpoint)
    ignored = set(matched_by(checkpoint, ignore))
    for key in checkpoint:
        is_bias = key.endswith(".bias") and key not in biases
        if not (is_bias or is_for_the_cache(key)) or key in ignored:
            continue
        name = _weight_beside(key, views, is_bias)
        if name is None:
            continue
        tensor = as_tensor(key, views.pop(key))
        weight = copy.copy(views[name])
        assert isinstance(weight, PackedView)
        if is_bias:
            zeros = functools.partial(np.zeros, tensor.shape, tensor.dtype)
            constant = Constant(tensor, zeros, "zeros, as the layer has no bias")
        else:
            constant = carried(tensor)
        weight.constants += (constant,)
        views[name] = weight
    return checkpoint if len(views) == len(checkpoint) else checkpoint._with_views(views)


def _weight_beside(key: str, views: Mapping[str, View], is_bias: bool) -> str | None:
    """Returns the key of the packed weight that an added tensor belongs with, or None."""
    owner = key.rpartition(".")[0]
    modules = [owner]
    if not is_bias:  # a cache's scales stand in the attention module, or in one of its projections
        parent = owner.rpartition(".")[0]
        modules += [f"{owner}.o_proj", f"{parent}.o_proj"]
    for module in modules:
        if getattr(views.get(f"{module}.weight"), "published", None):
            return f"{module}.weight"
    return None
