"""Weights that belong to an adapter whole, as PEFT's `modules_to_save` do. The base's own stay beside them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.layouts.composite import Buffer, Frozen
from shardax.layouts.derived import kernel_like
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.targets import is_abstract
from shardax.layouts.trees import Keys, Leaf, copy_of, dotted, flatten, leaf_of, with_value
from shardax.nn.linen_boxes import Replaced
from shardax.nn.sites import linen_nodes, with_nodes
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray

ORIGINALS = "lora_base"


class Originals(nnx.Module):
    """What a module's `lora_base` holds: the frozen weights that an adapter replaced, under their own names."""


def with_own_weights(model: Tree, values: Mapping[str, ArrayLike | None], trainable: bool = True) -> Tree:
    """Returns a new model whose adapter owns the weights at the paths of `values`. None copies the base's value."""
    nodes = linen_nodes(model)
    if nodes is not None:
        changes = {}
        for keys, node in nodes.items():
            if dotted(keys) in values:
                (leaf,), _ = flatten(node)
                copy = _dense_copy(leaf, values[dotted(keys)])
                changes[keys] = copy if "batch_stats" in keys else Replaced(node, copy)
        return with_nodes(model, changes)
    changed = copy_of(model)
    for keys, module in list(nnx.iter_graph(changed)):
        if not isinstance(module, nnx.Module):
            continue
        for name in list(vars(module)):
            path = dotted((*keys, name))
            if path in values:
                _replace_weight(module, name, path, values[path], trainable)
    return copy_of(changed)  # whose layers learn their new flat shapes


def _replace_weight(
    module: nnx.Module, name: str, path: str, values: ArrayLike | None, trainable: bool
) -> None:
    """Gives `module` the adapter's copy of a weight, and moves the base's to its `Originals`."""
    if hasattr(getattr(module, ORIGINALS, None), name):
        raise ConfigError(f"{path} belongs to an adapter already. Merge it, or start from the base model.")
    variable = vars(module)[name]
    leaf = leaf_of(variable)
    is_constant = isinstance(variable, Buffer)
    if leaf.role == "state" or is_constant:
        kind = type(variable)
    elif trainable:
        kind = nnx.LoRAParam
    else:
        kind = nnx.Param
    setattr(module, name, _new_variable(kind, _dense_copy(leaf, values), variable))
    if not hasattr(module, ORIGINALS):
        setattr(module, ORIGINALS, nnx.data(Originals()))
    original = _new_variable(Buffer if is_constant else Frozen, leaf.value, variable)
    setattr(getattr(module, ORIGINALS), name, original)


def own_weights(model: Tree) -> dict[str, bool]:
    """Returns the paths of the weights that an adapter owns, each with whether it trains them."""
    nodes = linen_nodes(model)
    if nodes is not None:
        return {dotted(keys): True for keys, node in nodes.items() if isinstance(node, Replaced)}
    return {
        dotted((*keys, name)): isinstance(getattr(module, name), nnx.LoRAParam)
        for keys, module, name in _replaced(model)
    }


def resolve_saved_modules(model: Tree, *, original: bool) -> None:
    """Keeps one copy of each replaced weight of an NNX `model`, in place: the `original`, or else the adapter's."""
    replaced = _replaced(model)
    for _, module, name in replaced:
        own = getattr(module, name)
        if original:
            setattr(module, name, getattr(getattr(module, ORIGINALS), name))
        elif isinstance(own, nnx.LoRAParam):
            setattr(module, name, nnx.Param.from_metadata(own.get_raw_value(), own.get_metadata()))
    for _, module, _ in replaced:
        if hasattr(module, ORIGINALS):
            delattr(module, ORIGINALS)


def _replaced(model: Tree) -> list[tuple[Keys, nnx.Module, str]]:
    """Returns the module's path, the module and the name of each weight that an adapter has replaced."""
    replaced = []
    for keys, module in nnx.iter_graph(model):
        originals = vars(module).get(ORIGINALS) if isinstance(module, nnx.Module) else None
        if isinstance(originals, Originals):
            names = [name for name, value in vars(originals).items() if isinstance(value, nnx.Variable)]
            replaced += [(keys, module, name) for name in names]
    return replaced


def _dense_copy(leaf: Leaf, values: ArrayLike | None) -> LeafValue:
    """Returns `values`, or else a dense copy of the leaf's value, in the leaf's layout."""
    if values is not None:
        return kernel_like(jnp.asarray(values, leaf.dtype), leaf)
    if isinstance(leaf.value, PackedArray):
        return kernel_like(dense_kernel_of(leaf.value), leaf)
    return leaf.value if is_abstract(leaf.value) else jax.tree.map(jnp.copy, leaf.value)


def _new_variable(kind: type[nnx.Variable], value: LeafValue, like: nnx.Variable) -> nnx.Variable:
    return with_value(kind.from_metadata(like.get_raw_value(), like.get_metadata()), value)
