"""`load_pretrained` and `save_pretrained`."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence

from jax.sharding import Mesh
from jax.typing import DTypeLike

from shardax import distributed
from shardax.api import sources
from shardax.api.calibrated_trees import lazy_model_of, quantize_calibrated
from shardax.api.sources import Source
from shardax.calibration.rows import Rows
from shardax.errors import QuantizationError
from shardax.io.transfer.progress import Progress
from shardax.layouts.kinds import Layouts
from shardax.models import builders, source_form
from shardax.models.adapters.adapter_load import load_adapter
from shardax.models.adapters.trainer_states import base_and_adapter
from shardax.models.decoder import Decoder
from shardax.models.layers.cache import CacheConfig
from shardax.nn.selection import MixedFormats
from shardax.planning.export_schemes import SchemeName

logger = logging.getLogger("shardax")


def load_pretrained(
    source: Source,
    mesh: Mesh | None = None,
    layouts: Layouts | None = None,
    dtype: DTypeLike | None = None,
    quantize: MixedFormats | None = None,
    cache: CacheConfig | None = None,
    progress: Progress = None,
    *,
    revision: str | None = None,
    variant: str | None = None,
    ignore: str | Sequence[str] = (),
    calibration: Rows | None = None,
) -> Decoder:
    """Returns a published language model as an NNX module, read straight into its layouts.

        model = sx.load_pretrained("Qwen/Qwen3-0.6B", mesh=mesh, layouts=sx.Axes(heads="tp", mlp="tp"))

    Args:
        source: A folder, a GGUF file, a Hub name, or a checkpoint from `sx.open`. A trainer's checkpoint of a
            model with an adapter gives the model with that adapter.
        mesh: The mesh to load onto, with Auto or Explicit axes. Without one the model is on the default device.
        layouts: One layout, or `{glob: layout}`. The axes are `vocab`, `embed`, `heads`, `mlp`, `experts`.
        dtype: The dtype to cast to. None keeps what is stored. Packed weights stay packed and compute in it.
        quantize: A format, or `{glob: format}`, as for `sx.quantize`. The dense model is never held.
        cache: How `sx.generate` keeps keys and values.
        progress: True for a bar, or a function of `(bytes_done, message)`.
        revision: The branch, tag or commit of a Hub name.
        variant: Which of several sets of weights to take, such as "fp16" or "Q4_K_M".
        ignore: Globs of the stored keys that the model does without, such as a reward model's "score.*".
        calibration: As for `sx.quantize`: tokens, a text file or "self". One layer's dense weights are read at a time.

    Raises:
        ConfigError: If the family or one of its settings is not implemented.
        MismatchError: If a tensor is missing, left over or of the wrong shape. Nothing has been read.
    """
    if calibration is not None and quantize is None:
        raise QuantizationError(
            "`calibration` corrects the rounding to the formats in `quantize`, but there are none."
        )
    with distributed.before_load(mesh):
        checkpoint = sources.open(source, revision=revision, variant=variant)
        base, adapter = base_and_adapter(checkpoint, ignore)
        make_plan = functools.partial(
            builders.plan, base, mesh=mesh, layouts=layouts, dtype=dtype, cache=cache, ignore=ignore
        )
        plan = make_plan(quantize=quantize if calibration is None else None)  # type: ignore[arg-type]  # it refuses Mixed
    bytes_before = checkpoint.bytes_read
    if calibration is None or quantize is None:
        model = plan.load(progress)
    else:
        lazy_model = lazy_model_of(plan, make_plan)
        model = quantize_calibrated(plan.abstract(), quantize, calibration, None, progress, lazy_model)
    logger.debug(
        "loaded %s: %d layers, %d tensors, %d bytes",
        checkpoint.name,
        len(model.layers),
        len(plan.checkpoint) - len(plan.ignored),
        checkpoint.bytes_read - bytes_before,
    )
    return model if adapter is None else load_adapter(model, adapter)


def save_pretrained(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    scheme: SchemeName | None = None,
    ignore: str | Sequence[str] = (),
    files: Mapping[str, bytes | os.PathLike[str]] | None = None,
    progress: Progress = None,
) -> tuple[str, ...]:
    """Writes the config, tokenizer files and weights of `model`, from any layout, in its source's form.

    What the source holds beside the text model, such as a vision tower, is copied from its files. Weights that were
    quantized since are written as MLX or compressed-tensors. Every process must call it.

    Args:
        model: From `sx.load_pretrained` or `sx.models.create`, trained, resharded or quantized or not.
        folder: Local, or under s3:// or gs://. A model that it holds is replaced, and other files stay. A path
            that ends in ".gguf" is written as one file for llama.cpp, with the tokenizer in it.
        dtype: The dtype of the dense tensors. None never rounds: it takes the source's dtypes if they hold the
            model's values exactly, and the model's otherwise.
        scheme: How packed weights are stored, as for `sx.export`.
        ignore: Globs of the source's other tensors to leave out. Without its towers, a model is written as its
            text model.
        files: More files to publish with the weights, as `{name: bytes or path}`.
        progress: As for `load_pretrained`.

    Returns:
        The source's tensors that were left out: those to ignore, a trainer's state, and a tied head's copy.
    """
    with distributed.together():
        return source_form.save(model, folder, dtype, scheme, ignore, files, progress)
