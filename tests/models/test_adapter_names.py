"""Adapters as PEFT and mlx-lm really name, match and lay out their modules."""

import json
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import shardax as sx
from shardax.errors import ConfigError, ExportError, UnusedSourceError
from shardax.layouts.composite import Buffer
from tests.models.test_adapter_ends import of_peft, written
from tests.models.tiny import loaded, tensors_of
from tests.nn.test_attention_layers import trained

LAYER = "model.layers.1"


def pair(name, inputs, outputs, value=1.0):
    a, b = np.full((2, inputs), value, "f"), np.ones((outputs, 2), "f")
    return {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}


def saved(model, folder, **options):
    sx.models.save_adapter(model, folder, **options)
    tensors = load_file(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    return config, {key.removeprefix("base_model.model."): value for key, value in tensors.items()}


def test_what_adapts_a_vision_tower_is_saved_again_or_merged_into_the_tower(tmp_path):
    base, module = loaded("gemma3_vl"), "encoder.layers.0.self_attn.q_proj"
    tower = tensors_of("gemma3_vl")
    (key,) = (key for key in tower if key.endswith(f"{module}.weight"))
    tensors = pair(f"vision_tower.vision_model.{module}", *tower[key].shape[::-1], 0.25)
    with pytest.raises(UnusedSourceError, match="no part of the text model"):
        sx.models.load_adapter(base, of_peft(tmp_path, tensors))
    tensors |= pair("language_model.lm_head", base.architecture.hidden, base.architecture.vocab)
    (tmp_path / "chat_template.jinja").write_text("tuned")
    model = sx.models.load_adapter(
        base, of_peft(tmp_path, tensors, alpha_pattern={module: 8}, lora_dropout=0.1)
    )
    model = jax.jit(lambda model: model)(model)
    assert model.lm_head.lora.scale == 1

    for folder in (tmp_path, tmp_path / "again"):
        config, again = saved(model, folder)
        assert again[f"model.vision_tower.{module}.lora_A.weight"].max() == 0.25
        assert f"model.vision_tower.{module}" in config["target_modules"]
        assert (config["lora_dropout"], (folder / "chat_template.jinja").read_text()) == (0.1, "tuned")
    sx.save_pretrained(sx.nn.merge_lora(sx.models.load_adapter(base, tmp_path)), tmp_path / "merged")
    want = (tower[key].astype("f") + 4 * 2 * 0.25).astype(tower[key].dtype)
    np.testing.assert_array_equal(sx.open(tmp_path / "merged")[key], want)
    assert (tmp_path / "merged" / "chat_template.jinja").read_text() == "tuned"
    sx.save_pretrained(sx.nn.without_lora(model), tmp_path / "base")
    np.testing.assert_array_equal(sx.open(tmp_path / "base")[key], tower[key])


def test_a_merged_part_for_a_tower_that_the_base_lacks_stops_the_export(tmp_path):
    base = loaded("qwen3_5_moe")
    tensors = pair("model.visual.proj", 2, 2) | pair(
        "lm_head", base.architecture.hidden, base.architecture.vocab
    )
    merged = sx.nn.merge_lora(sx.models.load_adapter(base, of_peft(tmp_path, tensors)))
    with pytest.raises(ExportError, match="model.visual.proj.weight.*`ignore`"):
        sx.save_pretrained(merged, tmp_path / "out")
    sx.save_pretrained(merged, tmp_path / "out", ignore="*.visual.*")


def test_a_fused_adapter_keeps_its_rank_through_load_and_save(tmp_path):
    inputs, outputs = tensors_of("phi3")[f"{LAYER}.self_attn.qkv_proj.weight"].shape[::-1]
    tensors = pair(f"{LAYER}.self_attn.qkv_proj", inputs, outputs)
    model = sx.models.load_adapter(loaded("phi3"), of_peft(tmp_path, tensors))
    np.testing.assert_equal(saved(model, tmp_path)[1], tensors)


@pytest.mark.parametrize(
    ("config", "target", "message"),
    [
        ({"model_type": "segformer"}, "fc", "renames the modules of 'segformer'"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "wte", "tied head"),
    ],
)
def test_what_peft_would_pass_over_is_refused(config, target, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        saved_port(config, target, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_without_its_base_prefix_gets_it_in_an_adapter_for_the_class_with_a_head(tmp_path):
    config, tensors = saved_port({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "fc", tmp_path)
    assert config["target_modules"] == ["transformer.fc"] and "transformer.fc.lora_A.weight" in tensors


def saved_port(config, target, folder):
    like = nnx.Dict(
        wte=nnx.Embed(2, 2, rngs=nnx.Rngs(0)), fc=nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    )
    source = sx.open({f"{name}.weight": np.eye(2, dtype="f") for name in ("wte", "fc")}, config=config)
    plan = sx.plan(like, source, sx.torch_rules(like))
    return saved(trained(plan.load(), target), folder, plan=plan)


def test_adapters_of_single_experts_are_stacked(tmp_path):
    base, block = loaded("mixtral"), "model.layers.0.block_sparse_moe"
    experts, hidden, width = base.layers[0].mlp.experts.up_proj.kernel.shape
    tensors = pair(f"{block}.gate", hidden, experts)
    for expert in (1, 2):
        tensors |= pair(f"{block}.experts.{expert}.w3", hidden, width, expert)
    folder = of_peft(tmp_path, tensors, alpha_pattern={"2.w3": 6})
    mlp = sx.models.load_adapter(base, folder).layers[0].mlp
    lora = mlp.experts.up_proj.lora
    assert (lora.scale * np.asarray(lora.a[...]) @ np.asarray(lora.b[...]))[:3, 0, 0].tolist() == [0, 2, 12]
    assert hasattr(mlp.gate, "lora") and not hasattr(mlp.experts.gate_proj, "lora")
    with pytest.raises(UnusedSourceError, match=f"experts.{experts}.w3"):
        sx.models.load_adapter(base, of_peft(tmp_path, pair(f"{block}.experts.{experts}.w3", hidden, width)))


def test_an_older_peft_laid_out_only_the_experts_of_gpt_oss_as_today(tmp_path):
    def load(name):
        experts, width, hidden = loaded(name).layers[0].mlp.experts.down_proj.kernel.shape
        a, b = np.ones((2 * experts, width), "f"), np.ones((hidden, 2 * experts), "f")
        tensors = {f"model.layers.0.mlp.experts.lora_{side}.weight": x for side, x in (("A", a), ("B", b))}
        folder = of_peft(tmp_path, tensors, target_parameters=["0.mlp.experts.down_proj"])
        return sx.models.load_adapter(loaded(name), folder)

    assert load("gpt_oss").layers[0].mlp.experts.down_proj.lora.a.shape[-1] == 2
    with pytest.raises(ConfigError, match="before 0.19"):
        load("mixtral")


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("glm4_moe", f"{LAYER}.mlp.shared_experts.up_proj", "shared_expert"),
        ("gemma4_moe_vl", "language_model.model.layers.1.experts.switch_glu.up_proj", "experts"),
    ],
)
def test_mlx_lm_adapts_shared_and_routed_experts(name, theirs, ours, tmp_path):
    *experts, inputs, outputs = getattr(loaded(name).layers[1].mlp, ours).up_proj.kernel.shape
    shapes = ((*experts, 2, inputs), (*experts, outputs, 2)) if experts else ((inputs, 2), (2, outputs))
    tensors = {f"{theirs}.lora_{side}": np.ones(shape, "f") for side, shape in zip("ab", shapes, strict=True)}
    folder = written(tmp_path, "adapters.safetensors", tensors, lora_parameters={"scale": 3.0})
    assert getattr(sx.models.load_adapter(loaded(name), folder).layers[1].mlp, ours).up_proj.lora.scale == 3


def test_a_whole_norm_is_as_transformers_holds_it_even_where_mlx_lm_added_its_offset(tmp_path):
    base, keys = loaded("qwen3_5_moe_mlx"), ("model.norm.weight", "model.layers.0.linear_attn.norm.weight")
    sizes = base.norm.scale.shape, base.layers[0].linear_attn.norm.scale.shape
    tensors = {key: np.full(size, 0.25, "f") for key, size in zip(keys, sizes, strict=True)}
    tensors |= pair("lm_head", base.architecture.hidden, base.architecture.vocab)
    model = sx.models.load_adapter(base, of_peft(tmp_path, tensors, modules_to_save=["norm"]))
    norms = model.norm, model.layers[0].linear_attn.norm
    assert [float(norm.offset + np.asarray(norm.scale[...])[0]) for norm in norms] == [1.25, 0.25]
    beside_a_tower = {key.replace("model.", "model.language_model."): value for key, value in tensors.items()}
    np.testing.assert_equal(saved(model, tmp_path / "again")[1], tensors | beside_a_tower)
    sx.models.load_adapter(base, tmp_path / "again")


def test_a_router_and_a_second_embedding_are_saved_under_the_names_of_their_modules(tmp_path):
    model = trained(loaded("mixtral"), "lm_head", modules_to_save="*.0.mlp.gate")
    assert saved(model, tmp_path)[0]["modules_to_save"] == ["model.layers.0.mlp.gate"]
    again = sx.models.load_adapter(loaded("mixtral"), tmp_path).layers[0].mlp.gate.kernel
    assert isinstance(again, nnx.LoRAParam)
    np.testing.assert_array_equal(again[...], model.layers[0].mlp.gate.kernel[...])

    config, tensors = saved(trained(loaded("gemma4"), "per_layer_inputs.table"), tmp_path)
    assert config["target_modules"] == ["model.embed_tokens_per_layer"]
    assert "model.embed_tokens_per_layer.lora_embedding_A" in tensors


def test_a_constant_in_a_whole_module_stays_a_constant(tmp_path):
    base = loaded("deepseek_v3")
    first = saved(trained(base, "lm_head", modules_to_save="*.1.mlp.gate"), tmp_path)
    model = sx.models.load_adapter(base, tmp_path)
    for each in (model, sx.nn.merge_lora(model), sx.nn.without_lora(model)):
        assert isinstance(each.layers[1].mlp.e_score_correction_bias, Buffer)
    np.testing.assert_equal(saved(model, tmp_path), first)


def test_dropout_that_pefts_config_cannot_hold_comes_back_all_the_same(tmp_path):
    model = trained(trained(loaded("mixtral"), "*.0.mlp.gate", dropout=0.1), "*.0.*.q_proj", dropout=0.2)
    assert saved(model, tmp_path)[0]["lora_dropout"] == 0
    saved(sx.models.load_adapter(loaded("mixtral"), tmp_path), tmp_path)
    layer = sx.models.load_adapter(loaded("mixtral"), tmp_path, rngs=nnx.Rngs(0)).layers[0]
    assert (layer.mlp.gate.lora.dropout.rate, layer.self_attn.q_proj.lora.dropout.rate) == (0.1, 0.2)


def test_a_name_that_ends_another_does_not_speak_for_it(tmp_path):
    def linear():
        return nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))

    like = nnx.Dict(fc=linear(), inner=nnx.Dict(fc=linear(), up=linear()), head=linear(), pre_head=linear())
    names = ("fc", "inner.fc", "inner.up", "head", "pre_head")
    plan = sx.plan(like, {f"{name}.weight": np.eye(2, dtype="f") for name in names}, sx.torch_rules(like))
    model = trained(plan.load(), "inner.*", modules_to_save="head")
    model = sx.nn.add_lora(model, "fc", rank=2, alpha=8, rngs=nnx.Rngs(0))
    config, tensors = saved(model, tmp_path, plan=plan)
    assert [re.match(rf"(.*\.)?({pattern})$", "inner.fc") for pattern in config["alpha_pattern"]] == [None]
    assert "pre_head.weight" in tensors  # PEFT asks for it, as its name ends in "head"
    again = sx.models.load_adapter(plan.load(), tmp_path, plan=plan)
    assert (again.fc.lora.scale, again.inner.fc.lora.scale) == (4, 1.5)
