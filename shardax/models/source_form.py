"""Writing a model back in the form that it came in."""

import copy
import dataclasses
import functools
import os
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from shardax import distributed
from shardax.dtypes import float_dtype
from shardax.errors import ExportError, ShardaxWarning
from shardax.io.transfer.progress import Progress
from shardax.layouts.flat_array import buffer_of
from shardax.layouts.globs import Globs
from shardax.layouts.targets import is_abstract
from shardax.layouts.trees import Leaf, flatten
from shardax.models.architecture import Architecture
from shardax.models.blank_headers import headers_of
from shardax.models.builders import abstract_decoder, plan_of
from shardax.models.decoder import Decoder
from shardax.models.families.form import NOT_WEIGHTS
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.origin import Origin
from shardax.planning.plans import Plan
from shardax.quant.formats import Format, Integer
from shardax.quant.packed import PackedArray

_DTYPE_NAMES = ("dtype", "torch_dtype")


def save(
    model: Decoder, folder: str | os.PathLike[str], dtype: Any, scheme: Any, progress: Progress
) -> tuple[str, ...]:
    """See `shardax.save_pretrained`."""
    if not isinstance(model, Decoder) or model.origin is None:
        raise ExportError(
            f"Only a model from sx.load_pretrained or sx.models.create has a form to be saved in, and this "
            f"{type(model).__name__} is neither. Use `plan.export` or sx.save."
        )
    leaves = flatten(model)[0]
    if any(is_abstract(leaf.value) for leaf in leaves):
        raise ExportError("Saving needs real weights, but this model has only shapes. Load them first.")
    if adapted := [leaf.path for leaf in leaves if "lora" in leaf.keys or "lora_base" in leaf.keys]:
        raise ExportError(
            f"The model has adapters, such as {adapted[0]}, which its checkpoint has no place for. "
            "Call sx.nn.merge_lora first, or save them with sx.models.save_adapter."
        )
    origin, like = model.origin, abstract_decoder(model.architecture, model.dtype)
    like.origin = origin
    checkpoint = headers_of(like) if origin.checkpoint is None else copy.copy(origin.checkpoint)
    plan = plan_of(like, checkpoint)
    left_out = plan.ignored
    if experts := _form_for_packed_experts(model.architecture, leaves, plan):
        stored, rebuild = flatten(plan.abstract())
        like = rebuild([jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in stored])
        like.origin = dataclasses.replace(origin, form=dataclasses.replace(origin.form, experts=experts))
        checkpoint = headers_of(like)
        plan = plan_of(like, checkpoint)
    distributed.barrier()  # comparing the values is a collective
    dtype = _unrounded_dtype(leaves, plan) if dtype is None else float_dtype(dtype)
    named = model.dtype if dtype is None and origin.checkpoint is None else dtype
    checkpoint.config = _config(origin, model.architecture.tied, named)
    checkpoint._carried = origin.files
    plan.export(model, folder, dtype=dtype, scheme=scheme, progress=progress)

    expected = Globs(
        dict.fromkeys((f"{origin.form.head}.weight", "*.inv_freq", *NOT_WEIGHTS, *origin.ignore), True)
    )
    if lost := [key for key in left_out if not expected.get((key,))]:
        warnings.warn(
            f"{len(lost)} tensors of the source, such as {lost[0]!r}, are no part of the text model and were "
            f"left out of {os.fspath(folder)}. The result of save_pretrained lists them.",
            ShardaxWarning,
            stacklevel=3,
        )
    return left_out


def _form_for_packed_experts(
    architecture: Architecture, leaves: list[Leaf], plan: Plan
) -> Literal["separate", "stacked"] | None:
    """How to store experts that were quantized here, if the readers of their scheme need another form."""
    packed = [leaf for leaf in leaves if ".experts." in leaf.path and isinstance(leaf.value, PackedArray)]
    if not packed or all(_format_of(leaf) == plan[leaf.path].format for leaf in leaves):
        return None
    is_bare = not plan[packed[0].path].keys[0].endswith(".weight")
    if not is_bare and any(entry.format for entry in plan.values()):
        return None
    if not isinstance(packed[0].value.format, Integer):
        # mlx-lm reads them stacked. Only a convolution then shows that the norms still lack their offset.
        mixers = (layer.mixer for layer in architecture.layers)
        shows = any(isinstance(mixer, DeltaNet) and mixer.conv_width > 1 for mixer in mixers)
        return "stacked" if shows or not architecture.norm_offset else "separate"
    # compressed-tensors can name only the weight of a module, which a bare fused tensor is not.
    return "separate" if is_bare else None


def _format_of(leaf: Leaf) -> Format | None:
    return leaf.value.format if isinstance(leaf.value, PackedArray) else None


def _unrounded_dtype(leaves: list[Leaf], plan: Plan) -> np.dtype | None:
    """None if the source's dtypes hold every dense value exactly, else one that does."""
    dense = [leaf for leaf in leaves if leaf.path in plan and not isinstance(leaf.value, PackedArray)]

    def survives(leaf: Leaf) -> bool:
        values, stored = buffer_of(leaf.value), plan[leaf.path].dtype
        # Not under jit, where XLA would drop the pair of casts.
        return stored == leaf.dtype or bool((values.astype(stored).astype(leaf.dtype) == values).all())

    if all(map(survives, dense)):
        return None
    return functools.reduce(jnp.promote_types, {leaf.dtype for leaf in dense})


def _config(origin: Origin, tied: bool, dtype: np.dtype | None) -> dict[str, Any]:
    """The source's config, mended where it no longer describes the weights."""
    config = copy.deepcopy(dict(origin.config))
    levels = [config, *([config["text_config"]] if config.get("text_config") else [])]
    was_untied = not tied and origin._configured().tied  # a family may tie where its config is silent
    for level in levels:
        if was_untied or (not tied and level.get("tie_word_embeddings")):
            level["tie_word_embeddings"] = False
        if dtype is not None:
            names = [name for name in _DTYPE_NAMES if name in level] or _DTYPE_NAMES[:1]
            level.update(dict.fromkeys(names, dtype.name))
    return config
