"""Products of dense matrices, in the forms that XLA hands to its CPU library."""

import jax
import jax.numpy as jnp
from jax import lax


def dense_product(x: jax.Array, w: jax.Array, *, transposed: bool = False, on_cpu: bool) -> jax.Array:
    """`x` `[..., in]` times `w` `[in, out]`, or `[out, in]` if `transposed`, in float32 or wider.

    On the CPU, XLA makes a float32 copy of a whole bfloat16 weight if it meets a single row or a
    transpose. So a lone row gets a second one, and the transpose is stated in the contraction.
    """
    if on_cpu and x.size == x.shape[-1] and x.dtype == w.dtype == jnp.bfloat16:
        pair = jnp.pad(x.reshape(1, -1), ((0, 1), (0, 0)))
        return dense_product(pair, w, transposed=transposed, on_cpu=False)[0].reshape(*x.shape[:-1], -1)
    dtype = jnp.promote_types(x.dtype, w.dtype)
    contraction = (((x.ndim - 1,), (int(transposed),)), ((), ()))
    wide = jnp.promote_types(dtype, jnp.float32)
    return lax.dot_general(x.astype(dtype), w.astype(dtype), contraction, preferred_element_type=wide)
