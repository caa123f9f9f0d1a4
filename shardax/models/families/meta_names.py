"""Presenting a model under Meta's names, which torchtitan and Mistral share, as transformers would store it."""

import re
from collections.abc import Mapping

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.io.files.json_text import parse_json
from shardax.io.formats import side_files
from shardax.io.formats.header_stream import damage_named
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.models.families.catalog import class_name, read_config
from shardax.models.layers.attention import Attention
from shardax.models.layers.latent_attention import LatentAttention
from shardax.models.layers.rotary import in_halves, llama3_scaling
from shardax.models.settings import Settings

EMBEDDING = "tok_embeddings.weight"

_PARAMS = "params.json"
# Whether the trainer's code rotates adjacent features together, where transformers rotates the halves of a head.
_PAIRS_NEIGHBOURS = {
    "llama": True,
    "mistral": True,
    "qwen3": False,
    "qwen3_moe": False,
    "deepseek_v3": False,
    "kimi_k2": False,
}
_OUTSIDE_LAYERS = {
    EMBEDDING: "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MODULES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{name}": f"self_attn.{name}_proj" for name in "qkvo"},
    **{f"attention.{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"feed_forward.{name}": f"mlp.{own}" for name, own in _PROJECTIONS.items()},
    **{
        f"feed_forward.shared_experts.{name}": f"mlp.shared_experts.{own}"
        for name, own in _PROJECTIONS.items()
    },
    "feed_forward.router.gate": "mlp.gate",
}
_LATENT_MODULES = _MODULES | {
    "attention.wq_a": "self_attn.q_a_proj",
    "attention.q_norm": "self_attn.q_a_layernorm",
    "attention.wq_b": "self_attn.q_b_proj",
    "attention.wkv_a": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_b": "self_attn.kv_b_proj",
}
_LAYER_KEY = re.compile(r"layers\.(\d+)\.(.*)")
# torchtitan's releases differ in the modules that they put between these, and in the letters that name axes.
_INNER_STEPS = re.compile(r"\b(qkv_linear|inner_attention)\.|_(E|EFD|EDF)$")
_EXPERTS = re.compile(r"feed_forward\.(?:routed_)?experts\.(w[123])(?:\.weight)?")
_NO_WEIGHTS = re.compile(r"(.*\.)?(freqs_cis|rope\.freqs|rope_cache|tokens_per_expert(_E)?)")
_END_TOKENS = {32000: [2], 128256: [128001, 128008, 128009]}  # by the size of the vocabulary
_WIDTHS_OF_LLAMA_3_2 = (2048, 3072)


def as_transformers(checkpoint: Checkpoint, outer: str) -> Checkpoint:
    """Returns the model whose keys follow `outer` under transformers' keys, and in its order of rotary features."""
    config = checkpoint.config or _config(checkpoint, outer)
    model_type = str(config.get("model_type"))
    if class_name(model_type) is None:  # a user's family, whose rules may take these names
        return checkpoint
    _, architecture = read_config(config)
    mixer = architecture.layers[0].mixer
    if model_type not in _PAIRS_NEIGHBOURS or not isinstance(mixer, Attention | LatentAttention):
        raise ConfigError(
            f"{checkpoint.name} has the names of Meta and torchtitan, which shardax reads for "
            f"{', '.join(_PAIRS_NEIGHBOURS)}, but its config is of {model_type}. Load it with sx.plan."
        )
    if isinstance(mixer, LatentAttention) and not mixer.rotary.interleaved:
        raise ConfigError(
            f"{checkpoint.name} has torchtitan's names, so its config needs rope_interleave: true."
        )
    views: dict[str, View] = {}
    for key, view in checkpoint.items():
        name = key.removeprefix(outer)
        if not key.startswith(outer):
            views[key] = view
        elif match := _LAYER_KEY.fullmatch(name):
            layer, name_in_layer = match.groups()
            found = _in_layer(name_in_layer, view, mixer, _PAIRS_NEIGHBOURS[model_type])
            views |= {f"model.layers.{layer}.{new_name}": new_view for new_name, new_view in found.items()}
        elif not _NO_WEIGHTS.fullmatch(name):
            views[_OUTSIDE_LAYERS.get(name, name)] = view
    renamed = checkpoint._with_views(views)
    renamed.config = dict(config)
    return renamed


