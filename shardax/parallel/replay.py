"""Running a program that was traced on logical weights, with the weights left in their shards.

A lazy weight passes through calls, casts and reshapes, and into checkpoints, scans and `shard_map`s. It is
gathered where an operation needs its values, and again for the backward pass. So a loss sees ordinary arrays,
and no result depends on what is recognised here.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from shardax.errors import ShardaxWarning
from shardax.jaxpr.reader import ELEMENTWISE, PLAIN_CALLS, RECOMPUTED, Operation, Program, Values
from shardax.layouts.placement import spec_of
from shardax.parallel.layer_chains import chain_at, run_chain
from shardax.parallel.lazy_weights import LazyWeight, recomputed, shard_of, whole, with_shards
from shardax.parallel.marks import LayerMark, ShareMark
from shardax.parallel.recompute import POLICIES
from shardax.parallel.roles import current_roles, is_on_one_device

_DEFERRED = frozenset(("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"))
_REDUCTIONS = frozenset(("reduce_sum", "reduce_max", "reduce_min"))
_MOST_GATHERS = 2  # a weight with more uses, as in an unrolled recurrence, is gathered once and kept


def replay(program: Program, inputs: Sequence[Any]) -> list[jax.Array]:
    """Returns the results of `program`, some of whose `inputs` are lazy weights."""
    return list(map(whole, _run(program, inputs)))


def _run(program: Program, inputs: Sequence[Any]) -> list[Any]:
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


def _shared_if_much_used(value: Any, uses: int) -> Any:
    is_new = isinstance(value, LazyWeight) and value.gathered is None and uses > _MOST_GATHERS
    return dataclasses.replace(value, gathered=[]) if is_new else value


def _apply(operation: Operation, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(operand, LazyWeight) for operand in operands):
        return operation.again(operands)
    name = operation.name
    with operation.as_traced():
        if name in PLAIN_CALLS:
            return _run(operation.programs[0], operands)
        if len(operands) == 1 and (later := _deferred(operation, operands[0])) is not None:
            return [later]
        if name == RECOMPUTED and not operation.settings["differentiated"]:
            return _in_checkpoint(operation, operands)
        if name == "scan":
            return _in_scan(operation, operands)
        if name == "cond":
            return _in_branches(operation, operands)
        if name == "shard_map" and not operation.map_options["check_vma"] and not is_on_one_device():
            return _in_shard_map(operation, operands)
        return _with_values(operation, operands)


def _deferred(operation: Operation, weight: LazyWeight) -> LazyWeight | None:
    """Returns the weight after an operation that does not need its values, or None for any other."""
    name = operation.name
    gather = weight.gather
    if name == "stop_gradient":
        return weight.with_shard(
            jax.lax.stop_gradient(weight.shard), dataclasses.replace(gather, frozen=True)
        )
    if name == "sharding_constraint" and gather.placement is not None:
        return weight  # such as Linen's logical axes give: the layout has the last word
    if name == "reshard" and not jax.sharding.get_abstract_mesh().explicit_axes and not weight.steps:
        return weight.on_mesh_as_set()
    if isinstance(operation.policy, ShareMark) and gather.local and not weight.steps:
        is_split_so = gather.splits[:1] == (operation.policy.axes,) and _keeps_leading_axis(
            weight, tiled=True
        )
        own = dataclasses.replace(gather, splits=((), *gather.splits[1:]))
        return weight.with_shard(weight.shard, own) if is_split_so else None
    if name == "convert_element_type" and _narrows(operation, weight):
        return weight.with_shard(weight.shard, dataclasses.replace(gather, dtype=operation.result_dtype))
    if name == "transpose" and (moved := _with_kept_axes_moved(operation, weight)) is not None:
        return moved
    return dataclasses.replace(weight, steps=(*weight.steps, operation)) if name in _DEFERRED else None


def _narrows(cast: Operation, weight: LazyWeight) -> bool:
    """Returns whether the cast is the weight's first and gives a narrower float, which is then what is sent."""
    if weight.steps or weight.gathered is not None or weight.gather.dtype is not None:
        return False
    dtypes = (weight.shard.dtype, cast.result_dtype)
    return (
        all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
        and dtypes[1].itemsize < dtypes[0].itemsize
    )


def _with_kept_axes_moved(transpose: Operation, weight: LazyWeight) -> LazyWeight | None:
    """Returns a stack whose unsplit leading axes are in another order, as for a scan over its second axis."""
    placement = weight.gather.placement
    order = transpose.permutation
    if placement is None or not _only_casts(weight) or any(placement.splits[: placement.keep]):
        return None
    if order[placement.keep :] != tuple(range(placement.keep, len(order))):
        return None
    shard = weight.shard.transpose(*order[: placement.keep], *range(placement.keep, weight.shard.ndim))
    moved = dataclasses.replace(placement, shape=tuple(placement.shape[axis] for axis in order))
    return weight.with_shard(shard, dataclasses.replace(weight.gather, placement=moved))


