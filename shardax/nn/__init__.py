"""Layers that run packed weights, and low-rank adapters over them."""

from shardax.nn.embed import Embed
from shardax.nn.experts import Experts
from shardax.nn.fp8 import with_fp8
from shardax.nn.linear import Linear
from shardax.nn.linen_layers import linen_kernels
from shardax.nn.lora import add_lora, merge_lora, without_lora
from shardax.nn.scales import merge_scales, scale_changes, with_scales

__all__ = [
    "Embed",
    "Experts",
    "Linear",
    "add_lora",
    "linen_kernels",
    "merge_lora",
    "merge_scales",
    "scale_changes",
    "with_fp8",
    "with_scales",
    "without_lora",
]
