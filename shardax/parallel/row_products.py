"""A product of activations and a lazy weight, computed on each device's own rows."""

import jax
from jax.sharding import PartitionSpec

from shardax.jaxpr.reader import Operation
from shardax.layouts.placement import spec_of
from shardax.parallel.lazy_weights import LazyWeight, Operand, as_local, can_enter_shard_map
from shardax.parallel.roles import current_roles, is_on_one_device


def product_on_own_rows(operation: Operation, operands: list[Operand]) -> list[jax.Array] | None:
    """Applies a product, a convolution or a look-up to each device's rows, or returns None if it cannot.

    The weight's gradient is then reduce-scattered in its own dtype whatever its shape, where the compiler would
    all-reduce it in that of the product. Any free axis gives the right result, and that of the rows moves nothing.
    """
    roles = current_roles()
    if roles is None or roles.mesh is None or len(operands) != 2 or is_on_one_device():
        return None
    position = 1 if isinstance(operands[0], LazyWeight) else 0  # of the activations
    x = operands[position]
    weight = operands[1 - position]
    if isinstance(x, LazyWeight) or not isinstance(weight, LazyWeight):
        return None
    manual = frozenset(roles.rows)
    devices = roles.devices(roles.rows)
    if roles.mesh_as_set.explicit_axes or not weight.gather.axes or not can_enter_shard_map(weight, manual):
        return None
    free = operation.free_axes(position)
    rows = roles.row_count or devices
    row_axes = [axis for axis in free if x.shape[axis] == rows]
    axis = row_axes[0] if row_axes else min(free, default=None)
    if axis is None or roles.sequence or x.shape[axis] % rows or x.shape[axis] % devices:
        return None
    local = as_local(weight, manual)

    def region(x: jax.Array, shard: jax.Array) -> jax.Array:
        values = local.with_shard(shard).whole()
        ordered = [x, values] if position == 0 else [values, x]
        return operation(ordered, unplaced=True)[0]

    mapped = jax.shard_map(
        region,
        mesh=roles.mesh_as_set,
        in_specs=(_along(axis, roles.rows), spec_of(local.gather.splits)),
        out_specs=_along(free[axis], roles.rows),
        axis_names=manual,
        check_vma=False,
    )
    return [mapped(x, weight.shard)]


def _along(axis: int, mesh_axes: tuple[str, ...]) -> PartitionSpec:
    return spec_of(((),) * axis + (mesh_axes,))
