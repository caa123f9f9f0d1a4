"""What each result of a traced function depends on.

Inputs carry labels, and every operation passes its inputs' labels on. A mesh axis is a label too:
it marks a value that differs between the devices along that axis, until a collective evens it out.

`shard_map` can track that by itself, but its check rejects ordinary code such as a scan from zeros.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from shardax.jaxpr.reader import CALLS, EVENING, REGIONS, SCATTERING, Operation, Program

Labels = frozenset[Hashable]

NO_LABELS: Labels = frozenset()

COMPUTED: Labels = frozenset([...])
"""The label of all that is not simply an input."""

# Labels beside the mesh axes' names, which are strings.
WEIGHTS, DATA, MICROBATCH = (frozenset([label]) for label in range(3))

_ORDERED: Labels = frozenset([None])  # of what a barrier holds back until other values are ready


class Draw(NamedTuple):
    """The label of what depends on random numbers of `shape`, from a key with the labels `key`."""

    shape: tuple[int, ...]
    key: Labels


class Constraint(NamedTuple):
    """The label of what has been through a sharding constraint on the mesh `axis`."""

    axis: str


def dependencies(
    function: Callable[..., Any], arguments: Sequence[Any], labels: Sequence[Any], closed: Labels
) -> Any:
    """The tree that the jitted `function` returns, with the labels of each leaf in its place.

    `labels` is a prefix tree of `arguments`. What the function closes over has the labels `closed`.
    """
    program, structure = Program.of_jitted(function, *arguments)
    given = jax.tree.leaves(jax.tree.broadcast(tuple(labels), tuple(arguments)))
    inputs = [closed] * (program.input_count - len(given)) + given
    return jax.tree.unflatten(structure, _through(program, inputs, closed))


def _through(program: Program, inputs: Sequence[Labels], closed: Labels = NO_LABELS) -> list[Labels]:
    return program.run(inputs, _results, literal=lambda _: NO_LABELS, constant=lambda _: closed)


def _results(operation: Operation, inputs: list[Labels]) -> list[Labels]:
    name = operation.name
    if name in CALLS or name in REGIONS:
        return _through(operation.programs[0], inputs)
    if name == "scan":
        return _through_scan(operation, inputs)
    if name == "cond":
        branches = [_through(branch, inputs[1:]) for branch in operation.programs]
        return [inputs[0].union(*results) for results in zip(*branches, strict=True)]
    if name == "optimization_barrier":
        return [labels | _ORDERED for labels in inputs]
    if name == "stop_gradient":
        return inputs
    merged = COMPUTED.union(*inputs)
    if name == "while":
        for inner in operation.programs:
            merged = merged.union(*_through(inner, [merged] * inner.input_count))
    elif name == "random_bits":
        sources = frozenset(label for label in merged if not isinstance(label, Draw))
        merged |= {Draw(operation.result_shapes[0] or (), sources)}
    elif name == "sharding_constraint" and merged >= DATA:
        merged |= set(map(Constraint, operation.constrained_axes))
    elif name.startswith(SCATTERING):
        merged |= operation.mesh_axes
    elif name.startswith(EVENING) and not operation.in_groups:
        merged -= operation.mesh_axes
    return [merged] * len(operation.result_shapes)


def _through_scan(operation: Operation, inputs: list[Labels]) -> list[Labels]:
    (body,), carries = operation.programs, operation.carries
    while True:
        results = _through(body, inputs)
        widened = list(inputs)
        for index, result in zip(carries, results, strict=False):
            widened[index] |= result
        if widened == inputs:
            return inputs[carries.start : carries.stop] + results[len(carries) :]
        inputs = widened
