"""Gathering stacked layers one at a time under a model's own scan: Linen's, NNX's or JAX's.

The loss is traced on whole stacks and then replayed with each stack left in its shards. A scan that
takes one runs over the shards, and gathers a layer in its body. Any other use gathers the stack.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from shardax.jaxpr.reader import PLAIN_CALLS, RECOMPUTED, Operation, Program
from shardax.parallel.gathers import Gather, gather_together
from shardax.parallel.regather import regathering


@dataclass(frozen=True, eq=False)
class _Stack:
    """A whole array that is still its `shard`, and is to be cast to each of `dtypes` in turn."""

    shard: Any
    how: Gather
    dtypes: tuple[Any, ...] = ()

    @functools.cached_property
    def whole(self) -> Any:
        return self.cast(self.how(self.shard))

    def cast(self, array: Any) -> Any:
        return functools.reduce(jax.lax.convert_element_type, self.dtypes, array)


def is_stack(how: Gather) -> bool:
    """Whether a flat shard has all of its leading axes, so that a scan can slice it."""
    keep = how.placement.keep if how.placement is not None else 0
    return keep > 0 and not any(how.splits[:keep] + how.tiles[:keep])


def through_scans(function: Callable[[list[Any]], Any], shards: list[Any], hows: list[Gather]) -> Any:
    """`function` of the whole arrays of `shards`, gathered a layer at a time wherever it scans over them."""
    if not shards:
        return function([])
    stacks = list(map(_Stack, shards, hows))
    program, structure = Program.with_structure(function, [stack.whole for stack in stacks])
    return jax.tree.unflatten(structure, list(map(_whole, program.run(stacks, _apply))))


def _whole(value: Any) -> Any:
    return value.whole if isinstance(value, _Stack) else value


def _apply(operation: Operation, operands: list[Any]) -> Sequence[Any]:
    name, stack = operation.name, next((x for x in operands if isinstance(x, _Stack)), None)
    if stack is not None and name in PLAIN_CALLS:
        return operation.programs[0].run(operands, _apply)
    if stack is not None and (later := _deferred(operation, stack)) is not None:
        return [later]
    if stack is not None and name == RECOMPUTED:
        return _recomputed(operation, operands)
    if name == "scan" and any(isinstance(x, _Stack) for x in operands[operation.carries.stop :]):
        return _scanned(operation, operands)
    operands = list(map(_whole, operands))
    with operation.as_traced():
        return operation(operands)


def _deferred(operation: Operation, stack: _Stack) -> _Stack | None:
    """The stack after an operation that does not need it whole."""
    name, placement = operation.name, stack.how.placement
    assert placement is not None
    if name == "sharding_constraint":  # such as Linen's logical axes give: the layout has the last word
        return stack
    if name == "convert_element_type":
        return dataclasses.replace(stack, dtypes=(*stack.dtypes, operation.result_dtype))
    if name == "stop_gradient":
        return dataclasses.replace(stack, shard=jax.lax.stop_gradient(stack.shard))
    if name == "transpose" and operation.permutation[placement.keep :] == tuple(
        range(placement.keep, len(placement.shape))
    ):
        order = operation.permutation[: placement.keep]
        moved = dataclasses.replace(placement, shape=operation.result_shapes[0])  # type: ignore[arg-type]
        shard = stack.shard.transpose(*order, *range(len(order), stack.shard.ndim))
        return _Stack(shard, dataclasses.replace(stack.how, placement=moved), stack.dtypes)
    return None


def _recomputed(operation: Operation, operands: list[Any]) -> list[Any]:
    """A `jax.checkpoint` around whatever takes the stacks."""
    (program,) = operation.programs
    sources = program.passed_through

    def region(arrays: list[Any]) -> list[Any]:
        inputs = [
            dataclasses.replace(operand, shard=array) if isinstance(operand, _Stack) else array
            for operand, array in zip(operands, arrays, strict=True)
        ]
        results = program.run(inputs, _apply)
        return [_whole(result) if at is None else None for result, at in zip(results, sources, strict=True)]

    arrays = [operand.shard if isinstance(operand, _Stack) else operand for operand in operands]
    with operation.as_traced():
        results = jax.checkpoint(region, **operation.checkpoint_options)(arrays)
    return [result if at is None else operands[at] for result, at in zip(results, sources, strict=True)]


def _scanned(operation: Operation, operands: list[Any]) -> list[Any]:
    (body,), carries = operation.programs, operation.carries
    stacks = {at: x for at, x in enumerate(operands) if at >= carries.stop and isinstance(x, _Stack)}
    others = [_whole(operand) for at, operand in enumerate(operands) if at not in stacks]
    # NNX's scan hands the weights back, and the model may scan over them again.
    returned = {
        result: stacks[at]
        for result, at in enumerate(body.passed_through)
        if at in stacks and result >= len(carries)
    }

    @regathering
    def layer(shards: list[Any], others: list[Any]) -> list[Any]:
        wholes = gather_together(shards, [stack.how.of_one_layer() for stack in stacks.values()])
        weights = {at: stack.cast(whole) for (at, stack), whole in zip(stacks.items(), wholes, strict=True)}
        rest = iter(others)
        results = body.run(
            [weights[at] if at in stacks else next(rest) for at in range(len(operands))], _apply
        )
        return [jax.numpy.asarray(result) for at, result in enumerate(results) if at not in returned]

    def step(carry: list[Any], sliced: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        results = layer(sliced[0], [*others[: carries.start], *carry, *sliced[1]])
        return results[: len(carries)], results[len(carries) :]

    sliced = [stack.shard for stack in stacks.values()], others[carries.stop :]
    with operation.as_traced():
        carry, stacked = jax.lax.scan(
            step, others[carries.start : carries.stop], sliced, **operation.scan_options
        )
    results = iter([*carry, *stacked])
    return [returned[at] if at in returned else next(results) for at in range(len(operation.result_shapes))]
