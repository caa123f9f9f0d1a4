"""Layers that run packed weights, and low-rank adapters over them."""

from shardax.nn.embed import Embed
from shardax.nn.experts import Experts
from shardax.nn.linear import Linear

__all__ = ["Embed", "Experts", "Linear"]
