"""The operations that a lazy weight passes through without being gathered."""

import dataclasses

import jax
import jax.numpy as jnp

from shardax.jaxpr.reader import Operation
from shardax.parallel.lazy_weights import LazyWeight, has_only_casts, keeps_leading_axis
from shardax.parallel.marks import ShareMark

_DEFERRED = frozenset(("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"))


def deferred(operation: Operation, weight: LazyWeight) -> LazyWeight | None:
    """Returns the weight after an operation that does not need its values, or None for any other."""
    name = operation.name
    gather = weight.gather
    if name == "stop_gradient":
        return weight.with_shard(
            jax.lax.stop_gradient(weight.shard), dataclasses.replace(gather, frozen=True)
        )
    if name == "sharding_constraint" and gather.placement is not None:
        return weight  # the layout takes precedence over a constraint, such as one from Linen's logical axes
    if name == "reshard" and not jax.sharding.get_abstract_mesh().explicit_axes and not weight.steps:
        return weight.on_mesh_as_set()
    if isinstance(operation.policy, ShareMark) and gather.local and not weight.steps:
        if gather.splits[:1] != (operation.policy.axes,) or not keeps_leading_axis(weight, tiled=True):
            return None
        return weight.with_shard(weight.shard, dataclasses.replace(gather, splits=((), *gather.splits[1:])))
    if name == "convert_element_type" and _narrows(operation, weight):
        return weight.with_shard(weight.shard, dataclasses.replace(gather, dtype=operation.result_dtype))
    if name == "transpose":
        moved = _with_kept_axes_moved(operation, weight)
        if moved is not None:
            return moved
    if name in _DEFERRED:
        return dataclasses.replace(weight, steps=(*weight.steps, operation))
    return None


def _narrows(cast: Operation, weight: LazyWeight) -> bool:
    """Returns whether the cast is the weight's first and gives a narrower float, which is then what is sent."""
    if weight.steps or weight.gathered is not None or weight.gather.dtype is not None:
        return False
    before = weight.shard.dtype
    after = cast.result_dtype
    are_floats = jnp.issubdtype(before, jnp.floating) and jnp.issubdtype(after, jnp.floating)
    return are_floats and after.itemsize < before.itemsize


def _with_kept_axes_moved(transpose: Operation, weight: LazyWeight) -> LazyWeight | None:
    """Returns a stack whose unsplit leading axes are in another order, as for a scan over its second axis."""
    placement = weight.gather.placement
    order = transpose.permutation
    if placement is None or not has_only_casts(weight) or any(placement.splits[: placement.keep]):
        return None
    if order[placement.keep :] != tuple(range(placement.keep, len(order))):
        return None
    shard = weight.shard.transpose(*order[: placement.keep], *range(placement.keep, weight.shard.ndim))
    moved = dataclasses.replace(placement, shape=tuple(placement.shape[axis] for axis in order))
    return weight.with_shard(shard, dataclasses.replace(weight.gather, placement=moved))
