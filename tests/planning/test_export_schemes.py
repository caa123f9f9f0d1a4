import re

import numpy as np
import pytest

import shardax as sx
from shardax.errors import ConfigError, ExportError, FormatError, ShardaxWarning

WEIGHT = np.random.default_rng(0).normal(size=(8, 128)).astype(np.float32)


def source(model_type, *modules):
    return sx.open({f"{module}.weight": WEIGHT for module in modules}, config={"model_type": model_type})


def settings(folder):
    return sx.open(folder).config["quantization_config"]


def test_int4_goes_out_as_compressed_tensors_and_comes_back_dense_on_request(tmp_path):
    sx.export(source("llama", "fc"), tmp_path / "packed", quantize=sx.Int4(32))
    assert settings(tmp_path / "packed")["config_groups"]["group_0"]["weights"]["num_bits"] == 4
    view = sx.open(tmp_path / "packed")["fc.weight"]
    with pytest.raises(FormatError, match="sx.dequantize"):
        np.asarray(view)
    sx.export(tmp_path / "packed", tmp_path / "dense", dequantize=True)
    np.testing.assert_array_equal(sx.open(tmp_path / "dense")["fc.weight"], sx.dequantize(view.load()))
    assert "quantization_config" not in sx.open(tmp_path / "dense").config


