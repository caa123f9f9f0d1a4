"""A checkpoint's entries as a family's rules expect them, whatever trainer or quantizer wrote it."""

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
    """Returns the checkpoint under transformers' keys, without what trainers add. Those to `ignore` stay."""
    if not isinstance(checkpoint, Checkpoint):
        raise ConfigError(f"Expected an open checkpoint, but got {checkpoint!r}. Pass sx.open(source).")
    if isinstance(checkpoint, GgufCheckpoint):
        return as_transformers(checkpoint)
    ignored = set(matched_by(checkpoint, ignore))
    keys = [key for key in checkpoint if key not in ignored]
    names = {key: _unwrapped(key) for key in keys}
    of_meta = _owners(names.values(), meta_names.EMBEDDING)
    outer = _outer_prefix(checkpoint, names.values())
    views: dict[str, View] = {}
    for key, view in checkpoint.items():
        name = names[key].removeprefix(outer) if key in names else key
        if name in views:
            raise CheckpointError(
                f"{checkpoint.name} has {name!r} a second time, as {key!r}. List one in `ignore`."
            )
        views[name] = view
    if of_meta:
        # Of several copies, such as a model and its moving average, the plan names all but the first.
        kept = {key: view for key, view in views.items() if key not in ignored}
        renamed = meta_names.as_transformers(checkpoint._with_views(kept), min(of_meta, key=len))
        return renamed._with_views({**renamed, **{key: views[key] for key in ignored}})
    return checkpoint if views.keys() == checkpoint.keys() else checkpoint._with_views(views)


def _unwrapped(key: str) -> str:
    key = WRAPPERS.sub("", key) if "._" in f".{key}" else key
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
    outers = [
        owner.removesuffix(max((p for p in PREFIXES if f".{owner}".endswith(f".{p}")), key=len))
        for owner in owners
    ]
    if len(owners) > 1:
        glob = max(
            outers if len(set(outers)) > 1 else owners, key=lambda outer: (outer not in PREFIXES, len(outer))
        )
        raise CheckpointError(
            f"{checkpoint.name} holds a model under both {owners[0]!r} and {owners[1]!r}. List the keys of one in "
            f"`ignore`, as '{glob}*'."
        )
    return outers[0] if owners else ""


def with_riders(checkpoint: Checkpoint, biases: Collection[str], ignore: Sequence[str]) -> Checkpoint:
    """Hands the tensors that a quantizer adds to the packed weights beside them, which take them to an export.

    They are the scales of a quantized cache, and the zeros that AutoGPTQ gives a layer whose bias is not in `biases`.
    """
    views = dict(checkpoint)
    ignored = set(matched_by(checkpoint, ignore))
    for key in checkpoint:
        is_bias = key.endswith(".bias") and key not in biases
        if not (is_bias or is_for_the_cache(key)) or key in ignored:
            continue
        if (name := _weight_beside(key, views, is_bias)) is None:
            continue
        tensor = as_tensor(key, views.pop(key))
        weight = copy.copy(views[name])
        assert isinstance(weight, PackedView)
        zeros = Constant(
            tensor, functools.partial(np.zeros, tensor.shape, tensor.dtype), "zeros, as the layer has no bias"
        )
        weight.constants += (zeros if is_bias else carried(tensor),)
        views[name] = weight
    return checkpoint if len(views) == len(checkpoint) else checkpoint._with_views(views)


def _weight_beside(key: str, views: Mapping[str, View], is_bias: bool) -> str | None:
    owner = key.rpartition(".")[0]
    modules = [owner] if is_bias else [owner, f"{owner}.o_proj", f"{owner.rpartition('.')[0]}.o_proj"]
    weights = (f"{module}.weight" for module in modules)
    return next((name for name in weights if getattr(views.get(name), "published", None)), None)
