"""Running a computation that was traced on logical shapes, on flat shards wherever that gives the same.

Elementwise operations and reductions over a whole array do not care how elements are arranged, so
they run on the buffers. For any other operation its operands are gathered.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.jaxpr.primitives import CALLS, ELEMENTWISE, REARRANGING
from shardax.jaxpr.reader import Operation, Program
from shardax.layouts.flat_array import FlatArray, PlainOrFlat, buffer_of, cut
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
    """A `whole` array that repeats one `scalar`, and so can be made in any layout without communication."""

    scalar: jax.Array
    whole: jax.Array


_Value: TypeAlias = jax.Array | FlatArray | _Filled


def run_on_shards(
    function: Callable[..., Tree],
    arguments: Sequence[Tree],
    placement_at: Callable[[KeyPath, jax.ShapeDtypeStruct], Placement | None],
) -> Tree:
    """Returns `function(*arguments)`, computed as if the `FlatArray`s in `arguments` were logical arrays.

    `placement_at` takes the path and the shape of each result, and says where it goes. A flat placement gives a
    `FlatArray` with zero padding, and None leaves an ordinary array to the compiler.
    """
    inputs, structure = jax.tree.flatten(list(arguments), is_leaf=lambda node: isinstance(node, FlatArray))
    inputs = list(map(_flat_if_typed, inputs))
    logical = [jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, FlatArray) else x for x in inputs]
    program, shapes = Program.trace(function, *jax.tree.unflatten(structure, logical))
    interpreter = _Interpreter()
    results = iter(interpreter.run(program, inputs))

    def placed(path: KeyPath, shape: jax.ShapeDtypeStruct) -> PlainOrFlat:
        result = next(results)
        placement = placement_at(path, shape)
        if placement is None or placement.mesh is None:
            return interpreter.whole(result)
        array = interpreter.flat(result, placement)
        return array.buffer if placement.flat is None else _with_zero_padding(array)

    return jax.tree.map_with_path(placed, shapes)


def typed_placement(array: object) -> Placement | None:
    """Returns the placement of a flat array, or of an ordinary one that Explicit axes split."""
    if isinstance(array, FlatArray):
        return array.placement.in_memory(host=False)
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding
    return Placement(array.shape, sharding) if any(sharding.spec) else None


def _flat_if_typed(array: PlainOrFlat) -> PlainOrFlat:
    """Treats an array that Explicit axes split as a flat one, since optax does not spell out its results' types."""
    placement = typed_placement(array)
    return array if placement is None or isinstance(array, FlatArray) else FlatArray(array, placement)


