"""The stored tensors at the bottom of every view."""

from typing import Any

import numpy as np

from shardax.errors import CheckpointError
from shardax.geometry.box import Box, Shape
from shardax.io.files.file import File, Meter, Ranges
from shardax.io.views.view import View


class Tensor(View):
    """A tensor under its own `key`. This base class is a header alone; subclasses can be read.

    A source that is no file, such as an array or an Orbax store, overrides `read_box`.
    """

    __slots__ = ("key",)
    source: File | None = None  # a file that changes whenever the values do

    def __init__(self, key: str, shape: Shape, dtype: Any) -> None:
        self.key = key
        self.shape = shape
        self.dtype = np.dtype(dtype)

    @property
    def tensors(self) -> list["Tensor"]:
        return [self]

    @property
    def lossy(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in storage."""
        return self.size * self.dtype.itemsize

    @property
    def file(self) -> str | None:
        """The file that holds it, if one does."""
        return None if self.source is None else self.source.name

    @property
    def byte_range(self) -> tuple[int, int] | None:
        """Where in `file` its bytes start and stop."""
        return None

    def read_box(self, box: Box) -> np.ndarray:
        """Returns the values in `box`. Called from several threads; it counts what it reads in its `Meter`."""
        raise CheckpointError(f"{self.key!r} is a header without values: it can be planned from, not read.")

    def peek(self) -> np.ndarray:
        """Returns all of a small tensor that describes others. Like a header, it does not count as payload."""
        return self.read_box(Box.whole(self.shape))


class FileTensor(Tensor):
    """Row-major little-endian values at `offset` of a file from `folder.file`. `meter` is the folder's."""

    __slots__ = ("meter", "offset", "source")
    source: File

    def __init__(self, key: str, shape: Shape, dtype: Any, source: File, offset: int, meter: Meter) -> None:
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


class ChunkedTensor(Tensor):
    """A tensor that is stored in chunks of one shape, each of which can be read only whole.

    Attributes:
        held: The chunks of which a part has been read, until the rest has been too.
    """

    __slots__ = ("chunk", "held", "meter", "source")
    source: File
    chunk: Shape
    copies_made: int = 1  # how many times a read holds its bytes

    def __init__(self, key: str, shape: Shape, dtype: Any, chunk: Shape, source: File, meter: Meter) -> None:
        super().__init__(key, shape, dtype)
        self.chunk = chunk
        self.source = source
        self.meter = meter
        self.held: dict[Shape, Any] = {}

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

    def __init__(self, key: str, array: Any, meter: Meter) -> None:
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
