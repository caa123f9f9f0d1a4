"""Families that are made of other families' layers, against transformers."""

import numpy as np
import pytest

import shardax as sx
from shardax.errors import ConfigError
from tests.models import tiny
from tests.models.test_adapters import trained

NAMES = sorted(f"relatives/{path.name}" for path in (tiny.FOLDER / "relatives").iterdir())
WITH_TOWERS = [name for name in NAMES if "text_config" in tiny.config_of(name)]
TOWERS = ["*vis*", "*projector*"]


def without_towers(name, folder):
    stored = sx.open(tiny.FOLDER / name)
    globs = [glob for glob in TOWERS if any(glob.strip("*") in key for key in stored)]
    sx.save_pretrained(tiny.loaded(name), folder, ignore=globs)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_transformers_and_the_export_is_the_source(name, tmp_path):
    tiny.assert_expected_logits(tiny.loaded(name), name)
    sx.save_pretrained(sx.load_pretrained(tiny.FOLDER / name), tmp_path)
    published = {
        key.replace("model.blocks.", "model.layers."): value for key, value in tiny.tensors_of(name).items()
    }
    tiny.assert_same_tensors(tiny.tensors_in(tmp_path), published)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if "ministral" in n else pytest.mark.extended) for n in NAMES]
)
def test_greedy_tokens_are_those_of_transformers(name):
    want = tiny.expected(name)
    np.testing.assert_array_equal(sx.generate(tiny.loaded(name), want["tokens"], 6), want["greedy"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if "moe" in n else pytest.mark.extended) for n in WITH_TOWERS]
)
def test_without_its_tower_a_model_is_saved_as_a_text_model_that_computes_the_same(name, tmp_path):
    without_towers(name, tmp_path)
    again = sx.load_pretrained(tmp_path, dtype=np.float32)
    assert again.origin.config["architectures"][0].endswith("ForCausalLM")
    assert (again.architecture, again.origin.form.inputs_first) == (tiny.loaded(name).architecture, False)
    tiny.assert_expected_logits(again, name)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", ["relatives/qwen3_vl_moe", "relatives/ministral3"])
def test_transformers_runs_the_text_model(name, tmp_path):
    without_towers(name, tmp_path / "model")
    tiny.assert_expected_logits(lambda tokens: tiny.peer_logits(tmp_path, tokens, "torch", "model"), name)


@pytest.mark.peers
@pytest.mark.extended
def test_peft_runs_an_adapter_of_minimax(tmp_path):
    name = "relatives/minimax_m2"
    model = trained(tiny.loaded(name), "*.q_proj", "*.experts.*")
    sx.models.save_adapter(model, tmp_path / "adapter")
    tokens = tiny.expected(name)["tokens"]
    theirs = tiny.peer_logits(tmp_path, tokens, "torch", tiny.FOLDER / name, "adapter")
    np.testing.assert_allclose(model(tokens), theirs, atol=1e-3)


def test_fused_experts_are_read_with_their_inputs_first_or_last():
    name = "relatives/qwen3_vl_moe"
    tensors = tiny.tensors_of(name)
    turned = {key: value.swapaxes(1, 2) if ".experts." in key else value for key, value in tensors.items()}
    plans = [sx.models.plan(sx.open(own, config=tiny.config_of(name))) for own in (tensors, turned)]
    assert {plan.abstract().origin.form.inputs_first for plan in plans} == {False, True}
    for path in ("gate_proj", "up_proj", "down_proj"):
        np.testing.assert_array_equal(
            *(plan[f"layers.0.mlp.experts.{path}.kernel"].views[0] for plan in plans)
        )


def test_kimi_k2_is_a_deepseek_v3():
    config = tiny.config_of("deepseek_v3")
    kimi = sx.models.abstract(config | {"model_type": "kimi_k2"})
    assert kimi.architecture == sx.models.abstract(config).architecture


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("minimax_m2", {"scoring_func": "softmax"}),
        ("minimax_m2", {"use_qk_norm": False}),
        ("mistral3", {"model_type": "mistral4"}),
        ("qwen3_vl_moe", {"norm_topk_prob": False}),
    ],
)
def test_a_setting_that_transformers_lacks_is_refused(name, setting):
    config = tiny.config_of(f"relatives/{name}")
    config.get("text_config", config).update(setting)
    with pytest.raises(ConfigError, match=next(iter(setting))):
        sx.models.abstract(config)
