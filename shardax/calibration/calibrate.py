"""Quantizes a model one stage at a time, with all batches in lockstep.

Each batch goes through two streams: the dense model, and the model as far as it is rounded. When both have reached
the inputs of a stage, its matrices are rounded, and both go on. So each step runs once in each stream, and only one
stage's weights and statistics need to be on the devices.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
import scipy.linalg  # noqa: F401  # loads the BLAS that JAX calls on a CPU, so that `threadpool_limits` finds it
from jax.typing import ArrayLike
from threadpoolctl import threadpool_limits

from shardax.calibration.forward import Stage
from shardax.calibration.graph import Value
from shardax.calibration.products import Matrices
from shardax.calibration.segments import Segment, matrices_in, segments_of
from shardax.calibration.stages import Parts, Streams, round_stage
from shardax.calibration.subject import Subject
from shardax.layouts.flat_array import LeafValue
from shardax.quant.dense_values import stored_values
from shardax.quant.formats import Format
from shardax.quant.packed import PackedArray

Key = TypeVar("Key", bound=Hashable)
Held = TypeVar("Held")


def calibrated(
    subject: Subject, batches: Sequence[Sequence[jax.Array]], formats: Mapping[int, Format], with_drift: bool
) -> Iterator[tuple[Matrices, Parts]]:
    """Yields the packed parts `[count, rows, out]` of all matrices that the model multiplies by.

    Args:
        subject: The model.
        batches: The arrays of each batch.
        formats: The format of each leaf that is quantized, by its index.
        with_drift: Whether each matrix also makes up for the errors of those before it.
    """
    stages = subject.forward.stages()
    segments = segments_of(subject.forward, [stage.wanted for stage in stages])
    read_outside_products: set[int] = set()
    for segment in segments:
        read_outside_products.update(segment.fixed_leaves)
    forward_pass = _Pass(subject, batches, segments)
    for position, stage in enumerate(stages):
        forward_pass.advance(position, stage)
        weights = {matrices: forward_pass.leaf(matrices.leaf) for matrices in stage.matrices}
        # Correcting a tied embedding to suit the head would harm the rows that are looked up.
        is_tied = any(matrices.leaf in read_outside_products for matrices in stage.matrices)
        corrects_drift = with_drift and not is_tied
        # OpenBLAS's threads spin between the many small solves, and take the cores from XLA's.
        with threadpool_limits(1, "blas"):
            rounded = round_stage(subject, stage, weights, formats, forward_pass.activations, corrects_drift)
        for matrices, parts in rounded.items():
            forward_pass.keep_rounded(matrices, parts, formats[matrices.leaf])
            yield matrices, parts
        del rounded  # so that it takes no memory during the next stage


class _Pass:
    """The activations and weights that the batches need in the `segments`. Each is dropped after its last use."""

    def __init__(
        self, subject: Subject, batches: Sequence[Sequence[jax.Array]], segments: Sequence[Segment]
    ) -> None:
        self._subject = subject
        self._segments = segments
        self._last_use: dict[Hashable, int] = {}
        for position, segment in enumerate(segments):
            self._last_use |= dict.fromkeys([*segment.inputs, *segment.leaves, *segment.matrices], position)
        self._leaves: dict[int, LeafValue] = {}
        self._rounded: dict[Matrices, jax.Array] = {}
        self.activations: list[dict[Value, Streams]] = []
        for batch in batches:
            streams = [(array, array) for array in batch]
            self.activations.append(dict(zip(subject.forward.graph.batch, streams, strict=True)))

    def leaf(self, index: int) -> LeafValue:
        """Returns the value of one of the model's leaves, which is loaded on its first use."""
        if index not in self._leaves:
            self._leaves[index] = self._subject.load(index)
        return self._leaves[index]

    def keep_rounded(self, matrices: Matrices, parts: Parts, format: Format) -> None:
        """Keeps the dense values of rounded `matrices`, if a later stage depends on them."""
        if matrices in self._last_use:
            dtype = self._subject.forward.leaves[matrices.leaf].dtype
            self._rounded[matrices] = self._subject.devices.run(
                _decoded, parts, format=format, dtype=dtype, transposed=matrices.transposed
            )

    def advance(self, position: int, stage: Stage) -> None:
        """Takes every batch through the segment at `position`, to the inputs of `stage`."""
        devices = self._subject.devices
        segment = self._segments[position]
        fixed = segment.fixed_arrays(self.leaf)
        dense = [(self.leaf(matrices.leaf), matrices.first) for matrices in segment.matrices]
        rounded = [self._rounded[matrices] for matrices in segment.matrices]
        program = None
        for known in self.activations:
            arguments = (fixed, dense, rounded, devices.to_device([known[value] for value in segment.inputs]))
            if program is None:
                program = devices.shared(functools.partial(_both_streams, segment), *arguments)
            outputs = devices.to_host(devices.run(program, *arguments))
            known.update(zip(segment.outputs, outputs, strict=True))
            self._drop_used(known, position, keep=stage.wanted)
        self._drop_used(self._leaves, position)
        self._drop_used(self._rounded, position)

    def _drop_used(self, held: dict[Key, Held], position: int, keep: Sequence[Key] = ()) -> None:
        """Removes from `held` what no segment after `position` uses, except for `keep`."""
        for key in list(held):
            if self._last_use.get(key, -1) <= position and key not in keep:
                del held[key]


def _both_streams(
    segment: Segment,
    fixed: list[ArrayLike],
    dense: list[tuple[jax.Array, jax.Array]],
    rounded: list[jax.Array],
    inputs: list[Streams],
) -> list[Streams]:
    """Runs `segment` with the dense and with the rounded matrices.

    `dense` has the leaf of each of the segment's matrices, and their first index in its stack.
    """
    originals = [
        matrices_in(weight, first, matrices)
        for (weight, first), matrices in zip(dense, segment.matrices, strict=True)
    ]
    dense_inputs = [streams[0] for streams in inputs]
    rounded_inputs = [streams[1] for streams in inputs]
    dense_outputs, rounded_outputs = segment.run(fixed, [dense_inputs, rounded_inputs], [originals, rounded])
    return list(zip(dense_outputs, rounded_outputs, strict=True))


@functools.partial(jax.jit, static_argnames=("format", "dtype", "transposed"))
def _decoded(parts: Parts, format: Format, dtype: np.dtype, transposed: bool) -> jax.Array:
    """Returns the values of packed matrices, in the orientation in which their weight holds them."""
    packed = PackedArray(**parts, format=format, dtype=dtype)  # type: ignore[arg-type]
    dense = stored_values(packed).astype(dtype)
    return dense.mT if transposed else dense
