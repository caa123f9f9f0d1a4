"""Low-rank corrections on the host, and the ways to join them without changing what they compute."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardax.geometry.box import Shape


class Adapter(NamedTuple):
    """The correction `scale * a @ b` of a kernel `[..., in, out]`."""

    a: np.ndarray  # [..., in, rank]
    b: np.ndarray  # [..., rank, out]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-1]


def zero_adapter(shape: Shape) -> Adapter:
    """Returns an adapter of rank 1 that changes nothing in a kernel of `shape`."""
    *leading, inputs, outputs = shape
    a = np.zeros((*leading, inputs, 1), np.float32)
    b = np.zeros((*leading, 1, outputs), np.float32)
    return Adapter(a, b, 1.0)


def padded(adapter: Adapter | None, shape: Shape, rank: int, scale: float, dtype: np.dtype) -> Adapter:
    """Returns the same correction of a matrix of `shape` at a higher rank and another scale. None gives zeros."""
    a = np.zeros((shape[0], rank), dtype)
    b = np.zeros((rank, shape[1]), dtype)
    if adapter is not None:
        a[:, : adapter.rank] = adapter.a
        if math.isclose(adapter.scale, scale):
            b[: adapter.rank] = adapter.b
        else:
            b[: adapter.rank] = adapter.b * (adapter.scale / scale)
    return Adapter(a, b, scale)


def stack_of(shape: Shape, matrices: Mapping[tuple[int, ...], Adapter]) -> Adapter:
    """Returns the adapter of a stack of layers or experts, from those of some of its matrices, by index.

    The index `()` stands for the whole stack.
    """
    if () in matrices:
        return matrices[()]
    *leading, inputs, outputs = shape
    rank = max(adapter.rank for adapter in matrices.values())
    first = next(iter(matrices.values()))
    pieces = [
        padded(matrices.get(index), (inputs, outputs), rank, first.scale, first.a.dtype)
        for index in np.ndindex(*leading)
    ]
    a = np.stack([piece.a for piece in pieces]).reshape(*leading, inputs, rank)
    b = np.stack([piece.b for piece in pieces]).reshape(*leading, rank, outputs)
    return Adapter(a, b, first.scale)


def summed(adapters: Sequence[Adapter]) -> Adapter:
    """Returns one adapter that does what all do. Its rank is the sum of theirs, unless they share their `a`."""
    first = adapters[0]
    each_a = [adapter.a for adapter in adapters]
    each_b = [b if scale == first.scale else b * (scale / first.scale) for _, b, scale in adapters]
    if all(np.array_equal(first.a, a) for a in each_a):
        return Adapter(first.a, sum(each_b[1:], each_b[0]), first.scale)
    return Adapter(np.concatenate(each_a, axis=-1), np.concatenate(each_b, axis=-2), first.scale)
