"""A GGUF file's model as transformers would store it: a config from its metadata, and its tensors renamed."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from shardax.errors import ConfigError
from shardax.io.files.json_text import parse_json
from shardax.io.formats import side_files
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.formats.gguf.end_tokens import end_tokens
from shardax.io.formats.gguf.vocabulary import tokenizer_files
from shardax.io.formats.header_stream import damage_named
from shardax.io.views.checkpoint import Checkpoint, Extras
from shardax.io.views.view import View
from shardax.models.families.catalog import class_name
from shardax.models.families.gguf_hybrids import Hybrid
from shardax.models.families.gguf_sliding import with_fused_experts
from shardax.models.families.gguf_tables import ARCHITECTURES, BOUNDARY, FAMILIES, ROPE_DIVISORS, GgufFamily
from shardax.models.layers.rotary import in_halves
from shardax.models.settings import Settings, read_end_tokens

_LAYER_KEY = re.compile(r"blk\.(\d{1,9})\.(.*)")
_FUSED_EXPERTS = "ffn_gate_up_exps"
_NO_EFFECT = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout")
_NEUTRAL = {
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "attention.causal": (True,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
}


def is_gguf_model(checkpoint: Checkpoint) -> TypeGuard[GgufCheckpoint]:
    """Returns whether it is a GGUF file of an architecture that is built in."""
    metadata = checkpoint.metadata if isinstance(checkpoint, GgufCheckpoint) else {}
    return str(metadata.get("general.architecture")) in ARCHITECTURES


def as_transformers(checkpoint: GgufCheckpoint) -> Checkpoint:
    """Returns the same weights under Hugging Face's names, with a config unless it was given one, and the tokenizer."""
    metadata = checkpoint.metadata
    name = checkpoint.name
    architecture = str(metadata.get("general.architecture"))
    if architecture not in ARCHITECTURES:
        raise ConfigError(
            f"{name} has the architecture {architecture!r}, and of GGUF files shardax builds "
            f"{', '.join(ARCHITECTURES)}. Load its tensors into your own model with sx.plan."
        )
    if "prism.hadamard.version" in metadata:
        raise ConfigError(
            f"The weights of {name} are rotated by a Hadamard transform, which shardax does not implement. "
            "Take a file that was converted without one."
        )
    own = {
        k.removeprefix(f"{architecture}."): v for k, v in metadata.items() if k.startswith(f"{architecture}.")
    }
    settings = Settings(own, f"the {architecture} settings of {name}")
    family = _family(architecture, settings)
    hybrid = Hybrid(architecture, settings) if family.hybrid else None
    renaming = _Renaming(family, settings, hybrid)
    with damage_named(name, f"a GGUF file of {architecture}"):
        views = {
            key: view
            for own_key, stored in checkpoint.items()
            for key, view in renaming.of(own_key, stored).items()
        }
        if architecture == "gpt-oss":
            views = with_fused_experts(views)
        config = checkpoint.config or _config(checkpoint, family, settings, hybrid)
    if hybrid and config.get("model_type") == "qwen3_next":  # its tensors now have Qwen3.5's form
        config = {**config, "model_type": family.model_type, "architectures": [class_name(family.model_type)]}
    files = _side_files(checkpoint)
    renamed = Checkpoint(views, name=name, meters=checkpoint._meters, config=config)
    renamed._side_files = files
    if "tokenizer.ggml.tokens" in checkpoint.metadata and "tokenizer.json" not in files:
        kind = " ".join(
            str(checkpoint.metadata.get(f"tokenizer.ggml.{key}"))[:40] for key in ("model", "pre")
        )
        cause = f"of the kind {kind!r}, which needs the model's tokenizer.json beside the file"
        renamed._extras = Extras(unread={"tokenizer": cause})
    return renamed


def _family(architecture: str, settings: Settings) -> GgufFamily:
    """Returns the family of a file. A llama with experts is a Mixtral."""
    has_experts = settings.count("expert_count", 0, least=0) > 0
    families = [family for family in FAMILIES if family.architecture == architecture]
    return next((family for family in families if family.has_experts == has_experts), families[0])


class _Renaming:
    def __init__(self, family: GgufFamily, settings: Settings, hybrid: Hybrid | None) -> None:
        self._hybrid = hybrid
        self._adds_one = family.adds_one
        self._layers = _layer_count(settings)
        self._experts = settings.count("expert_count", 0, least=0)
        self._modules = family.modules
        heads = settings.count("attention.head_count")
        paired = {"attn_q": heads, "attn_k": settings.count("attention.head_count_kv", heads)}
        self._paired_heads = paired if family.like_llama else {}

    def of(self, key: str, view: View) -> dict[str, View]:
        """Returns what one tensor becomes. An unknown one stays as it is, for the plan to name."""
        if (match := _LAYER_KEY.fullmatch(key)) is None:
            module, _, part = key.rpartition(".")
            if module in BOUNDARY:
                return {f"{BOUNDARY[module]}.{part}": self._without_offset(module, view)}
            return {} if key == ROPE_DIVISORS else {key: view}
        if self._hybrid and int(match[1]) >= self._layers:
            return {f"mtp.{key}": view}
        found = (self._hybrid and self._hybrid.in_layer(match[2], view)) or self._in_layer(match[2], view)
        return {f"model.layers.{match[1]}.{name}": own for name, own in found.items()} or {key: view}

    def _in_layer(self, name: str, view: View) -> dict[str, View]:
        module, _, part = name.rpartition(".")
        if module == _FUSED_EXPERTS:
            gate, up = (view.split(2, index, axis=1) for index in range(2))
            return self._in_layer(f"ffn_gate_exps.{part}", gate) | self._in_layer(f"ffn_up_exps.{part}", up)
        if module not in self._modules or part not in ("weight", "bias"):
            return {}
        key = f"{self._modules[module]}.{part}"
        if module == "attn_sinks":  # a bare parameter
            return {self._modules[module]: view}
        if "{}" in key and view.shape[:1] == (self._experts,) and self._experts <= 2**13:
            return {key.format(expert): view[expert] for expert in range(self._experts)}
        if module in self._paired_heads:
            return {key: in_halves(view, self._paired_heads[module])}
        return {key: self._without_offset(module, view)}

    def _without_offset(self, module: str, view: View) -> View:
        """Returns where the gain of a norm is 1 plus its weight, llama.cpp stores the sum."""
        return view.add(-1) if self._adds_one and module.endswith("_norm") else view


