import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh

import shardax as sx
from shardax.errors import ConfigError
from shardax.models.blank_headers import headers_of
from shardax.models.families import catalog
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, NAMES, config_of, expected, loaded, tensors_of, written


def test_a_description_comes_from_the_headers_alone():
    checkpoint = sx.open(FOLDER / "qwen3_5_moe_mlx")
    description = sx.models.describe(checkpoint)
    assert [type(layer.mixer) for layer in description.architecture.layers] == [
        sx.models.DeltaNet,
        sx.models.Attention,
    ]
    assert (description.form.prefix, description.form.experts) == ("language_model.model.", "stacked")
    assert description.formats["language_model.model.layers.0.mlp.gate.weight"] == sx.Affine(
        bits=8, group_size=32
    )
    assert "1 × DeltaNet" in repr(description)
    assert checkpoint.bytes_read == 0


def test_one_layer_may_have_other_bits_and_another_may_be_dense():
    plan = sx.models.plan(sx.open(FOLDER / "llama_mlx"))
    paths = ("0.self_attn.o_proj", "1.self_attn.o_proj", "1.mlp.up_proj")
    assert [getattr(plan[f"layers.{path}.kernel"].format, "bits", None) for path in paths] == [6, 4, None]


def test_a_plan_takes_the_boundary_and_then_each_layer_in_order():
    checkpoint = headers_of(sx.models.abstract(config_of("llama") | {"num_hidden_layers": 12}))
    paths = list(sx.models.plan(checkpoint))
    assert paths[:3] == ["embed_tokens.embedding", "lm_head.kernel", "norm.scale"]
    assert [int(path.split(".")[1]) for path in paths[3::9]] == list(range(12))


def test_a_plan_for_absent_devices_shows_what_is_replicated():
    checkpoint = sx.open(FOLDER / "mixtral")
    mesh, layout = AbstractMesh((4, 4), ("tp", "ep")), sx.Axes(vocab="tp", mlp="tp", experts="ep")
    plan = sx.models.plan(checkpoint, mesh=mesh, layouts=layout)
    assert {path: entry.uncut for path, entry in plan.items() if entry.uncut} == {
        "embed_tokens.embedding": ("vocab",),
        "lm_head.kernel": ("vocab",),
    }
    each = sum(
        value.nbytes // (16 if ".experts." in key else 1) for key, value in tensors_of("mixtral").items()
    )
    assert plan.device_bytes == (each,) * 16
    assert checkpoint.bytes_read == 0


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith(("_mlx", "_vl"))])
def test_a_config_alone_gives_the_tensors_that_transformers_writes(name):
    headers = headers_of(sx.models.abstract(config_of(name)))
    want = {key: (value.shape, value.dtype) for key, value in tensors_of(name).items()}
    want |= {key: (shape, np.float32) for key, (shape, _) in want.items() if "correction_bias" in key}
    assert {key: (view.shape, view.dtype) for key, view in headers.items()} == want


def test_a_model_made_from_a_config_is_saved_and_loaded_back(tmp_path):
    config = config_of("llama") | {"num_hidden_layers": 1}
    model = sx.models.create(config, seed=3, mesh=mesh_of(fsdp=3), layouts=sx.Flat("fsdp"))
    assert model.dtype == jnp.bfloat16 and model.norm.scale.get_raw_value().buffer.shape == (33,)
    assert nnx.graphdef(sx.unshard(model)) == nnx.graphdef(sx.models.abstract(config))
    sx.save_pretrained(model, tmp_path)
    for got, want in zip(
        *map(jax.tree.leaves, (sx.load_pretrained(tmp_path), sx.unshard(model))), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)


def test_an_abstract_model_may_be_quantized():
    like = sx.models.abstract(config_of("llama"), quantize={"lm_head": sx.Int8()})
    assert like.lm_head.kernel.get_value().words.shape == (8, 101)


def test_a_registered_family_brings_its_own_settings_and_names(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_FAMILIES", dict(catalog._FAMILIES))
    llama = sx.models.registered("llama")
    mine = sx.models.Family(
        lambda settings: dataclasses.replace(
            llama.read(settings), logit_divisor=settings.number("logits_scaling")
        ),
        lambda architecture, form: {**llama.rules(architecture, form), "norm.scale": sx.key("last")},
    )
    sx.models.register("mine", mine)
    tensors, tokens = tensors_of("llama"), expected("llama")["tokens"]
    tensors["last"] = tensors.pop("model.norm.weight")
    folder = written(tmp_path, config_of("llama") | {"model_type": "mine", "logits_scaling": 4}, tensors)
    np.testing.assert_allclose(
        sx.load_pretrained(folder, dtype=np.float32)(tokens), loaded("llama")(tokens) / 4, atol=1e-6
    )
    with pytest.raises(ConfigError, match="registered already"):
        sx.models.register("llama", mine)


def test_a_name_in_place_of_an_open_checkpoint_is_explained():
    with pytest.raises(ConfigError, match=r"sx\.open"):
        sx.models.plan("some/model")


def test_a_head_of_its_own_is_exported_as_such_where_the_family_ties_by_default(tmp_path):
    config, tensors = config_of("gemma3_vl"), tensors_of("gemma3_vl")
    for level in (config, config["text_config"]):
        del level["tie_word_embeddings"]
    table = next(key for key in tensors if key.endswith("model.embed_tokens.weight"))
    tensors = {key: value for key, value in tensors.items() if "vision" not in key and "modal" not in key}
    tensors[table.replace("model.embed_tokens", "lm_head")] = -tensors[table]
    with pytest.warns(sx.errors.ShardaxWarning, match="not tied"):
        model = sx.load_pretrained(written(tmp_path / "source", config, tensors))
    sx.save_pretrained(model, tmp_path / "export")
    exported = sx.open(tmp_path / "export").config
    for level in (exported, exported["text_config"]):
        assert level.get("tie_word_embeddings") is False
