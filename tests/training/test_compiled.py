"""The collectives and the memory of compiled steps. Those for GPUs are compiled without one, and not run."""

import importlib.util
import os
import sysconfig
from pathlib import Path

import jax
import pytest

from tests.processes import run_processes
from tests.training.compiled_steps import LAYER_BYTES, WIDTH, WORLD, measure

TOOLS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
SHARD = -(-WIDTH * WIDTH // WORLD)
PLATFORMS = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.sass)]


@pytest.fixture(scope="module", params=PLATFORMS)
def platform(request):
    return request.param


@pytest.fixture(scope="module")
def figures(platform):
    if platform == "cpu":
        return measure(platform)
    if not (importlib.util.find_spec("jax_cuda13_plugin") and (TOOLS / "ptxas").exists()):
        pytest.skip("needs jax-cuda13-plugin, jax-cuda13-pjrt and nvidia-cuda-nvcc")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
        return run_processes(measure, platform, processes=1, devices=WORLD, timeout=600)[0]


def elements(arrays, size):
    return sum(count for _, count in arrays if count % size == 0)


@pytest.mark.parametrize("program", ["auto", "explicit", "mixed"])
def test_gradients_are_reduce_scattered_and_only_scalars_all_reduced(figures, program):
    assert elements(figures[program]["reduce-scatter"], SHARD) == 3 * SHARD
    assert 0 < elements(figures[program]["all-reduce"], 1) < 10


@pytest.mark.parametrize("program", ["auto", "explicit"])
def test_weights_are_gathered_again_for_the_backward_pass(figures, platform, program):
    # Three forward, and two backward: nothing needs the gradient of the first layer's input.
    assert elements(figures[program]["lowered all-gather"], WORLD * SHARD) == 5 * WORLD * SHARD
    if platform == "cpu" and jax.__version_info__ < (0, 11):
        pytest.skip("the CPU compiler of jax 0.10 merges equal gathers across an optimization barrier")
    assert elements(figures[program]["all-gather"], WORLD * SHARD) == 5 * WORLD * SHARD


def test_mixed_precision_gathers_bfloat16_and_reduces_float32(figures, platform):
    stage = "lowered " if platform == "cpu" else ""  # XLA widens bfloat16 collectives on CPU
    assert {dtype for dtype, _ in figures["mixed"][stage + "all-gather"]} == {"bf16"}
    assert {dtype for dtype, _ in figures["mixed"]["reduce-scatter"]} == {"f32"}


@pytest.mark.parametrize("program", ["scan", "adafactor", "muon"])
def test_temporary_memory_does_not_grow_with_depth(figures, program):
    shallow, deep = (found["temporary"] for found in figures[program])
    assert LAYER_BYTES <= deep <= 1.3 * shallow


def test_a_scan_reduce_scatters_each_layer(figures):
    for found in figures["scan"]:
        assert ["f32", SHARD] in found["reduce-scatter"]
        assert 0 < elements(found["all-reduce"], 1) < 10


def test_a_list_of_layers_is_gathered_twice_in_its_narrow_dtype_and_reduced_in_float32(figures):
    found = figures["list"][1]
    sizes = [["bf16", WORLD * -(-WIDTH // WORLD)], ["bf16", WORLD * SHARD]]
    assert sorted(found["lowered all-gather"]) == sorted(sizes * 2)
    assert found["lowered reduce-scatter"] == [["f32", SHARD]]
    assert ["f32", SHARD] in found["reduce-scatter"]
    assert max(count for _, count in found["all-reduce"]) < 2 * WIDTH


def test_a_list_of_layers_grows_only_by_its_gradients(figures):
    shallow, deep = (found["temporary"] for found in figures["list"])
    assert shallow >= LAYER_BYTES and deep - shallow <= 1.1 * 8 * LAYER_BYTES / WORLD


def test_evaluation_holds_as_little_of_many_layers_as_of_few(figures):
    shallow, deep = (found["temporary"] for found in figures["evaluation"])
    assert LAYER_BYTES <= deep <= 1.3 * shallow
