"""Loading the adapters that PEFT and mlx-lm write."""

import os
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from flax import nnx

from shardax.aliases import Parsed, Tree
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
    unused_tensor_error,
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
    config: Mapping[str, Parsed] | None = None,
    name: str | None = None,
) -> Model:
    """Returns a new model with the adapters of PEFT or mlx-lm, in float32 and laid out as their layers are.

    It shares the base's weights, except those that the adapter replaces whole. A decoder takes on the adapter's
    vocabulary, and gets a head of its own if the adapter changes its tied embedding and head differently.

    Args:
        model: The base: an NNX model or Linen's variables.
        source: The adapter's folder, a trainer's checkpoint that holds it, or `sx.open(name)` for one on the Hub.
        plan: For a ported model, the plan that loaded it. Its rules give the layers' names in PyTorch.
        rngs: Turns on the adapter's dropout, to continue training. Without it the rate is only kept for saving.
        config: Stands in for adapter_config.json, which a trainer's checkpoint may lack.
        name: Which adapter to take from a trainer's checkpoint that holds several.
    """
    if not isinstance(rngs, nnx.Rngs | None):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but is {rngs!r}.")
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"`config` is the dict that an adapter_config.json holds, but got {config!r}.")
    return _with_adapter(model, peft_files.read(source, config, name), plan, rngs)


def _with_adapter(model: Tree, files: AdapterFiles, plan: Plan | None, rngs: nnx.Rngs | None) -> Tree:
    is_mlx = mlx_adapters.is_mlx(files.config)
    config = MlxConfig.read(files.config) if is_mlx else PeftConfig.read(files.config)
    root = root_of(model, plan, files.tensors)
    tensors = dict(files.tensors)  # each step below removes the tensors that it uses
    extras = None
    if root is not None:
        # mlx-lm, and transformers before 4.52, give the head this name in a model with a tower.
        tensors = {
            key.replace(f"language_model.{HEAD}.", f"{HEAD}."): value for key, value in tensors.items()
        }
        extras = _take_extras(tensors, files, config, model, root)

    attends = True
    tied_head: dict[str, Adapter] = {}
    if isinstance(config, PeftConfig):
        model, tied_head = _with_ends_and_whole_weights(model, tensors, config, plan, root)
        # In PEFT, an embedding's adapter does not reach a head that shares its table.
        attends = root is not None or config.keeps_tie
    adapters, magnitudes, rates = _take_adapters(tensors, tied_head, files, config, model, plan, root)
    for rate in sorted({config.dropout, *rates.values()}):
        at_this_rate = {path: adapter for path, adapter in adapters.items() if rates[path] == rate}
        model = with_adapters(model, at_this_rate, rate, rngs, attends, magnitudes)
    if extras is not None:
        setattr(model, EXTRAS, extras)
    return model


def _take_extras(
    tensors: dict[str, np.ndarray],
    files: AdapterFiles,
    config: PeftConfig | MlxConfig,
    model: Decoder,
    root: str,
) -> AdapterExtras | None:
    """Takes out of `tensors` what adapts parts outside the decoder, as the target `q_proj` does in a vision tower."""
    keys = matched_by(tensors, carried_globs(root, model.architecture.unused))
    if len(keys) == len(tensors):
        raise UnusedSourceError(
            f"{len(keys)} tensors of the adapter, such as {min(keys)!r}, are no part of the text model, and it has "
            "no others. Use the base as it is."
        )
    extra_tensors = {}
    sizes = {}
    saved: list[str] = []
    for key in sorted(keys, key=lambda key: ".lora_" in key):  # a whole weight comes before its correction
        tensor = tensors.pop(key)
        if key.endswith((".lora_a", ".lora_b")):  # mlx-lm's, which are kept in PEFT's form
            key = f"{key[:-1]}{key[-1].upper()}.weight"
            tensor = tensor.T
        module = module_of(key)
        if module is None:  # a whole weight
            owner, _, suffix = key.replace(".base_layer.", ".").rpartition(".")
            extra_tensors[f"{loaded_name(owner, model.origin.config)}.{suffix}"] = tensor
            if isinstance(config, PeftConfig):
                saved += [end for end in config.saved if is_saved(owner, (end,))]
            continue
        name = loaded_name(module, model.origin.config)
        extra_tensors[name + key.removeprefix(module)] = tensor
        if key.endswith(("A.weight", "_A")):
            scale = config.rank_and_scale(module)[1] if isinstance(config, PeftConfig) else config.scale
            sizes[name] = (len(tensor), scale)

    matrices = [key for key in extra_tensors if module_of(key)]
    if len(matrices) != 2 * len(sizes):
        raise MissingSourceError(
            f"The adapter has only half of the matrices of a module among {list(keys)[:4]}."
        )
    if not extra_tensors and not files.side_files:
        return None
    return AdapterExtras.of(extra_tensors, sizes, tuple(dict.fromkeys(saved)), files.side_files)


def _with_ends_and_whole_weights(
    model: Tree, tensors: dict[str, np.ndarray], config: PeftConfig, plan: Plan | None, root: str | None
) -> tuple[Tree, dict[str, Adapter]]:
    """Takes the whole weights out of `tensors`, and a tied decoder's adapters of its embedding and head.

    Returns the model and those two adapters, by target. The model has those weights, the adapter's vocabulary
    and, if it needs one, a head of its own.
    """
    whole_keys = [key for key in tensors if ".lora_" not in key]
    whole = {key.replace(".base_layer.", "."): tensors.pop(key) for key in whole_keys}
    embedding = f"{root}embed_tokens"
    adapts_an_end = root is not None and any(key.startswith((f"{embedding}.", f"{HEAD}.")) for key in tensors)
    if not whole and not adapts_an_end:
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
        if not tied_heads.shares_head(model):
            names = names_of(model, plan, root)
    return with_whole_weights(model, whole, saved, names), ends


def _take_adapters(
    tensors: dict[str, np.ndarray],
    taken: Mapping[str, Adapter],
    files: AdapterFiles,
    config: PeftConfig | MlxConfig,
    model: Tree,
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
            by_target = peft_tensors.take_magnitudes(tensors, targets)
            by_layer = modules.incoming_magnitudes(by_target, magnitude_on_host)
            # A part of a fused module may have a magnitude and no correction.
            adapters |= {path: zero_adapter(sites[path].shape) for path in by_layer if path not in adapters}
            magnitudes |= by_layer
        for name, paths in modules.layers().items():
            if name in found:
                rates |= dict.fromkeys(paths, _dropout_rate(files, name, config.dropout))
        if not tensors:
            break
        # The other spellings differ only in the names of experts and routers.
        sites = {path: site for path, site in sites.items() if path not in adapters and ".mlp." in path}
    file = peft_tensors.WEIGHTS if isinstance(config, PeftConfig) else MLX_ADAPTER
    raise_all([unused_tensor_error(key, file) for key in tensors])
    return adapters, magnitudes, rates


def _dropout_rate(files: AdapterFiles, name: str, default: float) -> float:
    rate = files.scalars.get(DROPOUT + name, default)
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ConfigError(
            f"The adapter of {name} has the dropout {rate!r}, which is no rate from 0 to below 1."
        )
    return rate
