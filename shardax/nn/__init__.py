"""Layers that run packed weights, and low-rank adapters over them."""

from shardax.nn.embed import Embed
from shardax.nn.experts import Experts
from shardax.nn.linear import Linear
from shardax.nn.linen_layers import linen_kernels
from shardax.nn.lora import add_lora, merge_lora, without_lora

__all__ = ["Embed", "Experts", "Linear", "add_lora", "linen_kernels", "merge_lora", "without_lora"]
