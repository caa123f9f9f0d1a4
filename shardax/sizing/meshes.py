"""The meshes that the search for the fastest job considers."""

import dataclasses
import math
from collections.abc import Iterator

from shardax.layouts.kinds import Axes, Flat, Layouts
from shardax.models.architecture import Architecture
from shardax.models.layers.attention import Attention
from shardax.models.layers.routed import Routed
from shardax.sizing.gpus import IN_A_HOST

SHORTEST_RUN = 4096
"""The fewest tokens of a row that are worth a GPU of their own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The size of each mesh axis, from the outermost to the one between neighbouring GPUs.

    Attributes:
        replica: Copies of the flat shards.
        fsdp: Flat shards, with rows of their own.
        seq: Flat shards, with parts of the same rows.
        ep: Groups of experts, and flat shards of all else.
        tp: Shares of the heads, the feed-forwards and the vocabulary, on the same rows.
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
        """Returns the GPUs that lie along `axes` from the first."""
        sizes = dataclasses.asdict(self)
        devices = [0]
        for index, (name, size) in enumerate(sizes.items()):
            stride = math.prod(list(sizes.values())[index + 1 :])
            if name in axes:
                devices = [device + step * stride for device in devices for step in range(size)]
        return tuple(devices)


def parallelisms(gpus: int, architecture: Architecture, tokens: int) -> Iterator[Parallelism]:
    """Yields flat shards over all GPUs, and each way to give one more axis a part of them."""
    yield Parallelism(fsdp=gpus)
    parts = [branch.part for layer in architecture.layers for branch in layer.branches]
    experts = [part.experts for part in parts if isinstance(part, Routed)]
    mixers = [layer.mixer for layer in architecture.layers]
    kv_heads = [mixer.kv_heads if isinstance(mixer, Attention) else 1 for mixer in mixers]
    for size in (size for size in range(2, gpus + 1) if gpus % size == 0):
        rest = gpus // size
        if tokens // size >= SHORTEST_RUN:
            yield Parallelism(fsdp=rest, seq=size)
        if experts and math.gcd(*experts) % size == 0:
            yield Parallelism(fsdp=rest, ep=size)
        if not experts and IN_A_HOST % size == 0 and math.gcd(*kv_heads) % size == 0:
            yield Parallelism(fsdp=rest, tp=size)
        if size % IN_A_HOST == 0 and rest > 1:
            yield Parallelism(replica=rest, fsdp=size)
