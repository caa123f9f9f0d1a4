"""The paged key-value cache.

Each attention layer has one pool of blocks for all sequences. A table, shared by the layers, lists the
blocks of each sequence, so a short sequence holds fewer than a long one:

    table [batch, blocks]      pool [pool blocks, block size, kv heads, head dim]
    sequence 0: 0 1 2          token 37 of sequence 0, in blocks of 16: slot 5 of block table[0, 2]
    sequence 1: 3 - -          a dash points past the pool: nothing is written there, nor attended to
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from shardax.dtypes import float_dtype
from shardax.errors import CapacityError, ConfigError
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
        sizes = {"block_size": self.block_size, "blocks": 1 if self.blocks is None else self.blocks}
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise ConfigError(f"The cache's {name} must be an integer of at least 1, but is {size!r}.")
        object.__setattr__(self, "dtype", float_dtype(self.dtype))


def bucket(size: int | np.integer, least: int = 1) -> int:
    """The next power of two, so that similar sizes share a compiled program."""
    return max(least, 1 << (int(size) - 1).bit_length())


def assign_blocks(config: CacheConfig, prompt_lengths: np.ndarray, new_tokens: int) -> tuple[np.ndarray, int]:
    """The table `[batch, blocks]` for these prompts and their continuations, and the size of the pool."""
    tokens = prompt_lengths + new_tokens - 1  # the last new token is never fed back
    needed = -(-tokens // config.block_size)
    width = bucket(needed.max(), -(-_SHORTEST_CAPACITY // config.block_size))
    if config.blocks is not None:
        if needed.max() > config.blocks:
            row = int(needed.argmax())
            raise CapacityError(
                f"Prompt {row} has {prompt_lengths[row]} tokens and {new_tokens} more were asked for, which "
                f"takes {needed[row]} blocks of {config.block_size}, but the cache allows {config.blocks}. "
                "Shorten it, or load with a larger `cache=CacheConfig(blocks=...)`."
            )
        width = min(width, config.blocks)
    shortest = len(needed) * -(-_SHORTEST_CAPACITY // config.block_size)
    pool = min(bucket(needed.sum(), shortest), len(needed) * width)
    slots = np.arange(width)
    table = np.where(slots < needed[:, None], (np.cumsum(needed) - needed)[:, None] + slots, pool)
    return table.astype(np.int32), pool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """One layer's pools, each `[pool blocks, block size, kv heads, head dim]`."""

    keys: jax.Array
    values: jax.Array

    def write(self, keys: jax.Array, values: jax.Array, context: Context) -> Self:
        """Stores `keys` and `values` `[batch, time, kv heads, head dim]`, except those of padding."""
        assert context.table is not None and context.real is not None
        pool, block_size = self.keys.shape[:2]
        index, slots = jnp.divmod(context.positions, block_size)
        blocks = jnp.take_along_axis(context.table, index, axis=1, mode="fill", fill_value=pool)
        blocks = jnp.where(context.real, blocks, pool)
        return type(self)(
            self.keys.at[blocks, slots].set(keys.astype(self.keys.dtype), mode="drop"),
            self.values.at[blocks, slots].set(values.astype(self.values.dtype), mode="drop"),
        )

    def read(self, context: Context) -> tuple[jax.Array, jax.Array]:
        """Each sequence's keys and values in order, `[batch, blocks * block size, kv heads, head dim]`."""
        assert context.table is not None
        shape = (len(context.table), -1, *self.keys.shape[2:])
        keys, values = (
            pool.at[context.table].get(mode="fill", fill_value=0).reshape(shape)
            for pool in (self.keys, self.values)
        )
        return keys, values
