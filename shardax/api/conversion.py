"""Writing a checkpoint as another kind, for the command line."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from shardax.api import sources
from shardax.errors import CheckpointError, ShardaxError, ShardaxWarning
from shardax.io.files.locations import destination
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.globs import Globs
from shardax.nn.selection import Formats
from shardax.planning.conversions import converted
from shardax.text import suggestion


def convert(
    source: Checkpoint,
    folder: str,
    kind: str,
    *,
    dtype: Any,
    quantize: Formats | None,
    dequantize: bool,
    scheme: Any,
    ignore: Sequence[str],
    model_only: bool,
    overwrite: bool,
    progress: Progress,
    **ranks: Any,
) -> int:
    """Writes `source` as "safetensors", "orbax" or "records", and gives the number of entries."""
    if ranks.get("rank") is not None and ranks["world"] > 1:
        _check_apart(source, folder)
    source = in_common_names(source)
    kept = without(source, ignore)
    if model_only:
        source = kept = _model_of(kept)
    if quantize is not None and not isinstance(quantize, Mapping):
        _warn_of_dense_experts(kept)
    if kind == "safetensors":
        sources.export(
            kept,
            folder,
            dtype=dtype,
            quantize=quantize,
            dequantize=dequantize,
            scheme=scheme,
            progress=progress,
        )
        return len(kept)
    from shardax.state.converters import to_orbax, to_records  # Orbax is slow to import

    views = converted(kept, dtype, quantize, dequantize)
    if kind == "orbax":
        to_orbax(source, views, folder, overwrite, progress)
    else:
        to_records(source, views, folder, **ranks, overwrite=overwrite, progress=progress)
    return len(kept)


def _check_apart(source: Checkpoint, folder: str) -> None:
    """A single new file in a set of records leaves neither the old set nor the new one whole."""
    if getattr(source, "save_id", None) is None:
        return
    files = {tensor.file for view in source.values() for tensor in view.tensors}
    homes = {os.path.dirname(file) for file in files if file is not None}
    target = destination(folder).name
    if any(target == (home if "://" in home else os.path.realpath(home)) for home in homes):
        raise CheckpointError(
            f"{folder} holds the records that are read, and the other ranks need them all. "
            "Write to another folder, or leave out --rank to replace the whole set."
        )


def _warn_of_dense_experts(source: Checkpoint) -> None:
    """They are most of a model, and only its family knows which of their axes holds the inputs."""
    stacks = (key for key, view in source.items() if view.ndim == 3 and view.format is None)
    if left := [key for key in stacks if "experts" in key.split(".") and not key.endswith(".weight")]:
        warnings.warn(
            f"{len(left)} stack(s) of experts, such as {left[0]!r}, stay dense, as convert packs only "
            "`<module>.weight` matrices. To pack them, give sx.load_pretrained `quantize`, then sx.save_pretrained.",
            ShardaxWarning,
            stacklevel=3,
        )


def in_common_names(source: Checkpoint) -> Checkpoint:
    """A GGUF model as Hugging Face names it, since nothing reads llama.cpp's names from another kind of file."""
    if not isinstance(source, GgufCheckpoint):
        return source
    # The models are slow to import.
    from shardax.models.families.gguf_models import as_transformers, is_gguf_model

    return as_transformers(source) if is_gguf_model(source) else source


def _model_of(source: Checkpoint) -> Checkpoint:
    """A built-in family's tensors under the keys of transformers, without the rest of a training run."""
    from shardax.models.description import described
    from shardax.models.families.form import TRAINER_STATE
    from shardax.models.published_entries import under_usual_names

    renamed, of_trainer = under_usual_names(source), Globs(dict.fromkeys(TRAINER_STATE, True))
    described(renamed, ())
    return renamed._with_views({key: view for key, view in renamed.items() if not of_trainer.get((key,))})


def warn_of_wrapped_keys(source: Checkpoint) -> None:
    """transformers would take the folder, find none of its weights and start from random ones."""
    if "model_type" not in (source.config or {}):
        return
    from shardax.models.description import described
    from shardax.models.published_entries import under_usual_names

    try:
        renamed = under_usual_names(source)
        if renamed is source:
            return
        described(renamed, ())
    except ShardaxError:  # it is no built-in family, whose keys are known
        return
    warnings.warn(
        f"Keys of {source.name} such as {next(key for key in source if key not in renamed)!r} carry a trainer's "
        "prefix, under which transformers does not find them. `shardax convert --model-only` writes them without it, "
        "and so does sx.save_pretrained after sx.load_pretrained.",
        ShardaxWarning,
        stacklevel=2,
    )


def without(source: Checkpoint, globs: Sequence[str]) -> Checkpoint:
    """`source` without the keys that the globs match."""
    views = dict(source)
    for glob in globs:
        matches = Globs({glob: True})
        if not (ignored := {key for key in source if matches.get((key,))}):
            raise CheckpointError(f"{glob!r} matches no key of {source.name}.{suggestion(glob, source)}")
        views = {key: view for key, view in views.items() if key not in ignored}
    if not views:
        raise CheckpointError(f"Nothing of {source.name} is left.")
    return source._with_views(views)
