"""The GPU kernels without a GPU: in the interpreter with race detection, and lowered for CUDA."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.kernels import grouped_matmul, mesh_product, tune
from shardax.kernels.problems import Device
from shardax.kernels.table import read_table
from shardax.kernels.tuning import checks
from shardax.kernels.tuning.checks import CASES, check_case
from shardax.kernels.tuning.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.quant.formats import Integer
from tests.meshes import mesh_of

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2")


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(mesh_product, "device_of", lambda *_: Device("gpu", 90, 132))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernel_matches_float64_without_a_race(case):
    result = check_case(case, interpret=True)
    if result.status == "skipped" and jax.__version_info__ < (0, 12, 1):
        pytest.skip(result.detail)
    assert result.status == "ok", result.detail


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="interpreting wgmma needs jax 0.12.1")
def test_check_finds_a_missing_fence():
    script = """
from jax.experimental.pallas import mosaic_gpu as plgpu
from shardax.kernels.tuning.checks import CASES, check_case
plgpu.commit_smem = lambda: None
print(check_case(CASES[1], interpret=True))
"""
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.startswith("failed") or "\nfailed" in done.stdout
    assert "RACE DETECTED" in done.stdout + done.stderr


def test_check_skips_what_cannot_run_and_fails_wrong_numbers(monkeypatch):
    assert {(r.case.split(",")[0], r.status) for r in sx.kernels.check()} == {
        ("decode", "skipped"),
        ("hopper", "skipped"),
        ("fused", "ok"),
        ("blocked", "ok"),
    }
    monkeypatch.setattr(checks, "exact_values", lambda w: 1.05 * exact_values(w))
    assert check_case(CASES[2]).status == "failed"


@pytest.mark.parametrize(("rows", "kernel"), [(1, "decode"), (16, "hopper"), (1024, "hopper")])
def test_default_choice_and_its_gradient_lower_for_cuda(h100, rows, kernel):
    x = jax.ShapeDtypeStruct((rows, 8192), jnp.bfloat16)
    w = sx.quantize(jax.ShapeDtypeStruct((8192, 28672), jnp.bfloat16), sx.Affine())
    step = jax.jit(jax.value_and_grad(lambda x, w: sx.matmul(x, w).sum()))
    text = step.trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1
    assert f"packed_{kernel}" in text


@pytest.mark.slow
def test_any_shape_is_right_in_the_interpreter_and_lowers_for_cuda(h100):
    formats = [sx.Affine(4, 32), sx.Affine(8, 96), Integer(4, 16, False), Integer(8, 128, False), sx.MXFP4()]

    @settings(max_examples=10)
    @example(sx.MXFP4(), 3, 1, 1, jnp.bfloat16, False)
    @given(
        st.sampled_from([*formats, sx.Int8()]),
        st.sampled_from([1, 3, 17, 70]),
        st.integers(1, 14),
        st.sampled_from([1, 72, 96, 200, 288]),
        st.sampled_from([jnp.bfloat16, jnp.float16]),
        st.booleans(),
    )
    def check(format, rows, depth, outputs, dtype, grouped):
        w = random_packed((*[3] * grouped, 32 * depth, outputs), format)
        x = np.random.default_rng(0).standard_normal((rows, 32 * depth)).astype(dtype)
        sizes = [np.array([rows // 3, 0, rows - rows // 3])] * grouped
        product = grouped_matmul if grouped else sx.matmul
        lowered = jax.jit(product).trace(x, w, *sizes).lower(lowering_platforms=("cuda",))
        assert "mosaic_gpu" in lowered.as_text()
        y = product(x, w, *sizes, implementation="interpret")
        assert relative_error(y, exact_product(x, exact_values(w), *sizes)) < tolerance(dtype)

    check()


@pytest.mark.parametrize("rows", [1, 16])
def test_kernels_lower_under_vmap_scan_and_remat(h100, rows):
    def model(x, w):
        layer = jax.checkpoint(lambda x, w: (sx.matmul(x, w), None))
        return jax.vmap(sx.matmul, (None, 0))(jax.lax.scan(layer, x, w)[0], w).sum()

    operands = np.ones((rows, 128), jnp.bfloat16), random_packed((2, 128, 128), sx.Int8())
    text = jax.jit(jax.value_and_grad(model)).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") >= 2


def test_product_that_runs_on_the_cpu_of_a_gpu_machine_is_right(h100):
    w, x = random_packed((64, 8), sx.Affine()), np.ones((1, 64), np.float32)
    assert relative_error(jax.jit(sx.matmul)(x, w), x @ exact_values(w)) < tolerance(np.float32)


@pytest.mark.parametrize("explicit", [False, True])
def test_split_weight_lowers_to_one_local_kernel(h100, explicit):
    w = sx.shard({"w": random_packed((256, 256), sx.Affine())}, P("tp"), mesh=mesh_of(explicit, dp=2, tp=2))[
        "w"
    ]
    step = jax.jit(jax.value_and_grad(lambda x, w: sx.matmul(x, w).sum()))
    text = step.trace(np.ones((32, 256), jnp.bfloat16), w).lower(lowering_platforms=("cuda",)).as_text()
    (launch,) = (line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert "tensor<1x16x256xui32>" in launch


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 9])
def test_interpreted_kernels_under_shard_map_with_a_cut_inside_a_group(rows):
    w, x = random_packed((384, 16), sx.Affine(4, 128)), np.linspace(-1, 2, rows * 384).astype(jnp.bfloat16)
    split, x = sx.shard({"w": w}, P("tp"), mesh=mesh_of(tp=2))["w"], x.reshape(rows, 384)
    y = sx.matmul(x, split, implementation="interpret")
    assert relative_error(y, exact_product(x, exact_values(w))) < tolerance(x.dtype)


@pytest.mark.slow
def test_tuning_rehearses_on_the_cpu_and_writes_a_table_that_loads(tmp_path):
    command = [sys.executable, "-m", "shardax.kernels.tune", "--dry", "--out", tmp_path / "table.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "of copy bandwidth" in done.stdout
    table = read_table(tmp_path / "table.json")
    assert [(entry.least_rows, entry.most_rows) for entry in table.entries] == [(1, 1), (5, 16)]
    assert "not measured" in table.name


def test_tuning_without_a_gpu_says_so(capsys):
    with pytest.raises(SystemExit, match="2"):
        tune.main([])
    assert "--dry" in capsys.readouterr().err


def test_tuning_writes_no_table_after_a_failed_check(monkeypatch, tmp_path):
    failed = checks.Checked("decode", "failed", "wrong")
    monkeypatch.setattr(tune, "check_case", lambda case, **_: dataclasses.replace(failed, case=str(case)))
    assert tune.main(["--dry", "--out", str(tmp_path / "table.json")]) == 1
    assert not list(tmp_path.iterdir())
