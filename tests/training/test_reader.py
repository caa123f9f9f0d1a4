"""What shardax assumes of a jaxpr. A new JAX that changes any of it fails here first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from shardax.jaxpr import primitives, tracers
from shardax.jaxpr.reader import Program
from tests.meshes import mesh_of

X = np.arange(4, dtype=np.float32)


def operations(program):
    return program.operations


def traced(function, *arguments):
    return Program.trace(function, *arguments)[0]


def last(function, *arguments):
    return traced(function, *arguments).operations[-1]


def test_running_a_program_computes_its_function():
    table = jnp.arange(4.0)
    program = traced(lambda x: (jnp.sin(x) * table + 2, x.sum()), X)
    results = program.run([X], lambda operation, operands: operation(operands))
    np.testing.assert_allclose(results[0], np.sin(X) * X + 2, rtol=1e-6)
    assert results[1] == 6


def test_constants_and_literals_are_told_from_inputs():
    table = jnp.arange(4.0)
    program = traced(lambda x: x * table + 2, X)
    joined = lambda operation, operands: ["".join(operands)]  # noqa: E731
    assert program.run(["x"], joined, literal=lambda _: "l", constant=lambda _: "c") == ["xcl"]


def test_pruning_drops_what_no_result_needs_with_its_effects():
    def function(x):
        jax.debug.print("{}", x)
        return lax.sin(x), lax.cos(x)

    program = traced(function, X)
    assert [operation.has_effects for operation in program.operations] == [True, False, False]
    assert [operation.name for operation in program.returning([1]).pruned().operations] == ["cos"]


def test_control_flow_shows_what_it_hands_back_unchanged():
    def function(a, b):
        a, b = lax.cond(b[0] > 0, lambda a, b: (a, b + 1), lambda a, b: (a, b), a, b)
        a, b = lax.while_loop(lambda carry: carry[1][0] < 3, lambda carry: (carry[0], carry[1] + 1), (a, b))
        return lax.scan(lambda carry, _: ((carry[0], carry[1] * 2), None), (a, b), length=2)[0]

    assert traced(function, X, X).passed_through == [0, None]


def test_a_traced_array_shows_the_arguments_that_it_came_from():
    def function(x, y):
        assert [found.shape for found in tracers.jit_arguments_behind(jnp.sin(x) + jnp.arange(4))] == [(4,)]
        assert tracers.jit_arguments_behind(jnp.arange(4) * 2) == []

    jax.jit(function).trace(X, X[:2])


def test_a_shard_map_gives_back_its_options_and_names_no_effect():
    operation = last(mapped(lambda x: lax.psum(x, "a")), X)
    options = operation.map_options
    assert (options["axis_names"], options["check_vma"], options["in_specs"]) == ({"a"}, False, (jax.P(),))
    assert not operation.programs[0].operations[-1].has_effects


def test_products_and_look_ups_tell_their_free_axes():
    table, ids = np.ones((5, 3), np.float32), np.zeros((2, 4), np.int32)
    product = last(
        lambda w, x: lax.dot_general(w, x, (((1,), (2,)), ((), ()))), table, np.ones((2, 4, 3), np.float32)
    )
    assert product.free_axes(1) == {0: 1, 1: 2}
    look_up = last(lambda table, ids: table[ids], table, ids)
    assert (look_up.free_axes(0), look_up.free_axes(1)) == ({}, {0: 0, 1: 1})


def with_vjp(x):
    function = jax.custom_vjp(lambda x: lax.sin(x))
    function.defvjp(lambda x: (lax.sin(x), x), lambda x, gradient: (gradient,))
    return function(x)


def with_jvp(x):
    function = jax.custom_jvp(lambda x: lax.sin(x))
    function.defjvps(lambda tangent, result, x: tangent)
    return function(x)


def mapped(function):
    return jax.shard_map(function, mesh=mesh_of(a=2), in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (jax.jit(lax.sin), primitives.CALLS),
        (with_jvp, primitives.CALLS),
        (with_vjp, primitives.CALLS),
        (jax.checkpoint(lax.sin), primitives.REGIONS),
        (mapped(lax.sin), primitives.REGIONS),
    ],
)
def test_calls_show_their_program(function, names):
    call = last(function, X)
    (program,) = call.programs
    assert call.name in names and [inner.name for inner in operations(program)] == ["sin"]


def test_control_flow_shows_its_programs_in_order():
    def names(operation):
        return operation.name, [operations(program)[-1].name for program in operation.programs]

    assert names(last(lambda i, x: lax.switch(i, [lax.sin, lax.cos], x), 0, X)) == ("cond", ["sin", "cos"])
    assert names(last(lambda x: lax.while_loop(lambda x: x < 1, lax.exp, x), 0.0)) == ("while", ["lt", "exp"])


def test_a_scan_tells_its_carries():
    def function(constant, xs):
        return lax.scan(lambda c, x: ((c[0] * constant, c[1] + x), x * 2), (jnp.ones(4), jnp.ones(())), xs)

    scan = last(function, X, np.ones(3, np.float32))
    assert (scan.name, scan.carries) == ("scan", range(1, 3))
    assert (scan.operand_shapes, scan.result_shapes) == ([(4,), (4,), (), (3,)], [(4,), (), (3,)])


@pytest.mark.parametrize(
    ("collective", "starts", "in_groups"),
    [
        (lambda x: lax.psum(x, "a"), primitives.REPLICATING, False),
        (lambda x: lax.psum(x, "a", axis_index_groups=[[0], [1]]), primitives.REPLICATING, True),
        (lambda x: lax.pmax(x, "a"), primitives.REPLICATING, False),
        (lambda x: lax.pmin(x, "a"), primitives.REPLICATING, False),
        (lambda x: lax.all_gather(x, "a"), primitives.REPLICATING, False),
        (lambda x: lax.axis_index("a"), primitives.SCATTERING, False),
        (lambda x: lax.ppermute(x, "a", [(0, 1)]), primitives.SCATTERING, False),
        (lambda x: lax.all_to_all(x, "a", 0, 0, tiled=True), primitives.SCATTERING, False),
        (lambda x: lax.psum_scatter(x, "a", tiled=True), primitives.SCATTERING, False),
    ],
)
def test_collectives_tell_their_kind_and_axes(collective, starts, in_groups):
    operation = operations(last(mapped(collective), X).programs[0])[-1]
    assert operation.name.startswith(starts)
    assert (operation.mesh_axes, operation.in_groups) == ({"a"}, in_groups)


def test_the_other_names_are_those_of_primitives():
    known = {value.name for value in vars(lax).values() if isinstance(value, jax.extend.core.Primitive)}
    others = [
        lambda x: lax.optimization_barrier(x),
        lambda x: jax.random.bits(jax.random.key(0)),
        lambda x: lax.stop_gradient(x),
        with_jvp,
    ]
    known |= {last(function, X).name for function in others}
    named = primitives.ELEMENTWISE | primitives.MOVING | {"optimization_barrier", "random_bits", "reduce_sum"}
    assert named - known <= {
        "add_any",
        "all_gather_invariant",
        "pvary",
        "reshard",
    }  # which lax does not export


def test_a_scan_and_a_checkpoint_give_back_their_options():
    policy = jax.checkpoint_policies.dots_saveable
    body = jax.checkpoint(jax.jit(lambda x, y: (x + y, y)), policy=policy, prevent_cse=False)
    scan = last(lambda y: lax.scan(body, jnp.float32(0), y, reverse=True, unroll=2), X)
    assert scan.scan_options == {"length": 4, "reverse": True, "unroll": 2}
    (region,) = operations(scan.programs[0])
    assert region.checkpoint_options == {"policy": policy, "prevent_cse": False}
    assert scan.programs[0].passed_through == [None, 1]


def test_a_transpose_and_a_cast_say_what_they_do():
    assert last(lambda x: x.transpose(1, 2, 0), X.reshape(1, 2, 2)).permutation == (1, 2, 0)
    assert last(lambda x: x.astype(jnp.bfloat16), X).result_dtype == jnp.bfloat16


def test_an_operation_is_applied_again_under_its_name():
    operation = last(jax.named_scope("attention")(lax.sin), X)

    def again(x):
        with operation.as_traced():
            return operation([x])

    assert "attention/sin" in jax.jit(again).lower(X).as_text(debug_info=True)


def test_a_constraint_names_its_axes():
    spec = jax.P(("a", "b"), None, jax.P.UNCONSTRAINED)
    sharding = jax.NamedSharding(mesh_of(a=2, b=2), spec)
    operation = last(lambda x: lax.with_sharding_constraint(x, sharding), X.reshape(4, 1, 1))
    assert (operation.name, operation.constrained_axes) == ("sharding_constraint", {"a", "b"})
