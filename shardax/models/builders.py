"""From a checkpoint or a config to a model: its plan, its shapes, or fresh weights."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from shardax.aliases import Parsed
from shardax.dtypes import float_dtype
from shardax.errors import ConfigError, ShardaxWarning
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.schemes.registry import with_settings
from shardax.io.transfer.loader import part_views
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.layouts.initialisation import init
from shardax.layouts.kinds import Axes, Layouts, split_of
from shardax.layouts.targets import AnyMesh
from shardax.layouts.trees import flatten
from shardax.models.architecture import Architecture
from shardax.models.blank_headers import headers_of
from shardax.models.decoder import AXES, Decoder
from shardax.models.description import Description, describe_renamed
from shardax.models.families.catalog import read_config
from shardax.models.families.form import TRAINER_STATE, carried_globs
from shardax.models.layers.cache import CacheConfig
from shardax.models.origin import Origin, identity_of
from shardax.models.published_entries import under_usual_names, with_quantizer_extras
from shardax.nn.selection import Formats
from shardax.planning.key_globs import globs_of, matched_by, matching_keys
from shardax.planning.planner import make_plan
from shardax.planning.plans import Plan
from shardax.planning.rule_table import RuleTable, evaluate
from shardax.planning.unmatched import Advice

_COMPARED_AT_ONCE = 1 << 23  # values
_WRONG_CONFIG = "Check that the config is that of these weights."
_ADVICE = Advice(
    missing=f"{_WRONG_CONFIG} To take it from another checkpoint, pass sx.open(source, over=other).",
    unused="If the model can do without it, list it in `ignore`.",
    shape=_WRONG_CONFIG,
    transposed=_WRONG_CONFIG,
)
# An overlay would mix llama.cpp's keys with others.
_GGUF_ADVICE = dataclasses.replace(_ADVICE, missing="The file lacks it. Fetch or convert the model again.")
_ADAPTER_KEYS = "*.lora_*"
_ADAPTER_ADVICE = dataclasses.replace(
    _ADVICE,
    unused="This checkpoint holds an adapter, which sx.load_pretrained loads with its base. To plan the base alone, "
    f"list {_ADAPTER_KEYS!r} in `ignore`.",
)


def plan(
    checkpoint: Checkpoint,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    dtype: DTypeLike | None = None,
    quantize: Formats | None = None,
    cache: CacheConfig | None = None,
    ignore: str | Sequence[str] = (),
) -> Plan:
    """Returns the plan that `sx.load_pretrained` runs, for a checkpoint from `sx.open`. The mesh may be abstract.

    It reads headers only, unless a tied model stores a head too: that is compared with the embedding.
    """
    dtype = float_dtype(dtype)
    cache = _checked_cache(cache)
    ignore = globs_of(ignore)
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    stored = checkpoint
    checkpoint = under_usual_names(checkpoint, ignore)
    # What a misspelt glob leaves in, such as an adapter or a second head, would become part of the model.
    matching_keys(
        dict.fromkeys([*stored, *checkpoint, *checkpoint.unread]), ignore, "ignore", checkpoint.name
    )
    description = describe_renamed(checkpoint, ignore)
    architecture = description.architecture
    form = description.form
    _warn_of_unknown_axes(layouts, architecture)
    if is_gguf and dtype is None:
        dtype = _gguf_dtype(checkpoint.config or {})
    like = abstract_decoder(architecture, jnp.float32 if dtype is None else dtype)
    if description.formats:
        checkpoint = with_quantizer_extras(checkpoint, _bias_keys(like, description, checkpoint), ignore)
    origin = Origin.of(description.family, form, checkpoint.config or {}, checkpoint)
    carried = matched_by(checkpoint, carried_globs(form.prefix, architecture.unused))
    origin = dataclasses.replace(origin, ignore=ignore, carried=identity_of(checkpoint, carried))

    def plan_for(like: Decoder) -> Plan:
        like.origin = origin
        like.cache = cache
        advice = _GGUF_ADVICE if is_gguf else _ADVICE
        if _ADAPTER_KEYS not in ignore and matched_by(checkpoint, [_ADAPTER_KEYS]):
            advice = _ADAPTER_ADVICE
        return plan_of(like, checkpoint, advice, mesh=mesh, layouts=layouts, dtype=dtype, quantize=quantize)

    configured_plan = plan_for(like)
    embedding = f"{form.embedding}.weight"
    head = f"{form.head}.weight"
    has_spare_head = head in configured_plan.ignored and not matched_by([head], ignore)
    if not has_spare_head or _have_equal_values(checkpoint[embedding], checkpoint[head]):
        return configured_plan
    # The stored weights overrule the config, as they do in transformers.
    warnings.warn(
        f"The config of {checkpoint.name} ties the head to the embedding, but {head!r} differs from "
        f"{embedding!r}. Both are loaded and the model is not tied, which takes memory for "
        f"{checkpoint[head].size:,} more weights.",
        ShardaxWarning,
        stacklevel=2,
    )
    untied = dataclasses.replace(architecture, tied=False)
    return plan_for(abstract_decoder(untied, like.dtype))


def abstract(
    source: Checkpoint | Mapping[str, Parsed],
    *,
    dtype: DTypeLike | None = None,
    quantize: Formats | None = None,
) -> Decoder:
    """Returns the model of an open checkpoint or a config, with shapes for weights: a `like` for `sx.restore`."""
    if isinstance(source, Checkpoint) or not isinstance(source, Mapping):
        return plan(source, dtype=dtype, quantize=quantize).abstract()
    architecture, dtype, origin = _from_config(source, dtype)
    like = abstract_decoder(architecture, dtype)
    like.origin = origin
    if quantize is None:
        return like
    return plan_of(like, headers_of(like), quantize=quantize).abstract()


def create(
    config: Mapping[str, Parsed],
    *,
    seed: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    layouts: Layouts | None = None,
    dtype: DTypeLike | None = None,
    cache: CacheConfig | None = None,
) -> Decoder:
    """Returns a dense model with random weights, made in its layouts, from the object in a config.json.

    `dtype=None` takes the config's, else float32. The other arguments are those of `sx.load_pretrained`.
    """
    architecture, dtype, origin = _from_config(config, dtype)
    cache = _checked_cache(cache)
    _warn_of_unknown_axes(layouts, architecture)

    def make() -> Decoder:
        model = Decoder(architecture, dtype=dtype, rngs=nnx.Rngs(seed))
        model.origin = origin
        model.cache = cache
        return model

    if layouts is None and mesh is None:
        return make()
    return init(make, jax.sharding.PartitionSpec() if layouts is None else layouts, mesh=mesh)


def abstract_decoder(architecture: Architecture, dtype: DTypeLike) -> Decoder:
    """Returns the decoder with shapes for weights. Only one layer of each kind is traced."""
    kinds = tuple(dict.fromkeys(architecture.layers))
    short = dataclasses.replace(architecture, layers=kinds)
    model = nnx.eval_shape(lambda: Decoder(short, dtype=dtype, rngs=nnx.Rngs(0)))
    blocks = dict(zip(kinds, model.layers, strict=True))
    model.layers = nnx.List([nnx.clone(blocks[layer]) for layer in architecture.layers])
    model.architecture = architecture
    return model


def plan_of(like: Decoder, checkpoint: Checkpoint, advice: Advice = _ADVICE, **options: Any) -> Plan:
    """Returns the plan that fills `like` from `checkpoint` by the rules of its origin."""
    family = like.origin.family
    form = like.origin.form
    spare_head = []
    if like.architecture.tied and form.embedding != form.head:
        spare_head.append(f"{form.head}.weight")
    rules = family.rules(like.architecture, form)
    return make_plan(
        like,
        checkpoint,
        rules,
        ignore=(*TRAINER_STATE, *spare_head, *like.origin.ignore),
        carry=carried_globs(form.prefix, like.architecture.unused),
        cast="stored",
        order=_layer_number,
        advice=advice,
        **options,
    )


def _bias_keys(like: Decoder, description: Description, checkpoint: Checkpoint) -> set[str]:
    """Returns the stored biases that the model takes."""
    if not any(key.endswith(".bias") for key in checkpoint):
        return set()
    table = RuleTable(description.family.rules(description.architecture, description.form))
    leaves, _ = flatten(like)
    keys: set[str] = set()
    for leaf in leaves:
        if leaf.path.endswith("bias") and (found := table.find(leaf.path)):
            rule, indices = found
            keys.update(evaluate(rule, indices, checkpoint.get, None).keys)
    return keys


def _layer_number(path: str) -> int:
    """Returns the layer of a parameter, or -1 for one outside the layers, so that those are loaded first."""
    return int(path.split(".")[1]) if path.startswith("layers.") else -1


def _from_config(
    config: Mapping[str, Parsed], dtype: DTypeLike | None
) -> tuple[Architecture, np.dtype, Origin]:
    """Returns the architecture, the dtype and the origin of a model that has only a config."""
    if not isinstance(config, Mapping):
        raise ConfigError(f"Expected the object in a config.json, as a dict, but got {config!r}.")
    family, architecture = read_config(config)
    if dtype is None:
        dtype = _configured_dtype(config) or jnp.float32
    checked_dtype = np.dtype(float_dtype(dtype))
    origin = Origin.of(family, family.form, with_settings(config, None), None)
    return architecture, checked_dtype, origin


def _configured_dtype(config: Mapping[str, Parsed]) -> Parsed:
    """Returns the dtype that a config names, or None."""
    for level in (config, config.get("text_config") or {}):
        for name in ("dtype", "torch_dtype"):
            if level.get(name) is not None:
                return level[name]
    return None


def _gguf_dtype(config: Mapping[str, Parsed]) -> np.dtype:
    """Returns one dtype for a GGUF model, whose biases and routers are float32 whatever the model's dtype was.

    llama.cpp computes in float32 with float16 weights, so such files are made of models that overflow float16.
    """
    named = float_dtype(_configured_dtype(config))
    return np.dtype(np.float32) if named is None or named == np.float16 else named


def _checked_cache(cache: CacheConfig | None) -> CacheConfig:
    if not isinstance(cache, CacheConfig | None):
        raise ConfigError(f"`cache` must be an sx.models.CacheConfig, but is {cache!r}.")
    return cache or CacheConfig()


def _warn_of_unknown_axes(layouts: Layouts | None, architecture: Architecture) -> None:
    """Warns of axis names that the model lacks. `Axes` skips those, so a misspelt one replicates the weights."""
    names: set[str] = set()
    for layout in layouts.values() if isinstance(layouts, Mapping) else [layouts]:
        split = split_of(layout)
        split = getattr(split, "within", split)
        if isinstance(split, Axes):
            names.update(name for name, _ in split.mapping)
    if names.issubset(AXES):
        return
    # A user's own kind of layer may name further axes.
    leaves, _ = flatten(abstract_decoder(architecture, jnp.float32))
    own_axes = {name for leaf in leaves for name in leaf.axes or () if name}
    known = [*AXES, *sorted(own_axes.difference(AXES))]
    if unknown := sorted(names.difference(known)):
        warnings.warn(
            f"The layout names {', '.join(unknown)}, which splits nothing, so each device may need more memory "
            f"than you meant. The model's axes are {', '.join(known)}.",
            ShardaxWarning,
            stacklevel=3,
        )


def _have_equal_values(first: View, second: View) -> bool:
    """Compares two stored matrices, a block of rows at a time."""
    if first is second:
        return True
    if (first.shape, first.format) != (second.shape, second.format):
        return False
    step = max(1, _COMPARED_AT_ONCE // first.shape[1])
    for start in range(0, first.shape[0], step):
        first_parts = part_views(first[start : start + step])
        second_parts = part_views(second[start : start + step])
        if first_parts.keys() != second_parts.keys():
            return False
        for name, part in first_parts.items():
            if not np.array_equal(read_box(part), read_box(second_parts[name])):
                return False
    return True
