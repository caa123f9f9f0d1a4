"""Codes to floats inside a GPU kernel, with no integer-to-float conversion.

A GPU converts 16 integers a clock on each core, but does 64 logic operations. So a code is moved into
the mantissa of a constant, and the constant is subtracted later. Everything here is plain `lax` on
operands of one width, which the interpreter runs just as the GPU does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.quant.formats import MXFP4, Affine, Format, Integer


def integer_bias(bits: int, dtype: Any) -> int:
    """What `levels` adds to an integer code.

    In float32 the code goes to the top of the mantissa, so that the bias can be taken off a sum without
    loss. In 16 bits it stays at the bottom, where the lower half of a shifted word has it.
    """
    return 1 << (bits if dtype == jnp.float32 else jnp.finfo(dtype).nmant)


def levels(words: jax.Array, index: int, format: Format, dtype: Any) -> jax.Array:
    """Code `index` of each word in `dtype`: an integer plus its bias, or four times an E2M1 value."""
    info, start = jnp.finfo(dtype), index * format.bits
    if isinstance(format, MXFP4):
        sign = 1 << (info.bits - 1)
        raw = _with_exponent(_field(words, start, info.nmant - 1, dtype), 7 << (info.nmant - 1), 2.0, dtype)
        # That is 2 3 4 6 8 12 16 24. The first two are subnormal codes, and stand for 0 and 2.
        magnitude = lax.bitcast_convert_type(jnp.minimum(raw, raw * 2 - 4), _unsigned(dtype))
        signs = _field(words, start + 3, info.bits - 1, dtype) & _unsigned(dtype).type(sign)
        return lax.bitcast_convert_type(magnitude | signs, dtype)
    bias = integer_bias(format.bits, dtype)
    place = info.nmant - (bias.bit_length() - 1)
    return _with_exponent(_field(words, start, place, dtype), ((1 << format.bits) - 1) << place, bias, dtype)


def coefficients(
    scales: jax.Array, offsets: jax.Array | None, format: Format, dtype: Any
) -> tuple[jax.Array, Any, jax.Array | None]:
    """`(factor, zero, offset)` in `dtype`, so that a weight is `(level - zero) * factor + offset`."""
    if isinstance(format, MXFP4):
        power = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        return (power * 0.25).astype(dtype), None, None
    factor, bias = scales.astype(jnp.float32).astype(dtype), integer_bias(format.bits, dtype)
    if isinstance(format, Affine):
        assert offsets is not None
        return factor, float(bias), offsets.astype(jnp.float32).astype(dtype)
    assert isinstance(format, Integer)
    if offsets is None:
        return factor, float(bias + (1 << (format.bits - 1))), None
    zero = _with_exponent(offsets.astype(jnp.uint32), 0xFF, 1 << 23, jnp.float32) - float((1 << 23) - bias)
    return factor, zero.astype(dtype), None


def _unsigned(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{jnp.finfo(dtype).bits}")


def _field(words: jax.Array, start: int, place: int, dtype: Any) -> jax.Array:
    """Bit `start` of each word moved to bit `place` of an unsigned integer as wide as `dtype`."""
    half = 16 if dtype != jnp.float32 and start >= 16 else 0  # so the two halves of a word share a shift
    distance = start - half - place
    moved = words if distance == 0 else words >> distance if distance > 0 else words << -distance
    return (moved >> half if half else moved).astype(_unsigned(dtype))


def _with_exponent(field: jax.Array, mask: int, constant: float, dtype: Any) -> jax.Array:
    unsigned = _unsigned(dtype)
    pattern = np.array(constant, dtype).view(unsigned)[()]
    return lax.bitcast_convert_type((field & unsigned.type(mask)) | pattern, dtype)
