"""A product whose operands are rounded to FP8, forwards and backwards.

Each operand is scaled by its own largest entry at that moment, so there is no state to train or to save. The scales
are powers of two. Rounding then does not depend on them, and so neither on how a batch is split, except for entries
that are over 10,000 times smaller than the largest.
"""

import functools
import string
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.kernels.varying import equally_varying

AxisPairs: TypeAlias = tuple[Sequence[int], Sequence[int]]
OutSharding: TypeAlias = NamedSharding | PartitionSpec | None

_VALUES = jnp.float8_e4m3fn
_GRADIENTS = jnp.float8_e5m2  # less precision, for a wider range
_MANTISSA = (1 << 23) - 1  # the mask of a float32's mantissa


class _Rounded(NamedTuple):
    """An array as FP8 codes, and the float32 scalar by which they are to be multiplied."""

    codes: jax.Array
    scale: jax.Array


def fp8_dot_general(
    x: jax.Array,
    w: jax.Array,
    dimension_numbers: tuple[AxisPairs, AxisPairs],
    precision: object = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Returns `jax.lax.dot_general` of the operands in FP8, for a Flax layer's `dot_general`."""
    dtype = jnp.dtype(preferred_element_type or jnp.result_type(x, w))
    subscripts = _subscripts(x.ndim, w.ndim, *dimension_numbers)
    return fp8_product(subscripts, out_sharding, x.astype(dtype), w.astype(dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def fp8_product(
    subscripts: tuple[str, str, str], out_sharding: OutSharding, x: jax.Array, w: jax.Array
) -> jax.Array:
    """Returns the einsum in FP8. It is jitted so that a traced program shows it as one operation of this name."""
    return _product(subscripts, out_sharding, *equally_varying((x, w)))


def _subscripts(left_axes: int, right_axes: int, summed: AxisPairs, batch: AxisPairs) -> tuple[str, str, str]:
    """Returns the einsum's names for the axes of both operands and of the result."""
    left = string.ascii_lowercase[:left_axes]
    right = list(string.ascii_uppercase[:right_axes])
    for left_indices, right_indices in (summed, batch):
        for on_left, on_right in zip(left_indices, right_indices, strict=True):
            right[on_right] = left[on_left]
    result = [left[axis] for axis in batch[0]]
    result += [name for name in left if name not in right]
    result += [name for name in right if name not in left]
    return left, "".join(right), "".join(result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(
    subscripts: tuple[str, str, str], out_sharding: OutSharding, x: jax.Array, w: jax.Array
) -> jax.Array:
    return _forward(subscripts, out_sharding, x, w)[0]


def _forward(
    subscripts: tuple[str, str, str], out_sharding: OutSharding, x: jax.Array, w: jax.Array
) -> tuple[jax.Array, tuple[_Rounded, _Rounded]]:
    left, right, result = subscripts
    operands = _round(x, _VALUES), _round(w, _VALUES)
    return _einsum(f"{left},{right}->{result}", *operands, x.dtype, out_sharding), operands


def _backward(
    subscripts: tuple[str, str, str],
    out_sharding: OutSharding,
    operands: tuple[_Rounded, _Rounded],
    gradient: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    left, right, result = subscripts
    x, w = operands
    rounded = _round(gradient, _GRADIENTS)
    d_x = _einsum(f"{result},{right}->{left}", rounded, w, gradient.dtype, _typed_sharding(x.codes))
    d_w = _einsum(f"{left},{result}->{right}", x, rounded, gradient.dtype, _typed_sharding(w.codes))
    return d_x, d_w


_product.defvjp(_forward, _backward)


def _round(array: jax.Array, dtype: DTypeLike) -> _Rounded:
    """Returns `array` in `dtype`, under the least power of two that keeps it in range."""
    least_scale = jnp.abs(array).max(initial=0).astype(jnp.float32) / float(jnp.finfo(dtype).max)
    bits = lax.bitcast_convert_type(jnp.maximum(least_scale, jnp.finfo(jnp.float32).tiny), jnp.uint32)
    power_of_two = (bits + _MANTISSA) >> 23 << 23  # any set bit of the mantissa carries into the exponent
    scale = lax.bitcast_convert_type(power_of_two, jnp.float32)
    return _Rounded((array.astype(jnp.float32) / scale).astype(dtype), scale)


def _einsum(
    subscripts: str, left: _Rounded, right: _Rounded, dtype: DTypeLike, out_sharding: OutSharding
) -> jax.Array:
    # The sums of codes are too large for float16.
    wide = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    sums = jnp.einsum(
        subscripts, left.codes, right.codes, preferred_element_type=wide, out_sharding=out_sharding
    )
    return (sums * (left.scale * right.scale).astype(wide)).astype(dtype)


def _typed_sharding(array: jax.Array) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None
