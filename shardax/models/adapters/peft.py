"""Saving LoRA adapters in PEFT's format, and loading those of PEFT and mlx-lm."""

import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx

from shardax import distributed
from shardax.errors import (
    ConfigError,
    ExportError,
    MissingSourceError,
    ShapeMismatchError,
    ShardaxError,
    ShardaxWarning,
    UnusedSourceError,
    raise_all,
)
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.targets import is_abstract
from shardax.models.adapters import mlx_adapters, peft_files, tied_heads
from shardax.models.adapters.peft_config import PeftConfig, config_values
from shardax.models.adapters.peft_files import WEIGHTS
from shardax.models.adapters.peft_modules import Adapter, Modules, OwnModules, Target
from shardax.models.adapters.plan_modules import WITHIN_ATTENTION, PlanModules
from shardax.models.adapters.tied_heads import HEAD
from shardax.models.adapters.whole_weights import (
    Sources,
    on_host,
    own_values,
    sources_of_decoder,
    sources_of_plan,
    stored_tensors,
    weights_of,
)
from shardax.models.decoder import Decoder
from shardax.nn.lora import with_adapters
from shardax.nn.saved_modules import own_weights, with_own_weights
from shardax.nn.sites import Site, sites_of
from shardax.planning.plans import Plan
from shardax.planning.porting.transformers_names import loaded_name, unknown_renames

Model = TypeVar("Model")

_ROOT = "base_model.model."
_DECODER_ROOTS = ("model.", "model.language_model.", "language_model.model.")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def save_adapter(model: Any, folder: str | os.PathLike[str], *, plan: Plan | None = None) -> None:
    """Writes the adapters of `model`, in any layout, as a folder that PEFT loads. All processes call it.

    Its `modules_to_save` go with them, and so do a classifier's head and a resized embedding.

    Args:
        model: An NNX model or Linen's variables.
        folder: Local, or under s3:// or gs://.
        plan: For a ported model, the one that loaded it. Its rules give the layers' names in PyTorch.
    """
    with distributed.together():
        peft_files.write(folder, *_as_peft(model, _checked(plan)))


def load_adapter(
    model: Model,
    source: str | os.PathLike[str] | Checkpoint,
    *,
    plan: Plan | None = None,
    rngs: nnx.Rngs | None = None,
) -> Model:
    """A new model with the adapters of PEFT or mlx-lm, in float32 and laid out as their layers are.

    It shares the weights, but for those that the adapter brings whole. A decoder takes on the adapter's
    vocabulary, and gets a head of its own if the adapter treats its tied embedding and head apart.

    Args:
        model: The base: an NNX model or Linen's variables.
        source: The adapter's folder, or `sx.open(name)` for one on the Hub.
        plan: As for `save_adapter`.
        rngs: To train on with the adapter's dropout, which is otherwise left out.
    """
    if not isinstance(rngs, nnx.Rngs | None):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but is {rngs!r}.")
    values, tensors = peft_files.read(source)
    tensors = {key.removeprefix(_ROOT): _widened(key, tensor) for key, tensor in tensors.items()}
    root = _root(model, _checked(plan), tensors)
    if mlx_adapters.is_mlx(values):
        sites = sites_of(model)
        adapters, dropout = mlx_adapters.read(values, tensors, _modules(model, sites, plan, root), sites)
        return with_adapters(model, adapters, dropout if rngs else 0.0, rngs)

    config, embedding = PeftConfig.read(values), f"{root}embed_tokens"
    decoder: Any = model if root is not None else None
    whole = {
        key.replace(".base_layer.", "."): tensors.pop(key) for key in list(tensors) if ".lora_" not in key
    }
    if decoder is not None:
        decoder = tied_heads.with_vocabulary(decoder, whole, embedding)
        model = cast(Model, decoder)
    modules = _modules(model, sites_of(model), plan, root)
    if is_tied := decoder is not None and tied_heads.shares_head(decoder):
        modules.targets[HEAD] = Target(modules.targets[embedding].shape[::-1])
    by_name = _taken_adapters(tensors, modules, config)
    sources = _sources(model, plan, root) if whole else Sources({}, {})
    whole = _under_stored_keys(whole, sources, model, config)
    saved = {key for key in whole if config.saves(loaded_name(key.rpartition(".")[0], sources.config))}
    if is_tied:
        model = tied_heads.with_fitting_head(decoder, by_name, whole, embedding, saved, config.keeps_tie)  # type: ignore[assignment]
        if model is not decoder:
            modules = _modules(model, sites_of(model), plan, root)
            sources = _sources(model, plan, root) if whole else sources
    model = _with_whole_weights(model, whole, saved, sources)
    # In PEFT, an embedding's adapter does not reach a head that shares its table.
    attends = decoder is not None or config.keeps_tie
    return with_adapters(model, modules.incoming(by_name), config.dropout if rngs else 0.0, rngs, attends)


