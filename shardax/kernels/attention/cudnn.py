"""cuDNN's flash attention, through `jax.nn.dot_product_attention`.

JAX's public call takes no segments, only a mask. So packed rows go in chunks of queries, each with the
keys up to its end and a mask of that size.
"""

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp

from shardax.kernels.attention.visibility import padded, visible
from shardax.kernels.kept import is_costly

ABSENT = "cuDNN compiles only for a GPU that is present"

_MULTIPLE = 128
_CHUNK = 2048


def cudnn_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    *,
    scale: float,
    window: int | None,
    implementation: Any = "cudnn",
    chunk: int = _CHUNK,
) -> jax.Array:
    """As `attend`. With `implementation="xla"` the same calls run on any device."""
    time, size = query.shape[1], value.shape[-1]
    value = jnp.pad(value, [(0, 0)] * 3 + [(0, key.shape[-1] - size)])  # the call takes one size for both
    query, key, value = (padded(array, _MULTIPLE) for array in (query, key, value))
    attend = functools.partial(jax.nn.dot_product_attention, scale=scale, implementation=implementation)
    if segments is None:
        sides = None if window is None or window >= time else (window - 1, 0)
        return attend(query, key, value, is_causal=True, local_window_size=sides)[:, :time, :, :size]

    def of_chunk(start: int, query: Any, key: Any, value: Any, segments: Any) -> jax.Array:
        stop = min(start + chunk, query.shape[1])
        first = 0 if window is None else max(start - window + 1, 0) // _MULTIPLE * _MULTIPLE
        sides = segments[:, start:stop], segments[:, first:stop]
        mask = visible(jnp.arange(start, stop), jnp.arange(first, stop), window, sides)[:, None]
        return attend(query[:, start:stop], key[:, first:stop], value[:, first:stop], mask=mask)

    operands = query, key, value, padded(segments, _MULTIPLE, "edge")
    without_mask = jax.checkpoint(of_chunk, policy=is_costly, static_argnums=0)
    return jnp.concatenate([without_mask(start, *operands) for start in range(0, time, chunk)], 1)[
        :, :time, :, :size
    ]


def cudnn_obstacle(query: Any, key: Any, value: Any, packed: bool, window: int | None) -> str | None:
    """Why cuDNN cannot run these operands on this process's GPUs, or None if it can."""
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 and float16, not {query.dtype}"
    if value.shape[-1] > key.shape[-1]:
        return "cuDNN takes no values that are larger than the keys"
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    default = jax.config.jax_default_device
    if not gpus or not (isinstance(default, str | None) or default in gpus):
        return ABSENT
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and mesh
        heads = query.shape[2], key.shape[2]
        return thread.submit(_refusal, gpus[0], query.dtype, heads, key.shape[-1], packed, window).result()


@functools.cache
def _refusal(gpu: Any, dtype: Any, heads: Any, size: int, packed: bool, window: int | None) -> str | None:
    """Compiles a short row. What cuDNN takes depends on its release and on the GPU, so it is asked."""

    def total(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        segments = jnp.zeros(query.shape[:2], jnp.int32) if packed else None
        short = window and min(window, _MULTIPLE)
        return cudnn_attention(query, key, value, segments, scale=1.0, window=short).sum()

    where = jax.sharding.make_single_device_sharding(gpu)
    query, key = (jax.ShapeDtypeStruct((1, 2 * _MULTIPLE, n, size), dtype, sharding=where) for n in heads)
    try:
        jax.jit(jax.grad(total, (0, 1, 2))).lower(query, key, key).compile()
    except (RuntimeError, ValueError) as error:
        return f"cuDNN refuses it ({str(error).strip().splitlines()[0][:200]})"
    return None
