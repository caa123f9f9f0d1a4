"""Writing a checkpoint as another kind, for the command line."""

from pathlib import Path
from typing import Any

from shardax.api import checkpoints
from shardax.quant.formats import Format
from shardax.storage.checkpoint import Checkpoint
from shardax.storage.folders import SIDE_FILES
from shardax.storage.progress import Progress


def convert(
    source: Checkpoint,
    folder: Path,
    kind: str,
    dtype: Any,
    format: Format | None,
    world: int | None,
    rank: int | None,
    overwrite: bool,
    progress: Progress,
) -> None:
    """Writes `source` as "safetensors", "orbax" or "records"."""
    if kind == "safetensors":
        files = {name: path.read_bytes() for name in SIDE_FILES if (path := source.side_file(name))}
        checkpoints.export(source, folder, dtype=dtype, quantize=format, files=files, progress=progress)
        return
    from shardax.checkpointing import converting
    from shardax.planning.converting import converted

    if dtype is not None or format is not None:
        source = Checkpoint(converted(source, dtype, format), name=source.name, meters=())
    if kind == "orbax":
        converting.to_orbax(source, folder, overwrite=overwrite)
    else:
        assert world is not None
        converting.to_records(source, folder, world=world, rank=rank, overwrite=overwrite)
