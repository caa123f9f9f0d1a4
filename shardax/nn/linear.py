"""A linear layer whose kernel may be packed, and may carry a low-rank adapter."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.matmul import matmul
from shardax.nn.adapter import adapter_of
from shardax.quant.packed import PackedArray


class Linear(nnx.Linear):
    """An `nnx.Linear` that multiplies through `sx.matmul`, so its kernel `[in, out]` is dense or packed.

    It takes the arguments of `nnx.Linear`. `sx.quantize`, `Plan.load` and `add_lora` put one in the
    place of a stock layer where they need to.
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        """Maps `inputs` `[..., in]` to `[..., out]`."""
        kernel = self.kernel.get_value()
        customised = self.precision is not None or self.dot_general is not jax.lax.dot_general
        asks_for_output = out_sharding is not None or self.preferred_element_type is not None
        if not isinstance(kernel, PackedArray) and (customised or asks_for_output):
            outputs = super().__call__(inputs, out_sharding)
        else:
            outputs = self._multiply(inputs, kernel)
        if (adapter := adapter_of(self)) is not None:
            outputs += adapter(inputs).astype(outputs.dtype)
        return outputs if out_sharding is None else jax.sharding.reshard(outputs, out_sharding)

    def _multiply(self, inputs: jax.Array, kernel: jax.Array | PackedArray) -> jax.Array:
        bias = None if self.bias is None else self.bias.get_value()
        operands = [inputs, kernel] if bias is None else [inputs, kernel, bias]
        dtype = self.dtype or jnp.result_type(*(operand.dtype for operand in operands))
        if not isinstance(kernel, PackedArray):
            kernel = kernel.astype(dtype)
        outputs = matmul(jnp.asarray(inputs, self.preferred_element_type or dtype), kernel)
        if bias is None:
            return outputs
        return outputs + jnp.expand_dims(bias.astype(dtype), range(outputs.ndim - 1))
