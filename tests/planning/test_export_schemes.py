import re

import numpy as np
import pytest

import shardax as sx
from shardax.errors import ConfigError, ExportError, FormatError, ShardaxWarning
from tests.models.tiny import expected, loaded, peer_logits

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
    with pytest.raises(ExportError, match="all experts in one width"):
        sx.export(checkpoint, tmp_path, quantize={"*.experts.0.*": sx.Int8(), "*": sx.Int4(32)})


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
    assert sx.open(tmp_path)["wte.weight"].format == sx.Int8()


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:.*(are written dense|left out of)")
@pytest.mark.parametrize("name", ["llama_tied", "llama", "mixtral", "granitemoe", "qwen3_5_moe_vl"])
def test_transformers_gives_the_logits_of_a_4_bit_export(name, tmp_path):
    model, tokens = sx.quantize(loaded(name), sx.Int4(16)), expected(name)["tokens"]
    sx.save_pretrained(model, tmp_path / "out", scheme="compressed-tensors")
    np.testing.assert_allclose(peer_logits(tmp_path, tokens, "torch", "out"), model(tokens), atol=2e-3)
