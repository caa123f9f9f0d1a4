"""Quantizing a model a stage at a time, with all batches in step.

Each batch goes through the dense model and through the model as far as it is rounded. When both have reached the
inputs of a stage, its matrices are rounded, and both go on. So each step runs once in each model, and only one
stage's weights and statistics need to be on the devices.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from shardax.calibration.forward import Stage
from shardax.calibration.graph import Value
from shardax.calibration.products import Matrices
from shardax.calibration.segments import Segment, matrices_in, segments_of
from shardax.calibration.stages import Parts, Streams, round_stage
from shardax.calibration.subject import Subject
from shardax.quant.dense_values import stored_values
from shardax.quant.formats import Format
from shardax.quant.packed import PackedArray

Key = TypeVar("Key", bound=Hashable)


def calibrated(
    subject: Subject, batches: Sequence[Sequence[jax.Array]], formats: Mapping[int, Format], with_drift: bool
) -> Iterator[tuple[Matrices, Parts]]:
    """Yields the packed parts `[count, rows, out]` of all matrices that the model multiplies by.

    Args:
        subject: The model.
        batches: The arrays of each batch.
        formats: That of each chosen leaf, by its index.
        with_drift: Whether each matrix also makes up for the errors of those before it.
    """
    stages = subject.forward.stages()
    segments = segments_of(subject.forward, [stage.wanted for stage in stages])
    tables = {value.part[0] for segment in segments for value in segment.fixed if value.part is not None}
    walk = _Walk(subject, batches, segments)
    for position, stage in enumerate(stages):
        walk.advance(position, stage)
        weights = {matrices: walk.leaf(matrices.leaf) for matrices in stage.matrices}
        # Moving an embedding to suit the head would spoil the rows that are looked up.
        moves = with_drift and tables.isdisjoint(matrices.leaf for matrices in stage.matrices)
        for matrices, parts in round_stage(subject, stage, weights, formats, walk.activations, moves).items():
            walk.keep_rounded(matrices, parts, formats[matrices.leaf])
            yield matrices, parts


class _Walk:
    """What the batches need on their way through the `segments`. Each thing is dropped after its last use."""

    def __init__(
        self, subject: Subject, batches: Sequence[Sequence[jax.Array]], segments: Sequence[Segment]
    ) -> None:
        self._subject = subject
        self._segments = segments
        self._last_use: dict[Hashable, int] = {}
        for position, segment in enumerate(segments):
            self._last_use |= dict.fromkeys([*segment.inputs, *segment.leaves, *segment.matrices], position)
        self._leaves: dict[int, Any] = {}
        self._rounded: dict[Matrices, jax.Array] = {}
        self.activations: list[dict[Value, Streams]] = [
            {value: (array, array) for value, array in zip(subject.forward.graph.batch, batch, strict=True)}
            for batch in batches
        ]

    def leaf(self, index: int) -> Any:
        """Returns the value of one of the model's leaves."""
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
            arguments = (fixed, dense, rounded, devices.fetched([known[value] for value in segment.inputs]))
            program = program or devices.shared(functools.partial(_both_streams, segment), *arguments)
            known.update(zip(segment.outputs, devices.parked(devices.run(program, *arguments)), strict=True))
            self._drop_used(known, position, keep=stage.wanted)
        self._drop_used(self._leaves, position)
        self._drop_used(self._rounded, position)

    def _drop_used(self, held: dict[Key, Any], position: int, keep: Sequence[Key] = ()) -> None:
        for key in list(held):
            if self._last_use.get(key, -1) <= position and key not in keep:
                del held[key]


def _both_streams(
    segment: Segment,
    fixed: list[Any],
    dense: list[tuple[jax.Array, jax.Array]],
    rounded: list[jax.Array],
    inputs: list[Streams],
) -> list[Streams]:
    originals = [
        matrices_in(weight, first, matrices)
        for (weight, first), matrices in zip(dense, segment.matrices, strict=True)
    ]
    streams = [[pair[stream] for pair in inputs] for stream in range(2)]
    of_dense, of_rounded = segment.run(fixed, streams, [originals, rounded])
    return list(zip(of_dense, of_rounded, strict=True))


@functools.partial(jax.jit, static_argnames=("format", "dtype", "transposed"))
def _decoded(parts: Parts, format: Format, dtype: np.dtype, transposed: bool) -> jax.Array:
    dense = stored_values(PackedArray(**parts, format=format, dtype=dtype)).astype(dtype)  # type: ignore[arg-type]
    return dense.mT if transposed else dense
