"""Choosing the scheme of an export's packed weights, and keeping to what that scheme's readers can load."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Literal, Protocol

from jax.typing import DTypeLike

from shardax.aliases import Parsed
from shardax.errors import ConfigError, ExportError, ShardaxWarning
from shardax.geometry.box import Shape
from shardax.io.schemes import compressed_tensors
from shardax.io.schemes.registry import WRITABLE
from shardax.io.views.packed_view import PackedView
from shardax.layouts.trees import Leaf
from shardax.planning.porting.transformers_names import unknown_renames
from shardax.planning.scheme_targets import names_of_module, targets_of
from shardax.quant.formats import Format

SchemeName = Literal["compressed-tensors", "mlx"]

_FORMATS = {
    "mlx": "Affine and MXFP4",
    "compressed-tensors": "Int4 and Int8, with or without zero points, and FP8()",
}
_ROUTER = re.compile(r".*\.(gate|router|router\.layer|router\.proj|shared_expert_gate)\.weight")
_NORM = re.compile(r"(.*\.)?\w*norm\.weight")  # with a gain for each head, it is a matrix
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")
_EMBEDDING = re.compile(
    r"(.*\.)?(\w*embed(ding)?s?|embed_(tokens|positions|in)\w*|wte|wpe|shared|relative_attention_bias)"
)
_HEAD = re.compile(r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder)\.weight")
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_WITH_DENSE_HEAD = ("gpt_oss", "qwen3_next")  # in vLLM
_JOINED = [
    re.compile(rf"(.*)\.({names})\.weight")
    for names in (
        r"experts\.\d+\.\w+",
        "q_proj|k_proj|v_proj",
        "gate_proj|up_proj",
        "q_a_proj|kv_a_proj_with_mqa",
        "in_proj_qkv|in_proj_z",
        "in_proj_b|in_proj_a",
    )
]
_HEADS = ("lm_head", "classifier", "score")


class WritableScheme(Protocol):
    """A module of `io.schemes` that can store a weight that was quantized here."""

    def can_store(self, format: Format, parts: Iterable[str]) -> bool:
        """Tells whether it stores a weight in `format` that has these parts."""

    def headers(self, view: PackedView) -> Mapping[str, tuple[Shape, DTypeLike]]:
        """Returns the shape and dtype of each tensor that stores `view`, by the suffix of its key."""

    def config(self, formats: Mapping[str, Format], dense: Iterable[str]) -> dict[str, Parsed]:
        """Returns the entries of config.json for modules in these `formats`, beside the `dense` ones."""


def check_scheme(name: object) -> None:
    """Raises unless `name` is a `scheme` argument."""
    if name is not None and not (isinstance(name, str) and name in WRITABLE):
        raise ConfigError(f"`scheme` is one of {list(WRITABLE)} or None, but got {name!r}.")


def scheme_for(
    packed: Mapping[str, Leaf],
    shapes: Mapping[str, Shape],
    config: Mapping[str, Parsed] | None,
    name: str | None,
    is_for_transformers: bool,
) -> tuple[WritableScheme, dict[str, bool]]:
    """Returns the scheme of this `name`, or else the first that stores the `packed` keys, and the keys it leaves dense.

    Each of those maps to whether it stays dense only because vLLM joins it with a weight of another format.
    `shapes` has every key.
    """
    candidates = list(WRITABLE) if name is None else [name]
    if name is None and is_for_transformers:
        candidates.remove("mlx")
    for candidate in candidates:
        scheme = WRITABLE[candidate]
        dense = _only_read_dense(packed, shapes, config) if scheme is compressed_tensors else {}
        weights = (leaf.value for key, leaf in packed.items() if key not in dense)
        if all(scheme.can_store(weight.format, weight.parts()) for weight in weights):
            return scheme, dense
    formats = sorted({str(leaf.value.format) for leaf in packed.values()})
    if name is not None:
        raise ExportError(
            f"The scheme {name!r} stores {_FORMATS[name]}, but the weights are {formats}, and converting them would "
            "round them again. Quantize the dense weights to one of its formats, or choose the other scheme."
        )
    raise ExportError(
        f"The weights' formats or keys differ from the source's, and no one scheme stores {formats} for its readers. "
        f"scheme='mlx' takes {_FORMATS['mlx']}, compressed-tensors takes {_FORMATS['compressed-tensors']}, and "
        "a path that ends in .gguf takes IQ4. Quantize all weights to one of those, or make them "
        "dense: a tree with sx.dequantize, and a "
        "checkpoint with sx.export(..., dequantize=True) or `shardax convert --dequantize`."
    )


def _only_read_dense(
    packed: Mapping[str, Leaf], shapes: Mapping[str, Shape], config: Mapping[str, Parsed] | None
) -> dict[str, bool]:
    """Lists the `packed` keys that transformers or vLLM would refuse as compressed-tensors, or leave random."""
    if config is None or "model_type" not in config:
        return {}
    has_experts = any(".experts." in key or "_moe." in key for key in shapes)
    has_conv1d = config["model_type"] in _WITH_CONV1D
    # A tied head may be stored too. Older configs leave the setting out if it is true.
    text_config = config.get("text_config") or {}
    is_tied = config.get("tie_word_embeddings", text_config.get("tie_word_embeddings", True))
    has_dense_head = is_tied or config["model_type"] in _WITH_DENSE_HEAD

    def needs_dense(key: str, leaf: Leaf) -> bool:
        return bool(
            len(shapes[key]) != 2
            or leaf.path.endswith("embedding")
            or _EMBEDDING.fullmatch(key.removesuffix(".weight"))
            or _NORM.fullmatch(key)
            or (has_dense_head and _HEAD.fullmatch(key))
            or (has_experts and _ROUTER.fullmatch(key))
            or (".experts." in key and leaf.value.format.has_offsets)  # transformers drops their zero points
            or (has_conv1d and _CONV1D.fullmatch(key))
        )

    dense = {key: False for key, leaf in packed.items() if needs_dense(key, leaf)}
    for keys in joined_by_vllm(shapes):
        formats = {packed[key].value.format if key in packed and key not in dense else None for key in keys}
        if len(formats) > 1:
            dense = {key: True for key in keys if key in packed} | dense
    return dense


def dense_for_readers(formats: Iterable[Format], config: Mapping[str, Parsed]) -> tuple[str, ...]:
    """Returns globs of a decoder's embeddings, routers and head, as far as an export in `formats` has them dense."""
    if not all(compressed_tensors.can_store(format, ()) for format in formats):
        return ()
    globs = ["*.embedding", "*.mlp.gate.kernel", "*.shared_expert_gate.kernel"]
    if config.get("model_type") in _WITH_DENSE_HEAD:
        globs.append("lm_head.kernel")
    return tuple(globs)


