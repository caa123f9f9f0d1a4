"""What needs no CUDA compiler. The programs that are read here are compiled for CPU devices."""

import contextlib
import json
import os
import re
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from click.testing import CliRunner
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

import shardax as sx
from shardax.cli.main import main
from shardax.errors import ConfigError
from shardax.sizing import decoder_fit, gpus, step_fit, trial
from shardax.sizing.hlo import parse_module
from shardax.sizing.jobs import Job, model_source
from shardax.sizing.traffic import traffic_of
from tests.meshes import mesh_of
from tests.sizing.reports import report_with

CONFIG = Path(__file__).parents[2] / "configs/tiny-llama.json"


@pytest.mark.parametrize(
    ("typed", "count", "name"),
    [
        ("8xH100", 8, "H100"),
        ("rtx 4090", 1, "RTX4090"),
        ("4 × a100-40gb", 4, "A100-40GB"),
        ("2x4090", 2, "RTX4090"),
    ],
)
def test_gpus_are_read_as_people_type_them(typed, count, name):
    found = gpus.parse_gpus(typed)
    assert (found[0], found[1].name) == (count, name)


def test_a_real_gpu_is_known_by_its_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA GeForce RTX 4090", "NVIDIA L4"]
    assert [gpus.kind_of(name).name for name in names] == ["H100", "A100-40GB", "RTX4090", "L4"]
    assert not any(map(gpus.kind_of, ["NVIDIA L40S", "NVIDIA H100 PCIe", "cpu"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": "8xH10"}, "kinds are .*H100"),
        ({"gpus": "0xH100"}, "from 1 to"),
        ({"tokens": 1.5}, "tokens must be an integer"),
        ({"mesh": {"fsdp": 3}}, "product is the 8 GPUs"),
        ({"rows": 3, "microbatches": 2}, "do not divide"),
        ({"optimizer": "adam8"}, "adamw"),
        ({"quantize": sx.Int8()}, "LoRA rank"),
        ({"source": {"quantization_config": {"bits": 4}}}, "its folder or Hub name"),
    ],
)
def test_a_bad_job_is_refused_before_anything_compiles(options, message):
    with pytest.raises(ConfigError, match=message):
        sx.sizing.fit(**{"source": CONFIG, "gpus": "8xH100", "tokens": 16} | options)


def test_without_the_compiler_the_command_names_the_extra(monkeypatch):
    monkeypatch.setattr(gpus, "compiler_folder", lambda: None)
    result = CliRunner().invoke(main, ["fit", str(CONFIG), "--gpus", "8xH100", "--tokens", "16"])
    assert result.exit_code == 2 and '".[fit]"' in result.stderr


def test_a_config_is_found_in_a_file_or_a_folder_without_weights(tmp_path):
    (tmp_path / "config.json").write_text(CONFIG.read_text(), encoding="utf-16")
    for source in (tmp_path, str(tmp_path / "config.json")):
        assert model_source(source, None, quantizes=False) == json.loads(CONFIG.read_text())


def test_devices_that_are_tensor_parallel_share_their_rows():
    mesh, config = AbstractMesh((4, 2), ("fsdp", "tp")), json.loads(CONFIG.read_text())
    layouts = sx.Flat("fsdp", within=sx.Axes(mlp="tp"))
    job = Job(gpus="8xL4", tokens=16, rows=3, mesh=dict(mesh.shape), layouts=layouts)
    tokens = job.abstract_batch(job.abstract_state(config, mesh)["model"], mesh)["tokens"]
    assert (tokens.shape, tokens.sharding.spec) == ((12, 16), P("fsdp"))


def test_muons_coefficients_are_not_cut_into_shards():
    config, mesh = json.loads(CONFIG.read_text()), AbstractMesh((2,), ("fsdp",))
    state = Job(gpus="2xL4", tokens=16, optimizer="muon").abstract_state(config, mesh)
    leaves = jax.tree.leaves_with_path(state["optimizer"])
    assert [leaf.shape for path, leaf in leaves if "ns_coeffs" in str(path)] == [(3,)]


@pytest.fixture
def on_cpus(monkeypatch):
    """CPU devices stand in for the absent GPUs."""
    for module in (step_fit, decoder_fit):
        monkeypatch.setattr(
            module, "absent_mesh", lambda name, axes, *_: mesh_of(**gpus.mesh_shape(name, axes))
        )
    monkeypatch.setattr(step_fit, "cuda_compiler", contextlib.nullcontext)


@pytest.mark.parametrize("layout", [sx.Flat("data"), P("data")])
def test_a_mesh_of_one_gpu_keeps_its_axes(on_cpus, layout):
    weight = sx.shard(jax.ShapeDtypeStruct((8,), jnp.float32), layout, mesh=AbstractMesh((1,), ("data",)))
    total = jax.jit(lambda weight: jax.tree.leaves(weight)[0].sum())
    assert sx.sizing.fit_step(total, weight, gpus="1xL4").state_bytes == 8 * 4 + 4


@pytest.mark.parametrize(
    "options",
    [
        {"offload": "weights", "lora": 4, "quantize": sx.Int8()},  # as lean as a job gets
        {"offload": "weights", "lora": 4},  # groups of 64 divide no weight
        {"offload": "optimizer", "layouts": dict.fromkeys(["*.kernel", "*.embedding", "*.scale"], P())},
    ],
)
def test_shorter_rows_are_advised_where_no_leaner_job_can_be_built(on_cpus, monkeypatch, options):
    def a_mebibyte_for_each_token(job, state):
        return report_with("1xL4", state_bytes=1 << 30, temporary_bytes=job.tokens << 20)

    monkeypatch.setattr(decoder_fit, "compiled_job", a_mebibyte_for_each_token)
    config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 48, "intermediate_size": 80}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    report = sx.sizing.fit(config, "1xL4", tokens=1 << 16, recompute="offload", **options)
    assert report.remedies == ("With tokens=8192: 9.0 GiB, compiled.",)


