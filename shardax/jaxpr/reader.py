"""All that shardax reads of a jaxpr. JAX may change any of it, and tests/training/test_reader.py notices."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal

from shardax.geometry.box import Shape

PLAIN_CALLS = frozenset(("jit", "closed_call"))

CALLS = PLAIN_CALLS.union(("custom_jvp_call", "custom_vjp_call"))
"""Operations that run one program on their operands."""

RECOMPUTED = "remat2"

REGIONS = frozenset((RECOMPUTED, "shard_map"))
"""Calls that change how their program is run."""

EVENING = ("psum", "pmax", "pmin", "all_gather")
"""How the names of collectives start that leave all devices with one value."""

SCATTERING = ("axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "reduce_scatter")
"""How the names of collectives start that give each device a value of its own."""

REARRANGING = frozenset(("broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose"))

MOVING = REARRANGING.union(
    """all_gather all_gather_invariant concatenate convert_element_type custom_jvp_call device_put
    optimization_barrier pvary reshard sharding_constraint split stop_gradient""".split()  # noqa: SIM905
)
"""The operations on the way from a shard to a whole weight."""

ELEMENTWISE = frozenset(
    """abs add add_any and atan2 cbrt ceil clamp complex conj convert_element_type copy cos div eq erf exp
    exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter
    not or pow real reduce_precision rem round rsqrt select_n sign sin sqrt square stop_gradient sub tan
    tanh xor""".split()  # noqa: SIM905 - one name a line would fill the screen
)


Variable: TypeAlias = Any
"""A name for a value within a program, or a literal. Two are the same if they are one object."""


def _itself(value: Any) -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function of flat inputs. `source` is one object for all calls of one trace."""

    source: Any
    operations: list["Operation"]
    results: list[Variable]

    @staticmethod
    def read(traced: Any) -> "Program":
        """Returns the program of an open or closed jaxpr."""
        jaxpr = getattr(traced, "jaxpr", traced)
        return Program(traced, list(map(Operation, jaxpr.eqns)), list(jaxpr.outvars))

    @staticmethod
    def trace(function: Callable[..., Any], *arguments: Any) -> tuple["Program", Any]:
        """Returns the program of `function`, and its result with a `ShapeDtypeStruct` for each array."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return Program.read(traced), shapes

    @property
    def inputs(self) -> list[Variable]:
        return getattr(self.source, "jaxpr", self.source).invars

    @property
    def constants(self) -> dict[Variable, Any]:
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

        def apply(operation: Operation, operands: list[Any]) -> list[Any]:
            if all(operand is None for operand in operands):
                return [None] * len(operation.outputs)
            return [None if at is None else operands[at] for at in operation.passed_through]

        return self.run(range(len(self.inputs)), apply, lambda _: None, lambda _: None)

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
        inputs: Sequence[Any],
        apply: Callable[["Operation", list[Any]], Sequence[Any]] | None = None,
        literal: Callable[[Any], Any] = _itself,
        constant: Callable[[Any], Any] = _itself,
    ) -> list[Any]:
        """Returns the results, with `apply` in the place of each operation. The last two map the values within."""
        values = Values(self, inputs, literal, constant)
        for operation in self.operations:
            operands = values.read(operation.inputs)
            values.write(operation.outputs, (apply or Operation.again)(operation, operands))
        return values.read(self.results)


class Values:
    """The value of each variable so far, while a program runs."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        literal: Callable[[Any], Any] = _itself,
        constant: Callable[[Any], Any] = _itself,
    ) -> None:
        self._literal = literal
        self._known = {variable: constant(value) for variable, value in program.constants.items()}
        self.write(program.inputs, inputs)

    def read(self, variables: Sequence[Variable]) -> list[Any]:
        return [self._literal(v.val) if isinstance(v, Literal) else self._known[v] for v in variables]

    def write(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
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
        params = self._equation.params
        names = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr")
        return list(map(Program.read, params.get("branches") or [params[n] for n in names if n in params]))

    @property
    def carries(self) -> range:
        """Which operands of a `scan` are carried. They are its first results too."""
        (body,) = self.programs

        def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        # Operands are constants, carries, then slices, and results are carries, then slices.
        stop = unsliced(self._equation.invars, body.inputs)
        return range(stop - unsliced(self._equation.outvars, body.results), stop)

    @property
    def passed_through(self) -> list[int | None]:
        """For each result, the position of the operand that it is, if it is one."""
        if self.name in (*PLAIN_CALLS, RECOMPUTED):
            return self.programs[0].passed_through
        if self.name == "cond":
            branches = zip(*(branch.passed_through for branch in self.programs), strict=True)
            return [None if None in found or len(set(found)) > 1 else 1 + found[0] for found in branches]
        if self.name == "scan":
            carries = self.carries
            sources = self.programs[0].passed_through
            carried = [at if at == own else None for at, own in zip(sources, carries, strict=False)]
            return carried + [
                None if at is None or at < carries.stop else at for at in sources[len(carries) :]
            ]
        if self.name == "while":
            first = len(self.inputs) - len(self.outputs)
            body = self.programs[1]
            own = len(body.inputs) - len(self.outputs)
            return [first + n if at == own + n else None for n, at in enumerate(body.passed_through)]
        return [None] * len(self.outputs)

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
        """For a product, a convolution or a look-up: the axes of an operand along which it treats each index alone.

        Each maps to the axis of the result that it becomes.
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
    def result_dtype(self) -> Any:
        return self._equation.outvars[0].aval.dtype

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """The mesh, settings and profiler's name under which it was traced."""
        name = str(self._equation.source_info.name_stack)
        with self._equation.ctx.manager, jax.named_scope(name) if name else contextlib.nullcontext():
            yield

    @property
    def mesh_axes(self) -> frozenset[Any]:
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

    def again(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Applies it as it was traced."""
        with self.as_traced():
            return self(operands)

    def __call__(self, operands: Sequence[Any], unplaced: bool = False) -> Sequence[Any]:
        """Applies it. With `unplaced`, a sharding that it names for its result is dropped."""
        primitive = self._equation.primitive
        params = dict(primitive.get_bind_params(self._equation.params))
        if unplaced and "sharding" in params:
            params["sharding"] = None
        results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]


def saveable_except(names: frozenset[str]) -> Callable[..., bool]:
    """Returns the `jax.checkpoint` policy that keeps the results of all operations but these."""
    return lambda primitive, *operands, **params: primitive.name not in names


def jit_arguments_behind(array: jax.Array) -> list[Any]:
    """Returns the types of the arguments of the innermost `jit` that a traced array was computed from."""
    found = []
    waiting = [array]
    seen = set()
    while waiting:
        tracer: Any = waiting.pop()
        if not isinstance(tracer, jax.core.Tracer) or id(tracer) in seen:
            continue
        seen.add(id(tracer))
        if (parent := getattr(tracer, "parent", None)) is not None:
            waiting += parent.in_tracers
        elif not hasattr(tracer._trace, "frame") or any(tracer.val is v for v in tracer._trace.frame.invars):
            found.append(jax.typeof(tracer))
    return found


def _shapes(atoms: Sequence[Any]) -> list[Shape | None]:
    return [getattr(atom.aval, "shape", None) for atom in atoms]
