"""Leaving a layer's experts on their own devices, as its layouts show them."""

import dataclasses
from typing import Any

import jax

from shardax.models.layers.block import Block
from shardax.models.layers.expert_routes import Spread
from shardax.models.layers.routed import RoutedFeedForward
from shardax.parallel.gathers import Gather
from shardax.parallel.layer_shards import LayerShards
from shardax.parallel.origins import remembered


def with_experts_in_place(block: Block) -> Block:
    """`block`, such that it is not gathered along the axes that split its experts, and tokens go to them."""
    if not isinstance(getattr(block, "mlp", None), RoutedFeedForward):
        return block
    experts = LayerShards.of(block.mlp.experts)
    spread, *others = set(map(_spread, experts.gathers))
    if others or spread == Spread():
        return block
    block = jax.tree.map(lambda leaf: leaf, block)
    routed: Any = block.mlp
    routed.spread = spread
    if spread.experts and not spread.tokens:
        hows = [dataclasses.replace(how, splits=((), *how.splits[1:])) for how in experts.gathers]
        own = [remembered(how(shard), shard, how) for shard, how in zip(experts.shards, hows, strict=True)]
        routed.experts = experts.assembled(own)
    return block


def _spread(how: Gather) -> Spread:
    placement: Any = how.placement
    if not how.splits:
        return Spread()
    axes = how.splits[0] + how.tiles[0] if placement is None else placement.splits[0]
    if not how.local:
        return Spread(axes, tuple(axis for axis in placement.mesh_shape if axis in axes + how.axes))
    if not axes or axes == how.splits[0]:
        return Spread(axes)
    return Spread() if how.splits[0] else Spread(axes, axes)
