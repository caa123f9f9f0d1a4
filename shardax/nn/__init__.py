"""Layers that run packed weights, and low-rank adapters over them."""

from shardax.nn.embed import Embed
from shardax.nn.experts import Experts
from shardax.nn.linear import Linear
from shardax.nn.lora import add_lora, merge_lora, without_lora

__all__ = ["Embed", "Experts", "Linear", "add_lora", "merge_lora", "without_lora"]
