"""One rank's box of a tensor in a distributed checkpoint, which is a whole `torch.save` archive of its own.

A large run has millions, so none is looked at before it is read. Those of one shape and length nearly
always begin with the same bytes. Once one has been parsed, the others need only be compared with it.
"""

import struct
from typing import Any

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

Heads = dict[tuple[Any, ...], bytes]  # all that comes before the values, for each dtype, shape and length

_DESCRIPTOR = b"PK\x07\x08"  # how the record starts in which a zip member's CRC follows it
_LONGEST_HEAD = 4096


class DcpChunk(FileTensor):
    """The tensor in the archive of `length` bytes at `offset`."""

    __slots__ = ("crc", "heads", "length")

    def __init__(
        self,
        key: str,
        shape: Shape,
        dtype: Any,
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
        kind = self.dtype, self.shape, self.length
        if (head := self.heads.get(kind)) is not None:
            found = np.empty(len(head), np.uint8)
            super().read_ranges([(0, found), *((len(head) + at, buffer) for at, buffer in ranges)])
            if found.tobytes() == head:
                return self._check(ranges, len(head))
        view = self._parsed()
        if isinstance(view, FileTensor):
            # Past the member's own check, as the archive is parsed anew for each read.
            start = view.byte_range[0] - self.offset
            super().read_ranges([(start + at, buffer) for at, buffer in ranges])
            if start <= _LONGEST_HEAD:
                self.heads[kind] = self.source.peek(self.offset, start)
            return self._check(ranges, start)
        from shardax.io.transfer.read_path import read_box  # headers can be read without importing JAX

        flat = view.reshape(-1)
        size = self.dtype.itemsize
        for at, buffer in ranges:  # it was saved with other strides, such as channels last
            buffer[:] = read_box(flat, Box((at // size,), (len(buffer) // size,))).view(np.uint8)
        return None

    def _check(self, ranges: Ranges, start: int) -> None:
        """Once all values have been read, compares their CRC with the one that PyTorch writes right after them."""
        if (crc := self.crc.add(ranges)) is None or start + self.nbytes + 8 > self.length:
            return
        signature, saved = struct.unpack("<4sI", self.source.peek(self.offset + start + self.nbytes, 8))
        if signature == _DESCRIPTOR and saved not in (crc, 0) and self._is_all_of_its_storage():
            raise CheckpointError(
                f"{self.key!r} in {self.source.name} does not have the checksum that was saved. Copy it again."
            )

    def _is_all_of_its_storage(self) -> bool:
        tensor = TorchFile(self.source, Meter(), self.offset, self.length).tensors().get("")
        return isinstance(tensor, SavedTensor) and tensor.storage.nbytes == self.nbytes

    def _parsed(self) -> View:
        archive = TorchFile(self.source, Meter(), self.offset, self.length)
        with damage_named(self.source.name, "a PyTorch distributed checkpoint"):
            tensor = archive.tensors().get("")
            if (
                tensor is None
                or isinstance(tensor, str)
                or (tensor.dtype, tensor.shape) != (self.dtype, self.shape)
            ):
                raise ValueError(
                    f"at byte {self.offset} it does not hold the {self.dtype}{list(self.shape)} of {self.key!r} "
                    "that .metadata names"
                )
            return archive.view(self.key, tensor)
