"""Running the loss on a part of the rows at a time, and putting together the results of the whole batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.layouts.flat_array import FlatArray, PlainOrFlat, buffer_of, cut
from shardax.parallel.calls import Call
from shardax.parallel.changes import Change
from shardax.training.arguments import name_of
from shardax.training.draws import check_draws, draws_of, folded, key_positions
from shardax.training.part_rules import Combination, Join, PartRules
from shardax.training.passes import Outputs, Pass
from shardax.training.reductions import (
    Mean,
    Reduction,
    Sum,
    Term,
    divisor,
    is_added_scalar,
    map_aux,
    over_parts,
    terms_of,
    widened,
)


@dataclass(frozen=True)
class _Loop:
    """The microbatches of a pass. Row `i` goes to microbatch `i % count`, so that none leaves its device.

    Attributes:
        rows: Each batch array, with a leading axis over the microbatches.
        state: For each input that the loss updates, the position of its new value among the results.
        keys: The inputs that are keys which nothing advances, and so get a stream for each microbatch.
    """

    whole: Pass
    rows: dict[int, jax.Array]
    state: dict[int, int]
    keys: list[int]

    def scan(
        self, step: Callable[[Pass, Tree], tuple[Tree, dict[int, jax.Array], Tree]], start: Tree
    ) -> tuple[Tree, Tree]:
        """Runs `carry, new_state, outputs = step(microbatch, carry)`, and returns the last carry and all outputs."""
        arrays = self.whole.arrays

        def one_microbatch(
            loop_carry: Tree, sliced: tuple[jax.Array, dict[int, jax.Array]]
        ) -> tuple[Tree, Tree]:
            carry, state = loop_carry
            index, rows = sliced
            keys = {position: folded(buffer_of(arrays[position]), index) for position in self.keys}
            carry, updated, outputs = step(self.whole.with_arrays(state | rows | keys), carry)
            state = {position: _in_layout_of(value, arrays[position]) for position, value in updated.items()}
            return (carry, state), outputs

        state = {position: arrays[position] for position in self.state}
        indices = jnp.arange(self.whole.options.microbatches)
        (last, _), outputs = jax.lax.scan(one_microbatch, (start, state), (indices, self.rows))
        return last, outputs


def in_microbatches(whole: Pass) -> Outputs:
    """Returns the outputs of the whole batch, computed one microbatch at a time."""
    arguments = whole.arguments
    options = whole.options
    rows = {}
    for position in arguments.batch:
        array = buffer_of(whole.arrays[position])
        rows[position] = _split_rows(array, arguments.row_axis(position), options.microbatches)
    call = whole.with_arrays({position: array[0] for position, array in rows.items()}).trace()
    # These hold positions among the results in the place of arrays.
    (loss, aux), changes = call.outputs(range(len(call.program.results)))
    rules = PartRules(whole, call)
    rules.check_row_axes()
    terms = _terms(loss, rules, options.whole_batch) if options.differentiate else None
    loop = _loop(whole, rows, call, changes)
    grads, stacked = _accumulated(loop, call, terms)

    def merged(name: str, node: Reduction | int) -> Reduction | jax.Array:
        if not isinstance(node, int):
            return over_parts(jax.tree.map(stacked.__getitem__, node))
        rule = Combination.LAST if node in loop.state.values() else rules.of_result(node, name)
        return _merged(stacked[node], rule)

    total = jnp.zeros(()) if terms is None else merged("The loss", terms)
    if isinstance(total, Mean):
        grads = [grad / divisor(total.count) for grad in grads]
    aux = map_aux(merged, aux)
    changes = [
        jax.tree.map(functools.partial(merged, name_of(change.slot.keys)), change) for change in changes
    ]
    return Outputs(total, aux, grads, changes)


def _accumulated(loop: _Loop, call: Call, loss: Term | None) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the sums of the microbatches' gradients, and their stacked results.

    A lone `Mean` is left for the caller to divide by its count. Several terms need their weights before the first
    gradient is taken.
    """
    whole = loop.whole
    terms = () if loss is None else terms_of(loss)
    weights = _weights(loop, call, terms) if len(terms) > 1 else [1]

    def objective(results: Sequence[jax.Array]) -> jax.Array:
        totals = (results[_total_position(term)] for term in terms)
        return jnp.asarray(sum(weight * total for weight, total in zip(weights, totals, strict=True)))

    def accumulate(
        part: Pass, sums: list[jax.Array]
    ) -> tuple[list[jax.Array], dict[int, jax.Array], list[jax.Array]]:
        results, grads = part.run_with_gradients(call.program, objective)
        state = {position: results[result] for position, result in loop.state.items()}
        sums = [total + grad for total, grad in zip(sums, grads, strict=True)]
        return sums, state, results

    trained = whole.arguments.trained if whole.options.differentiate else []
    zeros = [widened(jnp.zeros_like(buffer_of(whole.arrays[position]))) for position in trained]
    return loop.scan(accumulate, zeros)


