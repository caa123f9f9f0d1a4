"""Putting adapters' matrices into the layers of a model, each in the layout of its layer's kernel."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.layouts.derived import current_splits, laid_out
from shardax.layouts.device_casts import narrowed
from shardax.layouts.features import AxisNames, kernel_shape
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.placement import Splits
from shardax.layouts.trees import copy_of
from shardax.nn.adapter import DoRA, LoRA
from shardax.nn.decoded import ReadsAdapters
from shardax.nn.experts import Experts
from shardax.nn.linen_boxes import Adapted
from shardax.nn.sites import Site, linen_nodes, sites_of, with_nodes
from shardax.nn.stock_layers import adopt, mix_in

Model = TypeVar("Model")


def with_adapters(
    model: Model,
    adapters: Mapping[str, tuple[LeafValue, LeafValue, float]],
    dropout: float = 0.0,
    rngs: nnx.Rngs | None = None,
    attends: bool = True,
    magnitudes: Mapping[str, ArrayLike] | None = None,
) -> Model:
    """Returns a new model with `{layer path: (a, b, scale)}`, each laid out as its layer's kernel is.

    `attends` says whether an embedding's adapter applies to its use as a tied head too. Without `rngs`, the
    `dropout` is only noted. The layers that have `magnitudes` get DoRA.
    """
    adapted = copy_of(model)
    sites = sites_of(adapted)
    nodes = linen_nodes(adapted)
    for path in adapters:
        if _is_taken(sites[path]):
            raise ConfigError(f"{path} has an adapter already. Merge it first, or start from the base model.")
    boxes = {}
    for path, (a, b, scale) in adapters.items():
        site = sites[path]
        magnitude = (magnitudes or {}).get(path)
        if magnitude is not None:
            _check_takes_dora(site)
        a = jnp.asarray(narrowed(a, f"The adapter of {path}"))
        b = jnp.asarray(narrowed(b, f"The adapter of {path}"))
        requested_rate = dropout if site.kind == "linear" else 0.0
        rate = 0.0 if rngs is None else requested_rate
        idle_rate = requested_rate if rngs is None else 0.0
        if nodes is not None:
            a, b = _laid_out_matrices(site, a, b)
            boxes[site.keys] = Adapted(nodes[site.keys], a, b, float(scale), rate, attends, idle_rate)
            continue
        _, axes = _matrix_layout(site)
        adapter_type = LoRA if magnitude is None else DoRA
        adapter = adapter_type(a, b, scale, axes, _dropout(site, rate, rngs) if rate else None, attends)
        if magnitude is not None:
            adapter.magnitude = _laid_out_magnitude(site, magnitude)
        if idle_rate:
            adapter.idle_dropout = idle_rate
        adapter.a, adapter.b = _laid_out_matrices(site, adapter.a, adapter.b)
        _attach(site, adapter)
    return adapted if nodes is None else with_nodes(adapted, boxes)


def _laid_out_matrices(site: Site, a: Tree, b: Tree) -> tuple[Tree, Tree]:
    """Returns `a` split as the site's inputs are, and `b` as its outputs are."""
    (*leading, inputs, outputs), _ = _matrix_layout(site)
    a = laid_out(a, site.weight, (*leading, inputs, ()))
    b = laid_out(b, site.weight, (*leading, (), outputs))
    return a, b


def _laid_out_magnitude(site: Site, magnitude: ArrayLike) -> nnx.LoRAParam:
    (*leading, _, outputs), axes = _matrix_layout(site)
    variable = nnx.LoRAParam(jnp.asarray(magnitude), axes=(*axes[:-2], axes[-1]))
    return laid_out(variable, site.weight, (*leading, outputs))


def _attach(site: Site, adapter: LoRA) -> None:
    """Gives the site's module its adapter, and a class that applies it."""
    setattr(site.layer, site.attribute, nnx.data(adapter))
    if site.kind == "custom":
        mix_in(site.layer, ReadsAdapters)
    else:
        adopt(site.layer)


def _check_takes_dora(site: Site) -> None:
    if site.layer is None or site.kind != "linear":
        kind = "in Linen's variables" if site.layer is None else f"a layer of the kind {site.kind!r}"
        raise ConfigError(
            f"DoRA is implemented for the linear layers and experts of NNX, but {site.path} is {kind}. Leave it out "
            "of the targets, or merge an adapter that has it with PEFT."
        )


def _is_taken(site: Site) -> bool:
    return site.adapter is not None or hasattr(site.layer, site.attribute)


def _dropout(site: Site, rate: float, rngs: nnx.Rngs | None) -> nnx.Dropout:
    """Returns an adapter's dropout. A stack of layers gets a stream for each, which a scan slices with the weights."""
    dropout: Any = nnx.Dropout(rate, rngs=rngs)
    axes_of_one_layer = 3 if isinstance(site.layer, Experts) else 2
    layers = site.shape[:-axes_of_one_layer]
    if layers:
        key = dropout.rngs.key
        count = dropout.rngs.count
        key.set_value(jax.random.split(key.get_value(), layers))
        count.set_value(jnp.zeros(layers, count.get_value().dtype))
    return dropout


def _matrix_layout(site: Site) -> tuple[Splits, AxisNames]:
    """Returns the mesh axes that split the weight as a matrix, and the names of its axes."""
    splits = current_splits(site.weight)
    axes = site.weight.axes or (None,) * len(kernel_shape(site.weight.value))
    if site.features is not None:
        axes = site.features.matrix_names(axes)
        splits = splits if len(splits) == len(site.shape) else site.features.matrix_splits(splits)
    if site.kind == "embedding":  # so that each device can look up any token
        return (*splits[:-2], (), splits[-1]), (*axes[:-2], None, axes[-1])
    return splits, axes
