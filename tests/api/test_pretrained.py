import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError, ExportError, MismatchError, MissingSourceError, ShardaxWarning
from shardax.models.blank_headers import headers_of
from tests.meshes import mesh_of
from tests.models.tiny import (
    FOLDER,
    HYBRID,
    NAMES,
    SMOLLM2,
    assert_expected_logits,
    assert_same_tensors,
    config_of,
    expected,
    loaded,
    peer_logits,
    tensors_in,
    tensors_of,
    written,
)

pytestmark = pytest.mark.slow

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
AFFINE = sx.Affine(bits=4, group_size=32)


def load(folder, **options):
    return sx.load_pretrained(folder, dtype=np.float32, **options)


def assert_same_weights(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_flat_model_is_saved_bit_for_bit(name, tmp_path):
    model = sx.load_pretrained(FOLDER / name, mesh=mesh_of(fsdp=3), layouts=sx.Flat("fsdp"))
    assert model.dtype == jnp.bfloat16
    assert sx.save_pretrained(model, tmp_path) == ()
    assert_same_tensors(tensors_in(tmp_path), tensors_of(name))
    assert saved_config(tmp_path) == config_of(name)


def test_tokenizer_files_are_saved_even_if_the_source_is_gone(tmp_path):
    source = shutil.copytree(FOLDER / "llama", tmp_path / "source")
    (source / "tokenizer.json").write_text("{ }")
    model = sx.load_pretrained(source)
    shutil.rmtree(source)
    sx.save_pretrained(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{ }"
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_of("llama"))


def test_two_loads_have_equal_graphs_wherever_their_files_are(tmp_path):
    first, second = loaded("llama"), load(shutil.copytree(FOLDER / "llama", tmp_path / "copy"))
    assert nnx.graphdef(first) == nnx.graphdef(second) and hash(nnx.graphdef(first)) == hash(
        nnx.graphdef(second)
    )
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert nnx.graphdef(sx.models.abstract(sx.open(FOLDER / "llama"), dtype=np.float32)) == nnx.graphdef(
        first
    )


def test_saving_never_rounds_unless_asked_to(tmp_path):
    model = nnx.clone(loaded("llama"))
    sx.save_pretrained(model, tmp_path)
    assert_same_tensors(tensors_in(tmp_path), tensors_of("llama"))
    model.norm.scale[...] += 1e-4
    sx.save_pretrained(model, tmp_path)
    assert_same_weights(sx.load_pretrained(tmp_path), model)
    assert saved_config(tmp_path)["dtype"] == "float32"
    sx.save_pretrained(model, tmp_path, dtype="float16")
    assert {tensor.dtype for tensor in tensors_in(tmp_path).values()} == {np.dtype("float16")}


def test_a_restored_model_is_saved_in_the_form_of_its_source(tmp_path):
    sx.save(tmp_path / "orbax", sx.load_pretrained(FOLDER / "llama_mlx"))
    like = sx.models.abstract(sx.open(FOLDER / "llama_mlx"))
    restored = sx.restore(
        tmp_path / "orbax", like, mesh=mesh_of(fsdp=2), layouts=sx.Ragged("fsdp", units=(2, 1))
    )
    sx.save_pretrained(restored, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_of("llama_mlx"))


@pytest.mark.parametrize("format", [AFFINE, sx.Int8(), sx.MXFP4()], ids=str)
def test_quantizing_on_load_and_afterwards_agree_and_survive_saving(format, tmp_path):
    layout = {"mesh": mesh_of(tp=2), "layouts": sx.Axes(heads="tp", mlp="tp")}
    model = sx.load_pretrained(FOLDER / "granitemoe", quantize={"*.down_proj": None, "*": format}, **layout)
    assert_same_weights(
        model, sx.quantize(sx.load_pretrained(FOLDER / "granitemoe"), {"*.down_proj": None, "*": format})
    )
    if format == sx.Int8():
        with pytest.raises(
            ExportError, match=r"5 weights, such as embed_tokens\.embedding, were quantized here"
        ):
            sx.save_pretrained(model, tmp_path)
        return
    sx.save_pretrained(model, tmp_path)
    assert_same_weights(sx.load_pretrained(tmp_path), model)


@pytest.mark.parametrize("format", [sx.Int4(8), sx.FP8()], ids=str)
def test_a_format_alone_rounds_nothing_that_its_export_has_dense(format, tmp_path):
    model = sx.load_pretrained(FOLDER / "qwen3_next", quantize=format)
    sx.save_pretrained(model, tmp_path)
    assert_same_weights(sx.load_pretrained(tmp_path), model)
    source = sx.open(FOLDER / "qwen3_next")
    dense = [key for key, view in sx.open(tmp_path).items() if view.format is None and view.ndim == 2]
    assert {key.split(".")[-2] for key in dense} == {"embed_tokens", "lm_head", "gate", "shared_expert_gate"}
    for key in dense:
        np.testing.assert_array_equal(sx.open(tmp_path)[key], source[key])


@pytest.mark.parametrize(("format", "experts"), [(AFFINE, "stacked"), (sx.Int8(), "separate")], ids=str)
def test_fused_experts_that_were_quantized_here_are_saved_as_their_scheme_can_name_them(
    format, experts, tmp_path
):
    model = sx.load_pretrained(FOLDER / "qwen3_5_moe_vl", quantize={"*_proj": format})
    sx.save_pretrained(model, tmp_path)
    description = sx.models.describe(sx.open(tmp_path))
    assert (description.form.experts, description.architecture) == (experts, model.architecture)
    assert_same_weights(sx.load_pretrained(tmp_path), model)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3_5_moe_vl", "mixtral"])
def test_mlx_lm_runs_experts_that_were_quantized_here(name, tmp_path):
    model, tokens = sx.quantize(loaded(name), AFFINE), expected(name)["tokens"]
    sx.save_pretrained(model, tmp_path / "model", dtype="float32")
    config = saved_config(tmp_path / "model")  # mlx-lm's Mixtral reads only the older spelling
    (tmp_path / "model" / "config.json").write_text(json.dumps(config | config.get("rope_parameters", {})))
    np.testing.assert_allclose(model(tokens), peer_logits(tmp_path, tokens, "mlx", "model"), atol=1e-3)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", ["mixtral", HYBRID])
def test_transformers_runs_experts_that_were_quantized_here(name, tmp_path):
    model, tokens = sx.quantize(loaded(name), {"*_proj": sx.Int8()}), expected(name)["tokens"]
    sx.save_pretrained(model, tmp_path / "model")
    np.testing.assert_allclose(model(tokens), peer_logits(tmp_path, tokens, "torch", "model"), atol=1e-3)


def test_a_hybrid_without_convolutions_keeps_its_norm_offset_when_quantized_and_saved(tmp_path):
    config = config_of(HYBRID) | {"layer_types": ["full_attention"] * 2}
    zeros = {
        key: np.zeros(view.shape, np.float32) for key, view in headers_of(sx.models.abstract(config)).items()
    }
    model = sx.load_pretrained(sx.open(zeros, config=config), quantize={"*.experts.up_proj": AFFINE})
    sx.save_pretrained(model, tmp_path)
    assert sx.models.describe(sx.open(tmp_path)).architecture.norm_offset == 1


def test_overrides_of_the_format_apply_under_another_prefix(tmp_path):
    text = json.dumps(config_of("llama_mlx"))
    assert '"model.layers.0.self_attn.o_proj"' in text
    config = json.loads(text.replace('"model.layers.', '"language_model.model.layers.'))
    assert_expected_logits(load(written(tmp_path, config, tensors_of("llama_mlx"))), "llama_mlx")


def test_a_packed_model_with_a_merged_adapter_is_saved_and_one_with_an_unmerged_one_is_refused(tmp_path):
    adapted = sx.nn.add_lora(
        sx.load_pretrained(FOLDER / "llama_mlx"), "*.0.*.q_proj", rank=2, rngs=nnx.Rngs(0)
    )
    with pytest.raises(ExportError, match="merge_lora"):
        sx.save_pretrained(adapted, tmp_path)
    merged = sx.nn.merge_lora(adapted)
    sx.save_pretrained(merged, tmp_path)
    assert_same_weights(sx.load_pretrained(tmp_path), merged)


@pytest.mark.parametrize("stored", [(EMBEDDING,), (HEAD,), (EMBEDDING, HEAD)])
def test_a_true_tie_is_one_parameter_after_export_too(stored, tmp_path):
    tensors = tensors_of("llama_tied")
    tensors |= dict.fromkeys(stored, tensors.pop(EMBEDDING))
    model = load(written(tmp_path / "in", config_of("llama_tied"), tensors))
    assert_same_weights(model, loaded("llama_tied"))
    assert sx.save_pretrained(model, tmp_path / "out") == stored[1:]
    assert tensors_in(tmp_path / "out").keys() & {EMBEDDING, HEAD} == {EMBEDDING}


def test_a_head_that_differs_from_its_tied_embedding_is_kept(tmp_path):
    with pytest.warns(ShardaxWarning, match="lm_head.weight' differs"):
        model = load(
            written(tmp_path / "in", config_of("llama") | {"tie_word_embeddings": True}, tensors_of("llama"))
        )
    assert_expected_logits(model, "llama")
    sx.save_pretrained(model, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_of("llama"))
    assert saved_config(tmp_path / "out")["tie_word_embeddings"] is False


def test_a_packed_head_is_compared_with_its_tied_embedding_too(tmp_path):
    config, tensors = config_of("llama_mlx") | {"tie_word_embeddings": True}, tensors_of("llama_mlx")
    tensors |= {
        f"lm_head.{part}": tensors[f"model.embed_tokens.{part}"] for part in ("weight", "scales", "biases")
    }
    assert not hasattr(load(written(tmp_path, config, tensors)), "lm_head")
    tensors["lm_head.scales"] = -tensors["lm_head.scales"]
    with pytest.warns(ShardaxWarning, match="differs"):
        assert hasattr(load(written(tmp_path, config, tensors)), "lm_head")


def test_the_tie_may_stand_in_the_text_config_alone(tmp_path):
    config, tensors = config_of("qwen3_5_moe_vl"), tensors_of("qwen3_5_moe_vl")
    del tensors[HEAD], config["tie_word_embeddings"]
    with pytest.raises(MissingSourceError, match=HEAD):
        load(written(tmp_path, config, tensors))
    config["text_config"]["tie_word_embeddings"] = True
    assert not hasattr(load(written(tmp_path, config, tensors)), "lm_head")


@pytest.mark.parametrize("name", [HYBRID, "qwen3_5_moe_mlx"])
def test_draft_layers_change_nothing(name, tmp_path):
    draft = {
        f"mtp.layers.0.{key}": np.ones((2, 2), np.float32)
        for key in ("norm.weight", "mlp.experts.gate_up_proj")
    }
    model = load(written(tmp_path, config_of(name), tensors_of(name) | draft))
    assert model.architecture == loaded(name).architecture
    assert model.architecture.norm_offset == (name == HYBRID)
    assert_same_weights(model, loaded(name))


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_the_decoder_is_found_under_any_prefix(prefix, tmp_path):
    tensors = {key.replace("model.", prefix, 1): value for key, value in tensors_of("llama").items()}
    tensors["vision_tower.encoder.layers.0.weight"] = np.ones(2, np.float32)
    assert_same_weights(load(written(tmp_path, config_of("llama"), tensors)), loaded("llama"))


def test_twelve_fused_experts_load_as_twelve_separate_ones_do(tmp_path):
    tensors = tensors_of(HYBRID)
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{e}.{name}_proj.weight") for e in range(12)])
            for name in ("gate", "up", "down")
        )
        tensors |= {
            f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1),
            f"{experts}.down_proj": down,
        }
    assert tensors[f"{experts}.gate_up_proj"].shape == (12, 32, 32)  # square, so a wrong turn would fit
    assert_same_weights(load(written(tmp_path, config_of(HYBRID), tensors)), loaded(HYBRID))


