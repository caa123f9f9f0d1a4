"""Presenting a GGUF file's model as transformers would store it, with a config and with its tensors renamed."""

import json
import re
from typing import TypeGuard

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
from shardax.models.families.gguf_config import config_of, layer_count
from shardax.models.families.gguf_hybrids import Hybrid
from shardax.models.families.gguf_sliding import with_fused_experts
from shardax.models.families.gguf_tables import (
    ARCHITECTURES,
    FAMILIES,
    OUTSIDE_LAYERS,
    ROPE_DIVISORS,
    GgufFamily,
)
from shardax.models.layers.rotary import in_halves
from shardax.models.settings import Settings, read_end_tokens

_LAYER_KEY = re.compile(r"blk\.(\d{1,9})\.(.*)")
_FUSED_EXPERTS = "ffn_gate_up_exps"


def is_gguf_model(checkpoint: Checkpoint) -> TypeGuard[GgufCheckpoint]:
    """Returns whether it is a GGUF file of an architecture that is built in."""
    metadata = checkpoint.metadata if isinstance(checkpoint, GgufCheckpoint) else {}
    return str(metadata.get("general.architecture")) in ARCHITECTURES


def as_transformers(checkpoint: GgufCheckpoint) -> Checkpoint:
    """Returns the same weights under transformers' names, with the tokenizer, and with a config if it has none."""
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
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    settings = Settings(values, f"the {architecture} settings of {name}")
    family = _family(architecture, settings)
    hybrid = Hybrid(architecture, settings) if family.hybrid else None
    renaming = _Renaming(family, settings, hybrid)
    with damage_named(name, f"a GGUF file of {architecture}"):
        views: dict[str, View] = {}
        for key, stored in checkpoint.items():
            views |= renaming.of(key, stored)
        if architecture == "gpt-oss":
            views = with_fused_experts(views)
        config = checkpoint.config or config_of(checkpoint, family, settings, hybrid)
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
    """Turns each tensor of a file into those that transformers would store."""

    def __init__(self, family: GgufFamily, settings: Settings, hybrid: Hybrid | None) -> None:
        self._hybrid = hybrid
        self._adds_one = family.adds_one
        self._layers = layer_count(settings)
        self._experts = settings.count("expert_count", 0, least=0)
        self._modules = family.modules
        heads = settings.count("attention.head_count")
        paired = {"attn_q": heads, "attn_k": settings.count("attention.head_count_kv", heads)}
        self._paired_heads = paired if family.like_llama else {}

    def of(self, key: str, view: View) -> dict[str, View]:
        """Returns what one tensor becomes. An unknown one stays as it is, for the plan to name."""
        match = _LAYER_KEY.fullmatch(key)
        if match is None:
            module, _, part = key.rpartition(".")
            if module in OUTSIDE_LAYERS:
                return {f"{OUTSIDE_LAYERS[module]}.{part}": self._without_offset(module, view)}
            return {} if key == ROPE_DIVISORS else {key: view}
        layer, name = match.groups()
        if self._hybrid and int(layer) >= self._layers:  # it drafts further tokens
            return {f"mtp.{key}": view}
        found = self._hybrid.in_layer(name, view) if self._hybrid else {}
        if not found:
            found = self._in_layer(name, view)
        if not found:
            return {key: view}
        return {f"model.layers.{layer}.{new_name}": new_view for new_name, new_view in found.items()}

    def _in_layer(self, name: str, view: View) -> dict[str, View]:
        module, _, part = name.rpartition(".")
        if module == _FUSED_EXPERTS:
            gate = view.split(2, 0, axis=1)
            up = view.split(2, 1, axis=1)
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
        """Returns a norm's weight. Where the gain is 1 plus the weight, llama.cpp stores the sum."""
        return view.add(-1) if self._adds_one and module.endswith("_norm") else view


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
