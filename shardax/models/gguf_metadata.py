"""Writing a decoder's settings and tokenizer as GGUF metadata, from which the reader makes a config."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import cast

import gguf
import numpy as np

from shardax.aliases import Parsed
from shardax.errors import ExportError
from shardax.io.formats.gguf.end_tokens import end_tokens
from shardax.io.formats.gguf.gguf_file import metadata_of
from shardax.io.formats.gguf.vocabulary import tokenizer_files
from shardax.io.formats.gguf.vocabulary_writer import add_tokenizer
from shardax.models.architecture import Architecture
from shardax.models.families.gguf_hybrids import delta_net_settings
from shardax.models.families.gguf_tables import GgufFamily
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.rotary import TRAINED_LENGTH, Rotary, rope_of_layer_type, rope_settings
from shardax.models.origin import Origin
from shardax.models.settings import Settings
from shardax.models.tokenizer import tokenizer_of

_DEFAULT_CONTEXT_LENGTH = 2048
# Both forms of the tokenizer must give the same tokens for this text.
_SAMPLE = "It's 12,345.6 km -- they've SAID so!\n\n\tdef f(x):  return naïve[0]  # 世界 😀\n"


def settings_of(
    family: GgufFamily, architecture: Architecture, config: Mapping[str, Parsed]
) -> tuple[gguf.GGUFWriter, np.ndarray | None]:
    """Returns a writer with the settings of a text model, and the divisors of its rotary frequencies if it has any."""
    mixers = [layer.mixer for layer in architecture.layers]
    attentions = [mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.rotary]
    # The file's rope settings are those of the layers without a window.
    attention = min(attentions, key=lambda mixer: bool(mixer.window), default=None)
    if attention is None or attention.rotary is None:
        raise ExportError("it has no attention with rotary positions")
    feed_forwards = [layer.feed_forward for layer in architecture.layers]
    feed_forwards.sort(key=lambda part: type(part) is not Dense)  # the dense ones come first
    values: dict[str, object] = {
        "vocab_size": architecture.vocab,
        "block_count": len(architecture.layers),
        "context_length": config.get("max_position_embeddings") or _DEFAULT_CONTEXT_LENGTH,
        "embedding_length": architecture.hidden,
        "feed_forward_length": getattr(feed_forwards[0], "width", 0),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": float(architecture.norm_epsilon),
        "rope.dimension_count": 2 * len(attention.rotary.frequencies),
    }
    settings = Settings(config)
    of_full_layers = rope_of_layer_type(settings, "full_attention") if family.rope_by_layer_type else settings
    rope, divisors = _rope(rope_settings(of_full_layers), attention.rotary)
    if divisors is not None and not family.like_llama:
        raise ExportError("its rotary frequencies are scaled as only those of a llama can be")
    values |= rope
    # A config may leave these to its family's defaults, or spell them otherwise.
    routed = feed_forwards[-1]
    of_experts = {
        "expert_count": getattr(routed, "experts", None),
        "expert_used_count": getattr(routed, "active", None),
        "expert_feed_forward_length": getattr(routed, "width", None),
        "expert_shared_feed_forward_length": getattr(routed, "shared_width", None),
    }
    for name, key in {**family.counts, **family.numbers}.items():
        value = of_experts.get(name) or config.get(key)
        if value is None:
            raise ExportError(f"its config has no {key}")
        values[name] = float(value) if name in family.numbers else int(value)
    if family.own_settings:
        values |= family.own_settings(architecture, settings)
    if family.hybrid:
        values |= delta_net_settings(mixers, len(attention.rotary.frequencies))

    writer = gguf.GGUFWriter(None, family.architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, setting in values.items():
        _add_setting(writer, f"{family.architecture}.{name}", setting)
    return writer, divisors


def _add_setting(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    if isinstance(value, bool):
        writer.add_bool(key, value)
    elif isinstance(value, int):
        writer.add_uint32(key, value)
    elif isinstance(value, float):
        writer.add_float32(key, value)
    elif isinstance(value, str):
        writer.add_string(key, value)
    else:
        writer.add_array(key, cast(Sequence[int], value))


def add_vocabulary(writer: gguf.GGUFWriter, origin: Origin, size: int) -> None:
    """Adds the model's tokenizer. Raises unless the file's form of it gives the same tokens for a sample."""
    if "tokenizer.json" not in origin.files:
        if any(name.startswith(("tokenizer", "vocab")) for name in origin.files):
            raise ExportError(
                "GGUF holds the tokenizer, which is read from tokenizer.json. Put that beside the model."
            )
        writer.add_tokenizer_model("none")
        return
    original = tokenizer_of(origin.files, "The model")
    text_config = {**origin.config, **(origin.config.get("text_config") or {})}
    if origin.end_tokens:
        text_config["eos_token_id"] = origin.end_tokens[0]
    add_tokenizer(writer, origin.files, json.dumps(text_config).encode(), size)
    _add_end_tokens(writer, origin.end_tokens)
    plain_ids = list(original.encode(_SAMPLE, add_special_tokens=False).ids)
    special_ids = list(original.encode(_SAMPLE).ids)
    writer.add_add_bos_token(special_ids[: len(plain_ids)] != plain_ids)
    writer.add_add_eos_token(special_ids[-len(plain_ids) :] != plain_ids)
    rebuilt = tokenizer_of(tokenizer_files(metadata_of(writer)) or {}, "The GGUF file")
    if list(rebuilt.encode(_SAMPLE).ids) != special_ids:
        raise ExportError(
            "The model's tokenizer has steps that GGUF cannot hold, so the file would cut text into other tokens. "
            "Save the model as safetensors."
        )


def _add_end_tokens(writer: gguf.GGUFWriter, wanted: Sequence[int]) -> None:
    """Gives the file's spare roles to the end tokens that llama.cpp would not know by their text."""
    metadata = metadata_of(writer)
    known = end_tokens(metadata)
    unknown = [token for token in wanted if token not in known]
    keys = [f"tokenizer.ggml.{role}_token_id" for role in ("eot", "eom")]
    spare = [key for key in keys if key not in metadata]
    if len(unknown) > len(spare):
        raise ExportError(
            f"GGUF has room for {len(spare)} further end tokens, so llama.cpp would not stop at all of {unknown}. "
            "List fewer as eos_token_id in generation_config.json."
        )
    for key, token in zip(spare, unknown, strict=False):
        writer.add_uint32(key, token)


def _rope(rope: Settings, rotary: Rotary) -> tuple[dict[str, object], np.ndarray | None]:
    """Returns the rope's settings, and a divisor for each frequency if those settings cannot express its scaling."""
    pairs = len(rotary.frequencies)
    kind = rope.values.get("rope_type", "default")
    values: dict[str, object] = {"rope.freq_base": rotary.theta}
    if kind not in ("linear", "yarn"):
        divisors = rotary.theta ** (-np.arange(pairs) / pairs) / rotary.frequencies
        return values, None if np.allclose(divisors, 1) else divisors.astype(np.float32)
    trained = rope.count(TRAINED_LENGTH)
    factor = float(rope.number("factor", None) or rope.count("max_position_embeddings") / trained)
    values |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        values["rope.scaling.original_context_length"] = trained
        values["rope.scaling.attn_factor"] = rotary.amplitude / (1 + 0.1 * math.log(factor))
        values["rope.scaling.yarn_beta_fast"] = float(rope.number("beta_fast", 32))
        values["rope.scaling.yarn_beta_slow"] = float(rope.number("beta_slow", 1))
    return values, None
