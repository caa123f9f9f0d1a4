"""A linear layer whose kernel may be packed, and may carry a low-rank adapter."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.kernels.matmul import matmul
from shardax.nn.adapter import adapter_of
from shardax.parallel.rows import is_intercepted
from shardax.quant.packed import PackedArray


class Linear(nnx.Linear):
    """An `nnx.Linear` that multiplies through `sx.matmul`, so its kernel `[in, out]` is dense or packed.

    It takes the arguments of `nnx.Linear`. `sx.quantize`, `Plan.load` and `add_lora` put one in the
    place of a stock layer where they need to.
    """

    def __call__(
        self, inputs: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None
    ) -> jax.Array:
        """Maps `inputs` `[..., in]` to `[..., out]`."""
        kernel = self.kernel.get_value()
        customised = self.precision is not None or self.dot_general is not jax.lax.dot_general
        asks_for_output = out_sharding is not None or self.preferred_element_type is not None
        if not isinstance(kernel, PackedArray) and (customised or asks_for_output or is_intercepted(self)):
            outputs = self._adapted(inputs, super().__call__(inputs, out_sharding), None)
        else:
            if not isinstance(kernel, PackedArray):
                kernel = kernel.astype(self._promoted(inputs))
            product = matmul(jnp.asarray(inputs, self.product_dtype(inputs)), kernel)
            outputs = self.finished(inputs, product)
        return outputs if out_sharding is None else jax.sharding.reshard(outputs, out_sharding)

    def product_dtype(self, inputs: jax.Array) -> np.dtype:
        """Returns the dtype in which `inputs` are multiplied by the kernel."""
        return np.dtype(self.preferred_element_type or self._promoted(inputs))

    def finished(self, inputs: jax.Array, product: jax.Array) -> jax.Array:
        """Returns the layer's outputs, from the `product` of `inputs` and the kernel."""
        outputs = product
        if self.bias is not None:
            bias = self.bias.get_value().astype(self._promoted(inputs))
            outputs = product + jnp.expand_dims(bias, range(product.ndim - 1))
        return self._adapted(inputs, outputs, product)

    def _adapted(self, inputs: jax.Array, outputs: jax.Array, product: jax.Array | None) -> jax.Array:
        adapter = adapter_of(self)
        if adapter is None:
            return outputs
        return outputs + adapter.correction(inputs, self.kernel.get_value(), product).astype(outputs.dtype)

    def _promoted(self, inputs: jax.Array) -> DTypeLike:
        dtypes = (variable.get_value().dtype for variable in (self.kernel, self.bias) if variable is not None)
        return self.dtype or jnp.result_type(inputs, *dtypes)
