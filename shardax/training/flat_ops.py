"""Running a computation that was traced on logical shapes, on flat shards wherever that gives the same.

Elementwise operations and reductions over a whole array do not care how elements are arranged, so
they run on the buffers. For any other operation its operands are gathered.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardax.jaxpr.reader import CALLS, ELEMENTWISE, REARRANGING, Operation, Program
from shardax.layouts.flat_array import FlatArray, cut
from shardax.layouts.placement import Placement
from shardax.layouts.tree_moves import constrain, gathered

_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "reduce_sum": lambda values, where: jnp.sum(values, dtype=values.dtype, where=where),
    "reduce_max": lambda values, where: jnp.max(values, initial=_limits(values.dtype)[0], where=where),
    "reduce_min": lambda values, where: jnp.min(values, initial=_limits(values.dtype)[1], where=where),
    "reduce_and": lambda values, where: jnp.all(values, where=where),
    "reduce_or": lambda values, where: jnp.any(values, where=where),
}


@dataclass(frozen=True)
class _Filled:
    """A `whole` array that repeats one `scalar`, and so fits any layout for nothing."""

    scalar: Any
    whole: Any


def run_on_shards(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    placement_at: Callable[[jax.tree_util.KeyPath, Any], Placement | None],
) -> Any:
    """Returns `function(*arguments)`, computed as if the `FlatArray`s in `arguments` were logical arrays.

    `placement_at` takes the path and the shape of each result, and says where it goes. A flat placement gives a
    `FlatArray` with zero padding, and None leaves an ordinary array to the compiler.
    """
    inputs, structure = jax.tree.flatten(list(arguments), is_leaf=lambda node: isinstance(node, FlatArray))
    inputs = list(map(_hidden_if_typed, inputs))
    logical = [jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, FlatArray) else x for x in inputs]
    program, shapes = Program.trace(function, *jax.tree.unflatten(structure, logical))
    evaluation = _Evaluation()
    results = iter(evaluation.run(program, inputs))

    def placed(path: jax.tree_util.KeyPath, shape: Any) -> Any:
        result = next(results)
        placement = placement_at(path, shape)
        if placement is None or placement.mesh is None:
            return evaluation.whole(result)
        array = evaluation.flat(result, placement)
        return array.buffer if placement.flat is None else _with_zero_padding(array)

    return jax.tree.map_with_path(placed, shapes)


def typed_placement(array: Any) -> Placement | None:
    """Returns the placement of a flat array, or of an ordinary one that Explicit axes split."""
    if isinstance(array, FlatArray):
        return array.placement.in_memory(host=False)
    sharding = jax.typeof(array).sharding if isinstance(array, jax.Array) else None
    return Placement(array.shape, sharding) if sharding is not None and any(sharding.spec) else None


def _hidden_if_typed(array: Any) -> Any:
    """Treats an array that Explicit axes split as a flat one, since optax does not spell out its results' types."""
    placement = typed_placement(array)
    return array if placement is None or isinstance(array, FlatArray) else FlatArray(array, placement)


