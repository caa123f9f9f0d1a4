"""Steps compiled for GPUs that are not here."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.kernels.attention.backends import attend
from shardax.sizing import trial
from shardax.sizing.gpus import compiler_folder, parse_gpus

ROOT = Path(__file__).parents[2]
FULL_SIZE = runpy.run_path(str(ROOT / "benchmarks/full_size.py"))
WIDE = FULL_SIZE["LLAMA_8B"] | {"num_hidden_layers": 8, "vocab_size": 4096}
SMALL = WIDE | {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SMALL_MIXTURE = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}

pytestmark = [pytest.mark.sass, pytest.mark.skipif(compiler_folder() is None, reason="needs the `fit` extra")]
newest_only = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="minutes of compiling, so only once")


@newest_only
@pytest.mark.parametrize("name", ["8b", pytest.param("35b-experts", marks=pytest.mark.extended)])
def test_a_real_size_job_keeps_its_limit(name):
    report = sx.sizing.fit(**FULL_SIZE["JOBS"][name][1], search=False)
    assert report.state_bytes < report.bytes_per_device <= FULL_SIZE["JOBS"][name][0] << 30
    assert report.open_loops == 0 and report.bytes_sent["reduce-scatter"] > report.gradient_bytes > 0
    assert ("all-to-all" in report.bytes_sent) == ("experts" in name)
    time = report.time
    assert time.flops > time.flops_per_token * time.tokens / time.gpus and time.opaque_calls == 0
    assert (time.traffic_between_nodes > 0) == (time.gpus > 8)


@newest_only
def test_a_layers_collectives_run_beside_its_neighbours_products():
    report = sx.sizing.fit(WIDE, "8xH100", tokens=1024, optimizer="sgd", overlap=True)
    layers = 8 * 218_112_000 * 7 // 8  # the values that a GPU sends to gather all layers once
    for kind in ("all-gather", "reduce-scatter"):  # bfloat16 twice, and float32 once
        assert report.bytes_sent[kind] == pytest.approx(4 * layers, rel=0.03)
    assert report.bytes_overlapped["all-gather"] >= 4 * layers * 6 / 8
    assert report.bytes_overlapped["reduce-scatter"] >= 4 * layers * 6 / 8


@pytest.mark.parametrize(
    ("packed", "window", "keys"), [(False, None, 1024), (True, None, 1024), (False, 512, 448)]
)
def test_attention_is_priced_as_the_flash_kernel_that_would_run(packed, window, keys):
    query = jax.ShapeDtypeStruct((1, 2048, 8, 128), jnp.bfloat16)
    segments = jax.ShapeDtypeStruct((1, 2048), jnp.int32) if packed else None

    def total(query, key, value, segments):
        return attend(query, key, value, segments, window=window).astype(jnp.float32).sum()

    step = jax.jit(jax.grad(total, (0, 1, 2)))
    time = sx.sizing.fit_step(step, query, query, query, segments, gpus="1xH100").time
    assert time.flops == pytest.approx((2 + 5) * 2 * 2048 * keys * 8 * 128, rel=0.01)
    assert time.attention > 0.8 * time.seconds and time.matmuls == 0 and time.opaque_calls == 0


def test_any_jitted_step_is_moved_to_the_absent_gpus(capfd):
    mesh = AbstractMesh((4,), ("fsdp",))
    weight = sx.shard(jax.ShapeDtypeStruct((1 << 17, 1 << 17), jnp.float32), sx.Flat("fsdp"), mesh=mesh)
    scale = sx.shard(jax.ShapeDtypeStruct((), jnp.float32), P(), mesh=mesh)

    def step(weight, scale):
        return jax.tree.map(lambda buffer: buffer * scale, weight)

    donated = sx.sizing.fit_step(jax.jit(step, donate_argnums=0), weight, scale, gpus="4xL4")
    assert donated.fits and donated.bytes_per_device == pytest.approx(16 << 30, rel=1e-6)
    copied = sx.sizing.fit_step(jax.jit(step), weight, scale, gpus="4xL4")
    assert not copied.fits and "Donating" in copied.remedies[0] and "4xA100-40GB" in copied.remedies[-1]
    assert sx.sizing.fit_step(jax.jit(step), weight, scale, gpus="4xB200").fits
    assert "base limit" not in capfd.readouterr().err


@newest_only
def test_what_xla_runs_again_for_want_of_memory_is_explained(capfd):
    def total(kernel, x):
        for _ in range(4):
            x *= jnp.tanh(x @ kernel)
        return x.astype(jnp.float32).sum()

    kernel = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    x = jax.ShapeDtypeStruct((1 << 19, 4096), jnp.bfloat16)
    report = sx.sizing.fit_step(jax.jit(jax.grad(total)), kernel, x, gpus="1xL4")
    assert not report.fits and "a second time" in report.notes[-1]
    assert "reduce memory use" not in capfd.readouterr().err


def test_an_argument_on_the_host_is_counted_there():
    layout, shape = sx.InMemory("host", sx.Flat("fsdp")), jax.ShapeDtypeStruct((1 << 20,), jnp.float32)
    weight = sx.shard(shape, layout, mesh=AbstractMesh((2,), ("fsdp",)))
    total = jax.jit(lambda weight: jax.device_put(weight, jax.memory.Space.Device).sum())
    report = sx.sizing.fit_step(total, weight, gpus="2xL4")
    assert report.host_bytes == 2 << 20 and report.state_bytes < 100
    with pytest.raises(sx.errors.LayoutError, match="AbstractMesh"):
        sx.shard(shape, layout, mesh=sx.sizing.absent_mesh("2xL4"))


@newest_only
def test_the_command_finds_a_job_that_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(WIDE))
    command = [sys.executable, "-c", "from shardax.cli.main import main; main()", "fit", tmp_path]
    done = subprocess.run(
        [*command, "--gpus", "RTX 4090", "--tokens", "512", "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert not report["fits"] and report["state_bytes"] == pytest.approx(12 * 1_778_454_528, rel=1e-3)
    assert report["remedies"][0].startswith("With ") and report["remedies"][0].endswith("compiled.")
    assert report["time"]["tokens_a_second"] == pytest.approx(512 / report["time"]["seconds"])
    assert not re.search("reduce memory use|base limit", done.stderr)


@newest_only
@pytest.mark.parametrize(
    ("gpus", "options"),
    [
        ("2xA100", {"optimizer": "adafactor", "rows": 2, "microbatches": 2}),
        ("2xB200", {"optimizer": "muon", "recompute": "selective"}),
        pytest.param("2xH200", {"optimizer": "lion", "offload": "optimizer"}, marks=pytest.mark.extended),
        ("2xL4", {"lora": 4, "quantize": sx.Affine(4, 64), "offload": "weights"}),
        pytest.param("2xRTX4090", {"recompute": "offload"}, marks=pytest.mark.extended),
    ],
)
def test_every_kind_of_gpu_and_job_compiles(gpus, options):
    report = sx.sizing.fit(SMALL, gpus, tokens=300, **options)
    assert report.fits and report.gradient_bytes > 0 and report.bytes_sent["all-gather"] > 0
    assert (report.host_bytes > 0) == ("offload" in [*options, *options.values()])
    assert (report.time.host_copies > 0) == (report.host_bytes > 0) and report.time.attention > 0


@newest_only
@pytest.mark.extended
def test_split_rows_and_fp8_are_compiled_and_priced():
    config = SMALL | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    whole = sx.sizing.fit(config, "16xH100", tokens=1 << 16).time
    split = sx.sizing.fit(config, "16xH100", tokens=1 << 16, split_rows=16, fp8=True).time
    assert split.tokens == whole.tokens // 16 and split.traffic_between_nodes > 0
    assert split.flops == pytest.approx(whole.flops / 16, rel=0.05)
    assert split.matmuls < 0.7 * whole.matmuls / 16


@newest_only
@pytest.mark.parametrize("name", ["expert-parallel", pytest.param("hybrid", marks=pytest.mark.extended)])
def test_a_layout_file_chooses_the_mesh(name):
    chosen = sx.read_config(ROOT / f"configs/{name}.toml", 8)
    report = sx.sizing.fit(SMALL_MIXTURE, "8xA100", tokens=64, **chosen)
    whole = sum(leaf.size for leaf in jax.tree.leaves(sx.models.abstract(SMALL_MIXTURE)))
    assert 0 < report.state_bytes < 12 * whole / 2 and report.bytes_sent and report.open_loops == 0


@newest_only
def test_the_trial_prints_what_fit_predicts(monkeypatch, capsys):
    monkeypatch.setattr(trial, "kind_of", lambda name: parse_gpus("H100")[1])
    assert trial.main(["--dry", "--tokens", "32", "--steps", "2"]) == 0
    assert re.search(
        r"% of 989\n.*step, real: .* ms\n.*predicted .* ms \(.*%\)\n.*`shardax fit` for \d+xH100: [\d.]+ MiB",
        capsys.readouterr().out,
        re.S,
    )


@newest_only
def test_offloaded_moments_are_never_all_on_the_device():
    deep = SMALL | {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 4096}
    report = sx.sizing.fit(deep, "1xH100", tokens=16, offload="optimizer")
    assert report.host_bytes == pytest.approx(2 * report.state_bytes, rel=0.01)
    assert report.temporary_bytes < report.host_bytes / 2


def test_a_plugin_that_jax_has_dropped_is_explained():
    code = "import shardax as sx; sx.sizing.absent_mesh('L4')"
    environment = os.environ | {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "JAX_PLATFORMS=cpu" in done.stderr.splitlines()[-1]
