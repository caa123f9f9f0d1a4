"""Choosing the scheme of an export's packed weights, and keeping to what that scheme's readers read rightly."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

from shardax.errors import ConfigError, ExportError, ShardaxWarning
from shardax.io.schemes import compressed_tensors
from shardax.io.schemes.registry import WRITABLE
from shardax.io.views.view import View
from shardax.layouts.trees import Leaf
from shardax.planning.porting.transformers_names import loaded_names, unknown_renames
from shardax.quant.formats import Format, Int4
from shardax.quant.packed import PackedArray

SchemeName = Literal["compressed-tensors", "mlx"]

_FORMATS = {"mlx": "Affine and MXFP4", "compressed-tensors": "Int4 and Int8"}
_ROUTER = re.compile(r".*\.(gate|router|router\.layer)\.weight")
_NORM = re.compile(r"(.*\.)?\w*norm\.weight")  # with a gain for each head, it is a matrix
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")
_EMBEDDING = re.compile(
    r"(.*\.)?(\w*embed(ding)?s?|embed_(tokens|positions|in)\w*|wte|wpe|shared|relative_attention_bias)"
)
_TIED_HEAD = re.compile(r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder)\.weight")
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_HEADS = ("lm_head", "classifier", "score")


def check_scheme(name: Any) -> None:
    """Raises unless `name` is a `scheme` argument."""
    if name is not None and not (isinstance(name, str) and name in WRITABLE):
        raise ConfigError(f"`scheme` is one of {list(WRITABLE)} or None, but got {name!r}.")


def scheme_for(weights: Collection[PackedArray], name: str | None) -> Any:
    """The scheme of this name, or the first that stores all `weights`."""
    for scheme in WRITABLE.values() if name is None else [WRITABLE[name]]:
        if all(scheme.can_store(weight.format, weight.parts()) for weight in weights):
            return scheme
    formats = sorted({str(weight.format) for weight in weights})
    if name is not None:
        raise ExportError(
            f"The scheme {name!r} stores {_FORMATS[name]}, but the weights are {formats}, and converting them would "
            "round them again. Quantize the dense weights to one of its formats, or choose the other scheme."
        )
    raise ExportError(
        f"The weights' formats or keys differ from the source's, and no one scheme stores {formats}. "
        f"MLX takes {_FORMATS['mlx']}, compressed-tensors takes {_FORMATS['compressed-tensors']}; "
        "quantize all weights to one of those, or make them dense: a tree with sx.dequantize, and a "
        "checkpoint with sx.export(..., dequantize=True) or `shardax convert --dequantize`."
    )


def only_read_dense(
    scheme: Any,
    is_asked_for: bool,
    packed: Mapping[str, Leaf],
    stored: Mapping[str, View],
    config: Mapping[str, Any] | None,
) -> list[str]:
    """The `packed` keys that transformers cannot load, as it unpacks only linear modules.

    It gives most of them random weights. At a packed embedding it stops, so by default an int8 one stays packed.
    """
    if scheme is not compressed_tensors or "model_type" not in (config or {}):
        return []
    has_experts = any(".experts." in key or "_moe." in key for key in stored)
    has_conv1d = (config or {})["model_type"] in _WITH_CONV1D
    # A tied head may be stored too. Older configs leave the setting out if it is true.
    is_tied = (config or {}).get("tie_word_embeddings", True)

    def is_unread(key: str, leaf: Leaf) -> bool:
        is_embedding = leaf.path.endswith("embedding") or _EMBEDDING.fullmatch(key.removesuffix(".weight"))
        if is_embedding or (is_tied and _TIED_HEAD.fullmatch(key)):
            return is_asked_for or isinstance(leaf.value.format, Int4)
        return bool(
            stored[key].ndim != 2
            or _NORM.fullmatch(key)
            or (has_experts and _ROUTER.fullmatch(key))
            or (has_conv1d and _CONV1D.fullmatch(key))
        )

    return [key for key, leaf in packed.items() if is_unread(key, leaf)]


def warn_of_dense(keys: list[str]) -> None:
    """Tells the user of `only_read_dense`."""
    warnings.warn(
        f"{len(keys)} weights, such as {keys[0]!r}, are written dense. They are embeddings, tied heads, routers, "
        "norms, stacks of experts or Conv1D layers, which transformers does not load as compressed-tensors.",
        ShardaxWarning,
        stacklevel=6,
    )


def _targets(formats: Mapping[str, Format], config: Mapping[str, Any] | None) -> dict[str, Format]:
    """One pattern for each format, as a reader warns of each target that it misses, and the names it cannot replace."""
    if "model_type" not in (config or {}):
        return dict(formats)
    names = {module: loaded_names(module, config) for module in formats}
    patterns = {
        _any_loading(
            {name for module in formats if formats[module] == format for name in names[module]}
        ): format
        for format in dict.fromkeys(formats.values())
    }
    has_parts = any(isinstance(part, Mapping) and "model_type" in part for part in (config or {}).values())
    # A name goes before any pattern. vLLM translates only names, and has its own for a model of several parts.
    named = {
        module: format
        for module, format in formats.items()
        if (has_parts and len(names[module]) == 1) or sum(bool(re.match(p, module)) for p in patterns) > 1
    }
    return named | {f"re:{pattern}": format for pattern, format in patterns.items()}


def _any_loading(names: set[str]) -> str:
    """A pattern for `names`, also where transformers adds the base model's prefix for a head, or drops it for none."""
    bases = {name.partition(".")[0] for name in names if re.search(r"\..+\.\d+\.", name)}
    bare = {rest for base, _, rest in (name.partition(".") for name in names) if base in bases and rest}
    pattern = _either([rf"(\w+\.)?{_one_of(names)}", *([_one_of(bare)] if bare else [])])
    # transformers reads routed experts in the format of the first pattern that has this word.
    return pattern.replace("_experts", "_expert[s]")


