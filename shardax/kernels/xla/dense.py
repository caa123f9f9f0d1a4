"""Products of dense matrices, in the forms that XLA hands to its CPU library."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_CPU_NEEDS_FLOAT32_RESULTS = jax.__version_info__ < (0, 12)


def dense_product(
    x: jax.Array, w: jax.Array, *, transposed: bool, on_cpu: bool, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Returns `x` `[..., in]` times `w` `[in, out]`, or `[out, in]` if `transposed`, in `dtype`.

    On the CPU, XLA makes a float32 copy of a whole bfloat16 weight if it is given a single row or a
    transpose. So a lone row gets a second one, and the transpose is stated in the contraction.
    """
    operands = jnp.promote_types(x.dtype, w.dtype)
    # Sums are float32 either way. A narrow result keeps the gradient's two products narrow too.
    least_result = jnp.float32 if on_cpu and _CPU_NEEDS_FLOAT32_RESULTS else dtype
    result = jnp.promote_types(operands, least_result)
    input_axis = 1 if transposed else 0

    def product(x: jax.Array) -> jax.Array:
        contraction = (((x.ndim - 1,), (input_axis,)), ((), ()))
        y = lax.dot_general(
            x.astype(operands), w.astype(operands), contraction, preferred_element_type=result
        )
        return y.astype(dtype)

    if on_cpu and x.size == x.shape[-1] and operands == jnp.bfloat16:
        two_rows = jnp.pad(x.reshape(1, -1), ((0, 1), (0, 0)))
        return product(two_rows)[0].reshape(*x.shape[:-1], -1)
    return product(x)
