"""Running the loss on a part of the rows at a time, and putting together the results of the whole batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from shardax.layouts.flat_array import FlatArray, buffer_of, cut
from shardax.parallel.calls import Call
from shardax.parallel.changes import Change
from shardax.training.arguments import name_of
from shardax.training.draws import check_draws, draws_of, folded, key_positions
from shardax.training.part_rules import Combination, Join, PartRules
from shardax.training.passes import Pass
from shardax.training.reductions import Mean, Sum, Terms, divisor, is_reduction, over_parts, terms_of, widened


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
        self, step: Callable[[Pass, Any], tuple[Any, dict[int, Any], Any]], start: Any
    ) -> tuple[Any, Any]:
        """Returns the last carry and the stacked outputs of `step`, which also gives the new state."""
        arrays = self.whole.arrays

        def one_part(carry: Any, sliced: tuple[jax.Array, dict[int, jax.Array]]) -> tuple[Any, Any]:
            own, state = carry
            index, rows = sliced
            keys = {position: folded(arrays[position], index) for position in self.keys}
            own, updated, outputs = step(self.whole.with_arrays(state | rows | keys), own)
            return (own, {at: _held_like(value, arrays[at]) for at, value in updated.items()}), outputs

        state = {position: arrays[position] for position in self.state}
        indices = jnp.arange(self.whole.options.microbatches)
        (last, _), outputs = jax.lax.scan(one_part, (start, state), (indices, self.rows))
        return last, outputs


def in_microbatches(whole: Pass) -> tuple[Any, Any, list[jax.Array], list[Change]]:
    """Returns the loss, the auxiliary output, the gradients and the changes of the whole batch."""
    arguments = whole.arguments
    count = whole.options.microbatches
    rows = {at: _dealt(whole.arrays[at], arguments.row_axis(at), count) for at in arguments.batch}
    call = whole.with_arrays({position: array[0] for position, array in rows.items()}).trace()
    (loss, aux), changes = call.outputs(range(len(call.program.results)))
    rules = PartRules(whole, call)
    terms: Any = _terms(loss, rules, whole.options.whole_batch) if whole.options.differentiate else None
    loop = _loop(whole, rows, call, changes)

    # With one term, its count can wait for the end. Several need their weights before the first gradient.
    is_single = terms is None or len(terms_of(terms)) == 1
    weights = [1] if is_single else _weights(loop, call, terms)

    def objective(results: Sequence[jax.Array]) -> jax.Array:
        totals = (results[jax.tree.leaves(term)[0]] for term in terms_of(terms))
        return jnp.asarray(sum(weight * total for weight, total in zip(weights, totals, strict=True)))

    def accumulate(part: Pass, sums: list[jax.Array]) -> tuple[Any, dict[int, Any], Any]:
        results, grads = part.run_with_gradients(call.program, objective)
        state = {position: results[result] for position, result in loop.state.items()}
        return [total + grad for total, grad in zip(sums, grads, strict=True)], state, results

    trained = arguments.trained if whole.options.differentiate else []
    grads, stacked = loop.scan(
        accumulate, [widened(jnp.zeros_like(buffer_of(whole.arrays[at]))) for at in trained]
    )

    def merged(name: str, node: Any) -> Any:
        if is_reduction(node):
            return over_parts(jax.tree.map(stacked.__getitem__, node))
        return _merged(
            stacked[node], Combination.LAST if node in loop.state.values() else rules.of_result(node, name)
        )

    total = jnp.zeros(()) if terms is None else merged("The loss", terms)
    if terms is not None and is_single and isinstance(total, Mean):
        grads = [grad / divisor(total.count) for grad in grads]
    aux = jax.tree.map_with_path(
        lambda path, node: merged(f"aux{jax.tree_util.keystr(path)}", node), aux, is_leaf=is_reduction
    )
    changes = [
        jax.tree.map(functools.partial(merged, name_of(change.slot.keys)), change) for change in changes
    ]
    return total, aux, grads, changes


def _terms(loss: Any, rules: PartRules, sees_whole_batch: bool) -> Any:
    """Returns the loss as reductions of positions among the results. A count of None is one for each microbatch."""
    if not is_reduction(loss):
        return Sum(loss) if rules.of_loss(loss) == Combination.SUM else Mean(loss, None)
    for term in terms_of(loss) if sees_whole_batch else ():
        if not isinstance(term, Mean) or term.count is not None:
            rules.check_total(jax.tree.leaves(term)[0])
    return loss


def _loop(whole: Pass, rows: dict[int, jax.Array], call: Call, changes: list[Change]) -> _Loop:
    arguments = whole.arguments
    shapes = jax.tree.leaves(call.shapes)
    inputs = {
        arguments.leaf(position).keys: position for position in arguments.weights - set(arguments.trained)
    }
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


def _weights(loop: _Loop, call: Call, terms: Terms) -> list[Any]:
    """Returns what each term's total is multiplied by. It runs only the part of the loss that the counts need."""
    count = loop.whole.options.microbatches
    wanted = [term.count for term in terms.terms if isinstance(term, Mean) and term.count is not None]
    program = call.program.returning([*loop.state.values(), *wanted]).pruned()

    def count_part(part: Pass, _: None) -> tuple[None, dict[int, Any], Any]:
        results = part.run(program)
        return None, dict(zip(loop.state, results, strict=False)), results[len(loop.state) :]

    counts = dict(zip(wanted, loop.scan(count_part, None)[1], strict=True))

    def weight(term: Mean | Sum) -> Any:
        if isinstance(term, Sum):
            return 1
        return 1 / count if term.count is None else 1 / divisor(widened(counts[term.count]).sum())

    return list(map(weight, terms.terms))


def _dealt(array: jax.Array, axis: int, count: int) -> jax.Array:
    shape = (*array.shape[:axis], array.shape[axis] // count, count, *array.shape[axis + 1 :])
    return jnp.moveaxis(array.reshape(shape), axis + 1, 0)


def _merged(stacked: jax.Array, rule: Combination | Join) -> jax.Array:
    if isinstance(rule, Join):
        return jax.lax.collapse(jnp.moveaxis(stacked, 0, rule.axis + 1), rule.axis, rule.axis + 2)
    if rule == Combination.LAST:
        return stacked[-1]
    total = widened(stacked).sum(axis=0)
    return (total if rule == Combination.SUM else total / len(stacked)).astype(stacked.dtype)


def _held_like(value: jax.Array, old: Any) -> Any:
    return FlatArray(cut(value, old.placement), old.placement) if isinstance(old, FlatArray) else value
