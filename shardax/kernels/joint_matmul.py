"""Several products of the same activations, as for q, k and v, in one launch where that is possible."""

from collections.abc import Sequence

import jax

from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import matmul
from shardax.kernels.mesh_product import placed_products, set_up_product
from shardax.kernels.operands import Weight, checked_operands
from shardax.quant.packed import PackedArray


def matmul_together(
    x: jax.Array,
    weights: Sequence[Weight],
    group_sizes: jax.Array | None = None,
    bounds: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns `matmul` of `x` and each weight, or `grouped_matmul` if there are `group_sizes`.

    Packed weights share a launch if they take the same kernel and tiles and are split alike. They are not copied.
    A caller that already has `row_bounds(group_sizes)` may pass it as `bounds`, which saves computing it again.
    """
    if x.size and all(map(_can_share_launch, weights)):
        for w in weights:
            checked_operands(x, w, grouped=group_sizes is not None)
        total_outputs = sum(w.shape[-1] for w in weights)
        setups = {set_up_product(x, w, None, other_outputs=total_outputs - w.shape[-1]) for w in weights}
        if len(setups) == 1:
            return placed_products(setups.pop(), x, list(weights), group_sizes, bounds)
    if group_sizes is None:
        return [matmul(x, w) for w in weights]
    return [grouped_matmul(x, w, group_sizes) for w in weights]


def _can_share_launch(w: Weight) -> bool:
    return isinstance(w, PackedArray) and w.size > 0 and w.order is None and not w.transposed
