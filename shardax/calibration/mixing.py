"""Chooses the formats that a `Mixed` stands for.

A short calibration rounds every weight to one trial format, and each weight's cost is then measured on other rows. Its
cost in another format is assumed to be proportional to that format's squared error on a sample of its columns.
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
    """The formats that some weights can take under `mixed`. Raises if even the smallest need more than its bits.

    Args:
        subject: The model.
        mixed: The average bits, and the formats to choose from.
        groups: Lists of the indices of leaves. All leaves of a group get the same format.

    Attributes:
        trial: For each leaf, the format whose bits are nearest to those of `mixed`.
    """

    def __init__(self, subject: Subject, mixed: Mixed, groups: Sequence[Sequence[int]]) -> None:
        self._subject = subject
        self._groups = groups
        self._sizes = [self._sizes_of(group, mixed.formats) for group in groups]
        counts = [self._element_count(group) for group in groups]
        self._budget = mixed.bits * sum(counts) / 8
        least_bytes = sum(min(sizes.values()) for sizes in self._sizes)
        least_bits = 8 * least_bytes / sum(counts)
        if least_bits > mixed.bits:
            raise QuantizationError(
                f"Mixed asks for {mixed.bits} bits for each weight, but its smallest formats take {least_bits:.2f} "
                "with their scales. Ask for that many, or give it a smaller format."
            )
        self.trial: dict[int, Format] = {}
        for group, sizes, count in zip(groups, self._sizes, counts, strict=True):
            distances = {format: abs(8 * nbytes / count - mixed.bits) for format, nbytes in sizes.items()}
            nearest = min(distances, key=distances.__getitem__)
            self.trial |= dict.fromkeys(group, nearest)

    def formats(self, costs: Mapping[int, float]) -> dict[int, Format]:
        """Returns each leaf's format, given its cost in the `trial` format."""
        options = [
            self._options(group, sizes, costs) for group, sizes in zip(self._groups, self._sizes, strict=True)
        ]
        choices = allocated(options, self._budget)
        formats: dict[int, Format] = {}
        for group, sizes, choice in zip(self._groups, self._sizes, choices, strict=True):
            formats |= dict.fromkeys(group, list(sizes)[choice])
        return formats

    def _options(
        self, indices: Sequence[int], sizes: Mapping[Format, int], costs: Mapping[int, float]
    ) -> list[Option]:
        """Returns the bytes and the estimated cost of these leaves in each format of `sizes`."""
        totals = dict.fromkeys(sizes, 0.0)
        for index in indices:
            errors = self._squared_errors(index, list(sizes))
            trial_error = max(errors[self.trial[index]], 1e-30)
            for format, error in errors.items():
                totals[format] += costs[index] * error / trial_error
        return [Option(sizes[format], totals[format]) for format in sizes]

    def _element_count(self, indices: Sequence[int]) -> int:
        return sum(math.prod(self._subject.forward.leaves[index].shape) for index in indices)

    def _sizes_of(self, indices: Sequence[int], formats: Sequence[Format]) -> dict[Format, int]:
        """Returns the bytes that these leaves take in each format whose group size divides their inputs."""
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
        """Returns the squared error of rounding a sample of a leaf's columns to nearest, in each format."""
        devices = self._subject.devices
        matrix = self._subject.forward.readings[index]
        columns = devices.read(_sampled_columns(self._subject.load(index), matrix, devices.replicated))
        errors = {}
        for format in formats:
            packed = quantize_array(columns, format)
            errors[format] = float(_squared_error(columns, packed))
        return errors


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sampled_columns(weight: jax.Array, matrix: Matrix, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Returns `[in, _SAMPLED_COLUMNS]`, taken at even distances from all matrices of `weight`."""
    stack = matrix.of(weight)
    columns = jnp.moveaxis(stack, -2, 0).reshape(stack.shape[-2], -1)
    indices = np.linspace(0, columns.shape[1] - 1, _SAMPLED_COLUMNS).astype(int)
    sample = columns[:, indices]
    return sample if sharding is None else jax.lax.with_sharding_constraint(sample, sharding)


@jax.jit
def _squared_error(dense: jax.Array, packed: PackedArray) -> jax.Array:
    return jnp.square(dequantize(packed, jnp.float32) - dense.astype(jnp.float32)).sum()
