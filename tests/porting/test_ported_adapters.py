import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import shardax as sx
from shardax.errors import ExportError, UnusedSourceError
from tests.nn.test_attention_layers import trained
from tests.porting.peer import in_torch
from tests.porting.test_torch_rules import FOLDER, LINEN_RENAME, RENAME, WEIGHTS, LinenZoo, X, Zoo, forward

TARGETS, SAVED = ["attn.query", "attn.value", "attn.out", "*.0.fc", "embed"], ["batch", "line"]
run = jax.jit(lambda model: forward(model, X))


@pytest.fixture(scope="module")
def plan():
    like = nnx.eval_shape(Zoo)
    return sx.plan(like, WEIGHTS, sx.torch_rules(like, RENAME))


@pytest.mark.slow
def test_adapters_take_pytorchs_names_through_the_plan_and_come_back(plan, tmp_path):
    model = trained(plan.load(), TARGETS, modules_to_save=SAVED)
    sx.models.save_adapter(model, tmp_path, plan=plan)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (sorted(config["target_modules"]), config["modules_to_save"]) == (
        ["attn", "blocks.0.1", "embed"],
        SAVED,
    )
    stored = load_file(tmp_path / "adapter_model.safetensors")
    np.testing.assert_array_equal(stored["base_model.model.line.weight"], model.line.kernel[...].T)
    again = sx.models.load_adapter(plan.load(), tmp_path, plan=plan)
    assert again.attn.value.lora.a.shape == (8, 2) and not hasattr(again.attn.key, "lora")
    np.testing.assert_allclose(run(again), run(model), atol=1e-6)
    with pytest.raises(UnusedSourceError, match="pass `plan=`"):
        sx.models.load_adapter(plan.load(), tmp_path)


def test_what_peft_could_not_apply_is_not_saved(plan, tmp_path):
    with pytest.raises(ExportError, match="cross.key has an adapter"):
        sx.models.save_adapter(trained(plan.load(), "cross.key"), tmp_path, plan=plan)
    with pytest.raises(ExportError, match="Pass `plan=`"):
        sx.models.save_adapter(trained(plan.load(), "embed", modules_to_save="line"), tmp_path)


def test_a_stack_of_layers_and_a_layer_of_joined_ones_are_parted(tmp_path):
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype),
        nnx.eval_shape(lambda: nnx.Dict(both=nnx.Linear(4, 5, use_bias=False, rngs=nnx.Rngs(0)))),
    )
    stored = {
        f"h.{i}.{name}.weight": np.zeros((n, 4), "f") for i in range(2) for name, n in (("a", 2), ("b", 3))
    }
    plan = sx.plan(like, stored, sx.torch_rules(like, {"both": "h.{i}.a+b"}))
    model = trained(plan.load(), "both")
    sx.models.save_adapter(model, tmp_path, plan=plan)
    want, saved = sx.nn.merge_lora(model).both.kernel[...], load_file(tmp_path / "adapter_model.safetensors")
    a, b = (saved[f"base_model.model.h.1.b.lora_{side}.weight"] for side in "AB")
    np.testing.assert_allclose(1.5 * (b @ a).T, want[1, :, 2:], atol=1e-7)
    again = sx.models.load_adapter(plan.load(), tmp_path, plan=plan)
    assert again.both.lora.a.shape == (2, 4, 2)
    np.testing.assert_allclose(sx.nn.merge_lora(again).both.kernel[...], want, atol=1e-7)


@pytest.mark.peers
@pytest.mark.extended
def test_peft_gives_the_outputs_of_a_linen_models_adapter_and_hands_it_back(tmp_path):
    def make():
        return LinenZoo().init(jax.random.key(0), X)

    plan = sx.plan(make, WEIGHTS, sx.torch_rules(make, LINEN_RENAME))
    variables = trained(plan.load(), [*TARGETS[:3], "blocks_0.fc", "embed"], modules_to_save=SAVED)
    sx.models.save_adapter(variables, tmp_path / "ours", plan=plan)
    want = in_torch(tmp_path, "adapted_zoo", FOLDER, "ours")
    assert np.abs(want - LinenZoo().apply(plan.load(), X)).max() > 0.01
    for adapted in (variables, sx.models.load_adapter(plan.load(), tmp_path / "theirs", plan=plan)):
        np.testing.assert_allclose(LinenZoo().apply(adapted, X), want, atol=1e-5)
