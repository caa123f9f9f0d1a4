import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import LayoutError, ShardaxWarning, TrainingError
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close, values

KEEP = sx.Flat("fsdp", keep=1)


def stack():
    return {"kernel": values(4, 10, 10), "gain": values(4)}


def layer(weights, x):
    return x + weights["gain"] * jnp.tanh(x @ weights["kernel"])


def scanned(layers, x):
    return (sx.scan(layer, layers, x) ** 2).mean()


def looped(layers, x):
    for index in range(4):
        x = layer(jax.tree.map(lambda array: array[index], layers), x)  # noqa: B023
    return (x**2).mean()


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.value_and_grad(looped))(stack(), values(12, 10))


@pytest.mark.parametrize(
    ("layout", "sizes", "transform"),
    [
        (KEEP, {"fsdp": 3}, sx.value_and_grad),
        (sx.Ragged("fsdp", (2, 0, 1), keep=1), {"fsdp": 3, "explicit": True}, sx.value_and_grad),
        (
            {"kernel": sx.Flat("fsdp", keep=1, within=P(None, None, "tp")), "*": P()},
            {"fsdp": 3, "tp": 2},
            sx.value_and_grad,
        ),
        (KEEP, {"fsdp": 3}, jax.value_and_grad),
        (P(), {"fsdp": 1}, jax.value_and_grad),
    ],
)
def test_a_scan_equals_a_loop_on_one_device(expected, layout, sizes, transform):
    layers = sx.shard(stack(), layout, mesh=mesh_of(**sizes))
    assert_close(jax.jit(transform(scanned))(layers, values(12, 10)), expected)


def test_only_one_layer_is_ever_gathered():
    layers = sx.shard({"kernel": values(4, 10, 10), "gain": values(4)}, KEEP, mesh=mesh_of(fsdp=3))
    text, whole = (
        jax.jit(sx.value_and_grad(loss)).lower(layers, values(12, 10)).as_text() for loss in (scanned, looped)
    )
    assert "tensor<102xf32>" in text  # one layer's kernel
    assert "4x10x10" in whole and "4x10x10" not in text


def test_a_scan_returns_each_layers_output():
    def ours(layers, x):
        _, outputs = sx.scan(
            lambda w, x: (layer(w, x), x.mean()), layers, x, has_aux=True, recompute="offload"
        )
        return outputs @ jnp.arange(4.0)

    def plain(layers, x):
        return jax.lax.scan(lambda x, w: (layer(w, x), x.mean()), x, layers)[1] @ jnp.arange(4.0)

    found = jax.jit(sx.value_and_grad(ours))(sx.shard(stack(), KEEP, mesh=mesh_of(fsdp=3)), values(12, 10))
    assert_close(found, jax.jit(jax.value_and_grad(plain))(stack(), values(12, 10)))


@pytest.mark.parametrize("layout", [sx.Flat("fsdp"), sx.Ragged("fsdp", (1, 2))], ids=str)
def test_a_stack_that_is_gathered_whole_is_right_and_warns_of_the_cost(expected, layout):
    layers = sx.shard(stack(), layout, mesh=mesh_of(explicit=True, fsdp=2))
    with pytest.warns(ShardaxWarning, match="all its layers at once.*keep=1"):
        assert_close(jax.jit(sx.value_and_grad(scanned))(layers, values(12, 10)), expected)


class Block(nnx.Module):
    def __init__(self, rngs, axis_name=None, rate=0.0):
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, axis_name=axis_name, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))


@jax.jit(static_argnames=("axis_name", "rate"))
def blocks(**options):
    return jax.vmap(lambda key: Block(nnx.Rngs(key), **options))(jax.random.split(jax.random.key(0), 3))


def through_ours(blocks, x):
    return (sx.scan(lambda block, x: block(x), blocks, x) ** 3).mean()


def through_flax(blocks, x):
    return (
        nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(blocks, x) ** 3
    ).mean()


@pytest.mark.parametrize("loss", [through_ours, through_flax])
@pytest.mark.parametrize("axis_name", [None, pytest.param("fsdp", marks=pytest.mark.slow)])
def test_statistics_in_stacked_modules_equal_one_device(loss, axis_name):
    model, reference, x = (
        sx.shard(blocks(axis_name=axis_name), KEEP, mesh=mesh_of(fsdp=3)),
        blocks(axis_name=None),
        values(12, 8),
    )
    result = nnx.jit(sx.value_and_grad(loss, whole_batch=axis_name is None))(model, x)
    assert_close(result, nnx.jit(nnx.value_and_grad(through_flax))(reference, x))
    assert_close(model, reference)


def test_rng_counters_in_the_layers_advance():
    model = sx.shard(blocks(rate=0.5), KEEP, mesh=mesh_of(fsdp=3))
    step = nnx.jit(sx.value_and_grad(through_ours))
    assert step(model, values(12, 8))[0] != step(model, values(12, 8))[0]
    np.testing.assert_array_equal(model.dropout.rngs.count[...], [2, 2, 2])


def test_statistics_of_one_device_are_refused_inside_a_scan_too():
    model = sx.shard(blocks(axis_name=None), KEEP, mesh=mesh_of(fsdp=3))
    with pytest.raises(TrainingError, match=r"norm\.mean"):
        sx.value_and_grad(through_ours, whole_batch=False)(model, values(12, 8))


def test_packed_layers_are_gathered_one_at_a_time():
    def loss(gain, layers, x):
        return sx.scan(lambda weight, x: jnp.tanh(sx.matmul(x, weight)), layers, x * gain).sum(axis=1).mean()

    model, x = (values(32), sx.quantize(np.asarray(values(3, 32, 32)), sx.Affine(4, 32))), values(6, 32)
    sharded = sx.shard(model, {"0": sx.Flat("fsdp"), "1": KEEP}, mesh=mesh_of(fsdp=3))
    assert_close(jax.jit(sx.value_and_grad(loss))(*sharded, x), jax.jit(jax.value_and_grad(loss))(*model, x))


def test_layers_that_cannot_be_sliced_are_refused():
    with pytest.raises(LayoutError, match=r"gain has shape \(5,\) and kernel has \(4, 10, 10\)"):
        scanned(stack() | {"gain": values(5)}, values(12, 10))
