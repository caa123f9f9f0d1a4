"""`load_adapter`: the adapters of PEFT and mlx-lm."""

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx

from shardax.errors import (
    ConfigError,
    MissingSourceError,
    ShapeMismatchError,
    ShardaxError,
    ShardaxWarning,
    UnusedSourceError,
    raise_all,
)
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.globs import Globs
from shardax.layouts.targets import is_abstract
from shardax.models.adapters import mlx_adapters, peft_files, tied_heads
from shardax.models.adapters.expert_names import among_experts
from shardax.models.adapters.peft_config import PeftConfig, is_saved
from shardax.models.adapters.peft_files import WEIGHTS
from shardax.models.adapters.peft_modules import Adapter, Modules, Target, stack_of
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
    own_values,
    stored_tensors,
    weights_of,
)
from shardax.models.decoder import Decoder
from shardax.models.families.form import NOT_TEXT_WEIGHTS
from shardax.nn.lora import with_adapters
from shardax.nn.saved_modules import with_own_weights
from shardax.nn.sites import Site, sites_of
from shardax.planning.plans import Plan

Model = TypeVar("Model")

_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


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
    tensors = {key.removeprefix(ROOT): _widened(key, tensor) for key, tensor in tensors.items()}
    root = root_of(model, checked_plan(plan), tensors)
    if root is not None:
        tensors = _of_text_model(tensors, cast(Decoder, model), root)
    if mlx_adapters.is_mlx(values):
        sites = sites_of(model)
        adapters, dropout = mlx_adapters.read(values, tensors, modules_of(model, sites, plan, root), sites)
        return with_adapters(model, adapters, dropout if rngs else 0.0, rngs)

    config, embedding = PeftConfig.read(values), f"{root}embed_tokens"
    decoder: Any = model if root is not None else None
    whole = {
        key.replace(".base_layer.", "."): tensors.pop(key) for key in list(tensors) if ".lora_" not in key
    }
    if decoder is not None:
        decoder = tied_heads.with_vocabulary(decoder, whole, embedding)
        model = cast(Model, decoder)
    modules = modules_of(model, sites_of(model), plan, root)
    if is_tied := decoder is not None and tied_heads.shares_head(decoder):
        modules.targets[HEAD] = Target(modules.targets[embedding].shape[::-1])
    by_name = _taken_adapters(tensors, modules, config)
    by_path = _taken_from_experts(tensors, sites_of(model), config) if decoder is not None and tensors else {}
    raise_all(list(map(_unused, tensors)))
    sources = sources_of(model, plan, root) if whole else Sources({}, {})
    whole = _under_stored_keys(whole, sources, model, config)
    saved = {key for key in whole if is_saved(sources.loaded(key.rpartition(".")[0]), config.saved)}
    if is_tied:
        model = tied_heads.with_fitting_head(decoder, by_name, whole, embedding, saved, config.keeps_tie)  # type: ignore[assignment]
        if model is not decoder:
            modules = modules_of(model, sites_of(model), plan, root)
            sources = sources_of(model, plan, root) if whole else sources
    model = _with_whole_weights(model, whole, saved, sources)
    # In PEFT, an embedding's adapter does not reach a head that shares its table.
    attends = decoder is not None or config.keeps_tie
    return with_adapters(
        model, modules.incoming(by_name) | by_path, config.dropout if rngs else 0.0, rngs, attends
    )


def _of_text_model(tensors: dict[str, np.ndarray], model: Decoder, root: str) -> dict[str, np.ndarray]:
    """Without what adapts the parts that loading the base skipped. A target such as `q_proj` reaches those too."""
    unused = (root + glob for glob in model.architecture.unused)
    skipping = Globs(dict.fromkeys((*NOT_TEXT_WEIGHTS, *unused), True))
    skipped = {key for key in tensors if skipping.get((key,))}
    if skipped:
        text = (
            f"{len(skipped)} tensors of the adapter, such as {min(skipped)!r}, are no part of the text model"
        )
        if len(skipped) == len(tensors):
            raise UnusedSourceError(f"{text}, and it has no others. Use the base as it is.")
        warnings.warn(f"{text} and were left out.", ShardaxWarning, stacklevel=3)
    beside_tower = f"language_model.{HEAD}."  # in mlx-lm, and in transformers before 4.52
    return {key.replace(beside_tower, f"{HEAD}."): t for key, t in tensors.items() if key not in skipped}


