"""Putting the tensors that an adapter holds whole into a model, and bringing a model's weights to the host."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from jax.experimental import multihost_utils

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import ExportError, RuleError, ShapeMismatchError, UnusedSourceError, raise_all
from shardax.io.files.file import Meter
from shardax.io.views.tensors import ArrayTensor
from shardax.layouts.features import kernel_shape
from shardax.layouts.host_memory import on_device
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.models.adapters import tied_heads
from shardax.models.adapters.peft_config import PeftConfig
from shardax.models.adapters.peft_tensors import ROOT, WEIGHTS
from shardax.models.adapters.torch_names import TorchNames, weights_of
from shardax.models.decoder import Decoder
from shardax.nn.lora import column_lengths
from shardax.nn.saved_modules import with_own_weights
from shardax.nn.sites import Site
from shardax.planning.rule_table import evaluate
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray

Model = TypeVar("Model")

_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def on_host(value: Tree) -> np.ndarray:
    """Returns a leaf's dense values, from any layout. Every process must call it."""
    if is_abstract(value):
        raise ExportError("Saving needs real adapters, but these have only shapes.")
    with distributed.collectively():
        whole = dense_kernel_of(value) if isinstance(value, PackedArray) else on_device(gathered(value))
        if getattr(whole, "is_fully_addressable", True):
            return np.asarray(whole)
        return multihost_utils.process_allgather(whole, tiled=True)


def magnitude_on_host(site: Site) -> np.ndarray:
    """Returns the magnitude with which DoRA computes what the layer does now."""
    return on_host(column_lengths(site))


def unused_tensor_error(key: str, file: str = WEIGHTS) -> UnusedSourceError:
    """Returns the error for a tensor of an adapter that no layer takes."""
    advice = "Is it the right base? For a ported model, pass `plan=`."
    if key.startswith("score."):
        advice = "Give the model that head first, with sx.models.with_head."
    stored = ROOT + key if file == WEIGHTS else key
    return UnusedSourceError(f"{stored!r} in {file} belongs to no layer of this model. {advice}")


def under_stored_keys(
    whole: Mapping[str, np.ndarray], names: TorchNames, model: Tree, config: PeftConfig
) -> dict[str, np.ndarray]:
    """Returns the `whole` tensors under the base's keys, with the rows of trained tokens put into their tables."""
    stored = {names.loaded_key(key): key for key in names.shapes}
    tensors = {stored.get(key, key): tensor for key, tensor in whole.items() if not key.endswith(_TOKEN_ROWS)}
    paths = {source.keys[0]: path for path, source in names.sources.items()}
    is_tied = isinstance(model, Decoder) and tied_heads.shares_head(model)
    tables = [key.removesuffix(_TOKEN_ROWS) for key in whole if key.endswith(_TOKEN_ROWS)]
    for name in tables:
        key = stored.get(f"{name}.weight")
        if key is None and name == tied_heads.HEAD and is_tied:
            continue  # its rows are the embedding's
        if key not in paths or not names.has_whole_weights:
            raise unused_tensor_error(name + _TOKEN_ROWS)
        if key in tensors:
            table = np.array(tensors[key])
        else:
            table = np.array(on_host(weights_of(model)[paths[key]].value))
            if paths[key].endswith("kernel"):
                table = table.T
        rows = whole[name + _TOKEN_ROWS]
        tokens = list(config.tokens_of(name))
        are_in_table = all(0 <= token < len(table) for token in tokens)
        if rows.shape != (len(tokens), *table.shape[1:]) or not are_in_table:
            raise ShapeMismatchError(
                f"The adapter has {rows.shape} for the tokens {tokens[:8]} of {name}, which is {table.shape}. "
                "If it added tokens, call sx.models.resize_vocab first."
            )
        table[tokens] = rows
        tensors[key] = table
    return tensors


def with_whole_weights(
    model: Model, tensors: Mapping[str, np.ndarray], saved: set[str], names: TorchNames
) -> Model:
    """Returns the model with these `tensors` as its adapter's own weights. Those whose keys are `saved` train."""
    weights = weights_of(model)
    views = {key: ArrayTensor(key, tensor, Meter()) for key, tensor in tensors.items()}
    trained = {}
    changed = {}
    taken = set(names.counters)
    sources = names.sources if names.has_whole_weights else {}
    for path, source in sources.items():
        if path not in weights or not views.keys() >= set(source.keys):
            continue
        shape = kernel_shape(weights[path].value)
        try:
            view = evaluate(source.rule, source.indices, views.get, shape).views[0]
        except RuleError:
            view = None
        if view is None or view.shape != shape:
            key = source.keys[0]
            raise ShapeMismatchError(
                f"{path} needs {key!r} to be {names.shapes[key]}, but the adapter's is {tensors[key].shape}. "
                "Is this the adapter's base model, with a head of the same size?"
            )
        taken.update(source.keys)
        values = np.asarray(view)
        if source.keys[0] in saved:
            trained[path] = values
        elif not _holds(
            weights[path].value, values
        ):  # PEFT stores an adapted embedding even if it is unchanged
            changed[path] = values
    raise_all([unused_tensor_error(key) for key in tensors if key not in taken])
    if trained:
        model = with_own_weights(model, trained)
    if changed:
        model = with_own_weights(model, changed, trainable=False)
    return model


def _holds(weight: Tree, values: np.ndarray) -> bool:
    return not is_abstract(weight) and np.array_equal(on_host(weight), values.astype(weight.dtype))
