"""Conversions that go through a built-in model, for the command line: calibrating, and writing GGUF."""

from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from shardax.api import quantizing
from shardax.api.pretrained import load_pretrained, save_pretrained
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.models import builders
from shardax.models.adapters.trainer_states import base_and_adapter
from shardax.models.gguf_export import is_gguf_path
from shardax.models.source_form import check_saveable
from shardax.nn.lora import merge_lora
from shardax.nn.selection import MixedFormats
from shardax.planning.export_schemes import SchemeName
from shardax.quant.formats import Format, Int4, Int8, Integer
from shardax.quant.gguf_formats import IQ4
from shardax.quant.mixed import Mixed


def mixed_for(bits: float, destination: str, scheme: str | None) -> Mixed:
    """Returns a choice among the formats that the destination holds."""
    if is_gguf_path(destination):
        return Mixed(bits, (IQ4(), Integer(5, 32), Integer(8, 32)))
    if scheme == "compressed-tensors":
        return Mixed(bits, (Int4(128), Int4(64), Int4(32), Int8()))
    return Mixed(bits)


def convert_model(
    source: Checkpoint,
    destination: str,
    *,
    dtype: DTypeLike | None,
    quantize: MixedFormats | None,
    calibration: str | None,
    scheme: SchemeName | None,
    ignore: Sequence[str],
    progress: Progress,
) -> None:
    """Loads `source` in its formats and saves it. What could not be saved is refused before any weight is read.

    The adapter of a trainer's checkpoint is merged into the weights before they are packed.
    """
    if is_gguf_path(destination) and isinstance(quantize, Format | Mixed):
        quantize = {"*": quantize}  # llama.cpp takes the embedding packed in any format
    base, adapter = base_and_adapter(source, ignore)
    plan = builders.plan(base, dtype=dtype, quantize=_without_choices(quantize), ignore=ignore)
    like = plan.abstract()
    check_saveable(like, destination, scheme)
    if adapter is None:
        model = load_pretrained(
            source, dtype=dtype, quantize=quantize, calibration=calibration, ignore=ignore, progress=progress
        )
    else:
        model = merge_lora(load_pretrained(source, dtype=dtype, ignore=ignore, progress=progress))
        if quantize is not None:
            model = quantizing.quantize(model, quantize, calibration=calibration, progress=progress)
    save_pretrained(model, destination, dtype=dtype, scheme=scheme, progress=progress)


def _without_choices(formats: MixedFormats | None) -> Any:
    """Returns `formats` with the last format of each `Mixed` in its place."""
    if isinstance(formats, dict):
        return {glob: _without_choices(format) for glob, format in formats.items()}
    return formats.formats[-1] if isinstance(formats, Mixed) else formats
