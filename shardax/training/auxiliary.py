"""Making one result out of what each device and each microbatch returned beside the loss."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shardax.errors import TrainingError
from shardax.jaxpr.dependencies import Labels
from shardax.training.arguments import Arguments
from shardax.training.reductions import Max, Mean, Sum


def merge_auxiliary(stacked: Any, labels: Any, uneven: Labels, arguments: Arguments) -> tuple[Any, Any]:
    """Two trees like the auxiliary output, each with None for the other's leaves.

    The first holds what is now equal on all devices, and the second this device's rows.

    Args:
        stacked: The output, with a leading axis over microbatches on each leaf.
        labels: The dependencies of each leaf.
        uneven: The labels that mark a leaf as differing between devices or microbatches.
    """
    entries, structure = jax.tree.flatten_with_path(stacked, is_leaf=_is_reduction)
    rows = next(iter(arguments.rows.values()), None)
    even: list[Any] = []
    by_row: list[Any] = []
    for (path, value), found in zip(entries, jax.tree.leaves(labels, is_leaf=_is_reduction), strict=True):
        name = f"aux{jax.tree_util.keystr(path)}"
        merged = _merged(value, not _is_reduction(value) and found.isdisjoint(uneven), arguments)
        if merged is None and (rows is None or not rows.fits(value.shape[1:]) or "batch_stats" in name):
            raise TrainingError(
                f"{name}, {value.dtype}{list(value.shape[1:])}, differs between devices or microbatches "
                "and is neither a float scalar nor one entry for each row. Return sx.Sum(value), sx.Max(value) "
                "or sx.Mean(total, count), or reduce it with jax.lax.psum. For Linen's batch_stats use "
                "whole_batch=True and one microbatch, or give BatchNorm an `axis_name`."
            )
        even.append(merged)
        by_row.append(rows.joined(value) if merged is None and rows is not None else None)
    return jax.tree.unflatten(structure, even), jax.tree.unflatten(structure, by_row)


def summed(stacked: jax.Array, axes: Sequence[str]) -> jax.Array:
    """The sum over microbatches and over the devices along `axes`, in at least float32."""
    total = widened(stacked).sum(axis=0)
    return jax.lax.psum(total, tuple(axes)) if axes else total


def widened(array: jax.Array) -> jax.Array:
    """`array` in at least float32."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _is_reduction(node: Any) -> bool:
    return isinstance(node, (Mean, Sum, Max))


def _merged(value: Any, is_even: bool, arguments: Arguments) -> jax.Array | None:
    if is_even:
        return value[-1]
    axes = arguments.batch_axes
    if isinstance(value, Mean):
        return Mean(summed(value.total, axes), summed(value.count, axes)).value
    if isinstance(value, Sum):
        is_float = jnp.issubdtype(value.value.dtype, jnp.inexact)
        total = (widened(value.value) if is_float else value.value).sum(axis=0)
        return jax.lax.psum(total, axes) if axes else total
    if isinstance(value, Max):
        # `pmax` may drop a NaN, which is what a watched maximum is there to show.
        largest = value.value.max(axis=0)
        return jax.lax.all_gather(largest, axes).max(axis=0) if axes else largest
    if value.ndim == 1 and jnp.issubdtype(value.dtype, jnp.inexact):
        return (summed(value, axes) / (len(value) * arguments.batch_devices)).astype(value.dtype)
    return None
