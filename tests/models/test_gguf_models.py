"""Models that llama.cpp's script converted, against the logits of their originals in transformers."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError
from tests.cli.test_commands import run
from tests.meshes import mesh_of
from tests.models.tiny import peer_logits

FIXTURES = Path(__file__).parents[1] / "fixtures/gguf"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.npz") if path.stem != "blocks")


def file_of(name):
    return next(path for path in sorted(FIXTURES.glob("*.gguf")) if path.stem.partition("-")[0] == name)


def assert_original_logits(name, compute):
    with np.load(FIXTURES / f"{name}.npz") as expected:
        np.testing.assert_allclose(compute(expected["tokens"])[:, -4:], expected["logits"], atol=5e-4)


def with_metadata(name, **metadata):
    checkpoint = sx.open(file_of(name))
    checkpoint.metadata |= metadata
    return checkpoint


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "llama" else pytest.mark.slow) for n in NAMES]
)
def test_a_model_is_built_from_the_metadata_and_exported_dense(tmp_path, name):
    checkpoint = sx.open(file_of(name))
    model = sx.load_pretrained(checkpoint, dtype=np.float32)
    assert checkpoint.bytes_read <= sum(view.tensors[0].nbytes for view in checkpoint.values())
    assert_original_logits(name, model)
    sx.save_pretrained(sx.dequantize(model), tmp_path)
    assert not any(view.format for view in sx.open(tmp_path).values())
    assert_original_logits(name, sx.load_pretrained(tmp_path, dtype=np.float32))


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_next", "gemma3", "gpt_oss"])
def test_transformers_runs_the_dense_export(tmp_path, name):
    sx.save_pretrained(sx.dequantize(sx.load_pretrained(file_of(name), dtype=np.float32)), tmp_path / "model")
    assert_original_logits(name, lambda tokens: peer_logits(tmp_path, tokens, "torch", "model"))


@pytest.mark.slow
def test_lora_trains_on_a_gguf_model_in_flat_shards_and_the_merged_model_is_exported(tmp_path):
    base = sx.load_pretrained(file_of("llama"), mesh_of(fsdp=3), sx.Flat("fsdp"), np.float32)
    model = sx.nn.add_lora(base, ["*.q_proj", "*.down_proj"], rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.adam(0.05)), wrt=nnx.LoRAParam)
    tokens = np.random.default_rng(0).integers(3, 40, (6, 9), np.int32)

    def loss_fn(model, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    @nnx.jit
    def step(model, optimizer):
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, tokens)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(5)]
    assert losses[-1] < losses[0] - 0.1
    sx.save_pretrained(sx.dequantize(sx.nn.merge_lora(model)), tmp_path)
    np.testing.assert_allclose(sx.load_pretrained(tmp_path)(tokens), sx.unshard(model)(tokens), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [sx.Flat("x"), sx.Axes(heads="x", mlp="x"), sx.InMemory("host", sx.Flat("x"))], ids=str
)
def test_dequantizing_a_model_keeps_its_layouts(layout):
    mesh = mesh_of(x=2)
    packed = sx.load_pretrained(file_of("llama"), mesh, layout, np.float32)
    dense = sx.dequantize(sx.load_pretrained(file_of("llama"), dtype=np.float32))
    assert len(jax.tree.leaves(nnx.state(dense, nnx.Param))) == 11
    models = sx.dequantize(packed), sx.shard(dense, layout, mesh=mesh)
    for ours, theirs in zip(*(jax.tree.leaves(nnx.state(m, nnx.Param)) for m in models), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


def test_convert_writes_a_hugging_face_folder_and_its_refusal_says_how(tmp_path):
    assert "--dequantize" in run("convert", FIXTURES / "blocks.gguf", tmp_path, status=2)
    run("convert", file_of("llama"), tmp_path, "--dequantize", "--dtype", "float32")
    assert json.loads((tmp_path / "config.json").read_text())["rope_scaling"]["rope_type"] == "llama3"
    assert "entries agree" in run("diff", file_of("llama"), tmp_path, "--tolerance", 0)


def test_export_writes_the_folder_that_convert_does(tmp_path):
    sx.export(file_of("llama"), tmp_path / "a", quantize={"*": None})
    run("convert", file_of("llama"), tmp_path / "b", "--dequantize")
    ours, theirs = ({path.name: path.read_bytes() for path in (tmp_path / n).iterdir()} for n in "ab")
    assert ours == theirs and "config.json" in ours


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "'mamba'.*sx.plan"),
        ({"llama.attention.sliding_window": 8}, "sliding_window.*config="),
        ({"llama.block_count": 2**30}, "at most 1,024"),
        ({"prism.hadamard.version": 1}, "rotated"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(metadata, message):
    with pytest.raises(ConfigError, match=message):
        sx.load_pretrained(with_metadata("llama", **metadata))


def test_a_missing_tensor_gets_advice_that_suits_a_gguf_file():
    with pytest.raises(sx.errors.MismatchError, match="convert the model again"):
        sx.load_pretrained(with_metadata("llama", **{"llama.block_count": 2}))


def test_a_given_config_replaces_the_metadata(tmp_path):
    config = sx.models.plan(sx.open(file_of("llama"))).checkpoint.config | {"rms_norm_eps": 0.5}
    assert sx.models.plan(sx.open(file_of("llama"), config=config)).checkpoint.config == config


def test_the_published_config_of_qwen3_next_suits_its_gguf_file():
    config = sx.models.plan(sx.open(file_of("qwen3_next"))).checkpoint.config
    published = config | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    assert sx.models.plan(sx.open(file_of("qwen3_next"), config=published)).checkpoint.config == config


def with_vocabulary(source, *last, kind=3):
    checkpoint = sx.open(source)
    tokens = [f"t{index}" for index in range(40 - len(last))] + list(last)
    checkpoint.metadata |= {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([1] * (40 - len(last)) + [kind] * len(last)),
        "tokenizer.ggml.eos_token_id": 2,
    }
    return checkpoint


@pytest.mark.parametrize(
    ("last", "kind", "ends"),
    [
        (["<|eom_id|>", "<|eot_id|>"], 3, (2, 38, 39)),
        (["<end_of_turn>", "</s>"], 1, (2, 38)),
        (["<|end|>", "</s>"], 3, (2, 38, 39)),
        (["<|end|>", "<|return|>", "<|call|>"], 3, (2, 38, 39)),
    ],
)
def test_a_model_ends_at_the_tokens_that_llama_cpp_knows_by_their_text(last, kind, ends):
    assert sx.models.abstract(with_vocabulary(file_of("llama"), *last, kind=kind)).origin.end_tokens == ends


def test_a_generation_config_beside_the_file_adds_end_tokens_and_is_exported(tmp_path):
    (tmp_path / "model.gguf").write_bytes(file_of("llama").read_bytes())
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7, "top_k": 20}')
    checkpoint = with_vocabulary(tmp_path / "model.gguf", "<|im_end|>")
    assert sx.models.abstract(checkpoint).origin.end_tokens == (2, 39, 7)
    sx.export(checkpoint, tmp_path / "out", dequantize=True, ignore="tokenizer")
    written = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert written == {"eos_token_id": [2, 39, 7], "top_k": 20}


def test_a_file_of_float16_computes_in_float32():
    assert sx.open(file_of("qwen3"))["token_embd.weight"].dtype == np.float16
    assert sx.models.abstract(sx.open(file_of("qwen3"))).dtype == np.float32
