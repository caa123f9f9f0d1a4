"""No kernel is used before it has matched XLA on the GPU. The kernels here are emulated, and broken on purpose."""

import dataclasses
import json
import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import shardax as sx
from shardax.cli import doctor
from shardax.errors import BackendError, ShardaxWarning
from shardax.kernels import dispatch
from shardax.kernels.attention import token_kernel
from shardax.kernels.attention.backends import attend, choose_attention
from shardax.kernels.attention.cached import attend_to_cache
from shardax.kernels.attention.flash_case import CudnnCase
from shardax.kernels.attention.pieces import Rows
from shardax.kernels.attention.token_kernel import TokenCase
from shardax.kernels.mosaic.limits import memory_obstacle
from shardax.kernels.problems import Problem, Tiles
from shardax.kernels.product_case import ProductCase
from shardax.kernels.trust import agreement, cases, first_use, records
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.kernels.tuning import examination
from shardax.kernels.tuning.checks import ALL_CASES, case_of
from shardax.quant.formats import FP8, NVFP4, Format
from tests.kernels.pretended_gpu import GPU, Machine, break_kernels
from tests.processes import run_processes

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2")
slow = pytest.mark.slow
extended = pytest.mark.extended

X = np.linspace(-1, 2, 128).reshape(2, 64).astype(jnp.bfloat16)
W = random_packed((64, 8), sx.Affine())


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    made = []

    def make(*arguments, **options):
        made.append(Machine(monkeypatch.setattr, *arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each.restart()


def kernels_in(function, *operands):
    """How many of our kernels a GPU would launch."""
    traced = jax.jit(lambda *operands: function(*operands)).trace(*operands)
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu")


def test_a_sound_kernel_is_checked_once_and_remembered_by_device_and_versions(machine, monkeypatch):
    gpu = machine()
    assert str(sx.kernels.explain(X, W)).endswith("it has matched XLA on this Pretended H100")
    gpu.restart()
    assert kernels_in(sx.matmul, X, W) == 1
    assert len(gpu.compared) == 1

    monkeypatch.setattr(first_use, "installed_versions", lambda: {"jaxlib": "newer"})
    gpu.restart()
    sx.kernels.explain(X, W)
    assert len(gpu.compared) == 2
    other = machine(device=dataclasses.replace(GPU, name="Pretended H200"))
    sx.kernels.explain(X, W)
    assert len(other.compared) == 1


def test_each_format_and_tiling_has_a_check_of_its_own(machine):
    @dataclasses.dataclass(frozen=True)
    class Local(Format):  # which no other process could import
        bits, group_size = 4, 32
        levels = tuple(code**3 / 100 for code in range(-8, 8))

    gpu = machine()
    for x, w in [(X, W), (X, random_packed((64, 8), Local())), (np.tile(X, (10, 1)), W), (X + 1, W)]:
        assert sx.kernels.explain(x, w).implementation == "pallas"
    assert [str(case).split(",")[0] for case in gpu.compared] == ["decode", "decode", "prefill"]


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("wrong", r"error .*, allowed"),
        ("CUDA_ERROR_ILLEGAL_ADDRESS", "ILLEGAL_ADDRESS"),
        pytest.param("crashes", "died with status -11", marks=slow),
        pytest.param("hangs", "did not end within", marks=slow),
    ],
)
def test_a_broken_kernel_is_not_used_and_the_job_goes_on_with_one_warning(machine, fault, told):
    gpu = machine(fault, in_processes=fault in ("crashes", "hangs"))

    def two_products(x):
        return sx.matmul(x, W), sx.matmul(x[:1], random_packed((64, 8), sx.MXFP4()))

    for _ in range(2):  # the second job knows from the first
        with pytest.warns(
            ShardaxWarning, match=f"decode kernel failed.*{told}.*shardax doctor --json"
        ) as caught:
            assert kernels_in(two_products, X) == 0
            y = jax.jit(sx.matmul)(X, W)
        assert len(caught) == 1 and len(gpu.compared) == 1
        assert relative_error(y, exact_product(X, exact_values(W))) < tolerance(X.dtype)
        gpu.restart()
    assert str(sx.kernels.explain(X, W)).startswith("xla (fused): the decode kernel failed")
    with pytest.raises(BackendError, match="failed its check"):
        sx.matmul(X, W, implementation="pallas")


