"""The number of iterations of a loop in a compiled program.

XLA drops a loop's trip count when it pipelines collectives, so the count is found by running the loop's counter.
"""

import operator
from collections.abc import Callable

from shardax.sizing.hlo import HloInstruction, HloModule

_MAX_ITERATIONS = 10_000
_OPERATIONS: dict[str, Callable[..., int]] = {
    "copy": int,
    "bitcast": int,
    "add": operator.add,
    "subtract": operator.sub,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "NE": operator.ne,
}


class _NotConstant(Exception):
    """A value depends on more than constants and the loop's counter."""


def iterations_of(instruction: HloInstruction, module: HloModule) -> int | None:
    """Returns how often an instruction runs its body, or None for a loop whose length depends on data."""
    if instruction.opcode != "while":
        return 1
    if instruction.trip_count is not None:
        return instruction.trip_count
    try:
        return _run_counter(instruction, module)
    except _NotConstant:
        return None


def _run_counter(loop: HloInstruction, module: HloModule) -> int | None:
    """Steps the induction variable of `loop` until its condition fails, and returns the number of steps."""
    index = loop.attribute(r'known_induction_variable":\{"tuple_index":"(\d+)"')
    first_state = loop.operands[0]
    next_state = module.root(loop.called[0])
    if index is None or first_state.opcode != "tuple" or next_state.opcode != "tuple":
        return None
    condition = module.root(loop.attribute(r"condition=%?([\w.-]+)") or "")
    counter = _value_of(first_state.operands[int(index)], module, {})
    for iterations in range(_MAX_ITERATIONS):
        if not _value_of(condition, module, {index: counter}):
            return iterations
        counter = _value_of(next_state.operands[int(index)], module, {index: counter})
    return None


def _value_of(value: HloInstruction, module: HloModule, inputs: dict[str, int]) -> int:
    """Evaluates an integer scalar. `inputs` has the known parameters of a fusion, or elements of a loop's state."""
    if value.opcode == "constant" and value.literal.lstrip("-").isdigit():
        return int(value.literal)
    if value.opcode == "parameter" and value.literal in inputs:
        return inputs[value.literal]
    if value.opcode == "get-tuple-element" and value.operands[0].opcode == "parameter":
        index = value.attribute(r"index=(\d+)")
        if index in inputs:
            return inputs[index]
    name = value.attribute(r"direction=(\w+)") if value.opcode == "compare" else value.opcode
    if name not in (*_OPERATIONS, "fusion"):
        raise _NotConstant
    operands = [_value_of(operand, module, inputs) for operand in value.operands]
    if name != "fusion":
        return _OPERATIONS[name](*operands)
    parameters = {str(index): operand for index, operand in enumerate(operands)}
    return _value_of(module.root(value.called[0]), module, parameters)
