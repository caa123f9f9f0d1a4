"""A rank's records in one safetensors file."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from shardax.errors import CheckpointError, RecordError, ShardaxError
from shardax.io.files.file import File, LocalFile, Meter
from shardax.io.formats.records.record import VERSION, Record, check_version, disagreement, listed
from shardax.io.formats.safetensors.header import make_header, parse_json, read_header
from shardax.io.formats.safetensors.reader import RECORDS_KEY
from shardax.io.views.tensors import Tensor


def write(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Writes one rank's records of one save as a safetensors file. It appears whole or not at all."""
    records, path = listed(records), Path(path)
    if not records:
        raise RecordError(f"There is no record to write to {path}.")
    shared = {name: getattr(records[0], name) for name in ("save_id", "rank", "world")}
    tensors: dict[str, Tensor] = {}
    for record in records:
        if error := disagreement(record, shared, "the file's first record"):
            raise error
        if record.path in tensors or record.path == "__metadata__":
            raise RecordError(f"A file holds one record under the key {record.path!r}, and it is taken.")
        tensors[record.path] = Tensor(record.path, record.values.shape, record.dtype)
    described = {r.path: {"shape": r.shape, "aliases": r.aliases, "trainable": r.trainable} for r in records}
    metadata = json.dumps({"version": VERSION, **shared, "records": described})
    header, offsets = make_header(list(tensors.values()), {RECORDS_KEY: metadata})
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            file.write(header)
            for record in sorted(records, key=lambda record: offsets[tensors[record.path]]):
                file.write(np.ascontiguousarray(record.to(None).values).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise CheckpointError(
            f"{path} could not be written: {error.strerror}. What was there is unharmed."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read(path: str | os.PathLike[str]) -> list[Record]:
    """The validated records of a file. Only its header is read: each record's values are a view."""
    return records_in(LocalFile(path), Meter())


def records_in(file: File, meter: Meter) -> list[Record]:
    views, metadata = read_header(file, meter)
    if RECORDS_KEY not in metadata:
        raise RecordError(f"{file.name} holds no rank records. Move it away, or read it alone with sx.open.")
    try:
        stored = parse_json(metadata[RECORDS_KEY].encode(), f"The metadata of {file.name}")
        check_version(stored["version"], "The file")
        if not views or stored["records"].keys() != views.keys():
            raise RecordError(f"It describes {sorted(stored['records'])}, but holds {sorted(views)}.")
        shared = {name: stored[name] for name in ("save_id", "rank", "world")}
        return [
            Record(path=path, dtype=views[path].dtype, values=views[path], **shared, **described)
            for path, described in stored["records"].items()
        ]
    except ShardaxError as error:
        raise type(error)(f"{file.name}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise RecordError(f"{file.name} has damaged record metadata ({error!r}). Write it again.") from None
