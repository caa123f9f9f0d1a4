"""Cutting attention over packed rows into batches of plain attention, which a dense flash kernel can run.

              keys
    queries   D . . .     D  Each chunk of queries attends to its own keys, under a mask of that size.
              1 D . .     1  Past a boundary, only the document that crosses it sees anything. Its queries
              2 2 D .        and keys form a rectangle, which needs two lengths and no mask. Keys are
              2 2 1 D     2  taken backwards from the boundary, so that the document's come first.

The rectangles of one size are one piece, so a row of `n` chunks has `1 + log2(n)` pieces, however many
documents it holds. They stop growing at the window. Across the boundaries that are left, the window's
edge is a triangle, which is plain causal attention once the queries are taken backwards too. A row of
one document is a single chunk without a mask. Each key that a query sees is in exactly one piece.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from shardax.kernels.attention.visibility import padded, visible
from shardax.kernels.rounding import ceil_div, rounded_up

MULTIPLE = 128
"""Every run that a kernel is given is padded to a multiple of this length."""


@dataclasses.dataclass(frozen=True)
class Runs:
    """`count` runs of `length` tokens that do not overlap. The first begins at `start`, and each `stride` later."""

    start: int
    length: int
    count: int = 1
    stride: int = 1
    backwards: bool = False

    def take(self, rows: jax.Array, fill: float = 0) -> jax.Array:
        """Returns `[batch * count, padded length, ...]` of `rows` `[batch, time, ...]`, with `fill` for the rest."""
        time = rows.shape[1]
        width = rounded_up(self.length, MULTIPLE)
        if self._is_all_of(time):
            return rows.reshape(-1, width, *rows.shape[2:])
        step = jnp.arange(width, dtype=jnp.int32)[None]
        within = self.length - 1 - step if self.backwards else step
        token = self.start + self.stride * jnp.arange(self.count, dtype=jnp.int32)[:, None] + within
        token = jnp.where((step < self.length) & (token >= 0), token, time)
        taken = jnp.take(rows, token, axis=1, mode="fill", fill_value=fill)
        return taken.reshape(-1, width, *rows.shape[2:])

    def put(self, runs: jax.Array, time: int) -> jax.Array:
        """Returns what `take` took, back in rows of `time` tokens. Tokens in no run are zero."""
        width = runs.shape[1]
        rows = runs.reshape(-1, self.count * width, *runs.shape[2:])
        if self._is_all_of(time):
            return rows
        run, within = self.locate(time)
        step = self.length - 1 - within if self.backwards else within
        place = jnp.where(self.holds(within), run * width + step, self.count * width)
        return jnp.take(rows, place, axis=1, mode="fill", fill_value=0)

    def locate(self, time: int) -> tuple[jax.Array, jax.Array]:
        """Returns the nearest run that begins before each of `time` tokens, and how far into it the token is."""
        distance = jnp.arange(time, dtype=jnp.int32) - self.start
        run = jnp.clip(distance // self.stride, 0, self.count - 1)
        return run, distance - run * self.stride

    def holds(self, within: jax.Array) -> jax.Array:
        """Returns whether a token that is `within` tokens into a run belongs to it."""
        return (within >= 0) & (within < self.length)

    def _is_all_of(self, time: int) -> bool:
        is_whole = self.start == 0 and self.count * self.length == time and self.length % MULTIPLE == 0
        return is_whole and not self.backwards


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """One call of a kernel, in which each run of `queries` attends to its run of `keys`.

    Attributes:
        causal: Whether a query sees no key later in its run than the query is in its own.
        window: How many keys a query sees at most, if `causal`.
        mask: bool `[runs, queries, keys]`, which keys a query may see.
        lengths: Two int32 `[runs]`, the queries and the keys at the start of each run that take part.
        counted: bool `[batch, time]`, the queries whose results count. None is all.
    """

    queries: Runs
    keys: Runs
    causal: bool
    window: int | None = None
    mask: jax.Array | None = None
    lengths: tuple[jax.Array, jax.Array] | None = None
    counted: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Rows:
    """`batch` rows of `time` queries, whose own keys follow `earlier` others. `first` is as in `AttentionInputs`."""

    batch: int
    time: int
    earlier: int
    first: jax.Array | None
    window: int | None

    def pieces(self, chunk: int) -> Iterator[KernelCall]:
        """Yields the pieces, the one on the diagonal first. `chunk` is the most queries under one mask."""
        if self.first is None or self.first.shape[1] == 1:
            size = self.time
            window = self.window if self.window is not None and self.window < size else None
            yield KernelCall(Runs(0, size), Runs(self.earlier, size), causal=True, window=window)
        else:
            size = rounded_up(min(chunk, self.time, self.window or chunk), MULTIPLE)
            yield self._diagonal(self.first, size)
        while size < self.time and (self.window is None or 2 * size <= self.window):
            count = ceil_div(self.time - size, 2 * size)
            yield self._across(Runs(size, min(size, self.time - size), count, 2 * size), 0, size)
            size *= 2
        yield from self._between_blocks(size)

    def _diagonal(self, first: jax.Array, size: int) -> KernelCall:
        """Returns the piece in which each chunk of `size` queries attends to its own keys, under a mask."""
        count = ceil_div(self.time, size)
        starts = self.earlier + size * jnp.arange(count, dtype=jnp.int32)[None, :, None]
        first = padded(first, size, "edge").reshape(self.batch, count, size) - starts
        steps = jnp.arange(size, dtype=jnp.int32)
        mask = visible(steps, steps, self.window, first.reshape(-1, size))
        return KernelCall(
            Runs(0, size, count, size), Runs(self.earlier, size, count, size), causal=True, mask=mask
        )

    def _between_blocks(self, size: int) -> Iterator[KernelCall]:
        """Yields what blocks of `size` queries see of the keys before them."""
        start = 0 if self.earlier else size
        count = ceil_div(self.time - start, size)
        if count < 1 or self.window == 1:
            return
        behind = self.earlier + start + (count - 1) * size  # the keys before the last block
        length = min(size, self.time)
        if self.window is None:
            yield self._across(Runs(start, length), 0, behind)
            return
        length = min(length, self.window - 1)  # later queries see nothing before their block
        seen_by_all = self.window - 1 - length
        if seen_by_all:
            yield self._across(Runs(start, length, count, size), 0, min(seen_by_all, behind))
        if seen_by_all < behind:
            yield self._across(Runs(start, length, count, size, backwards=True), seen_by_all, length)

    def _across(self, queries: Runs, skipped: int, reach: int) -> KernelCall:
        """Returns the piece in which `queries` see `reach` keys, which end `skipped` keys before them."""
        end = self.earlier + queries.start - skipped
        keys = Runs(end - reach, reach, queries.count, queries.stride, backwards=True)
        first = jnp.broadcast_to(0 if self.first is None else self.first, (self.batch, self.time))
        ends = end + queries.stride * jnp.arange(queries.count, dtype=jnp.int32)
        run, within = queries.locate(self.time)
        counted = queries.holds(within)[None] & (first < ends[run][None])

        leading = first[:, queries.start :: queries.stride][:, : queries.count]
        key_lengths = jnp.clip(ends[None] - leading, 0, reach).reshape(-1)
        if queries.backwards:  # the queries that count come last
            query_lengths = jnp.where(key_lengths > 0, queries.length, 0)
        else:
            query_lengths = queries.take(counted.astype(jnp.int32)).sum(1)
        # Not every release of cuDNN takes an empty run, so it gets one token that does not count.
        query_lengths = jnp.maximum(query_lengths, 1).astype(jnp.int32)
        key_lengths = jnp.maximum(key_lengths, 1).astype(jnp.int32)
        return KernelCall(
            queries, keys, causal=queries.backwards, lengths=(query_lengths, key_lengths), counted=counted
        )
