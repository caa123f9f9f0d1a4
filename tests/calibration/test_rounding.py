"""The rounding of one matrix, against the algorithm as its paper states it and against rounding to nearest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl

import shardax as sx
from shardax.calibration import calibrate, rounding, stages  # noqa: F401  # it loads SciPy's BLAS
from shardax.calibration.allocation import Option, allocated
from shardax.calibration.statistics import Statistics
from shardax.errors import QuantizationError
from shardax.kernels.trust.samples import exact_values
from shardax.quant.streams import pack, unpack
from shardax.quant.values import words_of
from tests.calibration.small import correlated
from tests.quant.test_quantizing import Uneven

WEIGHT = np.random.default_rng(0).normal(size=(64, 12)).astype(np.float32)
ROWS = correlated(512, 64)


def loss(packed, weight=WEIGHT, rows=correlated(256, 64, seed=1)):  # noqa: B008
    return np.square(rows @ (exact_values(packed) - weight)).sum()


def test_the_codes_are_those_of_gptq_under_the_same_scales_and_order():
    packed = sx.quantize(WEIGHT, sx.Int4(32), calibration=ROWS)
    moments = ROWS.T.astype(np.float64) @ ROWS
    variances = np.diag(moments)
    damped = moments + np.diag(rounding._DAMPING * variances + rounding._FLOOR * np.median(variances))
    order = np.asarray(rounding.factored(Statistics(jnp.float32(512), jnp.float32(moments), None), 32).order)
    assert (order[:32] // 32 == variances.argmax() // 32).all()

    upper = np.linalg.cholesky(np.linalg.inv(damped[order][:, order])).T
    left = WEIGHT[order].astype(np.float64)
    steps = np.repeat(packed.scales, 32, axis=0)[order]
    codes = np.empty(WEIGHT.shape)
    for row in range(64):
        level = np.clip(np.round(left[row] / steps[row]), -8, 7)
        left[row:] -= np.outer(upper[row, row:], (left[row] - level * steps[row]) / upper[row, row])
        codes[order[row]] = level + 8
    np.testing.assert_array_equal(unpack(np.asarray(packed.words), 4, 0), codes)
    assert loss(packed) < 0.4 * loss(sx.quantize(WEIGHT, sx.Int4(32)))


@pytest.mark.parametrize(
    "format",
    [
        *(
            pytest.param(own, marks=pytest.mark.slow)
            for own in (sx.IQ4(), sx.Affine(3, 32), sx.NVFP4(), sx.FP8())
        ),
        *(
            pytest.param(own, marks=pytest.mark.extended)
            for own in (sx.NF4(), sx.MXFP4(), sx.MXFP8(), sx.Int8(), sx.Integer(2, 16, False), Uneven())
        ),
    ],
    ids=str,
)
def test_every_format_gains_and_has_the_parts_that_it_has_without_calibration(format):
    weight = WEIGHT.astype(jnp.bfloat16)
    weight[:, 3] = 0
    packed = sx.quantize(weight, format, calibration=ROWS)
    nearest = sx.quantize(weight, format)
    assert jax.eval_shape(lambda: packed).parts() == jax.eval_shape(lambda: nearest).parts()
    assert loss(packed, weight) < 0.6 * loss(nearest, weight)
    assert np.abs(exact_values(packed)[:, 3]).max() < 1e-30


@pytest.mark.slow
def test_groups_longer_than_a_block_and_columns_in_blocks_that_overlap(monkeypatch):
    weight = np.random.default_rng(1).normal(size=(512, 7)).astype(np.float32)
    rows = correlated(1024, 512)
    monkeypatch.setattr(stages, "_CPU_BLOCK", 3 * 512)
    packed = sx.quantize(weight, sx.Int4(256), calibration=rows)
    errors = [
        np.square(rows @ (exact_values(w) - weight)).sum(axis=0)
        for w in (packed, sx.quantize(weight, sx.Int4(256)))
    ]
    assert (errors[0] < errors[1]).all()


@pytest.mark.parametrize("rows", [np.zeros_like(ROWS), ROWS[:1].repeat(512, 0)], ids=["zeros", "one"])
def test_inputs_that_say_little_do_no_harm(rows):
    packed = sx.quantize(WEIGHT, sx.Int4(32), calibration=rows)
    anything = np.eye(64)
    assert loss(packed, rows=anything) < 1.5 * loss(sx.quantize(WEIGHT, sx.Int4(32)), rows=anything)


def test_blas_has_one_thread_while_matrices_are_rounded(monkeypatch):
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["filepath"]: pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    def round_columns(*arguments, original=stages._round_columns):
        during.update(threads())
        return original(*arguments)

    during = {}
    monkeypatch.setattr(stages, "_round_columns", round_columns)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        sx.quantize(WEIGHT, sx.Int4(32), calibration=ROWS)
        assert threads() == before
    assert during == dict.fromkeys(before, 1)


def test_values_that_are_not_finite_are_refused():
    with pytest.raises(QuantizationError, match="inputs of .* hold NaN or an infinity"):
        sx.quantize(WEIGHT, sx.Int4(32), calibration=np.where(ROWS > 3, np.inf, ROWS))
    with pytest.raises(QuantizationError, match="holds NaN"):
        sx.quantize(np.where(WEIGHT > 2, np.nan, WEIGHT), sx.Int4(32), calibration=ROWS)


def test_the_drift_is_made_up_for_by_ridge_regression():
    rounded = 0.8 * ROWS + 0.01 * correlated(512, 64, seed=2)
    statistics = Statistics.zeros(1, 64, with_drift=True).with_rows(ROWS[None], rounded[None])
    statistics = jax.tree.map(lambda array: array[0], statistics)
    found = rounding.corrected(WEIGHT, statistics.drift, rounding.factored(statistics, 32))
    variances = np.square(rounded).sum(axis=0)
    ridge = np.diag(np.sqrt(rounding._DAMPING * variances + rounding._FLOOR * np.median(variances)))
    wanted = np.linalg.lstsq(np.vstack([rounded, ridge]), np.vstack([ROWS @ WEIGHT, ridge @ WEIGHT]))[0]
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("bits", [3, 4, 5])
def test_codes_are_packed_on_a_device_as_on_the_host(bits):
    codes = np.random.default_rng(bits).integers(1 << bits, size=(64, 3), dtype=np.uint8)
    np.testing.assert_array_equal(jax.jit(words_of, static_argnums=1)(codes, bits), pack(codes, bits, 0))


def test_bytes_go_where_they_save_most_and_a_step_that_does_not_fit_blocks_no_other():
    sensitive = [Option(10, 9.0), Option(20, 1.0), Option(40, 0.9)]
    large = [Option(100, 50.0), Option(200, 0.0)]
    dull = [Option(20, 0.0), Option(10, 1.0)]
    assert allocated([sensitive, large, dull], 120) == [0, 0, 1]
    assert allocated([sensitive, large, dull], 145) == [1, 0, 0]
    assert allocated([sensitive, large, dull], 230) == [1, 1, 1]
