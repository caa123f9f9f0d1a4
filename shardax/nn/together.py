"""Calling several layers on the same inputs, in one launch where their packed kernels allow it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shardax.kernels.joint_matmul import matmul_together
from shardax.nn.adapter import adapter_of
from shardax.nn.experts import Experts
from shardax.nn.linear import Linear
from shardax.quant.packed import PackedArray


def linears_together(layers: Sequence[Any], inputs: jax.Array) -> list[jax.Array]:
    """Returns `[layer(inputs) for layer in layers]`."""
    if kernels := _packed_kernels(layers, Linear):
        dtype, *others = {layer.product_dtype(inputs) for layer in layers}
        if not others:
            products = matmul_together(jnp.asarray(inputs, dtype), kernels)
            return [layer.finished(inputs, product) for layer, product in zip(layers, products, strict=True)]
    return [layer(inputs) for layer in layers]


def experts_together(
    layers: Sequence[Experts], inputs: jax.Array, group_sizes: jax.Array, bounds: jax.Array | None = None
) -> list[jax.Array]:
    """Returns `[layer(inputs, group_sizes) for layer in layers]`. `bounds` are as for `matmul_together`."""
    kernels = _packed_kernels(layers, Experts)
    has_one_dtype = {kernel.dtype for kernel in kernels} == {inputs.dtype}
    if not has_one_dtype or any(adapter_of(layer) is not None for layer in layers):
        return [layer(inputs, group_sizes) for layer in layers]
    products = matmul_together(inputs, kernels, group_sizes, bounds)
    return [
        layer.finished(inputs, product, group_sizes) for layer, product in zip(layers, products, strict=True)
    ]


def _packed_kernels(layers: Sequence[Any], kind: type[Linear | Experts]) -> list[PackedArray]:
    """Returns the layers' kernels if all are packed and no layer is of a subclass, and otherwise an empty list."""
    kernels = []
    for layer in layers:
        kernel = layer.kernel.get_value() if type(layer) is kind else None
        if not isinstance(kernel, PackedArray):
            return []
        kernels.append(kernel)
    return kernels
