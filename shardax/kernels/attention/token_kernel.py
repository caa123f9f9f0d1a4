"""Launching the GPU kernel by which one token attends to a cache, and caches to check it with."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardax.aliases import Tree
from shardax.kernels.attention.spans import Cached, attend_in_spans
from shardax.kernels.mosaic.launcher import run_kernel
from shardax.kernels.mosaic.limits import device_obstacle
from shardax.kernels.mosaic.token_attention import TokenAttention
from shardax.kernels.problems import Device, Shaped, device_of
from shardax.kernels.trust.cases import Case

_GAP = 3  # slots before each ring
_EMULATED_CORES = 2
# A ring that takes each warp several turns, one that is nearly empty, and one that has wrapped around.
_RINGS = ((2200, 2150), (32, 1), (20, 47))


def attend_by_kernel(
    query: jax.Array, cached: Cached, *, value_dim: int, scale: float, cores: int, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Runs `attend_to_cache` for one token a sequence, on one GPU or in the emulator."""
    batch, _, heads, _ = query.shape
    cached = Cached(cached.entries, cached.rings.astype(jnp.int32), cached.lengths.astype(jnp.int32))
    kernels = TokenAttention(query[:, 0], cached.entries, value_dim, scale, cores)
    split_shapes = [
        jax.ShapeDtypeStruct((batch, heads, kernels.splits, value_dim), jnp.float32),
        jax.ShapeDtypeStruct((batch, heads, kernels.splits), jnp.float32),
    ]
    means, log_sums = run_kernel(kernels.split_kernel(), (query, cached), split_shapes, interpret=interpret)
    result_shapes = [
        jax.ShapeDtypeStruct((batch, 1, heads, value_dim), query.dtype),
        jax.ShapeDtypeStruct((batch, 1, heads), jnp.float32),
    ]
    operands = (means, log_sums, cached.rings, cached.lengths)
    output, log_sum = run_kernel(kernels.merge_kernel(), operands, result_shapes, interpret=interpret)
    return output, log_sum


@dataclasses.dataclass(frozen=True)
class TokenCase(Case):
    """One token for each of `rings`. A ring is given by its number of slots, and of the tokens that went into it."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    features: int
    rings: tuple[tuple[int, int], ...]
    dtype: str = "bfloat16"

    @staticmethod
    def like(query: Shaped, entries: Shaped, value_dim: int) -> "TokenCase":
        """Returns a case with the same heads."""
        _, _, heads, dim = query.shape
        _, kv_heads, features = entries.shape
        group = heads // kv_heads
        kv_heads = min(kv_heads, 2)
        return TokenCase(group * kv_heads, kv_heads, dim, value_dim, features, _RINGS, query.dtype.name)

    def __str__(self) -> str:
        lengths = ", ".join(str(length) for _, length in self.rings)
        return f"attention, {self.heads} heads on {self.kv_heads} of {self.dim}, {self.dtype} after {lengths}"

    @property
    def subject(self) -> str:
        return "the kernel for cached attention"

    def obstacle(self, device: Device, *, interpret: bool) -> str | None:
        return None if interpret else device_obstacle(device)

    def operands(self) -> tuple[np.ndarray, Cached]:
        """Returns the query and the cache. Every slot that is not in use holds NaN."""
        random = np.random.default_rng(self.heads)
        sizes, lengths = np.array(self.rings, np.int32).T
        starts = np.cumsum(sizes + _GAP, dtype=np.int32) - sizes
        entries = np.full((starts[-1] + sizes[-1], self.kv_heads, self.features), np.nan, self.dtype)
        for start, used in zip(starts, np.minimum(sizes, lengths), strict=True):
            entries[start : start + used] = random.standard_normal((used, *entries.shape[1:]))
        # Large queries make the softmax sharp, so that the output of a long ring is no smaller than a short one's.
        query = 3 * random.standard_normal((len(sizes), 1, self.heads, self.dim))
        return query.astype(self.dtype), Cached(entries, np.stack([starts, sizes], axis=1), lengths)

    def by_kernel(self, *operands: Tree, interpret: bool) -> Sequence[jax.Array]:
        cores = _EMULATED_CORES if interpret else device_of().cores
        return attend_by_kernel(
            *operands, value_dim=self.value_dim, scale=self.dim**-0.5, cores=cores, interpret=interpret
        )

    def by_xla(self, *operands: Tree) -> Sequence[jax.Array]:
        query, cached = operands
        return attend_in_spans(
            query.astype(jnp.float32),
            cached,
            None,
            value_dim=self.value_dim,
            scale=self.dim**-0.5,
            window=None,
            on_cpu=False,
        )
