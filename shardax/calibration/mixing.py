"""Choosing the formats that a `Mixed` stands for.

A short calibration rounds every weight to one trial format, and other rows say what each then costs. Its cost in
another format is taken to grow with that format's squared error, which some of its columns show.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardax.calibration.allocation import Option, allocated
from shardax.calibration.subject import Subject
from shardax.errors import QuantizationError
from shardax.nn.matrices import Matrix
from shardax.quant.dense_values import dequantize
from shardax.quant.formats import Format
from shardax.quant.mixed import Mixed
from shardax.quant.packed import PackedArray
from shardax.quant.quantizer import abstract_packed, quantize_array

_SAMPLED_COLUMNS = 64


class Candidates:
    """The formats that some weights can take under `mixed`. Raises if its bits cannot be reached.

    Args:
        subject: The model.
        mixed: The size and the formats.
        sets: Lists of leaves' indices. Those of one list must get one format.
    """

    def __init__(self, subject: Subject, mixed: Mixed, sets: Sequence[Sequence[int]]) -> None:
        self._subject = subject
        self._sets = sets
        self._sizes = [self._sizes_of(indices, mixed.formats) for indices in sets]
        values = [
            sum(math.prod(subject.forward.leaves[index].shape) for index in indices) for indices in sets
        ]
        self._budget = mixed.bits * sum(values) / 8
        least = 8 * sum(min(sizes.values()) for sizes in self._sizes) / sum(values)
        if least > mixed.bits:
            raise QuantizationError(
                f"Mixed asks for {mixed.bits} bits for each weight, but its smallest formats take {least:.2f} with "
                "their scales. Ask for that many, or give it a smaller format."
            )
        self.trial: dict[int, Format] = {}
        """For each leaf, the format that is nearest to the size."""
        for indices, sizes, count in zip(sets, self._sizes, values, strict=True):
            distances = {format: abs(8 * nbytes / count - mixed.bits) for format, nbytes in sizes.items()}
            self.trial |= dict.fromkeys(indices, min(distances, key=distances.__getitem__))

    def formats(self, costs: Mapping[int, float]) -> dict[int, Format]:
        """Returns each leaf's format, given its cost in the `trial` one."""
        options = []
        for indices, sizes in zip(self._sets, self._sizes, strict=True):
            totals = dict.fromkeys(sizes, 0.0)
            for index in indices:
                errors = self._squared_errors(index, list(sizes))
                for format, error in errors.items():
                    totals[format] += costs[index] * error / max(errors[self.trial[index]], 1e-30)
            options.append([Option(sizes[format], totals[format]) for format in sizes])
        picks = allocated(options, self._budget)
        return {
            index: list(sizes)[pick]
            for indices, sizes, pick in zip(self._sets, self._sizes, picks, strict=True)
            for index in indices
        }

    def _sizes_of(self, indices: Sequence[int], formats: Sequence[Format]) -> dict[Format, int]:
        """Returns the bytes that these leaves take in each format whose groups divide their inputs."""
        sizes = {}
        problems = []
        for format in formats:
            try:
                sizes[format] = sum(self._nbytes(index, format) for index in indices)
            except QuantizationError as error:
                problems.append(error)
        if not sizes:
            raise problems[0]
        return sizes

    def _nbytes(self, index: int, format: Format) -> int:
        leaf = self._subject.forward.leaves[index]
        shape = self._subject.forward.readings[index].shape(leaf.shape)
        return abstract_packed(shape, leaf.dtype, format, name=leaf.path).nbytes

    def _squared_errors(self, index: int, formats: Sequence[Format]) -> dict[Format, float]:
        subject = self._subject
        sample = _some_columns(
            subject.load(index), subject.forward.readings[index], subject.devices.replicated
        )
        columns = subject.devices.read(sample)
        return {format: float(_squared_error(columns, quantize_array(columns, format))) for format in formats}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _some_columns(weight: jax.Array, matrix: Matrix, sharding: jax.sharding.Sharding | None) -> jax.Array:
    stack = matrix.of(weight)
    columns = jnp.moveaxis(stack, -2, 0).reshape(stack.shape[-2], -1)
    sample = columns[:, np.linspace(0, columns.shape[1] - 1, _SAMPLED_COLUMNS).astype(int)]
    return sample if sharding is None else jax.lax.with_sharding_constraint(sample, sharding)


@jax.jit
def _squared_error(dense: jax.Array, packed: PackedArray) -> jax.Array:
    return jnp.square(dequantize(packed, jnp.float32) - dense.astype(jnp.float32)).sum()