def test_a_chosen_scheme_repacks_another_without_loss(tmp_path):
    tensors = {
        "fc.qweight": np.random.default_rng(0).integers(-(2**31), 2**31, (8, 8), np.int32),
        "fc.qzeros": np.full((2, 1), 0x77777777, np.int32),
        "fc.scales": WEIGHT[:2, :8].astype(np.float16),
    }
    gptq = sx.open(tensors, format={"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True})
    sx.export(gptq, tmp_path, scheme="compressed-tensors")
    assert settings(tmp_path)["quant_method"] == "compressed-tensors"
    np.testing.assert_array_equal(*(sx.dequantize(c["fc.weight"].load()) for c in (sx.open(tmp_path), gptq)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": sx.Affine(), "scheme": "compressed-tensors"}, ExportError, "stores Int4 and Int8"),
        ({"scheme": "gguf"}, ConfigError, "`scheme` is one of"),
        ({"quantize": sx.Int8(), "dequantize": True}, ConfigError, "takes no `quantize`"),
    ],
)
def test_a_scheme_that_cannot_hold_the_weights_is_refused(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        sx.export(source("llama", "fc"), tmp_path, **options)


def test_modules_are_named_as_transformers_renames_them(tmp_path):
    sx.export(source("vit", "vit.encoder.layer.0.output.dense"), tmp_path, quantize=sx.Int8())
    (target,) = settings(tmp_path)["config_groups"]["group_0"]["targets"]
    assert re.match(target.removeprefix("re:"), "vit.layers.0.mlp.fc2")
    assert sx.open(tmp_path)["vit.encoder.layer.0.output.dense.weight"].format == sx.Int8()


def formats_found(folder, module):
    """The bits of each group whose targets match, as compressed-tensors matches them."""
    return [
        group["weights"]["num_bits"]
        for group in settings(folder)["config_groups"].values()
        if any(re.match(t[3:], module) if t.startswith("re:") else t == module for t in group["targets"])
    ]


def test_modules_are_found_with_and_without_the_prefix_of_the_base_model(tmp_path):
    modules = [f"bert.layer.{i}.{name}" for i in (1, 2, 10) for name in ("a", "b")]
    formats = {"*.1.a": None, "*.b": sx.Int8(), "*": sx.Int4(32)}
    sx.export(source("bert", *modules), tmp_path, quantize=formats)
    for prefix in ("", "bert.", "model.bert."):
        found = [formats_found(tmp_path, prefix + module.removeprefix("bert.")) for module in modules]
        assert found == [[], [8], [4], [8], [4], [8]]
    assert formats_found(tmp_path, "bert.layer.2.a.inner") == formats_found(tmp_path, "bert.layer.3.a") == []


def test_a_module_that_two_patterns_match_keeps_its_own_format(tmp_path):
    sx.export(source("bert", "fc", "z.fc"), tmp_path, quantize={"z.fc": sx.Int8(), "*": sx.Int4(32)})
    assert [sx.open(tmp_path)[key].format for key in ("fc.weight", "z.fc.weight")] == [sx.Int4(32), sx.Int8()]


def test_transformers_can_tell_the_format_of_the_experts(tmp_path):
    checkpoint = source("deepseek_v3", "mlp.shared_experts.up", "mlp.experts.0.up", "mlp.experts.1.up")
    sx.export(checkpoint, tmp_path, quantize={"*.experts.*": sx.Int8(), "*": sx.Int4(32)})
    groups = settings(tmp_path)["config_groups"].values()
    chosen = [g for g in groups if any(t.startswith("re:") and "experts" in t for t in g["targets"])]
    assert [group["weights"]["num_bits"] for group in chosen] == [8]
    assert formats_found(tmp_path, "mlp.shared_experts.up") == [4]
    checkpoint = source("deepseek_v3", "a.experts.0.up", "b.experts.0.up")
    with pytest.raises(ExportError, match="all experts in one width"):
        sx.export(checkpoint, tmp_path, quantize={"a.*": sx.Int8(), "*": sx.Int4(32)})


def test_a_tied_head_that_is_stored_too_is_written_dense(tmp_path):
    def head_format(tied):
        config = {"model_type": "qwen3", "tie_word_embeddings": tied}
        checkpoint = sx.open({"fc.weight": WEIGHT, "lm_head.weight": WEIGHT}, config=config)
        sx.export(checkpoint, tmp_path, quantize=sx.Int4(32))
        return sx.open(tmp_path)["lm_head.weight"].format

    assert head_format(False) == sx.Int4(32)
    with pytest.warns(ShardaxWarning, match="lm_head.weight', are written dense"):
        assert head_format(True) is None


def test_where_its_renames_are_unknown_layers_go_by_class_or_not_at_all(tmp_path):
    checkpoint = source("segformer", "block.0.a", "block.0.b", "classifier")
    sx.export(checkpoint, tmp_path / "all", quantize={"classifier": None, "*": sx.Int8()})
    assert settings(tmp_path / "all")["config_groups"]["group_0"]["targets"] == ["Linear"]
    assert sx.open(tmp_path / "all")["block.0.a.weight"].format == sx.Int8()
    with pytest.raises(ExportError, match="renames the modules of 'segformer'.*a dense block.0.b"):
        sx.export(checkpoint, tmp_path / "some", quantize={"*.a": sx.Int8()})
    assert not (tmp_path / "some").exists()


def test_what_transformers_cannot_unpack_is_written_dense(tmp_path):
    with pytest.warns(ShardaxWarning, match="c_attn.weight', are written dense"):
        sx.export(source("gpt2", "h.0.attn.c_attn", "h.0.q_norm", "wte"), tmp_path, quantize=sx.Int8())
    assert sx.open(tmp_path)["h.0.q_norm.weight"].format is None
    np.testing.assert_array_equal(sx.open(tmp_path)["h.0.attn.c_attn.weight"], WEIGHT)
    assert sx.open(tmp_path)["wte.weight"].format is None


@pytest.mark.parametrize(
    ("model_type", "modules", "dense"),
    [
        ("llama", ("a.q_proj", "a.k_proj", "a.v_proj"), "a.q_proj"),
        ("llama", ("mlp.gate_proj", "mlp.up_proj"), "mlp.up_proj"),
        ("deepseek_v3", ("a.q_a_proj", "a.kv_a_proj_with_mqa"), "a.q_a_proj"),
        ("qwen3_5_text", ("a.in_proj_qkv", "a.in_proj_z"), "a.in_proj_z"),
        ("mixtral", ("a.experts.0.w1", "a.experts.0.w2", "a.experts.1.w1"), "a.experts.1.w1"),
    ],
)
def test_weights_that_vllm_joins_get_one_format(model_type, modules, dense, tmp_path):
    with pytest.warns(ShardaxWarning, match="written dense"):
        sx.export(
            source(model_type, *modules, "a.o_proj"), tmp_path, quantize={dense: None, "*": sx.Int4(32)}
        )
    assert [key for key, view in sx.open(tmp_path).items() if view.format] == ["a.o_proj.weight"]


@pytest.mark.parametrize(
    ("model_type", "module"),
    [("qwen3_next", "a.shared_expert_gate"), ("qwen3_next", "lm_head"), ("gemma4_text", "a.router.proj")],
)
def test_what_vllm_builds_dense_is_written_dense(model_type, module, tmp_path):
    tensors = {f"{name}.weight": WEIGHT for name in (module, "a.experts.0.up_proj")}
    checkpoint = sx.open(tensors, config={"model_type": model_type, "tie_word_embeddings": False})
    with pytest.warns(ShardaxWarning, match=f"{module}.weight', are written dense"):
        sx.export(checkpoint, tmp_path, quantize=sx.Int4(32))


def test_the_config_has_the_names_that_vllm_asks_for_and_no_tensor_has(tmp_path):
    modules = [f"a.experts.0.w{number}" for number in (1, 2, 3)]
    sx.export(source("mixtral", *modules, "a.q_proj", "a.k_proj"), tmp_path, quantize=sx.Int4(32))
    for module in (*modules, "a.experts.0.gate_proj", "a.experts.0.down_proj", "a.v_proj"):
        assert formats_found(tmp_path, module) == [4]


def test_experts_with_zero_points_are_written_dense(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {}
    for module in ("a.experts.0.up_proj", "a.o_proj"):
        tensors[f"{module}.qweight"] = rng.integers(-(2**31), 2**31, (64, 1), np.int32)
        tensors[f"{module}.qzeros"] = rng.integers(-(2**31), 2**31, (2, 1), np.int32)
        tensors[f"{module}.scales"] = WEIGHT[:2, :8].astype(np.float16)
    config = {
        "model_type": "qwen3_moe",
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32},
    }
    with pytest.warns(ShardaxWarning, match="experts.0.up_proj.weight', are written dense"):
        sx.export(sx.open(tensors, config=config), tmp_path, scheme="compressed-tensors")
    assert sx.open(tmp_path)["a.o_proj.weight"].format.has_offsets
