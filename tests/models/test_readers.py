"""transformers and PEFT load what is written of every family, and compute what shardax does."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shardax as sx
from tests.models.test_adapters import trained
from tests.models.test_families import in_mxfp4
from tests.models.tiny import FOLDER, NAMES, config_of, expected, loaded, tensors_of

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif("SHARDAX_PEERS_PYTHON" not in os.environ, reason="needs SHARDAX_PEERS_PYTHON"),
    pytest.mark.filterwarnings("ignore:.*are written dense"),
]
FAMILIES = [name for name in NAMES if not name.endswith("_mlx")]
ONLY_DENSE_EXPERTS = ("gpt_oss", "gemma4_moe_vl", "granitemoe")
TOKENS = expected("llama")["tokens"]


def assert_read_alike(folder, jobs):
    """`jobs` maps a name to our model, the folder that holds it or its base, and its adapter's or None."""
    np.save(folder / "tokens.npy", TOKENS)
    (folder / "jobs.json").write_text(json.dumps({name: job[1:] for name, job in jobs.items()}, default=str))
    command = [os.environ["SHARDAX_PEERS_PYTHON"], Path(__file__).with_name("readers.py")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    faults = {path.stem: path.read_text() for path in folder.glob("*.error")}
    for name in jobs.keys() - faults.keys():
        if not (gap := np.abs(np.load(folder / f"{name}.npy") - jobs[name][0](TOKENS)).max()) < 2e-3:
            faults[name] = f"the logits differ by {gap}"
    assert not faults, json.dumps(faults, indent=1)


def exported(folder, name, model, **options):
    sx.save_pretrained(model, folder / name, **options)
    return {name: (model, folder / name, None)}


def test_each_family_dense_and_with_an_adapter(tmp_path):
    jobs = {}
    for name in FAMILIES:
        model = trained(loaded(name), "layers.*")
        sx.models.save_adapter(model, tmp_path / f"{name}-adapter")
        merged = sx.nn.merge_lora(model)
        jobs[f"{name}-adapter"] = (merged, FOLDER / name, tmp_path / f"{name}-adapter")
        jobs |= exported(tmp_path, name, merged)
    jobs["text-adapter"] = jobs["qwen3_5_moe_vl-adapter"]
    assert_read_alike(tmp_path, jobs)


def test_each_family_in_4_bits(tmp_path):
    jobs = {}
    for name in FAMILIES:
        wide = {
            key: value.astype(np.float32) for key, value in tensors_of(name).items()
        }  # for float32 scales
        formats = {"*.experts.*": None} if name in ONLY_DENSE_EXPERTS else {}
        model = sx.load_pretrained(
            sx.open(wide, config=config_of(name)), quantize=formats | {"all-layers": sx.Int4(8)}
        )
        sx.save_pretrained(model, tmp_path / name)
        sx.export(tmp_path / name, tmp_path / "dense", dequantize=True)
        jobs[name] = (sx.load_pretrained(tmp_path / "dense"), tmp_path / name, None)
        assert any(view.format for view in sx.open(tmp_path / name).values())
    for name, format in {"fp8": sx.FP8(), "zero-points": sx.Integer(4, 8, symmetric=False)}.items():
        jobs |= exported(tmp_path, name, sx.quantize(loaded("llama"), format))
    assert_read_alike(tmp_path, jobs)


@pytest.mark.extended
def test_models_that_changed_their_form(tmp_path):
    mxfp4 = sx.load_pretrained(in_mxfp4(tmp_path / "mxfp4")[0], dtype=np.float32)
    jobs = exported(tmp_path, "partly-merged", sx.nn.merge_lora(trained(mxfp4, "layers.1.mlp.experts.*")))
    packed = sx.quantize(loaded("qwen3_moe"), sx.Int8())
    jobs |= exported(tmp_path, "merged-queries", sx.nn.merge_lora(trained(packed, "*.q_proj")))
    for name in FAMILIES:
        jobs |= exported(tmp_path, f"{name}-created", sx.models.create(config_of(name), dtype=np.float32))
    towers = ["vision_tower.*", "multi_modal_projector.*"]
    jobs |= exported(tmp_path, "text", sx.quantize(loaded("gemma3_vl"), sx.Int8()), ignore=towers)
    assert_read_alike(tmp_path, jobs)
