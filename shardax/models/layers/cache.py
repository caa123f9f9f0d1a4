"""The key-value cache.

Each attention layer has one pool of slots for all sequences. A sequence gets a ring of as many whole blocks
as it will fill, so a short one holds fewer than a long one. Under a sliding window the ring is no longer
than the window, and each token takes the slot of the one that has just left it.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.dtypes import float_dtype
from shardax.errors import CapacityError, ConfigError
from shardax.kernels.attention.cached import Cached, attend_to_cache
from shardax.layouts.placement import spec_of
from shardax.models.layers.context import Context

_SHORTEST_CAPACITY = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """How generation keeps keys and values.

    Attributes:
        block_size: The tokens in a block.
        blocks: The most blocks that one sequence may hold. None allows as many as a call needs.
        dtype: The float dtype of keys and values. None is the model's.
    """

    block_size: int = 16
    blocks: int | None = None
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        for name, size in (("block_size", self.block_size), ("blocks", self.blocks)):
            if name == "blocks" and size is None:
                continue
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise ConfigError(f"The cache's {name} must be an integer of at least 1, but is {size!r}.")
            object.__setattr__(self, name, int(size))  # a narrow NumPy integer would wrap in products
        object.__setattr__(self, "dtype", float_dtype(self.dtype))


def bucket(size: int | np.integer, least: int = 1) -> int:
    """Returns the next power of two, so that similar sizes share a compiled program."""
    return max(least, 1 << (int(size) - 1).bit_length())


def assign_rings(
    config: CacheConfig, prompt_lengths: np.ndarray, new_tokens: int, window: int | None, groups: int = 1
) -> tuple[np.ndarray, int]:
    """Returns each prompt's ring, as a first slot and a size `[batch, 2]`, and the number of slots in the pool.

    Each of `groups` runs of rows has an equal share of the pool, within which its slots are counted.
    """
    tokens = prompt_lengths + new_tokens - 1  # the last new token is never fed back
    needed = -(-tokens // config.block_size)
    if config.blocks is not None and needed.max() > config.blocks:
        row = int(needed.argmax())
        raise CapacityError(
            f"Prompt {row} has {prompt_lengths[row]} tokens and {new_tokens} more were asked for, which "
            f"takes {needed[row]} blocks of {config.block_size}, but the cache allows {config.blocks}. "
            "Shorten it, or load with a larger `cache=CacheConfig(blocks=...)`."
        )
    least_blocks = math.ceil(_SHORTEST_CAPACITY / config.block_size)
    blocks = min(config.blocks or math.inf, bucket(needed.max(), least_blocks))
    longest = int(min(window or math.inf, blocks * config.block_size))
    sizes = np.minimum(needed * config.block_size, longest).reshape(groups, -1)
    rows = sizes.shape[1]
    fullest_group = sizes.sum(axis=1).max()
    slots = min(bucket(fullest_group, rows * _SHORTEST_CAPACITY), rows * longest)
    starts = np.cumsum(sizes, axis=1) - sizes
    rings = np.stack([starts, sizes], axis=-1)
    return rings.reshape(-1, 2).astype(np.int32), groups * slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """One layer's pool of `entries` and its `rings`, as in `Cached`.

    The mesh's `head_axes` split the heads. Its `row_axes` split the rings, and the pool with them.
    """

    entries: jax.Array
    rings: jax.Array
    head_axes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    row_axes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    def attend(
        self, queries: jax.Array, entries: jax.Array | None, context: Context, **options: Any
    ) -> tuple[jax.Array, jax.Array, Self]:
        """Attends to the cache and to the new `entries` `[batch, time, kv heads, features]`, and stores those.

        Returns the two results of `attend_to_cache`, which takes the `options`, and the new pages.
        `entries` is None if there is one token and these pages have it already.
        """
        if self.row_axes:
            context = dataclasses.replace(context, inputs=None, shared={})
            return self._attend_on_each_device(queries, entries, context, options)
        if entries is not None:
            entries = entries.astype(self.entries.dtype)
        options |= {"head_axes": self.head_axes, "kernel": context.attention}
        if entries is None or entries.shape[1] == 1:
            written = self if entries is None else self._written(entries, context)
            cached = Cached(written.entries, self.rings, context.positions[:, 0] + 1)
            return *attend_to_cache(queries, cached, None, **options), written
        # A chunk may overwrite what its own first tokens still see, so it is stored afterwards.
        cached = Cached(self.entries, self.rings, context.positions[:, 0])
        results = attend_to_cache(queries, cached, entries, **options)
        results, pages = jax.lax.optimization_barrier((results, self))
        return *results, pages._written(entries, context)

    def _attend_on_each_device(
        self, queries: jax.Array, entries: jax.Array | None, context: Context, options: dict[str, Any]
    ) -> tuple[jax.Array, jax.Array, Self]:
        """Attends in a `shard_map`. The compiler cannot see that a row's slots are local, and would gather the pool."""

        def local(pool: jax.Array, rings: jax.Array, *arguments: Tree) -> tuple[jax.Array, ...]:
            output, log_sum, pages = Pages(pool, rings).attend(*arguments, **options)
            return output, log_sum, pages.entries

        rows = jax.P(self.row_axes)
        pool = jax.P(self.row_axes, self.head_axes)
        heads = jax.P(self.row_axes, None, self.head_axes)
        output, log_sum, written = jax.shard_map(
            local, in_specs=(pool, rows, heads, heads, rows), out_specs=(heads, heads, pool), check_vma=False
        )(self.entries, self.rings, queries, entries, context)
        return output, log_sum, dataclasses.replace(self, entries=written)

    def _written(self, entries: jax.Array, context: Context) -> Self:
        """Returns the pages with `entries`. Of a chunk, it skips padding and tokens whose slot a later one takes."""
        assert context.real is not None
        (batch, time) = entries.shape[:2]
        starts = self.rings[:, :1]
        sizes = self.rings[:, 1:]
        slots = starts + jax.lax.rem(context.positions, sizes)
        if time > 1:
            steps = jnp.arange(time)[None]
            first_kept = context.real.sum(axis=1, keepdims=True) - sizes
            kept = context.real & (steps >= first_kept)
            slots = jnp.where(kept, slots, len(self.entries))
            pool = self.entries.at[slots].set(entries, mode="drop")
        elif batch > 1:
            pool = self.entries.at[slots].set(entries, mode="promise_in_bounds", unique_indices=True)
        else:  # XLA would make a scatter of one row into three launches
            pool = jax.lax.dynamic_update_slice_in_dim(self.entries, entries[0], slots[0, 0], 0)
        return dataclasses.replace(self, entries=pool)


