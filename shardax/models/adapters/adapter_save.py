"""`save_adapter`: LoRA adapters in PEFT's format."""

import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from shardax.errors import ExportError, ShapeMismatchError
from shardax.io.files.file import Meter
from shardax.io.formats.safetensors.header import blank
from shardax.io.transfer.saver import Outgoing
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View
from shardax.layouts.trees import Leaf
from shardax.models.adapters import peft_tensors, tied_heads
from shardax.models.adapters.extras import AdapterExtras
from shardax.models.adapters.low_rank import Adapter
from shardax.models.adapters.modules import WITHIN_ATTENTION, Adaptable, Modules
from shardax.models.adapters.peft_config import FILE, config_values, is_saved
from shardax.models.adapters.peft_files import DROPOUT
from shardax.models.adapters.peft_tensors import MAGNITUDE, ROOT, WEIGHTS
from shardax.models.adapters.tied_heads import HEAD
from shardax.models.adapters.torch_names import TorchNames, names_of, root_of, weights_of
from shardax.models.adapters.whole_weights import magnitude_on_host, on_host
from shardax.models.decoder import Decoder
from shardax.nn.adapter import EXTRAS, DoRA
from shardax.nn.saved_modules import own_weights
from shardax.nn.sites import Site, sites_of
from shardax.planning import exporter
from shardax.planning.inverse import Inverse, Parameter, outgoing_of
from shardax.planning.plans import Plan
from shardax.planning.porting.transformers_names import loaded_name, unknown_renames
from shardax.planning.rule_table import evaluate
from shardax.planning.rules import Key
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray

_NO_EXTRAS = AdapterExtras.of({}, {}, (), {})


def save_adapter(model: Any, folder: str | os.PathLike[str], *, plan: Plan | None = None) -> None:
    """Writes the adapters of `model`, in any layout, as a folder that PEFT loads. All processes call it.

    Its `modules_to_save` go with them, and so do a classifier's head and a resized embedding.

    Args:
        model: An NNX model or Linen's variables.
        folder: Local, or under s3:// or gs://.
        plan: For a ported model, the one that loaded it. Its rules give the layers' names in PyTorch.
    """
    exporter.write(lambda: _inverse(model, plan), folder)


def _inverse(model: Any, plan: Plan | None) -> Inverse:
    root = root_of(model, plan)
    names = names_of(model, plan, root)
    sites = sites_of(model)
    adapted = {path: site for path, site in sites.items() if site.adapter is not None}
    if not adapted:
        raise ExportError("The model has no adapter to save. Add one with sx.nn.add_lora.")
    _check_peft_finds(names.config or {}, adapted)
    modules = Modules(sites, names)
    adapters = modules.outgoing({path: _on_host(site) for path, site in adapted.items()})
    parameters, saved = _whole_weights(model, names, root)
    shapes = dict(names.shapes)
    if root is not None and tied_heads.shares_head(model):  # PEFT holds its two ends apart
        embedding = f"{root}embed_tokens"
        if embedding in adapters:
            adapters[HEAD] = tied_heads.mirrored(adapters[embedding])
            modules.targets[HEAD] = Adaptable(modules.targets[embedding].shape[::-1])
        for table in [own for own in parameters if own.keys == (f"{embedding}.weight",)]:
            parameters.append(Parameter(table.leaf, [(Key(f"{HEAD}.weight"), {})], (f"{HEAD}.weight",)))
            shapes[f"{HEAD}.weight"] = table.leaf.shape
        if embedding in saved:
            saved.append(HEAD)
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
    stored: dict[str, View] = {}
    outgoing = []
    for rename in _renamings(model, plan):
        own: dict[str, View] = {}
        for key, view in copies.items():
            if (name := ROOT + rename(_peft_key(key, adapted_names))) not in stored:
                stored[name] = blank(name, view.shape, view.dtype)
                outgoing.append(Outgoing(name, view, stored[name]))
        for parameter in parameters:
            for key in parameter.keys:
                if (name := ROOT + rename(_peft_key(names.loaded_key(key), adapted_names))) not in stored:
                    stored[name] = own[key] = blank(name, shapes[key], parameter.leaf.dtype)
            if own.keys() >= set(parameter.keys):
                _check_shape(parameter, own)
                outgoing += outgoing_of(parameter, own.get)

    rates = {name: max(_dropout(sites[path]) for path in paths) for name, paths in modules.layers().items()}
    rates = {name: rates[name] for name in adapters if name in rates and not modules.targets[name].embedding}
    config = _config(model, plan, adapters, modules.targets, extras, saved, rates)
    if is_dora:
        config["use_dora"] = True
    source = Checkpoint({}, name="the adapter", meters=[])
    source._entry = WEIGHTS
    source._side_files = {**extras.files, FILE: json.dumps(config, indent=2).encode()}
    other_rates = {DROPOUT + name: rate for name, rate in rates.items() if rate != config["lora_dropout"]}
    return Inverse(stored, None, outgoing, source, scalars=other_rates)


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
    model: Any,
    plan: Plan | None,
    adapters: Mapping[str, Adapter],
    targets: Mapping[str, Adaptable],
    extras: AdapterExtras,
    saved: list[str],
    rates: Mapping[str, float],
) -> dict[str, Any]:
    """Returns the content of adapter_config.json."""
    is_decoder = isinstance(model, Decoder)
    origin = model.origin if is_decoder and plan is None else None
    base = plan.checkpoint if plan is not None else origin and origin.checkpoint

    def spellings(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(rename(name) for rename in _renamings(model, plan) for name in names))

    sizes = {
        spelling: (a.shape[-1], scale)
        for name, (a, _, scale) in adapters.items()
        if WITHIN_ATTENTION not in name
        for spelling in spellings([name])
    }
    bare = spellings(peft_tensors.parameters_among({name: targets[name] for name in adapters}))
    task = None if not is_decoder else "SEQ_CLS" if model.architecture.labels else "CAUSAL_LM"
    config = config_values(sizes | dict(extras.sizes), bare, task, None if base is None else base.name)
    # PEFT has one rate for all modules, and refuses any beside a bare weight.
    config["lora_dropout"] = Counter(rates.values()).most_common(1)[0][0] if rates and not bare else 0.0
    if saved or extras.saved:
        config["modules_to_save"] = [*spellings(saved), *extras.saved]
    return config


