"""`apply_layers`: a list of layers, gathered one at a time.

Layers that repeat run as a loop, so the program does not grow with depth and no scheduler can start
all gathers at once. Their shards are not stacked, which would copy them: each round picks its own.

    forward    shards of layer i -> one all-gather -> the layer
    backward   shards of layer i -> one all-gather -> its gradients -> one reduce-scatter -> row i of a stack
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardax.errors import ConfigError, ShardaxWarning
from shardax.kernels.kept import never_kept
from shardax.layouts.host_memory import on_device
from shardax.training.arguments import is_mutable
from shardax.training.layer_shards import LayerShards
from shardax.training.origins import origin_of
from shardax.training.recompute import POLICIES, Policy, Recompute, as_layer_input, policy_of
from shardax.training.tangents import with_tangent_of
from shardax.training.weight_shards import Gather, gather_groups

_LONGEST_PATTERN = 8  # layers in one round of a loop


def apply_layers(
    layer_fn: Callable[[Any, Any], Any],
    layers: Iterable[Any],
    x: Any,
    *,
    recompute: Recompute = "full",
    has_aux: bool = False,
) -> Any:
    """Runs `x = layer_fn(layer, x)` for each of a list of `layers`, gathering one at a time.

        x = sx.apply_layers(lambda block, x: block(x), model.blocks, x)

    A layer's shards of one dtype travel in one all-gather, just before it runs and again for the
    backward pass. Layers may differ. RNG counters and statistics in them advance.

    Args:
        layer_fn: Takes one ordinary layer and `x`, and returns the next `x`. It is traced once for
            layers that are alike, so it must not count its calls.
        layers: Modules or pytrees in any layout. Under `sx.value_and_grad`, pass them as the loss got
            them: what has been through another function, even a cast, is gathered whole, and warns.
        x: Any pytree of arrays.
        recompute: What the backward pass computes again. "full" keeps only each layer's input, and
            "offload" keeps that in host memory. "selective" also keeps the results of matrix products
            and attention. "none" keeps everything but the weights. Or a `jax.checkpoint` policy.
        has_aux: Whether `layer_fn` returns `(x, aux)`. The result is then the last `x`, and a list of
            each layer's `aux`.
    """
    policy = policy_of(recompute)
    if not isinstance(layers, Iterable) or isinstance(layers, (dict, str)) or hasattr(layers, "dtype"):
        raise ConfigError(
            f"sx.apply_layers takes a list of layers, but got {type(layers).__name__}. "
            "For stacked layers use sx.scan."
        )
    layers = list(layers)
    apart = list(map(LayerShards.of, layers))
    if lost := next(filter(None, map(LayerShards.lost_shards, apart)), None):
        warnings.warn(
            f"All layers' {lost[0] or 'weights'} are gathered at once, as they have been through a cast or "
            "a jit. Pass the layers as the loss got them.",
            ShardaxWarning,
            stacklevel=2,
        )
    kinds = _kinds(layer_fn, layers, apart, policy, has_aux)
    loops = _should_loop(apart, x, policy)
    auxes: list[Any] = []
    previous = None
    while (start := len(auxes)) < len(layers):
        period, rounds = _repetition(kinds[start:]) if loops else (1, 1)
        pattern, before = kinds[start : start + period], x
        if rounds > 1 and _keeps_type(pattern, apart[start : start + period], x):
            x, results = _loop(pattern, apart[start : start + period * rounds], x, previous)
        else:
            if start and any(is_mutable(leaf) for leaf in apart[start].leaves):
                apart[start] = LayerShards.of(layers[start])  # it may share state with an earlier layer
            x, results = _once(kinds[start], apart[start], x, previous)
        for layer, (aux, updates) in zip(apart[start:], results, strict=False):
            layer.update(updates)
            auxes.append(aux)
        previous = before if len(results) == 1 else x
    return (x, auxes) if has_aux else x


@dataclass(frozen=True, eq=False)
class _Kind:
    """Layers that differ only in their values, and so share one trace."""

    signature: Any
    run: Callable[[Any, list[Any]], Any]
    policy: Policy

    @functools.cached_property
    def _marked(self) -> Callable[[Any, list[Any]], Any]:
        return lambda x, shards: self.run(as_layer_input(x), shards)

    def checkpointed(self, x: Any, shards: list[Any]) -> Any:
        return jax.checkpoint(self._marked, policy=self.policy)(x, shards)


def _kinds(
    layer_fn: Any, layers: list[Any], apart: list[LayerShards], policy: Policy, has_aux: bool
) -> list[_Kind]:
    distinct: list[_Kind] = []
    kinds = []
    for layer, shards in zip(layers, apart, strict=True):
        leaves, structure = jax.tree.flatten(layer)
        settings = [(type(leaf), leaf) for leaf in leaves if not hasattr(leaf, "dtype")]
        ties = [(leaf.path, leaf.aliases) for leaf in shards.leaves]
        signature = (structure, settings, ties, list(map(jax.typeof, shards.shards)), shards.gathers)
        kind = next((kind for kind in distinct if kind.signature == signature), None)
        if kind is None:
            kind = _Kind(signature, functools.partial(_run, layer_fn, shards, has_aux), policy)
            distinct.append(kind)
        kinds.append(kind)
    return kinds


def _run(layer_fn: Any, layer: LayerShards, has_aux: bool, x: Any, shards: list[Any]) -> Any:
    return layer.run(layer_fn, shards, x, has_aux)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _should_loop(layers: list[LayerShards], x: Any, policy: Policy) -> bool:
    """A loop copies each layer's shards, so it is for layers that are gathered or recomputed anyway."""
    state = [id(leaf.variable) for layer in layers for leaf in layer.leaves if is_mutable(leaf)]
    if len(set(state)) < len(state) or not _is_traced((x, [layer.shards for layer in layers])):
        return False
    trains = any(origin_of(array) for layer in layers[:1] for array in layer.arrays)
    return any(layer.travels for layer in layers) or (trains and policy is not POLICIES["none"])


