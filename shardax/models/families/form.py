"""How a checkpoint names and arranges a decoder's tensors, as its headers show."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal

from shardax.errors import CheckpointError
from shardax.io.views.view import View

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


def _at_any_depth(*names: str) -> tuple[str, ...]:
    """Returns the globs of all keys under modules of these names."""
    return tuple(f"{lead}{name}.*" for name in names for lead in ("", "*."))


# What published checkpoints hold beside the text model: other towers, draft layers, and stored constants.
TOWERS = _at_any_depth(
    "visual",
    "vision_tower",
    "vision_model",
    "multi_modal_projector",
    "mm_projector",
    "embed_vision",
    "audio_tower",
    "embed_audio",
)
NOT_TEXT_WEIGHTS = (*TOWERS, "mtp.*", "*.mtp.*", "*.rotary_emb.inv_freq", "*.rotary_emb.original_inv_freq")
# What a training run keeps beside its model, under the names of PyTorch's tutorials, Lightning and torchtitan.
TRAINER_STATE = (
    *_at_any_depth("optim", "optimizer", "optimizers", "optimizer_states", "optimizer_state_dict"),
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
        mlx: Whether mlx-lm converted it, which transposes convolutions and adds a norm's offset to its weight.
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


def discover_form(tensors: Mapping[str, View], tied: bool, hidden: int) -> Form:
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
    mlx = _is_from_mlx(tensors, layers, experts)
    inputs_first = experts == "fused" and _has_inputs_first(tensors, layers, hidden)
    return Form(
        prefix=prefix, embedding=embedding, head=head, experts=experts, inputs_first=inputs_first, mlx=mlx
    )


def _is_from_mlx(tensors: Mapping[str, View], names: Iterable[str], experts: str) -> bool:
    """Tells by a convolution, as mlx-lm itself does, and otherwise by how the experts are stored."""
    shape = next((tensors[name].shape for name in names if name.endswith(".conv1d.weight")), None)
    if shape is None or shape[-2:] == (1, 1):
        return experts == "stacked"
    return shape[-1] == 1  # [channels, width, 1], where PyTorch has [channels, 1, width]


def _has_inputs_first(tensors: Mapping[str, View], names: Iterable[str], hidden: int) -> bool:
    """Tells whether fused experts are `[experts, in, out]`. It looks at both tensors, as either may be square."""
    gate_up = next((name for name in names if name.endswith(".experts.gate_up_proj")), None)
    if gate_up is None:
        return False
    down = tensors.get(gate_up.replace("gate_up_proj", "down_proj"))
    if down is None or down.ndim != 3:
        return False
    return down.shape[2] == hidden and tensors[gate_up].shape[1:] == (hidden, 2 * down.shape[1])
