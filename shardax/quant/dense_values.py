"""Dense values from a packed weight: all of them, or some rows of an embedding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from shardax.errors import FormatError, ShapeMismatchError
from shardax.layouts.derived import reshaped
from shardax.layouts.features import kernel_shape
from shardax.layouts.host_memory import on_device
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import gathered
from shardax.quant.local_weight import local_weight
from shardax.quant.packed import PackedArray
from shardax.quant.splits import Names, Split, first_index, only_axes, require_arrays, split_of, typed_spec
from shardax.quant.values import values


def dequantize(w: PackedArray, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns the dense values of the packed weight `w`, in `dtype` or else `w.dtype`, and sharded as `w` is.

    Values are computed in float32 and rounded once.
    """
    if not isinstance(w, PackedArray):
        raise FormatError(f"dequantize takes a PackedArray, not {type(w).__name__}.")
    require_arrays(w, "dequantize")
    cast = w if dtype is None else w.astype(dtype)  # which checks that it is a float dtype
    return _dequantize(w, cast.dtype, split_of(w))


def dense_kernel_of(w: PackedArray) -> Any:
    """Returns the dense weight in its layer's shape, from any layout. An abstract weight gives a `ShapeDtypeStruct`."""
    if is_abstract(w):
        return jax.ShapeDtypeStruct(kernel_shape(w), w.dtype)
    whole = jax.tree.map(on_device, gathered(w.plain()))
    return reshaped(dequantize(whole), kernel_shape(w))


def take_rows(w: PackedArray, ids: ArrayLike) -> jax.Array:
    """Returns the rows `ids` of a packed embedding `[vocab, hidden]` as `[*ids.shape, hidden]`, and decodes no others.

    The embedding is grouped along `hidden`, so it is a transposed packed array. As with `jnp.take`,
    a negative id counts from the end and one out of range gives NaN.
    """
    ids = jnp.asarray(ids)
    if w.ndim != 2 or not w.transposed:
        raise ShapeMismatchError(
            f"An embedding is [vocab, hidden], grouped along hidden, but found {w}. "
            "Make it as quantize(table.T, format).T."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ShapeMismatchError(f"Row ids must be integers, not {ids.dtype}.")
    require_arrays(w, "take rows of")
    return _take_rows(w, ids, split_of(w, ids))


def stored_values(w: PackedArray, input_names: Names = ()) -> jax.Array:
    """Returns the float32 `[..., in, out]` of one device's parts, with rows in stored order."""
    inputs = w.shape[-1 if w.transposed else -2]
    dense = values(local_weight(w, first_index(input_names, inputs)))
    return dense if w.divisor is None else dense / w.divisor


def _local_values(w: PackedArray, input_names: Names = ()) -> jax.Array:
    dense = stored_values(w, input_names)
    if w.order is not None:
        dense = jnp.take_along_axis(dense, jnp.argsort(w.order)[..., None], axis=-2)
    return dense.mT if w.transposed else dense


@functools.partial(jax.jit, static_argnums=(1, 2))
def _dequantize(w: PackedArray, dtype: np.dtype, split: Split | None) -> jax.Array:
    if split is None:
        return _local_values(w).astype(dtype)
    axis = -1 if w.transposed else -2
    spec = list(split.spec)
    if w.order is not None:  # a device's logical rows are stored on all the others
        spec[axis] = ()
    dense = split.run(lambda w: _local_values(w, spec[axis]).astype(dtype), [(w, tuple(spec))], tuple(spec))
    return split.reshard(dense, split.spec)


@functools.partial(jax.jit, static_argnums=2)
def _take_rows(w: PackedArray, ids: jax.Array, split: Split | None) -> jax.Array:
    vocabulary, hidden = w.shape
    vocabulary_names = () if split is None else split.spec[0]
    hidden_names = () if split is None else split.spec[1]

    def look_up(w: PackedArray, ids: jax.Array) -> jax.Array:
        wanted = ids.reshape(-1).astype(jnp.int32)
        wanted = jnp.where(wanted < 0, wanted + vocabulary, wanted)
        local = wanted - first_index(vocabulary_names, w.shape[0])
        parts = {
            name: part if name == "order" else jnp.take(part, local, axis=-1, mode="clip")
            for name, part in w.parts().items()
        }
        rows = stored_values(w.with_parts(parts, None), hidden_names).T
        if vocabulary_names:
            is_here = (local >= 0) & (local < w.shape[0])
            rows = lax.psum(jnp.where(is_here[:, None], rows, 0), vocabulary_names)
        if hidden_names:
            whole = jnp.zeros((len(rows), hidden), rows.dtype)
            start = first_index(hidden_names, rows.shape[1])
            rows = lax.psum(lax.dynamic_update_slice_in_dim(whole, rows, start, 1), hidden_names)
        if w.order is not None:
            rows = rows[:, jnp.argsort(w.order)]
        is_valid = (wanted >= 0) & (wanted < vocabulary)
        rows = jnp.where(is_valid[:, None], rows, jnp.nan)
        return rows.astype(w.dtype).reshape(*ids.shape, hidden)

    if split is None:
        return look_up(w, ids)
    # The ids stay split only over mesh axes that do not split the weight.
    ids_spec = typed_spec(ids)
    free_spec = tuple(only_axes(names, set(names) - split.names) for names in ids_spec)
    rows = split.run(look_up, [(w, split.spec), (ids, free_spec)], (*free_spec, ()))
    return split.reshard(rows, (*ids_spec, ()))
