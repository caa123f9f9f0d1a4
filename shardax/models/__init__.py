"""Pretrained language models: one decoder built from parts, and a config reader and rules for each family."""

from shardax.models.adapters.adapter_load import load_adapter
from shardax.models.adapters.adapter_save import save_adapter
from shardax.models.architecture import Architecture, Layer, Norms
from shardax.models.builders import abstract, create, plan
from shardax.models.decoder import Decoder
from shardax.models.description import Description, describe
from shardax.models.families.catalog import register, registered
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.generate.loop import stream
from shardax.models.generate.rollouts import Samples, sample
from shardax.models.heads import resize_vocab, with_head
from shardax.models.layers.attention import Attention
from shardax.models.layers.cache import CacheConfig
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.latent_attention import LatentAttention
from shardax.models.layers.rotary import Rotary
from shardax.models.layers.routed import Routed
from shardax.models.settings import Settings

__all__ = [
    "Architecture",
    "Attention",
    "CacheConfig",
    "Decoder",
    "DeltaNet",
    "Dense",
    "Description",
    "Family",
    "Form",
    "LatentAttention",
    "Layer",
    "Norms",
    "Rotary",
    "Routed",
    "Samples",
    "Settings",
    "abstract",
    "create",
    "describe",
    "load_adapter",
    "plan",
    "register",
    "registered",
    "resize_vocab",
    "sample",
    "save_adapter",
    "stream",
    "with_head",
]
