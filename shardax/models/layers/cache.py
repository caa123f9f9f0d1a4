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
    dtype: Any = None

    def __post_init__(self) -> None:
        for name in ("block_size",) if self.blocks is None else ("block_size", "blocks"):
            size = getattr(self, name)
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
    """Returns the first slot and the size `[batch, 2]` for these prompts and their continuations, and the pool's size.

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
    blocks = min(config.blocks or math.inf, bucket(needed.max(), -(-_SHORTEST_CAPACITY // config.block_size)))
    longest = int(min(window or math.inf, blocks * config.block_size))
    sizes = np.minimum(needed * config.block_size, longest).reshape(groups, -1)
    rows = sizes.shape[1]
    slots = min(bucket(sizes.sum(axis=1).max(), rows * _SHORTEST_CAPACITY), rows * longest)
    rings = np.stack([np.cumsum(sizes, axis=1) - sizes, sizes], axis=-1)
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
        """The two results of `attend_to_cache`, and the pages with `entries` `[batch, time, kv heads, features]`.

        None says that there is one token, and that these pages have it.
        """
        if self.row_axes:
            places = dataclasses.replace(context, inputs=None, shared={})
            return self._attend_on_each_device(queries, entries, places, options)
        entries = None if entries is None else entries.astype(self.entries.dtype)
        options |= {"head_axes": self.head_axes, "kernel": context.attention}
        if entries is None or entries.shape[1] == 1:
            written = self if entries is None else self._written(entries, context)
            cached = Cached(written.entries, self.rings, context.positions[:, 0] + 1)
            return *attend_to_cache(queries, cached, None, **options), written
        # A chunk may overwrite what its own first tokens still see, so it is stored afterwards.
        cached = Cached(self.entries, self.rings, context.positions[:, 0])
        results, pages = jax.lax.optimization_barrier(
            (attend_to_cache(queries, cached, entries, **options), self)
        )
        return *results, pages._written(entries, context)

    def _attend_on_each_device(
        self, queries: jax.Array, entries: jax.Array | None, context: Context, options: dict[str, Any]
    ) -> tuple[jax.Array, jax.Array, Self]:
        """The compiler cannot know that a row's slots are on the row's device, and would gather the pool."""

        def local(pool: jax.Array, rings: jax.Array, *arguments: Any) -> tuple[jax.Array, ...]:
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
        """Of a chunk, padding is left out, and so is a token whose slot a later one takes."""
        assert context.real is not None
        (batch, time) = entries.shape[:2]
        starts = self.rings[:, :1]
        sizes = self.rings[:, 1:]
        slots = starts + jax.lax.rem(context.positions, sizes)
        if time > 1:
            kept = context.real & (jnp.arange(time)[None] >= context.real.sum(axis=1, keepdims=True) - sizes)
            pool = self.entries.at[jnp.where(kept, slots, len(self.entries))].set(entries, mode="drop")
        elif batch > 1:
            pool = self.entries.at[slots].set(entries, mode="promise_in_bounds", unique_indices=True)
        else:  # XLA would make a scatter of one row into three launches
            pool = jax.lax.dynamic_update_slice_in_dim(self.entries, entries[0], slots[0, 0], 0)
        return dataclasses.replace(self, entries=pool)


@dataclasses.dataclass(frozen=True)
class Room:
    """Makes the shapes of one part's state, for a batch of prompts and `new_tokens` more for each.

    `dtype` is the model's. The mesh's `row_axes` split the batch, and its `head_axes` the part's heads.
    """

    config: CacheConfig
    dtype: Any
    prompt_lengths: np.ndarray
    new_tokens: int
    mesh: Mesh | None = None
    row_axes: tuple[str, ...] = ()
    head_axes: tuple[str, ...] = ()
    rings: dict[int, np.ndarray] = dataclasses.field(
        default_factory=dict
    )  # by the id of the pages made so far

    def array(self, shape: tuple[int, ...], dtype: Any = None, *, heads_axis: int | None = None) -> Any:
        """Returns `[batch, *shape]`, by default in the model's dtype.

        Axis `heads_axis` of `shape` is split as heads are.
        """
        return self._shaped(
            len(self.prompt_lengths), shape, self.dtype if dtype is None else dtype, heads_axis
        )

    def pages(self, heads: int, features: int, window: int | None) -> Pages:
        """Returns an entry `[heads, features]` for each token, or for the last `window` of them."""
        groups = self._ways(self.row_axes)
        rings, slots = assign_rings(self.config, self.prompt_lengths, self.new_tokens, window, groups)
        dtype = self.dtype if self.config.dtype is None else self.config.dtype
        entries = self._shaped(slots, (heads, features), dtype, 0)
        pages = Pages(entries, self.array((2,), jnp.int32), self._splitting(heads), self.row_axes)
        self.rings[id(pages)] = rings
        return pages

    def _ways(self, names: tuple[str, ...]) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[name] for name in names)

    def _splitting(self, heads: int) -> tuple[str, ...]:
        return () if heads % self._ways(self.head_axes) else self.head_axes

    def _shaped(self, rows: int, shape: tuple[int, ...], dtype: Any, heads_axis: int | None) -> Any:
        splits = (self._splitting(size) if axis == heads_axis else () for axis, size in enumerate(shape))
        sharding = self.mesh and NamedSharding(self.mesh, spec_of((self.row_axes, *splits)))
        return jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=sharding)
