"""The meshes that the search for the fastest job considers."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from shardax.layouts.kinds import Axes, Flat, Layouts
from shardax.models.architecture import Architecture
from shardax.models.layers.attention import Attention
from shardax.models.layers.routed import Routed
from shardax.sizing.gpus import GPUS_PER_NODE

MIN_TOKENS_PER_GPU = 4096
"""A row is not split into parts that are shorter than this."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The size of each mesh axis, from the outermost to the one between neighbouring GPUs.

    Attributes:
        replica: Data parallelism over copies of the flat shards.
        fsdp: Flat shards, whose GPUs each have rows of their own.
        seq: Flat shards, whose GPUs each have a part of the same rows.
        ep: Expert parallelism. All other weights are flat shards along this axis.
        tp: Tensor parallelism, which splits the heads, the feed-forwards and the vocabulary.
    """

    replica: int = 1
    fsdp: int = 1
    seq: int = 1
    ep: int = 1
    tp: int = 1

    @property
    def mesh(self) -> dict[str, int]:
        """The axes that are in use."""
        return {name: size for name, size in dataclasses.asdict(self).items() if size > 1 or name == "fsdp"}

    @property
    def layouts(self) -> Layouts:
        """The layouts of a built-in decoder on `mesh`."""
        flat = tuple(name for name in self.mesh if name in ("fsdp", "seq", "ep"))
        if self.tp > 1:
            return Flat(flat, within=Axes(heads="tp", mlp="tp", vocab="tp"))
        if self.ep > 1:
            others = tuple(name for name in flat if name != "ep")
            return {"*.experts.*": Flat(others, within=Axes(experts="ep")), "*": Flat(flat)}
        return Flat(flat)

    @property
    def row_groups(self) -> int:
        """How many groups of GPUs have rows of their own."""
        return self.replica * self.fsdp * self.ep

    def group(self, *axes: str) -> tuple[int, ...]:
        """Returns the ids of the first group of GPUs that a collective along `axes` joins."""
        sizes = dataclasses.asdict(self)
        ids = np.arange(math.prod(sizes.values())).reshape(tuple(sizes.values()))
        index = tuple(slice(None) if name in axes else 0 for name in sizes)
        return tuple(ids[index].reshape(-1).tolist())


def divisors(number: int) -> list[int]:
    """Returns the divisors of `number` in rising order, from 1 to itself."""
    return [size for size in range(1, number + 1) if number % size == 0]


def parallelisms(gpus: int, architecture: Architecture, tokens: int) -> Iterator[Parallelism]:
    """Yields flat shards over all GPUs, and then each mesh of "fsdp" and one more axis that suits the model."""
    yield Parallelism(fsdp=gpus)
    parts = [branch.part for layer in architecture.layers for branch in layer.branches]
    experts = [part.experts for part in parts if isinstance(part, Routed)]
    mixers = [layer.mixer for layer in architecture.layers]
    kv_heads = [mixer.kv_heads if isinstance(mixer, Attention) else 1 for mixer in mixers]
    for size in divisors(gpus)[1:]:
        rest = gpus // size
        if tokens // size >= MIN_TOKENS_PER_GPU:
            yield Parallelism(fsdp=rest, seq=size)
        if experts and math.gcd(*experts) % size == 0:
            yield Parallelism(fsdp=rest, ep=size)
        if not experts and GPUS_PER_NODE % size == 0 and math.gcd(*kv_heads) % size == 0:
            yield Parallelism(fsdp=rest, tp=size)
        if size % GPUS_PER_NODE == 0 and rest > 1:
            yield Parallelism(replica=rest, fsdp=size)
