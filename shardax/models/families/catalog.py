"""The families by their `model_type`, and reading a config with the right one."""

import dataclasses
from collections.abc import Mapping

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.models.architecture import Architecture
from shardax.models.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    minimax,
    mistral3,
    mixtral,
    olmo3,
    phi3,
    qwen,
    qwen_hybrid,
    qwen_vl,
    smollm3,
)
from shardax.models.families.family import Family
from shardax.models.settings import Settings

_FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "glm4_moe": deepseek.GLM4_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "kimi_k25": deepseek.KIMI_K25,
    "llama": llama.LLAMA,
    "minimax_m2": minimax.MINIMAX_M2,
    "ministral3": mistral3.MINISTRAL3,
    "mistral": llama.MISTRAL,
    "mistral3": mistral3.MISTRAL3,
    "mixtral": mixtral.MIXTRAL,
    "olmo3": olmo3.OLMO3,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen_hybrid.QWEN3_5_BESIDE_A_TOWER,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5_MOE_BESIDE_A_TOWER,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_5_text": qwen_hybrid.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
    "qwen3_vl": qwen_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen_vl.QWEN3_VL_MOE,
    "smollm3": smollm3.SMOLLM3,
}
# The class in transformers of each model type, by which vLLM and llama.cpp know the model.
_CLASSES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "llama": "LlamaForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "mixtral": "MixtralForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "smollm3": "SmolLM3ForCausalLM",
}

MAX_EXPERTS = 2**17


def register(model_type: str, family: Family, *, replace: bool = False) -> None:
    """Makes checkpoints whose config has this `model_type` load as `family`.

    Pass `replace=True` to take over a `model_type` that has another family.
    """
    if not isinstance(family, Family):
        raise ConfigError(f"Expected an sx.models.Family for {model_type!r}, but got {family!r}.")
    if not replace and _FAMILIES.get(model_type, family) != family:
        raise ConfigError(
            f"The family {model_type!r} is registered already. Pass replace=True to replace it."
        )
    _FAMILIES[model_type] = family


def registered(model_type: Parsed) -> Family:
    """Returns the family that is registered for `model_type`."""
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ConfigError(
            f"The model_type {model_type!r} is not implemented. "
            f"The families are {', '.join(sorted(_FAMILIES))}. "
            "Add one with sx.models.register, or load the weights into your own model with sx.plan."
        )
    return _FAMILIES[model_type]


def class_name(model_type: Parsed) -> str | None:
    """Returns the name of a built-in model type's class in transformers."""
    return _CLASSES.get(model_type)


def read_config(config: Mapping[str, Parsed]) -> tuple[Family, Architecture]:
    """Returns the family of `config`, and the text model that it describes."""
    outer = Settings(config)
    text = outer.section("text_config")
    model_type = config.get("model_type", text.get("model_type"))
    family = registered(model_type)
    settings = outer
    if text:
        # Either level may hold the tie. The checkpoint's own head decides between them.
        if outer.flag("tie_word_embeddings", False):
            text["tie_word_embeddings"] = True
        settings = Settings(text, "text_config of config.json")
    architecture = family.read(settings)
    settings.refuse_unimplemented(model_type)
    experts = sum(getattr(layer.feed_forward, "experts", 0) for layer in architecture.layers)
    if experts > MAX_EXPERTS:
        raise ConfigError(
            f"The config has {experts:,} experts in all its layers, and the limit is {MAX_EXPERTS:,}."
        )
    return family, dataclasses.replace(architecture, noise=settings.training_noise())
