import numpy as np
import pytest
from flax import nnx

import shardax as sx
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, assert_same_tensors, expected, tensors_in, tensors_of
from tests.processes import run_processes


def load_generate_and_save(folder):
    layout = sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp"))
    model = sx.load_pretrained(FOLDER / "llama", mesh_of(True, tp=2, fsdp=2), layout, np.float32)
    sx.save_pretrained(model, f"{folder}/model")
    sx.models.save_adapter(sx.nn.add_lora(model, "*.o_proj", rank=2, rngs=nnx.Rngs(0)), f"{folder}/adapter")
    adapted = sx.models.load_adapter(model, f"{folder}/adapter")
    return sx.generate(adapted, expected("llama")["tokens"], 6).tolist()


@pytest.mark.slow
def test_two_processes_load_generate_and_save_together(tmp_path):
    assert run_processes(load_generate_and_save, tmp_path) == [expected("llama")["greedy"].tolist()] * 2
    assert_same_tensors(tensors_in(tmp_path / "model"), tensors_of("llama"))
