"""Restoring into a quantized target whose weights are packed differently from the checkpoint's.

Each restored weight takes the form in which it was stored.
"""

import dataclasses
from collections.abc import Sequence

import jax
from flax import nnx

from shardax.aliases import Tree
from shardax.io.formats.leaf_info import LeafInfo
from shardax.io.formats.orbax.contents import Contents
from shardax.layouts.derived import kernel_like
from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.trees import Leaf, flatten
from shardax.nn.matrices import features_of
from shardax.quant.packed import PackedArray


def are_both_quantized(wanted: Sequence[LeafInfo], folder: Contents) -> bool:
    """Returns whether the target has packed weights, and the checkpoint has some at the target's paths."""
    stored = (folder.find(leaf.paths) for leaf in wanted)
    return any(leaf.packing for leaf in wanted) and any(saved and saved.packing for saved in stored)


def dense_where_stored_otherwise(like: Tree, folder: Contents) -> Tree:
    """Returns `like` with dense shapes for each packed weight that was stored dense, or as another matrix."""

    def differs(leaf: Leaf) -> bool:
        saved = folder.find((leaf.path, *leaf.aliases))
        if saved is None or not isinstance(leaf.value, PackedArray):
            return False
        if saved.packing is None:
            return True
        is_alike = (saved.shape, saved.packing.transposed) == (leaf.shape, leaf.value.transposed)
        return saved.packing.format == leaf.value.format and not is_alike

    def dense(leaf: Leaf) -> jax.ShapeDtypeStruct:
        shapes = jax.ShapeDtypeStruct(kernel_shape(leaf.value), leaf.dtype)
        if leaf.variable is not None:  # the new tree's Variable is made after this one
            leaf.variable = nnx.Param.from_metadata(shapes, leaf.variable.get_metadata())
        return kernel_like(shapes, leaf, same_memory=True)

    leaves, rebuild = flatten(like)
    if not any(map(differs, leaves)):
        return like
    return rebuild([dense(leaf) if differs(leaf) else leaf.value for leaf in leaves])


def packed_since(folder: Contents, like: Tree, wanted: Sequence[LeafInfo]) -> dict[str, Features]:
    """Returns the features of the kernels that are dense in `like`, and were saved as matrices of fewer axes."""
    stored = {}
    for leaf in wanted:
        saved = folder.find(leaf.paths)
        if saved and saved.packing and not leaf.packing and len(saved.shape) < len(leaf.shape):
            stored[leaf.path] = saved.shape, leaf.shape
    known = features_of(like, flatten(like)[0]) if stored else {}
    features = {}
    for path, (matrix, kernel) in stored.items():
        # Calibration may have found other inputs than those that are guessed for a custom module.
        stack = len(matrix) - 2
        readings = [Features(kernel[stack:cut], kernel[cut:]) for cut in range(stack + 1, len(kernel))]
        fitting = [
            reading
            for reading in (known.get(path), *readings)
            if reading and reading.matrix_shape(kernel) == matrix
        ]
        if fitting:
            features[path] = fitting[0]
    return features


def as_stored(leaf: LeafInfo, folder: Contents, features: Features | None, quantized: bool) -> LeafInfo:
    """Returns what the checkpoint must hold for `leaf`. In a `quantized` target, a weight may come back frozen."""
    saved = folder.find(leaf.paths)
    if quantized and saved and saved.packing:
        leaf = dataclasses.replace(leaf, trainable=None)
    return leaf if features is None else dataclasses.replace(leaf, shape=features.matrix_shape(leaf.shape))
