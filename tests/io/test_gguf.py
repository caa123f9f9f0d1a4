"""GGUF's types against the values that the gguf package decodes."""

import shutil
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from tokenizers import Tokenizer

import shardax as sx
from shardax.errors import CheckpointError, FormatError
from shardax.io.formats.gguf.blocks import BLOCK_TYPES
from shardax.io.formats.gguf.vocabulary import tokenizer_files
from shardax.quant.dense_values import take_rows
from tests.meshes import mesh_of

FIXTURES = Path(__file__).parents[1] / "fixtures/gguf"
BLOCKS = FIXTURES / "blocks.gguf"
TYPES = [kind.name for kind in BLOCK_TYPES.values()]
X = np.random.default_rng(0).normal(size=(9, 512)).astype(np.float32)


def weight_of(name):
    with np.load(FIXTURES / "blocks.npz") as arrays:
        return arrays[name]


def edited(tmp_path, old, new):
    data = BLOCKS.read_bytes()
    assert old in data
    (tmp_path / "model.gguf").write_bytes(data.replace(old, new, 1))
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", TYPES)
def test_a_type_is_exact_is_read_once_and_stays_within_1_4_times_its_bytes(name):
    checkpoint = sx.open(BLOCKS)
    assert checkpoint.bytes_read == 0 and not checkpoint[name].lossy
    packed, stored = checkpoint[name].T.load(), checkpoint[name].tensors[0].nbytes
    assert checkpoint.bytes_read == stored and packed.nbytes <= 1.4 * stored
    np.testing.assert_array_equal(sx.dequantize(packed, np.float32), weight_of(name).T)


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_a_type_multiplies_on_each_back_end_and_in_any_split(name):
    view, weight = sx.open(BLOCKS)[name], weight_of(name)
    tolerance = {"atol": 1e-5 * np.abs(X @ weight.T).max()}
    for x in (X[:1], X):
        np.testing.assert_allclose(sx.matmul(x, view.T.load()), x @ weight.T, **tolerance)
    split = view.T.load(P("x", "y"), mesh_of(x=4, y=2))
    np.testing.assert_allclose(jax.jit(sx.matmul)(X, split), X @ weight.T, **tolerance)
    if view.format.bits in (4, 8):
        on_gpu = sx.matmul(X[:2], view.T.load(), implementation="interpret")
        np.testing.assert_allclose(on_gpu, X[:2] @ weight.T, **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ4_XS"])
def test_a_form_of_its_own_is_cut_inside_a_group_looked_up_stacked_and_restored(tmp_path, name):
    view, weight = sx.open(BLOCKS)[name].astype(np.float32), weight_of(name)
    cut = view[:, :128].T.load(P("x"), mesh_of(x=8))
    np.testing.assert_array_equal(sx.dequantize(cut), weight[:, :128].T)
    np.testing.assert_array_equal(take_rows(view.load(), jnp.array([3, 1])), weight[[3, 1]])
    experts = view.reshape(2, 2, 512).transpose(0, 2, 1).load()
    expected = np.concatenate([X[:1] @ weight[:2].T, X[1:3] @ weight[2:].T])
    np.testing.assert_allclose(sx.kernels.grouped_matmul(X[:3], experts, [1, 2]), expected, atol=1e-3)
    sx.save(tmp_path / "run", {"w": view.T.load(sx.Flat("x"), mesh_of(x=3))})
    np.testing.assert_array_equal(sx.dequantize(sx.open(tmp_path / "run")["w"].load()), weight.T)


def test_another_type_is_refused_by_name(tmp_path):
    entry = b"Q4_0" + struct.pack("<IQQ", 2, 512, 4)
    with pytest.raises(FormatError, match="'Q4_0' in .*model.gguf is of the GGUF type IQ2_XXS"):
        sx.open(edited(tmp_path, entry + struct.pack("<I", 2), entry + struct.pack("<I", 16)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3\0\0\0", b"GGUF\1\0\0\0", "version 1"),
        (struct.pack("<IQ", 3, 13), struct.pack("<IQ", 3, 2**60), "declares .* items"),
        (struct.pack("<QQ", 512, 4), struct.pack("<QQ", 512, 5), "'Q4_1' overlaps 'Q4_0'"),
        (struct.pack("<QQ", 512, 4), struct.pack("<QQ", 500, 4), "no whole blocks"),
        (b"Q4_1", b"Q4_0", "'Q4_0' twice"),
        (BLOCKS.read_bytes()[-64:], b"", "'MXFP4' ends at byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(tmp_path, old, new, cause):
    with pytest.raises(CheckpointError, match=f"model.gguf.*{cause}"):
        sx.open(edited(tmp_path, old, new))


def test_any_part_of_a_split_model_opens_all_and_a_missing_one_is_named(tmp_path):
    first, second = (Path(shutil.copy(part, tmp_path)) for part in sorted(FIXTURES.glob("qwen3_moe-*")))
    assert list(sx.open(first)) == list(sx.open(second)) == list(sx.open(tmp_path))
    second.unlink()
    with pytest.raises(CheckpointError, match=f"lacks 1 parts.*{second.name}"):
        sx.open(first)
    with pytest.raises(CheckpointError, match="split.count = 2"):
        sx.open(first.rename(tmp_path / "renamed.gguf"))


def test_a_sentencepiece_vocabulary_cuts_text_as_sentencepiece_does():
    pieces = ["bc", "ab", "▁a", "▁ab", "▁", "a", "b", "c"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    metadata = {
        "model": "llama",
        "tokens": tokens,
        "scores": -np.arange(len(tokens), dtype=np.float32),
        "token_type": np.array([2, 3, 3] + [6] * 256 + [1] * len(pieces)),
        "bos_token_id": 1,
    }
    files = tokenizer_files({f"tokenizer.ggml.{key}": value for key, value in metadata.items()})
    tokenizer = Tokenizer.from_str(files["tokenizer.json"].decode()).compile()
    ids = tokenizer.encode("abc ab  é").ids
    assert [tokens[at] for at in ids] == ["<s>", "▁a", "bc", "▁ab", "▁", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc ab  é"
