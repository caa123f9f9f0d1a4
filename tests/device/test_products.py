"""Each kernel on its hard cases, and what a layer of a real size is given against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardax as sx
from shardax.kernels.problems import device_of
from shardax.kernels.trust.cases import check_case, in_this_process
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.kernels.tuning.checks import ALL_CASES
from tests.kernels.budgets import FORMATS


def pytest_generate_tests(metafunc):
    """A rehearsal on the CPU takes one format, and the cases whose kernel runs there."""
    on_device = metafunc.config.getoption("platform")
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", FORMATS if on_device else ["affine4"])
    if "case" in metafunc.fixturenames:
        cases = [case for case in ALL_CASES if on_device or str(case).startswith(("fused", "blocked"))]
        metafunc.parametrize("case", cases, ids=str)


def operands(platform, name, rows, *experts):
    (format, dtype, scale_dtype), width = FORMATS[name], 128 if platform == "cpu" else 2048
    x = np.random.default_rng(0).standard_normal((rows, width)).astype(dtype)
    return x, random_packed((*experts, width, width + 16), format, scale_dtype)


def assert_right(found, exact):
    assert relative_error(found, exact) <= tolerance(found.dtype)


def test_kernel_matches_xla_and_repeats_its_bits(case):
    architecture = device_of().architecture
    runs_here = architecture >= 80 or str(case).startswith(("fused", "blocked"))
    if str(case).startswith(("hopper", "dense experts")):
        runs_here = architecture == 90
    result = check_case(case, in_this_process)
    assert result.status == ("ok" if runs_here else "skipped"), result


@pytest.mark.filterwarnings("ignore:A packed product on a TPU")
@pytest.mark.parametrize("rows", [1, 16, 200, 1030])
def test_a_layer_and_its_gradient(platform, name, rows):
    x, w = operands(platform, name, rows)
    if platform == "gpu" and rows <= 256:
        assert sx.kernels.explain(x, w).implementation == "pallas"

    @jax.jit
    def both(x, w):
        y, pull_back = jax.vjp(lambda x: sx.matmul(x, w), x)
        return y, *pull_back(y)

    (y, gradient), dense = both(x, w), exact_values(w)
    assert_right(y, exact_product(x, dense))
    assert_right(gradient, exact_product(y, dense.T))


@pytest.mark.filterwarnings("ignore:A packed product on a TPU")
@pytest.mark.parametrize("sizes", [(1, 0, 2, 1), (300, 0, 1, 77)], ids=str)
def test_experts(platform, name, sizes):
    x, w = operands(platform, name, sum(sizes), len(sizes))
    y = jax.jit(sx.kernels.grouped_matmul)(x, w, jnp.array(sizes))
    assert_right(y, exact_product(x, exact_values(w), np.array(sizes)))
