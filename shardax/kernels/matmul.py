"""The product of activations and a packed or dense weight."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardax.kernels.mesh_product import placed_product, set_up_product
from shardax.kernels.operands import Operand, checked_operands
from shardax.kernels.problems import Choice
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.quant.packed import PackedArray


def matmul(
    x: ArrayLike, w: PackedArray | ArrayLike, *, implementation: str | Choice | None = None
) -> jax.Array:
    """Returns `x @ w` for `x` `[..., in]` and a packed or dense `w` `[in, out]`, in the dtype of `x`.

    Sums are kept in float32. The gradient flows to `x`, and to a packed weight's float scales and offsets. No dense
    copy is kept for it. A weight that is split over a mesh stays where it is.

    Args:
        x: Float activations.
        w: A `PackedArray` or a dense array.
        implementation: "reference", "xla", "pallas", or "interpret" to emulate a GPU kernel. One that
            cannot run raises `BackendError`. None picks by device, format and shape, as `sx.kernels.explain` reports.

    Example:
        >>> w = sx.quantize(jnp.ones((64, 2)), sx.Affine(bits=4, group_size=64))
        >>> sx.matmul(jnp.ones((1, 64)), w)
        Array([[64., 64.]], dtype=float32)
    """
    return _product(x, w, implementation, transposed=False)


def matmul_transposed(
    x: ArrayLike, table: PackedArray | ArrayLike, *, implementation: str | Choice | None = None
) -> jax.Array:
    """Returns `x @ table.T` for a `table` `[out, in]`, as a tied head needs, with no transposed copy of it."""
    if isinstance(table, PackedArray):
        return matmul(x, table.T, implementation=implementation)
    return _product(x, table, implementation, transposed=True)


def explain(x: Operand, w: Operand, *, implementation: str | Choice | None = None) -> Choice:
    """Returns the back end that `matmul(x, w)` takes, or `grouped_matmul` for stacked experts, and why.

    Nothing is computed, and the operands may be `ShapeDtypeStruct`s.

    Example:
        >>> print(sx.kernels.explain(x, w))
        xla (fused): this is a CPU; there are at most 4 rows
    """
    choices = []

    def record_choice(x: Operand, w: Operand) -> None:
        is_grouped = len(getattr(w, "shape", ())) == 3
        x, w = checked_operands(x, w, grouped=is_grouped)
        choices.append(set_up_product(x, w, implementation, announce=False).choice)

    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((x, w))):
        jax.eval_shape(record_choice, x, w)
    else:
        record_choice(x, w)
    return choices[0]


@on_own_mesh
def _product(x: Operand, w: Operand, implementation: str | Choice | None, *, transposed: bool) -> jax.Array:
    x, w = checked_operands(x, w, transposed=transposed)
    setup = set_up_product(x, w, implementation, transposed=transposed)
    if x.size == 0 or w.size == 0:
        outputs = w.shape[0] if transposed else w.shape[1]
        return jnp.zeros((*x.shape[:-1], outputs), x.dtype)
    return placed_product(setup, x, w, None)
