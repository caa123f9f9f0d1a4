"""GGUF files that we write, against those of llama.cpp's script, the gguf package and llama.cpp itself."""

import json
import os
import shutil
import subprocess

import gguf
import jax
import numpy as np
import pytest

import shardax as sx
from shardax.errors import ExportError
from shardax.io.formats.gguf.gguf_file import metadata_of
from shardax.layouts.trees import flatten
from shardax.models.gguf_export import outline_of
from shardax.models.tokenizer import tokenizer_of
from tests.calibration.small import LLAMA, MIXTRAL, decoder
from tests.meshes import mesh_of
from tests.models import tiny
from tests.models.test_gguf_models import NAMES, file_of

FORMATS = {
    "embed_tokens": sx.Int8(),
    "*.q_proj": sx.IQ4(),
    "*.k_proj": sx.Affine(4, 32),
    "*.v_proj": sx.Affine(5, 32),
    "*.o_proj": sx.Integer(5, 32),
    "*.gate_proj": sx.MXFP4(),
    "*.down_proj": sx.Int4(64),
}


def tensors_of(path):
    """As the gguf package decodes them."""
    files = sorted(path.parent.glob(path.name.replace("00001-of", "*-of")))
    tensors = [tensor for file in files for tensor in gguf.GGUFReader(file).tensors]
    return {own.name: (own.tensor_type, gguf.dequantize(own.data, own.tensor_type)) for own in tensors}


def assert_same_weights(found, expected, rtol=0.0):
    pairs = zip(
        *(flatten(sx.unshard(sx.dequantize(model, np.float32)))[0] for model in (found, expected)),
        strict=True,
    )
    for ours, theirs in pairs:
        size = np.abs(theirs.value).max()
        np.testing.assert_allclose(ours.value, theirs.value, atol=rtol * size + 2e-7, err_msg=ours.path)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("llama", "qwen3_5_moe") else pytest.mark.slow)
        for name in NAMES
    ],
)
def test_a_file_of_llama_cpps_script_is_written_again_as_it_was(name, tmp_path):
    source = sx.open(file_of(name))
    model = sx.load_pretrained(source, dtype=np.float32)
    sx.save_pretrained(model, tmp_path / "model.gguf")
    assert os.listdir(tmp_path) == ["model.gguf"]
    again = sx.load_pretrained(tmp_path / "model.gguf", dtype=np.float32)
    assert_same_weights(again, model)
    assert again.origin.files.keys() == model.origin.files.keys()
    if name in ("qwen3_next", "qwen3_5"):  # these files join projections that we write apart
        return
    ours = tensors_of(tmp_path / "model.gguf")
    theirs = tensors_of(file_of(name))
    assert ours.keys() == theirs.keys()
    for key, (_, values) in theirs.items():
        np.testing.assert_allclose(
            ours[key][1].squeeze(), values.squeeze(), rtol=1e-6, atol=2e-7, err_msg=key
        )
    written = sx.open(tmp_path / "model.gguf").metadata
    for key in ("model", "tokens", "token_type", "merges", "eos_token_id"):
        np.testing.assert_array_equal(
            *(own.get(f"tokenizer.ggml.{key}") for own in (written, source.metadata))
        )


@pytest.mark.parametrize("layouts", [None, pytest.param(sx.Flat("x"), marks=pytest.mark.slow)], ids=str)
def test_each_format_gets_the_type_that_holds_its_codes(layouts, tmp_path):
    model = decoder(MIXTRAL)
    model = sx.quantize(sx.shard(model, layouts, mesh=layouts and mesh_of(x=3)), FORMATS)
    sx.save_pretrained(model, tmp_path / "new" / "model.gguf", dtype="float32")
    tensors = tensors_of(tmp_path / "new" / "model.gguf")
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_exps", "ffn_down_exps", "ffn_up_exps"]
    types = [tensors[f"blk.0.{name}.weight"][0].name for name in names]
    assert types == ["IQ4_NL", "Q4_1", "Q5_1", "Q5_0", "MXFP4", "Q4_0", "F32"]
    dense = sx.unshard(sx.dequantize(model))
    # The file's scales are float16.
    layer = dense.layers[0]
    for key, weight in {
        "token_embd": dense.embed_tokens.embedding[...],
        "blk.0.attn_v": layer.self_attn.v_proj.kernel[...].T,
        "blk.0.attn_output": layer.self_attn.o_proj.kernel[...].T,
        "blk.0.ffn_gate_exps": layer.mlp.experts.gate_proj.kernel[...].mT,
        "blk.0.ffn_down_exps": layer.mlp.experts.down_proj.kernel[...].mT,
    }.items():
        np.testing.assert_allclose(tensors[f"{key}.weight"][1], weight, atol=2e-3 * np.abs(weight).max())
    assert_same_weights(
        sx.load_pretrained(tmp_path / "new" / "model.gguf", dtype=np.float32), model, rtol=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "llama_tied", "granite", "granitemoe", "qwen3", "mixtral", "qwen3_next"]
)
def test_a_checkpoint_of_transformers_keeps_its_logits(name, tmp_path):
    sx.save_pretrained(tiny.loaded(name), tmp_path / "model.gguf")
    tiny.assert_expected_logits(sx.load_pretrained(tmp_path / "model.gguf", dtype=np.float32), name)


