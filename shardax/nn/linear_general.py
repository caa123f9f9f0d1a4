"""A linear layer over several axes, as attention's are, whose kernel may be packed or adapted."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.kernels.matmul import matmul
from shardax.nn.adapter import adapter_of
from shardax.quant.packed import PackedArray


class LinearGeneral(nnx.LinearGeneral):
    """An `nnx.LinearGeneral` whose kernel may be a packed matrix `[in, out]`, and may carry an adapter."""

    def __call__(
        self, inputs: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None
    ) -> jax.Array:
        """Maps the `axis` of `inputs` to `out_features` at the end."""
        kernel = self.kernel.get_value()
        rows = as_rows(inputs, self.axis)
        if isinstance(kernel, PackedArray):
            bias = None if self.bias is None else self.bias.get_value()
            dtype = self.dtype or promoted_dtype(inputs, kernel.dtype, bias)
            product = matmul(rows.astype(self.preferred_element_type or dtype), kernel.plain())
            outputs = with_bias(product, self.out_features, bias, dtype)
        else:
            outputs = super().__call__(inputs, out_sharding)
        adapter = adapter_of(self)
        if adapter is not None:
            matrix = kernel.plain() if isinstance(kernel, PackedArray) else kernel.reshape(rows.shape[-1], -1)
            outputs += adapter.correction(rows, matrix, None).astype(outputs.dtype).reshape(outputs.shape)
        return outputs if out_sharding is None else jax.sharding.reshard(outputs, out_sharding)


def as_rows(inputs: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Returns `inputs` with `axes` as one axis at the end. Like Flax, it takes them in rising order."""
    summed = sorted(axis % inputs.ndim for axis in axes)
    moved = jnp.moveaxis(inputs, summed, range(-len(summed), 0))
    return moved.reshape(*moved.shape[: -len(summed)], math.prod(moved.shape[-len(summed) :]))


def promoted_dtype(inputs: jax.Array, kernel_dtype: np.dtype, bias: jax.Array | None) -> np.dtype:
    """Returns the dtype that a layer without one of its own computes in."""
    if bias is None:
        return jnp.result_type(inputs, kernel_dtype)
    return jnp.result_type(inputs, kernel_dtype, bias)


def with_bias(
    product: jax.Array, features: Sequence[int], bias: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """Returns `product` `[..., out]` as `[..., *features]`, plus the bias in `dtype`."""
    if bias is not None:
        bias = bias.astype(dtype)
    outputs = product.reshape(*product.shape[:-1], *features)
    return outputs if bias is None else outputs + jnp.expand_dims(bias, range(product.ndim - 1))
