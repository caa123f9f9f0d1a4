"""The grouped products for accelerators, run on the CPU or in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardax.kernels import grouped, grouped_matmul, mesh_product
from shardax.kernels.experts.dense_experts import batched_product, on_hopper, ragged_product
from shardax.kernels.problems import Device
from tests.meshes import mesh_of

slow = pytest.mark.slow


def operands(rows, inputs, outputs, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=shape).astype(dtype)
        for shape in ((rows, inputs), (4, inputs, outputs), (rows, outputs))
    ]


def by_definition(x, w, gradient, bounds):
    x, w, gradient = (array.astype(np.float64) for array in (x, w, gradient))
    y, for_x, for_w = np.zeros_like(gradient), np.zeros_like(x), np.zeros_like(w)
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        y[rows], for_x[rows], for_w[expert] = (
            x[rows] @ w[expert],
            gradient[rows] @ w[expert].T,
            x[rows].T @ gradient[rows],
        )
    return y, for_x, for_w


def with_gradients(product):
    def results(x, w, gradient, bounds):
        y, pull_back = jax.vjp(lambda x, w: product(x, w, bounds), x, w)
        return y, *pull_back(gradient)

    return jax.jit(results)


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            np.asarray(ours, np.float64), theirs, atol=tolerance * np.abs(theirs).max()
        )


@pytest.mark.parametrize("product", [batched_product, pytest.param(ragged_product, marks=slow)])
def test_any_routing_gives_the_product_and_both_gradients(product):
    compiled, rng = with_gradients(product), np.random.default_rng(1)
    for bounds in ([0, 0, 70, 70, 70], [0] * 5, *np.sort(rng.integers(0, 71, (30, 5)))):
        x, w, gradient = operands(70, 5, 3)
        x[bounds[-1] :] = gradient[: bounds[0]] = np.nan  # rows of no expert may hold anything
        arguments = x, w, gradient, np.array(bounds, np.int32)
        assert_close(compiled(*arguments), by_definition(*arguments), 1e-6)


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the interpreter has no wgmma")
def test_the_hopper_kernels_in_the_interpreter():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    compiled = with_gradients(
        functools.partial(on_hopper, interpret=plgpu.InterpretGPUParams(detect_races=True))
    )
    for bounds in ([3, 8, 8, 278, 287], [0, 128, 255, 256, 300]):
        x, w, gradient = operands(300, 256, 64, jnp.bfloat16)
        x[bounds[-1] :] = gradient[: bounds[0]] = np.nan
        arguments = x, w, gradient, np.array(bounds, np.int32)
        assert_close(compiled(*arguments), by_definition(*arguments), 2**-8)


@slow
@pytest.mark.parametrize(("platform", "explicit"), [("gpu", False), ("gpu", True), ("tpu", False)])
def test_split_experts_on_accelerators_take_no_loop_and_are_not_gathered(monkeypatch, platform, explicit):
    for module in (grouped, mesh_product):
        monkeypatch.setattr(module, "device_of", lambda *_: Device(platform))
    (x, w, gradient), bounds = operands(20, 16, 24), np.array([0, 3, 3, 11, 18], np.int32)
    mesh = mesh_of(explicit, ep=2, tp=2)
    arguments = x, jax.device_put(w, jax.NamedSharding(mesh, jax.P("ep", "tp"))), gradient, bounds
    with jax.set_mesh(mesh):
        lowered = with_gradients(lambda x, w, bounds: grouped_matmul(x, w, jnp.diff(bounds))).lower(
            *arguments
        )
    compiled = lowered.compile()
    assert_close(compiled(*arguments), by_definition(x, w, gradient, bounds), 1e-6)
    assert "f32[2,8,24]" in compiled.as_text() and "f32[4,16,24]" not in compiled.as_text()
    assert "stablehlo.while" not in lowered.as_text()


def test_a_tpu_gets_its_own_grouped_matmul():
    traced = with_gradients(ragged_product).trace(*operands(16, 8, 8), np.zeros(5, np.int32))
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count('chlo.ragged_dot"') == 3