def _in_layer(name: str, view: View, mixer: Attention | LatentAttention, paired: bool) -> dict[str, View]:
    """Returns what one tensor becomes, by its keys within the layer. An unknown one stays, for the plan to name."""
    name = _INNER_STEPS.sub("", re.sub(r"^moe\.", "feed_forward.", name))
    module, _, part = name.rpartition(".")
    if _NO_WEIGHTS.fullmatch(name):
        return {}
    if pieces := _unfused(module, view, mixer):
        views: dict[str, View] = {}
        for projection, piece in pieces.items():
            views |= _in_layer(f"{projection}.{part}", piece, mixer, paired)
        return views
    if (match := _EXPERTS.fullmatch(name)) and view.ndim == 3:
        return {
            f"mlp.experts.{index}.{_PROJECTIONS[match[1]]}.weight": view[index]
            for index in range(view.shape[0])
        }
    if name == "feed_forward.expert_bias":
        return {"mlp.gate.e_score_correction_bias": view}
    if paired and isinstance(mixer, Attention) and module in ("attention.wq", "attention.wk"):
        view = in_halves(view, mixer.heads if module.endswith("q") else mixer.kv_heads)
    modules = _LATENT_MODULES if isinstance(mixer, LatentAttention) else _MODULES
    if module in modules:
        name = f"{modules[module]}.{part}"
    return {name: view}


def _unfused(module: str, view: View, mixer: Attention | LatentAttention) -> dict[str, View]:
    """Returns the projections that torchtitan joins in `module`, if it does."""
    if module == "attention.wqkv" and isinstance(mixer, Attention):
        shares = (mixer.heads // mixer.kv_heads, 1, 1)
        names = ("attention.wq", "attention.wk", "attention.wv")
        return {name: view.split(shares, index, groups=mixer.kv_heads) for index, name in enumerate(names)}
    if module.endswith(".w13") and view.ndim > 2 and view.shape[-3] == 2:
        owner = module.removesuffix(".w13")
        return {f"{owner}.w1": view[..., 0, :, :], f"{owner}.w3": view[..., 1, :, :]}
    return {}


def _config(checkpoint: Checkpoint, outer: str) -> dict[str, Parsed]:
    """Returns the config of a Llama from Meta's params.json, and the sizes that it leaves to the tensors."""
    advice = (
        "Put the model's config.json beside the weights, or pass its dict as sx.open(source, config=...)."
    )
    content = side_files.read(checkpoint, _PARAMS)
    if content is None:
        raise ConfigError(
            f"{checkpoint.name} has no config.json and no {_PARAMS}, so its model is unknown. {advice}"
        )
    where = f"{_PARAMS} of {checkpoint.name}"
    params = Settings(parse_json(content, where), where)
    embedding = checkpoint[outer + EMBEDDING]
    heads = params.count("n_heads")
    with damage_named(checkpoint.name, "a Llama"):
        vocab = embedding.shape[0]
        width = checkpoint[f"{outer}layers.0.feed_forward.w2.weight"].shape[1]
    config = {
        "architectures": [class_name("llama")],
        "model_type": "llama",
        "dtype": embedding.dtype.name,
        "vocab_size": vocab,
        "hidden_size": params.count("dim"),
        "intermediate_size": width,
        "num_hidden_layers": params.count("n_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": params.count("n_kv_heads", heads),
        "rms_norm_eps": params.number("norm_eps", 1e-5),
        "rope_theta": params.number("rope_theta", 500000 if vocab >= 128256 else 10000),
        "tie_word_embeddings": False,
        "eos_token_id": _END_TOKENS.get(vocab),
        **_scaled_rope(params, advice),
    }
    params.skip("vocab_size", "multiple_of", "ffn_dim_multiplier")
    if unread := params.unread():
        raise ConfigError(f"{where} sets {', '.join(unread)}, which no Llama has. {advice}")
    return config


def _scaled_rope(params: Settings, advice: str) -> Mapping[str, Parsed]:
    if not params.flag("use_scaled_rope", False):
        return {}
    if params.count("dim") in _WIDTHS_OF_LLAMA_3_2:
        raise ConfigError(
            f"{params.where} has use_scaled_rope, whose factor for Llama 3.2 is 8 in Meta's code and 32 in its "
            f"config for transformers. {advice}"
        )
    return {"rope_scaling": llama3_scaling(8.0), "max_position_embeddings": 131072}
