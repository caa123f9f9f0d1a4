"""Attention to a cache. On a GPU the step of one token takes a kernel, as XLA's loop would wait for the host."""

import functools
from collections.abc import Callable

import jax

from shardax.kernels.attention.backends import announce_blockwise
from shardax.kernels.attention.spans import ACCELERATOR_SPAN, Cached, attend_in_spans
from shardax.kernels.attention.token_kernel import TokenCase, attend_by_kernel
from shardax.kernels.mosaic.limits import device_obstacle
from shardax.kernels.mosaic.token_attention import token_attention_obstacle
from shardax.kernels.platforms import on_platform
from shardax.kernels.problems import device_of
from shardax.kernels.trust.first_use import first_use_obstacle
from shardax.kernels.varying import mesh_of


def attend_to_cache(
    query: jax.Array,
    cached: Cached,
    own: jax.Array | None,
    *,
    value_dim: int,
    scale: float | None,
    window: int | None,
    head_axes: tuple[str, ...] = (),
    kernel: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[batch, time, heads, value dim]`, and the log-sum-exp of each query's scores.

    Args:
        query: `[batch, time, heads, dim]`.
        own: The entries `[batch, time, kv heads, features]` of the queries' tokens, which follow the cached
            ones. None says that there is one token, that it is cached already, and that no ring is longer
            than the window.
        head_axes: The mesh axes that split the heads.
        kernel: "blockwise" keeps a GPU in XLA too.
    """
    device = device_of(query)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    in_xla = functools.partial(attend_in_spans, value_dim=value_dim, scale=scale, window=window)
    if own is not None or kernel == "blockwise" or device.platform != "gpu":
        return in_xla(query, cached, own, on_cpu=device.platform == "cpu")
    cause = device_obstacle(device) or token_attention_obstacle(query, cached.entries, value_dim)
    if cause:
        if len(cached.entries) > ACCELERATOR_SPAN:
            announce_blockwise(cause)
        return in_xla(query, cached, None, on_cpu=False)
    cause = first_use_obstacle(TokenCase.like(query, cached.entries, value_dim), device)
    if cause:
        announce_blockwise(cause)
        return in_xla(query, cached, None, on_cpu=False)
    by_kernel: Callable[..., tuple[jax.Array, jax.Array]]
    by_kernel = functools.partial(attend_by_kernel, value_dim=value_dim, scale=scale, cores=device.cores)
    mesh = mesh_of(query, cached)
    if not mesh.empty and not mesh.are_all_axes_manual:
        heads = jax.P(None, None, head_axes)
        specs = heads, Cached(jax.P(None, head_axes), jax.P(), jax.P())
        by_kernel = jax.shard_map(by_kernel, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    elsewhere = functools.partial(in_xla, own=None, on_cpu=True)
    return on_platform("cuda", by_kernel, elsewhere, query, cached)