def _checked(plan: Any) -> Plan | None:
    if not isinstance(plan, Plan | None):
        raise ConfigError(
            f"`plan` is the result of sx.plan that loaded the model, but is a {type(plan).__name__}."
        )
    return plan


def _root(model: Any, plan: Plan | None, keys: Any = ()) -> str | None:
    """For a built-in decoder, what comes before `layers.` in the adapter's keys."""
    if plan is not None or not isinstance(model, Decoder) or model.origin is None:
        return None
    starts = ((root, (f"{root}layers.", f"{root}embed_tokens.")) for root in _DECODER_ROOTS)
    return next(
        (root for root, own in starts if any(key.startswith(own) for key in keys)), model.origin.family.root
    )


def _modules(model: Any, sites: Mapping[str, Site], plan: Plan | None, root: str | None) -> Modules:
    return OwnModules(model, sites, root) if plan is None else PlanModules(sites, sources_of_plan(plan))


def _sources(model: Any, plan: Plan | None, root: str | None) -> Sources:
    if plan is not None:
        return sources_of_plan(plan)
    return Sources({}, {}) if root is None else sources_of_decoder(model, root)


def _keys(name: str, target: Target, parameters: Sequence[str]) -> tuple[str, str]:
    """PEFT wraps a module once for each of its adapted `parameters`, the first innermost."""
    if target.embedding:
        return f"{name}.lora_embedding_A", f"{name}.lora_embedding_B"
    if name in parameters:
        owner = name.rpartition(".")[0]
        later = [
            other for other in parameters[parameters.index(name) + 1 :] if other.rpartition(".")[0] == owner
        ]
        name = owner + ".base_layer" * len(later)
    return f"{name}.lora_A.weight", f"{name}.lora_B.weight"


