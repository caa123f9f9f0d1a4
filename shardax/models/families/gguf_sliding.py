"""Gemma 3 and gpt-oss in GGUF: the settings of their sliding layers, and gpt-oss's experts.

llama.cpp keeps some of those settings in its code, such as which layers slide.
"""

from collections.abc import Mapping

from shardax.aliases import Parsed
from shardax.io.views.joined import stack
from shardax.io.views.view import View
from shardax.models.architecture import Architecture
from shardax.models.layers.attention import Attention
from shardax.models.layers.rotary import rope_settings
from shardax.models.settings import Settings

_LAYERS_OF_GEMMA_27B = 62


def gemma3_config(settings: Settings, config: Mapping[str, Parsed]) -> dict[str, Parsed]:
    """Returns what Gemma 3's config has beyond the usual `config`."""
    window = settings.count("attention.sliding_window", 0, least=0)
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_GEMMA_27B
    width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": width if is_27b else config["head_dim"],
        "final_logit_softcapping": settings.number("final_logit_softcapping", None),
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 10000),
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(settings, config, 6 if window else 1),
    }


def gemma3_settings(architecture: Architecture, config: Settings) -> dict[str, object]:
    """Returns the file's settings from which `gemma3_config` reads."""
    values: dict[str, object] = {}
    sliding = _first_sliding(architecture)
    if sliding and sliding.rotary:
        values["attention.sliding_window"] = sliding.window
        values["rope.freq_base_swa"] = sliding.rotary.theta
    if architecture.logit_cap is not None:
        values["final_logit_softcapping"] = float(architecture.logit_cap)
    return values


def gpt_oss_config(settings: Settings, config: Mapping[str, Parsed]) -> dict[str, Parsed]:
    """Returns what gpt-oss's config has beyond the usual `config`."""
    rope = config["rope_scaling"] or {"rope_type": "default"}
    if rope["rope_type"] == "yarn":  # OpenAI does not round the ramp, though its first files do not say so
        rope = rope | {"truncate": settings.flag("rope.scaling.yarn_truncate", False)}
    return {
        "rope_scaling": rope,
        "sliding_window": settings.count("attention.sliding_window"),
        "layer_types": _layer_types(settings, config, 2),
    }


def gpt_oss_settings(architecture: Architecture, config: Settings) -> dict[str, object]:
    """Returns the file's settings from which `gpt_oss_config` reads."""
    values: dict[str, object] = {}
    if sliding := _first_sliding(architecture):
        values["attention.sliding_window"] = sliding.window
    rope = rope_settings(config)
    if rope.values.get("rope_type") == "yarn":
        values["rope.scaling.yarn_truncate"] = rope.flag("truncate", True)
    return values


def with_fused_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Returns gpt-oss's tensors with its experts as transformers reads them: the outputs of gate and up alternate."""
    fused = dict(views)
    for gate in [key for key in views if ".experts.gate_proj." in key]:
        owner, _, part = gate.partition("gate_proj.")
        keys = [f"{owner}{name}_proj.{part}" for name in ("gate", "up", "down")]
        if not all(key in views for key in keys):
            continue  # the plan reports what is missing
        gates, ups, downs = map(fused.pop, keys)
        both = stack([gates, ups], 2).reshape(gates.shape[0], -1, *gates.shape[2:])
        for name, view in (("gate_up_proj", both), ("down_proj", downs)):
            if part == "bias":
                fused[f"{owner}{name}_bias"] = view
            else:
                fused[owner + name] = view.transpose(0, 2, 1)
    return fused


def _first_sliding(architecture: Architecture) -> Attention | None:
    for layer in architecture.layers:
        if isinstance(layer.mixer, Attention) and layer.mixer.window:
            return layer.mixer
    return None


def _layer_types(settings: Settings, config: Mapping[str, Parsed], usual_period: int) -> list[str]:
    period = settings.count("attention.sliding_window_pattern", usual_period)
    count = config["num_hidden_layers"]
    return ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(count)]