def joined_by_vllm(keys: Iterable[str]) -> Iterable[list[str]]:
    """Groups the keys that vLLM loads into one layer, which has one format."""
    groups: dict[tuple[str, int], list[str]] = {}
    for key in keys:
        for number, pattern in enumerate(_JOINED):
            if match := pattern.fullmatch(key):
                groups.setdefault((match[1], number), []).append(key)
                break
    return groups.values()


def needs_dense_error(paths: list[str]) -> ExportError:
    """Returns the error for weights that were quantized here, but that readers take only dense."""
    glob = re.sub(r"[.][0-9]+[.]", ".*.", paths[0])
    return ExportError(
        f"{len(paths)} weights, such as {paths[0]}, were quantized here, but transformers or vLLM read them only "
        "dense, so they would lose precision and save no room. Quantize the dense model with None for them, as in "
        f"{{{glob!r}: None, ...}}, or write all of it dense with sx.dequantize."
    )


def warn_of_dense(keys: list[str]) -> None:
    """Warns of weights that take more space than their format would."""
    warnings.warn(
        f"{len(keys)} weights, such as {keys[0]!r}, are written dense, which takes more room. transformers or vLLM "
        "do not load them packed: they are embeddings, routers, stacks of experts or the like, or share a layer "
        "there with a weight of another format.",
        ShardaxWarning,
        stacklevel=6,
    )


def scheme_config(
    scheme: WritableScheme,
    formats: Mapping[str, Format],
    dense: list[str],
    config: Mapping[str, Parsed] | None,
) -> dict[str, Parsed]:
    """Returns the entries of config.json for modules in `formats`, under every name that a reader gives them."""
    if scheme is not compressed_tensors:
        return scheme.config(formats, dense)
    widths = {format.bits: module for module, format in formats.items() if ".experts." in module}
    if len(widths) > 1 and "model_type" in (config or {}):
        examples = ", ".join(f"{module} has {bits} bits" for bits, module in widths.items())
        raise ExportError(
            f"transformers unpacks all experts in one width, and would misread some of these: {examples}. "
            "Pack all experts alike, or export them dense."
        )
    renamed_type = unknown_renames(config)
    if renamed_type is not None:
        return _config_by_class(formats, dense, renamed_type)
    modules = {*formats, *dense}
    ignored = [name for module in dense for name in names_of_module(module, modules, config)]
    return scheme.config(targets_of(formats, modules, config), ignored)


def _config_by_class(formats: Mapping[str, Format], dense: list[str], model_type: str) -> dict[str, Parsed]:
    """Returns a compressed-tensors config that names classes, for a model whose modules transformers renames."""
    format, *other_formats = set(formats.values())
    dense_layers = [
        module for module in dense if _last_name(module) not in _HEADS and not _EMBEDDING.fullmatch(module)
    ]
    if other_formats or dense_layers:
        obstacle = f"{other_formats[0]} too" if other_formats else f"a dense {dense_layers[0]}"
        raise ExportError(
            f"transformers renames the modules of {model_type!r} as it loads them, so it would not find those that "
            "the config names, and would give them random weights. Only a model whose layers are all in one format "
            f"needs no names, but this has {obstacle}. Pack all layers alike, or export it dense."
        )
    classes = ["Linear"]
    if any(map(_EMBEDDING.fullmatch, formats)):
        classes.append("Embedding")
    packed_names = set(map(_last_name, formats))
    dense_heads = [rf"re:(.*\.)?{head}$" for head in _HEADS if head not in packed_names]
    return compressed_tensors.config(dict.fromkeys(classes, format), dense_heads)


def _last_name(module: str) -> str:
    return module.rpartition(".")[2]