def _widened(key: str, tensor: np.ndarray) -> np.ndarray:
    is_narrow = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize < 4
    return tensor.astype(np.float32) if is_narrow and ".lora_" in key else tensor


def _taken_adapters(
    tensors: dict[str, np.ndarray], modules: Modules, config: PeftConfig
) -> dict[str, Adapter]:
    """The adapter of each module, taken out of `tensors`."""
    ends = tuple(f".{end}" for end in config.parameters)
    parameters = [
        name for name, target in modules.targets.items() if target.parameter and f".{name}".endswith(ends)
    ]
    adapters: dict[str, Adapter] = {}
    problems: list[ShardaxError] = []
    for name, target in modules.targets.items():
        stacked = len(target.shape) > 2
        for spelling in dict.fromkeys((name, target.stored or name)):
            keys = keys_of(spelling, target, parameters if stacked else [name] * target.parameter)
            if (stacked and name not in parameters) or not any(key in tensors for key in keys):
                continue
            try:
                adapters[name] = _adapter(
                    spelling, target, {key: tensors.pop(key, None) for key in keys}, config
                )
            except ShardaxError as error:
                problems.append(error)
    raise_all(problems)
    return adapters


def _taken_from_experts(
    tensors: dict[str, np.ndarray], sites: Mapping[str, Site], config: PeftConfig
) -> dict[str, Adapter]:
    """The same by path, for what was trained where each expert was a module."""
    found: dict[str, dict[tuple[int, ...], Adapter]] = {}
    for name in dict.fromkeys(key.rpartition(".lora_")[0] for key in tensors):
        path, index = among_experts(name)
        shape = sites[path].shape if path in sites else ()
        if len(shape) == len(index) + 2 and all(i < shape[0] for i in index):
            target = Target(shape[-2:])
            pair = {key: tensors.pop(key, None) for key in keys_of(name, target, ())}
            found.setdefault(path, {})[index] = _adapter(name, target, pair, config)
    return {path: stack_of(sites[path].shape, own) for path, own in found.items()}


def _unused(key: str) -> UnusedSourceError:
    advice = "Is it the right base? For a ported model, pass `plan=`."
    if key.startswith("score."):
        advice = "Give the model that head first, with sx.models.with_head."
    return UnusedSourceError(f"{ROOT + key!r} in {WEIGHTS} belongs to no layer of this model. {advice}")


def _adapter(name: str, target: Target, pair: Mapping[str, Any], config: PeftConfig) -> Adapter:
    *experts, inputs, outputs = target.shape
    if experts and not (config.lays_out_experts or target.transposed):
        raise ConfigError(f"{name} is adapted in the layout of a PEFT before 0.19, which is not implemented.")
    rank, scale = config.rank_and_scale(name.removesuffix(WITHIN_ATTENTION))
    stacked = rank * math.prod(experts)
    for (key, tensor), shape in zip(pair.items(), ((stacked, inputs), (outputs, stacked)), strict=True):
        if tensor is None:
            raise MissingSourceError(
                f"{WEIGHTS} has only half of the adapter of {name}: it lacks {ROOT + key!r}."
            )
        if tensor.shape != shape:
            raise ShapeMismatchError(
                f"{name} at rank {rank} needs {ROOT + key!r} to be {shape}, but it is {tensor.shape}. "
                "Is this the adapter's base model?"
            )
    a, b = pair.values()
    a, b = a.reshape(*experts, rank, inputs).swapaxes(-1, -2), b.reshape(outputs, rank, *experts[::-1]).T
    return a, b, scale


def _under_stored_keys(
    whole: Mapping[str, np.ndarray], sources: Sources, model: Any, config: PeftConfig
) -> dict[str, np.ndarray]:
    """The whole tensors under the base's keys, with the rows of trained tokens put into their tables."""
    stored = {as_loaded(key, sources): key for key in sources.shapes}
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
