"""Low-rank adapters on any layer, dense or packed, in any layout."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.derived import kernel_like, reshaped
from shardax.layouts.device_casts import refuse_overflow
from shardax.layouts.features import kernel_shape
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import copy_of, dotted, leaf_of, with_value
from shardax.nn.adapter import EXTRAS, MERGED_EXTRAS, DoRA, adapter_of, rescaled, summed, widened
from shardax.nn.attachment import with_adapters
from shardax.nn.experts import Experts
from shardax.nn.linen_boxes import Adapted, Replaced
from shardax.nn.lora_targets import matching_sites, weights_under
from shardax.nn.saved_modules import own_weights, resolve_saved_modules, with_own_weights
from shardax.nn.sites import Site, linen_nodes, sites_of, with_nodes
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
        alpha: The correction is scaled by `alpha / rank`. The default is `rank`.
        dropout: The share of each adapter's inputs that is dropped, until `model.eval()`.
        dora: Whether the length of each column of a kernel is trained too, as in DoRA. For NNX's linear layers.
        modules_to_save: Globs of modules, such as a head, that are trained and saved whole with the adapters.
        dtype: The dtype of the adapters' weights.
        rngs: Gives the adapters their values from its `params` stream, and their keys from `dropout`.
    """
    _check_settings(rank, alpha, dropout, dtype, rngs)
    sites = sites_of(model)
    saved = weights_under(model, modules_to_save)

    adapters = {}
    for path in matching_sites(sites, targets):
        if dotted(sites[path].keys) in saved:
            continue
        _check_custom(sites[path], dropout)
        a, b = _initial_matrices(sites[path], rank, dtype, rngs)
        adapters[path] = a, b, float(alpha or rank) / rank
    magnitudes = None
    if dora:
        magnitudes = {path: column_lengths(sites[path]).astype(dtype) for path in adapters}
    adapted = with_adapters(model, adapters, float(dropout), rngs, magnitudes=magnitudes)
    return with_own_weights(adapted, dict.fromkeys(saved)) if saved else adapted


def merge_lora(model: Model) -> Model:
    """Returns a new model with each adapter added into its layer's kernel, which keeps its layout and dtype.

    A packed kernel comes out dense, as packing it again would round the adapter away. To pack it anyway, call
    `sx.quantize` on the result.
    """
    merged = copy_of(model)
    adapted = _adapted_sites(merged, "merge")
    nodes = linen_nodes(merged)
    if nodes is not None:
        values = {keys: node.lora_value for keys, node in nodes.items() if isinstance(node, Replaced)}
        values |= {site.keys: _merged_weight(site, path) for path, site in adapted.items()}
        return with_nodes(
            merged, {keys: with_value(nodes[keys].base, value) for keys, value in values.items()}
        )
    for path, site in adapted.items():
        # A new Variable, so that a layer that shared the kernel but not the adapter keeps the old values.
        like = nnx.Param(np.zeros(()), axes=site.weight.axes)
        delattr(site.layer, site.attribute)
        setattr(site.layer, site.keys[-1], with_value(like, _merged_weight(site, path)))
    resolve_saved_modules(merged, original=False)
    if hasattr(merged, EXTRAS):
        setattr(merged, MERGED_EXTRAS, (*getattr(merged, MERGED_EXTRAS, ()), getattr(merged, EXTRAS)))
        delattr(merged, EXTRAS)
    return copy_of(merged)  # whose layers learn their new flat shapes


def without_lora(model: Model) -> Model:
    """Returns the model without its adapters, over the same Variables: the reference of DPO or of a KL penalty.

        def loss_fn(model, batch):
            reference = sx.nn.without_lora(model)

    It costs no memory. Made inside the step, it is safe from donation. Made outside, it is safe only under
    `nnx.jit`, which writes the results back into those Variables.
    """
    nodes = linen_nodes(model)
    if nodes is not None:
        _adapted_sites(model, "leave out")
        return with_nodes(
            model, {keys: node.base for keys, node in nodes.items() if isinstance(node, Adapted | Replaced)}
        )
    base = nnx.clone(model, variables=False, graph=True)
    for site in _adapted_sites(base, "leave out").values():
        delattr(site.layer, site.attribute)
    resolve_saved_modules(base, original=True)
    if hasattr(base, EXTRAS):
        delattr(base, EXTRAS)
    return base


def dense_kernel(layer: nnx.Linear | Experts) -> jax.Array:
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


def _initial_matrices(site: Site, rank: int, dtype: DTypeLike, rngs: nnx.Rngs) -> tuple[jax.Array, jax.Array]:
    """Returns `a` and `b` as PEFT starts them."""
    *leading, inputs, outputs = site.shape
    a_shape = (*leading, inputs, rank)
    b_shape = (*leading, rank, outputs)
    if site.kind == "embedding":
        return jnp.zeros(a_shape, dtype), jax.random.normal(rngs.params(), b_shape, dtype)
    bound = inputs**-0.5
    return jax.random.uniform(rngs.params(), a_shape, dtype, -bound, bound), jnp.zeros(b_shape, dtype)


def _check_settings(rank: int, alpha: float | None, dropout: float, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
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


def _adapted_sites(model: Tree, job: str) -> dict[str, Site]:
    adapted = {path: site for path, site in sites_of(model).items() if site.adapter is not None}
    if not adapted and not own_weights(model):
        raise ConfigError(f"The model has no adapter to {job}. Add or load one first.")
    return adapted


def _merged_weight(site: Site, path: str) -> LeafValue:
    """Returns the dense sum of the weight and its adapter, in the weight's layout."""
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
