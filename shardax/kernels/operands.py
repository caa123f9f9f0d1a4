"""Checking the operands of a product."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardax.errors import DtypeMismatchError, LayoutError, ShapeMismatchError
from shardax.layouts.flat_array import FlatArray
from shardax.quant.packed import PackedArray
from shardax.quant.splits import require_arrays

Weight: TypeAlias = PackedArray | jax.Array
Operand: TypeAlias = PackedArray | ArrayLike | jax.ShapeDtypeStruct
"""What a caller may pass as either side of a product."""


def checked_operands(
    x: Operand, w: Operand, *, grouped: bool = False, transposed: bool = False
) -> tuple[jax.Array, Weight]:
    """Returns `x` and `w` as arrays that can be multiplied. `transposed` says that `w` is `[out, in]`."""
    if isinstance(x, PackedArray):
        raise DtypeMismatchError(f"The packed weight is the second operand, but the first is {x}.")
    if isinstance(w, FlatArray):
        raise LayoutError(
            "Cannot multiply by a weight in a flat or ragged layout. Call sx.unshard on it first."
        )
    x = jnp.asarray(x)
    if isinstance(w, PackedArray):
        require_arrays(w, "multiply by")
    else:
        w = jnp.asarray(w)
    if not (jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(w.dtype, jnp.floating)):
        raise DtypeMismatchError(f"Both operands must be floats, but x is {x.dtype} and w is {w.dtype}.")
    _check_shapes(x, w, grouped=grouped, transposed=transposed)
    return x, w


def _check_shapes(x: jax.Array, w: Weight, *, grouped: bool, transposed: bool) -> None:
    if grouped:
        expected = "x [rows, in] and w [experts, in, out]"
        ranks_fit = x.ndim == 2 and w.ndim == 3
    else:
        weight_axes = "[out, in]" if transposed else "[in, out]"
        expected = f"x [..., in] and w {weight_axes}"
        ranks_fit = x.ndim > 0 and w.ndim == 2
    input_axis = -1 if transposed else -2
    if ranks_fit and x.shape[-1] == w.shape[input_axis]:
        return
    hint = ""
    if ranks_fit and x.shape[-1] in w.shape[-2:]:
        hint = " The weight looks transposed: pass w.T."
    elif w.ndim == 3 and not grouped:
        hint = " For stacked weights, use vmap, scan or sx.kernels.grouped_matmul."
    raise ShapeMismatchError(f"Expected {expected}, but x is {x.shape} and w is {w.shape}.{hint}")