def _renamings(model: Any, plan: Plan | None) -> list[Callable[[str], str]]:
    """Returns a function for each naming under which readers look for the adapter's modules.

    transformers loads Qwen3.5 with its tower or without, and vLLM with it. Each passes over an adapter that has
    only the other's names, so it gets both.
    """
    config = model.origin.config if root_of(model, plan) is not None else {}
    text_config = config.get("text_config") or {}
    return [lambda name: name, lambda name: loaded_name(name, text_config)]


def _on_host(site: Site) -> Adapter:
    a, b = site.matrices
    return on_host(a), on_host(b), site.adapter.scale


def _dropout(site: Site) -> float:
    if site.adapter is None:
        return 0.0
    return float(getattr(site.adapter.dropout, "rate", site.adapter.dropout) or site.adapter.idle_dropout)


def _peft_key(key: str, adapted: set[str]) -> str:
    """Returns PEFT's key of a tensor. The own weights of an adapted module lie under its `base_layer`."""
    module, _, suffix = key.rpartition(".")
    is_own = module in adapted and not suffix.startswith("lora_")
    return f"{module}.base_layer.{suffix}" if is_own else key


def _whole_weights(model: Any, names: TorchNames, root: str | None) -> tuple[list[Parameter], list[str]]:
    """Returns the weights that go whole, and those of their modules that PEFT is to train."""
    trained = own_weights(model)
    if root is not None and model.architecture.labels:
        trained["score.kernel"] = True
    if root is not None and tied_heads.was_resized(model):
        ends = (
            ["embed_tokens.embedding", "lm_head.kernel"]
            if hasattr(model, HEAD)
            else ["embed_tokens.embedding"]
        )
        trained = dict.fromkeys(ends, False) | trained
    if not trained:
        return [], []
    for path in trained:
        if (
            path not in names.sources
            or not names.has_whole_weights
            or (root is not None and ".experts." in path)
        ):
            raise ExportError(
                f"{path} is saved whole, but its module in PyTorch is unknown. Pass `plan=`, where a new head's "
                "rule is one such as sx.first_of(sx.key('classifier.weight').T, sx.keep())."
            )
    homes: dict[str, bool] = {}
    for path, trains in trained.items():
        for home in (key.rpartition(".")[0] for key in names.sources[path].keys):
            homes[home] = trains or homes.get(home, False)  # its statistics and constants never train
    outermost = (h for h, trains in homes.items() if trains and not any(h.startswith(f"{o}.") for o in homes))
    saved = tuple(map(names.loaded, outermost))
    # PEFT also asks for each module whose name ends in one of those, as `pre_classifier` does in `classifier`.
    modules = {key.rpartition(".")[0] for key in names.shapes} if saved else set()
    starts = tuple(f"{name}." for name in {*homes, *(m for m in modules if is_saved(names.loaded(m), saved))})
    weights = weights_of(model)
    parameters = [
        Parameter(_dense(weights[path]), [(source.rule, source.indices)], source.keys)
        for path, source in names.sources.items()
        if path in weights and any(key.startswith(starts) for key in source.keys)
    ]
    return parameters, list(saved)


def _dense(leaf: Leaf) -> Leaf:
    return (
        dataclasses.replace(leaf, value=dense_kernel_of(leaf.value))
        if isinstance(leaf.value, PackedArray)
        else leaf
    )


def _check_shape(parameter: Parameter, stored: Mapping[str, View]) -> None:
    leaf = parameter.leaf
    view = evaluate(*parameter.rules[0], stored.get, leaf.shape).views[0]
    if view.shape != leaf.shape:
        raise ShapeMismatchError(f"The plan has {leaf.path} as {view.shape}, but the model as {leaf.shape}.")


def _check_peft_finds(config: Mapping[str, Any], adapted: Mapping[str, Site]) -> None:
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
