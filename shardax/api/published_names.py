"""Giving a checkpoint the keys under which Hugging Face publishes its model."""

from collections.abc import Sequence

from shardax.errors import ShardaxError
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.views.checkpoint import Checkpoint
from shardax.planning.conversions import without


def in_common_names(source: Checkpoint) -> Checkpoint:
    """Returns a GGUF model under Hugging Face's names, since nothing reads llama.cpp's from another kind of file."""
    if not isinstance(source, GgufCheckpoint):
        return source
    # The models are slow to import.
    from shardax.models.families.gguf_models import as_transformers, is_gguf_model

    return as_transformers(source) if is_gguf_model(source) else source


def for_transformers(source: Checkpoint, ignore: str | Sequence[str]) -> Checkpoint:
    """Returns `source` without the ignored keys. A built-in family's model gets the keys that transformers finds."""
    source = without(in_common_names(source), ignore)
    if "model_type" not in (source.config or {}) and source.side_file("params.json") is None:
        return source
    from shardax.models.adapters.trainer_states import named_keys
    from shardax.models.description import describe_renamed
    from shardax.models.published_entries import under_usual_names

    if named_keys(source):  # transformers would take it for the base, and drop the adapter
        return source
    try:
        renamed = under_usual_names(source)
        if renamed is not source:
            describe_renamed(renamed, ())
    except ShardaxError:  # only the keys of built-in families are known
        return source
    return renamed
