"""The product of rows that are sorted by expert and each row's expert."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from shardax.errors import ShapeMismatchError
from shardax.kernels.mesh_product import place, placed_product
from shardax.kernels.operands import checked_operands
from shardax.kernels.partitioner import needs_partitioner, partitioned_product
from shardax.kernels.problems import Choice
from shardax.quant.packed import PackedArray


def grouped_matmul(
    x: ArrayLike,
    w: PackedArray | ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: str | Choice | None = None,
) -> jax.Array:
    """Each row of `x` times its expert, as `[rows, out]` in the dtype of `x`.

    Only the experts that have rows are read. The gradient flows to `x`, and to `w` if it is dense.

    Args:
        x: `[rows, in]`, sorted by expert.
        w: `[experts, in, out]`, packed or dense, and split over a mesh or not.
        group_sizes: Integers `[experts]`, the rows of each expert. Rows beyond their sum give zeros.
        implementation: As for `matmul`.
    """
    x, w = checked_operands(x, w, grouped=True)
    _check_sizes(group_sizes, len(x), w.shape[0])
    setup = place(x, w, implementation)
    if x.size == 0 or w.size == 0:
        return jnp.zeros((len(x), w.shape[-1]), x.dtype)
    product = partitioned_product if needs_partitioner(setup, w) else placed_product
    return product(setup, x, w, jnp.asarray(group_sizes))


def _check_sizes(group_sizes: ArrayLike, rows: int, experts: int) -> None:
    """Values are checked only if they are on the host already: reading them back would stall the device."""
    sizes = group_sizes if isinstance(group_sizes, jax.Array) else np.asarray(group_sizes)
    if sizes.shape != (experts,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ShapeMismatchError(
            f"group_sizes must hold one integer for each of {experts} experts, "
            f"but is {sizes.dtype} {sizes.shape}."
        )
    if isinstance(sizes, np.ndarray) and ((sizes < 0).any() or sizes.sum() > rows):
        raise ShapeMismatchError(
            f"group_sizes {sizes.tolist()} must be counts that sum to at most {rows} rows."
        )
