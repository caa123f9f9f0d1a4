"""Low-rank adapters over linear and expert layers, dense or packed, in any layout."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from shardax.dtypes import checked_cast
from shardax.errors import ConfigError, raise_all
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.derived import current_splits, laid_out
from shardax.layouts.device_casts import refuse_overflow
from shardax.layouts.globs import Globs
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import copy_of, dotted, leaf_of
from shardax.nn.adapter import LoRA, adapter_of
from shardax.nn.experts import Experts
from shardax.nn.stock_layers import adopt
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray

Model = TypeVar("Model")


def add_lora(
    model: Model,
    targets: str | Sequence[str],
    *,
    rank: int,
    alpha: float | None = None,
    dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> Model:
    """A new model with an adapter on each linear or expert layer that `targets` match. It shares the weights.

        model = sx.nn.add_lora(model, ["*.q_proj", "*.v_proj"], rank=8, rngs=nnx.Rngs(0))
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, batch)

    The adapters start at zero and take the layout of their layer's kernel.

    Args:
        model: An NNX module.
        targets: Globs over the dotted paths of layers.
        rank: The inner size of each adapter.
        alpha: The correction is scaled by `alpha / rank`. None is `rank`.
        dtype: Of the adapters' weights.
        rngs: Gives the `a` matrices their values, from its `params` stream.
    """
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ConfigError(f"A LoRA rank must be an integer of at least 1, but is {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ConfigError(f"LoRA's alpha must be a positive number, but is {alpha!r}.")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ConfigError(f"LoRA's dtype must be a float dtype such as float32, but is {dtype!r}.")
    if not isinstance(rngs, nnx.Rngs):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but is {rngs!r}.")
    layers = dict(adaptable_layers(model))

    adapters = {}
    for path in _matching(list(layers), targets):
        *leading, inputs, outputs = kernel_shape(layers[path])
        bound = inputs**-0.5  # as PEFT starts it
        a = jax.random.uniform(rngs.params(), (*leading, inputs, rank), dtype, -bound, bound)
        adapters[path] = a, jnp.zeros((*leading, rank, outputs), dtype), float(alpha or rank) / rank
    return with_adapters(model, adapters)


def merge_lora(model: Model) -> Model:
    """A new model with each adapter added into its layer's kernel, which keeps its layout and dtype.

    A packed kernel comes out dense, as packing it again would round the adapter away. `sx.quantize` can.
    """
    merged = copy_of(model)
    layers = dict(adaptable_layers(merged))
    adapted = {path: layer for path, layer in layers.items() if adapter_of(layer) is not None}
    if not adapted:
        raise ConfigError("The model has no adapter to merge. Add or load one first.")
    for path, layer in adapted.items():
        kernel = leaf_of(layer.kernel)
        if is_abstract(kernel.value):
            raise ConfigError(f"Merging needs real weights, but {path} has only shapes. Load them first.")
        a, b = (gathered(leaf_of(matrix).value) for matrix in (layer.lora.a, layer.lora.b))
        with without_mesh():
            dense = refuse_overflow(
                _merged(gathered(kernel.value), a, b, layer.lora.scale), f"{path}, merged,"
            )
        # A new Variable, so that a layer that shared the kernel but not the adapter keeps the old values.
        layer.kernel = laid_out(nnx.Param(dense, axes=kernel.axes), kernel, current_splits(kernel))
        delattr(layer, "lora")
    return copy_of(merged)  # whose layers learn their new flat shapes


def without_lora(model: Model) -> Model:
    """The model without its adapters, over the same Variables: the reference of DPO or of a KL penalty.

        def loss_fn(model, batch):
            reference = sx.nn.without_lora(model)

    It costs no memory. Made inside the step it is safe from donation; made outside, it is so under
    `nnx.jit`, which writes the results back into those Variables.
    """
    base = nnx.clone(model, variables=False, graph=True)
    adapted = [layer for _, layer in adaptable_layers(base) if adapter_of(layer) is not None]
    if not adapted:
        raise ConfigError("The model has no adapter to leave out. Add or load one first.")
    for layer in adapted:
        delattr(layer, "lora")
    return base


def dense_kernel(layer: Any) -> jax.Array:
    """The matrix that a linear layer multiplies by, whether it is packed or adapted or not."""
    kernel, adapter = layer.kernel.get_value(), adapter_of(layer)
    if adapter is not None:
        return _merged(kernel, adapter.a.get_value(), adapter.b.get_value(), adapter.scale)
    return dequantize(kernel) if isinstance(kernel, PackedArray) else kernel


def adaptable_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Each linear and expert layer with its dotted path."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Linear | Experts):
            yield dotted(path), node


def kernel_shape(layer: Any) -> tuple[int, ...]:
    """`[in, out]` in any layout, after the axes of a stack of layers or experts."""
    return leaf_of(layer.kernel).shape


def with_adapters(model: Model, adapters: dict[str, tuple[Any, Any, float]]) -> Model:
    """A new model with `{layer path: (a, b, scale)}`, each laid out as its layer's kernel is."""
    adapted = copy_of(model)
    layers = dict(adaptable_layers(adapted))
    if taken := [path for path in adapters if hasattr(layers[path], "lora")]:
        raise ConfigError(f"{taken[0]} has an adapter already. Merge it first, or start from the base model.")
    for path, (a, b, scale) in adapters.items():
        kernel = leaf_of(layers[path].kernel)
        lora = LoRA(_narrowed(a, path), _narrowed(b, path), scale, kernel.axes or (None,) * len(kernel.shape))
        *leading, inputs, outputs = current_splits(kernel)
        lora.a = laid_out(lora.a, kernel, (*leading, inputs, ()))
        lora.b = laid_out(lora.b, kernel, (*leading, (), outputs))
        adopt(layers[path])
        layers[path].lora = nnx.data(lora)
    return adapted


def _narrowed(matrix: Any, path: str) -> jax.Array:
    if isinstance(matrix, np.ndarray):
        matrix = checked_cast(matrix, jax.dtypes.canonicalize_dtype(matrix.dtype), f"The adapter of {path}")
    return jnp.asarray(matrix)


def _matching(paths: list[str], targets: Any) -> list[str]:
    """The `paths` that `targets` match, if each of those matches any."""
    globs = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise ConfigError(f"targets must be one or more globs such as '*.q_proj', but is {targets!r}.")

    def matched(glob: str) -> list[str]:
        table = Globs({glob: True})
        return [path for path in paths if table.get([path])]

    def unmatched(glob: str) -> ConfigError:
        known = f"such as {paths[-1]!r}" if paths else "of which the model has none"
        hint = f" A glob matches the whole path: use '*.{glob}'." if matched(f"*.{glob}") else ""
        return ConfigError(f"The target {glob!r} matches no linear or expert layer, {known}.{hint}")

    matches = {glob: matched(glob) for glob in globs}
    raise_all([unmatched(glob) for glob, found in matches.items() if not found])
    return sorted(set().union(*matches.values()))


@jax.jit
def _merged(kernel: jax.Array | PackedArray, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    dense = dequantize(kernel, jnp.float32) if isinstance(kernel, PackedArray) else kernel.astype(jnp.float32)
    update = jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    return (dense + scale * update).astype(kernel.dtype)
