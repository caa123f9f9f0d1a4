import json
import os
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import shardax as sx
from shardax.errors import CheckpointError, MissingSourceError
from shardax.io.transfer.read_path import read_box
from tests.files import numbered, raw_file, saved, stored
from tests.meshes import mesh_of

W = numbered(4, 2)
ENTRY = {"dtype": "F32", "shape": [4, 2], "data_offsets": [0, 32]}


def indexed(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_a_tensor_tells_its_file_and_bytes_and_opening_reads_no_payload(tmp_path):
    checkpoint = sx.open(saved(tmp_path, {"a": W, "b": W + 8}, config={"n": 1}))
    (tensor,) = checkpoint["b"].T.tensors
    assert (tensor.key, tensor.file) == ("b", str(tmp_path / "model.safetensors"))
    assert (tmp_path / "model.safetensors").read_bytes()[slice(*tensor.byte_range)] == (W + 8).tobytes()
    assert (checkpoint.bytes_read, checkpoint.reads, checkpoint.config) == (0, 0, {"n": 1})
    checkpoint["b"].load()
    assert (checkpoint.bytes_read, checkpoint.reads) == (32, 1)
    with pytest.raises(MissingSourceError, match="no 'bb'.*nearest keys are 'b'"):
        checkpoint["bb"]


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        *[
            (f"{kind}{bits}", f"{name}{bits}")
            for kind, name in (("U", "uint"), ("I", "int"))
            for bits in (8, 16, 32, 64)
        ],
        *[(f"F{bits}", f"float{bits}") for bits in (16, 32, 64)],
        ("BOOL", "bool"),
        ("C64", "complex64"),
        ("BF16", "bfloat16"),
        ("F8_E4M3", "float8_e4m3fn"),
        ("F8_E5M2", "float8_e5m2"),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz"),
        ("F8_E5M2FNUZ", "float8_e5m2fnuz"),
        ("F8_E8M0", "float8_e8m0fnu"),
        ("F4", "float4_e2m1fn"),
    ],
)
def test_every_dtype_loads_and_is_exported_bit_for_bit(tmp_path, code, dtype):
    values = np.array([[1, 2, 4], [2, 1, 4]]).astype(getattr(ml_dtypes, dtype, dtype))
    payload = bytes([0x42, 0x46, 0x62]) if code == "F4" else values.tobytes()
    entry = {"dtype": code, "shape": [2, 3], "data_offsets": [0, len(payload)]}
    (tmp_path / "model.safetensors").write_bytes(raw_file({"w": entry}, payload))
    with jax.enable_x64():
        like = {"w": jax.ShapeDtypeStruct((3, 2), values.dtype)}
        plan = sx.plan(like, tmp_path, {"w": sx.key("w").T}, mesh=mesh_of(x=4), layouts=sx.Flat("x"))
        tree = plan.load()
        np.testing.assert_array_equal(sx.unshard(tree)["w"], values.T, strict=True)
        plan.export(tree, tmp_path / "out")
    assert stored(tmp_path / "out") == stored(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"", "it is empty"),
        (b"abc", "only 3 bytes"),
        (raw_file({"w": ENTRY})[:30], "cut off"),
        (raw_file({"w": ENTRY}, bytes(31)), r"describes \d+ bytes"),
        (raw_file({"w": ENTRY}, bytes(33)), r"describes \d+ bytes"),
        (raw_file({"w": ENTRY, "v": ENTRY | {"data_offsets": [16, 48]}}, bytes(48)), "'v' overlaps 'w'"),
        (raw_file({"w": ENTRY | {"data_offsets": [4, 36]}}, bytes(36)), "a gap"),
        ((2**60).to_bytes(8, "little") + b"{}", "the limit is"),
        (raw_file({"w": ENTRY | {"shape": [4, 3]}}, bytes(32)), "span 32 bytes"),
        (raw_file({"w": ENTRY | {"shape": [-4, -2]}}, bytes(32)), r"shape \[-4, -2\]"),
        (raw_file({"w": ENTRY | {"shape": [4.0, 2]}}, bytes(32)), r"shape \[4.0, 2\]"),
        (raw_file({"w": ENTRY | {"dtype": "Q4"}}, bytes(32)), "dtype 'Q4'"),
        (raw_file({"w": [1]}), "lacks a dtype"),
        (raw_file({"__metadata__": [1]}), "__metadata__"),
        (raw_file([1]), "JSON object"),
        (raw_file(b'{"w":' + b"[" * 100_000), "nested more than 64"),
        (raw_file(b'{"w": \xff}'), "not valid JSON"),
        (raw_file(b'{"w": %s, "w": %s}' % ((json.dumps(ENTRY).encode(),) * 2), bytes(32)), "'w' is repeated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"model.safetensors.*{cause}"):
        sx.open(tmp_path)


def test_brackets_in_keys_and_an_odd_header_length_do_no_harm(tmp_path):
    key = '\\"' + "[" * 99
    text = json.dumps({key: ENTRY}).encode()
    (tmp_path / "odd.safetensors").write_bytes(raw_file(text + b" " * (1 - len(text) % 2), W.tobytes()))
    view = sx.open(tmp_path / "odd.safetensors")[key]
    assert view.tensors[0].byte_range[0] % 2 == 1
    np.testing.assert_array_equal(view.load(), W)
    np.testing.assert_array_equal(view.T.load(), W.T)


def test_the_single_file_decides_then_the_index_then_all_files(tmp_path):
    saved(tmp_path, {"w": W}, "consolidated.safetensors")
    saved(tmp_path, {"w": W + 1, "v": W}, "part.safetensors")
    with pytest.raises(CheckpointError, match="'w' is in both consolidated.safetensors and part.safetensors"):
        sx.open(tmp_path)
    np.testing.assert_array_equal(sx.open(saved(tmp_path, {"w": W + 2}))["w"].load(), W + 2)
    indexed(tmp_path, {"w": "consolidated.safetensors", "v": "part.safetensors"})
    np.testing.assert_array_equal(sx.open(tmp_path)["w"].load(), W + 2)  # as in transformers
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_array_equal(sx.open(tmp_path)["w"].load(), W)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"w": "a.safetensors", "v": "b.safetensors"}, r"missing: \['b.safetensors'\]"),
        ({"w": "../a.safetensors", "v": "/a.safetensors"}, r"outside its folder: \['../a.safetensors', '/a"),
        ({"w": "a.safetensors", "v": "a.safetensors"}, "stale.*'v'"),
        (["a.safetensors"], "no `weight_map`"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, weight_map, cause):
    saved(tmp_path, {"w": W}, "a.safetensors")
    with pytest.raises(CheckpointError, match=cause):
        sx.open(indexed(saved(tmp_path / "model", {"w": W}, "a.safetensors"), weight_map))


