"""Writing a checkpoint as another kind, for the command line."""

from collections.abc import Sequence
from typing import Any

from shardax.api import sources
from shardax.errors import CheckpointError
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.globs import Globs
from shardax.planning.conversions import converted
from shardax.quant.formats import Format
from shardax.text import suggestion


def convert(
    source: Checkpoint,
    folder: str,
    kind: str,
    *,
    dtype: Any,
    quantize: Format | None,
    ignore: Sequence[str],
    overwrite: bool,
    progress: Progress,
    **ranks: Any,
) -> int:
    """Writes `source` as "safetensors", "orbax" or "records", and gives the number of entries."""
    kept = _without(source, ignore)
    if kind == "safetensors":
        sources.export(kept, folder, dtype=dtype, quantize=quantize, progress=progress)
        return len(kept)
    from shardax.state.converters import to_orbax, to_records  # Orbax is slow to import

    views = converted(kept, dtype, quantize)
    if kind == "orbax":
        to_orbax(source, views, folder, overwrite, progress)
    else:
        to_records(source, views, folder, **ranks, overwrite=overwrite, progress=progress)
    return len(kept)


def _without(source: Checkpoint, globs: Sequence[str]) -> Checkpoint:
    views = dict(source)
    for glob in globs:
        matches = Globs({glob: True})
        if not (ignored := {key for key in source if matches.get((key,))}):
            raise CheckpointError(f"{glob!r} matches no key of {source.name}.{suggestion(glob, source)}")
        views = {key: view for key, view in views.items() if key not in ignored}
    if not views:
        raise CheckpointError(f"Nothing of {source.name} is left to write.")
    return source._with_views(views)