def _as_peft(model: Any, plan: Plan | None) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors."""
    sites, root = sites_of(model), _root(model, plan)
    modules, adapted = (
        _modules(model, sites, plan, root),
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
    if both := [name for name in adapters if f"{name}.".startswith(tuple(f"{module}." for module in saved))]:
        raise ExportError(
            f"{both[0]} has an adapter, but is part of a module that is saved whole. Keep one of the two."
        )
    for key in [key for key in tensors if key.rpartition(".")[0] in adapters]:
        tensors[".base_layer.".join(key.rsplit(".", 1))] = tensors.pop(key)

    parameters = [name for name in adapters if modules.targets[name].parameter]
    for name, (a, b, _) in adapters.items():
        key_a, key_b = _keys(name, modules.targets[name], parameters)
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
    return config | {"modules_to_save": saved} if saved else config, {
        _ROOT + k: t for k, t in tensors.items()
    }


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
    sources = _sources(model, plan, root) if trained else Sources({}, {})
    if lost := [path for path in trained if path not in sources.rules]:
        raise ExportError(
            f"{lost[0]} is saved whole, but its name in PyTorch is unknown. Pass `plan=`, where a new head's rule is "
            "one such as sx.first_of(sx.key('classifier.weight').T, sx.keep())."
        )
    homes = {
        key.rpartition(".")[0]: trains for path, trains in trained.items() for key in sources.rules[path][2]
    }
    tensors = {_as_loaded(key, sources): t for key, t in stored_tensors(model, homes, sources).items()}
    outermost = (h for h, trains in homes.items() if trains and not any(h.startswith(f"{o}.") for o in homes))
    return tensors, [loaded_name(home, sources.config) for home in outermost]


def _as_loaded(key: str, sources: Sources) -> str:
    module, dot, suffix = key.rpartition(".")
    return loaded_name(module, sources.config) + dot + suffix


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


def _widened(key: str, tensor: np.ndarray) -> np.ndarray:
    is_narrow = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize < 4
    return tensor.astype(np.float32) if is_narrow and ".lora_" in key else tensor


def _taken_adapters(
    tensors: dict[str, np.ndarray], modules: Modules, config: PeftConfig
) -> dict[str, Adapter]:
    """The adapter of each module. All of `tensors` must be in one."""
    ends = tuple(f".{end}" for end in config.parameters)
    parameters = [
        name for name, target in modules.targets.items() if target.parameter and f".{name}".endswith(ends)
    ]
    adapters: dict[str, Adapter] = {}
    problems: list[ShardaxError] = []
    for name, target in modules.targets.items():
        stacked = len(target.shape) > 2
        for spelling in dict.fromkeys((name, target.stored or name)):
            keys = _keys(spelling, target, parameters if stacked else [name] * target.parameter)
            if (stacked and name not in parameters) or not any(key in tensors for key in keys):
                continue
            try:
                adapters[name] = _adapter(
                    spelling, target, {key: tensors.pop(key, None) for key in keys}, config
                )
            except ShardaxError as error:
                problems.append(error)
    raise_all([*problems, *map(_unused, tensors)])
    return adapters


def _unused(key: str) -> UnusedSourceError:
    advice = "Is it the right base? For a ported model, pass `plan=`."
    if key.startswith("score."):
        advice = "Give the model that head first, with sx.models.with_head."
    return UnusedSourceError(f"{_ROOT + key!r} in {WEIGHTS} belongs to no layer of this model. {advice}")


def _adapter(name: str, target: Target, pair: Mapping[str, Any], config: PeftConfig) -> Adapter:
    *experts, inputs, outputs = target.shape
    if experts and not config.lays_out_experts:
        raise ConfigError(f"{name} is adapted in the layout of a PEFT before 0.19, which is not implemented.")
    rank, scale = config.rank_and_scale(name.removesuffix(WITHIN_ATTENTION))
    stacked = rank * math.prod(experts)
    for (key, tensor), shape in zip(pair.items(), ((stacked, inputs), (outputs, stacked)), strict=True):
        if tensor is None:
            raise MissingSourceError(
                f"{WEIGHTS} has only half of the adapter of {name}: it lacks {_ROOT + key!r}."
            )
        if tensor.shape != shape:
            raise ShapeMismatchError(
                f"{name} at rank {rank} needs {_ROOT + key!r} to be {shape}, but it is {tensor.shape}. "
                "Is this the adapter's base model?"
            )
    a, b = pair.values()
    a, b = a.reshape(*experts, rank, inputs).swapaxes(-1, -2), b.reshape(outputs, rank, *experts[::-1]).T
    return a, b, scale


def _under_stored_keys(
    whole: Mapping[str, np.ndarray], sources: Sources, model: Any, config: PeftConfig
) -> dict[str, np.ndarray]:
    """The whole tensors under the base's keys, with the rows of trained tokens put into their tables."""
    stored = {_as_loaded(key, sources): key for key in sources.shapes}
    tensors = {stored.get(key, key): tensor for key, tensor in whole.items() if not key.endswith(_TOKEN_ROWS)}
    paths = {keys[0]: path for path, (_, _, keys) in sources.rules.items()}
    for name in (key.removesuffix(_TOKEN_ROWS) for key in whole if key.endswith(_TOKEN_ROWS)):
        key, rows, tokens = stored.get(f"{name}.weight"), whole[name + _TOKEN_ROWS], config.tokens_of(name)
        if key is None and name == HEAD and isinstance(model, Decoder) and tied_heads.shares_head(model):
            continue  # they are the embedding's
        if key not in paths:
            raise _unused(name + _TOKEN_ROWS)
        own = Sources({paths[key]: sources.rules[paths[key]]}, sources.shapes)
        table = np.array(
            tensors[key] if key in tensors else stored_tensors(model, [key.rpartition(".")[0]], own)[key]
        )
        if rows.shape != (len(tokens), *table.shape[1:]) or not all(
            0 <= token < len(table) for token in tokens
        ):
            raise ShapeMismatchError(
                f"The adapter has {rows.shape} for the tokens {list(tokens)[:8]} of {name}, which is {table.shape}. "
                "If it added tokens, call sx.models.resize_vocab first."
            )
        table[list(tokens)] = rows
        tensors[key] = table
    return tensors


def _with_whole_weights(
    model: Model, tensors: Mapping[str, np.ndarray], saved: set[str], sources: Sources
) -> Model:
    found, weights = own_values(model, tensors, sources), weights_of(model) if tensors else {}
    taken = {key for _, keys in found.values() for key in keys}
    raise_all([_unused(key) for key in tensors if key not in taken and key not in sources.counters])
    trained = {path: values for path, (values, keys) in found.items() if keys[0] in saved}
    # PEFT stores an adapted embedding or head whole even if it has not changed.
    changed = {
        path: values
        for path, (values, _) in found.items()
        if path not in trained and not _holds(weights[path].value, values)
    }
    model = with_own_weights(model, trained) if trained else model
    return with_own_weights(model, changed, trainable=False) if changed else model


def _holds(weight: Any, values: np.ndarray) -> bool:
    return not is_abstract(weight) and np.array_equal(on_host(weight), values.astype(weight.dtype))
