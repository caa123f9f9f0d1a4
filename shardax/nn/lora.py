"""Low-rank adapters on any layer, dense or packed, in any layout."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from shardax.errors import ConfigError
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.derived import current_splits, kernel_like, laid_out, reshaped
from shardax.layouts.device_casts import narrowed, refuse_overflow
from shardax.layouts.features import kernel_shape
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import copy_of, dotted, flatten, leaf_of
from shardax.nn.adapter import EXTRAS, MERGED_EXTRAS, DoRA, LoRA, adapter_of, rescaled, summed, widened
from shardax.nn.decoded import ReadsAdapters
from shardax.nn.experts import Experts
from shardax.nn.linen_boxes import Adapted, Replaced
from shardax.nn.lora_targets import matching_sites, weights_under
from shardax.nn.saved_modules import own_weights, settle, with_own_weights
from shardax.nn.sites import Site, linen_nodes, sites_of, with_nodes
from shardax.nn.stock_layers import adopt, mix_in
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray

Model = TypeVar("Model")


def add_lora(
    model: Model,
    targets: str | Sequence[str],
    *,
    rank: int,
    alpha: float | None = None,
    dropout: float = 0.0,
    dora: bool = False,
    modules_to_save: str | Sequence[str] = (),
    dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> Model:
    """Returns a new model with an adapter on each layer that `targets` match. It shares the weights.

        model = sx.nn.add_lora(model, ["*.q_proj", "*.v_proj"], rank=8, rngs=nnx.Rngs(0))
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, batch)

    The adapters start at zero and take the layout of their layer's kernel. In Linen's variables they are
    the leaves `"*.lora_*"`.

    Args:
        model: An NNX module, or Linen's variables.
        targets: Globs over the dotted paths of layers, or of a custom module's weights. "*" is all of them.
        rank: The inner size of each adapter.
        alpha: The correction is scaled by `alpha / rank`. None is `rank`.
        dropout: The share of each adapter's inputs that is dropped, until `model.eval()`.
        dora: Whether the length of each column of a kernel is trained too, as in DoRA. For NNX's linear layers.
        modules_to_save: Globs of modules, such as a head, that are trained and saved whole with the adapters.
        dtype: Of the adapters' weights.
        rngs: Gives the adapters their values from its `params` stream, and their keys from `dropout`.
    """
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ConfigError(f"A LoRA rank must be an integer of at least 1, but is {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ConfigError(f"LoRA's alpha must be a positive number, but is {alpha!r}.")
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) < 1):
        raise ConfigError(f"LoRA's dropout must be at least 0 and below 1, but is {dropout!r}.")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ConfigError(f"LoRA's dtype must be a float dtype such as float32, but is {dtype!r}.")
    if not isinstance(rngs, nnx.Rngs):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but is {rngs!r}.")
    sites = sites_of(model)
    saved = weights_under(model, modules_to_save)

    adapters = {}
    for path in matching_sites(sites, targets):
        if dotted(sites[path].keys) in saved:
            continue
        _check_custom(sites[path], dropout)
        a, b = _initial_matrices(sites[path], rank, dtype, rngs)
        adapters[path] = a, b, float(alpha or rank) / rank
    magnitudes = {path: column_lengths(sites[path]).astype(dtype) for path in adapters if dora}
    adapted = with_adapters(model, adapters, float(dropout), rngs, magnitudes=magnitudes)
    return with_own_weights(adapted, dict.fromkeys(saved)) if saved else adapted


def merge_lora(model: Model) -> Model:
    """Returns a new model with each adapter added into its layer's kernel, which keeps its layout and dtype.

    A packed kernel comes out dense, as packing it again would round the adapter away. `sx.quantize` can.
    """
    merged = copy_of(model)
    adapted = _adapted(merged, "merge")
    if (nodes := linen_nodes(merged)) is not None:
        values = {keys: node.lora_value for keys, node in nodes.items() if isinstance(node, Replaced)}
        values |= {site.keys: _merged_weight(site, path) for path, site in adapted.items()}
        return with_nodes(
            merged, {keys: flatten(nodes[keys].base)[1]([value]) for keys, value in values.items()}
        )
    for path, site in adapted.items():
        # A new Variable, so that a layer that shared the kernel but not the adapter keeps the old values.
        rebuild = flatten(nnx.Param(np.zeros(()), axes=site.weight.axes))[1]
        delattr(site.layer, site.attribute)
        setattr(site.layer, site.keys[-1], rebuild([_merged_weight(site, path)]))
    settle(merged, original=False)
    if hasattr(merged, EXTRAS):
        setattr(merged, MERGED_EXTRAS, (*getattr(merged, MERGED_EXTRAS, ()), getattr(merged, EXTRAS)))
        delattr(merged, EXTRAS)
    return copy_of(merged)  # whose layers learn their new flat shapes


def without_lora(model: Model) -> Model:
    """Returns the model without its adapters, over the same Variables: the reference of DPO or of a KL penalty.

        def loss_fn(model, batch):
            reference = sx.nn.without_lora(model)

    It costs no memory. Made inside the step it is safe from donation; made outside, it is so under
    `nnx.jit`, which writes the results back into those Variables.
    """
    if (nodes := linen_nodes(model)) is not None:
        _adapted(model, "leave out")
        return with_nodes(
            model, {k: node.base for k, node in nodes.items() if isinstance(node, Adapted | Replaced)}
        )
    base = nnx.clone(model, variables=False, graph=True)
    for site in _adapted(base, "leave out").values():
        delattr(site.layer, site.attribute)
    settle(base, original=True)
    if hasattr(base, EXTRAS):
        delattr(base, EXTRAS)
    return base


def dense_kernel(layer: Any) -> jax.Array:
    """Returns the matrix that a linear layer multiplies by, whether it is packed or adapted or not."""
    kernel = layer.kernel.get_value()
    adapter = adapter_of(layer)
    if adapter is not None:
        return adapter.merged(kernel).astype(kernel.dtype)
    return dequantize(kernel) if isinstance(kernel, PackedArray) else kernel


def column_lengths(site: Site) -> jax.Array:
    """Returns the length of each column of the site's matrix with its adapter, `[..., out]`: DoRA's magnitude."""
    if is_abstract(site.weight.value):
        return jnp.ones((*site.shape[:-2], site.shape[-1]))
    if isinstance(site.adapter, DoRA):
        return gathered(leaf_of(site.adapter.magnitude).value)
    matrix = _matrix_of(site)
    with without_mesh():
        return jnp.linalg.norm(matrix, axis=-2)


def with_adapters(
    model: Model,
    adapters: Mapping[str, tuple[Any, Any, float]],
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
    if taken := [path for path in adapters if _is_taken(sites[path])]:
        raise ConfigError(f"{taken[0]} has an adapter already. Merge it first, or start from the base model.")
    boxes = {}
    for path, (a, b, scale) in adapters.items():
        site = sites[path]
        magnitude = (magnitudes or {}).get(path)
        if magnitude is not None:
            _check_takes_dora(site)
        a, b = (jnp.asarray(narrowed(matrix, f"The adapter of {path}")) for matrix in (a, b))
        (*leading, inputs, outputs), axes = _matrix_layout(site)
        rate = dropout if site.kind == "linear" else 0.0
        idle_rate = 0.0
        if rngs is None:
            idle_rate = rate
            rate = 0.0
        if nodes is None:
            kind = LoRA if magnitude is None else DoRA
            lora = kind(a, b, scale, axes, _dropout(site, rate, rngs) if rate else None, attends)
            if magnitude is not None:
                lengths = nnx.LoRAParam(jnp.asarray(magnitude), axes=(*axes[:-2], axes[-1]))
                lora.magnitude = laid_out(lengths, site.weight, (*leading, outputs))
            if idle_rate:
                lora.idle_dropout = idle_rate
            a = lora.a
            b = lora.b
        a = laid_out(a, site.weight, (*leading, inputs, ()))
        b = laid_out(b, site.weight, (*leading, (), outputs))
        if nodes is None:
            lora.a = a
            lora.b = b
            setattr(site.layer, site.attribute, nnx.data(lora))
            if site.kind == "custom":
                mix_in(site.layer, ReadsAdapters)
            else:
                adopt(site.layer)
        else:
            boxes[site.keys] = Adapted(nodes[site.keys], a, b, float(scale), rate, attends, idle_rate)
    return adapted if nodes is None else with_nodes(adapted, boxes)


def _initial_matrices(site: Site, rank: int, dtype: DTypeLike, rngs: nnx.Rngs) -> tuple[jax.Array, jax.Array]:
    """Returns `a` and `b` as PEFT starts them."""
    *leading, inputs, outputs = site.shape
    of_a = (*leading, inputs, rank)
    of_b = (*leading, rank, outputs)
    if site.kind == "embedding":
        return jnp.zeros(of_a, dtype), jax.random.normal(rngs.params(), of_b, dtype)
    bound = inputs**-0.5
    return jax.random.uniform(rngs.params(), of_a, dtype, -bound, bound), jnp.zeros(of_b, dtype)


def _check_custom(site: Site, dropout: float) -> None:
    if isinstance(site.layer, nnx.List | nnx.Dict):
        raise ConfigError(
            f"{site.path} is an item of an {type(site.layer).__name__}, which has no place for its adapter. Make it "
            "an attribute of a module, or leave it out of the targets."
        )
    if dropout and site.kind == "custom":
        raise ConfigError(
            f"{site.path} is the weight of a custom module, whose inputs no adapter sees. Adapt it in a call of "
            "its own, without dropout."
        )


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
    """A stack of layers gets a stream for each, so that a scan can part it as it parts the weights."""
    dropout: Any = nnx.Dropout(rate, rngs=rngs)
    if layers := site.shape[: -3 if isinstance(site.layer, Experts) else -2]:
        key = dropout.rngs.key
        count = dropout.rngs.count
        key.set_value(jax.random.split(key.get_value(), layers))
        count.set_value(jnp.zeros(layers, count.get_value().dtype))
    return dropout


def _matrix_layout(site: Site) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns the mesh axes that split the weight as a matrix, and the names of its axes."""
    splits = current_splits(site.weight)
    axes = site.weight.axes or (None,) * len(kernel_shape(site.weight.value))
    if site.features is not None:
        axes = site.features.matrix_names(axes)
        splits = splits if len(splits) == len(site.shape) else site.features.matrix_splits(splits)
    if site.kind == "embedding":  # so that each device can look up any token
        return (*splits[:-2], (), splits[-1]), (*axes[:-2], None, axes[-1])
    return splits, axes