@pytest.mark.parametrize(
    ("change", "formats", "message"),
    [
        ({"model_type": "mistral", "sliding_window": 4}, None, "window of 4 would be read as None"),
        ({"hidden_act": "gelu"}, None, "activation of gelu would be read as silu"),
        (
            {"model_type": "gpt_oss", "num_key_value_heads": 1, "num_local_experts": 4, "swiglu_limit": 1},
            None,
            "limit of 1.* would be read as 7",
        ),
        ({}, sx.NF4(32), "NF4.*which no GGUF type holds"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_the_old_file_stays(change, formats, message, tmp_path):
    model = decoder(LLAMA | change)
    (tmp_path / "model.gguf").write_bytes(b"old")
    with pytest.raises(ExportError, match=message):
        sx.save_pretrained(sx.quantize(model, formats) if formats else model, tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf").read_bytes() == b"old"


def test_a_config_that_leaves_settings_to_its_family_is_written_with_them(tmp_path):
    """As that of Gemma 3 4B does."""
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6}
    config = sizes | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    outline = outline_of(sx.models.abstract(config))
    written = metadata_of(outline.writer)
    names = ["context_length", "rope.freq_base", "rope.freq_base_swa", "attention.sliding_window"]
    assert [written[f"gemma3.{name}"] for name in names] == pytest.approx([131072, 1e6, 1e4, 4096])


def test_a_tower_is_left_out_only_on_request(tmp_path):
    with pytest.raises(ExportError, match="text model alone.*`ignore`"):
        sx.save_pretrained(tiny.loaded("qwen3_5_moe_vl"), tmp_path / "model.gguf")


TEXT = "the theme of 12 then, it's there \n"
BYTES = [gguf.vocab.bytes_to_unicode()[byte] for byte in range(256)]


def byte_level():
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["1", "2"]]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    digits = {"type": "Digits", "individual_digits": True}
    return described([*BYTES, *map("".join, merges)], merges) | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, step]},
        "decoder": step,
    }


def sentence_pieces():
    merges = [["h", "e"], ["t", "h"], ["t", "he"], ["th", "e"], ["▁", "the"]]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "he", "th", "the", "▁the"]
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    return described(tokens, merges, byte_fallback=True) | {
        "normalizer": {"type": "Sequence", "normalizers": steps}
    }


def like_gemmas():
    """Runs of spaces are both pieces and added tokens, and the last token has no row in the embedding."""
    merges = [["▁", "▁"], ["t", "h"], ["th", "e"], ["▁", "the"]]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", *map("".join, merges)]
    tokens += [f"<unused{number}>" for number in range(285 - len(tokens))]
    tokenizer = described(tokens, merges, byte_fallback=True)
    added = tokenizer["added_tokens"]
    added.append(added[0] | {"id": tokenizer["model"]["vocab"]["▁▁"], "content": "▁▁", "special": False})
    added.append(added[0] | {"id": 288, "content": "<image_soft_token>"})
    return tokenizer | {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}


def described(tokens, merges, **options):
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", "<unk>", *tokens])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": vocabulary[name], "content": name, "special": True, **flags}
        for name in ("<s>", "</s>", "<unk>")
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}
    return {"version": "1.0", "added_tokens": added, "model": model}


def with_tokenizer(config, tokenizer, folder):
    files = {
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": json.dumps(
            {"eos_token": "</s>", "chat_template": "{{ messages }}"}
        ).encode(),
    }
    sx.save_pretrained(decoder(config | {"vocab_size": 288, "eos_token_id": 1}), folder, files=files)
    return sx.load_pretrained(folder)


