"""The members of a zip archive as tensors. One that is not compressed is read in ranges, like any file."""

import contextlib
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import numpy as np

from shardax.geometry.box import Box, Shape
from shardax.io.files.file import File, Meter, Ranges
from shardax.io.formats.header_stream import HeaderStream, damage_named
from shardax.io.formats.running_crc import RunningCrc
from shardax.io.views.tensors import ChunkedTensor, FileTensor
from shardax.io.views.view import Tensor
from shardax.limits import MAX_JSON_BYTES

SIGNATURE = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and of the extra field
_ENCRYPTED = 1  # a bit of a member's flags
_BEST_DEFLATION = 1032  # the largest ratio that deflate can reach
_HEADER_DEFLATION = 50  # a real pickle shrinks about tenfold, and parsing takes time for each byte
_INFLATED_AT_ONCE = 4 << 20


class ZipMember:
    """A member of the archive at `start` of a file. It must end before `end` there."""

    def __init__(self, file: File, info: zipfile.ZipInfo, start: int, end: int) -> None:
        self.file = file
        self.name = info.filename
        self.size = info.file_size
        self.deflated = info.compress_type == zipfile.ZIP_DEFLATED
        self._info = info
        self._header = start + info.header_offset
        self._end = end
        self._start: int | None = None
        self._crc = RunningCrc(self.size)
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise ValueError(f"{self.name!r} is encrypted, or compressed with another method than deflate")
        if info.header_offset < 0 or self._header + _LOCAL_HEADER.size + info.compress_size > end:
            raise ValueError(f"{self.name!r} overlaps what follows it")
        if self.size > info.compress_size * (_BEST_DEFLATION if self.deflated else 1):
            raise ValueError(f"{self.name!r} declares {self.size} bytes, but holds {info.compress_size}")

    @property
    def start(self) -> int:
        """Where its data begins. That takes a read, which opening an archive of many members is spared."""
        if self._start is None:
            with self.damage_named():
                signature, *lengths = _LOCAL_HEADER.unpack(self.file.peek(self._header, _LOCAL_HEADER.size))
                start = self._header + _LOCAL_HEADER.size + sum(lengths)
                if signature != SIGNATURE or start + self._info.compress_size > self._end:
                    raise ValueError(f"{self.name!r} is not where its directory says")
            self._start = start
        return self._start

    def damage_named(self) -> contextlib.AbstractContextManager[None]:
        return damage_named(self.file.name, "a zip archive")

    def head(self, nbytes: int) -> bytes:
        """Returns its first bytes."""
        nbytes = min(nbytes, self.size)
        if not self.deflated or not nbytes:
            return self.file.peek(self.start, nbytes)
        enough = min(self._info.compress_size, 2 * nbytes + 1024)
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self.file.peek(self.start, enough), nbytes)

    def content(self) -> bytes:
        """Returns all of a member that describes the others."""
        if self.size > MAX_JSON_BYTES:
            raise ValueError(f"{self.name!r} has {self.size} bytes, and the limit is {MAX_JSON_BYTES}")
        if self.size > max(1 << 20, _HEADER_DEFLATION * self._info.compress_size):
            raise ValueError(
                f"{self.name!r} inflates from {self._info.compress_size} to {self.size} bytes, and the limit is "
                f"{_HEADER_DEFLATION} times"
            )
        data = self.head(self.size)
        self._check(len(data), zlib.crc32(data))
        return data

    def tensor(self, key: str, shape: Shape, dtype: np.dtype, offset: int, meter: Meter) -> Tensor:
        """Returns the row-major values from byte `offset` on."""
        if offset + math.prod(shape) * dtype.itemsize > self.size:
            raise ValueError(f"{key!r} is {dtype}{list(shape)}, which {self.name!r} is too short for")
        kind = _InflatedTensor if self.deflated else _MemberTensor
        return kind(key, shape, dtype, self, offset, meter)

    def note_read(self, ranges: Ranges) -> None:
        """Takes bytes of a member that is not compressed. Once all have been read, it checks their CRC."""
        if (crc := self._crc.add(ranges)) is not None:
            with self.damage_named():
                self._check(self.size, crc)

    def inflated(self, read: Callable[[int, int], bytes | memoryview]) -> Iterator[bytes]:
        """Yields the member's bytes in parts, and checks their CRC at the end. `read` takes an offset and a size."""
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        stop = self.start + self._info.compress_size
        size = 0
        crc = 0
        for at in range(self.start, stop, _INFLATED_AT_ONCE):
            data = read(at, min(_INFLATED_AT_ONCE, stop - at))
            while size <= self.size:
                part = inflater.decompress(data, _INFLATED_AT_ONCE)
                if not part:
                    break
                size += len(part)
                crc = zlib.crc32(part, crc)
                data = inflater.unconsumed_tail
                yield part
        self._check(size, crc)

    def _check(self, size: int, crc: int) -> None:
        if size != self.size or self._info.CRC not in (crc, 0):  # PyTorch can be told to leave it out
            raise ValueError(f"{self.name!r} does not have the size and the checksum that were saved")


