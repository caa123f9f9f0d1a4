"""Causal attention, by the fastest kernel that the device has."""

import dataclasses
import functools
import math
import numbers

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.errors import BackendError, DtypeMismatchError, ShapeMismatchError
from shardax.kernels.attention.blockwise import ACCELERATOR_BLOCK, portable_attention
from shardax.kernels.attention.cudnn import Cudnn
from shardax.kernels.attention.flash import FlashKernel, flash_attention
from shardax.kernels.attention.flash_case import CudnnCase
from shardax.kernels.attention.splash import Splash
from shardax.kernels.attention.stand_in import StandIn, standing_in
from shardax.kernels.attention.visibility import apply_sinks, keys_up_to_queries
from shardax.kernels.problems import Choice, Shaped, device_of
from shardax.kernels.slower import announce
from shardax.kernels.trust.first_use import check_status, first_use_obstacle
from shardax.kernels.varying import equally_varying, mesh_of
from shardax.layouts.placement import splits_of

KERNELS = ("blockwise", "cudnn", "splash")
ABSENT = "cuDNN compiles only for a GPU that is present"
SCOPE = "shardax_attend"
"""In the name of each of attention's operations, in a compiled program or a profile."""


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None = None,
    *,
    offset: int | jax.Array | None = None,
    scale: float | None = None,
    window: int | None = None,
    kernel: str | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Returns causal attention, as `[batch, time, heads, value dim]`, in memory that is linear in the length.

    Args:
        query: `[batch, time, heads, dim]`.
        key: `[batch, keys, kv heads, dim]`.
        value: `[batch, keys, kv heads, value dim]`.
        segments: Integers `[batch, keys]`. A token sees only its own document, which is a run of equal ids.
        offset: The index among the keys of the first query's token, from 0 to `keys - time`. It may be a
            traced scalar. None is for whole rows, which have as many queries as keys.
        scale: The factor of the scores. None means `dim ** -0.5`.
        window: How many tokens a query sees, itself included.
        kernel: One of `KERNELS`, or None for the fastest that applies.
        sinks: `[heads]`, a score that joins each softmax and has no value.
    """
    check_shapes(query, key, value, segments, sinks)
    offset = _checked_offset(offset, query.shape[1], key.shape[1])
    if window is not None and window < 1:
        raise ShapeMismatchError(f"window must be None or at least 1, but is {window}.")
    if window is not None and window >= key.shape[1]:
        window = None
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    choice = choose_attention(query, key, value, segments is not None, window, kernel)
    on_cpu = device_of(query).platform == "cpu"
    is_slower = choice.kernel == "blockwise" and kernel is None and not on_cpu and choice.reason != ABSENT
    if is_slower and key.shape[1] > ACCELERATOR_BLOCK:
        announce_blockwise(choice.reason)

    flash: FlashKernel | None = None
    if choice.kernel == "splash":
        flash = Splash(scale, window)
    elif choice.kernel == "cudnn" and standing_in.value:
        has_any_offset = window is None and not isinstance(offset, int)
        flash = Cudnn(scale, window, stand_in=StandIn(0.5 if has_any_offset else 1.0))
    elif choice.kernel == "cudnn":
        flash = Cudnn(scale, window)
    if isinstance(offset, int):
        call = _Call(flash, scale, window, on_cpu, offset)
        return _attend_rows(call, query, key, value, segments, sinks, None)
    call = _Call(flash, scale, window, on_cpu)
    return _attend_rows(call, query, key, value, segments, sinks, offset)


def choose_attention(
    query: Shaped, key: Shaped, value: Shaped, packed: bool, window: int | None, kernel: str | None
) -> Choice:
    """Returns the kernel that `attend` takes, and why. `packed` says whether the rows have segments."""
    if kernel is not None and kernel not in KERNELS:
        raise BackendError(f"The attention kernel must be None or one of {KERNELS}, not {kernel!r}.")
    if kernel == "blockwise":
        return Choice("xla", "blockwise", reason="it was asked for")
    device = device_of(query)
    cause: str | None = f"this is {device}"
    if device.platform in _BY_PLATFORM and kernel in (None, _BY_PLATFORM[device.platform][0]):
        flash, obstacle = _BY_PLATFORM[device.platform]
        cause = obstacle(query, key, value, packed, window)
        if cause is None and flash == "cudnn":
            return Choice("xla", flash, reason=f"this is {device}; {check_status(device)}")
        if cause is None:
            return Choice("pallas", flash, reason=f"this is {device}")
    if kernel is not None:
        raise BackendError(f"{kernel} attention cannot run: {cause}. Choose None or 'blockwise'.")
    return Choice("xla", "blockwise", reason=cause or "")


def announce_blockwise(cause: str) -> None:
    """Warns, once for each cause, that an accelerator has no attention kernel."""
    announce(
        "Attention takes the slower blockwise form",
        cause,
        "Set model.attention = 'blockwise' to accept that.",
    )


def _cudnn_obstacle(
    query: Shaped, key: Shaped, value: Shaped, packed: bool, window: int | None
) -> str | None:
    case = CudnnCase(
        query.dtype.name,
        query.shape[2] // key.shape[2],
        key.shape[3],
        value.shape[3],
        packed=packed,
        windowed=window is not None,
        continued=key.shape[1] > query.shape[1],
    )
    device = device_of(query)
    if cause := case.obstacle(device, interpret=False):
        return cause
    if device.index is None:
        return None if standing_in.value else ABSENT
    return first_use_obstacle(case, device)


def _splash_obstacle(
    query: Shaped, key: Shaped, value: Shaped, packed: bool, window: int | None
) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float32):
        return f"splash attention takes bfloat16 and float32, not {query.dtype}"
    if jax.config.jax_enable_x64:
        return "splash attention cannot be traced under jax_enable_x64"
    for features in (key.shape[-1], value.shape[-1]):
        if features % 64:
            return f"splash attention takes heads of a multiple of 64 features, not {features}"
    return None


_BY_PLATFORM = {"gpu": ("cudnn", _cudnn_obstacle), "tpu": ("splash", _splash_obstacle)}


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that is static about a call of `attend`. Without a `flash` kernel it is blockwise."""

    flash: FlashKernel | None
    scale: float
    window: int | None
    on_cpu: bool
    offset: int = 0

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segments: jax.Array | None,
        sinks: jax.Array | None,
        traced_offset: jax.Array | None,
    ) -> jax.Array:
        offset = self.offset if traced_offset is None else traced_offset
        key = key.astype(query.dtype)
        value = value.astype(query.dtype)
        operands = keys_up_to_queries(query, key, value, segments, offset=offset, window=self.window)
        operands, sinks = equally_varying((operands, sinks))
        if self.flash is not None:
            return flash_attention(self.flash, operands, sinks)
        output, log_sum = portable_attention(
            operands, scale=self.scale, window=self.window, on_cpu=self.on_cpu
        )
        return apply_sinks(output, log_sum, sinks)


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope(SCOPE)
def _attend_rows(call: _Call, query: jax.Array, key: jax.Array, *others: Tree) -> jax.Array:
    """Makes the call. Along Explicit mesh axes, each device takes the rows and heads that it has of `query`.

    The analysis of microbatches knows this function by its name, as one that treats each row alone.
    """
    mesh = mesh_of(query, key, others)
    if not mesh.explicit_axes:
        return call(query, key, *others)
    spec = jax.typeof(query).sharding.spec
    row_axes, _, head_axes, _ = splits_of(spec, 4)
    if key.shape[2] % math.prod(mesh.shape[name] for name in head_axes):
        head_axes = ()
    heads = jax.P(row_axes, None, head_axes)
    specs = heads, heads, heads, jax.P(row_axes), jax.P(head_axes), jax.P()
    with jax.sharding.use_abstract_mesh(mesh):
        operands = jax.tree.map(lambda spec, array: jax.reshard(array, spec), specs, (query, key, *others))
        return jax.reshard(call(*operands), spec)


