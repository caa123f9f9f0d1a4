"""The gradient of scales and offsets, against that of a product with the dequantized weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.kernels import grouped_matmul, scale_gradients
from shardax.kernels.trust.samples import random_packed, relative_error
from tests.meshes import mesh_of

SIZES = np.array([3, 0, 2])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def gradients(product, x, w):
    floats = {name: part for name, part in w.parts().items() if jnp.issubdtype(part.dtype, jnp.floating)}

    def loss(floats, w):
        y = product(x, w.with_parts(w.parts() | floats, w.sharding))
        return (y * normal(*y.shape)).sum()

    return jax.jit(jax.grad(loss))(floats, w)


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        assert relative_error(found[name], np.asarray(expected[name], np.float64)) < tolerance, name


def dense(x, w):
    return x @ sx.dequantize(w)


@pytest.mark.parametrize(
    ("format", "transposed"),
    [(sx.Affine(3, 32), False), (sx.Integer(4, 32, False), True), (sx.NVFP4(), False)],
)
def test_float_parts_get_their_gradient(format, transposed, monkeypatch):
    monkeypatch.setattr(scale_gradients, "_PANEL_VALUES", 64 * 4)  # the last panel overlaps
    w = sx.quantize(normal(64, 10), format)
    w = w.T if transposed else w
    x = normal(2, 3, w.shape[0])
    assert_same(gradients(sx.matmul, x, w), gradients(dense, x, w))


def test_each_expert_gets_that_of_its_own_rows():
    w = random_packed((3, 64, 8), sx.Affine(4, 32), np.float32)
    x = normal(6, 64)
    found = gradients(lambda x, w: grouped_matmul(x, w, SIZES), x, w)
    assert_same(found, gradients(lambda x, w: jax.lax.ragged_dot(x, sx.dequantize(w), SIZES), x, w))


@pytest.mark.parametrize("nested", [False, True])
def test_a_weight_that_is_cut_inside_its_groups_gets_it_summed_over_all_rows(nested):
    mesh = mesh_of(not nested, dp=2, tp=2)
    w = sx.quantize(normal(96, 8).astype(jnp.bfloat16), sx.Affine(4, 32)).astype(np.float32)
    x = normal(4, 96)
    product = sx.matmul
    if nested:
        product = jax.shard_map(
            sx.matmul, mesh=mesh, in_specs=(P("dp"), P()), out_specs=P("dp"), axis_names={"dp"}
        )
    split = sx.shard({"w": w}, P("tp"), mesh=mesh)["w"]
    found = gradients(product, jax.device_put(x, jax.NamedSharding(mesh, P("dp"))), split)
    assert_same(found, gradients(dense, x, w), tolerance=2e-2)


def test_a_frozen_weight_keeps_no_inputs_for_the_backward_pass():
    w = sx.quantize(normal(64, 8), sx.Affine(4, 32))
    kept = jax.eval_shape(lambda x: jax.vjp(lambda x: sx.matmul(x, w), x)[1], normal(5, 64))
    assert (5, 64) not in {array.shape for array in jax.tree.leaves(kept)}