def members_of(file: File, start: int = 0, size: int | None = None) -> dict[str, ZipMember]:
    """Returns the files in an archive, by name, from its directory alone."""
    stream = HeaderStream(file, start, size)
    try:
        archive = zipfile.ZipFile(cast(BinaryIO, stream))
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    except (zipfile.BadZipFile, OSError) as error:
        raise ValueError(f"its zip directory is damaged, or it is cut short ({error})") from error
    ends = [*(info.header_offset for info in infos[1:]), stream.size]
    members = {}
    for info, end in zip(infos, ends, strict=False):
        if info.filename in members:
            raise ValueError(f"it holds {info.filename!r} twice")
        if not info.filename.endswith("/"):
            members[info.filename] = ZipMember(file, info, start, start + min(end, stream.size))
    return members


class _MemberTensor(FileTensor):
    """A tensor in a member that is not compressed. Its `offset` counts from the member's data."""

    __slots__ = ("member",)

    def __init__(
        self, key: str, shape: Shape, dtype: np.dtype, member: ZipMember, offset: int, meter: Meter
    ) -> None:
        super().__init__(key, shape, dtype, member.file, offset, meter)
        self.member = member

    @property
    def byte_range(self) -> tuple[int, int]:
        start = self.member.start + self.offset
        return start, start + self.nbytes

    def read_ranges(self, ranges: Ranges) -> None:
        start = self.member.start
        super().read_ranges([(start + at, buffer) for at, buffer in ranges])
        self.member.note_read([(self.offset + at, buffer) for at, buffer in ranges])

    def peek(self) -> np.ndarray:
        values = super().peek()
        self.member.note_read([(self.offset, values.reshape(-1).view(np.uint8))])
        return values


class _InflatedTensor(ChunkedTensor):
    """A tensor in a deflated member. That can be read only from its start, so it is one chunk."""

    __slots__ = ("member", "offset")

    def __init__(
        self, key: str, shape: Shape, dtype: np.dtype, member: ZipMember, offset: int, meter: Meter
    ) -> None:
        super().__init__(key, shape, dtype, tuple(max(size, 1) for size in shape), member.file, meter)
        self.member = member
        self.offset = offset

    def read_chunks(self, box: Box, out: np.ndarray) -> None:
        def read(offset: int, nbytes: int) -> memoryview:
            buffer = np.empty(nbytes, np.uint8)
            self.source.read([(offset, buffer)])
            return buffer.data

        raw = out.reshape(-1).view(np.uint8)
        at = -self.offset  # where the next part starts, counted from the tensor's first byte
        with self.member.damage_named():
            for part in self.member.inflated(read):
                start = max(at, 0)
                stop = min(at + len(part), len(raw))
                if start < stop:
                    raw[start:stop] = np.frombuffer(part, np.uint8)[start - at : stop - at]
                at += len(part)
