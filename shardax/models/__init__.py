"""Pretrained language models: one decoder built from parts, and a config reader and rules for each family."""

from shardax.models.adapters.peft import load_adapter, save_adapter
from shardax.models.architecture import Architecture, Attention, DeltaNet, Dense, Layer, Routed
from shardax.models.builders import abstract, create, plan
from shardax.models.decoder import Decoder
from shardax.models.description import Description, describe
from shardax.models.families.catalog import register, registered
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.generate.loop import stream
from shardax.models.generate.rollouts import Samples, sample
from shardax.models.heads import resize_vocab, with_head
from shardax.models.layers.cache import CacheConfig
from shardax.models.layers.rotary import Rotary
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
    "Layer",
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
