"""Adapters on a decoder's embedding and head, whole modules, added tokens, dropout, and mlx-lm's files."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import shardax as sx
from shardax.errors import ConfigError, ShapeMismatchError, UnusedSourceError
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, expected, loaded, peer_logits
from tests.nn.test_attention_layers import trained

TIED, UNTIED = "llama_tied", "llama"
QUERY = "model.layers.0.self_attn.q_proj"


def written(folder, name, tensors, **config):
    save_file(tensors, folder / name)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def of_peft(folder, tensors, **config):
    tensors = {f"base_model.model.{key}": value for key, value in tensors.items()}
    return written(
        folder, "adapter_model.safetensors", tensors, peft_type="LORA", r=2, lora_alpha=2, **config
    )


@pytest.mark.slow
def test_an_adapter_on_a_tied_head_alone_unties_it_and_loads_in_float32(tmp_path):
    base = loaded(TIED)
    table = np.asarray(base.embed_tokens.embedding[...])
    a, b = (np.ones(shape, ml_dtypes.bfloat16) for shape in ((2, table.shape[1]), (len(table), 2)))
    tensors = {"lm_head.lora_A.weight": a, "lm_head.lora_B.weight": b, "lm_head.base_layer.weight": table}
    model = sx.models.load_adapter(base, of_peft(tmp_path, tensors))
    assert model.lm_head.lora.a.dtype == np.float32
    sx.save_pretrained(sx.nn.merge_lora(model), tmp_path / "merged")
    merged = sx.open(tmp_path / "merged")
    np.testing.assert_array_equal(merged["model.embed_tokens.weight"], table)
    np.testing.assert_allclose(merged["lm_head.weight"], table + 2, atol=1e-6)
    assert not merged.config["tie_word_embeddings"]


def test_added_tokens_and_whole_modules_come_back_onto_the_plain_base(tmp_path):
    base = loaded(TIED)
    larger = sx.models.resize_vocab(base, base.architecture.vocab + 2)
    model = trained(larger, "embed_tokens", modules_to_save="*.0.input_layernorm")
    sx.models.save_adapter(model, tmp_path)
    again = sx.models.load_adapter(base, tmp_path)
    assert again.architecture == model.architecture
    got, want = (nnx.to_pure_dict(nnx.state(m, nnx.LoRAParam)) for m in (again, model))
    np.testing.assert_equal(*(jax.tree.map(np.asarray, state) for state in (got, want)))


def test_an_adapter_of_mlx_lm_loads_and_what_does_not_fit_is_named(tmp_path):
    base = loaded(UNTIED)
    inputs, outputs = base.layers[0].self_attn.q_proj.kernel.shape
    a, b = np.ones((inputs, 2), "f"), np.ones((2, outputs), "f")

    def load(tensors, kind="lora"):
        settings = {"fine_tune_type": kind, "lora_parameters": {"rank": 2, "scale": 20.0, "dropout": 0.1}}
        return sx.models.load_adapter(base, written(tmp_path, "adapters.safetensors", tensors, **settings))

    lora = load(pair := {f"{QUERY}.lora_a": a, f"{QUERY}.lora_b": b}).layers[0].self_attn.q_proj.lora
    assert (lora.scale, lora.a.shape, lora.dropout) == (20, a.shape, None)
    with pytest.raises(ConfigError, match="dora"):
        load(pair, "dora")
    with pytest.raises(UnusedSourceError, match="q_proj.m"):
        load(pair | {f"{QUERY}.m": a})
    with pytest.raises(ShapeMismatchError, match="q_proj"):
        load(pair | {f"{QUERY}.lora_b": b[:1]})


@pytest.mark.slow
def test_a_decoders_dropout_is_new_at_each_step_and_off_after_eval():
    plain, tokens = (
        trained(loaded(UNTIED), ["*.up_proj", "lm_head"]),
        expected(UNTIED)["tokens"][:1].repeat(2, 0),
    )
    model = trained(loaded(UNTIED), ["*.up_proj", "lm_head"], dropout=0.5)
    model = sx.shard(model, sx.Flat("fsdp"), mesh=mesh_of(fsdp=2))

    def loss_fn(model, tokens):
        return -model.log_probs(tokens, tokens).mean()

    step = nnx.jit(lambda model: sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, tokens)[0])
    assert len({float(step(model)) for _ in range(3)}) == 3
    model.eval()
    np.testing.assert_allclose(step(model), loss_fn(plain, tokens), rtol=1e-5)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "added", "targets", "saved"),
    [
        (TIED, 0, ["embed_tokens", "*.q_proj"], ["norm"]),
        (TIED, 3, ["*.q_proj"], ["embed_tokens"]),
        (UNTIED, 3, ["embed_tokens", "lm_head"], []),
    ],
)
def test_peft_loads_our_embeddings_heads_and_added_tokens(name, added, targets, saved, tmp_path):
    vocab, tokens = loaded(name).architecture.vocab + added, expected(name)["tokens"].copy()
    tokens[:, -1] = vocab - 1
    base = sx.models.resize_vocab(loaded(name), vocab) if added else loaded(name)
    model = trained(base, targets, modules_to_save=saved)
    sx.models.save_adapter(model, tmp_path / "adapter")
    theirs = peer_logits(tmp_path, tokens, "torch", FOLDER / name, "adapter", json.dumps({"vocab": vocab}))
    assert np.abs(theirs - base(tokens)).max() > 0.05
    np.testing.assert_allclose(model(tokens), theirs, atol=1e-3)


@pytest.mark.peers
@pytest.mark.extended
def test_peft_loads_a_classifiers_adapter_with_its_head(tmp_path):
    base = sx.models.with_head(loaded(UNTIED), 2, rngs=nnx.Rngs(0))
    model, tokens = trained(base, "*.q_proj"), expected(UNTIED)["tokens"][:1]
    sx.models.save_adapter(model, tmp_path / "adapter")
    theirs = peer_logits(tmp_path, tokens, "classify", FOLDER / UNTIED, "adapter")
    other = sx.models.with_head(loaded(UNTIED), 2, rngs=nnx.Rngs(1))
    for ours in (model, sx.models.load_adapter(other, tmp_path / "adapter")):
        np.testing.assert_allclose(ours.classify(tokens), theirs, atol=1e-4)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (TIED, {"target_modules": ["embed_tokens", "q_proj"], "vocab": 300}),
        (TIED, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"target_modules": ["q_proj"], "trainable_token_indices": list(range(0, 60, 2))}),
        (UNTIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"], "lora_dropout": 0.1}),
    ],
)
def test_we_load_pefts_embeddings_heads_and_added_tokens(name, settings, tmp_path):
    tokens, settings = expected(name)["tokens"], json.dumps(settings | {"r": 2, "lora_alpha": 1})
    want = peer_logits(tmp_path, tokens, "new-adapter", FOLDER / name, "adapter", settings)
    base = sx.shard(loaded(name), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    np.testing.assert_allclose(
        sx.unshard(sx.models.load_adapter(base, tmp_path / "adapter"))(tokens), want, atol=1e-3
    )


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "keys"), [(TIED, {"keys": ["self_attn.q_proj", "model.embed_tokens"]}), ("mixtral", {})]
)
def test_we_load_an_adapter_of_mlx_lm(name, keys, tmp_path):
    tokens, settings = expected(name)["tokens"], json.dumps({"rank": 2, "scale": 4.0, "dropout": 0.0} | keys)
    want = peer_logits(tmp_path, tokens, "mlx", FOLDER / name, "adapter", settings)
    assert np.abs(want - loaded(name)(tokens)).max() > 0.1
    np.testing.assert_allclose(
        sx.models.load_adapter(loaded(name), tmp_path / "adapter")(tokens), want, atol=1e-3
    )
