"""What each result of a traced function depends on.

Inputs carry labels, and every operation passes its inputs' labels on. A mesh axis is a label too:
it marks a value that differs between the devices along that axis, until a collective replicates it.

`shard_map` can track that by itself, but its check rejects ordinary code such as a scan from zeros.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardax.jaxpr.primitives import CALLS, REGIONS, REPLICATING, SCATTERING
from shardax.jaxpr.reader import Operation, Program

Labels = frozenset[Hashable]

NO_LABELS: Labels = frozenset()


class Draw(NamedTuple):
    """The label of what depends on random numbers of `shape`, from a key with the labels `key`."""

    shape: tuple[int, ...]
    key: Labels


class Constraint(NamedTuple):
    """The label of what has been through a sharding constraint on the mesh `axis`."""

    axis: str


def dependencies(program: Program, inputs: Sequence[Labels]) -> list[Labels]:
    """Returns the labels of each result, from those of each input."""
    return program.run(inputs, _results, literal=lambda _: NO_LABELS, constant=lambda _: NO_LABELS)


def _results(operation: Operation, inputs: list[Labels]) -> list[Labels]:
    name = operation.name
    if name in CALLS or name in REGIONS:
        return dependencies(operation.programs[0], inputs)
    if name == "scan":
        return _through_scan(operation, inputs)
    if name == "cond":
        branches = [dependencies(branch, inputs[1:]) for branch in operation.programs]
        return [inputs[0].union(*results) for results in zip(*branches, strict=True)]
    if name in ("optimization_barrier", "stop_gradient"):
        return inputs
    merged = NO_LABELS.union(*inputs)
    if name == "while":
        for inner in operation.programs:
            merged = merged.union(*dependencies(inner, [merged] * len(inner.inputs)))
    elif name == "random_bits":
        sources = frozenset(label for label in merged if not isinstance(label, Draw))
        merged |= {Draw(operation.result_shapes[0] or (), sources)}
    elif name == "sharding_constraint":
        merged |= set(map(Constraint, operation.constrained_axes))
    elif name.startswith(SCATTERING):
        merged |= operation.mesh_axes
    elif name.startswith(REPLICATING) and not operation.in_groups:
        merged -= operation.mesh_axes
    return [merged] * len(operation.result_shapes)


def _through_scan(operation: Operation, inputs: list[Labels]) -> list[Labels]:
    """Returns the labels of a scan's results, once those of its carries have stopped growing."""
    (body,) = operation.programs
    carries = operation.carries
    while True:
        results = dependencies(body, inputs)
        widened = list(inputs)
        for index, result in zip(carries, results, strict=False):
            widened[index] |= result
        if widened == inputs:
            return inputs[carries.start : carries.stop] + results[len(carries) :]
        inputs = widened
