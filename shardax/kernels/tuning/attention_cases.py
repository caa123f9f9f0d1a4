"""Caches to check the kernel for one token's attention with, and their float64 results."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import BackendError
from shardax.kernels.attention.cached import Cached, attend_by_kernel
from shardax.kernels.mosaic.limits import device_obstacle
from shardax.kernels.problems import device_of

_GAP = 3  # slots before each ring


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    """One token for each of `rings`, which give a number of slots and of the tokens that went into them."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    features: int
    rings: tuple[tuple[int, int], ...]
    dtype: Any = jnp.bfloat16

    kernel = "attention"

    def __str__(self) -> str:
        lengths = ", ".join(str(length) for _, length in self.rings)
        return f"attention, {self.heads} heads on {self.kv_heads} of {self.dim}, {np.dtype(self.dtype)} after {lengths}"

    def operands(self) -> tuple[Any, ...]:
        """The query and the cache. Every slot that is not in use holds NaN."""
        random, (sizes, lengths) = np.random.default_rng(self.heads), np.array(self.rings, np.int32).T
        starts = np.cumsum(sizes + _GAP, dtype=np.int32) - sizes
        entries = np.full((starts[-1] + sizes[-1], self.kv_heads, self.features), np.nan, self.dtype)
        for start, used in zip(starts, np.minimum(sizes, lengths), strict=True):
            entries[start : start + used] = random.standard_normal((used, *entries.shape[1:]))
        query = random.standard_normal((len(sizes), 1, self.heads, self.dim)).astype(self.dtype)
        return query, Cached(entries, np.stack([starts, sizes], axis=1), lengths)

    def function(self, operands: tuple[Any, ...], *, interpret: bool) -> Any:
        """The jitted kernel. Raises `BackendError` if it cannot run here."""
        if not interpret and (reason := device_obstacle(device_of())):
            raise BackendError(f"the attention kernel cannot run: {reason}.")
        options = {"value_dim": self.value_dim, "scale": self.dim**-0.5, "interpret": interpret}
        return jax.jit(
            functools.partial(attend_by_kernel, cores=2 if interpret else device_of().cores, **options)
        )

    def exact(self, query: np.ndarray, cached: Cached) -> list[np.ndarray]:
        """The output and the log-sum-exp in float64."""
        outputs, log_sums = [], []
        for heads, (start, size), length in zip(query[:, 0], cached.rings, cached.lengths, strict=True):
            seen = np.asarray(cached.entries[start : start + min(size, length)], np.float64)
            seen = seen.repeat(self.heads // self.kv_heads, axis=1)
            weights = np.exp(
                np.einsum("hd,khd->kh", heads.astype(np.float64), seen[..., : self.dim]) * self.dim**-0.5
            )
            outputs.append(np.einsum("kh,khd->hd", weights / weights.sum(0), seen[..., -self.value_dim :]))
            log_sums.append(np.log(weights.sum(0)))
        return [np.stack(rows)[:, None] for rows in (outputs, log_sums)]


# Rings that are nearly empty, that take several turns and that have wrapped; groups of heads that fill
# part of a tile and more than one; and every width of load.
ATTENTION_CASES = (
    AttentionCase(8, 2, 128, 128, 256, ((160, 150), (32, 1), (20, 47))),
    AttentionCase(3, 3, 80, 80, 160, ((48, 33),), jnp.float16),
    AttentionCase(18, 1, 96, 96, 192, ((300, 290),)),
    AttentionCase(10, 1, 256, 256, 512, ((16, 16), (40, 17))),
)
