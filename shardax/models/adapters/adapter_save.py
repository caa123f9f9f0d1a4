"""Saving LoRA adapters in PEFT's format."""

import json
import os
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from shardax.aliases import Parsed, Tree
from shardax.errors import ExportError, ShapeMismatchError
from shardax.geometry.box import Shape
from shardax.io.files.file import Meter
from shardax.io.formats.safetensors.header import blank
from shardax.io.transfer.saver import Outgoing
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View
from shardax.models.adapters import peft_tensors, tied_heads
from shardax.models.adapters.extras import AdapterExtras
from shardax.models.adapters.low_rank import Adapter
from shardax.models.adapters.modules import WITHIN_ATTENTION, Adaptable, Modules
from shardax.models.adapters.peft_config import FILE, config_values, is_saved
from shardax.models.adapters.peft_files import DROPOUT
from shardax.models.adapters.peft_tensors import MAGNITUDE, ROOT, WEIGHTS
from shardax.models.adapters.saved_weights import whole_weights
from shardax.models.adapters.tied_heads import HEAD
from shardax.models.adapters.torch_names import TorchNames, names_of, root_of
from shardax.models.adapters.whole_weights import magnitude_on_host, on_host
from shardax.models.decoder import Decoder
from shardax.nn.adapter import EXTRAS, DoRA
from shardax.nn.sites import Site, sites_of
from shardax.planning import exporter
from shardax.planning.inverse import Inverse, Parameter, outgoing_of
from shardax.planning.plans import Plan
from shardax.planning.porting.transformers_names import loaded_name, unknown_renames
from shardax.planning.rule_table import evaluate
from shardax.planning.rules import Key

_NO_EXTRAS = AdapterExtras.of({}, {}, (), {})


def save_adapter(model: Tree, folder: str | os.PathLike[str], *, plan: Plan | None = None) -> None:
    """Writes the adapters of `model`, in any layout, as a folder that PEFT loads. All processes call it.

    Its `modules_to_save` go with them, and so do a classifier's head and a resized embedding.

    Args:
        model: An NNX model or Linen's variables.
        folder: Local, or under s3:// or gs://.
        plan: For a ported model, the one that loaded it. Its rules give the layers' names in PyTorch.
    """
    exporter.write(lambda: _inverse(model, plan), folder)


def _inverse(model: Tree, plan: Plan | None) -> Inverse:
    """Returns everything that the adapter's folder will hold."""
    root = root_of(model, plan)
    names = names_of(model, plan, root)
    sites = sites_of(model)
    adapted = {path: site for path, site in sites.items() if site.adapter is not None}
    if not adapted:
        raise ExportError("The model has no adapter to save. Add one with sx.nn.add_lora.")
    _check_peft_finds(names.config or {}, adapted)
    modules = Modules(sites, names)
    adapters = modules.outgoing({path: _on_host(site) for path, site in adapted.items()})
    parameters, saved = whole_weights(model, names, root)
    shapes = dict(names.shapes)
    if root is not None and tied_heads.shares_head(model):
        _repeat_for_head(f"{root}embed_tokens", adapters, modules.targets, parameters, shapes, saved)
    if both := [name for name in adapters if is_saved(name, tuple(saved))]:
        raise ExportError(
            f"{both[0]} has an adapter, but PEFT takes it for part of a module that is saved whole, as it matches "
            f"the end of a name. Keep one of the two."
        )

    extras = getattr(model, EXTRAS, _NO_EXTRAS)
    arrays = peft_tensors.tensors_of(adapters, modules.targets) | dict(extras.tensors)
    is_dora = any(isinstance(site.adapter, DoRA) for site in adapted.values())
    if is_dora:
        arrays |= _magnitudes(modules, adapters)
    copies: dict[str, View] = {key: ArrayTensor(key, array, Meter()) for key, array in arrays.items()}
    owners = tuple(f"{key.rpartition('.')[0]}." for parameter in parameters for key in parameter.keys)
    copies |= {names.loaded_key(key): view for key, view in names.counters.items() if key.startswith(owners)}
    adapted_names = {*adapters, *extras.sizes}
    stored, outgoing = _stored_tensors(
        copies, parameters, shapes, names, adapted_names, _renamings(model, plan)
    )

    rates = _dropout_rates(modules, sites, adapters)
    config = _config(model, plan, adapters, modules.targets, extras, saved, rates)
    if is_dora:
        config["use_dora"] = True
    source = Checkpoint({}, name="the adapter", meters=[])
    source._entry = WEIGHTS
    source._side_files = {**extras.files, FILE: json.dumps(config, indent=2).encode()}
    other_rates = {DROPOUT + name: rate for name, rate in rates.items() if rate != config["lora_dropout"]}
    return Inverse(stored, None, outgoing, source, scalars=other_rates)


