"""Finding out how each result of a function depends on the rows of its batch.

The function is traced with a number of rows that is a multiple of a large prime, so an axis holds rows exactly if
that prime divides its size. Comparing two such traces shows what depends on how many rows there are.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardax.geometry.box import Shape
from shardax.jaxpr.primitives import ALONG_AXES, CALLS, COPYING, REGIONS, ROW_WISE
from shardax.jaxpr.reader import Operation, Program
from shardax.jaxpr.row_order import RoundRobin


class RowDependence(enum.IntEnum):
    """How a value depends on the rows. A higher level is harder to put together from parts of a batch."""

    FIXED = 0  # not at all
    ROWS = 1  # each entry depends on one row
    SUMS = 2  # it is a weighted sum of sums over rows, perhaps plus something fixed
    STATISTIC = 3  # it is some other function of all rows
    UNKNOWN = 4
    MIXED = 5  # an entry for one row depends on other rows


@dataclass(frozen=True)
class Dependence:
    """What is known of one value.

    Attributes:
        on_rows: How it depends on the rows.
        history: A hash of the numbers in the code that went into it, apart from `factors`.
        factors: What each sum is multiplied by, or for a fixed scalar its value if that is known.
        has_offset: Whether something fixed is added to the sums.
        counts_rows: Whether the rows' indices went into it.
    """

    on_rows: RowDependence
    history: int = 0
    factors: tuple[float, ...] = ()
    has_offset: bool = False
    counts_rows: bool = False

    @property
    def number(self) -> float | None:
        """The value of a fixed scalar, if that is known."""
        return self.factors[0] if self.on_rows == RowDependence.FIXED and self.factors else None


FIXED = Dependence(RowDependence.FIXED)
ROWS = Dependence(RowDependence.ROWS)


def row_dependence(
    program: Program,
    inputs: Sequence[Dependence],
    prime: int,
    is_row_wise: Callable[[Operation], bool],
    round_robin: RoundRobin | None = None,
) -> list[Dependence]:
    """Returns how each result depends on the rows. Operations for which `is_row_wise` holds are not looked into."""
    return _Analysis(prime, is_row_wise, round_robin).run(program, inputs)


def row_axes(shape: Shape | None, prime: int) -> list[int]:
    """Returns the axes that hold rows."""
    return [axis for axis, size in enumerate(shape or ()) if size and size % prime == 0]


@dataclass(frozen=True)
class _Analysis:
    prime: int
    is_row_wise: Callable[[Operation], bool]
    round_robin: RoundRobin | None

    def run(self, program: Program, inputs: Sequence[Dependence]) -> list[Dependence]:
        return program.run(inputs, self._apply, _of_constant, _of_constant)

    def _apply(self, operation: Operation, operands: list[Dependence]) -> list[Dependence]:
        name = operation.name
        count = len(operation.outputs)
        if self.is_row_wise(operation):
            return [self._of_marked(operation, operands)] * count
        if name in CALLS or name in REGIONS:
            return self.run(operation.programs[0], operands)
        if self._regroups_rows(operation, operands):
            return [_derived(RowDependence.MIXED, operands)] * count
        if name == "scan":
            return self._of_scan(operation, operands)
        return [self._of_primitive(operation, operands)] * count

    def _regroups_rows(self, operation: Operation, operands: list[Dependence]) -> bool:
        if self.round_robin is None:
            return False
        for position, operand in enumerate(operands):
            may_have_rows = operand.on_rows in (RowDependence.ROWS, RowDependence.UNKNOWN)
            if may_have_rows and self.round_robin.regroups(operation, position):
                return True
        return False

    def _of_primitive(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        sums_fixed = operation.name == "reduce_sum" and operands[0].on_rows == RowDependence.FIXED
        if sums_fixed and self._ends_rows(operation):
            operands = [_derived(RowDependence.ROWS, operands)]  # noise or ones for each row
        levels = {operand.on_rows for operand in operands} - {RowDependence.FIXED}
        if not levels:
            return self._of_fixed(operation, operands)
        if levels == {RowDependence.ROWS}:
            return self._of_rows(operation, operands)
        if levels == {RowDependence.SUMS}:
            return _of_sums(operation, operands)
        if RowDependence.ROWS in levels and max(levels) <= RowDependence.STATISTIC:
            return _derived(RowDependence.MIXED, operands)
        return _derived(max(levels), operands)

    def _ends_rows(self, operation: Operation) -> bool:
        """Returns whether an operand has rows, and no result has."""
        has_rows = any(row_axes(shape, self.prime) for shape in operation.operand_shapes)
        return has_rows and not any(row_axes(shape, self.prime) for shape in operation.result_shapes)

    def _of_marked(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        """Handles an operation that is marked as treating each index of its leading axis alone."""
        level = max((operand.on_rows for operand in operands), default=RowDependence.FIXED)
        if level in (RowDependence.SUMS, RowDependence.STATISTIC):
            return _derived(RowDependence.MIXED, operands)
        if level == RowDependence.ROWS:
            for shape, operand in zip(operation.operand_shapes, operands, strict=True):
                if operand.on_rows == RowDependence.ROWS and row_axes(shape, self.prime) != [0]:
                    return _derived(RowDependence.UNKNOWN, operands)
        return _derived(level, operands)

    def _of_scan(self, operation: Operation, operands: list[Dependence]) -> list[Dependence]:
        """Runs the body until the levels of the carries stop rising."""
        carries = operation.carries
        is_over_rows = bool(row_axes((operation.scan_options["length"],), self.prime))
        if is_over_rows:
            level = max(RowDependence.UNKNOWN, *(operand.on_rows for operand in operands))
            return [_derived(level, operands)] * len(operation.outputs)
        inputs = list(operands)
        while True:
            results = self.run(operation.programs[0], inputs)
            levels_before = [operand.on_rows for operand in inputs]
            for position, result in zip(carries, results, strict=False):
                level = max(inputs[position].on_rows, result.on_rows)
                if level == RowDependence.SUMS:  # the factors would change from round to round
                    level = RowDependence.STATISTIC
                inputs[position] = _derived(level, [inputs[position], result])
            if levels_before == [operand.on_rows for operand in inputs]:
                return inputs[carries.start : carries.stop] + results[len(carries) :]

    def _of_fixed(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        name = operation.name
        if name in COPYING:
            return operands[0]
        shape = operation.result_shapes[0] if name == "iota" else None
        if name == "iota" and operation.settings["dimension"] in row_axes(shape, self.prime):
            return Dependence(RowDependence.FIXED, hash(shape), counts_rows=True)
        result = _derived(RowDependence.FIXED, operands)
        has_rows = any(row_axes(shape, self.prime) for shape in operation.operand_shapes)
        if self._ends_rows(operation) or (has_rows and name in ALONG_AXES):
            return dataclasses.replace(result, history=hash((result.history, *operation.operand_shapes)))
        return result

    def _of_rows(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        """Handles an operation whose operands are fixed, or have entries that each depend on one row."""
        name = operation.name
        result_axes = row_axes(operation.result_shapes[0], self.prime)
        if name not in ROW_WISE and not name.startswith("reduce_"):
            return _derived(RowDependence.UNKNOWN, operands)
        if len(result_axes) > 1:
            return _derived(RowDependence.UNKNOWN if name == "reshape" else RowDependence.MIXED, operands)
        if not result_axes:
            if name in ("reduce_sum", "dot_general"):
                return dataclasses.replace(_derived(RowDependence.SUMS, operands), factors=(1.0,))
            is_reduction = name.startswith(("reduce_", "arg"))
            return _derived(RowDependence.STATISTIC if is_reduction else RowDependence.UNKNOWN, operands)
        counts_rows = any(operand.counts_rows for operand in operands)
        levels = []
        for position, shape in enumerate(operation.operand_shapes):
            if operands[position].on_rows == RowDependence.ROWS:
                for axis in row_axes(shape, self.prime):
                    levels.append(_along_rows(operation, position, axis, result_axes[0], counts_rows))
        return _derived(max(levels, default=RowDependence.UNKNOWN), operands)


def _along_rows(
    operation: Operation, position: int, axis: int, result_axis: int, counts_rows: bool
) -> RowDependence:
    """Returns what an operation does with the rows on `axis` of an operand, if its result has rows on `result_axis`."""
    name = operation.name
    settings = operation.settings
    shape = operation.operand_shapes[position] or ()
    result = operation.result_shapes[0] or ()
    if name == "reshape":  # every axis but that of the rows must hold entries of one row alone
        keeps_what_leads = np.prod(shape[:axis]) == np.prod(result[:result_axis])
        keeps_what_follows = np.prod(shape[axis + 1 :]) == np.prod(result[result_axis + 1 :])
        is_whole = keeps_what_leads or (keeps_what_follows and result[result_axis] % shape[axis] == 0)
        return RowDependence.ROWS if is_whole else RowDependence.UNKNOWN
    if name in ALONG_AXES:
        only_axis = settings.get("axis", settings.get("dimension", len(shape) - 1))
        mixed_axes = settings.get("dimensions") or (only_axis,)
        return RowDependence.MIXED if axis in mixed_axes else RowDependence.ROWS
    if name == "gather" and position == 0 and axis in settings["dimension_numbers"].start_index_map:
        # With the rows' indices this may be `logits[arange(rows), labels]`. Without them it is a table.
        return RowDependence.UNKNOWN if counts_rows else RowDependence.MIXED
    if name == "dot_general" and axis in settings["dimension_numbers"][0][position]:
        return RowDependence.MIXED
    if name == "conv_general_dilated" and axis not in operation.free_axes(position):
        return RowDependence.MIXED
    if name == "reduce_window" or name.startswith("reduce_window_"):
        return RowDependence.ROWS if settings["window_dimensions"][axis] == 1 else RowDependence.MIXED
    if name == "pad" and any(settings["padding_config"][axis]):
        return RowDependence.UNKNOWN
    return RowDependence.ROWS if shape[axis] == result[result_axis] else RowDependence.UNKNOWN


def _of_sums(operation: Operation, operands: list[Dependence]) -> Dependence:
    """Handles an operation whose operands are fixed, or are sums over the rows."""
    name = operation.name
    first = operands[0]
    if name in COPYING or name in ("reduce_sum", "slice"):
        is_rounded = name == "convert_element_type" and np.dtype(operation.result_dtype).kind in "biu"
        return _derived(RowDependence.STATISTIC, operands) if is_rounded else first
    if name == "neg":
        return first
    sums = [operand for operand in operands if operand.on_rows == RowDependence.SUMS]
    if name in ("add", "add_any", "sub"):
        factors = tuple(factor for operand in sums for factor in operand.factors)
        has_offset = any(
            operand.has_offset or (operand.on_rows == RowDependence.FIXED and operand.number != 0)
            for operand in operands
        )
        return dataclasses.replace(
            _derived(RowDependence.SUMS, operands), factors=factors, has_offset=has_offset
        )
    is_float_division = name == "div" and operation.result_dtype.kind not in "iu"
    is_scaling = name == "mul" or (is_float_division and first.on_rows == RowDependence.SUMS)
    if len(sums) > 1 or not is_scaling:
        return _derived(RowDependence.STATISTIC, operands)
    (scaled,) = sums
    other = operands[1] if first.on_rows == RowDependence.SUMS else first
    if not other.number:
        return dataclasses.replace(scaled, history=_derived(RowDependence.SUMS, operands).history)
    factor = other.number if name == "mul" else 1 / other.number
    return dataclasses.replace(scaled, factors=tuple(factor * each for each in scaled.factors))


def _derived(level: RowDependence, operands: Sequence[Dependence]) -> Dependence:
    """Returns the dependence of a value at `level` that was computed from `operands`."""
    history = hash(tuple((operand.history, operand.number) for operand in operands))
    return Dependence(level, history, counts_rows=any(operand.counts_rows for operand in operands))


def _of_constant(value: Any) -> Dependence:
    is_number = isinstance(value, (int, float, np.generic, np.ndarray)) and np.ndim(value) == 0
    if is_number and not np.iscomplexobj(value) and not np.isnan(float(value)):
        return Dependence(RowDependence.FIXED, factors=(float(value),))
    return Dependence(RowDependence.FIXED, hash(np.shape(value)))
