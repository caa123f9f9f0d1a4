"""Writing one GGUF file. The gguf package makes its header, and each process writes the bytes that it holds."""

import os
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import jax
import numpy as np

from shardax import distributed
from shardax.errors import CheckpointError, ExportError
from shardax.io.files.file import checksum
from shardax.io.files.locations import PathLike, destination
from shardax.io.files.publisher import Draft, published
from shardax.io.formats.gguf.gguf_header import read_file
from shardax.io.transfer.copies import sharing_groups
from shardax.io.transfer.progress import Progress, reporter
from shardax.io.transfer.saver import Group, Outgoing, save
from shardax.io.views.view import Tensor


def write_file(
    path: PathLike,
    writer: gguf.GGUFWriter,
    types: Mapping[Tensor, int],
    outgoing: Sequence[Outgoing],
    constants: Mapping[Tensor, np.ndarray],
    progress: Progress,
) -> None:
    """Publishes the file, at once or not at all. Every process must call it.

    Args:
        path: Local, or under s3:// or gs://.
        writer: Holds the metadata.
        types: The tensors in order, with the number of each one's type. A quantized one is its bytes.
        outgoing: The arrays that fill them.
        constants: The values of the tensors that no array fills.
        progress: As for an export.
    """
    parent, name = posixpath.split(os.fspath(path))
    try:
        folder = destination(parent or ".")
    except CheckpointError as error:
        raise ExportError(str(error)) from error
    if os.path.isdir(path):
        raise ExportError(f"{os.fspath(path)} is a folder, but GGUF is one file. Choose another path.")
    header = _header(writer, types)
    if distributed.process_count() > 1:
        distributed.agree(checksum(header), "what they export")

    offsets = {}
    fixed_bytes = [(0, header)]  # all that no array fills, by offset
    size = len(header)
    for tensor in types:
        offsets[tensor] = size
        end = size + tensor.nbytes
        size = writer.ggml_pad(end, writer.data_alignment)
        fixed_bytes.append((end, bytes(size - end)))
    fixed_bytes += [(offsets[tensor], values.tobytes()) for tensor, values in constants.items()]
    is_leader = distributed.process_index() == 0
    together = sharing_groups(outgoing, lambda member: (member.path, *member.view.tensors))
    groups = [Group(members, overlaps=False, writer=0 if folder.streams else None) for members in together]

    def verify(draft: Draft) -> None:
        draft.folder.refresh()
        read_file(draft.folder.file(name), draft.folder.meter)

    with (
        jax.set_mesh(None),
        published(folder, replaced=lambda _: (), entries=(name,), verify=verify, error=ExportError) as draft,
    ):
        sink = draft.folder.sink(name, size) if is_leader or not folder.streams else None

        def write(tensor: Tensor, offset: int, data: np.ndarray) -> None:
            assert sink is not None
            sink.write(offsets[tensor] + offset, data)

        try:
            for offset, data in fixed_bytes:
                if data and is_leader and sink is not None:
                    sink.write(offset, data)
            with reporter(progress, sum(group.nbytes for group in groups), "Exporting") as report:
                save(groups, write, report)
            if sink is not None:
                sink.close()
        finally:
            if sink is not None:
                sink.abort()


def metadata_of(writer: gguf.GGUFWriter) -> dict[str, object]:
    """Returns the metadata as the reader would give it."""

    def as_read(value: object) -> object:
        is_numeric_list = isinstance(value, list) and not isinstance(value[0], str)
        return np.array(value) if is_numeric_list else value

    return {key: as_read(entry.value) for key, entry in writer.kv_data[0].items()}


def _header(writer: gguf.GGUFWriter, types: Mapping[Tensor, int]) -> bytes:
    """Returns all that comes before the first tensor's bytes."""
    for tensor, number in types.items():
        writer.add_tensor_info(
            tensor.key, tensor.shape, tensor.dtype, tensor.nbytes, gguf.GGMLQuantizationType(number)
        )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "header.gguf")
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = file.read_bytes()
    return header.ljust(writer.ggml_pad(len(header), writer.data_alignment), b"\0")
