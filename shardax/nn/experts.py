"""Many linear layers in one kernel, each applied to its own rows."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed, row_bounds
from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.kept import costly
from shardax.nn.adapter import adapter_of
from shardax.parallel.rows import is_intercepted
from shardax.quant.packed import PackedArray

_LECUN_NORMAL_PER_EXPERT = nnx.initializers.lecun_normal(batch_axis=(0,))


class Experts(nnx.Module):
    """A stack of linear layers: one kernel `[experts, in, out]`, dense or packed, and perhaps a bias.

        layer = Experts(8, 64, 128, rngs=nnx.Rngs(0))
        y = layer(x, group_sizes)  # the first group_sizes[0] rows of x go to expert 0, and so on

    The other arguments mean what they do for `nnx.Linear`. The bias is `[experts, out]`.
    """

    multiply: Callable[..., jax.Array] = staticmethod(grouped_matmul)  # as `dot_general` is in Flax's layers

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        *,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = _LECUN_NORMAL_PER_EXPERT,
        kernel_metadata: Mapping[str, Any] | None = None,
        use_bias: bool = False,
        bias_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_experts = num_experts
        self.in_features = in_features
        self.out_features = out_features
        kernel = kernel_init(rngs.params(), (num_experts, in_features, out_features), param_dtype)
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        if use_bias:
            self.bias = nnx.Param(
                jnp.zeros((num_experts, out_features), param_dtype), **(bias_metadata or {})
            )

    def __call__(self, inputs: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """Maps `inputs` `[rows, in]`, sorted by expert, to `[rows, out]`; `group_sizes` is `[experts]`."""
        kernel = self.kernel.get_value()
        dtype = jnp.result_type(inputs, kernel.dtype)
        if not isinstance(kernel, PackedArray):
            kernel = kernel.astype(dtype)
        if is_intercepted(self) and not isinstance(kernel, PackedArray):
            product = jax.lax.ragged_dot(inputs.astype(dtype), kernel, group_sizes)
        else:
            product = self.multiply(jnp.asarray(inputs, dtype), kernel, group_sizes)
        return self.finished(inputs, product, group_sizes)

    def finished(self, inputs: jax.Array, product: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """Returns the layer's outputs, from the `product` of `inputs` and the kernel."""
        outputs = product
        if hasattr(self, "bias"):
            bounds = row_bounds(jnp.asarray(group_sizes), len(product))
            biases = self.bias.get_value().astype(product.dtype)[expert_of_each_row(bounds, len(product))]
            outputs += only_routed(biases, bounds)
        adapter = adapter_of(self)
        if adapter is not None:
            correction = adapter.correction(inputs, self.kernel.get_value(), product, group_sizes)
            outputs += correction.astype(product.dtype)
        return costly(outputs)
