"""The product of rows that are sorted by expert and each row's expert."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType
from jax.typing import ArrayLike

from shardax.errors import ShapeMismatchError
from shardax.kernels.expert_tiles import row_bounds
from shardax.kernels.experts.dense_experts import DenseExperts
from shardax.kernels.mesh_product import ProductSetup, place, placed_product
from shardax.kernels.operands import checked_operands
from shardax.kernels.partitioner import needs_partitioner, partitioned_product, widened
from shardax.kernels.problems import Choice, device_of
from shardax.kernels.products import Product
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.quant.packed import PackedArray
from shardax.quant.splits import first_index, typed_spec


@on_own_mesh
def grouped_matmul(
    x: ArrayLike,
    w: PackedArray | ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: str | Choice | None = None,
) -> jax.Array:
    """Returns each row of `x` times its expert, as `[rows, out]` in the dtype of `x`.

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
    sizes = jnp.asarray(group_sizes)
    device = device_of(w.words if isinstance(w, PackedArray) else w, x)
    accelerated = not (setup.on_cpu or isinstance(w, PackedArray)) and setup.choice.implementation == "xla"
    if needs_partitioner(setup, w):
        wide = Product(setup.choice, setup.on_cpu, False, jnp.promote_types(x.dtype, jnp.float32))
        return partitioned_product(
            DenseExperts(device) if accelerated else wide, x, w, row_bounds(sizes, len(x))
        )
    return (
        _on_accelerators(DenseExperts(device), setup, x, w, sizes)
        if accelerated
        else placed_product(setup, x, w, sizes)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_accelerators(
    product: DenseExperts, setup: ProductSetup, x: jax.Array, w: jax.Array, sizes: jax.Array
) -> jax.Array:
    split = setup.split
    (expert_names, input_names, output_names) = setup.names
    if split is None or not (split.names or split.axes(AxisType.Explicit)):
        return product(x, w, row_bounds(sizes, len(x)))

    def local(x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
        y = product(x, w, lax.dynamic_slice_in_dim(bounds, first_index(expert_names, len(w)), len(w) + 1))
        summed = expert_names + input_names
        return lax.psum(widened(y), summed).astype(x.dtype) if summed else y

    bounds = row_bounds(split.reshard(sizes, ((),)), len(x))
    operands = [(x, ((), input_names)), (w, split.spec), (bounds, ((),))]
    y = split.run(local, operands, ((), output_names), whole_mesh=True)
    rows = typed_spec(x)[0]
    return split.reshard(y, (rows, tuple(name for name in output_names if name not in rows)))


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