def test_bytes_sent_are_those_of_a_ring_times_the_rounds_of_each_loop():
    def local(x):
        def round(x, _):
            whole = jnp.sin(lax.all_gather(x, "a", tiled=True))
            return lax.psum_scatter(whole, "a", tiled=True), None

        return lax.psum(lax.scan(round, x, length=5)[0], "b")

    mapped = jax.shard_map(local, mesh=mesh_of(a=4, b=2), in_specs=P(("a", "b")), out_specs=P("a"))
    traffic = traffic_of(parse_module(jax.jit(mapped).lower(jnp.ones(800)).compile().as_text()), 8)
    assert traffic.sent == {"all-gather": 5 * 3 * 400, "reduce-scatter": 5 * 3 * 400, "all-reduce": 400}
    assert traffic.open_loops == 0


def test_a_loop_of_unknown_length_is_counted():
    halved = jax.jit(lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    assert traffic_of(parse_module(halved.lower(9.0).compile().as_text()), 1).open_loops == 1


def test_a_report_shows_its_parts_to_scale_and_what_would_fit():
    sizes = {
        "state_bytes": 60 << 30,
        "gradient_bytes": 10 << 30,
        "temporary_bytes": 30 << 30,
        "host_bytes": 0,
    }
    sent = {"bytes_sent": {"all-gather": 4 << 30}, "bytes_overlapped": {"all-gather": 1 << 30}}
    report = report_with("8xH100", seconds=2, usable_bytes=75 << 30, remedies=("<b>",), **sizes, **sent)
    assert str(report).startswith("Does not fit 8xH100: 100.0 GiB of the 75.0 GiB")
    assert "4.0 GiB, 25%" in str(report) and "What would fit:\n- <b>" in str(report)
    bars = [bar for bar in ElementTree.fromstring(report._repr_html_()) if len(bar)]
    assert [float(bar.get("width")) + 1 for bar in bars] == pytest.approx([402, 67, 201, 502.5, 167.5])
    assert "Estimated, not run: 2,000 ms a step" in str(report)
    assert re.search(r"attention +500 ms +25%", str(report))


@pytest.mark.parametrize(
    ("on_device", "on_host", "environment"),
    [
        (59, 32, {}),
        (60, 0, {"XLA_CLIENT_MEM_FRACTION": "0.95"}),
        (1, 250, {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "500"}),
    ],
)
def test_a_report_names_each_of_xlas_limits_that_must_be_raised(on_device, on_host, environment):
    sizes = {
        "state_bytes": on_device << 30,
        "gradient_bytes": 0,
        "temporary_bytes": 0,
        "host_bytes": on_host << 30,
    }
    report = report_with("16xH100", **sizes)
    assert report.as_dict()["environment"] == environment
    for told in (" ".join(step_fit._notes(report)), decoder_fit._found("rows=1", report)):
        assert re.findall(r"(XLA\w+)=([\d.]*\d)", told) == list(environment.items())
    assert (f"pin at least {8 * on_host:,}.0 GiB" in " ".join(step_fit._notes(report))) == bool(on_host)


@pytest.mark.parametrize(("name", "seen_by_cuda"), [("H100", 84942979072), ("B200", 191514411008)])
def test_usable_memory_is_within_the_advised_pool_of_the_gpus_that_xla_describes(name, seen_by_cuda):
    assert 0.945 * seen_by_cuda < gpus.parse_gpus(name)[1].usable_bytes <= 0.95 * seen_by_cuda


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("given", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_trial_enlarges_the_pool_unless_the_user_has_sized_it(monkeypatch, given):
    monkeypatch.setattr(os, "environ", {given: "0.5"} if given else {})
    monkeypatch.setattr(sys, "argv", ["trial", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module("shardax.sizing.trial", run_name="__main__")
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if given else 0.95)


def test_the_trial_explains_running_out_of_memory(monkeypatch, capsys):
    def exhausted(options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.")

    monkeypatch.setattr(trial, "_trial", exhausted)
    with pytest.raises(SystemExit, match="2"):
        trial.main(["--dry"])
    assert "Lower --rows or --tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_the_trial_is_rehearsed_without_a_gpu(capsys):
    with pytest.raises(SystemExit, match="2"):
        trial.main([])
    assert trial.main(["--dry", "--tokens", "32", "--steps", "2", "--packed"]) == 0
    assert "tokens a second" in capsys.readouterr().out
