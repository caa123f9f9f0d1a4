"""Running Linen's stock layers on packed and adapted weights without making those dense."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.core import meta
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.kernels.matmul import matmul, matmul_transposed
from shardax.nn.adapter import Kernel
from shardax.nn.linear_general import as_rows, promoted_dtype, with_bias
from shardax.nn.linen_boxes import Adapted
from shardax.quant.dense_values import take_rows
from shardax.quant.packed import PackedArray


def linen_kernels() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Linen's `Dense`, `DenseGeneral` and `Embed` use packed weights without unpacking.

        with sx.nn.linen_kernels():
            logits = net.apply(packed, inputs)

    Without it, `apply` gives the same values, but makes each packed or adapted weight dense as its layer
    runs, and a backward pass keeps those. Adapters' dropout runs only here, if `apply` has a "dropout" key.
    """
    return linen.intercept_methods(_intercept)


def _intercept(
    call: Callable[..., Tree],
    args: tuple[Tree, ...],
    kwargs: dict[str, Tree],
    context: linen.module.InterceptorContext,
) -> Tree:
    """Runs a stock layer's method ourselves if its weight is packed or adapted, and leaves any other call alone."""
    outputs = None
    if len(args) == 1 and not kwargs:
        outputs = _run_stock_method(context, args[0])
    return call(*args, **kwargs) if outputs is None else outputs


def _run_stock_method(context: linen.module.InterceptorContext, inputs: ArrayLike) -> jax.Array | None:
    """Returns the method's result, or None if Linen is to run it."""
    # A subclass's own method comes by too, and reaches the stock one through `super()`.
    method = getattr(context.orig_method, "func", None)
    method_name = f"{getattr(method, '__module__', '')}.{getattr(method, '__qualname__', '')}"
    if method_name not in _METHODS:
        return None
    weight_name, run = _METHODS[method_name]
    layer = context.module
    if layer.scope is None or not layer.has_variable("params", weight_name):
        return None
    weight: Tree = layer.get_variable("params", weight_name)
    adapter = None
    if isinstance(weight, Adapted):
        adapter = weight
        weight = adapter.base
    if isinstance(weight, meta.Partitioned):
        weight = weight.value
    if isinstance(weight, PackedArray):
        weight = weight.plain()
    elif adapter is None:
        return None
    return run(layer, weight, adapter, jnp.asarray(inputs))


def _dense(
    layer: linen.Dense | linen.DenseGeneral, kernel: Kernel, adapter: Adapted | None, inputs: jax.Array
) -> jax.Array | None:
    """Returns the outputs of a dense layer, or None for one that needs Linen's own code."""
    features = np.atleast_1d(layer.features).tolist()
    rows = as_rows(inputs, np.atleast_1d(getattr(layer, "axis", -1)).tolist())
    matrix = (rows.shape[-1], int(np.prod(features)))
    fits = kernel.shape == matrix if isinstance(kernel, PackedArray) else kernel.size == np.prod(matrix)
    has_batch_axes = any(np.shape(getattr(layer, "batch_dims", ())))
    has_stacked_adapter = adapter is not None and adapter.lora_a.ndim > 2
    if not fits or has_batch_axes or has_stacked_adapter:
        return None  # it was packed or adapted as a stack of matrices
    if layer.dot_general or layer.dot_general_cls:
        return None
    if layer.use_bias and not layer.has_variable("params", "bias"):
        return None
    bias = meta.unbox(layer.get_variable("params", "bias")) if layer.use_bias else None
    dtype = layer.dtype or promoted_dtype(inputs, kernel.dtype, bias)
    if isinstance(kernel, PackedArray):
        product = matmul(rows.astype(dtype), kernel)
    else:
        product = jnp.matmul(
            rows.astype(dtype), kernel.reshape(matrix).astype(dtype), precision=layer.precision
        )
    if adapter is not None:
        rows = rows.astype(adapter.lora_a.dtype)
        if adapter.dropout and layer.has_rng("dropout"):
            kept = jax.random.bernoulli(layer.make_rng("dropout"), 1 - adapter.dropout, rows.shape)
            rows = jnp.where(kept, rows / (1 - adapter.dropout), 0)
        product += matmul(adapter.scale * matmul(rows, adapter.lora_a), adapter.lora_b).astype(dtype)
    return with_bias(product, features, bias, dtype)


def _look_up(layer: linen.Embed, table: Kernel, adapter: Adapted | None, ids: jax.Array) -> jax.Array:
    rows = take_rows(table, ids) if isinstance(table, PackedArray) else jnp.take(table, ids, axis=0)
    if adapter is not None:
        rows += matmul(adapter.scale * jnp.take(adapter.lora_a, ids, axis=0), adapter.lora_b)
    return rows.astype(layer.dtype or table.dtype)


def _attend(layer: linen.Embed, table: Kernel, adapter: Adapted | None, query: jax.Array) -> jax.Array:
    dtype = layer.dtype or jnp.result_type(query, table.dtype)
    scores = matmul_transposed(
        query.astype(dtype), table if isinstance(table, PackedArray) else table.astype(dtype)
    )
    if adapter is not None and adapter.attends:
        inner = matmul_transposed(query.astype(adapter.lora_b.dtype), adapter.lora_b)
        scores += matmul_transposed(adapter.scale * inner, adapter.lora_a).astype(dtype)
    return scores


_METHODS: dict[str, tuple[str, Callable[..., jax.Array | None]]] = {
    "flax.linen.linear.Dense.__call__": ("kernel", _dense),
    "flax.linen.linear.DenseGeneral.__call__": ("kernel", _dense),
    "flax.linen.linear.Embed.__call__": ("embedding", _look_up),
    "flax.linen.linear.Embed.attend": ("embedding", _attend),
}