def _total_position(term: Mean | Sum) -> int:
    return jax.tree.leaves(term)[0]


def _terms(loss: Term | int, rules: PartRules, sees_whole_batch: bool) -> Term:
    """Returns the loss as means and sums of positions among the results. A count of None is one for each microbatch."""
    if isinstance(loss, int):
        return Sum(loss) if rules.of_loss(loss) == Combination.SUM else Mean(loss, None)
    if sees_whole_batch:
        for term in terms_of(loss):
            if not is_added_scalar(term):
                rules.check_total(_total_position(term))
    return loss


def _loop(whole: Pass, rows: dict[int, jax.Array], call: Call, changes: list[Change]) -> _Loop:
    """Finds the state that is carried from one microbatch to the next, and the keys that need a stream for each."""
    arguments = whole.arguments
    shapes = jax.tree.leaves(call.shapes)
    untrained = arguments.weights - set(arguments.trained)
    inputs = {arguments.leaf(position).keys: position for position in untrained}
    state = {}
    for change in changes:
        position = inputs.get(change.slot.keys)
        if position is not None and isinstance(change.value, int) and change.arrays:
            old = whole.arrays[position]
            new = shapes[change.value]
            if old.shape == new.shape and old.dtype == new.dtype:
                state[position] = change.value

    draws = draws_of(call.program)
    advancing = frozenset().union(*(draw.key for draw in draws if not draw.key.isdisjoint(state)))
    keys = [at for at in key_positions(whole.arrays, draws) if at not in advancing and at not in rows]
    row_count = arguments.roles.row_count
    check_draws(draws, [*state, *keys, *rows], lambda shape: shape[:1] == (row_count,), "microbatch")
    return _Loop(whole, rows, state, keys)


def _weights(loop: _Loop, call: Call, terms: Sequence[Mean | Sum]) -> list[ArrayLike]:
    """Returns what each term's total is multiplied by. It runs only the part of the loss that the counts need."""
    positions = [term.count for term in terms if isinstance(term, Mean) and term.count is not None]
    program = call.program.returning([*loop.state.values(), *positions]).pruned()

    def count_part(part: Pass, _: None) -> tuple[None, dict[int, jax.Array], list[jax.Array]]:
        results = part.run(program)
        state = dict(zip(loop.state, results, strict=False))
        return None, state, results[len(state) :]

    _, stacked = loop.scan(count_part, None)
    counts = dict(zip(positions, stacked, strict=True))

    def weight(term: Mean | Sum) -> ArrayLike:
        if isinstance(term, Sum):
            return 1
        if term.count is None:
            return 1 / loop.whole.options.microbatches
        return 1 / divisor(widened(counts[term.count]).sum())

    return list(map(weight, terms))


def _split_rows(array: jax.Array, axis: int, count: int) -> jax.Array:
    """Returns `array` with a leading axis over `count` microbatches, which take the rows along `axis` in turn."""
    shape = (*array.shape[:axis], array.shape[axis] // count, count, *array.shape[axis + 1 :])
    return jnp.moveaxis(array.reshape(shape), axis + 1, 0)


def _merged(stacked: jax.Array, rule: Combination | Join) -> jax.Array:
    """Returns a result of the whole batch, from its value for each microbatch."""
    if isinstance(rule, Join):
        interleaved = jnp.moveaxis(stacked, 0, rule.axis + 1)
        return jax.lax.collapse(interleaved, rule.axis, rule.axis + 2)
    if rule == Combination.LAST:
        return stacked[-1]
    total = widened(stacked).sum(axis=0)
    if rule == Combination.MEAN:
        total = total / len(stacked)
    return total.astype(stacked.dtype)


def _in_layout_of(value: jax.Array, old: PlainOrFlat) -> PlainOrFlat:
    if isinstance(old, FlatArray):
        return FlatArray(cut(value, old.placement), old.placement)
    return value