class _Interpreter:
    """Runs a program on flat shards. The padding of a `FlatArray` may hold anything until the results are placed."""

    def __init__(self) -> None:
        self._gathered: dict[FlatArray, jax.Array] = {}
        self._awaited: list[jax.Array] = []  # what has been computed since the last gather

    def run(self, program: Program, inputs: Sequence[_Value]) -> list[_Value]:
        return program.run(inputs, self._apply)

    def whole(self, value: _Value) -> jax.Array:
        """Returns the logical array. A flat one is gathered once, after the work on the previous gather."""
        if isinstance(value, _Filled):
            return value.whole
        if not isinstance(value, FlatArray):
            return value
        if value not in self._gathered:
            tiles = _after(self._awaited, value.buffer)
            if value.placement.flat is not None:
                tiles = gathered(FlatArray(tiles, value.placement))
            self._gathered[value] = _replicated(tiles, value.placement)
            self._awaited = []
        return self._gathered[value]

    def flat(self, value: _Value, placement: Placement) -> FlatArray:
        """Returns `value` in `placement`."""
        if isinstance(value, FlatArray) and value.placement == placement:
            return value
        if isinstance(value, _Filled):
            buffer = jnp.broadcast_to(value.scalar, placement.buffer_shape)
        else:
            logical = jnp.broadcast_to(self.whole(value), placement.shape)
            buffer = cut(_replicated(logical, placement), placement)
        assert isinstance(placement.buffer_sharding, NamedSharding)
        return FlatArray(constrain(buffer, placement.buffer_sharding), placement)

    def _apply(self, operation: Operation, operands: list[_Value]) -> Sequence[_Value]:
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
            return [_REDUCTIONS[name](flat.buffer, _element_mask(flat.placement))]
        results = operation([self.whole(operand) for operand in operands])
        if self._gathered and name not in ELEMENTWISE and name not in REARRANGING:
            self._awaited += results
        if shape and flat is None:
            filled = _filled_result(operation, operands, results)
            if filled is not None:
                return [filled]
        return results

    def _elementwise(self, operation: Operation, operands: list[_Value], placement: Placement) -> FlatArray:
        """Applies an elementwise operation to the buffers of its operands."""

        def as_buffer(operand: _Value, shape: Shape | None) -> jax.Array:
            if not isinstance(operand, FlatArray) and not shape:
                scalar = self.whole(operand)
                if placement.shape or operation.name == "pow":
                    return scalar
                operand = _Filled(scalar, scalar)  # a scalar parameter's buffer has an axis
            return self.flat(operand, placement).buffer

        buffers = list(map(as_buffer, operands, operation.operand_shapes))
        return FlatArray(operation(buffers, unplaced=True)[0], placement)

    def _branch(self, branches: Sequence[Program], index: jax.Array, operands: list[_Value]) -> list[_Value]:
        """Runs a `cond`, as around an update that may be skipped. A result that any branch leaves flat stays flat."""
        placements: dict[int, Placement] = {}

        def run(branch: Program) -> list[PlainOrFlat]:
            inner = _Interpreter()
            results = inner.run(branch, operands)
            for position, result in enumerate(results):
                if isinstance(result, FlatArray):
                    placements.setdefault(position, result.placement)
            return [
                inner.flat(result, placements[position]) if position in placements else inner.whole(result)
                for position, result in enumerate(results)
            ]

        for branch in branches:  # a dry run, which fills `placements`
            jax.eval_shape(functools.partial(run, branch))
        return jax.lax.switch(index, [functools.partial(run, branch) for branch in branches])


def _filled_result(operation: Operation, operands: list[_Value], results: list[jax.Array]) -> _Filled | None:
    """Returns the operation's result as a `_Filled`, if it broadcasts a scalar or combines such broadcasts."""
    scalars = [operand.scalar if isinstance(operand, _Filled) else buffer_of(operand) for operand in operands]
    if any(map(np.ndim, scalars)):
        return None
    if operation.name == "broadcast_in_dim":
        return _Filled(scalars[0], results[0])
    if operation.name in ELEMENTWISE:
        return _Filled(operation(scalars, unplaced=True)[0], results[0])
    return None


def _after(awaited: Sequence[jax.Array], buffer: jax.Array) -> jax.Array:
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


def _element_mask(placement: Placement) -> jax.Array | None:
    """Returns which positions of the buffer hold elements, or None if it has no padding."""
    shares = np.diff(placement.cuts)
    if not placement.is_padded or (shares == placement.shard_length).all():
        return None
    positions = jax.lax.broadcasted_iota(np.uint32, (placement.world, placement.shard_length), 1)
    mask = (positions < shares.astype(np.uint32)[:, None]).reshape(-1)
    assert isinstance(placement.buffer_sharding, NamedSharding)
    return constrain(jnp.broadcast_to(mask, placement.buffer_shape), placement.buffer_sharding)


def _with_zero_padding(array: FlatArray) -> FlatArray:
    mask = _element_mask(array.placement)
    if mask is None:
        return array
    return FlatArray(jnp.where(mask, array.buffer, jnp.zeros((), array.dtype)), array.placement)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    """Returns the smallest and the largest value of `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if dtype == jnp.bool_:
        return False, True
    return -np.inf, np.inf
