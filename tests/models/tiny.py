"""The tiny checkpoints of tests/fixtures/models, and edited copies of them."""

import functools
import json
import os
import subprocess
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, name bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shardax as sx

FOLDER = Path(__file__).parents[1] / "fixtures" / "models"
NAMES = sorted(path.name for path in FOLDER.iterdir() if (path / "config.json").exists())
HYBRID = "qwen3_5_moe"
# Those with norms, mixers or routers beyond Llama's and Qwen's.
NEWER = ["qwen3_5", "granite", "smollm3", "olmo3", "gemma3", "gemma3_vl", "gemma4", "gemma4_moe_vl"]
NEWER += ["gpt_oss", "deepseek_v3", "glm4_moe"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def loaded(name):
    """The model in float32 on one device. Tests share it, so they must not change it."""
    return sx.load_pretrained(FOLDER / name, dtype=np.float32)


def expected(name):
    with np.load(FOLDER / name / "expected.npz") as arrays:
        return dict(arrays)


def assert_expected_logits(model, name):
    want = expected(name)
    logits = np.asarray(model(want["tokens"]))
    np.testing.assert_allclose(logits[:, -want["logits"].shape[1] :], want["logits"], atol=5e-4)


def config_of(name):
    return json.loads((FOLDER / name / "config.json").read_text())


def tensors_in(folder):
    return {
        key: value for file in sorted(folder.glob("*.safetensors")) for key, value in load_file(file).items()
    }


def tensors_of(name):
    return tensors_in(FOLDER / name)


def written(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {key: np.ascontiguousarray(value) for key, value in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def assert_same_tensors(got, want):
    assert sorted(got) == sorted(want)
    for key, value in want.items():
        assert (got[key].dtype, got[key].shape, got[key].tobytes()) == (
            value.dtype,
            value.shape,
            value.tobytes(),
        ), key


def peer_logits(folder, tokens, *arguments):
    """What tests/models/peer.py computes for `tokens`, working in `folder`."""
    if "SHARDAX_PEERS_PYTHON" not in os.environ:
        pytest.skip("SHARDAX_PEERS_PYTHON names no Python with transformers, PEFT and mlx-lm")
    np.save(folder / "tokens.npy", tokens)
    command = [os.environ["SHARDAX_PEERS_PYTHON"], Path(__file__).with_name("peer.py"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return np.load(folder / "logits.npy")
