"""Packing and unpacking the weights of a whole tree, each in the layout that it has."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.errors import FormatError, QuantizationError, ShardaxError, raise_all
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.composite import Frozen
from shardax.layouts.derived import current_splits, finer, kernel_like, reshaped
from shardax.layouts.device_casts import refuse_overflow
from shardax.layouts.features import kernel_shape
from shardax.layouts.flat_array import FlatArray, buffer_of, placement_of
from shardax.layouts.placement import Placement, spec_of
from shardax.layouts.reshard import move
from shardax.layouts.targets import Target, current_layout, is_abstract, target_of
from shardax.layouts.tree_moves import gathered, place
from shardax.layouts.trees import Leaf, flatten
from shardax.nn.selection import Chosen, MixedFormats, chosen_formats
from shardax.nn.stock_layers import bind_packed
from shardax.quant import dense_values
from shardax.quant.formats import Format, period
from shardax.quant.packed import PackedArray
from shardax.quant.packed_kernel import in_place_of
from shardax.quant.quantizer import abstract_packed, quantize_array, rows_scaled_together


def quantize_to_nearest(tree: Tree, formats: MixedFormats) -> Tree:
    """Does the work of `sx.quantize` without calibration."""
    leaves, rebuild = flatten(tree)
    problems: list[ShardaxError] = []
    chosen = {}
    for index, choice in enumerate(chosen_formats(tree, leaves, formats, problems)):
        current_format = getattr(leaves[index].value, "format", None)
        if choice is not None and choice.format != current_format:
            chosen[index] = choice
    targets = packed_targets(leaves, chosen, problems)
    raise_all(problems)
    with without_mesh():
        values = [
            packed_into(leaf, chosen[index], targets[index]) if index in chosen else leaf.value
            for index, leaf in enumerate(leaves)
        ]
    return bind_packed(rebuild(values))


def dequantize(w: Tree, dtype: DTypeLike | None = None) -> Tree:
    """Returns a `PackedArray` as a dense array, or a new tree with dense weights in the same layouts.

        kernel = sx.dequantize(packed, jnp.float32)
        sx.save_pretrained(sx.dequantize(model), "dense")

    Values are computed in float32 and rounded once, to `dtype` or else to the one that the weight computes in.
    In an NNX module each becomes an `nnx.Param` again. Other leaves stay as they are, adapters included.
    """
    if isinstance(w, PackedArray) and not isinstance(w.words, FlatArray):
        with without_mesh():
            dense = refuse_overflow(dense_values.dequantize(w, dtype), "The weight")
            return reshaped(dense, kernel_shape(w))
    leaves, rebuild = flatten(w)
    if not leaves or (leaves[0].value is w and not isinstance(w, PackedArray)):
        raise FormatError(
            f"dequantize takes a PackedArray, or a tree that holds some, not {type(w).__name__}."
        )
    values = [_dense(leaf, dtype) if isinstance(leaf.value, PackedArray) else leaf.value for leaf in leaves]
    return rebuild(values)


def _dense(leaf: Leaf, dtype: DTypeLike | None) -> Tree:
    with without_mesh():
        dense = dense_values.dense_kernel_of(leaf.value if dtype is None else leaf.value.astype(dtype))
        if not is_abstract(dense):
            refuse_overflow(dense, leaf.path or "The weight")
    if isinstance(leaf.variable, Frozen):  # the new tree's Variable is made after this one
        leaf.variable = nnx.Param.from_metadata(dense, leaf.variable.get_metadata())
    return kernel_like(dense, leaf, same_memory=True)


def abstract_weight(leaf: Leaf, chosen: Chosen) -> PackedArray:
    """Returns the packed form of `leaf`, with shapes for parts."""
    matrix = abstract_packed(chosen.matrix.shape(leaf.shape), leaf.dtype, chosen.format, name=leaf.path)
    return _as_weight(matrix, leaf, chosen)


def _as_weight(matrix: PackedArray, leaf: Leaf, chosen: Chosen) -> PackedArray:
    """Returns a packed `[..., in, out]` as the leaf's layer holds it."""
    return in_place_of(leaf, matrix.T if chosen.matrix.transposed else matrix, chosen.matrix.features)


def packed_targets(
    leaves: Sequence[Leaf], chosen: Mapping[int, Chosen], problems: list[ShardaxError]
) -> dict[int, Target | None]:
    """Returns where each chosen leaf goes, by its index. What cannot be packed is added to `problems`."""
    targets = {}
    for index, choice in chosen.items():
        try:
            targets[index] = _target(leaves[index], choice)
        except ShardaxError as error:
            problems.append(error)
    return targets


def _target(leaf: Leaf, chosen: Chosen) -> Target | None:
    """Returns where the packed weight goes: where the dense one is. None if that is on no mesh."""
    if isinstance(leaf.value, PackedArray):
        raise QuantizationError(
            f"{leaf.path} is packed already, as {leaf.value.format}, and {chosen.format} would round it a second "
            "time. Map it to None, or start from dense weights."
        )
    packed = abstract_weight(leaf, chosen)
    flat, sharding = current_layout(leaf.value)
    if not isinstance(sharding, NamedSharding):
        return None
    wanted = current_splits(leaf)
    if chosen.matrix.features is not None:
        wanted = chosen.matrix.features.matrix_splits(wanted)
    # A share that is no whole number of words cannot be packed, so such an axis is replicated, as by `Axes`.
    splits = []
    for size, grain, axes in zip(packed.shape, packed.grain(), wanted, strict=True):
        devices = math.prod(sharding.mesh.shape[axis] for axis in axes)
        splits.append(axes if size % (grain * devices) == 0 else ())
    spec = spec_of(tuple(splits))
    layout = spec if flat is None else dataclasses.replace(flat, within=spec)
    return target_of(dataclasses.replace(leaf, value=packed), layout, sharding.mesh)


def packed_into(leaf: Leaf, chosen: Chosen, target: Target | None) -> PackedArray:
    """Rounds the dense `leaf` to nearest in its chosen format, in `target` if there is one."""
    if is_abstract(leaf.value):
        return abstract_weight(leaf, chosen) if target is None else target.abstract()
    dense = leaf.value
    if chosen.matrix.features is not None:
        dense = reshaped(dense, chosen.matrix.shape(leaf.shape))
    if target is not None:
        input_axis = -1 if chosen.matrix.transposed else -2
        dense = _in_whole_groups(dense, target, input_axis, chosen.format)
    if chosen.matrix.transposed:
        dense = dense.swapaxes(-1, -2)
    packed = _as_weight(quantize_array(dense, chosen.format, name=leaf.path), leaf, chosen)
    return packed if target is None else place(packed, target)


def _in_whole_groups(dense: Tree, target: Target, input_axis: int, format: Format) -> jax.Array:
    """Returns `dense` in its logical shape on the target's devices. If it must move, each gets whole groups of it."""
    sharding = target.logical.in_memory(host=False).sharding
    splits = target.logical.splits
    if isinstance(buffer_of(dense), jax.core.Tracer) or not isinstance(sharding, NamedSharding):
        return gathered(dense)
    if isinstance(dense, FlatArray) or placement_of(dense) != Placement(dense.shape, sharding):
        inputs = dense.shape[input_axis]
        output_axis = -1 if input_axis == -2 else -2
        splits = finer(splits, output_axis, dense.shape[output_axis], sharding.mesh)
        step = math.lcm(rows_scaled_together(format, inputs), period(format.bits))
        splits = finer(splits, input_axis, 1 if inputs % step else inputs // step, sharding.mesh)
    return move(dense, Placement(dense.shape, sharding.update(spec=spec_of(splits))))
