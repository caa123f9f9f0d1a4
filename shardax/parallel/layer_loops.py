"""Layers that repeat, as a loop: the program does not grow with depth, and gathers cannot all start at once.

The layers' shards are not stacked, which would copy them. Each round picks its own:

    forward    shards of layer i -> all-gather -> the layer
    backward   shards of layer i -> all-gather -> its gradients -> reduce-scatter -> row i of a stack
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from shardax.kernels.kept import never_kept
from shardax.layouts.host_memory import is_on_host, on_device
from shardax.parallel.gathers import Gather, gather_groups
from shardax.parallel.recompute import Policy
from shardax.parallel.tangents import after, with_tangent_of

_LONGEST_PATTERN = 8  # layers in one round


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Layers that differ only in their values, and so share one trace. `run` takes `x` and their shards."""

    signature: Any
    run: Callable[[Any, list[Any]], Any]
    policy: Policy


@dataclass(frozen=True)
class LayerShards:
    """One layer's shards, and how each is gathered."""

    kind: LayerGroup
    shards: list[jax.Array]
    gathers: list[Gather]

    @property
    def travels(self) -> bool:
        """Whether any array has to come from another device or from the host."""
        return any(gather.axes for gather in self.gathers) or any(map(is_on_host, self.shards))


def repetition(kinds: Sequence[LayerGroup]) -> tuple[int, int]:
    """Returns the length of the pattern that `kinds` start with, and how often it comes."""
    best = (1, 1)
    for period in range(1, _LONGEST_PATTERN + 1):
        rounds = 1
        while kinds[rounds * period : (rounds + 1) * period] == kinds[:period]:
            rounds += 1
        if rounds > 1 and period * rounds > best[0] * best[1]:
            best = (period, rounds)
    return best


def loop(layers: list[LayerShards], period: int, x: Any, previous: Any) -> tuple[Any, list[Any]]:
    """Runs `layers`, whose kinds repeat with a `period`, once `previous` is ready. Also gives each one's results.

    Neighbours of one kind within the pattern are a loop of their own.
    """
    pattern = [layer.kind for layer in layers[:period]]
    rounds = len(layers) // period
    runs = []
    for kind, group in itertools.groupby(range(period), pattern.__getitem__):
        offsets = list(group)
        own = [layers[first + offset] for first in range(0, len(layers), period) for offset in offsets]
        runs.append(_Run(kind, own, len(offsets)))

    def one_round(x: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
        results = []
        for run, row in zip(runs, rows, strict=True):
            if run.length > 1:
                x, result = lax.scan(run.step(barrier=False), x, row)
            else:
                x, result = run.step(barrier=period > 1)(x, row)
            results.append(result)
        return x, results

    x, stacked = lax.scan(one_round, x, [run.rows(previous) for run in runs])
    return x, [
        jax.tree.map(lambda rows, at=(index, offset)[: 1 + (run.length > 1)]: rows[at], results)
        for index in range(rounds)
        for run, results in zip(runs, stacked, strict=True)
        for offset in range(run.length)
    ]


class _Run:
    """The `layers` of one kind, of which each round takes the next `length`."""

    def __init__(self, kind: LayerGroup, layers: list[LayerShards], length: int) -> None:
        self.kind = kind
        self.layers = layers
        self.length = length
        self._trained = _reduced_together(layers[0])
        # The others keep their own gradient, for a `jax.grad` around the step that froze them.
        stacked = set().union(*self._trained)
        self._shards = [
            [lax.stop_gradient(shard) if at in stacked else shard for at, shard in enumerate(layer.shards)]
            for layer in layers
        ]
        self._sent_as = tuple(
            gather.dtype if at in stacked or gather.frozen else None
            for at, gather in enumerate(layers[0].gathers)
        )

    def rows(self, previous: Any) -> Any:
        """Returns what to scan over: each layer's index, and stacks of the arrays that get a gradient.

        Only the tangents of the stacks are used, so they collect the gradients and are never built.
        """
        stacks = [
            jnp.stack([_joined([layer.shards[position] for position in group]) for layer in self.layers])
            for group in self._trained
        ]
        rows = after(previous, jnp.arange(len(self.layers))), stacks
        if self.length == 1:
            return rows
        shape = len(self.layers) // self.length, self.length
        return jax.tree.map(lambda stack: stack.reshape(*shape, *stack.shape[1:]), rows)

    def step(self, barrier: bool) -> Callable[[Any, Any], Any]:
        """Runs the layer of a row. A `barrier` keeps it from being recomputed together with its neighbours."""

        def run_layer(x: Any, row: Any) -> Any:
            shards = self._picked(row[0])
            for group, joined in zip(self._trained, row[1], strict=True):
                sources = _apart(joined, [shards[position] for position in group])
                for position, source in zip(group, sources, strict=True):
                    shards[position] = with_tangent_of(shards[position], source)
            return self.kind.run(x, shards)

        # A barrier on the index would keep XLA from moving the gather into the round before.
        return jax.checkpoint(run_layer, policy=self.kind.policy, prevent_cse=barrier and (True, False))

    def _picked(self, index: jax.Array) -> list[Any]:
        """Returns the shards of layer `index`. Picking copies them, so it also rounds them as they will be sent."""
        # As one operation, which also spares JAX a pass over every branch for every other.
        pick = never_kept(functools.partial(_one_of, self._sent_as))
        picked = pick(index, self._shards)
        return [shard.astype(like.dtype) for shard, like in zip(picked, self.layers[0].shards, strict=True)]


def _reduced_together(layer: LayerShards) -> list[list[int]]:
    """Returns the positions of the shards that get a gradient, grouped where one reduce-scatter brings theirs.

    XLA moves a reduce-scatter into the next round only if its whole result goes to one stack.
    """
    groups: dict[Any, list[int]] = {}
    for number, group in enumerate(gather_groups(layer.shards, layer.gathers)):
        for position in group:
            shard = layer.shards[position]
            how = layer.gathers[position]
            if not how.frozen and jnp.issubdtype(shard.dtype, jnp.inexact):
                is_own = how.axes and how.local and not any(how.tiles)
                groups.setdefault((number, shard.dtype) if is_own else position, []).append(position)
    return list(groups.values())


def _joined(shards: list[jax.Array]) -> jax.Array:
    return shards[0] if len(shards) == 1 else jnp.concatenate([shard.reshape(-1) for shard in shards])


def _apart(joined: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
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
