"""A real model, as the gguf package and PyTorch write it."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shardax as sx
from shardax.cli.prompts import Prompts
from tests.meshes import mesh_of
from tests.models.tiny import SMOLLM2

pytestmark = [pytest.mark.peers, pytest.mark.extended]

TEXT = "<|im_start|>In 1789, naïve  Parisians didn't\nknow 東京."


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if "SHARDAX_PEERS_PYTHON" not in os.environ:
        pytest.skip("SHARDAX_PEERS_PYTHON names no Python with transformers and gguf")
    folder, script = tmp_path_factory.mktemp("smollm2"), Path(__file__).with_name("write_smollm2.py")
    subprocess.run([os.environ["SHARDAX_PEERS_PYTHON"], script, SMOLLM2, TEXT], cwd=folder, check=True)
    with np.load(folder / "expected.npz") as expected:
        return folder, dict(expected)


def test_smollm2_gives_its_writers_logits_and_tokens(written):
    folder, expected = written
    for source, logits in (("dcp", "dense"), ("torch", "dense"), ("model.gguf", "gguf")):
        plan = sx.models.plan(
            sx.open(folder / source), mesh=mesh_of(x=3), layouts=sx.Axes(mlp="x"), dtype=np.float32
        )
        np.testing.assert_allclose(
            plan.load()(expected["tokens"]), expected[logits], atol=5e-3, err_msg=source
        )
    assert list(Prompts(plan.checkpoint).tokenizer.encode(TEXT).ids) == expected["tokens"][0].tolist()
    assert sx.models.plan(sx.open(folder / source)).device_bytes[0] < 1.4 * (folder / source).stat().st_size
