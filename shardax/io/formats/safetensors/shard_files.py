"""The safetensors files of one export: which tensor lies where, and the bytes on their way there."""

import contextlib
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from shardax import distributed
from shardax.errors import CheckpointError, ExportError
from shardax.io.files.file import Bytes
from shardax.io.files.folder import Folder, Sink, WritableFolder
from shardax.io.files.publisher import Draft
from shardax.io.formats.indexes import weight_map_of
from shardax.io.formats.safetensors.header import SCALARS_KEY, make_header, read_header
from shardax.io.formats.weight_names import ADAPTER, WeightNames
from shardax.io.views.checkpoint import Scalar
from shardax.io.views.view import Tensor

_METADATA = {"format": "pt", "shardax.export": "1"}  # transformers expects the first


class _ShardFile:
    """One file, which its first write opens. The process `writer` adds the `fixed_bytes`: the header and constants."""

    def __init__(
        self,
        folder: WritableFolder,
        name: str,
        tensors: Sequence[Tensor],
        metadata: Mapping[str, str],
        writer: int,
    ) -> None:
        self.folder = folder
        self.name = name
        self.writer = writer
        header, self.offsets = make_header(tensors, metadata)
        self.size = len(header) + sum(tensor.nbytes for tensor in tensors)
        self.fixed_bytes: list[tuple[int, Bytes]] = [(0, header)]
        self.written = 0
        self.sink: Sink | None = None
        self._lock = threading.Lock()

    def write(self, parts: Sequence[tuple[int, Bytes]]) -> None:
        with self._lock:
            if self.sink is None:
                self.sink = self.folder.sink(self.name, self.size)
                parts = [*self.fixed_bytes, *parts]
            self.written += sum(len(data) for _, data in parts)
            sink = self.sink
        for offset, data in parts:
            if len(data):
                sink.write(offset, data)


class ShardFiles:
    """The files of one export, the same in every process. On a disk all write into each; an upload has one writer.

    Args:
        bundles: The tensors in order. Those of one bundle share a file.
        constants: The values of the tensors that no array fills.
        scalars: Numbers and strings, which go into the first file's metadata.
    """

    def __init__(
        self,
        destination: WritableFolder,
        draft: Draft,
        bundles: Sequence[Sequence[Tensor]],
        constants: Mapping[Tensor, np.ndarray],
        scalars: Mapping[str, Scalar],
        shard_bytes: int,
        names: WeightNames,
    ) -> None:
        count = distributed.process_count()
        self._streams = destination.streams
        self._total = sum(tensor.nbytes for bundle in bundles for tensor in bundle)
        if names.stem == ADAPTER:  # PEFT reads one file, and no index
            shard_bytes = self._total
        elif self._streams:
            shard_bytes = min(shard_bytes, -(-self._total // count))
        shards = _cut(bundles, shard_bytes)
        self._files: list[_ShardFile] = []
        for number, tensors in enumerate(shards, 1):
            metadata = dict(_METADATA)
            if scalars and number == 1:
                metadata[SCALARS_KEY] = json.dumps(scalars)
            # An object cannot be renamed, so it goes to its place under a name of its own.
            if self._streams and names.stem != ADAPTER:
                name = names.shard(number, len(shards), draft.token)
                file = _ShardFile(destination, name, tensors, metadata, (number - 1) % count)
                draft.placed.append(file.name)
            else:
                name = names.single if len(shards) == 1 else names.shard(number, len(shards))
                file = _ShardFile(draft.folder, name, tensors, metadata, 0)
            self._files.append(file)
        self._file_of = {tensor: file for file in self._files for tensor in file.offsets}
        for tensor, values in constants.items():
            file = self._file_of[tensor]
            file.fixed_bytes.append((file.offsets[tensor], np.asarray(values, tensor.dtype).tobytes()))
        for file in self._files:
            if file.writer != distributed.process_index():
                file.fixed_bytes.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._close()
        finally:
            for file in self._files:
                if file.sink is not None:
                    file.sink.abort()
        if failure is None:
            self._check_filled()

    def _close(self) -> None:
        for file in self._files:
            if file.fixed_bytes:
                file.write(())  # opens a file to which this process has written no tensor
            if file.sink is not None:
                file.sink.close()

    def _check_filled(self) -> None:
        """Raises unless the processes together have written every byte."""
        written_here = sum(file.written for file in self._files)
        written = sum(map(int, distributed.share(str(written_here))))
        size = sum(file.size for file in self._files)
        if written < size:
            raise ExportError(
                f"The processes together hold only {written:,} of the export's {size:,} bytes. Give them "
                "all the same tree, on a mesh that they share."
            )

    def writer_of(self, tensor: Tensor) -> int | None:
        """Returns the process that must write a tensor, if one must."""
        return self._file_of[tensor].writer if self._streams else None

    def write(self, tensor: Tensor, offset: int, data: np.ndarray) -> None:
        """Writes some of a tensor's bytes."""
        file = self._file_of[tensor]
        file.write([(file.offsets[tensor] + offset, data)])

    def index(self, metadata: Mapping[str, object]) -> bytes:
        """Returns the content of the index."""
        weight_map = {tensor.key: file.name for tensor, file in self._file_of.items()}
        index = {"metadata": {"total_size": self._total, **metadata}, "weight_map": weight_map}
        return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()

    def verify(self) -> None:
        """Raises unless each file is there, with the size that its header gives."""
        self._files[0].folder.refresh()
        for file in self._files:
            read_header(file.folder.file(file.name), file.folder.meter)


def weights_in(folder: Folder, names: WeightNames) -> set[str]:
    """Returns the files that an export into `folder` under these names replaces."""
    found = set(filter(names.covers, folder.names()))
    if names.index in found:
        with contextlib.suppress(CheckpointError):  # a damaged index names nothing
            listed = weight_map_of(folder, names.index).values()
            found |= {name for name in listed if name.endswith(".safetensors") and "/" not in name}
    return found


def _cut(bundles: Sequence[Sequence[Tensor]], shard_bytes: int) -> list[list[Tensor]]:
    """Shares the bundles out among files of at most `shard_bytes`, unless one bundle alone is larger."""
    shards: list[list[Tensor]] = [[]]
    filled = 0
    for bundle in bundles:
        nbytes = sum(tensor.nbytes for tensor in bundle)
        if shards[-1] and filled + nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1] += bundle
        filled += nbytes
    return shards
