"""`quantize` and `dequantize`: an array, or the weights of a whole model."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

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
from shardax.nn.selection import Chosen, Formats, chosen_formats
from shardax.nn.stock_layers import bind_packed
from shardax.quant import dense_values
from shardax.quant.formats import Format, period
from shardax.quant.packed import PackedArray
from shardax.quant.packed_kernel import in_place_of
from shardax.quant.quantizer import abstract_packed, quantize_array, rows_scaled_together


def quantize(tree: Any, formats: Formats) -> Any:
    """A kernel `[..., in, out]` as a `PackedArray`, or a new tree with packed weights in the same layouts.

        w = sx.quantize(kernel, sx.Affine(bits=4, group_size=64))
        model = sx.quantize(model, {"lm_head": None, "*.gate": sx.Int8(), "*": sx.MXFP4()})

    Stock NNX layers become ones that run their packed weight, Linen's take it as it is, and ties are kept.
    A packed weight is frozen: it is no `nnx.Param`. Attention's kernels are packed as matrices `[in, out]`.

    Args:
        tree: An array, a pytree or an NNX module; real or abstract, sharded or not.
        formats: A format for the weight of every layer, or `{glob: format}` over the dotted paths of weights
            or their modules. The first match wins, and None leaves a weight dense.

    Raises:
        QuantizationError: If a weight holds NaN or an infinity, its groups do not divide its inputs, or
            a glob matches nothing.
    """
    if isinstance(tree, np.ndarray | jax.Array | jax.ShapeDtypeStruct | PackedArray):
        with without_mesh():
            return quantize_array(tree, formats)  # type: ignore[arg-type]  # it refuses a table by name
    leaves, rebuild = flatten(tree)
    problems: list[ShardaxError] = []
    jobs: dict[int, tuple[Chosen, Target | None]] = {}
    for index, (leaf, chosen) in enumerate(
        zip(leaves, chosen_formats(tree, leaves, formats, problems), strict=True)
    ):
        if chosen is not None and getattr(leaf.value, "format", None) != chosen.format:
            try:
                jobs[index] = chosen, _target(leaf, chosen)
            except ShardaxError as error:
                problems.append(error)
    raise_all(problems)
    with without_mesh():
        values = [
            packed_into(leaf, *jobs[index]) if index in jobs else leaf.value
            for index, leaf in enumerate(leaves)
        ]
    return bind_packed(rebuild(values))


def dequantize(w: Any, dtype: DTypeLike | None = None) -> Any:
    """A `PackedArray` as a dense array, or a new tree with dense weights in the same layouts.

        kernel = sx.dequantize(packed, jnp.float32)
        sx.save_pretrained(sx.dequantize(model), "dense")

    Values are computed in float32 and rounded once, to `dtype` or else to the one that the weight computes in.
    In an NNX module each becomes an `nnx.Param` again. Other leaves stay as they are, adapters included.
    """
    if isinstance(w, PackedArray) and not isinstance(w.words, FlatArray):
        with without_mesh():
            return reshaped(refuse_overflow(dense_values.dequantize(w, dtype), "The weight"), kernel_shape(w))
    leaves, rebuild = flatten(w)
    if not leaves or (leaves[0].value is w and not isinstance(w, PackedArray)):
        raise FormatError(
            f"dequantize takes a PackedArray, or a tree that holds some, not {type(w).__name__}."
        )
    return rebuild(
        [_dense(leaf, dtype) if isinstance(leaf.value, PackedArray) else leaf.value for leaf in leaves]
    )


def _dense(leaf: Leaf, dtype: DTypeLike | None) -> Any:
    with without_mesh():
        dense = dense_values.dense_kernel_of(leaf.value if dtype is None else leaf.value.astype(dtype))
        if not is_abstract(dense):
            refuse_overflow(dense, leaf.path or "The weight")
    if isinstance(leaf.variable, Frozen):  # the new tree's Variable is made after this one
        leaf.variable = nnx.Param.from_metadata(dense, leaf.variable.get_metadata())
    return kernel_like(dense, leaf, same_memory=True)


def _abstract(leaf: Leaf, chosen: Chosen) -> PackedArray:
    matrix = abstract_packed(chosen.matrix.shape(leaf.shape), leaf.dtype, chosen.format, name=leaf.path)
    return _as_weight(matrix, leaf, chosen)


def _as_weight(matrix: PackedArray, leaf: Leaf, chosen: Chosen) -> PackedArray:
    """Returns a packed `[..., in, out]` as the leaf's layer holds it."""
    return in_place_of(leaf, matrix.T if chosen.matrix.transposed else matrix, chosen.matrix.features)


def _target(leaf: Leaf, chosen: Chosen) -> Target | None:
    """Where the packed weight goes: where the dense one is. None if that is on no mesh."""
    if isinstance(leaf.value, PackedArray):
        raise QuantizationError(
            f"{leaf.path} is packed already, as {leaf.value.format}, and {chosen.format} would round it a second "
            "time. Map it to None, or start from dense weights."
        )
    packed = _abstract(leaf, chosen)
    flat, sharding = current_layout(leaf.value)
    if not isinstance(sharding, NamedSharding):
        return None
    wanted = current_splits(leaf)
    if chosen.matrix.features is not None:
        wanted = chosen.matrix.features.matrix_splits(wanted)
    # A share that is no whole number of words cannot be packed, so such an axis is replicated, as by `Axes`.
    splits = tuple(
        axes if size % (step * math.prod(sharding.mesh.shape[axis] for axis in axes)) == 0 else ()
        for size, step, axes in zip(packed.shape, packed.grain(), wanted, strict=True)
    )
    layout = spec_of(splits) if flat is None else dataclasses.replace(flat, within=spec_of(splits))
    return target_of(dataclasses.replace(leaf, value=packed), layout, sharding.mesh)


def packed_into(leaf: Leaf, chosen: Chosen, target: Target | None) -> PackedArray:
    """The dense `leaf` in its chosen format, in `target` if there is one."""
    if is_abstract(leaf.value):
        return _abstract(leaf, chosen) if target is None else target.abstract()
    dense = leaf.value
    if chosen.matrix.features is not None:
        dense = reshaped(dense, chosen.matrix.shape(leaf.shape))
    if target is not None:
        dense = _in_whole_groups(dense, target, -1 if chosen.matrix.transposed else -2, chosen.format)
    if chosen.matrix.transposed:
        dense = dense.swapaxes(-1, -2)
    packed = _as_weight(quantize_array(dense, chosen.format, name=leaf.path), leaf, chosen)
    return packed if target is None else place(packed, target)


def _in_whole_groups(dense: Any, target: Target, grouped: int, format: Format) -> jax.Array:
    """`dense` in its logical shape on the target's devices. If it must move, each gets a share of its own."""
    sharding, splits = target.logical.in_memory(host=False).sharding, target.logical.splits
    if isinstance(buffer_of(dense), jax.core.Tracer) or not isinstance(sharding, NamedSharding):
        return gathered(dense)
    if isinstance(dense, FlatArray) or placement_of(dense) != Placement(dense.shape, sharding):
        inputs, outputs = dense.shape[grouped], -3 - grouped
        splits = finer(splits, outputs, dense.shape[outputs], sharding.mesh)
        step = math.lcm(rows_scaled_together(format, inputs), period(format.bits))
        splits = finer(splits, grouped, 1 if inputs % step else inputs // step, sharding.mesh)
    return move(dense, Placement(dense.shape, sharding.update(spec=spec_of(splits))))