def _adapted(model: Any, job: str) -> dict[str, Site]:
    adapted = {path: site for path, site in sites_of(model).items() if site.adapter is not None}
    if not adapted and not own_weights(model):
        raise ConfigError(f"The model has no adapter to {job}. Add or load one first.")
    return adapted


def _merged_weight(site: Site, path: str) -> Any:
    """Returns the dense sum of the weight and its adapter, lying as the weight does."""
    if is_abstract(site.weight.value):
        raise ConfigError(f"Merging needs real weights, but {path} has only shapes. Load them first.")
    matrix = _matrix_of(site)
    with without_mesh():
        dense = refuse_overflow(matrix.astype(site.weight.dtype), f"{path}, merged,")
        dense = reshaped(dense, kernel_shape(site.weight.value))
    return kernel_like(dense, site.weight)


def _matrix_of(site: Site) -> jax.Array:
    """Returns the dense float32 matrix of a site in any layout, with its adapter if it has one."""
    weight = gathered(site.weight.value)
    matrices = None if site.adapter is None else [gathered(matrix) for matrix in site.matrices]
    magnitude = column_lengths(site) if isinstance(site.adapter, DoRA) else None
    with without_mesh():
        if site.features is not None and weight.shape != site.shape:
            weight = reshaped(widened(weight), site.shape)
        if matrices is None:
            return widened(weight)
        matrix = summed(weight, *matrices, site.adapter.scale)
        return matrix if magnitude is None else rescaled(matrix, magnitude)