def test_a_kernel_whose_bits_change_from_run_to_run_fails(machine, monkeypatch):
    machine()
    runs = iter(range(100))

    def racing(self, *operands, interpret):
        noise = jax.pure_callback(lambda: np.float32(next(runs)), jax.ShapeDtypeStruct((), np.float32))
        return [self.by_xla(*operands)[0] + noise * 1e-4]

    monkeypatch.setattr(ProductCase, "by_kernel", racing)
    assert "did not all give the same bits" in sx.kernels.explain(X, W).reason


def cached_attention():
    query, cache = TokenCase(2, 1, 16, 16, 32, ((40, 5),)).operands()
    return kernels_in(
        lambda *both: attend_to_cache(*both, None, value_dim=16, scale=None, window=None), query, cache
    )


def dense_experts():
    operands = np.ones((8, 64), jnp.bfloat16), np.ones((2, 64, 64), jnp.bfloat16), np.array([3, 5])
    return kernels_in(sx.kernels.grouped_matmul, *operands)


def packed_experts():
    return kernels_in(sx.kernels.grouped_matmul, X, random_packed((3, 64, 8), NVFP4()), np.array([1, 0, 1]))


@slow
@pytest.mark.parametrize("count", [cached_attention, dense_experts, packed_experts])
def test_every_other_kernel_is_checked_too(machine, monkeypatch, tmp_path, count):
    monkeypatch.setattr(token_kernel, "_RINGS", ((200, 150), (20, 47)))
    gpu = machine("wrong")
    with pytest.warns(ShardaxWarning, match="failed its check"):
        assert count() == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    gpu.fault = "sound"
    gpu.restart()
    jax.clear_caches()
    assert count() >= 1


@slow
def test_cudnn_is_checked_even_where_no_worker_can_run_and_not_used_if_wrong(machine, monkeypatch, tmp_path):
    heads = jax.ShapeDtypeStruct((1, 2000, 1, 8), jnp.bfloat16)
    machine("busy")
    local = jax.local_devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: local)
    break_kernels(monkeypatch.setattr, "sound")
    assert str(choose_attention(heads, heads, heads, True, None, None)).startswith("xla (cudnn)")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    machine()
    across = Rows._across
    monkeypatch.setattr(
        Rows, "_across", lambda self, queries, skipped, reach: across(self, queries, 1, reach)
    )
    with pytest.warns(ShardaxWarning, match="cuDNN's attention for heads of 8 failed its check"):
        traced = jax.make_jaxpr(attend)(heads, heads, heads, jax.ShapeDtypeStruct((1, 2000), jnp.int32))
    assert "dot_product_attention" not in str(traced)


@slow
@extended
@pytest.mark.parametrize("case", [case for case in ALL_CASES if isinstance(case, CudnnCase)], ids=str)
def test_cudnns_cases_pass_in_the_emulation(monkeypatch, case):
    break_kernels(monkeypatch.setattr, "sound")
    checked = cases.check_case(case, cases.in_this_process)
    assert checked.status == "ok", checked


@pytest.mark.parametrize("fault", ["busy", "RESOURCE_EXHAUSTED"])
def test_what_could_not_be_checked_takes_xla_until_the_doctor_has_checked_it(machine, monkeypatch, fault):
    gpu = machine(fault)
    with pytest.warns(ShardaxWarning, match="could not be checked.*Run `shardax doctor`") as caught:
        assert kernels_in(lambda x: (sx.matmul(x, W), sx.matmul(x[:1], W)), X) == 0
    assert len(caught) == 1

    monkeypatch.setattr(examination, "ALL_CASES", ())
    gpu.fault = "sound"
    report = json.loads(CliRunner().invoke(doctor.command, ["--json"]).output)
    assert [check["status"] for check in report["checks"]] == ["ok", "ok"] and report["versions"]["kernels"]
    assert "before a job used it" in CliRunner().invoke(doctor.command).output

    gpu.fault = "busy"
    gpu.restart()
    assert str(sx.kernels.explain(X, W)).startswith("pallas (decode)")


def test_the_doctor_rules_out_a_kernel_that_fails_a_hard_case_and_can_clear_it(machine, monkeypatch):
    gpu = machine("wrong")
    hard = ProductCase.of("decode", Tiles(8, 32, 128, 2), sx.Int8(), (1, 32, 8))
    monkeypatch.setattr(examination, "ALL_CASES", [hard])
    done = CliRunner().invoke(doctor.command)
    assert done.exit_code == 1 and "FAILED: 1 of 1" in done.output
    gpu.fault = "sound"
    assert sx.kernels.explain(X, W).implementation == "xla"
    assert CliRunner().invoke(doctor.command).exit_code == 0
    gpu.restart()
    assert sx.kernels.explain(X, W).implementation == "pallas"


