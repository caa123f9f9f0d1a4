"""The arithmetic that a decoder needs for a token, which is what a share of peak is measured in."""

import math
import re
from collections.abc import Iterator

from shardax.layouts.trees import Leaf, flatten
from shardax.models.architecture import Part
from shardax.models.decoder import Decoder
from shardax.models.layers.attention import Attention
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.layers.latent_attention import LatentAttention
from shardax.models.layers.routed import Routed


def flops_per_token(model: Decoder, length: int) -> float:
    """Returns the FLOPs of both passes in sequences of `length`, without recomputation or masked scores.

    A weight that a token meets takes two forwards, two for the gradient of its input and, unless it is frozen
    under adapters, two for its own gradient.
    """
    architecture = model.architecture
    weights = list(matrices_met(model))
    adapters = sum(share * math.prod(leaf.shape) for leaf, share in weights if ".lora." in leaf.path)
    base = sum(share * math.prod(leaf.shape) for leaf, share in weights) - adapters
    if architecture.tied:
        base += architecture.vocab * architecture.hidden
    mixing = sum(mixing_flops(layer.mixer, length) for layer in architecture.layers)
    return (4 if adapters else 6) * base + 6 * adapters + 3 * mixing


def matrices_met(model: Decoder) -> Iterator[tuple[Leaf, float]]:
    """Yields each matrix that multiplies tokens, with the share of it that one token meets."""
    for leaf in flatten(model)[0]:
        if not leaf.path.endswith(".kernel") and ".lora." not in leaf.path:
            continue
        share = 1.0
        if layer := re.match(r"layers\.(\d+)\..*\bexperts\.", leaf.path):
            parts = (branch.part for branch in model.architecture.layers[int(layer[1])].branches)
            share = next((part.active / part.experts for part in parts if isinstance(part, Routed)), 1)
        yield leaf, share


def mixing_flops(mixer: Part, length: int) -> float:
    """Returns a mixer's forward FLOPs for a token, outside its linear layers."""
    if isinstance(mixer, Attention):
        reach = min(mixer.window or length, length)
        keys = reach - reach**2 / (2 * length)
        return 4 * keys * mixer.heads * mixer.head_dim
    if isinstance(mixer, LatentAttention):
        return length * mixer.heads * (mixer.plain_dim + mixer.rotary_dim + mixer.value_dim)
    if isinstance(mixer, DeltaNet):  # its state is read twice and written once
        return 6 * mixer.value_heads * mixer.key_dim * mixer.value_dim
    return 0
