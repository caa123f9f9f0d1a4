"""The checksums of a chunked tensor: eight hex digits for each chunk's row-major bytes, in row-major order."""

import json
from typing import Any

import numpy as np

from shardax.errors import CheckpointError
from shardax.geometry.box import Box, Shape, cells_touched, grid_cells, row_major_strides
from shardax.io.files.file import checksum
from shardax.io.views.tensors import ChunkedTensor

DIGITS = 8


def of_values(values: np.ndarray) -> str:
    """The checksum of one chunk."""
    return checksum(np.ascontiguousarray(values).reshape(-1).view(np.uint8))


def of_json(value: Any) -> str:
    """The checksum of metadata, whatever its spacing and the order of its keys."""
    return checksum(json.dumps(value, sort_keys=True).encode())


def chunk_number(chunk: Box, chunk_shape: Shape, shape: Shape) -> int:
    """A chunk's place among those of its tensor."""
    strides = row_major_strides(cells_touched(Box.whole(shape), chunk_shape).sizes)
    return sum(
        at // size * stride for at, size, stride in zip(chunk.offsets, chunk_shape, strides, strict=True)
    )


def check_chunks(tensor: ChunkedTensor, box: Box, values: np.ndarray, checksums: str, subject: str) -> None:
    """Raises unless the `values` of a box of whole chunks are those that were saved."""
    for chunk in grid_cells(box, tensor.chunk, tensor.shape):
        at = DIGITS * chunk_number(chunk, tensor.chunk, tensor.shape)
        if of_values(values[chunk.relative_to(box).slices]) != checksums[at : at + DIGITS]:
            raise CheckpointError(
                f"{subject} is damaged: its values from {chunk.offsets} on do not have the checksum that was "
                "saved. Copy it again, or restore an earlier checkpoint."
            )