@pytest.mark.parametrize("damage", ["", "[1]", '{"checked": 3}', "no folder"])
def test_records_that_cannot_be_read_or_written_cost_only_another_check(
    machine, monkeypatch, tmp_path, damage
):
    gpu = machine()
    sx.kernels.explain(X, W)
    (path,) = tmp_path.rglob("*.json")
    path.write_text(damage)
    if damage == "no folder":
        monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    gpu.restart()
    assert sx.kernels.explain(X, W).implementation == "pallas" and len(gpu.compared) == 2


def test_an_absent_gpu_keeps_its_kernels_and_starts_no_check(machine):
    gpu = machine("wrong", device=dataclasses.replace(GPU, index=None))
    assert kernels_in(sx.matmul, X, W) == 1 and not gpu.compared
    assert "no such GPU is here" in sx.kernels.explain(X, W).reason


def test_an_empty_product_starts_no_check_that_would_rule_its_kernel_out(machine):
    gpu = machine()
    assert sx.matmul(X[:0], W).shape == (0, 8) and not gpu.compared


def test_every_case_survives_its_record():
    for case in ALL_CASES:
        stored = json.dumps(dataclasses.asdict(records.CheckResult.of(case, cases.Checked("", "ok", ""))))
        assert case_of(records.CheckResult(**json.loads(stored))) == case


@settings(max_examples=100)
@given(
    st.sampled_from([sx.Affine(), sx.Affine(8, 96), sx.Int8(), NVFP4(), FP8(128)]),
    st.integers(1, 256),
    st.sampled_from([96, 2880, 4096, 28672]),
    st.sampled_from([72, 4096, 49155]),
    st.sampled_from([0, 8, 256]),
)
def test_a_check_is_small_and_has_the_edges_of_its_problem(format, rows, inputs, outputs, experts):
    device = dataclasses.replace(GPU, cores=132, index=None)
    size = np.gcd(inputs, format.group_size or inputs).item()
    problem = Problem(rows, inputs, outputs, X.dtype, device, format, size, experts)
    choice = dispatch.choose(problem, None)
    case, tiles = ProductCase.like(problem, choice.kernel, choice.tiles), choice.tiles
    _, fewer_inputs, fewer_outputs = case.shape
    assert (inputs - fewer_inputs) % tiles.inputs == (outputs - fewer_outputs) % tiles.outputs == 0
    assert fewer_inputs == inputs or fewer_inputs > tiles.stages * tiles.inputs
    assert fewer_inputs * fewer_outputs * max(len(case.group_sizes), 1) < 1 << 26
    assert not memory_obstacle(choice.kernel, tiles, dataclasses.replace(problem, rows=case.shape[0]))


def traced_by_several(folder, faults, tracers):
    os.environ["XDG_CACHE_HOME"] = f"{folder}/{jax.process_index()}"
    agreement.WAIT_SECONDS = 200 if len(tracers) > 1 else 1
    Machine(setattr, faults[jax.process_index()], device=dataclasses.replace(GPU, processes=2))
    if jax.process_index() not in tracers:
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardaxWarning)
        return kernels_in(sx.matmul, X, W), [str(warning.message) for warning in caught]


@slow
def test_if_one_process_finds_a_kernel_wrong_none_uses_it(tmp_path):
    (first, (told,)), (second, _) = run_processes(traced_by_several, tmp_path, ["sound", "wrong"], [0, 1])
    assert first == second == 0 and "in process 1, the decode kernel failed" in told


@slow
@extended
@pytest.mark.parametrize("tracers", [[0, 1], [0]])
def test_processes_use_a_sound_kernel_even_if_one_traces_alone(tmp_path, tracers):
    found = run_processes(traced_by_several, tmp_path, ["sound", "sound"], tracers)
    assert [found[index] for index in tracers] == [[1, []]] * len(tracers)


@slow
@extended
def test_a_script_without_a_main_guard_runs_once_and_leaves_no_worker(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os\n"
        "from shardax.kernels.trust.worker import Worker\n"
        "print('began', flush=True)\n"
        "print(Worker(60, {}).call(os.getpid))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200, check=True)
    began, process = done.stdout.split()
    assert began == "began"
    subprocess.run(["tail", f"--pid={process}", "-f", os.devnull], timeout=60, check=True)
