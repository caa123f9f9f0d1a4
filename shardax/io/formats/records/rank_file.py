"""A rank's records in one safetensors file."""

import collections
import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from shardax.errors import CheckpointError, RecordError, ShardaxError
from shardax.geometry.box import Box
from shardax.io.files.disk import LocalFolder
from shardax.io.files.file import File, Meter
from shardax.io.files.folder import Folder, WritableFolder
from shardax.io.files.json_text import parse_json
from shardax.io.files.locations import PathLike, destination, locate, text_of
from shardax.io.files.publisher import failures_reported, published
from shardax.io.formats import checksums
from shardax.io.formats.records import RECORDS_KEY
from shardax.io.formats.records.record import Record, check_version, disagreement, listed
from shardax.io.formats.safetensors.header import make_header, read_header
from shardax.io.views.checkpoint import Scalar
from shardax.io.views.tensors import ChunkedTensor, FileTensor
from shardax.io.views.view import Tensor, View

FILE_VERSION = 3

_OWN_FIELDS = ("shape", "aliases", "trainable", "replicated")
_SHARED_FIELDS = ("save_id", "rank", "world")
_BLOCK_BYTES = 1 << 20  # each has a checksum, so that a part can be read and checked alone


class _CheckedValues(ChunkedTensor):
    """A record's values in a file, whose blocks are checked as they are read."""

    __slots__ = ("checksums", "offset")

    def __init__(self, plain: FileTensor, checksums: str) -> None:
        block = (_BLOCK_BYTES // plain.dtype.itemsize,)
        super().__init__(plain.key, plain.shape, plain.dtype, block, plain.source, plain.meter)
        self.offset = plain.offset
        self.checksums = checksums

    @property
    def byte_range(self) -> tuple[int, int]:
        return self.offset, self.offset + self.nbytes

    def read_chunks(self, box: Box, out: np.ndarray) -> None:
        raw = out.view(np.uint8)
        first = box.offsets[0] * self.dtype.itemsize
        self.source.read([(self.offset + first, raw)])
        for at in range(0, len(raw), _BLOCK_BYTES):
            number = (first + at) // _BLOCK_BYTES
            subject = f"{self.key} in {self.file}"
            checksums.check_chunk(raw[at : at + _BLOCK_BYTES], number, self.checksums, subject)


def write(path: PathLike, records: Iterable[Record]) -> None:
    """Writes one rank's records of one save as a safetensors file. It appears whole or not at all.

    Raises:
        RecordError: if the file would take its place in another save's set, which would then be neither old nor new.
    """
    write_rank(path, listed(records), {})


def write_rank(path: PathLike, records: Sequence[Record], scalars: Mapping[str, Scalar]) -> None:
    """Does what `write` does, and also stores the numbers and strings of a checkpoint that is being converted."""
    parent, name = posixpath.split(text_of(path))
    if not records:
        raise RecordError(f"There is no record to write to {path}.")
    folder = destination(parent)
    with failures_reported(text_of(path)):
        if folder.streams:  # an object appears whole
            _check_one_save(folder, name, records)
            write_file(folder, name, records, scalars)
            return
        assert isinstance(folder, LocalFolder)
        folder.root.mkdir(parents=True, exist_ok=True)
    with published(
        folder, replaced=lambda old: _check_one_save(old, name, records), entries=(name,)
    ) as draft:
        write_file(draft.folder, name, records, scalars)


def _check_one_save(folder: Folder, name: str, records: Sequence[Record]) -> tuple[()]:
    """Raises if the file of this `name`, or rank 0's beside it, is of another set. No other file is replaced."""
    new = records[0]
    names = [name]
    number = re.search(r"\d+(?=\D*$)", name)  # the last one in the name
    if number and int(number[0]) == new.rank:
        for zero in ("0", "0" * len(number[0])):
            names.append(name[: number.start()] + zero + name[number.end() :])
    for other in filter(folder.has, dict.fromkeys(names)):
        try:
            theirs = records_in(folder.file(other), folder.meter)
        except CheckpointError:  # it is no part of a whole set
            continue
        old = theirs[0]
        is_whole_set = old.world == new.world == 1
        if _set_of(theirs) != _set_of(records) and not is_whole_set:
            raise RecordError(
                f"{folder.name}/{other} is of the save {old.save_id!r} on {old.world} ranks. With a file of "
                f"{new.save_id!r} among them, neither set would be whole. Give each save a folder of its own, and "
                "delete the old one once all ranks have written."
            )
    return ()


def _set_of(records: Sequence[Record]) -> set[tuple[str, int, str, str]]:
    """Returns what the files of all ranks of one save have in common."""
    return {(record.save_id, record.world, record.path, record.dtype.name) for record in records}


def write_file(
    folder: WritableFolder, name: str, records: Sequence[Record], scalars: Mapping[str, Scalar]
) -> None:
    """Writes the file, a record at a time, and reads its header back."""
    shared = {field: getattr(records[0], field) for field in _SHARED_FIELDS}
    tensors: dict[str, Tensor] = {}
    for record in records:
        if error := disagreement(record, shared, "the file's first record"):
            raise error
        if record.path in tensors or record.path == "__metadata__":
            raise RecordError(f"A file holds one record under the key {record.path!r}, and it is taken.")
        tensors[record.path] = Tensor(record.path, record.values.shape, record.dtype)
    # The checksums are known only once the values have been read, so zeros keep their place in the header.
    sums = {}
    for path, tensor in tensors.items():
        blocks = -(-tensor.nbytes // _BLOCK_BYTES)
        sums[path] = "0" * (checksums.DIGITS * blocks)

    def header() -> tuple[bytes, dict[Tensor, int]]:
        described = {
            record.path: {field: getattr(record, field) for field in _OWN_FIELDS} for record in records
        }
        stored = {
            "version": FILE_VERSION,
            **shared,
            "records": described,
            "checksums": sums,
            "scalars": scalars,
        }
        stored["checksum"] = _checksum(stored, tensors)
        return make_header(list(tensors.values()), {RECORDS_KEY: json.dumps(stored)})

    def payload() -> Iterator[tuple[int, np.ndarray]]:
        for record in sorted(records, key=lambda record: offsets[tensors[record.path]]):
            raw = np.ascontiguousarray(record.to(None).values).view(np.uint8)
            starts = range(0, len(raw), _BLOCK_BYTES)
            sums[record.path] = "".join(
                checksums.of_values(raw[start : start + _BLOCK_BYTES]) for start in starts
            )
            yield offsets[tensors[record.path]], raw

    blank, offsets = header()
    sink = folder.sink(name, len(blank) + sum(tensor.nbytes for tensor in tensors.values()))
    try:
        if folder.streams:  # an upload starts with the header, so the checksums take a pass of their own
            collections.deque(payload(), maxlen=0)  # a loop variable would keep the last array alive
            sink.write(0, header()[0])
        for offset, raw in payload():
            sink.write(offset, raw)
        if not folder.streams:
            sink.write(0, header()[0])
        sink.close()
    finally:
        sink.abort()
    folder.refresh()
    read_header(folder.file(name), folder.meter)


def read(path: PathLike) -> list[Record]:
    """Returns the validated records of a file. Only its header is read: each record's values are a view."""
    folder, name = locate(path) or (None, None)
    if folder is None or name is None:
        raise CheckpointError(f"{text_of(path)} cannot be read: there is no such file.")
    return records_in(folder.file(name), folder.meter)


def records_in(file: File, meter: Meter) -> list[Record]:
    """Returns the records of a file, once its metadata has been checked."""
    views, metadata = read_header(file, meter)
    if RECORDS_KEY not in metadata:
        raise RecordError(
            f"{file.name} holds no rank records, or its mark of them is damaged. Move it away, or copy it again."
        )
    try:
        stored = parse_json(metadata[RECORDS_KEY].encode(), f"The metadata of {file.name}")
        check_version(stored["version"], FILE_VERSION, "The file")
        if not views or stored["records"].keys() != views.keys():
            raise RecordError(f"It describes {sorted(stored['records'])}, but holds {sorted(views)}.")
        if stored["version"] > 1 or "checksum" in stored:
            if stored.pop("checksum") != _checksum(stored, views):
                raise RecordError("Its metadata does not have the checksum that was saved. Copy it again.")
            views = {
                path: _CheckedValues(cast(FileTensor, view), stored["checksums"][path])
                for path, view in views.items()
            }
        shared = {name: stored[name] for name in _SHARED_FIELDS}
        return [
            Record(path=path, dtype=views[path].dtype, values=views[path], **shared, **described)
            for path, described in stored["records"].items()
        ]
    except ShardaxError as error:
        raise type(error)(f"{file.name}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise RecordError(f"{file.name} has damaged record metadata ({error!r}). Write it again.") from None


def scalars_in(file: File) -> dict[str, Scalar]:
    """Returns the numbers and strings in a file whose records have been validated."""
    _, metadata = read_header(file, Meter())
    text = metadata[RECORDS_KEY]
    return parse_json(text.encode(), f"The metadata of {file.name}").get("scalars", {})


def _checksum(stored: Mapping[str, object], tensors: Mapping[str, View]) -> str:
    return checksums.of_json([stored, {path: tensor.dtype.name for path, tensor in tensors.items()}])
