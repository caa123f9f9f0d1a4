"""Layers that repeat, as a loop: the program does not grow with depth, and gathers cannot all start at once.

The layers' shards are not stacked, which would copy them. Each round picks its own:

    forward    shards of layer i -> all-gather -> the layer
    backward   shards of layer i -> all-gather -> its gradients -> reduce-scatter -> row i of a stack
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.kernels.kept import never_kept
from shardax.layouts.host_memory import is_on_host, on_device
from shardax.parallel.gathers import Gather, gather_groups
from shardax.parallel.recompute import Policy
from shardax.parallel.tangents import after, with_tangent_of

Arrays: TypeAlias = list[jax.Array]

_LONGEST_PATTERN = 8  # layers in one round


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Layers that differ only in their values, and so share one trace. `run` takes `x` and their shards."""

    signature: object
    run: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    policy: Policy


@dataclass(frozen=True)
class LayerShards:
    """One layer's shards, and how each is gathered."""

    group: LayerGroup
    shards: list[jax.Array]
    gathers: list[Gather]

    @property
    def needs_transfer(self) -> bool:
        """Whether any array has to come from another device or from the host."""
        return any(gather.axes for gather in self.gathers) or any(map(is_on_host, self.shards))


def repetition(groups: Sequence[LayerGroup]) -> tuple[int, int]:
    """Returns the period and the number of rounds of the longest repetition that `groups` starts with."""
    best = (1, 1)
    for period in range(1, _LONGEST_PATTERN + 1):
        rounds = 1
        while groups[rounds * period : (rounds + 1) * period] == groups[:period]:
            rounds += 1
        if rounds > 1 and period * rounds > math.prod(best):
            best = (period, rounds)
    return best


def loop(
    layers: list[LayerShards], period: int, x: Arrays, awaited: Arrays | None
) -> tuple[Arrays, list[Arrays]]:
    """Runs `layers`, whose groups repeat with a `period`, and returns the last `x` and each layer's other results.

    No gather starts before `awaited` is ready. Neighbours of one group within the pattern are a loop of their own.
    """
    pattern = [layer.group for layer in layers[:period]]
    runs = []
    for group, neighbours in itertools.groupby(range(period), pattern.__getitem__):
        offsets = list(neighbours)
        members = [layer for index, layer in enumerate(layers) if index % period in offsets]
        runs.append(_Run(group, members, len(offsets)))

    def one_round(x: Arrays, rows: list[Tree]) -> tuple[Arrays, list[Arrays]]:
        results = []
        for run, row in zip(runs, rows, strict=True):
            if run.length > 1:
                x, result = lax.scan(run.step(barrier=False), x, row)
            else:
                x, result = run.step(barrier=period > 1)(x, row)
            results.append(result)
        return x, results

    x, stacked = lax.scan(one_round, x, [run.rows(awaited) for run in runs])
    results = []
    for round_index in range(len(layers) // period):
        for run, stacks in zip(runs, stacked, strict=True):
            for offset in range(run.length):
                index = (round_index, offset) if run.length > 1 else (round_index,)
                results.append([stack[index] for stack in stacks])
    return x, results


class _Run:
    """The `layers` of one group, of which each round takes the next `length`."""

    def __init__(self, group: LayerGroup, layers: list[LayerShards], length: int) -> None:
        self.group = group
        self.layers = layers
        self.length = length
        self._trained = _reduced_together(layers[0])
        # The others keep their own gradient, for a `jax.grad` around the step that froze them.
        stacked = set().union(*self._trained)
        self._shards = [
            [
                lax.stop_gradient(shard) if position in stacked else shard
                for position, shard in enumerate(layer.shards)
            ]
            for layer in layers
        ]
        self._sent_as = tuple(
            gather.dtype if position in stacked or gather.frozen else None
            for position, gather in enumerate(layers[0].gathers)
        )

    def rows(self, awaited: Arrays | None) -> Tree:
        """Returns what to scan over: each layer's index, and stacks of the arrays that get a gradient.

        Only the tangents of the stacks are used, so they collect the gradients and are never built.
        """
        stacks = []
        for positions in self._trained:
            by_layer = [
                _concatenated([layer.shards[position] for position in positions]) for layer in self.layers
            ]
            stacks.append(jnp.stack(by_layer))
        rows = after(awaited, jnp.arange(len(self.layers))), stacks
        if self.length == 1:
            return rows
        shape = len(self.layers) // self.length, self.length
        return jax.tree.map(lambda stack: stack.reshape(*shape, *stack.shape[1:]), rows)

    def step(self, barrier: bool) -> Callable[[Arrays, Tree], tuple[Arrays, Arrays]]:
        """Returns the function that runs a row's layer. With a `barrier`, it is recomputed on its own."""

        def run_layer(x: Arrays, row: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
            index, stack_rows = row
            shards = self._picked(index)
            for positions, stack_row in zip(self._trained, stack_rows, strict=True):
                sources = _split_like(stack_row, [shards[position] for position in positions])
                for position, source in zip(positions, sources, strict=True):
                    shards[position] = with_tangent_of(shards[position], source)
            return self.group.run(x, shards)

        # The barrier is on `x` alone. One on the index would keep XLA from moving the gather into the round before.
        prevent_cse = (True, False) if barrier else False
        return jax.checkpoint(run_layer, policy=self.group.policy, prevent_cse=prevent_cse)

    def _picked(self, index: jax.Array) -> Arrays:
        """Returns the shards of layer `index`. Picking copies them, so it also rounds them as they will be sent."""
        # As one operation, which also spares JAX a pass over every branch for every other.
        pick = never_kept(functools.partial(_one_of, self._sent_as))
        picked = pick(index, self._shards)
        return [shard.astype(like.dtype) for shard, like in zip(picked, self.layers[0].shards, strict=True)]


def _reduced_together(layer: LayerShards) -> list[list[int]]:
    """Returns the positions of the shards that get a gradient, grouped where one reduce-scatter brings theirs.

    XLA moves a reduce-scatter into the next round only if its whole result goes to one stack.
    """
    groups: dict[Hashable, list[int]] = {}
    for number, group in enumerate(gather_groups(layer.shards, layer.gathers)):
        for position in group:
            shard = layer.shards[position]
            gather = layer.gathers[position]
            if gather.frozen or not jnp.issubdtype(shard.dtype, jnp.inexact):
                continue
            shares_collective = gather.axes and gather.local and not any(gather.tiles)
            key = (number, shard.dtype) if shares_collective else position
            groups.setdefault(key, []).append(position)
    return list(groups.values())


def _concatenated(shards: list[jax.Array]) -> jax.Array:
    return shards[0] if len(shards) == 1 else jnp.concatenate([shard.reshape(-1) for shard in shards])


def _split_like(joined: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
    if len(like) == 1:
        return [joined]
    pieces = lax.split(joined, [shard.size for shard in like])
    return [piece.reshape(shard.shape) for piece, shard in zip(pieces, like, strict=True)]


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _one_of(
    dtypes: tuple[DTypeLike | None, ...], index: jax.Array, layers: list[list[jax.Array]]
) -> list[jax.Array]:
    def branch(shards: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(shards, dtypes, strict=True)
        return [on_device(shard).astype(shard.dtype if dtype is None else dtype) for shard, dtype in pairs]

    return lax.switch(index, [functools.partial(branch, shards) for shards in layers])