class _Evaluation:
    """Values are arrays, `_Filled`, or `FlatArray`s whose padding holds anything."""

    def __init__(self) -> None:
        self._gathered: dict[FlatArray, jax.Array] = {}
        self._awaited: list[jax.Array] = []  # what has been computed since the last gather

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        return program.run(inputs, self._apply)

    def whole(self, value: Any) -> Any:
        if not isinstance(value, FlatArray):
            return value.whole if isinstance(value, _Filled) else value
        if value not in self._gathered:
            in_turn = FlatArray(_after(self._awaited, value.buffer), value.placement)
            tiles = in_turn.buffer if value.placement.flat is None else gathered(in_turn)
            self._gathered[value] = _replicated(tiles, value.placement)
            self._awaited = []
        return self._gathered[value]

    def flat(self, value: Any, placement: Placement) -> FlatArray:
        if isinstance(value, FlatArray) and value.placement == placement:
            return value
        if isinstance(value, _Filled):
            buffer = jnp.broadcast_to(value.scalar, placement.buffer_shape)
        else:
            buffer = cut(
                _replicated(jnp.broadcast_to(self.whole(value), placement.shape), placement), placement
            )
        assert isinstance(placement.buffer_sharding, NamedSharding)
        return FlatArray(constrain(buffer, placement.buffer_sharding), placement)

    def _apply(self, operation: Operation, operands: list[Any]) -> Sequence[Any]:
        name = operation.name
        if name in CALLS:
            return self.run(operation.programs[0], operands)
        if name == "cond" and any(isinstance(operand, FlatArray) for operand in operands):
            return self._branch(operation.programs, self.whole(operands[0]), operands[1:])
        shape = next(iter(operation.result_shapes), None)
        flat = next((operand for operand in operands if isinstance(operand, FlatArray)), None)
        if flat is not None and name in ELEMENTWISE and flat.shape == shape:
            return [self._elementwise(operation, operands, flat.placement)]
        if flat is not None and name in _REDUCTIONS and shape == ():
            return [_REDUCTIONS[name](flat.buffer, _is_element(flat.placement))]
        results = operation([self.whole(operand) for operand in operands])
        if self._gathered and name not in ELEMENTWISE and name not in REARRANGING:
            self._awaited += results
        scalars = [operand.scalar if isinstance(operand, _Filled) else operand for operand in operands]
        if shape and flat is None and not any(map(np.ndim, scalars)):
            if name == "broadcast_in_dim":
                return [_Filled(scalars[0], results[0])]
            if name in ELEMENTWISE:
                return [_Filled(operation(scalars, unplaced=True)[0], results[0])]
        return results

    def _elementwise(self, operation: Operation, operands: list[Any], placement: Placement) -> FlatArray:
        def buffer(operand: Any, shape: Any) -> Any:
            if not isinstance(operand, FlatArray) and not shape:
                if placement.shape or operation.name == "pow":
                    return operand
                operand = _Filled(operand, operand)  # a scalar parameter's buffer has an axis
            return self.flat(operand, placement).buffer

        return FlatArray(
            operation(list(map(buffer, operands, operation.operand_shapes)), unplaced=True)[0], placement
        )

    def _branch(self, branches: Sequence[Program], index: Any, operands: list[Any]) -> list[Any]:
        """A `cond`, as around an update that may be skipped. What any branch leaves flat stays flat."""
        placements: dict[int, Placement] = {}

        def run(branch: Program) -> list[Any]:
            inner = _Evaluation()
            results = inner.run(branch, operands)
            for position, result in enumerate(results):
                if isinstance(result, FlatArray):
                    placements.setdefault(position, result.placement)
            return [
                inner.flat(result, placements[position]) if position in placements else inner.whole(result)
                for position, result in enumerate(results)
            ]

        for branch in branches:
            jax.eval_shape(functools.partial(run, branch))
        return jax.lax.switch(index, [functools.partial(run, branch) for branch in branches])


def _after(awaited: Sequence[Any], buffer: jax.Array) -> jax.Array:
    """Returns `buffer`, but not before `awaited` are ready. Otherwise the compiler starts all gathers at once.

    An optimization barrier is gone by the time XLA schedules, so the dependency is in the data.
    """
    for array in awaited:
        if isinstance(array, jax.core.Tracer) and array.size and jnp.issubdtype(array.dtype, jnp.floating):
            element = array[(0,) * array.ndim]
            always = (element >= 0) | (element < 0) | jnp.isnan(element)
            buffer = jnp.where(always, buffer, jnp.zeros((), buffer.dtype))
    return buffer


def _replicated(array: jax.Array, placement: Placement) -> jax.Array:
    """Returns `array` with the type that it was traced with, which on Explicit axes shows no split."""
    mesh = placement.mesh
    assert mesh is not None
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else array


def _is_element(placement: Placement) -> jax.Array | None:
    """Returns which positions of the buffer are no padding, or None if it has none."""
    shares = np.diff(placement.cuts)
    if not placement.is_padded or (shares == placement.shard_length).all():
        return None
    positions = jax.lax.broadcasted_iota(np.uint32, (placement.world, placement.shard_length), 1)
    mask = (positions < shares.astype(np.uint32)[:, None]).reshape(-1)
    assert isinstance(placement.buffer_sharding, NamedSharding)
    return constrain(jnp.broadcast_to(mask, placement.buffer_shape), placement.buffer_sharding)


def _with_zero_padding(array: FlatArray) -> FlatArray:
    mask = _is_element(array.placement)
    return (
        array
        if mask is None
        else FlatArray(jnp.where(mask, array.buffer, jnp.zeros((), array.dtype)), array.placement)
    )


def _limits(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == jnp.bool_ else (-np.inf, np.inf)