def test_a_missing_expert_is_named_before_anything_is_read(tmp_path):
    tensors = {
        key: value for key, value in tensors_of(HYBRID).items() if "layers.1.mlp.experts.7." not in key
    }
    checkpoint = sx.open(written(tmp_path, config_of(HYBRID), tensors))
    with pytest.raises(MissingSourceError, match=r"layers\.1\.mlp\.experts\.7\.up_proj\.weight"):
        sx.load_pretrained(checkpoint)
    assert checkpoint.bytes_read == 0


@pytest.mark.parametrize(
    ("name", "setting", "left"),
    [("llama_tied", {"mlp_bias": False}, "up_proj.bias"), (HYBRID, {"num_experts": 11}, "experts.11")],
)
def test_tensors_that_the_config_does_not_account_for_are_refused(name, setting, left, tmp_path):
    with pytest.raises(MismatchError, match=left):
        load(written(tmp_path, config_of(name) | setting, tensors_of(name)))


def test_a_config_with_a_byte_order_mark_and_crlf_means_the_same(tmp_path):
    folder = shutil.copytree(FOLDER / "llama", tmp_path / "copy")
    text = json.dumps(config_of("llama"), indent=2).replace('"dtype"', '"torch_dtype"').replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert_expected_logits(load(folder), "llama")


