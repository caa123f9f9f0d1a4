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
from shardax.kernels.mesh_product import ProductSetup, placed_product, set_up_product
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

    Only the experts that have rows are read. The gradient flows to `x`, and to `w` as in `matmul`.

    Args:
        x: `[rows, in]`, sorted by expert.
        w: `[experts, in, out]`, packed or dense, and split over a mesh or not.
        group_sizes: Integers `[experts]`, the rows of each expert. Rows beyond their sum give zeros.
        implementation: As for `matmul`.
    """
    x, w = checked_operands(x, w, grouped=True)
    _check_sizes(group_sizes, len(x), w.shape[0])
    setup = set_up_product(x, w, implementation)
    if x.size == 0 or w.size == 0:
        return jnp.zeros((len(x), w.shape[-1]), x.dtype)
    sizes = jnp.asarray(group_sizes)
    is_packed = isinstance(w, PackedArray)
    dense_experts = DenseExperts(device_of(w.words if isinstance(w, PackedArray) else w, x))
    is_accelerated = not setup.on_cpu and not is_packed and setup.choice.implementation == "xla"
    if needs_partitioner(setup, w):
        assert not isinstance(w, PackedArray)
        bounds = row_bounds(sizes, len(x))
        if is_accelerated:
            return partitioned_product(dense_experts, x, w, bounds)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        product = Product(setup.choice, setup.on_cpu, transposed=False, dtype=wide)
        return partitioned_product(product, x, w, bounds)
    if is_accelerated:
        return _on_accelerators(dense_experts, setup, x, w, sizes)
    return placed_product(setup, x, w, sizes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_accelerators(
    product: DenseExperts, setup: ProductSetup, x: jax.Array, w: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Multiplies by dense experts on GPUs or TPUs, where each device takes the share of `w` that it holds."""
    split = setup.split
    expert_names, input_names, output_names = setup.names
    if split is None or not (split.names or split.axes(AxisType.Explicit)):
        return product(x, w, row_bounds(sizes, len(x)))

    def local(x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
        first_expert = first_index(expert_names, len(w))
        own_bounds = lax.dynamic_slice_in_dim(bounds, first_expert, len(w) + 1)
        y = product(x, w, own_bounds)
        summed_axes = expert_names + input_names
        if not summed_axes:
            return y
        return lax.psum(widened(y), summed_axes).astype(x.dtype)

    bounds = row_bounds(split.reshard(sizes, ((),)), len(x))
    operands = [(x, ((), input_names)), (w, split.spec), (bounds, ((),))]
    y = split.run(local, operands, ((), output_names), whole_mesh=True)
    row_names = typed_spec(x)[0]
    column_names = tuple(name for name in output_names if name not in row_names)
    return split.reshard(y, (row_names, column_names))


def _check_sizes(group_sizes: ArrayLike, rows: int, experts: int) -> None:
    """Raises unless there is a row count for each expert.

    The values are checked only if they are on the host already, as reading them back would stall the device.
    """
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
