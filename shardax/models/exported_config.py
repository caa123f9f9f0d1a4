"""The config that is written with a model."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax.io.schemes.registry import settings_in, with_settings
from shardax.models.architecture import Architecture
from shardax.models.families import qwen_vl
from shardax.models.families.catalog import class_name
from shardax.models.layers.rotary import rope_settings
from shardax.models.origin import Origin
from shardax.models.settings import Settings
from shardax.planning.stored_forms import with_dtype

_TIE = "tie_word_embeddings"
# What the config of a model with towers may say of its text model, outside `text_config`.
_OF_TEXT_MODEL = (
    *(_TIE, "dtype", "torch_dtype", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("id2label", "label2id"),
)
_TEXT_TYPES: dict[Any, str] = {
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def exported_config(origin: Origin, architecture: Architecture, dtype: Any) -> dict[str, Any]:
    """Returns the source's config, mended where it no longer describes the model or a reader would misread it."""
    config = copy.deepcopy(dict(origin.config))
    levels = [config, config["text_config"]] if config.get("text_config") else [config]
    # A family may tie where its config is silent, and readers differ in the level that they ask.
    # One that does not know the family takes silence for a tie.
    stated = {bool(level[_TIE]) for level in levels if _TIE in level} or {True}
    said = stated | {origin._configured().tied}
    is_said_once = architecture.tied and len(levels) == 2 and (_TIE in levels[0]) != (_TIE in levels[1])
    if said != {architecture.tied} or is_said_once:
        for level in levels:
            level[_TIE] = architecture.tied
    if not config.get("architectures") and (name := class_name(config.get("model_type"))):
        config["architectures"] = [name]
    return with_dtype(config, np.dtype(dtype).name) if origin.checkpoint is None else config


def text_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the text model alone, from that of a model with towers."""
    text = dict(config["text_config"])
    text |= {name: config[name] for name in _OF_TEXT_MODEL if config.get(name) is not None}
    model_type = config.get("model_type")
    text.setdefault("model_type", _TEXT_TYPES.get(model_type, f"{model_type}_text"))
    if model_type in ("qwen3_vl", "qwen3_vl_moe"):
        text = _as_qwen3(text, _TEXT_TYPES[model_type])
    if name := class_name(text["model_type"]):
        is_classifier = any(str(own).endswith("Classification") for own in config.get("architectures") or ())
        text["architectures"] = [
            name.replace("CausalLM", "SequenceClassification") if is_classifier else name
        ]
    return with_settings(text, settings_in(config))


def _as_qwen3(text: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """Returns the Qwen3 that computes the same as Qwen3-VL's text model, which has no class of its own."""
    theta = rope_settings(Settings(text)).number("rope_theta", qwen_vl.THETA)
    own = {**text, "model_type": model_type, "rope_theta": theta}
    for name in ("rope_scaling", "rope_parameters"):
        if own.get(name):
            own[name] = {key: value for key, value in own[name].items() if not key.startswith("mrope_")}
    return own | {"norm_topk_prob": True} if model_type == "qwen3_moe" else own
