"""`torch_rules`: where PyTorch keeps the parameters of each stock layer, and in which axes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax.errors import RuleError
from shardax.geometry.box import Shape
from shardax.nn.experts import Experts
from shardax.planning.porting.index_patterns import as_patterns
from shardax.planning.porting.layer_types import ParameterPath, is_stock, parameters_of
from shardax.planning.porting.renames import Renamed, Renames
from shardax.planning.rule_table import wildcards_of
from shardax.planning.rules import Rule, TorchKey, concat, first_of, keys_in, stack, with_keys

_LINEAR = ("Linear", "Dense")
_GENERAL = ("LinearGeneral", "DenseGeneral")
_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm", "BatchNorm")
_OF_NORMS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_QKV = ("query", "key", "value")


def torch_rules(like: Any, rename: Mapping[str, str] | None = None) -> dict[str, Rule]:
    """Returns the rule table that loads a PyTorch checkpoint into a model of stock NNX or Linen layers.

        rules = sx.torch_rules(make_model, rename={"blocks.{i}.fc1": "encoder.layer.{i}.intermediate.dense"})
        model = sx.plan(make_model, "google/vit-base-patch16-224", rules).load()

    Each rule follows from the type of its layer. Any other parameter is taken as it is stored, under its
    own path. Where names do not match, the error of `sx.plan` proposes entries for `rename`.

    Args:
        like: An NNX model or the function that builds it. For Linen, `lambda: net.init(key, inputs)`.
        rename: `{path here: name in PyTorch}`, for a module with all that is under it, or for a parameter.
            `{i}` and `*` are as in a rule table, and the most specific pattern applies. `"attn.q+k+v"`, on
            either side, stands for layers that the other side fuses in this order. An `{i}` on the right
            alone counts the layers of a scan.
    """
    renames = Renames({} if rename is None else rename)
    parameters = parameters_of(like)
    by_name = {parameter.name: parameter for parameter in parameters}
    rules = {parameter.path: _rule(parameter, renames, by_name) for parameter in parameters}
    renames.warn_of_unused({name.rpartition(".")[0] or name for name in by_name})
    return _folded(rules)


@dataclasses.dataclass(frozen=True)
class _Form:
    """A tensor of PyTorch: its `suffix` and `shape`, and the `steps` from it to one layer's parameter."""

    suffix: str
    shape: Shape
    steps: tuple[tuple[str, tuple[Any, ...]], ...] = ()


