"""Rules that make each result of the whole batch from the microbatches' results, found by reading the loss's code.

The loss is traced again with a large prime number of rows. Such a trace is a probe: the axes that hold rows show by
their size, and two probes with different primes tell a mean from a sum.
"""

import dataclasses
import enum
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import TrainingError
from shardax.jaxpr.row_order import RoundRobin
from shardax.jaxpr.row_sums import FIXED, ROWS, Dependence, RowDependence, row_axes, row_dependence
from shardax.layouts.flat_array import buffer_of
from shardax.parallel.calls import Call
from shardax.parallel.marks import is_marked_row_wise
from shardax.parallel.roles import Roles, using_roles
from shardax.training.passes import Pass

_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033)

_MEAN_OR_SUM = (
    "Return sx.Mean(total, count) or sx.Sum(total) of sums over the rows that it is given. A scalar term can be "
    "added to either, and is averaged over the microbatches."
)


class Combination(enum.Enum):
    """What to do with the microbatches' values of a result."""

    LAST = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()


@dataclass(frozen=True)
class Join:
    """The rule for a result that has the rows along `axis`."""

    axis: int


@dataclass(frozen=True)
class _Probe:
    """The loss, traced for a number of rows that shows which axes hold them."""

    prime: int
    rows: int
    shapes: list[tuple[int, ...]]
    results: list[Dependence]


