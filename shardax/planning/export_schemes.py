"""Choosing the scheme of an export's packed weights, and keeping to what that scheme's readers read rightly."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

from shardax.errors import ConfigError, ExportError, ShardaxWarning
from shardax.io.schemes import compressed_tensors
from shardax.io.schemes.registry import WRITABLE
from shardax.io.views.view import View
from shardax.planning.porting.transformers_names import loaded_names, unknown_renames
from shardax.quant.formats import Format
from shardax.quant.packed import PackedArray

SchemeName = Literal["compressed-tensors", "mlx"]

_FORMATS = {"mlx": "Affine and MXFP4", "compressed-tensors": "Int4 and Int8"}
_ROUTER = re.compile(r".*\.(gate|router|router\.layer)\.weight")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")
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
    scheme: Any, packed: Collection[str], stored: Mapping[str, View], config: Mapping[str, Any] | None
) -> list[str]:
    """The `packed` keys that transformers would give random weights, as it unpacks only linears and embeddings."""
    if scheme is not compressed_tensors or "model_type" not in (config or {}):
        return []
    has_experts = any(".experts." in key or "_moe." in key for key in stored)
    has_conv1d = (config or {})["model_type"] in _WITH_CONV1D
    return [
        key
        for key in packed
        if stored[key].ndim != 2
        or (has_experts and _ROUTER.fullmatch(key))
        or (has_conv1d and _CONV1D.fullmatch(key))
    ]


def warn_of_dense(keys: list[str]) -> None:
    """Tells the user of `only_read_dense`."""
    warnings.warn(
        f"{len(keys)} weights, such as {keys[0]!r}, are written dense. They are routers, stacks of experts or Conv1D "
        "layers, to which transformers would give random weights if they were compressed-tensors.",
        ShardaxWarning,
        stacklevel=6,
    )


def scheme_config(
    scheme: Any, formats: Mapping[str, Format], dense: list[str], config: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The entries of config.json for modules in `formats`, under every name that a reader gives them."""
    if scheme is not compressed_tensors:
        return scheme.config(formats, dense)
    if (kind := unknown_renames(config)) is None:
        names = {name: format for module, format in formats.items() for name in loaded_names(module, config)}
        return scheme.config(names, [name for module in dense for name in loaded_names(module, config)])
    # Classes are the same under any name.
    format, *others = set(formats.values())
    named = [module for module in dense if module.rpartition(".")[2] not in _HEADS]
    if others or named:
        raise ExportError(
            f"transformers renames the modules of {kind!r} as it loads them, so it would not find those that the "
            "config names, and would give them random weights. Only a model whose layers are all in one format needs "
            f"no names, but this has {f'{others[0]} too' if others else f'a dense {named[0]}'}. Pack all layers "
            "alike, or export it dense."
        )
    heads = [head for head in _HEADS if not any(module.rpartition(".")[2] == head for module in formats)]
    return scheme.config(
        dict.fromkeys(("Linear", "Embedding"), format), [rf"re:(.*\.)?{head}$" for head in heads]
    )
