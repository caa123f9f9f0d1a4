"""`load_adapter`: the adapters of PEFT and mlx-lm."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from shardax.errors import ConfigError, MissingSourceError, UnusedSourceError, raise_all
from shardax.io.formats.weight_names import MLX_ADAPTER
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.adapters import mlx_adapters, peft_files, peft_tensors, tied_heads
from shardax.models.adapters.extras import AdapterExtras, module_of
from shardax.models.adapters.low_rank import Adapter, zero_adapter
from shardax.models.adapters.mlx_adapters import MlxConfig
from shardax.models.adapters.modules import Adaptable, Modules
from shardax.models.adapters.peft_config import PeftConfig, is_saved
from shardax.models.adapters.peft_files import DROPOUT, AdapterFiles
from shardax.models.adapters.tied_heads import HEAD
from shardax.models.adapters.torch_names import names_of, root_of, spellings_of
from shardax.models.adapters.whole_weights import (
    magnitude_on_host,
    under_stored_keys,
    unused,
    with_whole_weights,
)
from shardax.models.decoder import Decoder
from shardax.models.families.form import carried_globs
from shardax.nn.adapter import EXTRAS
from shardax.nn.attachment import with_adapters
from shardax.nn.sites import sites_of
from shardax.planning.key_globs import matched_by
from shardax.planning.plans import Plan
from shardax.planning.porting.transformers_names import loaded_name

Model = TypeVar("Model")


def load_adapter(
    model: Model,
    source: str | os.PathLike[str] | Checkpoint,
    *,
    plan: Plan | None = None,
    rngs: nnx.Rngs | None = None,
    config: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Model:
    """Returns a new model with the adapters of PEFT or mlx-lm, in float32 and laid out as their layers are.

    It shares the weights, but for those that the adapter brings whole. A decoder takes on the adapter's
    vocabulary, and gets a head of its own if the adapter treats its tied embedding and head apart.

    Args:
        model: The base: an NNX model or Linen's variables.
        source: The adapter's folder, a trainer's checkpoint that holds it, or `sx.open(name)` for one on the Hub.
        plan: As for `save_adapter`.
        rngs: To train on with the adapter's dropout, which is otherwise only kept for `save_adapter`.
        config: Stands in for adapter_config.json, which a trainer's checkpoint may lack.
        name: Which adapter to take from a trainer's checkpoint that holds several.
    """
    if not isinstance(rngs, nnx.Rngs | None):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but is {rngs!r}.")
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"`config` is the dict that an adapter_config.json holds, but got {config!r}.")
    return _with_adapter(model, peft_files.read(source, config, name), plan, rngs)


def _with_adapter(model: Model, files: AdapterFiles, plan: Plan | None, rngs: nnx.Rngs | None) -> Model:
    config = (
        MlxConfig.read(files.config) if mlx_adapters.is_mlx(files.config) else PeftConfig.read(files.config)
    )
    root = root_of(model, plan, files.tensors)
    # Beside a tower the head is named so in mlx-lm, and in transformers before 4.52.
    beside_tower = f"language_model.{HEAD}." if root is not None else f"{HEAD}."
    tensors = {key.replace(beside_tower, f"{HEAD}."): tensor for key, tensor in files.tensors.items()}
    adapted: Any = model
    extras = None if root is None else _take_extras(tensors, files, config, adapted, root)

    attends = True
    tied_head: dict[str, Adapter] = {}
    if isinstance(config, PeftConfig):
        adapted, tied_head = _with_ends_and_whole_weights(adapted, tensors, config, plan, root)
        # In PEFT, an embedding's adapter does not reach a head that shares its table.
        attends = root is not None or config.keeps_tie
    adapters, magnitudes, rates = _take_adapters(tensors, tied_head, files, config, adapted, plan, root)
    for rate in sorted({config.dropout, *rates.values()}):
        own = {path: adapter for path, adapter in adapters.items() if rates[path] == rate}
        adapted = with_adapters(adapted, own, rate, rngs, attends, magnitudes)
    if extras is not None:
        setattr(adapted, EXTRAS, extras)
    return adapted


def _take_extras(
    tensors: dict[str, np.ndarray],
    files: AdapterFiles,
    config: PeftConfig | MlxConfig,
    model: Decoder,
    root: str,
) -> AdapterExtras | None:
    """Takes out of `tensors` what adapts the parts that the decoder does without, as a target `q_proj` does."""
    keys = matched_by(tensors, carried_globs(root, model.architecture.unused))
    if len(keys) == len(tensors):
        raise UnusedSourceError(
            f"{len(keys)} tensors of the adapter, such as {min(keys)!r}, are no part of the text model, and it has "
            "no others. Use the base as it is."
        )
    own = {}
    sizes = {}
    saved: dict[str, None] = {}
    for key in sorted(keys, key=lambda key: ".lora_" in key):  # a whole weight comes before its correction
        tensor = tensors.pop(key)
        if key.endswith((".lora_a", ".lora_b")):
            key = f"{key[:-1]}{key[-1].upper()}.weight"
            tensor = tensor.T
        module = module_of(key) or key.replace(".base_layer.", ".").rpartition(".")[0]
        name = loaded_name(module, model.origin.config)
        if module_of(key) is None:
            own[f"{name}.{key.rpartition('.')[2]}"] = tensor
            ends = config.saved if isinstance(config, PeftConfig) else ()
            saved |= {end: None for end in ends if is_saved(module, (end,))}
            continue
        own[name + key.removeprefix(module)] = tensor
        if key.endswith(("A.weight", "_A")):
            scale = config.rank_and_scale(module)[1] if isinstance(config, PeftConfig) else config.scale
            sizes[name] = (len(tensor), scale)
    if len([key for key in own if module_of(key)]) != 2 * len(sizes):
        raise MissingSourceError(
            f"The adapter has only half of the matrices of a module among {list(keys)[:4]}."
        )
    return AdapterExtras.of(own, sizes, tuple(saved), files.side_files) if own or files.side_files else None


def _with_ends_and_whole_weights(
    model: Any, tensors: dict[str, np.ndarray], config: PeftConfig, plan: Plan | None, root: str | None
) -> tuple[Any, dict[str, Adapter]]:
    """Takes the whole weights out of `tensors`, and a tied decoder's adapters of its embedding and head.

    Returns the model with those weights, with the adapter's vocabulary and if need be a head of its own, and
    those two adapters by target.
    """
    whole = {
        key.replace(".base_layer.", "."): tensors.pop(key) for key in list(tensors) if ".lora_" not in key
    }
    embedding = f"{root}embed_tokens"
    if not whole and (
        root is None or not any(key.startswith((f"{embedding}.", f"{HEAD}.")) for key in tensors)
    ):
        return model, {}
    if root is not None:
        model = tied_heads.with_vocabulary(model, whole, embedding)
    names = names_of(model, plan, root)
    whole = under_stored_keys(whole, names, model, config)
    saved = {key for key in whole if is_saved(names.loaded(key.rpartition(".")[0]), config.saved)}
    ends: dict[str, Adapter] = {}
    if root is not None and tied_heads.shares_head(model):
        shape = (model.architecture.vocab, model.architecture.hidden)
        targets = {embedding: Adaptable(shape, embedding=True), HEAD: Adaptable(shape[::-1])}
        ends = peft_tensors.take_adapters(tensors, targets, config)
        model = tied_heads.with_fitting_head(model, ends, whole, embedding, saved, config.keeps_tie)
        names = names if tied_heads.shares_head(model) else names_of(model, plan, root)
    return with_whole_weights(model, whole, saved, names), ends


def _take_adapters(
    tensors: dict[str, np.ndarray],
    taken: Mapping[str, Adapter],
    files: AdapterFiles,
    config: PeftConfig | MlxConfig,
    model: Any,
    plan: Plan | None,
    root: str | None,
) -> tuple[dict[str, Adapter], dict[str, np.ndarray], dict[str, float]]:
    """Returns each layer's adapter, magnitude and dropout, from all `tensors` and the adapters `taken` before."""
    sites = sites_of(model)
    adapters: dict[str, Adapter] = {}
    magnitudes: dict[str, np.ndarray] = {}
    rates: dict[str, float] = {}
    for names in spellings_of(model, plan, root):
        modules = Modules(sites, names)
        if isinstance(config, PeftConfig):
            found = {**taken, **peft_tensors.take_adapters(tensors, modules.targets, config)}
        else:
            found = mlx_adapters.take_adapters(tensors, modules.targets, config)
        adapters |= modules.incoming(found)
        if isinstance(config, PeftConfig) and config.dora:
            targets = {name: target for name, target in modules.targets.items() if name in found}
            own = modules.incoming_magnitudes(
                peft_tensors.take_magnitudes(tensors, targets), magnitude_on_host
            )
            # A part of a fused module may have a magnitude and no correction.
            adapters |= {path: zero_adapter(sites[path].shape) for path in own if path not in adapters}
            magnitudes |= own
        for name, paths in modules.layers().items():
            if name in found:
                rates |= dict.fromkeys(paths, _rate(files, name, config.dropout))
        if not tensors:
            break
        sites = {path: site for path, site in sites.items() if path not in adapters and ".mlp." in path}
    raise_all(
        [unused(key) if isinstance(config, PeftConfig) else unused(key, MLX_ADAPTER) for key in tensors]
    )
    return adapters, magnitudes, rates


def _rate(files: AdapterFiles, name: str, default: float) -> float:
    rate = files.scalars.get(DROPOUT + name, default)
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ConfigError(
            f"The adapter of {name} has the dropout {rate!r}, which is no rate from 0 to below 1."
        )
    return rate