def _rule(parameter: ParameterPath, renames: Renames, by_name: Mapping[str, ParameterPath]) -> Rule:
    module, _, own = parameter.name.rpartition(".")
    is_known = _form(parameter, 0) is not None
    renamed = renames.of(parameter.name, exactly=is_known)
    of_module = is_known and not renamed.whole
    renamed = _of_module(parameter, renames) if of_module else renamed
    stacked = wildcards_of(renamed.names[0])
    if len(stacked) > len(parameter.shape) or (is_known and _form(parameter, len(stacked)) is None):
        raise RuleError(
            f"`rename` gives {parameter.name} the name {renamed.names[0]!r}, but it is {parameter.shape}, with no "
            f"axis of layers for {{{stacked[-1]}}}. Put that index on both sides."
        )
    form = _form(parameter, len(stacked)) or _Form("", parameter.shape[len(stacked) :])
    suffix = form.suffix if of_module else ""
    collection = parameter.path.removesuffix(parameter.name)

    def source(name: str, suffix: str = suffix, fused: tuple[str, ...] = ()) -> Rule:
        key = TorchKey(_joined(name, suffix), collection, suffix, form.shape)
        if suffix == "running_mean":
            key = dataclasses.replace(key, counter=_joined(name, "num_batches_tracked"))
        if not fused:
            return key
        paths = [_joined(path, own) if of_module else path for path in fused]
        if absent := [path for path in paths if path not in by_name]:
            raise RuleError(
                f"`rename` fuses {parameter.name} with {absent[0]}, which the model does not have."
            )
        forms = (_form(by_name[path], len(stacked)) for path in paths)
        sizes = [
            (f.shape if f else by_name[p].shape[len(stacked) :])[0] for f, p in zip(forms, paths, strict=True)
        ]
        shares = tuple(size // math.gcd(*sizes) for size in sizes)
        whole = dataclasses.replace(key, shape=(sum(sizes), *form.shape[1:]))
        return whole.split(shares, paths.index(parameter.name))

    if len(renamed.names) > 1:
        parts = [TorchKey(_joined(name, suffix), collection, suffix, None) for name in renamed.names]
        sources = [concat(parts)]
    else:
        sources = [source(renamed.names[0], fused=renamed.fused)]
    if of_module and _is_attention(parameter.parent) and not (renamed.whole or renamed.fused):
        # These are the names in torch.nn.MultiheadAttention.
        attention = renamed.names[0].rpartition(".")[0]
        (here, _, role) = module.rpartition(".")
        qkv = tuple(_joined(here, name) for name in _QKV)
        if role in _QKV:
            sources.append(source(attention, f"in_proj_{suffix}", qkv))
            sources += [source(attention, f"{role[0]}_proj_weight")] if suffix == "weight" else []
        elif role == "out":
            sources.append(source(_joined(attention, "out_proj")))
    rules = [dataclasses.replace(rule, steps=rule.steps + form.steps) for rule in sources]
    rule = rules[0] if len(rules) == 1 else first_of(*rules)
    for name in reversed(stacked):
        rule = stack(rule, over=name)
    return rule


def _of_module(parameter: ParameterPath, renames: Renames) -> Renamed:
    """Projections of one attention that are given one name are fused, as query, key and value."""
    module = parameter.name.rpartition(".")[0]
    renamed = renames.of(module)
    (attention, _, role) = module.rpartition(".")
    if renamed.fused or role not in _QKV or not _is_attention(parameter.parent):
        return renamed
    siblings = (_joined(attention, name) for name in _QKV)
    fused = tuple(path for path in siblings if renames.of(path).names == renamed.names)
    return dataclasses.replace(renamed, fused=fused) if len(fused) > 1 else renamed


def _is_attention(layer: Any) -> bool:
    return is_stock(layer, "MultiHeadAttention", "MultiHeadDotProductAttention")


def _form(parameter: ParameterPath, stacked: int) -> _Form | None:
    """Returns the form of a stock layer's parameter without its `stacked` axes, or None if it is no such one."""
    layer = parameter.layer
    own = parameter.name.rpartition(".")[2]
    shape = parameter.shape[stacked:]
    if is_stock(layer, *_NORMS) and own in _OF_NORMS:
        return _Form(_OF_NORMS[own], shape) if shape else None
    if is_stock(layer, "Embed") and own == "embedding":
        return _Form("weight", shape) if len(shape) > 1 else None
    if is_stock(layer, "PReLU") and own == "negative_slope":
        return _Form("weight", (1,), (("reshape", shape),))
    is_convolution = is_stock(layer, "Conv", "ConvTranspose")
    is_linear = is_stock(layer, *_LINEAR, *_GENERAL) or isinstance(layer, Experts)
    if own not in ("kernel", "bias") or not (is_convolution or is_linear):
        return None
    inputs, outputs = _feature_axes(layer)
    if own == "bias":
        flat = (*shape[:-outputs], math.prod(shape[-outputs:]))
        return _Form("bias", flat, (("reshape", shape),) if flat != shape else ()) if shape else None
    if is_convolution:
        return _convolution(layer, shape)
    if (lead := len(shape) - inputs - outputs) < 0:
        return None
    stored = (*shape[:lead], math.prod(shape[-outputs:]), math.prod(shape[lead:-outputs]))
    transposed = ("transpose", (*range(lead), lead + 1, lead) if lead else ())
    return _Form("weight", stored, (transposed, *([("reshape", shape)] if inputs + outputs > 2 else [])))


def _feature_axes(layer: Any) -> tuple[int, int]:
    """Returns how many of the kernel's axes are inputs, and how many outputs."""
    if not is_stock(layer, *_GENERAL):
        return 1, 1
    return np.size(layer.axis), np.size(layer.features if hasattr(layer, "features") else layer.out_features)


def _convolution(layer: Any, shape: Shape) -> _Form | None:
    """PyTorch has `[out, in / groups, *window]`, and for a transposed one `[in, out, *window]`."""
    window = np.size(layer.kernel_size)
    if (lead := len(shape) - window - 2) < 0:
        return None
    # Without `transpose_kernel` Flax correlates with the kernel as it is, where PyTorch mirrors it.
    mirrored = is_stock(layer, "ConvTranspose") and not layer.transpose_kernel
    channels = (lead, lead + 1) if mirrored else (lead + 1, lead)
    order = (*range(lead), *range(lead + 2, len(shape)), *channels)
    steps: list[tuple[str, tuple[Any, ...]]] = [("transpose", order)]
    if mirrored:
        steps.append(("__getitem__", ((slice(None),) * lead + (slice(None, None, -1),) * window,)))
    return _Form("weight", tuple(shape[order.index(axis)] for axis in range(len(shape))), tuple(steps))


def _joined(module: str, name: str) -> str:
    return ".".join(filter(None, (module, name)))


def _folded(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Returns one rule for all layers, where theirs differ only in the layer's index."""

    def names(rule: Rule) -> list[str]:
        return [name for key in keys_in(rule) for name in (key.pattern, key.counter) if name is not None]

    def with_names(rule: Rule, names: list[str]) -> Rule:
        take = functools.partial(next, iter(names))
        return with_keys(
            rule, lambda key: dataclasses.replace(key, pattern=take(), counter=key.counter and take())
        )

    def rest(rule: Rule) -> Rule:
        return with_names(rule, ["name"] * len(names(rule)))

    rows = [(path, names(rule), rest(rule)) for path, rule in rules.items()]
    return {pattern: with_names(rule, keys) for pattern, keys, rule in as_patterns(rows)}
