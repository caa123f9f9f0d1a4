"""All that shardax reads of a jaxpr. JAX may change any of it, and tests/training/test_reader.py notices."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.jaxpr.primitives import PLAIN_CALLS, RECOMPUTED

Value = TypeVar("Value")

Variable: TypeAlias = Any
"""A name for a value within a program, or a literal. Two are the same if they are one object."""


def _itself(value: object) -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function of flat inputs. `source` is one object for all calls of one trace."""

    source: Any  # an open or a closed jaxpr
    operations: list["Operation"]
    results: list[Variable]

    @staticmethod
    def read(traced: Any) -> "Program":
        """Returns the program of an open or closed jaxpr."""
        jaxpr = getattr(traced, "jaxpr", traced)
        return Program(traced, list(map(Operation, jaxpr.eqns)), list(jaxpr.outvars))

    @staticmethod
    def trace(function: Callable[..., Tree], *arguments: Tree) -> tuple["Program", Tree]:
        """Returns the program of `function`, and its result with a `ShapeDtypeStruct` for each array."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return Program.read(traced), shapes

    @property
    def inputs(self) -> list[Variable]:
        return getattr(self.source, "jaxpr", self.source).invars

    @property
    def constants(self) -> dict[Variable, jax.Array]:
        """What the function closed over."""
        names = getattr(self.source, "jaxpr", self.source).constvars
        return dict(zip(names, getattr(self.source, "consts", ()), strict=True))

    @functools.cached_property
    def uses(self) -> collections.Counter[Variable]:
        """How often each variable is an operand or a result."""
        read = itertools.chain(self.results, *(operation.inputs for operation in self.operations))
        return collections.Counter(variable for variable in read if not isinstance(variable, Literal))

    @functools.cached_property
    def passed_through(self) -> list[int | None]:
        """For each result, the position of the input that it is, if it is one."""

        def apply(operation: Operation, operands: list[int | None]) -> list[int | None]:
            if all(operand is None for operand in operands):
                return [None] * len(operation.outputs)
            return [None if at is None else operands[at] for at in operation.passed_through]

        positions: list[int | None] = list(range(len(self.inputs)))
        return self.run(positions, apply, lambda _: None, lambda _: None)

    def returning(self, positions: Sequence[int]) -> "Program":
        """Returns the same operations with only these results."""
        return Program(self.source, self.operations, [self.results[position] for position in positions])

    def pruned(self) -> "Program":
        """Returns the program without the operations that no result needs, whatever effects they have."""
        needed = {id(variable) for variable in self.results}
        kept = []
        for operation in reversed(self.operations):
            if any(id(variable) in needed for variable in operation.outputs):
                kept.append(operation)
                needed.update(map(id, operation.inputs))
        return Program(self.source, kept[::-1], self.results)

    def all_operations(self) -> Iterator["Operation"]:
        """Yields its operations, and those of the programs within them."""
        for operation in self.operations:
            yield operation
            for program in operation.programs:
                yield from program.all_operations()

    def run(
        self,
        inputs: Sequence[Value],
        apply: Callable[["Operation", list[Value]], Sequence[Value]] | None = None,
        literal: Callable[[object], Value] = _itself,
        constant: Callable[[object], Value] = _itself,
    ) -> list[Value]:
        """Returns the program's results on `inputs`, which may be values of any kind.

        Args:
            apply: Computes an operation's results from its operands. By default the operation runs as it was traced.
            literal: Makes a value from a literal in the program.
            constant: Makes a value from something that the traced function closed over.
        """
        step: Callable[[Operation, list[Value]], Sequence[Any]] = apply or Operation.rebind
        values = Values(self, inputs, literal, constant)
        for operation in self.operations:
            operands = values.read(operation.inputs)
            values.write(operation.outputs, step(operation, operands))
        return values.read(self.results)


class Values(Generic[Value]):
    """The value of each variable so far, while a program runs."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Value],
        literal: Callable[[object], Value] = _itself,
        constant: Callable[[object], Value] = _itself,
    ) -> None:
        self._literal = literal
        self._known = {variable: constant(value) for variable, value in program.constants.items()}
        self.write(program.inputs, inputs)

    def read(self, variables: Sequence[Variable]) -> list[Value]:
        return [self._literal(v.val) if isinstance(v, Literal) else self._known[v] for v in variables]

    def write(self, variables: Sequence[Variable], values: Sequence[Value]) -> None:
        self._known.update(zip(variables, values, strict=True))