def _repeat_for_head(
    embedding: str,
    adapters: dict[str, Adapter],
    targets: dict[str, Adaptable],
    parameters: list[Parameter],
    shapes: dict[str, Shape],
    saved: list[str],
) -> None:
    """Adds for a tied head whatever is saved for the `embedding`, since PEFT treats the two as separate modules."""
    if embedding in adapters:
        adapters[HEAD] = tied_heads.mirrored(adapters[embedding])
        targets[HEAD] = Adaptable(targets[embedding].shape[::-1])
    head_key = f"{HEAD}.weight"
    tables = [parameter for parameter in parameters if parameter.keys == (f"{embedding}.weight",)]
    for table in tables:
        parameters.append(Parameter(table.leaf, [(Key(head_key), {})], (head_key,)))
        shapes[head_key] = table.leaf.shape
    if embedding in saved:
        saved.append(HEAD)


def _stored_tensors(
    copies: Mapping[str, View],
    parameters: list[Parameter],
    shapes: Mapping[str, Shape],
    names: TorchNames,
    adapted: set[str],
    renamings: list[Callable[[str], str]],
) -> tuple[dict[str, View], list[Outgoing]]:
    """Returns the file's tensors, under each of the `renamings`, and the values that fill them.

    `copies` are stored as they are, and `parameters` through their rules.
    """
    stored: dict[str, View] = {}
    outgoing = []
    for rename in renamings:
        for key, view in copies.items():
            name = ROOT + rename(_peft_key(key, adapted))
            if name not in stored:
                stored[name] = blank(name, view.shape, view.dtype)
                outgoing.append(Outgoing(name, view, stored[name]))
        added: dict[str, View] = {}  # by the keys that the rules read
        for parameter in parameters:
            for key in parameter.keys:
                name = ROOT + rename(_peft_key(names.loaded_key(key), adapted))
                if name not in stored:
                    stored[name] = blank(name, shapes[key], parameter.leaf.dtype)
                    added[key] = stored[name]
            if added.keys() >= set(parameter.keys):
                _check_shape(parameter, added)
                outgoing += outgoing_of(parameter, added.get)
    return stored, outgoing


def _dropout_rates(modules: Modules, sites: Mapping[str, Site], adapted: Iterable[str]) -> dict[str, float]:
    """Returns the dropout of each adapted target but embeddings. A fused one takes the highest of its layers'."""
    layers = modules.layers()
    rates = {}
    for name in adapted:
        if name in layers and not modules.targets[name].embedding:
            rates[name] = max(_dropout(sites[path]) for path in layers[name])
    return rates


def _magnitudes(modules: Modules, adapters: Mapping[str, Adapter]) -> dict[str, np.ndarray]:
    """Returns DoRA's tensors. PEFT has one kind for all modules, so plain adapters get neutral ones."""
    for name in adapters:
        target = modules.targets[name]
        if target.parameter or target.embedding or name.endswith(WITHIN_ATTENTION):
            raise ExportError(
                f"An adapter with DoRA is saved for linear modules only, and in PyTorch {name} is none. Merge the "
                "adapter and export the model, or keep it with sx.save."
            )
    magnitudes = modules.outgoing_magnitudes(adapters, magnitude_on_host)
    return {f"{name}.{MAGNITUDE}": magnitude for name, magnitude in magnitudes.items()}


