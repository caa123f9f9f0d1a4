"""JAX's primitives by name, in the groups that the analyses of a program treat alike."""

from collections.abc import Callable


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PLAIN_CALLS = _names("jit closed_call")

CALLS = PLAIN_CALLS | _names("custom_jvp_call custom_vjp_call")
"""Operations that run one program on their operands."""

RECOMPUTED = "remat2"
"""The operation that `jax.checkpoint` makes."""

REGIONS = frozenset((RECOMPUTED, "shard_map"))
"""Calls that change how their program is run."""

REPLICATING = ("psum", "pmax", "pmin", "all_gather")
"""Prefixes of the collectives that leave all devices with one value."""

SCATTERING = ("axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "reduce_scatter")
"""Prefixes of the collectives that give each device a value of its own."""

REARRANGING = _names("broadcast_in_dim iota reshape slice squeeze transpose")

MOVING = REARRANGING | _names(
    """all_gather all_gather_invariant concatenate convert_element_type custom_jvp_call device_put
    optimization_barrier pvary reshard sharding_constraint split stop_gradient"""
)
"""The operations on the way from a shard to a whole weight."""

ELEMENTWISE = _names(
    """abs add add_any and atan2 cbrt ceil clamp complex conj convert_element_type copy cos div eq erf exp
    exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter
    not or pow real reduce_precision rem round rsqrt select_n sign sin sqrt square stop_gradient sub tan
    tanh xor"""
)

COPYING = _names(
    """broadcast_in_dim convert_element_type copy device_put name pvary reshape reshard sharding_constraint
    squeeze stop_gradient transpose"""
)
"""Operations whose result holds the values of their one operand."""

ALONG_AXES = _names("cumlogsumexp cummax cummin cumprod cumsum rev sort top_k")
"""Operations that mix the entries along some axes, and keep those axes."""

_OTHER_ROW_WISE = _names(
    """acos acosh argmax argmin asin asinh atan atanh concatenate conv_general_dilated cosh dot_general
    dynamic_slice dynamic_update_slice erf_inv erfc gather lgamma pad sinh slice split stack tile unstack"""
)

ROW_WISE = ELEMENTWISE | COPYING | ALONG_AXES | _OTHER_ROW_WISE
"""Operations whose shapes and settings show whether they keep the rows of a batch independent."""


def saveable_except(names: frozenset[str]) -> Callable[..., bool]:
    """Returns the `jax.checkpoint` policy that keeps the results of all operations but these."""
    return lambda primitive, *operands, **params: primitive.name not in names
