"""Writing a checkpoint as another kind, for the command line."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from jax.typing import DTypeLike

from shardax.api import sources
from shardax.api.published_names import in_common_names
from shardax.errors import CheckpointError, ShardaxWarning
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.nn.selection import Formats
from shardax.planning.conversions import check_whole, converted, without
from shardax.planning.export_schemes import SchemeName
from shardax.planning.key_globs import matched_by


def convert(
    source: Checkpoint,
    folder: str,
    kind: str,
    *,
    dtype: DTypeLike | None,
    quantize: Formats | None,
    dequantize: bool,
    scheme: SchemeName | None,
    ignore: Sequence[str],
    only: Literal["model", "adapter"] | None,
    source_ranks: int | None,
    overwrite: bool,
    progress: Progress,
    world: int | None,
    rank: int | None,
    save_id: str | None,
) -> int:
    """Writes `source` as "safetensors", "orbax" or "records", and returns the number of entries.

    The arguments are the options of `shardax convert`. `world`, `rank` and `save_id` are for records.
    """
    source = without(in_common_names(source), ignore)
    if only == "model":
        source = _model_of(source)
    elif only == "adapter":
        source = _adapter_of(source)
    if quantize is not None and not isinstance(quantize, Mapping):
        _warn_of_dense_experts(source)
    if kind == "safetensors":
        sources.export(
            source,
            folder,
            dtype=dtype,
            quantize=quantize,
            dequantize=dequantize,
            scheme=scheme,
            ranks=source_ranks,
            progress=progress,
        )
        return len(source)
    from shardax.state.converters import to_orbax, to_records  # Orbax is slow to import

    check_whole(source, source_ranks)
    views = converted(source, dtype, quantize, dequantize)
    if kind == "orbax":
        to_orbax(source, views, folder, overwrite, progress)
    else:
        assert world is not None
        to_records(
            source,
            views,
            folder,
            world=world,
            rank=rank,
            save_id=save_id,
            overwrite=overwrite,
            progress=progress,
        )
    return len(source)


def _warn_of_dense_experts(source: Checkpoint) -> None:
    """Warns of stacked experts that stay dense, since only their family knows which axis holds their inputs."""
    stacks = [key for key, view in source.items() if view.ndim == 3 and view.format is None]
    left = [key for key in stacks if "experts" in key.split(".") and not key.endswith(".weight")]
    if left:
        warnings.warn(
            f"{len(left)} stack(s) of experts, such as {left[0]!r}, stay dense, as convert packs only "
            "`<module>.weight` matrices. To pack them, give sx.load_pretrained `quantize`, then sx.save_pretrained.",
            ShardaxWarning,
            stacklevel=3,
        )


def _model_of(source: Checkpoint) -> Checkpoint:
    """Returns a built-in family's tensors under the keys of transformers, without the rest of a training run."""
    from shardax.models.adapters.trainer_states import named_keys
    from shardax.models.description import describe_renamed
    from shardax.models.families.form import TRAINER_STATE
    from shardax.models.published_entries import under_usual_names

    if adapted := named_keys(source):
        raise CheckpointError(
            f"{source.name} holds an adapter, such as {adapted[0]!r}. Write that with --adapter-only, or the base "
            "without it with --ignore '*.lora_*'. To merge the two, use sx.load_pretrained and sx.nn.merge_lora."
        )
    renamed = under_usual_names(source)
    describe_renamed(renamed, ())  # which raises unless it is of a built-in family
    trainer_keys = set(matched_by([*renamed, *renamed.unread], TRAINER_STATE))
    model = renamed._with_views({key: view for key, view in renamed.items() if key not in trainer_keys})
    unread = {key: kind for key, kind in renamed.unread.items() if key not in trainer_keys}
    model._extras = dataclasses.replace(renamed._extras, unread=unread, read_scalars=dict)
    return model


def _adapter_of(source: Checkpoint) -> Checkpoint:
    """Returns the adapter of a training run, as PEFT saves it."""
    from shardax.models.adapters.trainer_states import as_adapter

    if not any(".lora_" in key for key in source):
        raise CheckpointError(f"{source.name} holds no adapter. For its model, pass --model-only.")
    adapter = as_adapter(source)
    adapter._extras = dataclasses.replace(adapter._extras, read_scalars=dict)
    return adapter
