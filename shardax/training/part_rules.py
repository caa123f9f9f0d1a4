"""How each result of a loss on microbatches makes that of the whole batch, as far as its code shows."""

import dataclasses
import enum
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import TrainingError
from shardax.jaxpr.row_order import Dealing
from shardax.jaxpr.row_sums import FIXED, ROWS, Dependence, RowDependence, row_axes, row_dependence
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
    found: list[Dependence]


class PartRules:
    """The rules for the results of `call`, which `whole` gave for a microbatch. Each is found when it is asked for."""

    def __init__(self, whole: Pass, call: Call) -> None:
        self._whole = whole
        self._call = call
        sizes = {size for array in whole.arrays for size in array.shape}
        self._primes = [prime for prime in _PRIMES if all(size % prime for size in sizes if size)]
        self._probes: dict[int, _Probe | None] = {}

    def check_total(self, position: int) -> None:
        """Raises if the code shows that the microbatches' totals do not add up to that of the whole batch."""
        self._check_rows_stay_apart(position)
        probe = self._probe(0)
        found = FIXED if probe is None else probe.found[position]
        if found.kind == RowDependence.SUMS and found.has_offset and self._rule(position) != Combination.MEAN:
            raise TrainingError(
                "The total of an sx.Mean or sx.Sum holds a term that belongs to no row, such as a penalty, which "
                "every microbatch would add again. Add it outside, as in sx.Sum(total) + penalty."
            )

    def _check_rows_stay_apart(self, position: int) -> None:
        probe = self._probe(0)
        if probe is None or probe.found[position].kind == RowDependence.UNKNOWN:
            probe = self._probe_of_groups
        if probe is not None and probe.found[position].kind == RowDependence.MIXED:
            raise TrainingError(
                "The rows of the batch meet in the loss, as in a BatchNorm, in-batch negatives, groups of neighbours "
                "or a table that is cut with the batch, so microbatches would give another loss. Use one microbatch, "
                "or give each group or pair one row, as in [prompts, samples, time]. Give a table PartitionSpec() in "
                "`batch_spec`. Add a term that is meant for each microbatch to the sx.Mean."
            )

    def of_loss(self, position: int) -> Combination:
        """Returns the rule for a loss that is a bare scalar."""
        self._check_rows_stay_apart(position)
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
        first = self._probe(0)
        if first is None:
            return self._rule_without_probe(position)
        found = first.found[position]
        axes = row_axes(first.shapes[position], first.prime)
        if axes:
            return Join(axes[0]) if self._has_an_entry_for_each_row(first, position, axes) else None
        second = self._probe(1)
        if second is None or found.kind not in (RowDependence.FIXED, RowDependence.SUMS):
            return None
        other = second.found[position]
        if (found.kind, found.history, len(found.factors)) != (other.kind, other.history, len(other.factors)):
            return None
        if found.kind == RowDependence.FIXED:
            return Combination.LAST if found.factors == other.factors else None
        ratios = np.divide(found.factors, other.factors)
        if np.allclose(ratios, second.prime / first.prime, rtol=1e-6):
            return Combination.MEAN
        return Combination.SUM if np.allclose(ratios, 1, rtol=1e-6) and not found.has_offset else None

    def _has_an_entry_for_each_row(self, first: _Probe, position: int, axes: list[int]) -> bool:
        """Rows that were flattened with another axis would come back in another order."""
        found = first.found[position]
        if (
            len(axes) > 1
            or first.shapes[position][axes[0]] != first.rows
            or found.kind == RowDependence.MIXED
        ):
            return False
        if found.kind != RowDependence.ROWS or found.counts_rows or not self._whole.options.whole_batch:
            return True
        second = self._probe(1)
        return second is None or second.found[position].history == found.history  # not so for `x / len(x)`

    def _rule_without_probe(self, position: int) -> Combination | Join | None:
        """A loss that takes only some numbers of rows still shows what leads with them, and what
        ignores them.
        """
        program = self._call.program
        arguments = self._whole.arguments
        if jax.tree.leaves(self._call.shapes)[position].shape[:1] == (arguments.roles.row_count,):
            return Join(0)
        inputs = [ROWS if at in arguments.batch else FIXED for at in range(len(program.inputs))]
        found = row_dependence(program, inputs, self._primes[0], is_marked_row_wise)[position]
        return Combination.LAST if found.kind == RowDependence.FIXED else None

    def _probe(self, number: int) -> _Probe | None:
        if number not in self._probes:
            self._probes[number] = self._traced(self._primes[number])
        return self._probes[number]

    @functools.cached_property
    def _probe_of_groups(self) -> _Probe | None:
        """The loss for a number of rows that it can pair or group as it does the real ones."""
        parts = self._whole.options.microbatches
        real_rows = parts * (self._whole.arguments.roles.row_count or 1)
        return self._traced(self._primes[0], Dealing(self._primes[0], real_rows, parts))

    def _traced(self, prime: int, dealing: Dealing | None = None) -> _Probe | None:
        whole = self._whole
        arguments = self._whole.arguments
        rows = {}
        count = prime
        for position, splits in arguments.batch.items():
            axis = arguments.row_axis(position)
            array = whole.arrays[position]
            devices = 1 if whole.options.whole_batch else arguments.roles.devices(splits[axis])
            count = prime * devices if dealing is None else dealing.rows
            shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
            rows[position] = jnp.broadcast_to(jnp.zeros_like(array, shape=()), shape)
        try:
            with using_roles(Roles() if whole.options.whole_batch else arguments.roles):
                call = dataclasses.replace(whole.with_arrays(rows), placed=lambda _, array: array).trace()
        except Exception:  # the loss takes only some numbers of rows, as when it pairs them
            return None
        shapes = [shape.shape for shape in jax.tree.leaves(call.shapes)]
        if len(shapes) != len(self._call.program.results):
            return None
        inputs = [ROWS if position in rows else FIXED for position in range(len(whole.arrays))]
        return _Probe(
            prime, count, shapes, row_dependence(call.program, inputs, prime, is_marked_row_wise, dealing)
        )
