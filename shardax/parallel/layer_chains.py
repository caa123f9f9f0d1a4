"""Finding the layers of a traced program that follow one another, and running them one gather at a time."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardax.jaxpr.reader import Operation, Program, Values, Variable
from shardax.parallel.gathers import gather_together
from shardax.parallel.layer_loops import LayerGroup, LayerShards, loop, repetition
from shardax.parallel.lazy_weights import LazyWeight, recomputed, whole
from shardax.parallel.marks import LayerMark
from shardax.parallel.recompute import POLICIES
from shardax.parallel.tangents import after, with_tangent_of

Replay = Callable[[Program, Sequence[Any]], list[jax.Array]]


def chain_at(program: Program, position: int) -> list[Operation]:
    """Returns the layers from `position` on, of which each takes only what the one before passes to it."""
    chain: list[Operation] = []
    made: set[int] = set()
    for operation in program.operations[position:]:
        mark = operation.policy
        if not isinstance(mark, LayerMark) or len(operation.inputs) < mark.taken + mark.weights:
            break
        closed, taken, weights = _operands(operation)
        if chain:
            passed = chain[-1].outputs[: chain[-1].policy.passed]
            follows = list(map(id, taken)) == list(map(id, passed)) and all(
                program.uses[v] == 1 for v in passed
            )
            if not follows or not made.isdisjoint(map(id, closed + weights)):
                break
        chain.append(operation)
        made.update(map(id, operation.outputs))
    return chain


def run_chain(chain: list[Operation], values: Values, replay: Replay) -> None:
    """Runs the layers, as loops where they repeat, and writes their results into `values`."""
    layers = _layers(chain, values, replay)
    kinds = [layer.kind for layer in layers]
    # A loop copies each layer's shards, so it is for layers that are gathered or recomputed anyway.
    loops = any(layer.travels or layer.kind.policy is not POLICIES["none"] for layer in layers)
    x = list(map(whole, values.read(_operands(chain[0])[1])))
    results: list[Any] = []
    previous = None
    while (start := len(results)) < len(layers):
        period, rounds = repetition(kinds[start:]) if loops else (1, 1)
        if rounds > 1:
            x, found = loop(layers[start : start + period * rounds], period, x, previous)
            previous = x
        else:
            before = x
            x, found = _once(layers[start], x, previous, chain[start].checkpoint_options["prevent_cse"])
            previous = before
        results += found
    for operation, found in zip(chain, results, strict=True):
        values.write(operation.outputs[operation.policy.passed :], found)
    values.write(chain[-1].outputs[: len(x)], x)


def _operands(layer: Operation) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """Returns what a layer closes over, what it takes from the one before, and its weights."""
    first_weight = len(layer.inputs) - layer.policy.weights
    first_taken = first_weight - layer.policy.taken
    return layer.inputs[:first_taken], layer.inputs[first_taken:first_weight], layer.inputs[first_weight:]


def _layers(chain: list[Operation], values: Values, replay: Replay) -> list[LayerShards]:
    repeats = collections.Counter(operation.policy for operation in chain)
    kinds: list[LayerGroup] = []
    layers = []
    for operation in chain:
        (program,) = operation.programs
        closed, _, own = _operands(operation)
        # Weights that a single layer closes over, as a Linen module's, count as its own.
        is_single = repeats[operation.policy] == 1
        given = values.read(closed + own if is_single else own)
        weights = [value if isinstance(value, LazyWeight) else LazyWeight(value) for value in given]
        forms = [(jax.typeof(w.shard), w.gather, [(s.name, s.settings) for s in w.steps]) for w in weights]
        signature = (id(program.source), list(map(id, closed)), forms)
        kind = next((kind for kind in kinds if kind.signature == signature), None)
        if kind is None:
            shared = [] if is_single else list(map(whole, values.read(closed)))
            run = functools.partial(_run_layer, operation, replay, shared, weights)
            kind = LayerGroup(signature, run, operation.policy.policy)
            kinds.append(kind)
        layers.append(
            LayerShards(kind, [weight.shard for weight in weights], [weight.gather for weight in weights])
        )
    return layers


def _run_layer(
    layer: Operation,
    replay: Replay,
    shared: list[Any],
    like: list[LazyWeight],
    x: list[Any],
    shards: list[Any],
) -> tuple[list[Any], list[Any]]:
    """Returns what the layer passes on, and its other results. On one device, its shards travel together."""
    weights: list[Any] = [
        recomputed(weight.with_shard(shard)) for weight, shard in zip(like, shards, strict=True)
    ]
    together = [at for at, weight in enumerate(like) if weight.gather.local or not weight.gather.axes]
    wholes = gather_together([shards[at] for at in together], [like[at].gather for at in together])
    for at, gathered in zip(together, wholes, strict=True):
        weights[at] = like[at].finished(gathered)
    first_own = len(weights) - layer.policy.weights
    results = replay(layer.programs[0], [*shared, *weights[:first_own], *x, *weights[first_own:]])
    return results[: layer.policy.passed], results[layer.policy.passed :]


def _once(layer: LayerShards, x: list[Any], previous: Any, prevent_cse: bool) -> tuple[list[Any], list[Any]]:
    """Runs one layer outside a loop. It may be gathered while the layer before runs, and no earlier."""
    kind = layer.kind
    shards = layer.shards
    if kind.policy is POLICIES["none"] and not layer.travels:
        x, results = kind.run(x, shards)
        return x, [results]
    if layer.travels and previous is not None:
        shards = list(map(with_tangent_of, after(previous, shards), shards))
    x, results = jax.checkpoint(kind.run, policy=kind.policy, prevent_cse=prevent_cse)(x, shards)
    return x, [results]