def _only_casts(weight: LazyWeight) -> bool:
    return all(step.name == "convert_element_type" for step in weight.steps)


def _keeps_leading_axis(weight: LazyWeight, tiled: bool = False) -> bool:
    """Returns whether the buffer leads with the logical array's leading axis, or if `tiled` with the tiles of that."""
    placement = weight.gather.placement
    return placement is None or placement.keep > 0 or (tiled and 0 in placement.tiled_axes)


def _in_checkpoint(operation: Operation, operands: list[Any]) -> list[Any]:
    (program,) = operation.programs
    computed = _computed_results(operation)

    def region(shards: list[Any]) -> list[jax.Array]:
        return replay(program.returning(computed), list(map(recomputed, with_shards(operands, shards))))

    results = jax.checkpoint(region, **operation.checkpoint_options)(list(map(shard_of, operands)))
    return _beside_passed_through(operation, operands, results)


def _in_branches(operation: Operation, operands: list[Any]) -> list[Any]:
    index, *given = operands
    computed = _computed_results(operation)

    def branch(program: Program, shards: list[Any]) -> list[jax.Array]:
        return replay(program.returning(computed), with_shards(given, shards))

    branches = [functools.partial(branch, program) for program in operation.programs]
    results = jax.lax.switch(whole(index), branches, list(map(shard_of, given)))
    return _beside_passed_through(operation, operands, results)


def _in_scan(operation: Operation, operands: list[Any]) -> list[Any]:
    """Scans over the shards of stacked weights, and so gathers a layer in each round."""
    (body,) = operation.programs
    carries = operation.carries
    runs_layers = any(isinstance(inner.policy, LayerMark) for inner in body.all_operations())
    passed = operation.passed_through
    # What every round uses is gathered once, unless it is the weights of whole layers.
    fixed = [operand if runs_layers else whole(operand) for operand in operands[: carries.start]]
    carried = [
        operands[at] if runs_layers and passed[n] == at else whole(operands[at])
        for n, at in enumerate(carries)
    ]
    stacks = [_sliceable(operand, runs_layers) for operand in operands[carries.stop :]]
    computed = _computed_results(operation)
    changing = [position for position in computed if position < len(carries)]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        current = dict(enumerate(carried)) | dict(zip(changing, carry, strict=True))
        layer = [
            _layer_of(stack, shard) if isinstance(stack, LazyWeight) else shard
            for stack, shard in zip(stacks, slices, strict=True)
        ]
        outer = [*fixed, *current.values()]
        results = replay(body.returning(computed), [*with_shards(outer, list(map(shard_of, outer))), *layer])
        return results[: len(changing)], results[len(changing) :]

    start = [carried[position] for position in changing]
    carry, stacked = jax.lax.scan(step, start, list(map(shard_of, stacks)), **operation.scan_options)
    return _beside_passed_through(operation, operands, [*carry, *stacked])


def _layer_of(stack: LazyWeight, shard: jax.Array) -> LazyWeight:
    # A checkpoint around the scan would keep what every round gathers, once it runs the scan again.
    return dataclasses.replace(stack.with_shard(shard, stack.gather.of_one_layer()), is_recomputed=False)


def _sliceable(stack: Any, warn: bool) -> Any:
    """Returns a lazy weight whose shard a scan can slice, or else the values."""
    if not isinstance(stack, LazyWeight):
        return stack
    is_cut = any(stack.gather.splits[:1]) or (
        stack.gather.placement is not None and any(stack.gather.tiles[:1])
    )
    if _keeps_leading_axis(stack) and _only_casts(stack) and not is_cut:
        return stack
    if warn and stack.gather.axes:
        warnings.warn(
            "A scan gathers all its layers at once, as their axis is split or flattened, or they have been reshaped. "
            "Shard stacked layers with keep=1, as in sx.Flat('fsdp', keep=1).",
            ShardaxWarning,
            stacklevel=2,
        )
    return stack.whole()


def _in_shard_map(operation: Operation, operands: list[Any]) -> list[Any]:
    """Gives each device its own shard of the weights that the region takes whole."""
    options = operation.map_options
    inside = []
    specs = []
    for operand, spec in zip(operands, options["in_specs"], strict=True):
        enters = (
            isinstance(operand, LazyWeight) and not any(spec) and _can_enter(operand, options["axis_names"])
        )
        local = _local(operand, options["axis_names"]) if enters else whole(operand)
        inside.append(local)
        specs.append(spec_of(local.gather.splits) if enters else spec)

    def region(*shards: Any) -> tuple[jax.Array, ...]:
        return tuple(replay(operation.programs[0], with_shards(inside, list(shards))))

    options |= {"in_specs": tuple(specs), "out_specs": tuple(options["out_specs"])}
    return list(jax.shard_map(region, **options)(*map(shard_of, inside)))