def test_a_load_reads_each_byte_once_with_progress_and_one_debug_line(caplog):
    checkpoint, tensors, done = sx.open(FOLDER / "qwen3_next"), tensors_of("qwen3_next"), []
    size = sum(tensor.nbytes for tensor in tensors.values())
    with caplog.at_level(logging.DEBUG, "shardax"):
        sx.load_pretrained(checkpoint, progress=lambda nbytes, message: done.append(nbytes))
    assert checkpoint.bytes_read == size == done[-1]
    assert (
        sum(f"2 layers, {len(tensors)} tensors, {size} bytes" in message for message in caplog.messages) == 1
    )


def test_generation_stops_at_the_end_tokens_of_the_generation_config(tmp_path):
    folder, want = shutil.copytree(FOLDER / "llama", tmp_path / "copy"), expected("llama")
    ends = want["greedy"][:, 0].tolist()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    assert np.array_equal(list(sx.models.stream(load(folder), want["tokens"], 6)), [ends])


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": "auto"}, {"cache": 16}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        sx.load_pretrained(FOLDER / "llama", **options)


def test_a_misspelt_axis_name_is_pointed_out():
    layouts = {"*": sx.Flat("fsdp", within=sx.Axes(head="tp", mlp="tp"))}
    with pytest.warns(ShardaxWarning, match="names head, which splits nothing"):
        sx.load_pretrained(FOLDER / "llama", mesh=mesh_of(fsdp=1, tp=2), layouts=layouts)


