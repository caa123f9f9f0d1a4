"""Choosing how attention runs, and running it on each device's rows and heads."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardax.errors import BackendError, ShardaxWarning
from shardax.kernels.attention.blockwise import blockwise_attention
from shardax.kernels.attention.cudnn import ABSENT, cudnn_attention, cudnn_obstacle
from shardax.kernels.attention.splash import splash_attention, splash_obstacle
from shardax.kernels.problems import Choice, device_of

KERNELS = ("blockwise", "cudnn", "splash")

_CPU_BLOCK, _ACCELERATOR_BLOCK, _SMALLEST_BLOCK = 256, 1024, 256
_BY_PLATFORM = {"gpu": ("cudnn", cudnn_obstacle), "tpu": ("splash", splash_obstacle)}
_announced = {ABSENT}  # which slows nothing


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    kernel: str | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Causal attention, as `[batch, time, heads, value dim]`.

    Args:
        query: `[batch, time, heads, dim]`.
        key: `[batch, time, kv heads, dim]`.
        value: `[batch, time, kv heads, value dim]`.
        segments: int32 `[batch, time]`, rising along each row. A token sees only its own segment.
        scale: Of the scores. None is `dim ** -0.5`.
        window: How many tokens a query sees, itself included.
        kernel: One of `KERNELS`, or None for the fastest that applies.
        sinks: `[heads]`, a score that joins each softmax and has no value.
    """
    choice = choose_attention(
        query, key, value, segments is not None, window, kernel, sinks=sinks is not None
    )
    on_cpu = _on_cpu(query)
    options: dict[str, Any] = {"scale": query.shape[-1] ** -0.5 if scale is None else scale, "window": window}
    if choice.kernel == "blockwise":
        if kernel is None and not on_cpu and query.shape[1] > _ACCELERATOR_BLOCK:
            announce_blockwise(choice.reason)
        return _portable(query, key, value, segments, on_cpu=on_cpu, sinks=sinks, **options)
    platform, fused = ("cuda", cudnn_attention) if choice.kernel == "cudnn" else ("tpu", splash_attention)
    # A tracer does not show its device, so the choice was made for the default one.
    return lax.platform_dependent(
        *(query, key, value, segments),
        default=functools.partial(_portable, on_cpu=True, **options),
        **{platform: functools.partial(on_each_device, functools.partial(fused, **options))},
    )


def choose_attention(
    query: Any,
    key: Any,
    value: Any,
    packed: bool,
    window: int | None,
    kernel: str | None,
    *,
    sinks: bool = False,
) -> Choice:
    """The kernel that `attend` takes, and why."""
    if kernel is not None and kernel not in KERNELS:
        raise BackendError(f"The attention kernel must be None or one of {KERNELS}, not {kernel!r}.")
    if kernel == "blockwise":
        return Choice("xla", "blockwise", reason="it was asked for")
    device = device_of(query)
    cause: str | None = f"this is {device}"
    fused, obstacle = _BY_PLATFORM.get(device.platform, (None, None))
    if fused and obstacle and kernel in (None, fused):
        cause = (
            f"{fused} attention takes no sinks here" if sinks else obstacle(query, key, value, packed, window)
        )
        if cause is None and jax.typeof(query).manual_axis_type.varying:
            cause = f"{fused} attention needs check_vma=False in the shard_map around it"
        if cause is None:
            return Choice("xla" if fused == "cudnn" else "pallas", fused, reason=f"this is {device}")
    if kernel is not None:
        raise BackendError(f"{kernel} attention cannot run: {cause}. Choose None or 'blockwise'.")
    return Choice("xla", "blockwise", reason=cause or "")


def on_each_device(
    kernel: Callable[..., jax.Array], query: jax.Array, key: jax.Array, value: jax.Array, segments: Any
) -> jax.Array:
    """A kernel that the compiler cannot split, on a share of the rows and heads.

    No tracer shows how Auto axes split it. Those left within a step are tensor parallel, so they take
    heads first, and any others take rows first.
    """
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(query).sharding.mesh if mesh.empty else mesh
    if not (free := frozenset(mesh.axis_names).difference(mesh.manual_axes)):
        return kernel(query, key, value, segments)
    shares: dict[int, tuple[str, ...]] = {2: (), 0: ()} if mesh.manual_axes else {0: (), 2: ()}
    for name in filter(free.__contains__, mesh.axis_names):
        for axis, names in shares.items():
            if key.shape[axis] % math.prod(mesh.shape[each] for each in (*names, name)) == 0:
                shares[axis] += (name,)
                break
    rows, heads = jax.P(shares[0]), jax.P(shares[0], None, shares[2])
    mapped = jax.shard_map(
        kernel,
        mesh=mesh,
        in_specs=(heads, heads, heads, rows),
        out_specs=heads,
        axis_names=free,
        check_vma=False,
    )
    return mapped(query, key, value, segments)


def _on_cpu(query: jax.Array) -> bool:
    return device_of(query).platform == "cpu"


def _portable(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: Any, *, on_cpu: bool, **options: Any
) -> jax.Array:
    # XLA's CPU back end has no float16 product with a float32 sum, and is faster in float32 than in bfloat16.
    dtype = jnp.promote_types(query.dtype, jnp.float32) if on_cpu else query.dtype
    block = _CPU_BLOCK if on_cpu else _ACCELERATOR_BLOCK
    block = min(block, max(options["window"] or block, _SMALLEST_BLOCK))
    q, k, v = (operand.astype(dtype) for operand in (query, key, value))
    return blockwise_attention(q, k, v, segments, block=block, **options).astype(query.dtype)


def announce_blockwise(cause: str) -> None:
    """Warns, once for each cause, that an accelerator has no attention kernel."""
    if cause not in _announced:
        _announced.add(cause)
        message = f"Attention takes the slower blockwise form: {cause}."
        warnings.warn(
            f"{message} Set model.attention = 'blockwise' to accept that.", ShardaxWarning, stacklevel=3
        )
