import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ConfigError, TrainingError
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close, values

FLAT = sx.Flat("fsdp")
slow = pytest.mark.slow


def make(widths):
    """A layer for each width, with a Python number and weights that differ from layer to layer."""
    return [
        {"up": values(10, width) / (2 + index), "down": values(width, 10) / 3, "gain": values(), "steps": 1}
        for index, width in enumerate(widths)
    ]


def layer(weights, x):
    inner = jnp.tanh(x @ weights["up"])
    return x + weights["steps"] * weights["gain"] * (inner @ weights["down"]), inner.mean()


def applied(layers, x, **options):
    x, means = sx.apply_layers(layer, layers, x, has_aux=True, **options)
    return (x**2).mean() + sum(index * mean for index, mean in enumerate(means))


def looped(layers, x):
    total = 0
    for index, weights in enumerate(layers):
        x, mean = layer(weights, x)
        total += index * mean
    return (x**2).mean() + total


def arrays(layers):
    return [{name: value for name, value in weights.items() if name != "steps"} for weights in layers]


def with_steps(function, **options):
    return lambda layers, x: function([weights | {"steps": 1} for weights in layers], x, **options)


MIXED = (7, 7, 5, 7, 7, 5, 4)  # a pattern with a run in it, twice, and a layer alone
WITHIN = {"*.up": sx.Flat("fsdp", within=P("tp")), "*.down": P(None, "tp"), "*": FLAT}


@pytest.mark.parametrize(
    ("layout", "sizes", "transform", "recompute"),
    [
        (FLAT, {"fsdp": 3}, sx.value_and_grad, "full"),
        pytest.param(FLAT, {"fsdp": 3}, sx.value_and_grad, "selective", marks=slow),
        pytest.param(FLAT, {"fsdp": 3}, sx.value_and_grad, "none", marks=slow),
        pytest.param(FLAT, {"fsdp": 3}, sx.value_and_grad, "offload", marks=slow),
        pytest.param(sx.Ragged("fsdp", (2, 0, 1)), {"fsdp": 3}, sx.value_and_grad, "full", marks=slow),
        pytest.param(FLAT, {"fsdp": 3, "explicit": True}, sx.value_and_grad, "full", marks=slow),
        pytest.param(WITHIN, {"fsdp": 3, "tp": 2}, sx.value_and_grad, "none", marks=slow),
        pytest.param(FLAT, {"fsdp": 3}, jax.value_and_grad, "full", marks=slow),
        pytest.param(P(), {"fsdp": 1}, jax.value_and_grad, "offload", marks=slow),
    ],
    ids=lambda value: getattr(value, "__module__", "") if callable(value) else str(value),
)
def test_layers_of_several_kinds_equal_a_loop_on_one_device(layout, sizes, transform, recompute):
    plain, x = arrays(make(MIXED)), values(12, 10)
    layers = sx.shard(plain, layout, mesh=mesh_of(**sizes))
    found = jax.jit(transform(with_steps(applied, recompute=recompute)))(layers, x)
    assert_close(found, jax.jit(jax.value_and_grad(with_steps(looped)))(plain, x))


@slow
def test_flat_layers_run_eagerly_and_in_forward_mode():
    plain, x = arrays(make((3, 3))), values(12, 10)
    layers = sx.shard(plain, FLAT, mesh=mesh_of(fsdp=3))
    assert_close(with_steps(applied)(layers, x), with_steps(looped)(plain, x))

    def along_itself(function, layers):
        return jax.jit(lambda layers: jax.jvp(lambda w: with_steps(function)(w, x), (layers,), (layers,)))(
            layers
        )

    assert_close(along_itself(applied, layers), along_itself(looped, plain))


@slow
def test_layers_that_differ_in_a_setting_or_change_the_type_of_x_are_not_taken_for_alike():
    plain, x = arrays(make((3,) * 5)), values(12, 10).astype(jnp.bfloat16)

    def loss(function):
        return lambda layers, x: function([w | {"steps": 1 + (i > 2)} for i, w in enumerate(layers)], x)

    found = jax.jit(sx.value_and_grad(loss(applied)))(sx.shard(plain, FLAT, mesh=mesh_of(fsdp=3)), x)
    assert_close(found, jax.jit(jax.value_and_grad(loss(looped)))(plain, x))


@slow
def test_frozen_layers_get_no_gradient_and_send_none():
    plain, x = arrays(make((3,) * 4)), values(12, 10)
    layers = sx.shard(plain, FLAT, mesh=mesh_of(fsdp=3))
    step = jax.jit(
        sx.value_and_grad(with_steps(applied), wrt=lambda path, _: path[0] > 1 and path[1] == "up")
    )
    expected = jax.jit(jax.grad(with_steps(looped)))(plain, x)
    assert_close([grads["up"] for grads in step(layers, x)[1][2:]], [grads["up"] for grads in expected[2:]])
    (scatter,) = (
        line for line in step.lower(layers, x).as_text("hlo").splitlines() if " reduce-scatter(" in line
    )
    assert "= f32[10]" in scatter