def _repetition(kinds: Sequence[_Kind]) -> tuple[int, int]:
    """The length of the pattern that `kinds` start with, and how often it comes."""
    best = (1, 1)
    for period in range(1, _LONGEST_PATTERN + 1):
        rounds = 1
        while kinds[rounds * period : (rounds + 1) * period] == kinds[:period]:
            rounds += 1
        if rounds > 1 and period * rounds > best[0] * best[1]:
            best = (period, rounds)
    return best


def _keeps_type(pattern: list[_Kind], layers: list[LayerShards], x: Any) -> bool:
    def one_round(x: Any) -> Any:
        for kind, layer in zip(pattern, layers, strict=True):
            x, _ = kind.checkpointed(x, list(map(on_device, layer.shards)))
        return x

    def types(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(jax.eval_shape(tree, x))
        specs = [tuple(filter(None, getattr(leaf.sharding, "spec", ()))) for leaf in leaves]
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves], specs

    return types(one_round) == types(lambda x: x)


def _once(kind: _Kind, layer: LayerShards, x: Any, previous: Any) -> tuple[Any, list[Any]]:
    """One layer outside a loop. It may be gathered while the layer before runs, and no earlier."""
    shards = layer.shards
    if not _is_traced((x, shards)) or (kind.policy is POLICIES["none"] and not layer.travels):
        x, result = kind.run(x, shards)
        return x, [result]
    if layer.travels and previous is not None:
        shards = list(map(with_tangent_of, _after(previous, shards), shards))
    x, result = kind.checkpointed(x, shards)
    return x, [result]


def _after(awaited: Any, values: Any) -> Any:
    return lax.optimization_barrier(lax.stop_gradient((awaited, values)))[1]


def _loop(pattern: list[_Kind], layers: list[LayerShards], x: Any, previous: Any) -> tuple[Any, list[Any]]:
    period = len(pattern)
    columns = [layers[offset::period] for offset in range(period)]
    # Only the tangents of these stacks are used, so they collect the gradients and are never built.
    stacks = [
        [
            None if _is_frozen(shard, how) else jnp.stack([layer.shards[position] for layer in column])
            for position, (shard, how) in enumerate(zip(column[0].shards, column[0].gathers, strict=True))
        ]
        for column in columns
    ]
    shards = [[lax.stop_gradient(layer.shards) for layer in column] for column in columns]

    def step(offset: int, x: Any, index: jax.Array, rows: list[Any]) -> Any:
        picked = _pick(index, shards[offset], columns[offset][0].gathers)
        picked = [s if row is None else with_tangent_of(s, row) for s, row in zip(picked, rows, strict=True)]
        return pattern[offset].run(as_layer_input(x), picked)

    def one_round(x: Any, sliced: Any) -> tuple[Any, list[Any]]:
        results = []
        for offset, (kind, rows) in enumerate(zip(pattern, sliced[1], strict=True)):
            # A barrier keeps the layers of a round from being recomputed together. One on the index
            # would keep XLA from moving the gather into the round before.
            barriers = (True, False, False) if period > 1 else False
            checkpointed = jax.checkpoint(
                functools.partial(step, offset), policy=kind.policy, prevent_cse=barriers
            )
            x, result = checkpointed(x, sliced[0], rows)
            results.append(result)
        return x, results

    rounds = len(columns[0])
    x, stacked = lax.scan(one_round, x, (_after(previous, jnp.arange(rounds)), stacks))
    return x, [jax.tree.map(lambda rows: rows[i], results) for i in range(rounds) for results in stacked]  # noqa: B023


def _is_frozen(shard: Any, how: Gather) -> bool:
    return how.frozen or not jnp.issubdtype(shard.dtype, jnp.inexact)


def _pick(index: jax.Array, layers: list[list[Any]], gathers: list[Gather]) -> list[Any]:
    """The shards of layer `index`. XLA moves a gather ahead only with a conditional of its own."""
    picked = list(layers[0])
    for group in gather_groups(picked, gathers):
        found = _one_of(index, [[shards[position] for position in group] for shards in layers])
        for position, shard in zip(group, found, strict=True):
            picked[position] = shard
    return picked


@never_kept  # which also spares JAX a pass over every branch for every other
@functools.partial(jax.jit, inline=True)
def _one_of(index: jax.Array, layers: list[list[Any]]) -> list[Any]:
    return lax.switch(index, [lambda shards=shards: list(map(on_device, shards)) for shards in layers])
