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
from shardax.jaxpr.reader import CALLS, ELEMENTWISE, REGIONS, Operation, Program
from shardax.jaxpr.row_order import Dealing


class RowDependence(enum.IntEnum):
    """How a value depends on the rows. A later kind is harder to put together from parts of a batch."""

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
        history: A hash of the numbers in the code that went into it, apart from `factors`.
        factors: What each sum is multiplied by, or for a fixed scalar its value if that is known.
        has_offset: Whether something fixed is added to the sums.
        counts_rows: Whether the rows' own numbers went into it.
    """

    kind: RowDependence
    history: int = 0
    factors: tuple[float, ...] = ()
    has_offset: bool = False
    counts_rows: bool = False

    @property
    def number(self) -> float | None:
        return self.factors[0] if self.kind == RowDependence.FIXED and self.factors else None


FIXED = Dependence(RowDependence.FIXED)
ROWS = Dependence(RowDependence.ROWS)

_MOVES = frozenset(
    ("broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "squeeze", "transpose")
)
_MOVES |= {"device_put", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
_ALONG_AXES = frozenset(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "rev", "sort", "top_k"))
_ROW_WISE = ELEMENTWISE | _MOVES | _ALONG_AXES
_ROW_WISE |= {
    "argmax",
    "argmin",
    "concatenate",
    "dynamic_slice",
    "dynamic_update_slice",
    "pad",
    "slice",
    "split",
}
_ROW_WISE |= {
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cosh",
    "erf_inv",
    "erfc",
    "lgamma",
    "sinh",
    "stack",
}
_ROW_WISE |= {"conv_general_dilated", "dot_general", "gather", "tile", "unstack"}


def row_dependence(
    program: Program,
    inputs: Sequence[Dependence],
    prime: int,
    is_row_wise: Callable[[Operation], bool],
    dealing: Dealing | None = None,
) -> list[Dependence]:
    """Returns how each result depends on the rows. `is_row_wise` vouches for operations that need no look inside."""
    return _Analysis(prime, is_row_wise, dealing).run(program, inputs)


def row_axes(shape: Shape | None, prime: int) -> list[int]:
    """Returns the axes that hold rows."""
    return [axis for axis, size in enumerate(shape or ()) if size and size % prime == 0]


@dataclass(frozen=True)
class _Analysis:
    prime: int
    is_row_wise: Callable[[Operation], bool]
    dealing: Dealing | None

    def run(self, program: Program, inputs: Sequence[Dependence]) -> list[Dependence]:
        return program.run(inputs, self._apply, _of_constant, _of_constant)

    def _apply(self, operation: Operation, operands: list[Dependence]) -> list[Dependence]:
        name = operation.name
        if self.is_row_wise(operation):
            return [self._vouched(operation, operands)] * len(operation.outputs)
        if name in CALLS or name in REGIONS:
            return self.run(operation.programs[0], operands)
        by_row = (
            at
            for at, operand in enumerate(operands)
            if operand.kind in (RowDependence.ROWS, RowDependence.UNKNOWN)
        )
        if self.dealing is not None and any(self.dealing.upsets(operation, at) for at in by_row):
            return [_joined(RowDependence.MIXED, operands)] * len(operation.outputs)
        if name == "scan":
            return self._of_scan(operation, operands)
        if name == "reduce_sum" and operands[0].kind == RowDependence.FIXED and self._ends_rows(operation):
            operands = [_joined(RowDependence.ROWS, operands)]  # noise or ones for each row
        kinds = {operand.kind for operand in operands} - {RowDependence.FIXED}
        if not kinds:
            result = self._of_fixed(operation, operands)
        elif kinds == {RowDependence.ROWS}:
            result = self._of_rows(operation, operands)
        elif kinds == {RowDependence.SUMS}:
            result = _of_sums(operation, operands)
        elif RowDependence.ROWS in kinds and max(kinds) <= RowDependence.STATISTIC:
            result = _joined(RowDependence.MIXED, operands)
        else:
            result = _joined(max(kinds), operands)
        return [result] * len(operation.outputs)

    def _ends_rows(self, operation: Operation) -> bool:
        """Returns whether an operand has rows, and no result has."""
        has_rows = any(row_axes(shape, self.prime) for shape in operation.operand_shapes)
        return has_rows and not any(row_axes(shape, self.prime) for shape in operation.result_shapes)

    def _vouched(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        shapes = (
            shape for shape, found in zip(operation.operand_shapes, operands, strict=True) if found.kind
        )
        kind = max((operand.kind for operand in operands), default=RowDependence.FIXED)
        if kind == RowDependence.ROWS and any(row_axes(shape, self.prime) != [0] for shape in shapes):
            kind = RowDependence.UNKNOWN
        return _joined(
            RowDependence.MIXED if kind in (RowDependence.SUMS, RowDependence.STATISTIC) else kind, operands
        )

    def _of_scan(self, operation: Operation, operands: list[Dependence]) -> list[Dependence]:
        carries = operation.carries
        if row_axes((operation.scan_options["length"],), self.prime):
            return [_joined(max(RowDependence.UNKNOWN, *(each.kind for each in operands)), operands)] * len(
                operation.outputs
            )
        inputs = list(operands)
        while True:
            results = self.run(operation.programs[0], inputs)
            kinds = [operand.kind for operand in inputs]
            for position, result in zip(carries, results, strict=False):
                kind = max(inputs[position].kind, result.kind)
                inputs[position] = _joined(
                    RowDependence.STATISTIC if kind == RowDependence.SUMS else kind,
                    [inputs[position], result],
                )
            if kinds == [operand.kind for operand in inputs]:
                return inputs[carries.start : carries.stop] + results[len(carries) :]

    def _of_fixed(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        name = operation.name
        if name in _MOVES:
            return operands[0]
        if name == "iota" and operation.settings["dimension"] in row_axes(
            operation.result_shapes[0], self.prime
        ):
            return Dependence(RowDependence.FIXED, hash(operation.result_shapes[0]), counts_rows=True)
        result = _joined(RowDependence.FIXED, operands)
        has_rows = any(row_axes(shape, self.prime) for shape in operation.operand_shapes)
        if self._ends_rows(operation) or (has_rows and name in _ALONG_AXES):
            return dataclasses.replace(result, history=hash((result.history, *operation.operand_shapes)))
        return result

    def _of_rows(self, operation: Operation, operands: list[Dependence]) -> Dependence:
        name = operation.name
        given = [
            (position, shape, axis)
            for position, shape in enumerate(operation.operand_shapes)
            if operands[position].kind == RowDependence.ROWS and shape is not None
            for axis in row_axes(shape, self.prime)
        ]
        shape = operation.result_shapes[0] or ()
        axes = row_axes(shape, self.prime)
        if name not in _ROW_WISE and not name.startswith("reduce_"):
            return _joined(RowDependence.UNKNOWN, operands)
        if len(axes) > 1:
            return _joined(RowDependence.MIXED if name != "reshape" else RowDependence.UNKNOWN, operands)
        if not axes and name in ("reduce_sum", "dot_general"):
            return dataclasses.replace(_joined(RowDependence.SUMS, operands), factors=(1.0,))
        if not axes:
            return _joined(
                RowDependence.STATISTIC if name.startswith(("reduce_", "arg")) else RowDependence.UNKNOWN,
                operands,
            )
        counts_rows = any(operand.counts_rows for operand in operands)
        kinds = (_along_rows(operation, *each, axes[0], counts_rows) for each in given)
        return _joined(max(kinds, default=RowDependence.UNKNOWN), operands)


def _along_rows(
    operation: Operation, position: int, shape: Shape, axis: int, to: int, counts_rows: bool
) -> RowDependence:
    """Returns what an operation does with the rows on `axis` of an operand, if its result has rows on axis `to`."""
    name = operation.name
    settings = operation.settings
    result = operation.result_shapes[0] or ()
    if name == "reshape":  # every axis but that of the rows must hold entries of one row alone
        keeps_what_leads = np.prod(shape[:axis]) == np.prod(result[:to])
        keeps_what_follows = np.prod(shape[axis + 1 :]) == np.prod(result[to + 1 :])
        is_whole = keeps_what_leads or (keeps_what_follows and result[to] % shape[axis] == 0)
        return RowDependence.ROWS if is_whole else RowDependence.UNKNOWN
    if name in _ALONG_AXES:
        along = settings.get("dimensions") or (
            settings.get("axis", settings.get("dimension", len(shape) - 1)),
        )
        return RowDependence.MIXED if axis in along else RowDependence.ROWS
    if name == "gather" and position == 0 and axis in settings["dimension_numbers"].start_index_map:
        return (
            RowDependence.UNKNOWN if counts_rows else RowDependence.MIXED
        )  # `logits[arange(rows), labels]`, or a table
    if name == "dot_general" and axis in settings["dimension_numbers"][0][position]:
        return RowDependence.MIXED
    if name == "conv_general_dilated" and axis not in operation.free_axes(position):
        return RowDependence.MIXED
    if name == "reduce_window" or name.startswith("reduce_window_"):
        return RowDependence.ROWS if settings["window_dimensions"][axis] == 1 else RowDependence.MIXED
    if name == "pad" and any(settings["padding_config"][axis]):
        return RowDependence.UNKNOWN
    return RowDependence.ROWS if shape[axis] == result[to] else RowDependence.UNKNOWN


def _of_sums(operation: Operation, operands: list[Dependence]) -> Dependence:
    name = operation.name
    first = operands[0]
    if name in _MOVES or name in ("reduce_sum", "slice"):
        is_rounded = name == "convert_element_type" and np.dtype(operation.result_dtype).kind in "biu"
        return _joined(RowDependence.STATISTIC, operands) if is_rounded else first
    if name == "neg":
        return first
    sums = [operand for operand in operands if operand.kind == RowDependence.SUMS]
    if name in ("add", "add_any", "sub"):
        factors = tuple(factor for operand in sums for factor in operand.factors)
        has_offset = any(
            operand.has_offset or (operand.kind == RowDependence.FIXED and operand.number != 0)
            for operand in operands
        )
        return dataclasses.replace(
            _joined(RowDependence.SUMS, operands), factors=factors, has_offset=has_offset
        )
    is_scaling = name == "mul" or (
        name == "div" and first.kind == RowDependence.SUMS and operation.result_dtype.kind not in "iu"
    )
    if len(sums) > 1 or not is_scaling:
        return _joined(RowDependence.STATISTIC, operands)
    (scaled,) = sums
    other = operands[first.kind == RowDependence.SUMS]
    if not other.number:
        return dataclasses.replace(scaled, history=_joined(RowDependence.SUMS, operands).history)
    factor = other.number if name == "mul" else 1 / other.number
    return dataclasses.replace(scaled, factors=tuple(factor * each for each in scaled.factors))


def _joined(kind: RowDependence, operands: Sequence[Dependence]) -> Dependence:
    history = hash(tuple((operand.history, operand.number) for operand in operands))
    return Dependence(kind, history, counts_rows=any(operand.counts_rows for operand in operands))


def _of_constant(value: Any) -> Dependence:
    is_number = isinstance(value, (int, float, np.generic, np.ndarray)) and np.ndim(value) == 0
    if is_number and not np.iscomplexobj(value) and not np.isnan(float(value)):
        return Dependence(RowDependence.FIXED, factors=(float(value),))
    return Dependence(RowDependence.FIXED, hash(np.shape(value)))
