"""The rounds of a loop in a compiled program. XLA forgets them when it moves collectives between rounds."""

import operator
from collections.abc import Callable

from shardax.sizing.hlo import HloInstruction, HloModule

_MOST_ROUNDS = 10_000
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


def rounds_of(instruction: HloInstruction, module: HloModule) -> int | None:
    """Returns how often an instruction runs its body, or None for a loop whose length depends on data."""
    if instruction.opcode != "while":
        return 1
    if instruction.trips is not None:
        return instruction.trips
    place = instruction.attribute(r'known_induction_variable":\{"tuple_index":"(\d+)"')
    start = instruction.operands[0]
    result = module.computations[instruction.called[0]][-1]
    if place is None or start.opcode != "tuple" or result.opcode != "tuple":
        return None
    condition = module.computations[instruction.attribute(r"condition=%?([\w.-]+)") or ""][-1]
    try:
        counter = _value_of(start.operands[int(place)], module, {})
        for rounds in range(_MOST_ROUNDS):
            if not _value_of(condition, module, {place: counter}):
                return rounds
            counter = _value_of(result.operands[int(place)], module, {place: counter})
    except _NotConstant:
        pass
    return None


def _value_of(value: HloInstruction, module: HloModule, inputs: dict[str, int]) -> int:
    """Returns an integer scalar. `inputs` has the known parameters of a fusion, or elements of a loop's state."""
    if value.opcode == "constant" and value.literal.lstrip("-").isdigit():
        return int(value.literal)
    if value.opcode == "parameter" and value.literal in inputs:
        return inputs[value.literal]
    if value.opcode == "get-tuple-element" and value.operands[0].opcode == "parameter":
        place = value.attribute(r"index=(\d+)")
        if place in inputs:
            return inputs[place]
    name = value.attribute(r"direction=(\w+)") if value.opcode == "compare" else value.opcode
    if name not in (*_OPERATIONS, "fusion"):
        raise _NotConstant
    operands = [_value_of(operand, module, inputs) for operand in value.operands]
    if name != "fusion":
        return _OPERATIONS[name](*operands)
    parameters = {str(place): operand for place, operand in enumerate(operands)}
    return _value_of(module.computations[value.called[0]][-1], module, parameters)
