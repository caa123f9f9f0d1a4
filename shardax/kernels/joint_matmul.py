"""Several products of the same activations, as for q, k and v, in one launch where that is possible."""

from collections.abc import Sequence
from typing import Any

import jax

from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import matmul
from shardax.kernels.mesh_product import place, placed_products
from shardax.kernels.operands import checked_operands
from shardax.quant.packed import PackedArray


def matmul_together(
    x: jax.Array,
    weights: Sequence[Any],
    group_sizes: jax.Array | None = None,
    bounds: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns `matmul`, or with `group_sizes` `grouped_matmul`, of `x` and each weight.

    The weights stay where they are.

    Packed weights share a launch if they take the same kernel and tiles, and are split alike. A caller that has
    the running sums of `group_sizes` from zero saves their launches by giving them as `bounds`.
    """
    if x.size and all(
        isinstance(w, PackedArray) and w.size and w.order is None and not w.transposed for w in weights
    ):
        for w in weights:
            checked_operands(x, w, grouped=group_sizes is not None)
        total = sum(w.shape[-1] for w in weights)
        setups = {place(x, w, None, other_outputs=total - w.shape[-1]) for w in weights}
        if len(setups) == 1:
            return placed_products(setups.pop(), x, list(weights), group_sizes, bounds)
    return [matmul(x, w) if group_sizes is None else grouped_matmul(x, w, group_sizes) for w in weights]
