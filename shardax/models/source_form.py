"""Writing a model back in the form that it came in."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from typing import Literal

import jax
from jax.typing import DTypeLike

from shardax.errors import ExportError
from shardax.io.files.locations import PathLike
from shardax.io.schemes import compressed_tensors, mlx
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.targets import is_abstract
from shardax.layouts.trees import Leaf, flatten
from shardax.models.architecture import Architecture
from shardax.models.blank_headers import headers_of
from shardax.models.builders import abstract_decoder, plan_of
from shardax.models.decoder import Decoder
from shardax.models.exported_config import exported_config, text_model_config
from shardax.models.families.form import TOWERS, Form
from shardax.models.gguf_export import is_gguf_path, outline_of, save_gguf, tensor_types
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.origin import Origin
from shardax.nn.adapter import MERGED_EXTRAS
from shardax.planning import exporter
from shardax.planning.carried import follow_export, readable_views
from shardax.planning.export_folders import Files
from shardax.planning.export_schemes import joined_by_vllm, needs_dense_error
from shardax.planning.inverse import Inverse
from shardax.planning.key_globs import globs_of, matched_by, matching_keys
from shardax.planning.plans import Plan
from shardax.planning.stored_forms import choose_packing
from shardax.quant.formats import Format
from shardax.quant.packed import PackedArray

# transformers does not join these models' experts as it loads them, and would give separate ones random weights.
_EXPERTS_ONLY_FUSED = ("gpt_oss", "gemma4", "gemma4_text")


def save(
    model: Decoder,
    folder: PathLike,
    dtype: DTypeLike | None,
    scheme: str | None,
    ignore: str | Sequence[str],
    files: Files | None,
    progress: Progress,
) -> tuple[str, ...]:
    """Does the work of `sx.save_pretrained`. Returns the keys of the source that were left out."""
    leaves = _checked_leaves(model)
    origin = model.origin
    like = abstract_decoder(model.architecture, model.dtype)
    like.origin = dataclasses.replace(origin, ignore=(*origin.ignore, *globs_of(ignore)))
    source = _source_headers(model, like)
    plan = plan_of(like, source)
    others = [*plan.ignored, *source.unread]
    for extras in getattr(model, MERGED_EXTRAS, ()):
        others += extras.tensors
    matching_keys(others, ignore, "ignore", "the source beside its text model")
    left_out = tuple(key for key in plan.ignored if key not in plan.carried)
    if is_gguf_path(folder):
        _check_for_gguf(plan, scheme, files)
        save_gguf(model, folder, dtype, progress)
        return plan.ignored

    form = _form_for_readers(origin, plan)
    if form != origin.form:
        like.origin = dataclasses.replace(like.origin, form=form)
        plan = plan_of(like, _renamed(source, origin.form, form, left_out))
    if _loses_towers(origin, plan):
        plan.checkpoint.config = text_model_config(source.config or {})
    if experts := _form_for_packed_experts(model.architecture, leaves, plan, scheme):
        plan = _with_experts(plan, like.origin, experts)
    elif form.inputs_first and _loses_towers(origin, plan):  # the text model's class would not transpose them
        plan = _with_experts(plan, like.origin, "separate")

    def inverted() -> Inverse:
        copied = readable_views(plan.checkpoint, plan.carried, "globs of them in `ignore`")
        inverse = plan._inverse(model, copied, dtype, None, scheme)
        # A tied head that the source stores too is the embedding, and so no loss.
        omitted = [key for key in inverse.omitted if key != f"{origin.form.head}.weight"]
        return dataclasses.replace(inverse, omitted=omitted)

    exporter.write(inverted, folder, files, progress=progress)
    follow_export(source, [key for key in plan.carried if key in source], folder)
    return left_out


def _source_headers(model: Decoder, like: Decoder) -> Checkpoint:
    """Returns the checkpoint that an export imitates, with the model's config and what merged adapters added."""
    origin = model.origin
    source = headers_of(like) if origin.checkpoint is None else copy.copy(origin.checkpoint)
    source._side_files = origin.files
    source.config = exported_config(origin, model.architecture, model.dtype)
    for extras in getattr(model, MERGED_EXTRAS, ()):
        added = extras.merged_into(source, origin.config, like.origin.ignore)
        source = source._with_views({**source, **added})
        source._side_files = extras.files_over(source._side_files or {})
    return source


def check_saveable(like: Decoder, folder: PathLike, scheme: str | None) -> None:
    """Raises if a model of these shapes and formats could not be saved, before minutes go into making it."""
    leaves = flatten(like)[0]
    dense = abstract_decoder(like.architecture, like.dtype)
    dense.origin = like.origin
    plan = plan_of(dense, like.origin.checkpoint)
    if is_gguf_path(folder):
        _check_for_gguf(plan, scheme, None)
        tensor_types(outline_of(like), leaves, None)
        return
    if experts := _form_for_packed_experts(like.architecture, leaves, plan, scheme):
        plan = _with_experts(plan, dense.origin, experts)
    stored = {key: leaf for leaf in leaves for key in plan[leaf.path].keys}
    config = exported_config(like.origin, like.architecture, like.dtype)
    packing = choose_packing(stored, plan.checkpoint, config, scheme)
    if packing.never_packed:
        raise needs_dense_error(sorted({stored[key].path for key in packing.never_packed}))


