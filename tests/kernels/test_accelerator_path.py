"""The XLA path of GPUs and TPUs. Its values are checked on the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardax as sx
from shardax.kernels import Choice, grouped_matmul, mesh_product
from shardax.kernels.problems import Device
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.kernels.xla import accelerator


@pytest.fixture(autouse=True)
def tpu(monkeypatch):
    monkeypatch.setattr(mesh_product, "device_of", lambda *_: Device("tpu"))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("format", [sx.Affine(3, 96), sx.Int8()], ids=str)
def test_panels_with_a_ragged_last_one_in_both_directions(format, monkeypatch):
    monkeypatch.setattr(accelerator, "PANEL_VALUES", 200 * 700)
    w, x, back = random_packed((672, 700), format), normal(5, 672), normal(5, 700)

    def both(x, w):
        y, pull_back = jax.vjp(lambda x: sx.matmul(x, w, implementation="xla"), x)
        return y, *pull_back(back)

    compiled = jax.jit(both).lower(x, w).compile()
    assert len(re.findall(r" while\(.*known_trip_count", compiled.as_text())) == 2
    y, gradient = compiled(x, w)
    assert relative_error(y, x @ exact_values(w)) < tolerance(x.dtype)
    assert relative_error(gradient, back @ exact_values(w).T) < tolerance(x.dtype)


def test_few_rows_are_summed_without_a_matmul():
    w, x = random_packed((128, 24), sx.Affine(3, 64)), normal(3, 128)
    lowered = jax.jit(lambda x, w: sx.matmul(x, w, implementation="xla")).lower(x, w)
    assert "stablehlo.reduce" in lowered.as_text() and "dot_general" not in lowered.as_text()
    assert relative_error(lowered.compile()(x, w), x @ exact_values(w)) < tolerance(x.dtype)


@pytest.mark.parametrize("kernel", ["fused", "blocked"])
def test_experts_and_their_gradient_loop_a_known_number_of_times(kernel):
    w, x, back = random_packed((4, 64, 8), sx.Affine(2, 32)), normal(21, 64), normal(21, 8)
    sizes = jnp.array([17, 0, 1, 2])

    def both(x, w, sizes):
        y, pull_back = jax.vjp(lambda x: grouped_matmul(x, w, sizes, implementation=Choice("xla", kernel)), x)
        return y, *pull_back(back)

    compiled = jax.jit(both).lower(x, w, sizes).compile()
    loops = re.findall(r" while\(.*", compiled.as_text())
    assert loops and all("known_trip_count" in loop for loop in loops)
    y, gradient = compiled(x, w, sizes)
    assert relative_error(y, exact_product(x, exact_values(w), sizes)) < tolerance(x.dtype)
    assert relative_error(gradient, exact_product(back, exact_values(w).mT, sizes)) < tolerance(x.dtype)


def test_the_gradient_of_experts_scales_loops_a_known_number_of_times():
    w = random_packed((4, 64, 8), sx.Affine(4, 32), np.float32)
    x = normal(21, 64)
    sizes = jnp.array([9, 0, 1, 2])  # which leaves tiles and rows to spare

    def gradient(product):
        def loss(scales, sizes):
            trained = w.with_parts(w.parts() | {"scales": scales}, w.sharding)
            return (product(x, trained, sizes) * normal(21, 8)).sum()

        return jax.jit(jax.grad(loss)).lower(w.scales, sizes).compile()

    compiled = gradient(lambda x, w, sizes: grouped_matmul(x, w, sizes, implementation="xla"))
    loops = re.findall(r" while\(.*", compiled.as_text())
    assert loops and all("known_trip_count" in loop for loop in loops)
    dense = gradient(lambda x, w, sizes: jax.lax.ragged_dot(x, sx.dequantize(w), sizes))
    expected = np.asarray(dense(w.scales, sizes), np.float64)
    assert relative_error(compiled(w.scales, sizes), expected) < 1e-5
