import os
import re
import resource
import runpy
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import shardax as sx
from tests.calibration.small import LLAMA
from tests.meshes import mesh_of
from tests.models.test_gguf_export import TEXT, byte_level, with_tokenizer

ROOT = Path(__file__).parent.parent


def run_demo(**environment):
    command = [sys.executable, ROOT / "examples/demo.py"]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert [line.split()[0] for line in run.stderr.splitlines()] == ["Loading"]
    losses = [float(loss) for loss in re.findall(r"\d+\.\d{3}\b", run.stdout.partition("5. ")[0])]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
    assert "identical" in run.stdout and "tokens per second through xla" in run.stdout
    return run.stdout


@pytest.mark.slow
def test_the_demo_says_so_and_runs_a_tiny_model_without_the_hub(tmp_path):
    assert run_demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)).startswith("The Hub cannot be reached")


@pytest.mark.slow
@pytest.mark.extended
def test_the_demo_trains_and_runs_the_real_model():
    assert run_demo().startswith("1. Planned 272 parameters")
    unit = 1 if sys.platform == "darwin" else 1024
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit < 6e9


@pytest.mark.slow
def test_gpt2_in_stock_layers_gives_the_logits_of_transformers():
    plan = runpy.run_path(str(ROOT / "examples/gpt2.py"))["plan"](mesh=mesh_of(x=5), layouts=sx.Flat("x"))
    model = sx.shard(plan.load(), sx.Axes(), mesh=mesh_of(x=1))
    logits = model(jnp.array([[15496, 11, 616, 1438]]))[0, -1]
    # The five largest, from transformers 5.27.1 in float32.
    expected = {318: -44.1353, 338: -46.7877, 373: -49.1176, 2125: -49.2787, 11: -49.6927}
    assert np.argsort(-logits)[:5].tolist() == list(expected)
    np.testing.assert_allclose(logits[np.array(list(expected))], list(expected.values()), atol=2e-3)


@pytest.mark.slow
@pytest.mark.extended
def test_distilling_lowers_the_divergence_and_writes_one_file(tmp_path):
    with_tokenizer(LLAMA | {"num_hidden_layers": 1}, byte_level(), tmp_path / "dense")
    (tmp_path / "text").write_text(" ".join(np.random.default_rng(0).choice(TEXT.split(), 500)))
    options = [
        "--model",
        "dense",
        "--length",
        "16",
        "--batch",
        "6",
        "--calibration-rows",
        "6",
        "--steps",
        "60",
    ]
    command = [sys.executable, ROOT / "examples/distill.py", "text", "model.gguf", *options]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    before, after = map(float, re.findall(r"KL ([\d.]+)", run.stdout))
    assert after < 0.7 * before
    assert sx.open(tmp_path / "model.gguf")["token_embd.weight"].format == sx.IQ4()