@pytest.mark.parametrize("tokenizer", [byte_level, sentence_pieces, like_gemmas])
def test_the_tokenizer_is_in_the_file(tokenizer, tmp_path):
    model = with_tokenizer(LLAMA, tokenizer(), tmp_path / "dense")
    sx.save_pretrained(model, tmp_path / "model.gguf")
    origin = sx.load_pretrained(tmp_path / "model.gguf").origin
    ours, theirs = (tokenizer_of(own.files, "").encode(TEXT).ids for own in (origin, model.origin))
    assert list(ours) == list(theirs)
    assert (origin.end_tokens, origin.files["chat_template.jinja"]) == ((1,), b"{{ messages }}")


def test_end_tokens_that_llama_cpp_would_not_know_are_written_or_refused(tmp_path):
    with_tokenizer(LLAMA, byte_level(), tmp_path / "dense")

    def write(ends):
        (tmp_path / "dense/generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        sx.save_pretrained(sx.load_pretrained(tmp_path / "dense"), tmp_path / "model.gguf")

    write([1, 40, 41])
    assert sx.models.abstract(sx.open(tmp_path / "model.gguf")).origin.end_tokens == (1, 40, 41)
    with pytest.raises(ExportError, match=r"would not stop at all of \[40, 41, 42\]"):
        write([1, 40, 41, 42])


def test_a_tokenizer_that_would_change_is_refused(tmp_path):
    model = with_tokenizer(LLAMA, byte_level() | {"normalizer": {"type": "Lowercase"}}, tmp_path / "dense")
    with pytest.raises(ExportError, match="other tokens"):
        sx.save_pretrained(model, tmp_path / "model.gguf")


def test_a_tokenizer_without_merges_is_refused(tmp_path):
    model = with_tokenizer(LLAMA, byte_level() | described(BYTES, []), tmp_path / "dense")
    with pytest.raises(ExportError, match="no merges"):
        sx.save_pretrained(model, tmp_path / "model.gguf")


SMALL = LLAMA | {"hidden_size": 64, "head_dim": 32, "num_key_value_heads": 1, "max_position_embeddings": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
DELTA_NET = {
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 2,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 32}
GEMMA = {
    "num_hidden_layers": 6,
    "sliding_window": 8,
    "query_pre_attn_scalar": 32,
    "final_logit_softcapping": 4.0,
    "rope_local_base_freq": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "tie_word_embeddings": False,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0} | TRAINED,
}
FOR_LLAMA_CPP = {
    "llama": {"rope_scaling": LLAMA3 | TRAINED},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": GRANITE | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | TRAINED},
    "qwen3_moe": EXPERTS,
    "gemma3_text": GEMMA,
    "gpt_oss": GPT_OSS,
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
}


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp on the PATH")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("model_type", FOR_LLAMA_CPP)
def test_llama_cpp_gives_our_tokens_and_predictions(model_type, packed, tmp_path):
    tokenizer = {"mixtral": sentence_pieces, "gemma3_text": like_gemmas}.get(model_type, byte_level)()
    model = with_tokenizer(
        SMALL | {"model_type": model_type} | FOR_LLAMA_CPP[model_type], tokenizer, tmp_path / "dense"
    )
    model = sx.quantize(model, sx.IQ4()) if packed else model
    sx.save_pretrained(model, tmp_path / "model.gguf")
    text = " ".join(np.random.default_rng(0).choice(TEXT.split(), 200))
    (tmp_path / "text").write_text(text)
    command = ["llama-perplexity", "-m", "model.gguf", "-f", "text", "-c", "64", "--chunks", "4", "-t", "1"]
    subprocess.run([*command, "--save-all-logits", "logits"], cwd=tmp_path, check=True, timeout=120)

    # After a header come the tokens, and for the second half of each chunk a step, a least value and 16-bit codes.
    saved = (tmp_path / "logits").read_bytes()
    rows = np.frombuffer(saved, np.int32, 256, offset=20).reshape(4, 64)
    np.testing.assert_array_equal(rows.ravel(), tokenizer_of(model.origin.files, "").encode(text).ids[:256])
    entries = np.frombuffer(
        saved, [("step", "f4"), ("least", "f4"), ("codes", "u2", 288)], offset=20 + rows.nbytes
    )
    theirs = entries["least"][:, None] + entries["step"][:, None] * entries["codes"]
    ours = np.asarray(jax.nn.log_softmax(model(rows)))[:, 32:-1].reshape(theirs.shape)
    # With packed weights, llama.cpp rounds the activations to 8 bits.
    assert np.median((np.exp(ours) * np.abs(ours - theirs)).sum(axis=-1)) < (0.1 if packed else 0.01)
