"""Finding the layers of a traced program that follow one another, and running them one gather at a time."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from shardax.jaxpr.reader import Operation, Program, Values, Variable
from shardax.parallel.gathers import gather_together
from shardax.parallel.layer_loops import Arrays, LayerGroup, LayerShards, loop, repetition
from shardax.parallel.lazy_weights import LazyWeight, Operand, recomputed, whole
from shardax.parallel.marks import LayerMark
from shardax.parallel.recompute import POLICIES
from shardax.parallel.tangents import after, with_tangent_of

Replay = Callable[[Program, Sequence[Operand]], Arrays]


class _LayerInputs(NamedTuple):
    """The operands of a layer: what it closes over, what it takes from the layer before, and its weights."""

    closure: list[Variable]
    carry: list[Variable]
    weights: list[Variable]

    @staticmethod
    def of(layer: Operation) -> "_LayerInputs":
        first_weight = len(layer.inputs) - layer.policy.weights
        first_carry = first_weight - layer.policy.carry_in
        return _LayerInputs(
            layer.inputs[:first_carry], layer.inputs[first_carry:first_weight], layer.inputs[first_weight:]
        )


def chain_at(program: Program, position: int) -> list[Operation]:
    """Returns the layers from `position` on, of which each takes only what the one before passes to it."""
    chain: list[Operation] = []
    produced: set[int] = set()
    for operation in program.operations[position:]:
        mark = operation.policy
        if not isinstance(mark, LayerMark) or len(operation.inputs) < mark.carry_in + mark.weights:
            break
        inputs = _LayerInputs.of(operation)
        if chain and not _is_only_reader(program, inputs.carry, chain[-1]):
            break
        if not produced.isdisjoint(map(id, inputs.closure + inputs.weights)):
            break
        chain.append(operation)
        produced.update(map(id, operation.outputs))
    return chain


def _is_only_reader(program: Program, carry: list[Variable], previous: Operation) -> bool:
    """Returns whether `carry` is what the previous layer passes on, and nothing else reads it."""
    passed = previous.outputs[: previous.policy.carry_out]
    if list(map(id, carry)) != list(map(id, passed)):
        return False
    return all(program.uses[variable] == 1 for variable in passed)


def run_chain(chain: list[Operation], values: Values[Operand], replay: Replay) -> None:
    """Runs the layers, as loops where they repeat, and writes their results into `values`."""
    layers = _layers(chain, values, replay)
    groups = [layer.group for layer in layers]
    # A loop copies each layer's shards, so it is for layers that are gathered or recomputed anyway.
    may_loop = any(layer.needs_transfer or layer.group.policy is not POLICIES["none"] for layer in layers)
    x = list(map(whole, values.read(_LayerInputs.of(chain[0]).carry)))
    results: list[Arrays] = []
    awaited = None  # what must be ready before the next gather starts
    while len(results) < len(layers):
        start = len(results)
        period, rounds = repetition(groups[start:]) if may_loop else (1, 1)
        if rounds > 1:
            x, loop_results = loop(layers[start : start + period * rounds], period, x, awaited)
            results += loop_results
            awaited = x
        else:
            prevent_cse = chain[start].checkpoint_options["prevent_cse"]
            output, layer_results = _once(layers[start], x, awaited, prevent_cse)
            results.append(layer_results)
            awaited = x
            x = output
    for operation, layer_results in zip(chain, results, strict=True):
        values.write(operation.outputs[operation.policy.carry_out :], layer_results)
    values.write(chain[-1].outputs[: len(x)], x)


def _layers(chain: list[Operation], values: Values[Operand], replay: Replay) -> list[LayerShards]:
    """Returns each layer's shards, with one group for all layers that can share a trace."""
    repeats = collections.Counter(operation.policy for operation in chain)
    groups: list[LayerGroup] = []
    layers = []
    for operation in chain:
        (program,) = operation.programs
        inputs = _LayerInputs.of(operation)
        # Weights that a single layer closes over, as a Linen module's, count as its own.
        is_single = repeats[operation.policy] == 1
        operands = values.read(inputs.closure + inputs.weights if is_single else inputs.weights)
        weights = [value if isinstance(value, LazyWeight) else LazyWeight(value) for value in operands]
        signature = (id(program.source), list(map(id, inputs.closure)), list(map(_signature, weights)))
        group = next((group for group in groups if group.signature == signature), None)
        if group is None:
            shared = [] if is_single else list(map(whole, values.read(inputs.closure)))
            run = functools.partial(_run_layer, operation, replay, shared, weights)
            group = LayerGroup(signature, run, operation.policy.policy)
            groups.append(group)
        shards = [weight.shard for weight in weights]
        layers.append(LayerShards(group, shards, [weight.gather for weight in weights]))
    return layers


def _signature(weight: LazyWeight) -> object:
    """Returns what is equal for weights that differ only in their values."""
    steps = [(step.name, step.settings) for step in weight.steps]
    return jax.typeof(weight.shard), weight.gather, steps


def _run_layer(
    layer: Operation, replay: Replay, shared: Arrays, like: list[LazyWeight], x: Arrays, shards: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns what the layer passes on, and its other results. In a `shard_map`, its shards are gathered together."""
    weights = [recomputed(weight.with_shard(shard)) for weight, shard in zip(like, shards, strict=True)]
    together = [index for index, weight in enumerate(like) if weight.gather.local or not weight.gather.axes]
    wholes = gather_together(
        [shards[index] for index in together], [like[index].gather for index in together]
    )
    for index, gathered in zip(together, wholes, strict=True):
        weights[index] = like[index].finished(gathered)
    first_own = len(weights) - layer.policy.weights
    results = replay(layer.programs[0], [*shared, *weights[:first_own], *x, *weights[first_own:]])
    return results[: layer.policy.carry_out], results[layer.policy.carry_out :]


def _once(layer: LayerShards, x: Arrays, awaited: Arrays | None, prevent_cse: bool) -> tuple[Arrays, Arrays]:
    """Runs one layer outside a loop. It may be gathered while the layer before runs, and no earlier."""
    group = layer.group
    shards = layer.shards
    if group.policy is POLICIES["none"] and not layer.needs_transfer:
        return group.run(x, shards)
    if layer.needs_transfer and awaited is not None:
        shards = list(map(with_tangent_of, after(awaited, shards), shards))
    return jax.checkpoint(group.run, policy=group.policy, prevent_cse=prevent_cse)(x, shards)
