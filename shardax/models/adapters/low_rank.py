"""Low-rank corrections on the host, and the ways to join them without changing what they compute."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from shardax.geometry.box import Shape

Adapter = tuple[np.ndarray, np.ndarray, float]
"""`a` `[..., in, rank]`, `b` `[..., rank, out]`, and the scale of their product."""


def zero_adapter(shape: Shape) -> Adapter:
    """Returns an adapter of rank 1 that changes nothing in a kernel of `shape`."""
    *leading, inputs, outputs = shape
    return np.zeros((*leading, inputs, 1), np.float32), np.zeros((*leading, 1, outputs), np.float32), 1.0


def padded(adapter: Adapter | None, shape: Shape, rank: int, scale: float, dtype: np.dtype) -> Adapter:
    """Returns the same correction of a matrix of `shape`, or none, at a higher rank and another scale."""
    a = np.zeros((shape[0], rank), dtype)
    b = np.zeros((rank, shape[1]), dtype)
    if adapter is not None:
        own_a, own_b, own_scale = adapter
        a[:, : len(own_b)] = own_a
        b[: len(own_b)] = own_b if math.isclose(own_scale, scale) else own_b * (own_scale / scale)
    return a, b, scale


def stack_of(shape: Shape, matrices: Mapping[tuple[int, ...], Adapter]) -> Adapter:
    """Returns the adapter of a stack of layers or experts, from those of some of its matrices or of all at `()`."""
    if () in matrices:
        return matrices[()]
    *leading, inputs, outputs = shape
    rank = max(a.shape[-1] for a, _, _ in matrices.values())
    first, _, scale = next(iter(matrices.values()))
    each = [
        padded(matrices.get(i), (inputs, outputs), rank, scale, first.dtype) for i in np.ndindex(*leading)
    ]
    a = np.stack([own for own, _, _ in each]).reshape(*leading, inputs, rank)
    b = np.stack([own for _, own, _ in each]).reshape(*leading, rank, outputs)
    return a, b, scale


def summed(adapters: Sequence[Adapter]) -> Adapter:
    """Returns one adapter that does what all do. Its rank is the sum of theirs, unless they share their `a`."""
    first, _, common = adapters[0]
    each_a = [a for a, _, _ in adapters]
    each_b = [b if scale == common else b * (scale / common) for _, b, scale in adapters]
    if all(np.array_equal(first, a) for a in each_a):
        return first, sum(each_b[1:], each_b[0]), common
    return np.concatenate(each_a, axis=-1), np.concatenate(each_b, axis=-2), common
