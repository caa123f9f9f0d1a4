"""How a checkpoint names and arranges a decoder's tensors, as its headers show."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from shardax.errors import CheckpointError

# The prefix of the decoder's tensors, and the name of the head that goes with it.
_HEADS = {
    "model.": "lm_head",
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "language_model.": "lm_head",
    "": "lm_head",
}
PREFIXES = tuple(_HEADS)
BESIDE_A_VISION_TOWER = "model.language_model."
_STACKED_EXPERTS = (".switch_mlp.", ".switch_glu.", ".experts.gate_proj.")
_FUSED_EXPERTS = (".experts.gate_up_proj", ".input_linear.")

# What published checkpoints hold beside the text model: other towers, draft layers, and stored constants.
TOWERS = tuple(
    f"{lead}{part}.*"
    for part in (
        *("visual", "vision_tower", "vision_model", "multi_modal_projector", "mm_projector", "embed_vision"),
        *("audio_tower", "embed_audio"),
    )
    for lead in ("", "*.")
)
NOT_TEXT_WEIGHTS = (*TOWERS, "mtp.*", "*.mtp.*", "*.rotary_emb.inv_freq", "*.rotary_emb.original_inv_freq")
# What a training run keeps beside its model, under the names of PyTorch's tutorials, Lightning and torchtitan.
TRAINER_STATE = (
    *(
        f"{lead}{part}.*"
        for part in ("optim", "optimizer", "optimizers", "optimizer_states", "optimizer_state_dict")
        for lead in ("", "*.")
    ),
    *("callbacks.*", "loops.*", "train_state.*", "dataloader.*", "scaler.*", "scheduler.*", "lr_scheduler*"),
    *("rng", "rng.*", "rng_state*", "loss", "step", "global_step", "epoch"),
)
# The scales of a quantized cache, beside dense weights.
CACHE_SCALES = tuple(f"*.self_attn.*{name}_scale" for name in ("q", "k", "v", "prob"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """One of the ways in which the same model is stored.

    Attributes:
        prefix: What comes before `layers.0.`, `norm.weight` and `embed_tokens.weight`.
        embedding: The module that holds the embedding. In a tied model it may be the head.
        head: The module that holds the head.
        experts: `"separate"`, a tensor for each expert and projection; `"stacked"`, one for each
            projection; or `"fused"`, stacked with the gate's rows above those of the up projection.
        inputs_first: Whether fused experts are `[experts, in, out]`, as Qwen3-VL's were published.
        mlx: Whether mlx-lm converted it, which turns convolutions and adds a norm's offset to its weight.
    """

    prefix: str = "model."
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    experts: Literal["separate", "stacked", "fused"] = "separate"
    inputs_first: bool = False
    mlx: bool = False


LIKE_LLAVA = Form(
    prefix="language_model.model.",
    embedding="language_model.model.embed_tokens",
    head="language_model.lm_head",
)


def carried_globs(prefix: str, unused: Iterable[str]) -> tuple[str, ...]:
    """Returns the globs of the keys that the decoder does without and an export copies. `unused` follow `prefix`."""
    return (*NOT_TEXT_WEIGHTS, *CACHE_SCALES, *(prefix + glob for glob in unused))


def discover_form(tensors: Mapping[str, Any], tied: bool, hidden: int) -> Form:
    """Returns the form of `tensors`, from their names and shapes. `hidden` is the model's width."""
    names = list(tensors)
    prefixes = [prefix for prefix in _HEADS if any(name.startswith(f"{prefix}layers.") for name in names)]
    if len(prefixes) > 1:
        raise CheckpointError(
            f"The checkpoint holds decoder layers under both {prefixes[0]!r} and {prefixes[1]!r}. "
            "List the keys of one in `ignore`."
        )
    prefix = prefixes[0] if prefixes else "model."
    heads = (_HEADS[prefix], "lm_head", "language_model.lm_head", f"{prefix}lm_head")
    head = next((head for head in heads if f"{head}.weight" in tensors), heads[0])
    embedding = f"{prefix}embed_tokens"
    if tied and f"{embedding}.weight" not in tensors and f"{head}.weight" in tensors:
        embedding = head

    layers = [name for name in names if name.startswith(f"{prefix}layers.")]
    experts: Literal["separate", "stacked", "fused"] = "separate"
    if any(mark in name for mark in _STACKED_EXPERTS for name in layers):
        experts = "stacked"
    elif any(mark in name for mark in _FUSED_EXPERTS for name in layers):
        experts = "fused"
    # mlx-lm itself tells by the convolution: [channels, width, 1], where PyTorch has [channels, 1, width].
    conv = next((tensors[name].shape for name in layers if name.endswith(".conv1d.weight")), (1, 1))
    mlx = experts == "stacked" if conv[-2:] == (1, 1) else conv[-1] == 1
    inputs_first = experts == "fused" and _has_inputs_first(tensors, layers, hidden)
    return Form(
        prefix=prefix, embedding=embedding, head=head, experts=experts, inputs_first=inputs_first, mlx=mlx
    )


def _has_inputs_first(tensors: Mapping[str, Any], names: Iterable[str], hidden: int) -> bool:
    """Tells by both fused tensors, as either may be square."""
    first = next((name for name in names if name.endswith(".experts.gate_up_proj")), None)
    down = None if first is None else tensors.get(first.replace("gate_up_proj", "down_proj"))
    if first is None or down is None or down.ndim != 3:
        return False
    return down.shape[2] == hidden and tensors[first].shape[1:] == (hidden, 2 * down.shape[1])
