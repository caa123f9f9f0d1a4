"""Weights that belong to an adapter whole, as PEFT's `modules_to_save` do. The base's own stay beside them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.errors import ConfigError
from shardax.layouts.composite import Buffer, Frozen
from shardax.layouts.derived import kernel_like
from shardax.layouts.targets import is_abstract
from shardax.layouts.trees import Leaf, copy_of, dotted, flatten, leaf_of
from shardax.nn.linen_boxes import Replaced
from shardax.nn.sites import linen_nodes, with_nodes
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray

ORIGINALS = "lora_base"


class Originals(nnx.Module):
    """What a module's `lora_base` holds: the frozen weights that an adapter replaced, under their own names."""


def with_own_weights(model: Any, values: Mapping[str, Any], trainable: bool = True) -> Any:
    """Returns a new model whose adapter owns the weights at these paths, with these values or for None their own."""
    if (nodes := linen_nodes(model)) is not None:
        changes = {}
        for keys, node in nodes.items():
            if dotted(keys) in values:
                (leaf,), _ = flatten(node)
                own = _own(leaf, values[dotted(keys)])
                changes[keys] = own if "batch_stats" in keys else Replaced(node, own)
        return with_nodes(model, changes)
    changed = copy_of(model)
    for keys, module in list(nnx.iter_graph(changed)):
        for name, held in list(vars(module).items()) if isinstance(module, nnx.Module) else ():
            if (path := dotted((*keys, name))) not in values:
                continue
            if hasattr(getattr(module, ORIGINALS, None), name):
                raise ConfigError(
                    f"{path} belongs to an adapter already. Merge it, or start from the base model."
                )
            leaf = leaf_of(held)
            is_constant = isinstance(held, Buffer)
            kind = (
                type(held)
                if leaf.role == "state" or is_constant
                else nnx.LoRAParam
                if trainable
                else nnx.Param
            )
            setattr(module, name, _held(kind, _own(leaf, values[path]), held))
            if not hasattr(module, ORIGINALS):
                setattr(module, ORIGINALS, nnx.data(Originals()))
            setattr(
                getattr(module, ORIGINALS), name, _held(Buffer if is_constant else Frozen, leaf.value, held)
            )
    return copy_of(changed)  # whose layers learn their new flat shapes


def own_weights(model: Any) -> dict[str, bool]:
    """Returns the paths of the weights that an adapter owns, each with whether it trains them."""
    if (nodes := linen_nodes(model)) is not None:
        return {dotted(keys): True for keys, node in nodes.items() if isinstance(node, Replaced)}
    return {
        dotted((*keys, name)): isinstance(getattr(module, name), nnx.LoRAParam)
        for keys, module, name in _replaced(model)
    }


def settle(model: Any, *, original: bool) -> None:
    """Leaves each such weight of an NNX `model` either the base's or the adapter's, in place."""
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


def _replaced(model: Any) -> list[tuple[Any, Any, str]]:
    return [
        (keys, module, name)
        for keys, module in nnx.iter_graph(model)
        if isinstance(module, nnx.Module) and isinstance(originals := vars(module).get(ORIGINALS), Originals)
        for name, held in vars(originals).items()
        if isinstance(held, nnx.Variable)
    ]


def _own(leaf: Leaf, values: Any) -> Any:
    """Returns a dense value that shares no buffer with the leaf's, and lies as that does."""
    if values is not None:
        return kernel_like(jnp.asarray(values, leaf.dtype), leaf)
    if isinstance(leaf.value, PackedArray):
        return kernel_like(dense_kernel_of(leaf.value), leaf)
    return leaf.value if is_abstract(leaf.value) else jax.tree.map(jnp.copy, leaf.value)


def _held(kind: type[nnx.Variable], value: Any, like: nnx.Variable) -> nnx.Variable:
    return flatten(kind.from_metadata(like.get_raw_value(), like.get_metadata()))[1]([value])
