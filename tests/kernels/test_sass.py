import importlib.util
import itertools
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import jax
import pytest

from shardax.kernels.mosaic.limits import KERNELS
from shardax.kernels.tuning.checks import PRODUCT_CASES
from shardax.kernels.xla.accelerator import PANEL_VALUES
from tests.kernels.budgets import BF16, BUDGETS, FORMATS, LAUNCHES_A_LAYER, ROWS, STEP_BATCHES

TOOLS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")

pytestmark = [
    pytest.mark.sass,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2"),
    pytest.mark.skipif(
        not (importlib.util.find_spec("jax_cuda13_plugin") and (TOOLS / "ptxas").exists()),
        reason="needs jax-cuda13-plugin, jax-cuda13-pjrt, nvidia-cuda-nvcc and nvidia-cuda-nvdisasm",
    ),
]


def reports(architecture, job, folder):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "tests.kernels.compile_to_sass", str(architecture), job, folder]
    options = {"cwd": Path(__file__).parents[2], "env": environment, "timeout": 800}
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {report["name"]: report for report in found}


def assert_sound(report):
    """A kernel's loop is on the tensor cores, converts no integer, and keeps all in registers."""
    name, opcodes, hopper = report["name"], set(report["opcodes"]), report["kernel"] == "hopper"
    assert report["spills"] and not any(report["spills"]) and not report["warnings"], name
    assert ("HGMMA" if hopper else "HMMA") in opcodes and not opcodes & {"I2F", "I2FP", "MUFU"}, name
    if hopper:  # every wait leaves a batch running, and no step meets a barrier of the block or a fence
        assert set(report["products_left_running"]) == {1} and not opcodes & {"BAR", "FENCE", "MEMBAR"}, name
    if report["hands_over_registers"]:  # with fewer to hand over, the warpgroups would wait for ever
        assert report["registers"] == 168, name


@pytest.mark.parametrize("architecture", ROWS)
def test_every_format_keeps_to_its_budget_of_instructions_launches_and_memory(architecture, tmp_path):
    found = reports(architecture, "formats", tmp_path)
    for format, (*most, integer) in BUDGETS.items():
        for rows in ROWS[architecture]:
            report = found[f"{format}, {rows} rows"]
            on_hopper = (architecture, rows, FORMATS[format][1]) == (90, 256, BF16)
            kernel = "decode" if rows <= 16 else "hopper" if on_hopper else "prefill"
            assert report["kernel"] == kernel
            assert_sound(report)
            assert 1 < report["instructions"] <= most[KERNELS.index(kernel)], report
            assert 0.5 < report["integer"] <= integer, report
            # Only the hopper kernel has a launch before it, which makes a copy of x.
            expected = (["kernel"] * 2, 2 * rows * 8192) if kernel == "hopper" else (["kernel"], 0)
            assert (report["launches"], report["temporary_bytes"]) == expected, report
            assert kernel != "decode" or report["registers"] <= 128, report  # so that a core holds two blocks


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.extended), 90])
def test_experts_edges_meshes_and_the_xla_path_launch_little_and_copy_no_weight(architecture, tmp_path):
    found = reports(architecture, "uses", tmp_path)
    for name in ("odd outputs", "float32", "together"):
        assert (found[name]["launches"], found[name]["temporary_bytes"]) == (["kernel"], 0), name
    few, many = found["experts, 4 rows"], found["experts, 4096 rows"]
    assert (
        few["launches"].count("kernel") == 1
        and len(few["launches"]) <= 3
        and few["temporary_bytes"] < 1 << 16
    )
    assert "kernel" in many["launches"] and len(many["launches"]) <= 5
    assert many["temporary_bytes"] < 2 * (2 * 4096 * 2880)
    assert found["split inputs"]["collectives"] == ["all-reduce"]
    assert found["split inputs"]["launches"].count("kernel") == 1
    for name in ("xla, 4 rows", "xla, 256 rows", "xla, gradient"):
        assert 0 < found[name]["temporary_bytes"] < 3 * PANEL_VALUES, name
    candidates = [report for name, report in found.items() if name.startswith("candidate")]
    assert len(candidates) >= 8
    for report in candidates:
        assert_sound(report)
    assert not any(size for report in found.values() for size in report["spills"])


def test_the_expert_kernels_fill_a_stage_again_only_after_every_warp_has_finished_its_product(tmp_path):
    found = reports(90, "dense_experts", tmp_path)
    assert len(found) == 3
    for report in found.values():
        _, wait, barrier, load = report["steps"][report["steps"].index("wgmma.commit_group") :][:4]
        assert wait.endswith(" 1") and barrier == "bar.sync" and load.startswith("cp.async"), report


def test_a_decode_step_keeps_to_its_launches_a_layer_and_copies_no_cache_or_weight(tmp_path):
    found = reports(90, "steps", tmp_path)
    for (name, most), batch in itertools.product(LAUNCHES_A_LAYER.items(), STEP_BATCHES):
        one, two = (found[f"{name}, {layers} layers, {batch} rows"] for layers in (1, 2))
        kernels = two["launches"].count("kernel") - one["launches"].count("kernel")
        assert 6 <= kernels <= len(two["launches"]) - len(one["launches"]) <= most, two
        assert not {"while", "conditional", "call"} & set(two["launches"]), two  # which would hide launches
        assert 0 < two["temporary_bytes"] < 5 << 20, two  # a layer's cache has 16 MiB a sequence or more
        assert one["spills"] and not any(one["spills"]), one


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_module_that_goes_to_ptxas_matches_float64_in_the_emulator(architecture, tmp_path):
    found = reports(architecture, "emitted", tmp_path)
    expected = {
        str(case)
        for case in PRODUCT_CASES
        if case.tiles and (case.kernel == "hopper") == (architecture == 90)
    }
    assert set(found) == expected | ({"Mosaic's mma", "Mosaic's wgmma"} if architecture == 90 else set())
    for report in found.values():
        assert report["error"] <= report["allowed"], report