@dataclasses.dataclass(frozen=True)
class CacheSpace:
    """Makes the shapes of one part's state, for a batch of prompts and `new_tokens` more for each.

    `dtype` is the model's. The mesh's `row_axes` split the batch, and its `head_axes` the part's heads.
    """

    config: CacheConfig
    dtype: DTypeLike
    prompt_lengths: np.ndarray
    new_tokens: int
    mesh: Mesh | None = None
    row_axes: tuple[str, ...] = ()
    head_axes: tuple[str, ...] = ()
    # The rings of the pages that were made so far, by their `id`.
    rings: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def array(
        self, shape: tuple[int, ...], dtype: DTypeLike | None = None, *, heads_axis: int | None = None
    ) -> Tree:
        """Returns an abstract array `[batch, *shape]`, by default in the model's dtype.

        Axis `heads_axis` of `shape` is split as heads are.
        """
        dtype = self.dtype if dtype is None else dtype
        return self._abstract(len(self.prompt_lengths), shape, dtype, heads_axis)

    def pages(self, heads: int, features: int, window: int | None) -> Pages:
        """Returns an entry `[heads, features]` for each token, or for the last `window` of them."""
        groups = self._device_count(self.row_axes)
        rings, slots = assign_rings(self.config, self.prompt_lengths, self.new_tokens, window, groups)
        dtype = self.dtype if self.config.dtype is None else self.config.dtype
        entries = self._abstract(slots, (heads, features), dtype, 0)
        pages = Pages(entries, self.array((2,), jnp.int32), self._axes_for_heads(heads), self.row_axes)
        self.rings[id(pages)] = rings
        return pages

    def _device_count(self, axes: tuple[str, ...]) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[name] for name in axes)

    def _axes_for_heads(self, heads: int) -> tuple[str, ...]:
        return () if heads % self._device_count(self.head_axes) else self.head_axes

    def _abstract(self, rows: int, shape: tuple[int, ...], dtype: DTypeLike, heads_axis: int | None) -> Tree:
        if self.mesh is None:
            return jax.ShapeDtypeStruct((rows, *shape), dtype)
        splits = [self._axes_for_heads(size) if axis == heads_axis else () for axis, size in enumerate(shape)]
        sharding = NamedSharding(self.mesh, spec_of((self.row_axes, *splits)))
        return jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=sharding)