def test_a_gradient_around_evaluate_reaches_the_layers():
    plain, x = list(values(2, 4, 4)), values(2, 4)
    evaluated = sx.evaluate(lambda layers, x: sx.apply_layers(lambda w, x: x @ w, layers, x).mean())
    found = jax.jit(jax.grad(evaluated))(sx.shard(plain, FLAT, mesh=mesh_of(fsdp=2)), x)
    assert_close(found, jax.jit(jax.grad(lambda w: (x @ w[0] @ w[1]).mean()))(plain))


def test_linen_modules_are_not_taken_for_alike():
    def loss(kernels, x):
        layers = [linen.Dense(4, use_bias=False).bind({"params": {"kernel": kernel}}) for kernel in kernels]
        return sx.apply_layers(lambda layer, x: layer(x), layers, x).mean()

    kernels, x = list(values(2, 4, 4)), values(2, 4)
    assert_close(loss(kernels, x), (x @ kernels[0] @ kernels[1]).mean())
    flat = sx.shard(kernels, FLAT, mesh=mesh_of(fsdp=3))
    assert_close(jax.jit(sx.value_and_grad(loss))(flat, x), jax.value_and_grad(loss)(kernels, x))


def test_a_counter_that_is_a_python_number_advances():
    def counting(count, x):
        count.set_value(count.get_value() + 1)
        return x

    counts = [nnx.Variable(0), nnx.Variable(5)]
    sx.apply_layers(counting, counts, np.ones(2))
    assert [count.get_value() for count in counts] == [1, 6]


class Block(nnx.Module):
    def __init__(self, rngs, axis_name, stream=None):
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, axis_name=axis_name, rngs=rngs)
        self.stream = stream or nnx.RngStream(0, tag="noise")

    def __call__(self, x):
        self.stream()
        return jnp.tanh(self.norm(self.linear(x)))


@slow
@pytest.mark.parametrize("shared", [False, True])
def test_statistics_and_counters_advance_even_if_layers_share_them(shared):
    def blocks(axis_name):
        rngs, stream = nnx.Rngs(0), nnx.RngStream(0, tag="noise") if shared else None
        return nnx.Sequential(*(Block(rngs, axis_name, stream) for _ in range(3)))

    def ours(model, x):
        return (sx.apply_layers(lambda block, x: block(x), model.layers, x) ** 3).mean()

    model, reference, x = sx.shard(blocks(None), FLAT, mesh=mesh_of(fsdp=3)), blocks(None), values(12, 8)
    expected = nnx.jit(nnx.value_and_grad(lambda model, x: (model(x) ** 3).mean()))(reference, x)
    assert_close(nnx.jit(sx.value_and_grad(ours))(model, x), expected)
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(reference, nnx.BatchStat))
    assert [block.stream.count[...] for block in model.layers] == [3 if shared else 1] * 3


def test_layers_that_went_through_a_cast_and_a_jit_still_run_as_one_loop():
    def loss(layers, x):
        return jax.jit(with_steps(applied))(
            jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), layers), x
        )

    def gathers(depth):
        layers = sx.shard(arrays(make((3,) * depth)), FLAT, mesh=mesh_of(fsdp=4))
        return jax.jit(sx.value_and_grad(loss)).lower(layers, values(12, 10)).as_text().count("all_gather")

    assert 0 < gathers(2) == gathers(5)


@pytest.mark.parametrize(
    "run", [lambda function: function, nnx.jit, lambda function: nnx.jit(sx.evaluate(function))]
)
def test_what_a_layer_sows_or_assigns_is_kept(run):
    def sowing(linear, x):
        linear.sow(nnx.Intermediate, "seen", x.sum())
        linear.bias[...] += 1
        return linear(x)

    def layers():
        return nnx.List([nnx.Linear(5, 5, rngs=nnx.Rngs(seed)) for seed in range(3)])

    flat, plain, x = sx.shard(layers(), FLAT, mesh=mesh_of(fsdp=2)), layers(), values(4, 5)
    run(lambda layers, x: sx.apply_layers(sowing, layers, x))(flat, x)
    for linear in plain:
        x = sowing(linear, x)
    assert_close(flat, plain)
    assert isinstance(flat[0].bias[...], sx.FlatArray)


@pytest.mark.parametrize(
    ("layers", "options", "error", "message"),
    [
        ([{}], {"recompute": "all"}, ConfigError, "selective"),
        ([{}], {"recompute": None}, ConfigError, "but is None"),
        ([{}], {"recompute": jax.checkpoint_policies.save_only_these_names}, ConfigError, "call it"),
        ({"kernel": np.ones((2, 2))}, {}, ConfigError, "use sx.scan"),
        ([{}], {"has_aux": True}, TrainingError, r"\(x, aux\)"),
    ],
)
def test_bad_arguments_are_refused(layers, options, error, message):
    with pytest.raises(error, match=message):
        sx.apply_layers(lambda layer, x: x, layers, np.ones(2), **options)