class PartRules:
    """The rules for the results of `call`, which `whole` gave for a microbatch. Each is found when it is asked for."""

    def __init__(self, whole: Pass, call: Call) -> None:
        self._whole = whole
        self._call = call
        sizes = {size for array in whole.arrays for size in array.shape}
        self._primes = [prime for prime in _PRIMES if all(size % prime for size in sizes if size)]
        self._probes: dict[int, _Probe | None] = {}

    def check_row_axes(self) -> None:
        """Raises if microbatches cut a later axis than the first, unless the code shows that this holds rows.

        `P(None, "seq")` splits each row along its length, and reads the same as the spec of a batch that is transposed.
        """
        arguments = self._whole.arguments
        position = next((position for position in arguments.batch if arguments.row_axis(position)), None)
        if position is None:
            return
        probe = self._probe(0)
        if probe is None or any(result.on_rows >= RowDependence.UNKNOWN for result in probe.results):
            raise TrainingError(
                f"batch_spec names no mesh axis for the first axis of {arguments.name(position)}, so microbatches "
                f"would cut its axis {arguments.row_axis(position)}, whose entries may meet in the loss as a row's "
                "tokens do. Put the rows first and name a mesh axis for them, as in P('fsdp', 'seq'). That axis may "
                "have a single device."
            )

    def check_total(self, position: int) -> None:
        """Raises if the code shows that the microbatches' totals do not add up to that of the whole batch."""
        self._check_rows_are_independent(position)
        probe = self._probe(0)
        result = FIXED if probe is None else probe.results[position]
        adds_constant = result.on_rows == RowDependence.SUMS and result.has_offset
        if adds_constant and self._rule(position) != Combination.MEAN:
            raise TrainingError(
                "The total of an sx.Mean or sx.Sum holds a term that belongs to no row, such as a penalty, which "
                "every microbatch would add again. Add it outside, as in sx.Sum(total) + penalty."
            )

    def _check_rows_are_independent(self, position: int) -> None:
        probe = self._probe(0)
        if probe is None or probe.results[position].on_rows == RowDependence.UNKNOWN:
            probe = self._probe_of_groups
        if probe is not None and probe.results[position].on_rows == RowDependence.MIXED:
            raise TrainingError(
                "The rows of the batch meet in the loss, as in a BatchNorm, in-batch negatives, groups of neighbours "
                "or a table that is cut with the batch, so microbatches would give another loss. Use one microbatch, "
                "or give each group or pair one row, as in [prompts, samples, time]. Give a table PartitionSpec() in "
                "`batch_spec`. Add a term that is meant for each microbatch to the sx.Mean."
            )

    def of_loss(self, position: int) -> Combination:
        """Returns the rule for a loss that is a bare scalar."""
        self._check_rows_are_independent(position)
        rule = self._rule(position)
        if not isinstance(rule, Combination):
            raise TrainingError(
                "The loss of the whole batch cannot be known from that of each microbatch, as it is no plain mean or "
                f"sum over rows. {_MEAN_OR_SUM}"
            )
        return rule

    def of_result(self, position: int, name: str) -> Combination | Join:
        """Returns the rule for any other array."""
        rule = self._rule(position)
        if rule is None:
            shape = jax.tree.leaves(self._call.shapes)[position]
            raise TrainingError(
                f"{name}, {shape.dtype}{list(shape.shape)}, differs between microbatches and is no plain mean or sum "
                "over rows, nor one entry for each row. Return sx.Mean(total, count), sx.Sum(value) or sx.Max(value), "
                "or use one microbatch."
            )
        return rule

    def _rule(self, position: int) -> Combination | Join | None:
        """Returns the rule for a result, or None if the code shows none."""
        first = self._probe(0)
        if first is None:
            return self._rule_without_probe(position)
        result = first.results[position]
        axes = row_axes(first.shapes[position], first.prime)
        if axes:
            return Join(axes[0]) if self._has_an_entry_for_each_row(first, position, axes) else None
        second = self._probe(1)
        if second is None or result.on_rows not in (RowDependence.FIXED, RowDependence.SUMS):
            return None
        other = second.results[position]
        if result.on_rows != other.on_rows or result.history != other.history:
            return None
        if len(result.factors) != len(other.factors):
            return None
        if result.on_rows == RowDependence.FIXED:
            return Combination.LAST if result.factors == other.factors else None
        ratios = np.divide(result.factors, other.factors)
        if np.allclose(ratios, second.prime / first.prime, rtol=1e-6):
            return Combination.MEAN
        return Combination.SUM if np.allclose(ratios, 1, rtol=1e-6) and not result.has_offset else None

    def _has_an_entry_for_each_row(self, first: _Probe, position: int, axes: list[int]) -> bool:
        """Returns whether the microbatches' values of a result can be interleaved along its axis of rows."""
        result = first.results[position]
        if len(axes) > 1 or result.on_rows == RowDependence.MIXED:
            return False
        if first.shapes[position][axes[0]] != first.rows:
            return False  # rows that were flattened with another axis would come back in another order
        if result.on_rows != RowDependence.ROWS or result.counts_rows or not self._whole.options.whole_batch:
            return True
        # The histories differ for a result such as `x / len(x)`.
        second = self._probe(1)
        return second is None or second.results[position].history == result.history

    def _rule_without_probe(self, position: int) -> Combination | Join | None:
        """Returns the rule for a loss that cannot be probed, if the result leads with the rows or ignores them."""
        program = self._call.program
        arguments = self._whole.arguments
        if jax.tree.leaves(self._call.shapes)[position].shape[:1] == (arguments.roles.row_count,):
            return Join(0)
        inputs = [ROWS if at in arguments.batch else FIXED for at in range(len(program.inputs))]
        result = row_dependence(program, inputs, self._primes[0], is_marked_row_wise)[position]
        return Combination.LAST if result.on_rows == RowDependence.FIXED else None

    def _probe(self, number: int) -> _Probe | None:
        if number not in self._probes:
            self._probes[number] = self._traced(self._primes[number])
        return self._probes[number]

    @functools.cached_property
    def _probe_of_groups(self) -> _Probe | None:
        """The loss for a number of rows that it can pair or group as it does the real ones."""
        parts = self._whole.options.microbatches
        real_rows = parts * (self._whole.arguments.roles.row_count or 1)
        return self._traced(self._primes[0], RoundRobin(self._primes[0], real_rows, parts))

    def _traced(self, prime: int, round_robin: RoundRobin | None = None) -> _Probe | None:
        """Traces the loss with a multiple of `prime` rows. Returns None if it cannot take that many."""
        whole = self._whole
        arguments = self._whole.arguments
        rows = {}
        count = prime
        for position, splits in arguments.batch.items():
            axis = arguments.row_axis(position)
            array = buffer_of(whole.arrays[position])
            devices = 1 if whole.options.whole_batch else arguments.roles.devices(splits[axis])
            count = prime * devices if round_robin is None else round_robin.rows
            shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
            rows[position] = jnp.broadcast_to(jnp.zeros_like(array, shape=()), shape)
        unplaced = dataclasses.replace(whole.with_arrays(rows), placed=lambda _, array: array)
        try:
            with using_roles(Roles() if whole.options.whole_batch else arguments.roles):
                call = unplaced.trace()
        except Exception:  # the loss takes only some numbers of rows, as when it pairs them
            return None
        shapes = [shape.shape for shape in jax.tree.leaves(call.shapes)]
        if len(shapes) != len(self._call.program.results):
            return None
        inputs = [ROWS if position in rows else FIXED for position in range(len(whole.arrays))]
        results = row_dependence(call.program, inputs, prime, is_marked_row_wise, round_robin)
        return _Probe(prime, count, shapes, results)
