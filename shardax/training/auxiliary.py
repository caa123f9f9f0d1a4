"""Making one result out of what each device and each microbatch returned beside the loss."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shardax.errors import TrainingError
from shardax.training.arguments import Arguments, Rows
from shardax.training.dependencies import Labels
from shardax.training.mean import Mean


def merge_auxiliary(stacked: Any, labels: Any, uneven: Labels, arguments: Arguments) -> tuple[Any, Any]:
    """Two trees like the auxiliary output, each with None for the other's leaves.

    The first holds what is now equal on all devices, and the second this device's rows.

    Args:
        stacked: The output, with a leading axis over microbatches on each leaf.
        labels: The dependencies of each leaf.
        uneven: The labels that mark a leaf as differing between devices or microbatches.
    """
    entries, structure = jax.tree.flatten_with_path(stacked, is_leaf=_is_mean)
    rows = next(iter(arguments.rows.values()), None)
    even: list[Any] = []
    by_row: list[Any] = []
    for (path, value), found in zip(entries, jax.tree.leaves(labels, is_leaf=_is_mean), strict=True):
        name = f"aux{jax.tree_util.keystr(path)}"
        merged = _merged(value, not isinstance(value, Mean) and found.isdisjoint(uneven), arguments)
        if merged is None and (rows is None or not rows.fits(value.shape[1:]) or "batch_stats" in name):
            raise TrainingError(
                f"{name}, {value.dtype}{list(value.shape[1:])}, differs between devices or microbatches "
                "and is neither a float scalar nor one entry for each row. Return sx.Mean(total, count), or "
                f"reduce it in the loss with jax.lax.psum(value, {arguments.batch_axes}); give a Linen "
                f"BatchNorm axis_name={arguments.batch_axes} and use one microbatch."
            )
        even.append(merged)
        by_row.append(_joined(value, rows) if merged is None and rows is not None else None)
    return jax.tree.unflatten(structure, even), jax.tree.unflatten(structure, by_row)


def summed(stacked: jax.Array, axes: Sequence[str]) -> jax.Array:
    """The sum over microbatches and over the devices along `axes`, in at least float32."""
    total = widened(stacked).sum(axis=0)
    return jax.lax.psum(total, tuple(axes)) if axes else total


def widened(array: jax.Array) -> jax.Array:
    """`array` in at least float32."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _is_mean(node: Any) -> bool:
    return isinstance(node, Mean)


def _merged(value: Any, is_even: bool, arguments: Arguments) -> jax.Array | None:
    if is_even:
        return value[-1]
    axes = arguments.batch_axes
    if isinstance(value, Mean):
        return Mean(summed(value.total, axes), summed(value.count, axes)).value
    if value.ndim == 1 and jnp.issubdtype(value.dtype, jnp.inexact):
        return (summed(value, axes) / (len(value) * arguments.batch_devices)).astype(value.dtype)
    return None


def _joined(stacked: jax.Array, rows: Rows) -> jax.Array:
    shape = list(stacked.shape[1:])
    shape[rows.axis] *= len(stacked)
    return jnp.moveaxis(stacked, 0, rows.axis).reshape(shape)