def _one_of(names: set[str]) -> str:
    """A pattern for exactly `names`, which gives what several layers have in common once."""
    rests: dict[str, set[str]] = {}
    for name in sorted(names):
        step, _, rest = name.partition(".")
        rests.setdefault(step, set()).add(rest)
    steps: dict[str, list[str]] = {}
    for step, own in rests.items():
        deeper = [rf"\.{_one_of(own - {''})}"] if own - {""} else []
        steps.setdefault(_either(["$"] * ("" in own) + deeper), []).append(re.escape(step))
    return _either([_either(alike) + after for after, alike in steps.items()])


def _either(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"


def scheme_config(
    scheme: Any, formats: Mapping[str, Format], dense: list[str], config: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The entries of config.json for modules in `formats`, under every name that a reader gives them."""
    if scheme is not compressed_tensors:
        return scheme.config(formats, dense)
    widths = {format.bits: module for module, format in formats.items() if ".experts." in module}
    if len(widths) > 1 and "model_type" in (config or {}):
        raise ExportError(
            "transformers unpacks all experts in one width, and would misread some of these: "
            f"{', '.join(f'{module} has {bits} bits' for bits, module in widths.items())}. "
            "Pack all experts alike, or export them dense."
        )
    if (kind := unknown_renames(config)) is None:
        ignored = [name for module in dense for name in loaded_names(module, config)]
        return scheme.config(_targets(formats, config), ignored)
    # Classes are the same under any name.
    format, *others = set(formats.values())
    named = [m for m in dense if m.rpartition(".")[2] not in _HEADS and not _EMBEDDING.fullmatch(m)]
    classes = ["Linear", *["Embedding"] * any(map(_EMBEDDING.fullmatch, formats))]
    if others or named:
        raise ExportError(
            f"transformers renames the modules of {kind!r} as it loads them, so it would not find those that the "
            "config names, and would give them random weights. Only a model whose layers are all in one format needs "
            f"no names, but this has {f'{others[0]} too' if others else f'a dense {named[0]}'}. Pack all layers "
            "alike, or export it dense."
        )
    heads = [head for head in _HEADS if not any(module.rpartition(".")[2] == head for module in formats)]
    return scheme.config(dict.fromkeys(classes, format), [rf"re:(.*\.)?{head}$" for head in heads])
