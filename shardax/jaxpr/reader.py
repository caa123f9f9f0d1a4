"""All that shardax reads of a jaxpr. JAX may change any of it, and tests/training/test_jaxprs.py notices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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


def _itself(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Program:
    """A traced function of flat inputs."""

    _traced: Any

    @staticmethod
    def of(function: Callable[..., Any], *arguments: Any) -> "Program":
        """The program of `function`, which takes the leaves of `arguments`."""
        return Program(jax.make_jaxpr(function)(*arguments))

    @staticmethod
    def with_structure(function: Callable[..., Any], *arguments: Any) -> tuple["Program", Any]:
        """Also the structure of the result."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return Program(traced), jax.tree.structure(shapes)

    @staticmethod
    def of_jitted(function: Any, *arguments: Any) -> tuple["Program", Any]:
        """Also the structure of the result. The trace is the one that a call uses.

        Tracers that the function closes over are its first inputs.
        """
        traced = function.trace(*arguments)
        return Program(traced.jaxpr), traced.out_tree

    @property
    def input_count(self) -> int:
        return len(self._jaxpr.invars)

    @property
    def passed_through(self) -> list[int | None]:
        """For each result, the position of the input that it is, if it is one."""

        def apply(operation: Operation, operands: list[Any]) -> list[Any]:
            if operation.name not in (*PLAIN_CALLS, RECOMPUTED):
                return [None] * len(operation.result_shapes)
            return [None if at is None else operands[at] for at in operation.programs[0].passed_through]

        return self.run(range(self.input_count), apply, lambda _: None, lambda _: None)

    @property
    def _jaxpr(self) -> Any:
        return getattr(self._traced, "jaxpr", self._traced)

    def run(
        self,
        inputs: Sequence[Any],
        apply: Callable[["Operation", list[Any]], Sequence[Any]],
        literal: Callable[[Any], Any] = _itself,
        constant: Callable[[Any], Any] = _itself,
    ) -> list[Any]:
        """The results when `apply` stands in for each operation. The last two map the values within."""
        jaxpr = self._jaxpr
        constants = map(constant, getattr(self._traced, "consts", ()))
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [literal(atom.val) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            results = apply(Operation(equation), read(equation.invars))
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)


@dataclass(frozen=True)
class Operation:
    """One step of a program."""

    _equation: Any

    @property
    def name(self) -> str:
        return self._equation.primitive.name

    @property
    def operand_shapes(self) -> list[Shape | None]:
        return _shapes(self._equation.invars)

    @property
    def result_shapes(self) -> list[Shape | None]:
        return _shapes(self._equation.outvars)

    @property
    def programs(self) -> list[Program]:
        """The branches of a `cond`, the test and the body of a `while`, or what a call or `scan` runs."""
        params = self._equation.params
        names = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr")
        return list(map(Program, params.get("branches") or [params[n] for n in names if n in params]))

    @property
    def carries(self) -> range:
        """Which operands of a `scan` are carried. They are its first results too."""
        body = self.programs[0]._jaxpr

        def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        # Operands are constants, carries, then slices, and results are carries, then slices.
        stop = unsliced(self._equation.invars, body.invars)
        return range(stop - unsliced(self._equation.outvars, body.outvars), stop)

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

    def __call__(self, operands: Sequence[Any], unplaced: bool = False) -> Sequence[Any]:
        """Applies it. With `unplaced`, a sharding that it names for its result is dropped."""
        primitive = self._equation.primitive
        params = dict(primitive.get_bind_params(self._equation.params))
        if unplaced and "sharding" in params:
            params["sharding"] = None
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]


def saveable_except(names: frozenset[str]) -> Callable[..., bool]:
    """The `jax.checkpoint` policy that keeps the results of all operations but these."""
    return lambda primitive, *operands, **params: primitive.name not in names


def _shapes(atoms: Sequence[Any]) -> list[Shape | None]:
    return [getattr(atom.aval, "shape", None) for atom in atoms]