def test_a_model_of_shapes_can_be_neither_run_nor_saved(tmp_path):
    like = sx.models.abstract(sx.open(FOLDER / "llama"), dtype=np.float32)
    with pytest.raises(ConfigError, match="only shapes"):
        like([[1]])
    with pytest.raises(ExportError, match="only shapes"):
        sx.save_pretrained(like, tmp_path)


def test_weights_without_a_config_are_refused():
    with pytest.raises(ConfigError, match=r"no config\.json"):
        sx.load_pretrained(tensors_of("llama"))


@pytest.mark.peers
@pytest.mark.extended
def test_smollm2_gives_the_logits_and_greedy_tokens_of_transformers(tmp_path):
    model, prompt = load(SMOLLM2), np.array([[504, 3575, 282, 4649, 314]])
    tokens = np.concatenate([prompt, sx.generate(model, prompt, 16, stop_tokens=())], axis=1)
    theirs = peer_logits(tmp_path, tokens, "torch", SMOLLM2)
    np.testing.assert_allclose(model(tokens), theirs, atol=5e-3)
    np.testing.assert_array_equal(tokens[:, 5:], theirs[:, 4:-1].argmax(-1))


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", ["phi3", "granitemoe", "qwen3_next"])
def test_transformers_runs_a_model_that_was_made_here(name, tmp_path):
    model = sx.models.create(config_of(name) | {"initializer_range": 0.2}, dtype=np.float32)
    sx.save_pretrained(model, tmp_path / "model")
    tokens = expected(name)["tokens"]
    np.testing.assert_allclose(model(tokens), peer_logits(tmp_path, tokens, "torch", "model"), atol=1e-3)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize(
    ("job", "formats"),
    [("mlx", sx.Affine(bits=4, group_size=64)), ("mlx", sx.MXFP4()), ("torch", {"*_proj": sx.Int8()})],
    ids=["affine", "mxfp4", "int8"],
)
def test_smollm2_quantized_here_gives_our_logits_in_mlx_lm_and_transformers(job, formats, tmp_path):
    model, tokens = load(SMOLLM2, quantize=formats), np.array([[504, 3575, 282, 4649, 314]])
    sx.save_pretrained(model, tmp_path / "model")
    assert len(sx.models.describe(sx.open(tmp_path / "model")).formats) >= 7 * len(model.layers)
    np.testing.assert_allclose(model(tokens), peer_logits(tmp_path, tokens, job, "model"), atol=5e-3)
