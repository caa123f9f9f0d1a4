"""Training with the large products in FP8."""

from collections.abc import Sequence
from typing import TypeVar

import jax
from flax import nnx

from shardax.errors import ConfigError
from shardax.kernels.fp8_product import fp8_dot_general
from shardax.nn.lora_targets import matching_sites
from shardax.nn.sites import Site, sites_of
from shardax.quant.packed import PackedArray

Model = TypeVar("Model", bound=nnx.Module)


def with_fp8(model: Model, targets: str | Sequence[str] | None = None) -> Model:
    """Returns the model with its linear layers multiplying in FP8, forwards and backwards, over the same Variables.

        model = sx.nn.with_fp8(model)

    Weights, gradients and checkpoints keep their dtypes. Packed layers, experts and adapters stay as they are.

    Args:
        model: An NNX module with `nnx.Linear` or `nnx.LinearGeneral` layers.
        targets: Globs of those layers. By default it takes all but the ones that their module lists in its
            `precise_layers`, as the built-in models do with their heads and routers.
    """
    if not isinstance(model, nnx.Module):
        raise ConfigError(f"with_fp8 takes an NNX module, but got a {type(model).__name__}.")
    copy = nnx.clone(model, variables=False, graph=True)
    sites = {path: site for path, site in sites_of(copy).items() if _is_dense_linear(site)}
    if targets is None:
        precise = _precise_layers(copy)
        chosen = [site for site in sites.values() if site.layer not in precise]
    else:
        chosen = [sites[path] for path in matching_sites(sites, targets, "dense linear layer")]
    if not chosen:
        raise ConfigError(
            "The model has no dense nnx.Linear or nnx.LinearGeneral to multiply in FP8. "
            "If its weights are packed, unpack them with sx.dequantize."
        )
    for site in chosen:
        if site.layer.dot_general not in (None, jax.lax.dot_general, fp8_dot_general):
            raise ConfigError(
                f"The layer {site.path} has a dot_general of its own, which FP8 would replace. "
                "Name the other layers in targets=."
            )
        site.layer.dot_general = fp8_dot_general
    return copy


def _is_dense_linear(site: Site) -> bool:
    is_linear = isinstance(site.layer, nnx.Linear | nnx.LinearGeneral)
    return is_linear and not isinstance(site.layer.kernel.get_value(), PackedArray)


def _precise_layers(model: nnx.Module) -> list[object]:
    """Returns the layers that the model's modules name in their `precise_layers`."""
    layers = []
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module):
            layers += [getattr(node, name, None) for name in getattr(node, "precise_layers", ())]
    return layers
