"""The config that is written with a model."""

import copy
from collections.abc import Mapping

import numpy as np
from jax.typing import DTypeLike

from shardax.aliases import Parsed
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
_TEXT_MODEL_SETTINGS = (
    _TIE,
    "dtype",
    "torch_dtype",
    "transformers_version",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "id2label",
    "label2id",
)
_TEXT_TYPES = {
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def exported_config(origin: Origin, architecture: Architecture, dtype: DTypeLike) -> dict[str, Parsed]:
    """Returns the source's config, mended where it no longer describes the model or a reader would misread it."""
    config = copy.deepcopy(dict(origin.config))
    _state_tie(config, architecture.tied, origin.configured_architecture().tied)
    if not config.get("architectures") and (name := class_name(config.get("model_type"))):
        config["architectures"] = [name]
    if origin.checkpoint is None:
        return with_dtype(config, np.dtype(dtype).name)
    return config


def _state_tie(config: dict[str, Parsed], tied: bool, configured: bool) -> None:
    """Writes `tied` at every level of `config`, unless all readers would find that value already.

    Readers differ in the level that they ask. Where the config is silent, one that knows the family takes
    `configured`, and any other assumes a tie.
    """
    levels = [config]
    if config.get("text_config"):
        levels.append(config["text_config"])
    stated = [bool(level[_TIE]) for level in levels if _TIE in level]
    readings = {configured, *(stated or [True])}
    is_partly_stated = 0 < len(stated) < len(levels)
    if readings != {tied} or (tied and is_partly_stated):
        for level in levels:
            level[_TIE] = tied


def text_model_config(config: Mapping[str, Parsed]) -> dict[str, Parsed]:
    """Returns the config of the text model alone, from that of a model with towers."""
    text = dict(config["text_config"])
    text |= {name: config[name] for name in _TEXT_MODEL_SETTINGS if config.get(name) is not None}
    model_type = str(config.get("model_type"))
    text.setdefault("model_type", _TEXT_TYPES.get(model_type, f"{model_type}_text"))
    if model_type in ("qwen3_vl", "qwen3_vl_moe"):
        text = _as_qwen3(text, _TEXT_TYPES[model_type])
    if name := class_name(text["model_type"]):
        classes = config.get("architectures") or ()
        if any(str(class_).endswith("Classification") for class_ in classes):
            name = name.replace("CausalLM", "SequenceClassification")
        text["architectures"] = [name]
    return with_settings(text, settings_in(config))


def _as_qwen3(text: Mapping[str, Parsed], model_type: str) -> dict[str, Parsed]:
    """Returns the config of the Qwen3 that computes the same as Qwen3-VL's text model, which has no class."""
    theta = rope_settings(Settings(text)).number("rope_theta", qwen_vl.THETA)
    qwen3 = {**text, "model_type": model_type, "rope_theta": theta}
    for name in ("rope_scaling", "rope_parameters"):
        if qwen3.get(name):
            qwen3[name] = {key: value for key, value in qwen3[name].items() if not key.startswith("mrope_")}
    if model_type == "qwen3_moe":
        qwen3["norm_topk_prob"] = True
    return qwen3