def test_links_like_those_of_the_hub_cache_are_followed(tmp_path):
    saved(tmp_path / "blobs", {"w": W}, "0123")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/a.safetensors").symlink_to("../blobs/0123")
    np.testing.assert_array_equal(
        sx.open(indexed(tmp_path / "snapshot", {"w": "a.safetensors"}))["w"].load(), W
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_an_editor_saved_it(tmp_path, encoding):
    (saved(tmp_path, {"w": W}) / "config.json").write_bytes('{\r\n "name": "é"\r\n}\r\n'.encode(encoding))
    assert sx.open(tmp_path).config == {"name": "é"}


def test_a_file_that_changed_after_it_was_opened_is_not_read(tmp_path):
    checkpoint = sx.open(saved(tmp_path, {"w": W}))
    os.replace(saved(tmp_path / "new", {"v": W + 1}) / "model.safetensors", tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="has changed"):
        checkpoint["w"].load()


def test_a_source_that_is_nothing_says_what_would_do(tmp_path):
    (tmp_path / "model.onnx").touch()
    with pytest.raises(CheckpointError, match="no checkpoint.*model.onnx"):
        sx.open(tmp_path)
    with pytest.raises(CheckpointError, match="does not exist"):
        sx.open(tmp_path / "absent")
    with pytest.raises(CheckpointError, match="revision"):
        sx.open(tmp_path, revision="main")


def test_a_dict_may_nest_and_hold_sharded_arrays_views_and_bare_shapes():
    flat = sx.shard(W, sx.Flat("x"), mesh=mesh_of(x=3))
    shape = jax.ShapeDtypeStruct((2,), np.float32)
    checkpoint = sx.open({"a": {"flat": flat}, "list": [W], "view": sx.open({"w": W})["w"].T, "shape": shape})
    assert list(checkpoint) == ["a.flat", "list.0", "view", "shape"]
    np.testing.assert_array_equal(read_box(checkpoint["a.flat"][1:, 1]), W[1:, 1])
    np.testing.assert_array_equal(checkpoint["view"].load(), W.T)
    with pytest.raises(CheckpointError, match="header without values"):
        checkpoint["shape"].load()


def test_an_overlay_hides_the_entries_below_it(tmp_path):
    checkpoint = sx.open({"a": W + 1}, over=saved(tmp_path, {"a": W, "b": W + 2}, config={"n": 1}))
    assert [float(checkpoint[key].load()[0, 0]) for key in "ab"] == [2, 3]
    assert (checkpoint.bytes_read, checkpoint.config) == (64, {"n": 1})


def test_without_the_cloud_extra_a_bucket_is_refused_with_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(sx.errors.CheckpointError, match="the `cloud` extra"):
        sx.open("gs://bucket")


def test_reading_headers_does_not_import_jax(tmp_path):
    program = "import sys, shardax as sx; print(list(sx.open(sys.argv[1])), 'jax' in sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", program, saved(tmp_path, {"w": W})], capture_output=True, text=True
    )
    assert run.stdout == "['w'] False\n"


def test_a_file_of_another_format_is_not_called_damaged(tmp_path):
    np.save(tmp_path / "weights.npy", np.zeros(2))
    with pytest.raises(sx.errors.CheckpointError, match="is a single NumPy array. shardax reads"):
        sx.open(tmp_path / "weights.npy")


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_a_download_that_only_reserved_its_space_is_told_so(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(5000))
    with pytest.raises(sx.errors.CheckpointError, match=f"{name} .*starts with zeros"):
        sx.open(tmp_path)


def test_an_orbax_checkpoint_takes_a_config_and_refuses_a_format(tmp_path):
    sx.save(tmp_path / "run", {"w": np.zeros(2, np.float32)})
    assert sx.open(tmp_path / "run", config={"n": 1}).config == {"n": 1}
    with pytest.raises(sx.errors.CheckpointError, match="takes no `format`"):
        sx.open(tmp_path / "run", format=sx.Affine(4, 64))


def test_reads_that_return_only_a_few_bytes_each_still_fill_every_shard(tmp_path, monkeypatch):
    checkpoint, whole = sx.open(saved(tmp_path, {"w": numbered(8, 3)})), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: min(17, whole(file, buffers, at)))
    loaded = checkpoint["w"].load(jax.P("x"), mesh_of(x=8))
    np.testing.assert_array_equal(loaded, numbered(8, 3))
