"""Making the config that transformers would have from a GGUF file's metadata."""

import math
from collections.abc import Mapping

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.models.families.catalog import class_name
from shardax.models.families.gguf_hybrids import Hybrid
from shardax.models.families.gguf_tables import ROPE_DIVISORS, GgufFamily
from shardax.models.layers.rotary import llama3_scaling
from shardax.models.settings import Settings

_NO_EFFECT = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout")
# Settings that are not implemented, each with the values that change nothing.
_NEUTRAL = {
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "attention.causal": (True,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
}


def layer_count(settings: Settings) -> int:
    """Returns the number of layers, without those that only draft further tokens."""
    count = settings.count("block_count") - settings.count("nextn_predict_layers", 0, least=0)
    return Settings({"num_layers": count}, settings.where).count("num_layers")  # which checks its limit


def config_of(
    checkpoint: GgufCheckpoint, family: GgufFamily, settings: Settings, hybrid: Hybrid | None
) -> dict[str, Parsed]:
    """Returns the model's config. Raises at a setting of the file that is not implemented."""
    hidden = settings.count("embedding_length")
    heads = settings.count("attention.head_count")
    head_dim = settings.count("attention.key_length", hidden // heads)
    architecture = family.architecture
    embedding = checkpoint["token_embd.weight"]
    is_packed = any(view.format for view in checkpoint.values())
    config: dict[str, Parsed] = {
        "architectures": [class_name(family.model_type)],
        "model_type": family.model_type,
        "dtype": "bfloat16" if is_packed else embedding.dtype.name,
        "vocab_size": embedding.size // hidden,
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length", None, least=0) or None,
        "num_hidden_layers": layer_count(settings),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": _shortest(settings.number("attention.layer_norm_rms_epsilon")),
        "max_position_embeddings": settings.count("context_length"),
        "rope_theta": _shortest(settings.number("rope.freq_base", 10000)),
        "tie_word_embeddings": "output.weight" not in checkpoint,
        **_special_tokens(checkpoint),
    }
    config["rope_scaling"] = _rope_scaling(checkpoint, settings, config)
    if architecture != "qwen2" and "blk.0.attn_q.bias" in checkpoint:
        config["attention_bias"] = True
    if "blk.0.ffn_up.bias" in checkpoint:
        config["mlp_bias"] = True
    config |= {key: settings.count(name) for name, key in family.counts.items()}
    config |= {key: _shortest(settings.number(name)) for name, key in family.numbers.items()}
    config |= family.implied
    if family.own_config:
        config |= family.own_config(settings, config)
    if hybrid:
        config |= hybrid.config(config["num_hidden_layers"], head_dim)
    if config["intermediate_size"] is None:  # every layer has experts
        del config["intermediate_size"]
    _refuse_unread(checkpoint, architecture, settings, head_dim)
    return config


def _refuse_unread(checkpoint: Checkpoint, architecture: str, settings: Settings, head_dim: int) -> None:
    neutral = _NEUTRAL | dict.fromkeys(("attention.value_length", "rope.dimension_count"), (head_dim,))
    settings.skip(*_NO_EFFECT)
    for name in settings.unread():
        value = settings.values[name]
        if not np.isscalar(value) or value not in neutral.get(name, ()):
            raise ConfigError(
                f"{checkpoint.name} sets {architecture}.{name} to {str(value)[:80]}, which shardax does not "
                "implement for GGUF files. Pass the dict in the model's config.json as sx.open(file, config=...)."
            )


def _special_tokens(checkpoint: GgufCheckpoint) -> dict[str, Parsed]:
    settings = Settings(checkpoint.metadata, checkpoint.name)
    start = settings.count("tokenizer.ggml.bos_token_id", None, least=0)
    ends = []
    for role in ("eos", "eot", "eom"):
        end = settings.count(f"tokenizer.ggml.{role}_token_id", None, least=0)
        if end is not None and end not in ends:
            ends.append(end)
    if len(ends) == 1:
        return {"bos_token_id": start, "eos_token_id": ends[0]}
    return {"bos_token_id": start, "eos_token_id": ends or None}


def _rope_scaling(
    checkpoint: Checkpoint, settings: Settings, config: Mapping[str, Parsed]
) -> dict[str, Parsed] | None:
    trained = settings.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    older_factor = settings.number("rope.scale_linear", 1)
    factor = _shortest(settings.number("rope.scaling.factor", older_factor))
    kind = settings.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    if kind == "none" or factor == 1:
        divisors = checkpoint.get(ROPE_DIVISORS)
        return None if divisors is None else _from_divisors(checkpoint, divisors, config)
    if ROPE_DIVISORS in checkpoint:
        raise ConfigError(
            f"{checkpoint.name} has both {ROPE_DIVISORS} and {kind} scaling, which is not implemented."
        )
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    settings.skip("rope.scaling.yarn_attn_factor")  # llama.cpp ignores it too
    amplitude = (1 + 0.1 * math.log(factor)) * settings.number("rope.scaling.attn_factor", 1)
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": trained,
        "attention_factor": amplitude,
        "truncate": settings.flag("rope.scaling.yarn_truncate", True),
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
    }


def _from_divisors(checkpoint: Checkpoint, view: View, config: Mapping[str, Parsed]) -> dict[str, Parsed]:
    """Returns the rope scaling that divides each frequency as the file does: Llama 3's if it fits, else a list."""
    pairs = config["head_dim"] // 2
    has_right_form = view.shape == (pairs,) and view.dtype == np.float32
    divisors = view.tensors[0].peek() if has_right_form else None
    if divisors is None or not (divisors > 0).all():
        raise ConfigError(
            f"{ROPE_DIVISORS} of {checkpoint.name} should be {pairs} positive numbers, but is {view}."
        )
    factor = float(divisors.max())
    turns = config["rope_theta"] ** (-np.arange(pairs) / pairs) * 8192 / (2 * math.pi)
    llama3_multipliers = 1 + np.clip((4 - turns) / 3, 0, 1) * (1 / factor - 1)
    if np.allclose(1 / divisors, llama3_multipliers, rtol=1e-5, atol=0):
        return llama3_scaling(factor)
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": config["max_position_embeddings"],
    }


def _shortest(value: float) -> float:
    """Returns the decimal that a float32 was rounded from."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))