def needing_one_format(model: Decoder, formats: Collection[Format]) -> dict[str, str]:
    """Returns a group name for each weight's path. A group is stored or loaded as one tensor, in any of `formats`."""
    if model.origin is None:
        return {}
    like = abstract_decoder(model.architecture, model.dtype)
    like.origin = model.origin
    plan = plan_of(like, headers_of(like))
    keys = {path: entry.keys[0] for path, entry in plan.items()}
    if not all(compressed_tensors.can_store(format, ()) for format in formats):
        return keys
    first_of = {key: joined[0] for joined in joined_by_vllm(keys.values()) for key in joined}
    return {path: first_of.get(key, key) for path, key in keys.items()}


def _checked_leaves(model: Decoder) -> list[Leaf]:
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
    return leaves


def _check_for_gguf(plan: Plan, scheme: str | None, files: Files | None) -> None:
    if scheme is not None or files:
        raise ExportError(
            "A GGUF file has types of its own and no files beside it. Leave out `scheme` and `files`."
        )
    if lost := list(matched_by(plan.carried, (*TOWERS, "mtp.*", "*.mtp.*"))):
        raise ExportError(
            f"GGUF holds the text model alone, so {len(lost)} tensors such as {lost[0]!r} would be lost. To write it "
            "without them, list globs of them in `ignore`."
        )


def _loses_towers(origin: Origin, plan: Plan) -> bool:
    """Tells whether the config is of a model with a vision or audio tower, and only its text model is written."""
    had_towers = origin.checkpoint is None or bool(matched_by(plan.ignored, TOWERS))
    return bool(origin.config.get("text_config")) and had_towers and not matched_by(plan.carried, TOWERS)


def _form_for_readers(origin: Origin, plan: Plan) -> Form:
    """Returns the source's form, changed where transformers or vLLM would not find the weights in it."""
    form = origin.form
    if _loses_towers(origin, plan):
        form = dataclasses.replace(form, prefix="model.", head="lm_head")
    return dataclasses.replace(form, embedding=f"{form.prefix}embed_tokens")  # even if it is the head too


def _renamed(source: Checkpoint, old: Form, new: Form, left_out: Collection[str]) -> Checkpoint:
    """Returns `source` with the model's keys as the `new` form has them."""
    ends = {f"{old.head}.weight": f"{new.head}.weight", f"{old.embedding}.weight": f"{new.embedding}.weight"}
    left_out = set(left_out)
    views = {}
    for key, view in source.items():
        if key in ends:
            views[ends[key]] = view
        elif key.startswith(old.prefix) and key not in left_out:
            views[new.prefix + key.removeprefix(old.prefix)] = view
        else:
            views[key] = view
    return source._with_views(views)


def _form_for_packed_experts(
    architecture: Architecture, leaves: list[Leaf], plan: Plan, scheme: str | None
) -> Literal["separate", "stacked"] | None:
    """Returns how to store packed experts, if the readers of their scheme need another form than the source's."""
    packed = [leaf for leaf in leaves if isinstance(leaf.value, PackedArray)]
    experts = [leaf for leaf in packed if ".experts." in leaf.path]
    if not experts:
        return None
    if scheme is None and all(leaf.value.format == plan[leaf.path].format for leaf in packed):
        return None  # they were loaded like this
    first = experts[0]
    is_bare = not plan[first.path].keys[0].endswith(".weight")
    if not is_bare and any(entry.format for entry in plan.values()):
        return None
    if scheme == "mlx" or (scheme is None and mlx.can_store(first.value.format, first.value.parts())):
        # mlx-lm reads them stacked. Only a convolution then shows that the norms still lack their offset.
        mixers = (layer.mixer for layer in architecture.layers)
        has_convolution = any(isinstance(mixer, DeltaNet) and mixer.conv_width > 1 for mixer in mixers)
        return "stacked" if has_convolution or not architecture.norm_offset else "separate"
    # compressed-tensors can name only the weight of a module, which a bare fused tensor is not.
    model_type = (plan.checkpoint.config or {}).get("model_type")
    return "separate" if is_bare and model_type not in _EXPERTS_ONLY_FUSED else None


def _with_experts(plan: Plan, origin: Origin, experts: Literal["separate", "stacked"]) -> Plan:
    """Returns the plan of a source that is like this plan's, but stores its experts in another form."""
    stored, rebuild = flatten(plan.abstract())
    like = rebuild([jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in stored])
    like.origin = dataclasses.replace(origin, form=dataclasses.replace(origin.form, experts=experts))
    others = {key: plan.checkpoint[key] for key in plan.ignored}
    checkpoint = plan.checkpoint._with_views({**headers_of(like), **others})
    return plan_of(like, checkpoint)
