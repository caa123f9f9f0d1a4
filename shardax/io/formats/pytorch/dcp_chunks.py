"""One rank's box of a tensor in a distributed checkpoint, which is a whole `torch.save` archive of its own.

A large run has millions, so none is looked at before it is read. Those of one shape and length nearly
always begin with the same bytes. Once one has been parsed, the others need only be compared with it.
"""

import struct

import numpy as np

from shardax.errors import CheckpointError
from shardax.geometry.box import Box, Shape
from shardax.io.files.file import File, Meter, Ranges
from shardax.io.formats.header_stream import damage_named
from shardax.io.formats.pytorch.saved_objects import SavedTensor
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.formats.running_crc import RunningCrc
from shardax.io.views.tensors import FileTensor
from shardax.io.views.view import View

Heads = dict[
    tuple[np.dtype, Shape, int], bytes
]  # all that comes before the values, for each dtype, shape and length

_DESCRIPTOR = b"PK\x07\x08"  # how the record starts in which a zip member's CRC follows it
_LONGEST_HEAD = 4096


class DcpChunk(FileTensor):
    """The tensor in the archive of `length` bytes at `offset`."""

    __slots__ = ("crc", "heads", "length")

    def __init__(
        self,
        key: str,
        shape: Shape,
        dtype: np.dtype,
        file: File,
        offset: int,
        length: int,
        meter: Meter,
        heads: Heads,
    ) -> None:
        super().__init__(key, shape, dtype, file, offset, meter)
        self.length = length
        self.heads = heads
        self.crc = RunningCrc(self.nbytes)

    @property
    def byte_range(self) -> tuple[int, int] | None:  # type: ignore[override]
        view = self._parsed()
        return view.byte_range if isinstance(view, FileTensor) else None

    def peek(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        self.read_ranges([(0, values.reshape(-1).view(np.uint8))])
        return values

    def read_ranges(self, ranges: Ranges) -> None:
        if self._read_after_known_head(ranges):
            return
        view = self._parsed()
        if not isinstance(view, FileTensor):
            self._read_strided(view, ranges)
            return
        # This bypasses the zip member's own CRC, which would start anew each time that the archive is parsed.
        start = view.byte_range[0] - self.offset
        super().read_ranges([(start + at, buffer) for at, buffer in ranges])
        if start <= _LONGEST_HEAD:
            self.heads[self.dtype, self.shape, self.length] = self.source.peek(self.offset, start)
        self._check(ranges, start)

    def _read_after_known_head(self, ranges: Ranges) -> bool:
        """Reads as if the archive began like an earlier one of its kind, and returns whether it does."""
        head = self.heads.get((self.dtype, self.shape, self.length))
        if head is None:
            return False
        found = np.empty(len(head), np.uint8)
        super().read_ranges([(0, found), *((len(head) + at, buffer) for at, buffer in ranges)])
        if found.tobytes() != head:
            return False
        self._check(ranges, len(head))
        return True

    def _read_strided(self, view: View, ranges: Ranges) -> None:
        """Reads a tensor that was saved with other strides, such as channels last."""
        from shardax.io.transfer.read_path import read_box  # headers can be read without importing JAX

        flat = view.reshape(-1)
        itemsize = self.dtype.itemsize
        for at, buffer in ranges:
            box = Box((at // itemsize,), (len(buffer) // itemsize,))
            buffer[:] = read_box(flat, box).view(np.uint8)

    def _check(self, ranges: Ranges, start: int) -> None:
        """Once all values have been read, compares their CRC with the one that PyTorch writes right after them."""
        crc = self.crc.add(ranges)
        end = start + self.nbytes
        if crc is None or end + 8 > self.length:
            return
        signature, saved = struct.unpack("<4sI", self.source.peek(self.offset + end, 8))
        if signature == _DESCRIPTOR and saved not in (crc, 0) and self._is_all_of_its_storage():
            raise CheckpointError(
                f"{self.key!r} in {self.source.name} does not have the checksum that was saved. Copy it again."
            )

    def _is_all_of_its_storage(self) -> bool:
        tensor = TorchFile(self.source, Meter(), self.offset, self.length).tensors().get("")
        return isinstance(tensor, SavedTensor) and tensor.storage.nbytes == self.nbytes

    def _parsed(self) -> View:
        """Parses the archive, and returns the view of its tensor."""
        archive = TorchFile(self.source, Meter(), self.offset, self.length)
        with damage_named(self.source.name, "a PyTorch distributed checkpoint"):
            tensor = archive.tensors().get("")
            if not isinstance(tensor, SavedTensor) or (tensor.dtype, tensor.shape) != (
                self.dtype,
                self.shape,
            ):
                raise ValueError(
                    f"at byte {self.offset} it does not hold the {self.dtype}{list(self.shape)} of {self.key!r} "
                    "that .metadata names"
                )
            return archive.view(self.key, tensor)
