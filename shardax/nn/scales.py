"""Training a packed model as it is: its codes stay, and its scales and offsets move.

    changes = sx.nn.scale_changes(model)                     # zeros, to give to an optimizer
    logits = sx.nn.with_scales(model, changes)(tokens)       # in the loss
    model = sx.nn.merge_scales(model, changes)               # at the end

The changes are float32 and relative, so one learning rate serves all weights, whatever the dtype of their scales.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.errors import QuantizationError
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.flat_array import PlainOrFlat
from shardax.layouts.trees import flatten
from shardax.quant.packed import PackedArray

Changes: TypeAlias = dict[str, dict[str, PlainOrFlat]]
"""For each packed weight's path, the logarithm of a factor for its "scales", and perhaps a shift for its "offsets"."""


@on_own_mesh
def scale_changes(model: Tree) -> Changes:
    """Returns trainable changes to the float scales and offsets of each packed weight, which start at zero.

    They are in the layout of those scales. `with_scales` applies them in a loss, and `merge_scales` stores them.
    """
    changes = {}
    for leaf in flatten(model)[0]:
        weight = leaf.value
        if isinstance(weight, PackedArray) and jnp.issubdtype(weight.scales.dtype, jnp.floating):
            names = ["scales", "offsets"] if _has_float_offsets(weight) else ["scales"]
            changes[leaf.path] = {name: jax.tree.map(_zeros, weight.scales) for name in names}
    if not changes:
        raise QuantizationError(
            "The model has no packed weight with float scales to train. Quantize it to a format such as sx.IQ4()."
        )
    return changes


@on_own_mesh
def with_scales(model: Tree, changes: Changes) -> Tree:
    """Returns a new model with the changed scales and offsets in float32, through which gradients reach `changes`."""
    return _changed(model, changes, lambda new, old: new)


@on_own_mesh
def merge_scales(model: Tree, changes: Changes) -> Tree:
    """Returns a new model with the changed scales and offsets in the dtypes that they had."""
    return _changed(model, changes, lambda new, old: new.astype(old.dtype))


def _changed(model: Tree, changes: Changes, stored: Callable[[jax.Array, jax.Array], jax.Array]) -> Tree:
    leaves, rebuild = flatten(model)
    packed = {leaf.path for leaf in leaves if isinstance(leaf.value, PackedArray)}
    unknown = sorted(changes.keys() - packed)
    if unknown:
        raise QuantizationError(f"The changes are for {unknown[0]}, which is no packed weight of this model.")

    def changed(weight: PackedArray, change: dict[str, PlainOrFlat]) -> PackedArray:
        parts = weight.parts()
        scales = jax.tree.map(lambda old, log: old * jnp.exp(log), weight.scales, change["scales"])
        if "offsets" in change:
            levels = weight.format.levels
            middle = (min(levels) + max(levels)) / 2

            def moved(offsets: jax.Array, old: jax.Array, new: jax.Array, shift: jax.Array) -> jax.Array:
                # The levels spread about their middle, and move in units of half their range.
                return offsets + middle * (old - new) + (max(levels) - middle) * (old * shift)

            offsets = jax.tree.map(moved, weight.offsets, weight.scales, scales, change["offsets"])
            parts["offsets"] = jax.tree.map(stored, offsets, weight.offsets)
        parts["scales"] = jax.tree.map(stored, scales, weight.scales)
        return weight.with_parts(parts, weight.sharding)

    return rebuild(
        [changed(leaf.value, changes[leaf.path]) if leaf.path in changes else leaf.value for leaf in leaves]
    )


def _has_float_offsets(weight: PackedArray) -> bool:
    return weight.format.has_offsets and not weight.format.offsets_are_zeros


def _zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, jnp.float32)
