"""The checksums of a chunked tensor: eight hex digits for each chunk's row-major bytes, in row-major order."""

import json

import numpy as np

from shardax.errors import CheckpointError
from shardax.geometry.box import Box, Shape, grid_cells
from shardax.io.files.file import checksum
from shardax.io.views.tensors import ChunkedTensor

DIGITS = 8


def of_values(values: np.ndarray) -> str:
    """Returns the checksum of one chunk."""
    return checksum(np.ascontiguousarray(values).reshape(-1).view(np.uint8))


def of_json(value: object) -> str:
    """Returns the checksum of metadata, whatever its spacing and the order of its keys."""
    return checksum(json.dumps(value, sort_keys=True).encode())


def chunk_number(chunk: Box, chunk_shape: Shape, shape: Shape) -> int:
    """Returns a chunk's place among those of its tensor."""
    number = 0
    for offset, step, size in zip(chunk.offsets, chunk_shape, shape, strict=True):
        chunks_on_axis = -(-size // step)
        number = number * chunks_on_axis + offset // step
    return number


def check_chunks(tensor: ChunkedTensor, box: Box, values: np.ndarray, checksums: str, subject: str) -> None:
    """Raises unless the `values` of a box of whole chunks are those that were saved."""
    for chunk in grid_cells(box, tensor.chunk, tensor.shape):
        number = chunk_number(chunk, tensor.chunk, tensor.shape)
        check_chunk(values[chunk.relative_to(box).slices], number, checksums, subject)


def check_chunk(values: np.ndarray, number: int, checksums: str, subject: str) -> None:
    """Raises unless the `values` of one chunk are those that were saved."""
    if of_values(values) != checksums[DIGITS * number : DIGITS * (number + 1)]:
        raise CheckpointError(
            f"{subject} is damaged: its chunk {number} does not have the checksum that was saved. Copy it "
            "again, or restore an earlier checkpoint."
        )
