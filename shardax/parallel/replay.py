"""Running a program that was traced on logical weights, with the weights left in their shards.

A lazy weight passes through calls, casts and reshapes, and into checkpoints, scans and `shard_map`s. It is
gathered where an operation needs its values, and again for the backward pass. So a loss sees ordinary arrays,
and no result depends on what is recognised here.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

import jax

from shardax.errors import ShardaxWarning
from shardax.jaxpr.primitives import ELEMENTWISE, PLAIN_CALLS, RECOMPUTED
from shardax.jaxpr.reader import Operation, Program, Values
from shardax.layouts.placement import spec_of
from shardax.parallel.deferred_steps import deferred
from shardax.parallel.layer_chains import chain_at, run_chain
from shardax.parallel.lazy_weights import (
    LazyWeight,
    Operand,
    as_local,
    can_enter_shard_map,
    has_only_casts,
    keeps_leading_axis,
    recomputed,
    shard_of,
    whole,
    with_shards,
)
from shardax.parallel.marks import LayerMark
from shardax.parallel.recompute import POLICIES
from shardax.parallel.roles import is_on_one_device
from shardax.parallel.row_products import product_on_own_rows

_REDUCTIONS = frozenset(("reduce_sum", "reduce_max", "reduce_min"))
_MAX_GATHERS = 2  # a weight with more uses, as in an unrolled recurrence, is gathered once and kept


def replay(program: Program, inputs: Sequence[Operand]) -> list[jax.Array]:
    """Returns the results of `program`, some of whose `inputs` are lazy weights."""
    return list(map(whole, _run(program, inputs)))


def _run(program: Program, inputs: Sequence[Operand]) -> list[Operand]:
    uses = [program.uses[variable] for variable in program.inputs]
    values = Values(program, list(map(_shared_if_much_used, inputs, uses)))
    position = 0
    while position < len(program.operations):
        operation = program.operations[position]
        chain = chain_at(program, position)
        if chain:
            with operation.as_traced():
                run_chain(chain, values, replay)
        else:
            values.write(operation.outputs, _apply(operation, values.read(operation.inputs)))
        position += len(chain) or 1
    return values.read(program.results)


def _shared_if_much_used(value: Operand, uses: int) -> Operand:
    if isinstance(value, LazyWeight) and value.gathered is None and uses > _MAX_GATHERS:
        return dataclasses.replace(value, gathered=[])
    return value


def _apply(operation: Operation, operands: list[Operand]) -> Sequence[Operand]:
    """Applies one operation, and keeps its weights lazy for as long as it can."""
    if not any(isinstance(operand, LazyWeight) for operand in operands):
        return operation.rebind(operands)
    name = operation.name
    with operation.as_traced():
        if name in PLAIN_CALLS:
            return _run(operation.programs[0], operands)
        if len(operands) == 1 and isinstance(operands[0], LazyWeight):
            still_lazy = deferred(operation, operands[0])
            if still_lazy is not None:
                return [still_lazy]
        if name == RECOMPUTED and not operation.settings["differentiated"]:
            return _in_checkpoint(operation, operands)
        if name == "scan":
            return _in_scan(operation, operands)
        if name == "cond":
            return _in_branches(operation, operands)
        if name == "shard_map" and not operation.map_options["check_vma"] and not is_on_one_device():
            return _in_shard_map(operation, operands)
        return _with_values(operation, operands)


def _in_checkpoint(operation: Operation, operands: list[Operand]) -> list[Operand]:
    (program,) = operation.programs
    computed = _computed_results(operation)

    def region(shards: list[jax.Array]) -> list[jax.Array]:
        return replay(program.returning(computed), list(map(recomputed, with_shards(operands, shards))))

    results = jax.checkpoint(region, **operation.checkpoint_options)(list(map(shard_of, operands)))
    return _with_passed_through(operation, operands, results)


def _in_branches(operation: Operation, operands: list[Operand]) -> list[Operand]:
    index, *arguments = operands
    computed = _computed_results(operation)

    def branch(program: Program, shards: list[jax.Array]) -> list[jax.Array]:
        return replay(program.returning(computed), with_shards(arguments, shards))

    branches = [functools.partial(branch, program) for program in operation.programs]
    results = jax.lax.switch(whole(index), branches, list(map(shard_of, arguments)))
    return _with_passed_through(operation, operands, results)


def _in_scan(operation: Operation, operands: list[Operand]) -> list[Operand]:
    """Scans over the shards of stacked weights, and so gathers a layer in each round."""
    (body,) = operation.programs
    carries = operation.carries
    runs_layers = any(isinstance(inner.policy, LayerMark) for inner in body.all_operations())
    passed = operation.passed_through
    # What every round uses is gathered once, unless it is the weights of whole layers.
    fixed = [operand if runs_layers else whole(operand) for operand in operands[: carries.start]]
    carried = []
    for result, position in enumerate(carries):
        stays_lazy = runs_layers and passed[result] == position
        carried.append(operands[position] if stays_lazy else whole(operands[position]))
    stacks = [_sliceable(operand, runs_layers) for operand in operands[carries.stop :]]
    computed = _computed_results(operation)
    changing = [position for position in computed if position < len(carries)]

    def step(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        current = dict(enumerate(carried)) | dict(zip(changing, carry, strict=True))
        layer = list(map(_layer_of, stacks, slices))
        outer = [*fixed, *current.values()]
        # Fresh lazy weights, so that a gather that is kept from within the loop cannot leak out of it.
        outer = with_shards(outer, list(map(shard_of, outer)))
        results = replay(body.returning(computed), [*outer, *layer])
        return results[: len(changing)], results[len(changing) :]

    start = [whole(carried[position]) for position in changing]
    carry, stacked = jax.lax.scan(step, start, list(map(shard_of, stacks)), **operation.scan_options)
    return _with_passed_through(operation, operands, [*carry, *stacked])


def _layer_of(stack: Operand, shard: jax.Array) -> Operand:
    """Returns one layer of `stack`, from the slice of its shard."""
    if not isinstance(stack, LazyWeight):
        return shard
    # A checkpoint around the scan would keep what every round gathers, once it runs the scan again.
    return dataclasses.replace(stack.with_shard(shard, stack.gather.of_one_layer()), is_recomputed=False)


def _sliceable(stack: Operand, warn: bool) -> Operand:
    """Returns a lazy weight whose shard a scan can slice, or else the values."""
    if not isinstance(stack, LazyWeight):
        return stack
    gather = stack.gather
    is_tiled = gather.placement is not None and any(gather.tiles[:1])
    is_cut = any(gather.splits[:1]) or is_tiled
    if keeps_leading_axis(stack) and has_only_casts(stack) and not is_cut:
        return stack
    if warn and stack.gather.axes:
        warnings.warn(
            "A scan gathers all its layers at once, as their axis is split or flattened, or they have been reshaped. "
            "Shard stacked layers with keep=1, as in sx.Flat('fsdp', keep=1).",
            ShardaxWarning,
            stacklevel=2,
        )
    return stack.whole()


def _in_shard_map(operation: Operation, operands: list[Operand]) -> list[Operand]:
    """Gives each device its own shard of the weights that the region takes whole."""
    options = operation.map_options
    manual = options["axis_names"]
    inside: list[Operand] = []
    specs = []
    for operand, spec in zip(operands, options["in_specs"], strict=True):
        if isinstance(operand, LazyWeight) and not any(spec) and can_enter_shard_map(operand, manual):
            local = as_local(operand, manual)
            inside.append(local)
            specs.append(spec_of(local.gather.splits))
        else:
            inside.append(whole(operand))
            specs.append(spec)

    def region(*shards: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(replay(operation.programs[0], with_shards(inside, list(shards))))

    options |= {"in_specs": tuple(specs), "out_specs": tuple(options["out_specs"])}
    return list(jax.shard_map(region, **options)(*map(shard_of, inside)))


def _with_values(operation: Operation, operands: list[Operand]) -> Sequence[Operand]:
    """Applies an operation that needs the values of its weights."""
    if operation.name in ELEMENTWISE or operation.name in _REDUCTIONS:
        operands = list(map(_in_place, operands))
    lazy = [operand for operand in operands if isinstance(operand, LazyWeight)]
    gathers_again = any(weight.needs_transfer and weight.gathered is None for weight in lazy)
    if not gathers_again or operation.has_effects or operation.name == "while" or _recomputes(operation):
        return operation(list(map(whole, operands)))

    def region(shards: list[jax.Array]) -> list[jax.Array]:
        arguments = with_shards(operands, shards)
        return product_on_own_rows(operation, arguments) or operation(list(map(whole, arguments)))

    shards = list(map(shard_of, operands))
    if all(weight.is_recomputed for weight in lazy):
        return region(shards)
    return jax.checkpoint(region, policy=POLICIES["none"])(shards)


def _recomputes(operation: Operation) -> bool:
    """Returns whether there is a checkpoint within the operation, which a policy around it would overrule."""
    return any(
        inner.name == RECOMPUTED for program in operation.programs for inner in program.all_operations()
    )


def _in_place(value: Operand) -> Operand:
    """Returns the values of a weight without padding in their shards, so that a sum over it gathers nothing."""
    if not isinstance(value, LazyWeight) or value.gather.local or not has_only_casts(value):
        return value
    placement = value.gather.placement
    if placement is None or placement.is_padded or jax.typeof(value.shard).sharding.mesh.explicit_axes:
        return value
    return value.with_shard(value.shard, dataclasses.replace(value.gather, splits=(), tiles=())).whole()


def _computed_results(operation: Operation) -> list[int]:
    return [position for position, source in enumerate(operation.passed_through) if source is None]


def _with_passed_through(
    operation: Operation, operands: list[Operand], computed: Sequence[jax.Array]
) -> list[Operand]:
    """Returns all results. NNX's transformations hand the weights back, and those stay lazy."""
    remaining = iter(computed)
    return [next(remaining) if source is None else operands[source] for source in operation.passed_through]
