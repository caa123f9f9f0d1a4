"""`save_adapter`: LoRA adapters in PEFT's format."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax import distributed
from shardax.errors import (
    ExportError,
    ShardaxWarning,
)
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.adapters import peft_files, tied_heads
from shardax.models.adapters.peft_config import config_values, is_saved
from shardax.models.adapters.peft_modules import Target
from shardax.models.adapters.peft_names import (
    ROOT,
    as_loaded,
    checked_plan,
    keys_of,
    modules_of,
    root_of,
    sources_of,
)
from shardax.models.adapters.plan_modules import WITHIN_ATTENTION
from shardax.models.adapters.tied_heads import HEAD
from shardax.models.adapters.whole_weights import (
    Sources,
    on_host,
    stored_tensors,
)
from shardax.models.decoder import Decoder
from shardax.nn.saved_modules import own_weights
from shardax.nn.sites import Site, sites_of
from shardax.planning.plans import Plan
from shardax.planning.porting.transformers_names import unknown_renames


def save_adapter(model: Any, folder: str | os.PathLike[str], *, plan: Plan | None = None) -> None:
    """Writes the adapters of `model`, in any layout, as a folder that PEFT loads. All processes call it.

    Its `modules_to_save` go with them, and so do a classifier's head and a resized embedding.

    Args:
        model: An NNX model or Linen's variables.
        folder: Local, or under s3:// or gs://.
        plan: For a ported model, the one that loaded it. Its rules give the layers' names in PyTorch.
    """
    with distributed.together():
        peft_files.write(folder, *_as_peft(model, checked_plan(plan)))


def _as_peft(model: Any, plan: Plan | None) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors."""
    sites, root = sites_of(model), root_of(model, plan)
    modules, adapted = (
        modules_of(model, sites, plan, root),
        {p: s for p, s in sites.items() if s.adapter is not None},
    )
    own = {path: (*map(on_host, site.matrices), site.adapter.scale) for path, site in adapted.items()}
    adapters = modules.outgoing(own)  # type: ignore[arg-type]
    if not adapters:
        raise ExportError("The model has no adapter to save. Add one with sx.nn.add_lora.")
    tensors, saved = _whole_tensors(model, plan, root)
    if root is not None and tied_heads.shares_head(model):
        embedding = f"{root}embed_tokens"
        if embedding in adapters:
            adapters[HEAD] = tied_heads.mirrored(adapters[embedding])
            modules.targets[HEAD] = Target(modules.targets[embedding].shape[::-1])
        if f"{embedding}.weight" in tensors:
            tensors[f"{HEAD}.weight"] = tensors[f"{embedding}.weight"]
            saved += [HEAD] * (embedding in saved)
    if both := [name for name in adapters if is_saved(name, tuple(saved))]:
        raise ExportError(
            f"{both[0]} has an adapter, but PEFT takes it for part of a module that is saved whole, as it matches "
            f"the end of a name. Keep one of the two."
        )
    for key in [key for key in tensors if key.rpartition(".")[0] in adapters]:
        tensors[".base_layer.".join(key.rsplit(".", 1))] = tensors.pop(key)

    parameters = [name for name in adapters if modules.targets[name].parameter]
    for name, (a, b, _) in adapters.items():
        key_a, key_b = keys_of(name, modules.targets[name], parameters)
        # With experts, the rows of A run over (expert, rank) and the columns of B over (rank, expert).
        tensors[key_a] = np.ascontiguousarray(a.swapaxes(-1, -2).reshape(-1, a.shape[-2]))
        tensors[key_b] = np.ascontiguousarray(b.T.reshape(b.shape[-1], -1))
    sizes = {
        name: (a.shape[-1], scale) for name, (a, _, scale) in adapters.items() if WITHIN_ATTENTION not in name
    }
    is_decoder = isinstance(model, Decoder)
    source = plan.checkpoint if plan is not None else model.origin.checkpoint if root is not None else None
    _warn_of_misreading(None if plan is None else plan.checkpoint, adapted)
    task = None if not is_decoder else "SEQ_CLS" if model.architecture.labels else "CAUSAL_LM"
    config = config_values(sizes, parameters, task, None if source is None else source.name)
    config["lora_dropout"] = max(map(_dropout, adapted.values()))
    if parameters and config["lora_dropout"]:
        config["lora_dropout"] = 0.0
        warnings.warn(
            f"The adapter is saved without its dropout, which PEFT refuses beside a bare weight such as "
            f"{parameters[0]}. Its outputs in evaluation are the same.",
            ShardaxWarning,
            stacklevel=3,
        )
    return config | {"modules_to_save": saved} if saved else config, {ROOT + k: t for k, t in tensors.items()}


def _dropout(site: Site) -> float:
    return float(getattr(site.adapter.dropout, "rate", site.adapter.dropout) or 0)


def _whole_tensors(
    model: Any, plan: Plan | None, root: str | None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The tensors that go whole, and those of their modules that PEFT is to train."""
    trained = own_weights(model)
    if root is not None and model.architecture.labels:
        trained["score.kernel"] = True
    if root is not None and tied_heads.was_resized(model):
        ends = ("embed_tokens.embedding", *["lm_head.kernel"] * hasattr(model, "lm_head"))
        trained = dict.fromkeys(ends, False) | trained
    sources = sources_of(model, plan, root) if trained else Sources({}, {})
    if lost := [path for path in trained if path not in sources.rules]:
        raise ExportError(
            f"{lost[0]} is saved whole, but its name in PyTorch is unknown. Pass `plan=`, where a new head's rule is "
            "one such as sx.first_of(sx.key('classifier.weight').T, sx.keep())."
        )
    homes: dict[str, bool] = {}
    for path, trains in trained.items():
        for home in (key.rpartition(".")[0] for key in sources.rules[path][2]):
            homes[home] = trains or homes.get(home, False)  # its statistics and constants never train
    outermost = (h for h, trains in homes.items() if trains and not any(h.startswith(f"{o}.") for o in homes))
    saved = tuple(map(sources.loaded, outermost))
    # PEFT also asks for each module whose name ends in one of those, as `pre_classifier` does in `classifier`.
    modules = (key.rpartition(".")[0] for key in sources.shapes)
    whole = {*homes, *(module for module in modules if is_saved(sources.loaded(module), saved))}
    tensors = {as_loaded(key, sources): t for key, t in stored_tensors(model, whole, sources).items()}
    return tensors, list(saved)


def _warn_of_misreading(source: Checkpoint | None, adapted: Mapping[str, Site]) -> None:
    config = {} if source is None else source.config or {}
    if kind := unknown_renames(config):
        warnings.warn(
            f"transformers 5 renames the modules of {kind!r} as it loads them, and the adapter names them as they are "
            "stored. If PEFT finds only some, merge the adapter and export the model instead.",
            ShardaxWarning,
            stacklevel=4,
        )
    predicts_tokens = re.search("LM|Generation", str(config.get("architectures")))
    tables = [path for path, site in adapted.items() if site.kind == "embedding" and site.adapter.attends]
    if tables and predicts_tokens and config.get("tie_word_embeddings", True):
        warnings.warn(
            f"The adapter of {tables[0]} applies to `attend` here, but PEFT will not apply it to the tied head. "
            "Merge the adapter and export the model instead.",
            ShardaxWarning,
            stacklevel=4,
        )
