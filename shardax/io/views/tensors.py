"""The kinds of stored tensor at the bottom of a view: in a file, in chunks, or in memory."""

import dataclasses
import threading
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from shardax.errors import CheckpointError
from shardax.geometry.box import Box, Shape
from shardax.io.files.file import File, Meter, Ranges
from shardax.io.views.view import Tensor

if TYPE_CHECKING:
    import jax

    from shardax.layouts.flat_array import FlatArray


class FileTensor(Tensor):
    """Row-major little-endian values at `offset` of a file from `folder.file`. Pass `folder.meter` as `meter`."""

    __slots__ = ("meter", "offset", "source")
    source: File

    def __init__(
        self, key: str, shape: Shape, dtype: DTypeLike, source: File, offset: int, meter: Meter
    ) -> None:
        self.key = key
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.source = source
        self.offset = offset
        self.meter = meter

    @property
    def byte_range(self) -> tuple[int, int]:
        return self.offset, self.offset + self.nbytes

    def read_ranges(self, ranges: Ranges) -> None:
        """Fills each buffer from an offset in the tensor's own bytes."""
        self.source.read([(self.offset + at, buffer) for at, buffer in ranges])

    def peek(self) -> np.ndarray:
        data = self.source.peek(self.byte_range[0], self.nbytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape)


@dataclasses.dataclass
class HeldChunk:
    """A chunk that stays in memory until its `unread` elements have been asked for too."""

    unread: int
    values: np.ndarray | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class ChunkedTensor(Tensor):
    """A tensor that is stored in chunks of one shape, each of which can be read only whole.

    Attributes:
        held: The chunks that have been read in part, by their offsets.
    """

    __slots__ = ("chunk", "held", "meter", "source")
    source: File
    chunk: Shape
    copies_made: int = 1  # how many times a read holds its bytes

    def __init__(
        self, key: str, shape: Shape, dtype: DTypeLike, chunk: Shape, source: File, meter: Meter
    ) -> None:
        super().__init__(key, shape, dtype)
        self.chunk = chunk
        self.source = source
        self.meter = meter
        self.held: dict[Shape, HeldChunk] = {}

    def read_chunks(self, box: Box, out: np.ndarray) -> None:
        """Fills the contiguous `out` with a box of whole chunks, and raises if one is damaged."""
        raise NotImplementedError

    def peek(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        if values.size:
            self.read_chunks(Box.whole(self.shape), values)
        return values


class ArrayTensor(Tensor):
    """A NumPy array, or a plain or flat JAX array, of which only the shards that are asked for are copied."""

    __slots__ = ("array", "meter")

    def __init__(
        self, key: str, array: "np.ndarray | np.generic | jax.Array | FlatArray", meter: Meter
    ) -> None:
        super().__init__(key, tuple(array.shape), np.dtype(array.dtype).newbyteorder("="))
        self.array = array
        self.meter = meter

    def read_box(self, box: Box) -> np.ndarray:
        self.meter.add(box.size * self.dtype.itemsize)
        return self._values(box)

    def peek(self) -> np.ndarray:
        return self._values(Box.whole(self.shape))

    def _values(self, box: Box) -> np.ndarray:
        if isinstance(self.array, (np.ndarray, np.generic)):
            return np.asarray(np.asarray(self.array)[box.slices], self.dtype)
        from shardax.layouts import buffers  # headers can be read without importing JAX

        values = np.empty(box.sizes, self.dtype)
        filled = 0
        for piece, shard in buffers.host_pieces(self.array, box):
            if overlap := piece.box.intersect(box):
                values[overlap.relative_to(box).slices] = piece.window(shard, overlap)
                filled += overlap.size
        if filled < box.size:
            raise CheckpointError(
                f"Part of {self.key!r} is in another process. Move it with `shard` instead."
            )
        return values
