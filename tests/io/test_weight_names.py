"""The file names of transformers, diffusers and PEFT, when reading and when writing."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shardax as sx
from shardax import errors
from shardax.errors import CheckpointError
from tests.cli.test_commands import run
from tests.files import numbered, saved

FIXTURES = Path(__file__).parents[1] / "fixtures"
W = numbered(4, 2)
UNET = "diffusion_pytorch_model"


def first_of(source, **options):
    return float(sx.open(source, **options)["w"].load()[0, 0])


def test_a_variant_is_taken_only_when_it_is_asked_for_or_is_all_there_is(tmp_path):
    saved(tmp_path, {"w": W + 1}, f"{UNET}.fp16.safetensors")
    assert first_of(tmp_path) == 2
    saved(tmp_path, {"w": W}, f"{UNET}.safetensors")
    assert (first_of(tmp_path), first_of(tmp_path, variant="fp16")) == (1, 2)
    with pytest.raises(CheckpointError, match=f"no variant 'bf16'.*{UNET}.fp16"):
        sx.open(tmp_path, variant="bf16")


def test_the_folder_that_holds_a_variant_is_named(tmp_path):
    for name in ("llama-Q4_K_M", "llama-Q8_0"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}-00001-of-00002.gguf").touch()
    with pytest.raises(CheckpointError, match=f"as {tmp_path}/llama-Q8_0"):
        sx.open(tmp_path, variant="Q8_0")


def test_a_pipeline_names_its_components(tmp_path):
    saved(tmp_path / "unet", {"w": W}, f"{UNET}.safetensors")
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(CheckpointError, match=f"Open one of them, as {tmp_path}/unet"):
        sx.open(tmp_path)


def test_what_lies_beside_the_weights_is_not_taken_for_them(tmp_path):
    shutil.copytree(FIXTURES / "containers/fsdp2", tmp_path / "actor")
    for name in ("training_args.bin", "scheduler.pt", "rng_state_0.pth"):
        shutil.copy(FIXTURES / "containers/legacy.pth", tmp_path / name)
    with pytest.raises(CheckpointError, match=f"as {tmp_path}/actor"):
        sx.open(tmp_path)
    shutil.copy(FIXTURES / "gguf/llama.gguf", tmp_path / "llama-F16.gguf")
    shutil.copy(FIXTURES / "gguf/blocks.gguf", tmp_path / "mmproj-F16.gguf")
    assert "token_embd.weight" in sx.open(tmp_path).keys() & sx.open(tmp_path, variant="F16").keys()
    assert "Q4_0" in sx.open(tmp_path / "mmproj-F16.gguf")
    shutil.copy(FIXTURES / "gguf/llama.gguf", tmp_path / "llama-Q8_0.gguf")
    with pytest.raises(CheckpointError, match="several.*F16.*Q8_0.*actor/"):
        sx.open(tmp_path)


def test_an_index_whose_shards_transformers_deleted_is_passed_over(tmp_path):
    index = {"weight_map": {"w": "model-00001-of-00002.safetensors"}}
    (saved(tmp_path, {"w": W}) / "model.safetensors.index.json").write_text(json.dumps(index))
    assert first_of(tmp_path) == 1


@pytest.mark.parametrize(
    ("weights", "side"),
    [
        ("model.fp16.safetensors", "preprocessor_config.json"),
        ("adapter_model.safetensors", "adapter_config.json"),
        (f"{UNET}.safetensors", "config.json"),
    ],
)
def test_a_conversion_and_an_export_in_place_keep_the_names(tmp_path, weights, side):
    (saved(tmp_path / "a", {"w": W}, weights) / side).write_text("{}")
    run("convert", tmp_path / "a", tmp_path / "b", "--dtype", "bfloat16")
    assert {weights, side} <= set(os.listdir(tmp_path / "b"))
    plan = sx.plan({"w": W}, tmp_path / "a")
    plan.export({"w": 2 * plan.load()["w"]}, tmp_path / "a")
    assert first_of(tmp_path / "a" / weights) == 2


@pytest.mark.parametrize(
    "name",
    ["model.fp16.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "consolidated.safetensors"],
)
def test_an_export_refuses_to_leave_older_weights_beside_it(tmp_path, name):
    saved(tmp_path, {"w": W}, name)
    with pytest.raises(errors.ExportError, match=f"also holds {name}"):
        sx.export({"w": W + 1}, tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_a_folders_own_weights_are_converted_in_place_beside_its_variants(tmp_path):
    saved(tmp_path, {"w": W}, "model.fp16.safetensors")
    sx.export(saved(tmp_path, {"w": W}), tmp_path, dtype="bfloat16")
    assert sx.open(tmp_path)["w"].dtype.name == "bfloat16"


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors", "out.NPZ"])
def test_convert_refuses_a_suffix_that_it_does_not_write(tmp_path, name):
    assert "Leave the suffix out" in run(
        "convert", saved(tmp_path / "a", {"w": W}), tmp_path / name, status=2
    )
    assert os.listdir(tmp_path) == ["a"]


DIFFUSERS = """
import sys, diffusers, numpy, torch
if sys.argv[1] == "write":
    torch.manual_seed(0)
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[8])
    model = diffusers.UNet2DModel(**blocks, layers_per_block=1, norm_num_groups=2)
    model.save_pretrained("whole")
    model.save_pretrained("sharded", variant="fp16", max_shard_size=20_000)
else:
    for name, variant in (("whole", None), ("sharded", "fp16")):
        found = diffusers.UNet2DModel.from_pretrained(name, variant=variant).state_dict()
        numpy.savez(name, **{key: value.numpy() for key, value in found.items()})
"""


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.skipif(
    "SHARDAX_PEERS_PYTHON" not in os.environ, reason="needs SHARDAX_PEERS_PYTHON, with diffusers"
)
def test_diffusers_reads_what_was_exported_over_its_own_files(tmp_path):
    command = [os.environ["SHARDAX_PEERS_PYTHON"], "-c", DIFFUSERS]
    subprocess.run([*command, "write"], cwd=tmp_path, check=True)
    tuned = {key: np.asarray(view.load()) + 1 for key, view in sx.open(tmp_path / "whole").items()}
    for name, shard_bytes in (("whole", 1 << 30), ("sharded", 30_000)):
        sx.plan(tuned, tmp_path / name).export(tuned, tmp_path / name, shard_bytes=shard_bytes)
    subprocess.run([*command, "read"], cwd=tmp_path, check=True)
    for name in ("whole", "sharded"):
        with np.load(tmp_path / f"{name}.npz") as found:
            np.testing.assert_equal(dict(found), tuned)