@dataclass(frozen=True, eq=False)
class Operation:
    """One step of a program."""

    _equation: Any

    @property
    def name(self) -> str:
        return self._equation.primitive.name

    @property
    def inputs(self) -> list[Variable]:
        return self._equation.invars

    @property
    def outputs(self) -> list[Variable]:
        return self._equation.outvars

    @property
    def settings(self) -> Mapping[str, Any]:
        """The parameters of its primitive, under the names that `jax.lax` gives them."""
        return self._equation.params

    @property
    def has_effects(self) -> bool:
        """Whether it prints, calls back or writes to a reference. JAX counts naming a mesh axis as an effect too."""
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self._equation.effects)

    @property
    def operand_shapes(self) -> list[Shape | None]:
        return _shapes(self._equation.invars)

    @property
    def result_shapes(self) -> list[Shape | None]:
        return _shapes(self._equation.outvars)

    @functools.cached_property
    def programs(self) -> list[Program]:
        """The branches of a `cond`, the test and the body of a `while`, or what a call or `scan` runs."""
        settings = self.settings
        names = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr")
        jaxprs = settings.get("branches") or [settings[name] for name in names if name in settings]
        return list(map(Program.read, jaxprs))

    @property
    def carries(self) -> range:
        """Which operands of a `scan` are carried. They are its first results too."""
        (body,) = self.programs

        def unsliced(outer: Sequence[Variable], inner: Sequence[Variable]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        # Operands are constants, carries, then slices, and results are carries, then slices.
        stop = unsliced(self._equation.invars, body.inputs)
        return range(stop - unsliced(self._equation.outvars, body.results), stop)

    @property
    def passed_through(self) -> list[int | None]:
        """For each result, the position of the operand that it is, if it is one."""
        if self.name in (*PLAIN_CALLS, RECOMPUTED):
            return self.programs[0].passed_through
        sources: list[int | None] = [None] * len(self.outputs)
        if self.name == "cond":
            by_branch = [branch.passed_through for branch in self.programs]
            for result, (first, *others) in enumerate(zip(*by_branch, strict=True)):
                if first is not None and all(other == first for other in others):
                    sources[result] = 1 + first  # the first operand chooses the branch
        elif self.name == "scan":
            carries = self.carries
            for result, source in enumerate(self.programs[0].passed_through):
                if result < len(carries):
                    is_unchanged = source == carries[result]
                else:
                    is_unchanged = source is not None and source >= carries.stop
                if is_unchanged:
                    sources[result] = source
        elif self.name == "while":
            body = self.programs[1]
            first_carry = len(self.inputs) - len(self.outputs)
            first_carry_in_body = len(body.inputs) - len(self.outputs)
            for result, source in enumerate(body.passed_through):
                if source == first_carry_in_body + result:
                    sources[result] = first_carry + result
        return sources

    @property
    def scan_options(self) -> dict[str, Any]:
        """The keyword arguments with which `jax.lax.scan` makes this scan."""
        return {name: self._equation.params[name] for name in ("length", "reverse", "unroll")}

    @property
    def checkpoint_options(self) -> dict[str, Any]:
        """The keyword arguments with which `jax.checkpoint` makes this region, or a stricter one."""
        params = self._equation.params
        barriers = params["prevent_cse"]
        return {"policy": params["policy"], "prevent_cse": barriers if isinstance(barriers, bool) else True}

    @property
    def policy(self) -> Any:
        """The policy of a `jax.checkpoint` that no transformation has split yet, or None."""
        is_whole = self.name == RECOMPUTED and not self.settings["differentiated"]
        return self.settings["policy"] if is_whole else None

    @property
    def map_options(self) -> dict[str, Any]:
        """The keyword arguments with which `jax.shard_map` makes this region."""
        settings = self.settings
        options = {name: settings[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        return options | {"axis_names": settings.get("newly_manual_axes", settings.get("manual_axes"))}

    def free_axes(self, operand: int) -> dict[int, int]:
        """Maps each free axis of an operand of a product, a convolution or a look-up to its axis in the result.

        An axis is free if the operation treats each index along it independently.
        """
        numbers: Any = self.settings.get("dimension_numbers")
        rank = len(self.inputs[operand].aval.shape)
        if self.name == "dot_general":
            contracted, batch = numbers
            free = [axis for axis in range(rank) if axis not in (*contracted[operand], *batch[operand])]
            first = len(self.outputs[0].aval.shape) - len(free) if operand else len(batch[0])
            return {axis: first + position for position, axis in enumerate(free)}
        if self.name == "conv_general_dilated" and operand == 0 and self.settings["batch_group_count"] == 1:
            return {numbers.lhs_spec[0]: numbers.out_spec[0]}
        if self.name == "gather" and operand == 1 and not numbers.operand_batching_dims:
            looked_up = [axis for axis in range(self.outputs[0].aval.ndim) if axis not in numbers.offset_dims]
            return dict(enumerate(looked_up))
        return {}

    @property
    def permutation(self) -> tuple[int, ...]:
        """The order in which a `transpose` takes its operand's axes."""
        return tuple(self._equation.params["permutation"])

    @property
    def result_dtype(self) -> np.dtype:
        return self._equation.outvars[0].aval.dtype

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """Restores the mesh, the settings and the profiler's name under which it was traced."""
        name = str(self._equation.source_info.name_stack)
        with self._equation.ctx.manager, jax.named_scope(name) if name else contextlib.nullcontext():
            yield

    @property
    def mesh_axes(self) -> frozenset[Hashable]:
        """The axes of a collective."""
        params = self._equation.params
        axes = params.get("axis_name", params.get("axes", ()))
        return frozenset(axes if isinstance(axes, (tuple, list)) else (axes,))

    @property
    def constrained_axes(self) -> frozenset[str]:
        """The mesh axes that a `sharding_constraint` names."""
        entries = getattr(self._equation.params["sharding"], "spec", ())
        return frozenset(axis for axis in jax.tree.leaves(tuple(entries)) if isinstance(axis, str))

    @property
    def in_groups(self) -> bool:
        """Whether a collective stays within groups of the devices along its axes."""
        return self._equation.params.get("axis_index_groups") is not None

    def rebind(self, operands: Sequence[Any]) -> list[jax.Array]:
        """Applies it as it was traced."""
        with self.as_traced():
            return self(operands)

    def __call__(self, operands: Sequence[jax.Array], unplaced: bool = False) -> list[jax.Array]:
        """Applies it. With `unplaced`, a sharding that it names for its result is dropped."""
        primitive = self._equation.primitive
        params = dict(primitive.get_bind_params(self._equation.params))
        if unplaced and "sharding" in params:
            params["sharding"] = None
        results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]


def _shapes(atoms: Sequence[Variable]) -> list[Shape | None]:
    return [getattr(atom.aval, "shape", None) for atom in atoms]
