"""The arithmetic that a decoder needs for a token, from which the share of peak FLOPs (MFU) is computed."""

import math
import re
from collections.abc import Iterator

from shardax.layouts.trees import Leaf, flatten
from shardax.models.architecture import Architecture, Part
from shardax.models.decoder import Decoder
from shardax.models.layers.attention import Attention
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.layers.latent_attention import LatentAttention
from shardax.models.layers.routed import Routed


def flops_per_token(model: Decoder, length: int) -> float:
    """Returns the FLOPs of both passes in sequences of `length`, without recomputation or masked scores.

    Each weight that a token is multiplied by takes two FLOPs in the forward pass, two for the gradient of its input
    and, unless it is frozen under adapters, two for its own gradient.
    """
    architecture = model.architecture
    matrices = list(active_matrices(model))
    adapters = sum(share * math.prod(leaf.shape) for leaf, share in matrices if ".lora." in leaf.path)
    base = sum(share * math.prod(leaf.shape) for leaf, share in matrices) - adapters
    if architecture.tied:
        base += architecture.vocab * architecture.hidden
    flops_per_base_weight = 4 if adapters else 6
    mixing = sum(mixing_flops(layer.mixer, length) for layer in architecture.layers)
    return flops_per_base_weight * base + 6 * adapters + 3 * mixing


def active_matrices(model: Decoder) -> Iterator[tuple[Leaf, float]]:
    """Yields each matrix that multiplies tokens, with the share of it that is active for one token."""
    leaves, _ = flatten(model)
    for leaf in leaves:
        if leaf.path.endswith(".kernel") or ".lora." in leaf.path:
            yield leaf, _active_share(leaf.path, model.architecture)


def _active_share(path: str, architecture: Architecture) -> float:
    """Returns the share of the experts that a token is routed to, or 1 if `path` is no weight of experts."""
    found = re.match(r"layers\.(\d+)\..*\bexperts\.", path)
    if found is None:
        return 1.0
    for branch in architecture.layers[int(found[1])].branches:
        if isinstance(branch.part, Routed):
            return branch.part.active / branch.part.experts
    return 1.0


def mixing_flops(mixer: Part, length: int) -> float:
    """Returns a mixer's forward FLOPs for a token, outside its linear layers."""
    if isinstance(mixer, Attention):
        window = min(mixer.window or length, length)
        mean_keys = window - window**2 / (2 * length)  # the first tokens see less than a whole window
        return 4 * mean_keys * mixer.heads * mixer.head_dim
    if isinstance(mixer, LatentAttention):
        return length * mixer.heads * (mixer.plain_dim + mixer.rotary_dim + mixer.value_dim)
    if isinstance(mixer, DeltaNet):  # its state is read twice and written once
        return 6 * mixer.value_heads * mixer.key_dim * mixer.value_dim
    return 0