def _can_enter(weight: LazyWeight, manual: frozenset[str]) -> bool:
    is_typed = bool(jax.typeof(weight.shard).sharding.mesh.explicit_axes) and bool(weight.steps)
    return manual.issuperset(weight.gather.axes) and not is_typed


def _local(weight: LazyWeight, manual: frozenset[str]) -> LazyWeight:
    return weight.with_shard(weight.shard, weight.gather.on_one_device(manual))


def _with_values(operation: Operation, operands: list[Any]) -> Sequence[Any]:
    """Applies an operation that needs the values of its weights."""
    if operation.name in ELEMENTWISE or operation.name in _REDUCTIONS:
        operands = list(map(_in_place, operands))
    lazy = [operand for operand in operands if isinstance(operand, LazyWeight)]
    gathers_again = any(weight.travels and weight.gathered is None for weight in lazy)
    if not gathers_again or operation.has_effects or operation.name == "while" or _recomputes(operation):
        return operation(list(map(whole, operands)))

    def region(shards: list[Any]) -> Sequence[Any]:
        given = with_shards(operands, shards)
        return _on_own_rows(operation, given) or operation(list(map(whole, given)))

    shards = list(map(shard_of, operands))
    if all(weight.is_recomputed for weight in lazy):
        return region(shards)
    return jax.checkpoint(region, policy=POLICIES["none"])(shards)


def _recomputes(operation: Operation) -> bool:
    """Returns whether there is a checkpoint within the operation, which a policy around it would overrule."""
    return any(
        inner.name == RECOMPUTED for program in operation.programs for inner in program.all_operations()
    )


def _in_place(value: Any) -> Any:
    """Returns the values of a weight without padding as they lie, so that a sum over it gathers nothing."""
    if not isinstance(value, LazyWeight) or value.gather.local or not _only_casts(value):
        return value
    placement = value.gather.placement
    if placement is None or placement.is_padded or jax.typeof(value.shard).sharding.mesh.explicit_axes:
        return value
    return value.with_shard(value.shard, dataclasses.replace(value.gather, splits=(), tiles=())).whole()


def _on_own_rows(operation: Operation, operands: list[Any]) -> list[jax.Array] | None:
    """Applies a product, a convolution or a look-up to each device's rows, or returns None if it cannot.

    The weight's gradient is then reduce-scattered in its own dtype whatever its shape, where the compiler would
    all-reduce it in that of the product. Any free axis gives the right result, and that of the rows moves nothing.
    """
    roles = current_roles()
    activations = [
        position for position, operand in enumerate(operands) if not isinstance(operand, LazyWeight)
    ]
    if (
        roles is None
        or roles.mesh is None
        or len(operands) != 2
        or len(activations) != 1
        or is_on_one_device()
    ):
        return None
    (position,) = activations
    x = operands[position]
    weight = operands[1 - position]
    manual = frozenset(roles.rows)
    devices = roles.devices(roles.rows)
    if roles.mesh_as_set.explicit_axes or not weight.gather.axes or not _can_enter(weight, manual):
        return None
    free = operation.free_axes(position)
    rows = roles.row_count or devices
    axis = next((axis for axis in free if x.shape[axis] == rows), min(free, default=None))
    if axis is None or roles.sequence or x.shape[axis] % rows or x.shape[axis] % devices:
        return None
    local = _local(weight, manual)

    def region(x: jax.Array, shard: jax.Array) -> jax.Array:
        values = local.with_shard(shard).whole()
        return operation([values, x] if position else [x, values], unplaced=True)[0]

    mapped = jax.shard_map(
        region,
        mesh=roles.mesh_as_set,
        in_specs=(_along(axis, roles.rows), spec_of(local.gather.splits)),
        out_specs=_along(free[axis], roles.rows),
        axis_names=manual,
        check_vma=False,
    )
    return [mapped(x, weight.shard)]


def _along(axis: int, mesh_axes: tuple[str, ...]) -> PartitionSpec:
    return spec_of(((),) * axis + (mesh_axes,))


def _computed_results(operation: Operation) -> list[int]:
    return [position for position, source in enumerate(operation.passed_through) if source is None]


def _beside_passed_through(operation: Operation, operands: list[Any], computed: Sequence[Any]) -> list[Any]:
    """Returns all results. NNX's transformations hand the weights back, and those stay lazy."""
    remaining = iter(computed)
    return [next(remaining) if source is None else operands[source] for source in operation.passed_through]
