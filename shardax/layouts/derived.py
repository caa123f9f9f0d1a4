"""Layouts for a weight that is made from another: an adapter, a resized table, a packed or a dense form."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import NamedSharding

from shardax.layouts.kinds import InMemory
from shardax.layouts.placement import Placement, Splits, spec_of
from shardax.layouts.targets import AnyMesh, current_layout, is_abstract, lies_on_host, target_of
from shardax.layouts.tree_moves import place
from shardax.layouts.trees import Leaf, flatten


def current_splits(leaf: Leaf) -> Splits:
    """The mesh axes that split each logical axis of `leaf`."""
    return Placement(leaf.shape, current_layout(leaf.value)[1]).splits


def laid_out(variable: Any, like: Leaf, splits: Splits, *, same_memory: bool = False) -> Any:
    """`variable` on the mesh of `like`, split by `splits`, flat if that is, and abstract if that is."""
    (leaf,), rebuild = flatten(variable)
    flat, sharding = current_layout(like.value)
    value = leaf.value
    if is_abstract(like.value):
        value = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if not isinstance(sharding, NamedSharding):
        return rebuild([value])
    split = spec_of(splits) if flat is None else dataclasses.replace(flat, within=spec_of(splits))
    layout = InMemory("host", split) if same_memory and lies_on_host(like.value) else split
    return rebuild([place(value, target_of(leaf, layout, sharding.mesh))])


def finer(splits: Splits, axis: int, steps: int, mesh: AnyMesh) -> Splits:
    """`splits`, with `axis`, of `steps` steps, also split by each idle mesh axis that still divides it."""
    names = splits[axis]
    for name in mesh.axis_names:
        is_idle = not any(name in taken for taken in splits)
        if is_idle and steps % math.prod(mesh.shape[each] for each in (*names, name)) == 0:
            names += (name,)
    return tuple(names if index == axis % len(splits) else taken for index, taken in enumerate(splits))