def check_shapes(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, sinks: jax.Array | None
) -> None:
    """Raises unless the operands of attention fit together."""
    if not _shapes_fit(query, key, value):
        raise ShapeMismatchError(
            "Attention takes a query [batch, time, heads, dim], a key [batch, keys, kv heads, dim] and a value "
            "[batch, keys, kv heads, value dim], with heads a multiple of kv heads, but got "
            f"{query.shape}, {key.shape} and {value.shape}."
        )
    if segments is not None and segments.shape != key.shape[:2]:
        raise ShapeMismatchError(
            f"segments needs an id for each key, {key.shape[:2]}, but is {segments.shape}."
        )
    if sinks is not None and sinks.shape != query.shape[2:3]:
        raise ShapeMismatchError(
            f"sinks needs a score for each of {query.shape[2]} heads, but is {sinks.shape}."
        )


def _shapes_fit(query: jax.Array, key: jax.Array, value: jax.Array) -> bool:
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    if 0 in query.shape[1:] or 0 in key.shape[1:]:
        return False
    batch, _, heads, dim = query.shape
    key_batch, _, kv_heads, key_dim = key.shape
    return (
        batch == key_batch and dim == key_dim and heads % kv_heads == 0 and key.shape[:3] == value.shape[:3]
    )


def _checked_offset(offset: int | jax.Array | None, time: int, keys: int) -> int | jax.Array:
    """Returns `offset` as an int that is known to be in range, or as a tracer that is clipped to the range."""
    if offset is None and time != keys:
        raise ShapeMismatchError(
            f"There are {time} queries and {keys} keys. Give the offset of the first query among the keys."
        )
    if offset is None:
        return 0
    if not isinstance(offset, numbers.Integral):
        if jnp.ndim(offset) or not jnp.issubdtype(jnp.result_type(offset), jnp.integer):
            raise DtypeMismatchError(f"offset must be one integer, but is {jax.typeof(offset)}.")
        if isinstance(offset, jax.core.Tracer) and time <= keys:
            return jnp.clip(offset, 0, keys - time).astype(jnp.int32)
    if isinstance(offset, jax.core.Tracer) or not 0 <= int(offset) <= keys - time:
        raise ShapeMismatchError(f"{time} queries from offset {offset} do not lie within {keys} keys.")
    return int(offset)