def _config(
    model: Tree,
    plan: Plan | None,
    adapters: Mapping[str, Adapter],
    targets: Mapping[str, Adaptable],
    extras: AdapterExtras,
    saved: list[str],
    rates: Mapping[str, float],
) -> dict[str, Parsed]:
    """Returns the content of adapter_config.json."""
    renamings = _renamings(model, plan)

    def spellings(names: Collection[str]) -> list[str]:
        return list(dict.fromkeys(rename(name) for rename in renamings for name in names))

    sizes: dict[str, tuple[int, float]] = {}
    for name, adapter in adapters.items():
        if WITHIN_ATTENTION not in name:
            sizes |= dict.fromkeys(spellings([name]), (adapter.rank, adapter.scale))
    bare = spellings(peft_tensors.parameters_among({name: targets[name] for name in adapters}))
    config = config_values(sizes | dict(extras.sizes), bare, _task_type(model), _base_name(model, plan))
    # PEFT has one rate for all modules, and refuses any beside a bare weight.
    config["lora_dropout"] = 0.0
    if rates and not bare:
        config["lora_dropout"] = statistics.mode(rates.values())
    if saved or extras.saved:
        config["modules_to_save"] = [*spellings(saved), *extras.saved]
    return config


def _task_type(model: Tree) -> str | None:
    if not isinstance(model, Decoder):
        return None
    return "SEQ_CLS" if model.architecture.labels else "CAUSAL_LM"


def _base_name(model: Tree, plan: Plan | None) -> str | None:
    """Returns the name of the checkpoint that the base model came from, if that is known."""
    if plan is not None:
        return plan.checkpoint.name
    if isinstance(model, Decoder) and model.origin is not None and model.origin.checkpoint is not None:
        return model.origin.checkpoint.name
    return None


def _renamings(model: Tree, plan: Plan | None) -> list[Callable[[str], str]]:
    """Returns a function for each naming under which readers look for the adapter's modules.

    transformers loads Qwen3.5 with its tower or without, and vLLM with it. Each ignores an adapter that has
    only the other's names, so it gets both.
    """
    config = model.origin.config if root_of(model, plan) is not None else {}
    text_config = config.get("text_config") or {}
    return [lambda name: name, lambda name: loaded_name(name, text_config)]


def _on_host(site: Site) -> Adapter:
    a, b = site.matrices
    return Adapter(on_host(a), on_host(b), site.adapter.scale)


def _dropout(site: Site) -> float:
    if site.adapter is None:
        return 0.0
    dropout = site.adapter.dropout
    rate = getattr(dropout, "rate", dropout)  # it is a module or a number
    return float(rate or site.adapter.idle_dropout)


def _peft_key(key: str, adapted: set[str]) -> str:
    """Returns PEFT's key of a tensor. The own weights of an adapted module lie under its `base_layer`."""
    module, _, suffix = key.rpartition(".")
    is_base_weight = module in adapted and not suffix.startswith("lora_")
    return f"{module}.base_layer.{suffix}" if is_base_weight else key


def _check_shape(parameter: Parameter, stored: Mapping[str, View]) -> None:
    leaf = parameter.leaf
    rule, indices = parameter.rules[0]
    view = evaluate(rule, indices, stored.get, leaf.shape).views[0]
    if view.shape != leaf.shape:
        raise ShapeMismatchError(f"The plan has {leaf.path} as {view.shape}, but the model as {leaf.shape}.")


def _check_peft_finds(config: Mapping[str, Parsed], adapted: Mapping[str, Site]) -> None:
    """Raises if PEFT would load the adapter of a ported model with this `config` and compute something else."""
    if kind := unknown_renames(config):
        raise ExportError(
            f"transformers renames the modules of {kind!r} as it loads them, in a way that shardax does not know, so "
            "PEFT would pass over their adapters. Merge the adapter and export the model, or keep it with sx.save."
        )
    predicts_tokens = re.search("LM|Generation", str(config.get("architectures")))
    tables = [path for path, site in adapted.items() if site.kind == "embedding" and site.adapter.attends]
    if tables and predicts_tokens and config.get("tie_word_embeddings", True):
        raise ExportError(
            f"The adapter of {tables[0]} applies to `attend` here, but PEFT would not apply it to the tied head. "
            "Merge the adapter and export the model, or keep it with sx.save."
        )