def _layer_count(settings: Settings) -> int:
    """Without the layers that only draft further tokens."""
    count = settings.count("block_count") - settings.count("nextn_predict_layers", 0, least=0)
    return Settings({"num_layers": count}, settings.where).count("num_layers")


def _config(
    checkpoint: GgufCheckpoint, family: GgufFamily, settings: Settings, hybrid: Hybrid | None
) -> dict[str, Any]:
    hidden = settings.count("embedding_length")
    heads = settings.count("attention.head_count")
    head_dim = settings.count("attention.key_length", hidden // heads)
    architecture = family.architecture
    embedding = checkpoint["token_embd.weight"]
    is_packed = any(view.format for view in checkpoint.values())
    config = {
        "architectures": [class_name(family.model_type)],
        "model_type": family.model_type,
        "dtype": "bfloat16" if is_packed else embedding.dtype.name,
        "vocab_size": embedding.size // hidden,
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length", None, least=0) or None,
        "num_hidden_layers": _layer_count(settings),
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

    neutral = _NEUTRAL | dict.fromkeys(("attention.value_length", "rope.dimension_count"), (head_dim,))
    settings.skip(*_NO_EFFECT)
    for name in settings.unread():
        if not np.isscalar(value := settings.values[name]) or value not in neutral.get(name, ()):
            raise ConfigError(
                f"{checkpoint.name} sets {architecture}.{name} to {str(value)[:80]}, which shardax does not "
                "implement for GGUF files. Pass the dict in the model's config.json as sx.open(file, config=...)."
            )
    return config


def _special_tokens(checkpoint: GgufCheckpoint) -> dict[str, Any]:
    settings = Settings(checkpoint.metadata, checkpoint.name)
    start, *ends = (
        settings.count(f"tokenizer.ggml.{role}_token_id", None, least=0)
        for role in ("bos", "eos", "eot", "eom")
    )
    ends = list(dict.fromkeys(end for end in ends if end is not None))
    return {"bos_token_id": start, "eos_token_id": ends[0] if len(ends) == 1 else ends or None}


def _rope_scaling(
    checkpoint: Checkpoint, settings: Settings, config: Mapping[str, Any]
) -> dict[str, Any] | None:
    trained = settings.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    factor = _shortest(settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1)))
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
    settings.skip("rope.scaling.yarn_attn_factor")  # llama.cpp passes over it too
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


def _from_divisors(checkpoint: Checkpoint, view: View, config: Mapping[str, Any]) -> dict[str, Any]:
    """A file keeps only what each frequency is divided by. They are Llama 3's if those settings give them back."""
    pairs = config["head_dim"] // 2
    if (view.shape, view.dtype) != ((pairs,), np.float32) or not (
        (divisors := view.tensors[0].peek()) > 0
    ).all():
        raise ConfigError(
            f"{ROPE_DIVISORS} of {checkpoint.name} should be {pairs} positive numbers, but is {view}."
        )
    factor = float(divisors.max())
    turns = config["rope_theta"] ** (-np.arange(pairs) / pairs) * 8192 / (2 * math.pi)
    if np.allclose(1 / divisors, 1 + np.clip((4 - turns) / 3, 0, 1) * (1 / factor - 1), rtol=1e-5, atol=0):
        ends = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        return {"rope_type": "llama3", "factor": factor, **ends}
    return {
        "rope_type": "longrope",
        **dict.fromkeys(("short_factor", "long_factor"), divisors.tolist()),
        **dict.fromkeys(("factor", "attention_factor"), 1.0),
        "original_max_position_embeddings": config["max_position_embeddings"],
    }


def _side_files(checkpoint: GgufCheckpoint) -> dict[str, bytes]:
    """Returns the file's tokenizer, or the one beside it if that cannot be rebuilt, and a generation config."""
    with damage_named(checkpoint.name, "a GGUF file with a tokenizer"):
        files = tokenizer_files(checkpoint.metadata) or side_files.of(checkpoint)
        ends = end_tokens(checkpoint.metadata)
    beside = side_files.read(checkpoint, side_files.GENERATION_CONFIG)
    generation = parse_json(beside or b"{}", f"{side_files.GENERATION_CONFIG} beside {checkpoint.name}")
    ends += [*read_end_tokens(generation), *read_end_tokens(checkpoint.config or {})]
    if ends:
        generation["eos_token_id"] = list(dict.fromkeys(ends))
    if generation:
        files[side_files.GENERATION_CONFIG] = json.dumps(generation, indent=2).encode()
    return files


def _shortest(value: float) -> float:
    """Returns the decimal that a float32 was rounded from."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))
