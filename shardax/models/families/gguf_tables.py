"""The architectures of GGUF files that are built in. The reader follows these tables, and the writer inverts them."""

import dataclasses
from collections.abc import Callable, Mapping

from shardax.aliases import Parsed
from shardax.models.architecture import Architecture
from shardax.models.families.gguf_sliding import (
    gemma3_config,
    gemma3_settings,
    gpt_oss_config,
    gpt_oss_settings,
)
from shardax.models.settings import Settings

OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
"""The modules outside the layers, by llama.cpp's name."""

ROPE_DIVISORS = "rope_freqs.weight"

_PROJECTIONS = ("gate", "up", "down")
_LLAMA = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
}


def _experts(block: str, router: str, names: tuple[str, str, str]) -> dict[str, str]:
    """Returns the modules of routed experts, where `{}` stands for an expert's number."""
    modules = {"ffn_gate_inp": f"{block}.{router}"}
    for projection, name in zip(_PROJECTIONS, names, strict=True):
        modules[f"ffn_{projection}_exps"] = f"{block}.experts.{{}}.{name}"
    return modules


_QWEN = _LLAMA | _experts("mlp", "gate", ("gate_proj", "up_proj", "down_proj"))
_MIXTRAL = _LLAMA | _experts("block_sparse_moe", "gate", ("w1", "w3", "w2"))
_GRANITE = _LLAMA | _experts("block_sparse_moe", "router.layer", ("gate_proj", "up_proj", "down_proj"))
_HYBRID = {
    **{name: module for name, module in _QWEN.items() if name != "ffn_norm"},
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
}
_GEMMA3 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT_OSS = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in _PROJECTIONS},
}

_LOCAL_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED_EXPERT = _QWEN_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@dataclasses.dataclass(frozen=True)
class GgufFamily:
    """How llama.cpp stores one `model_type`.

    Attributes:
        architecture: The file's name for it.
        model_type: The config's name for it.
        modules: The name in transformers of each module of a layer.
        counts: The config's name for each whole number that the file has beyond those of every decoder.
        numbers: The config's name for each such float.
        implied: The config's settings that the file does not state.
        like_llama: Whether the features of a rotary pair are adjacent, and frequencies may have divisors.
        hybrid: Whether it has DeltaNet layers.
        adds_one: Whether the gain of a norm is 1 plus its weight. The file stores the sum.
        rope_by_layer_type: Whether sliding and full layers have rope settings of their own.
        own_config: From the file's settings and the usual config, what else the config has.
        own_settings: Its inverse: from a model and its config, what else the file's settings have.
    """

    architecture: str
    model_type: str
    modules: Mapping[str, str]
    _: dataclasses.KW_ONLY
    counts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    numbers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    implied: Mapping[str, object] = dataclasses.field(default_factory=dict)
    like_llama: bool = False
    hybrid: bool = False
    adds_one: bool = False
    rope_by_layer_type: bool = False
    own_config: Callable[[Settings, Mapping[str, Parsed]], dict[str, Parsed]] | None = None
    own_settings: Callable[[Architecture, Settings], dict[str, object]] | None = None

    @property
    def has_experts(self) -> bool:
        return "expert_count" in self.counts


_NORMALIZED = {"norm_topk_prob": True}

FAMILIES = (
    GgufFamily("llama", "llama", _LLAMA, like_llama=True),
    GgufFamily("llama", "mixtral", _MIXTRAL, counts=_LOCAL_EXPERTS, like_llama=True),
    GgufFamily("granite", "granite", _LLAMA, numbers=_MULTIPLIERS, like_llama=True),
    GgufFamily(
        "granitemoe", "granitemoe", _GRANITE, counts=_LOCAL_EXPERTS, numbers=_MULTIPLIERS, like_llama=True
    ),
    GgufFamily(
        "gemma3",
        "gemma3_text",
        _GEMMA3,
        adds_one=True,
        rope_by_layer_type=True,
        own_config=gemma3_config,
        own_settings=gemma3_settings,
    ),
    GgufFamily(
        "gpt-oss",
        "gpt_oss",
        _GPT_OSS,
        counts=_LOCAL_EXPERTS | {"expert_feed_forward_length": "intermediate_size"},
        own_config=gpt_oss_config,
        own_settings=gpt_oss_settings,
    ),
    GgufFamily("qwen2", "qwen2", _LLAMA),
    GgufFamily("qwen3", "qwen3", _LLAMA),
    GgufFamily("qwen3moe", "qwen3_moe", _QWEN, counts=_QWEN_EXPERTS, implied=_NORMALIZED),
    GgufFamily("qwen35", "qwen3_5_text", _HYBRID, hybrid=True, adds_one=True),
    GgufFamily(
        "qwen35moe",
        "qwen3_5_moe_text",
        _HYBRID,
        counts=_SHARED_EXPERT,
        implied=_NORMALIZED,
        hybrid=True,
        adds_one=True,
    ),
    GgufFamily(
        "qwen3next",
        "qwen3_5_moe_text",
        _HYBRID,
        counts=_SHARED_EXPERT,
        implied=_NORMALIZED,
        hybrid=True,
        adds_one=True,
    ),
)

ARCHITECTURES = tuple(dict.fromkeys(family.architecture for family in FAMILIES))
